import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from huggingface_hub.utils import filter_repo_objects
from safetensors.numpy import load_file, save_file

from mindllm.checkpoint import DamagedFile, open_weights, stored_architecture
from mindllm.config.model import ModelConfig
from mindllm.errors import UserError
from mindllm.formats.arrays import BFLOAT16, FileArray
from mindllm.spec.params import WEIGHTS
from tests.checkpoint.toys import REFERENCES, assert_identical, contents, copy_toy, open_toy


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))


def rounded(name, dtype):
    return {key: values.astype(dtype).astype(np.float32) for key, values in contents(open_toy(name)).items()}


def test_a_region_of_a_fused_transposed_tensor_reads_only_its_bytes(monkeypatch):
    stored = load_file(REFERENCES / "models/gpt2/model.safetensors")["transformer.h.1.attn.c_attn.weight"]
    counts, fill = [], FileArray._fill
    monkeypatch.setattr(FileArray, "_fill", lambda *args: (counts.append(len(args[2])), fill(*args)))
    values = open_toy("gpt2").read(WEIGHTS, "layers.1.attention.key.weight", (slice(8, 16), slice(2, 5)))
    assert np.array_equal(values, stored[2:5, 24:32].T)
    assert sum(counts) == values.nbytes


@pytest.mark.parametrize("indexed", [True, False])
def test_sharded_bf16_without_the_prefix(tmp_path, indexed):
    folder = copy_toy("gpt2", tmp_path)
    items = [
        (n.removeprefix("transformer."), v.astype(BFLOAT16)) for n, v in load_file(folder / "model.safetensors").items()
    ]
    (folder / "model.safetensors").unlink()
    files = {"model-00001-of-00002.safetensors": items[:9], "model-00002-of-00002.safetensors": items[9:]}
    for file, tensors in files.items():
        save_file(dict(tensors), folder / file)
    if indexed:
        weight_map = {name: file for file, tensors in files.items() for name, _ in tensors}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_identical(contents(open_toy("gpt2", folder)), rounded("gpt2", BFLOAT16))
    (folder / file).unlink()
    with pytest.raises(UserError, match=file if indexed else "missing: .*wte.weight"):
        open_toy("gpt2", folder)


@pytest.mark.parametrize(("name", "dtype"), [("baichuan2_rope", BFLOAT16), ("cpm", np.float16)])
def test_files_that_pytorch_wrote(name, dtype):
    assert_identical(contents(open_toy(name, REFERENCES / "torch_files" / name)), rounded(name, dtype))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_runs_nothing(tmp_path, zipped):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = copy_toy("cpm", tmp_path, "torch_files") / "pytorch_model.bin"
    path.write_bytes(content := pickle.dumps({"weight": MakesFolder()}, protocol=2))
    if zipped:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", content)
    with pytest.raises(UserError, match=r"asks for posix\.mkdir"):
        open_toy("cpm", path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("kind", "name", "file"),
    [
        ("models", "gpt2", "model.safetensors"),
        ("torch_files", "cpm", "pytorch_model.bin"),
        ("torch_files", "baichuan2_rope", "pytorch_model-00002-of-00002.bin"),
    ],
)
def test_broken_downloads_are_named(tmp_path, kind, name, file):
    path = copy_toy(name, tmp_path, kind) / file
    content = path.read_bytes()
    for broken in (b"", content[:50], content[:-5], b"version https://git-lfs.github.com/spec/v1\n", bytes(999)):
        path.write_bytes(broken)
        with pytest.raises(DamagedFile, match=f"{file} is not a sound"):
            open_toy(name, path.parent)


def test_every_misfit_is_listed(tmp_path):
    path = copy_toy("baichuan_rope", tmp_path) / "model.safetensors"
    tensors = load_file(path)
    tensors["model.last_norm.weight"] = tensors.pop("model.norm.weight")
    tensors["lm_head.weight"] = tensors["lm_head.weight"][1:]
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].astype(np.int8)
    save_file(tensors, path)
    with pytest.raises(UserError) as raised:
        open_toy("baichuan_rope", path)
    assert str(raised.value).splitlines()[1:-1] == [
        "  missing: model.norm.weight",
        "  extra: model.last_norm.weight",
        "  misshapen: lm_head.weight is [36, 16], not [37, 16]",
        "  not floating-point: model.embed_tokens.weight is int8",
    ]


def test_an_untied_head_is_not_dropped(tmp_path):
    path = copy_toy("gpt2", tmp_path) / "model.safetensors"
    save_file(load_file(path) | {"lm_head.weight": np.ones((37, 16), np.float32)}, path)
    with pytest.raises(UserError, match="tie_word_embeddings"):
        contents(open_toy("gpt2", path))
    edit_config(path.parent, tie_word_embeddings=False)
    assert (contents(open_toy("gpt2", path))[WEIGHTS, "head.weight"] == 1).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "'bert' is not supported"),
        ({"n_head": None}, "heads \\(12\\) must divide"),
        ({"n_head": 3}, "must divide"),
        ({"n_head": 0}, "heads is 0 .should be greater"),
        ({"n_layer": "two"}, "layers is 'two'"),
        ({"n_layer": 10**9}, "layers: this may be at most"),
        ({"activation_function": "relu"}, "`activation_function` is 'relu'"),
        ({"scale_attn_by_inverse_layer_idx": True}, "inverse_layer"),
        ({"mindllm": {"version": 2}}, "upgrade"),
    ],
)
def test_configs_that_would_change_the_maths_are_refused(tmp_path, changes, message):
    edit_config(folder := copy_toy("gpt2", tmp_path), **changes)
    with pytest.raises(UserError, match=f"config.json.*{message}"):
        open_toy("gpt2", folder)


def test_an_unclear_head_is_asked_for():
    folder = str(REFERENCES / "models/baichuan2_alibi")
    with pytest.raises(UserError, match=r"Set model.family to baichuan \(a plain head\) or baichuan2"):
        open_weights(folder, ModelConfig())
    arch = stored_architecture(folder, ModelConfig(family="baichuan2"))
    assert (arch.head, arch.position_scheme) == ("normalized", "alibi")


@pytest.mark.parametrize(("vocab", "family"), [(64000, "baichuan"), (125696, "baichuan2")])
def test_published_vocabularies_tell_the_baichuans_apart(tmp_path, vocab, family):
    edit_config(folder := copy_toy("baichuan_rope", tmp_path), vocab_size=vocab)
    tables = {name: np.zeros((vocab, 16), np.float16) for name in ("lm_head.weight", "model.embed_tokens.weight")}
    save_file(load_file(folder / "model.safetensors") | tables, folder / "model.safetensors")
    assert open_weights(str(folder), ModelConfig()).architecture.family == family


def test_weights_that_are_not_there(tmp_path):
    for name in (str(tmp_path / "later"), "nobody/not-in-the-cache"):
        assert stored_architecture(name, ModelConfig()) is None
    with pytest.raises(UserError, match="no file or folder"):
        open_weights(str(tmp_path / "later"), ModelConfig())
    with pytest.raises(UserError, match="holds no weights"):
        open_weights(str(tmp_path), ModelConfig())


def test_a_config_alone_is_enough_to_check(tmp_path):
    assert stored_architecture(str(tmp_path), ModelConfig()) is None
    shutil.copy(REFERENCES / "models/cpm/config.json", tmp_path)
    assert stored_architecture(str(tmp_path), ModelConfig()) == open_toy("cpm").architecture


def test_a_hub_model_that_has_only_bin_files(tmp_path, monkeypatch):
    def snapshot_download(hub_id, **patterns):
        for name in filter_repo_objects(os.listdir(REFERENCES / "torch_files/baichuan2_rope"), **patterns):
            shutil.copy(REFERENCES / "torch_files/baichuan2_rope" / name, tmp_path)
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert_identical(contents(open_toy("baichuan2_rope", "owner/toy")), rounded("baichuan2_rope", BFLOAT16))


def test_opening_imports_no_framework():
    script = (
        "import sys; from mindllm.checkpoint import open_weights; from mindllm.config.model import ModelConfig;"
        f"open_weights({str(REFERENCES / 'torch_files/cpm')!r}, ModelConfig());"
        "sys.exit(bool({'mindspore', 'torch', 'huggingface_hub'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_larger_vocabulary_keeps_old_rows_and_starts_new_ones_from_the_mean():
    old, grown = contents(open_toy("baichuan_rope")), open_toy("baichuan_rope", vocab=40)
    assert grown.architecture.vocab == 40
    for name in ("embedding.tokens", "head.weight"):
        table = contents(grown)[WEIGHTS, name]
        assert np.array_equal(table[:37], old[WEIGHTS, name])
        np.testing.assert_allclose(table[37:], [old[WEIGHTS, name].mean(axis=0)] * 3, atol=1e-7)
        assert np.array_equal(grown.read(WEIGHTS, name, (slice(38, 40), slice(3, 9))), table[38:, 3:9])


def test_a_plain_head_has_the_normalisation_folded_in(tmp_path):
    path = copy_toy("baichuan2_rope", tmp_path) / "model.safetensors"
    head = np.zeros((37, 16), np.float32)
    head[:2, :2] = [[3, 4], [0, 2]]
    save_file(load_file(path) | {"lm_head.weight": head}, path)
    folded = open_toy("baichuan2_rope", path, head="plain")
    assert folded.architecture.head == "plain"
    np.testing.assert_allclose(contents(folded)[WEIGHTS, "head.weight"][:3] @ np.ones(16), [1.4, 1, 0], rtol=1e-6)
