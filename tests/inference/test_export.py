import json

import mindspore as ms
import numpy as np
import pytest
from safetensors.numpy import load_file

import mindllm
from mindllm.checkpoint import open_weights
from mindllm.config import Config
from mindllm.config.model import ModelConfig
from mindllm.errors import RunError, UserError
from mindllm.formats.huggingface import describe
from tests.checkpoint.test_references import logits_of
from tests.checkpoint.toys import REFERENCES, copy_toy, model_block, open_toy
from tests.inference.toys import run_transformers


def export(tmp_path, name, to, folder=None):
    model = model_block(name, weights=str(folder or REFERENCES / "models" / name))
    config = Config(device="cpu", output_dir=str(tmp_path / "run"), model=model, data={"seq_length": 16})
    return mindllm.export(config, to=to, out=tmp_path / "out")


def expected_of(name):
    expected = load_file(REFERENCES / "models" / name / "expected.safetensors")
    return expected["input_ids"], expected["logits"]


@pytest.mark.parametrize("name", ["baichuan2_alibi", "llama_tied", "cpm"])
def test_mindir_loads_again_and_gives_the_reference_logits(tmp_path, name):
    (ids, logits), graph = expected_of(name), ms.nn.GraphCell(ms.load(export(tmp_path, name, "mindir")["graph"]))
    padded = ms.Tensor(np.pad(ids[:1], ((0, 0), (0, 4))))
    np.testing.assert_allclose(graph(padded).asnumpy()[:, :12], logits[:1], rtol=0, atol=1e-4)


def test_a_graph_that_reads_back_wrong_is_not_left_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(ms.nn, "GraphCell", lambda graph: lambda ids: ms.Tensor(np.zeros((1, 16, 37))))
    with pytest.raises(RunError, match="logits differ"):
        export(tmp_path, "gpt2", "mindir")
    assert list((tmp_path / "out").iterdir()) == []


def test_baichuan2_becomes_a_llama_with_its_head_folded_in(tmp_path):
    folder, (ids, logits) = copy_toy("baichuan2_rope", tmp_path), expected_of("baichuan2_rope")
    own_code = {"auto_map": {"AutoModelForCausalLM": "modeling_baichuan.BaichuanForCausalLM"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own_code))
    out = export(tmp_path, "baichuan2_rope", "llama", folder)["out"]
    assert "baichuan" not in (tmp_path / "out/config.json").read_text().lower()
    weights = open_weights(out, ModelConfig())
    assert (weights.architecture.family, weights.architecture.head) == ("llama", "plain")
    np.testing.assert_allclose(logits_of(weights, ids), logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("name", "cause"), [("baichuan2_alibi", "has alibi positions"), ("qwen2", "qkv_bias")])
def test_what_is_no_llama_is_refused(tmp_path, name, cause):
    with pytest.raises(UserError, match=cause):
        export(tmp_path, name, "llama")


@pytest.mark.ci
@pytest.mark.parametrize(
    ("name", "to"),
    [("baichuan2_rope", "llama"), ("llama_tied", "hf"), ("qwen2", "hf"), ("qwen3", "hf"), ("bloom", "hf")],
)
def test_transformers_loads_the_export(torch_python, tmp_path, name, to):
    """The source's config.json is replaced by ours, so that none of its keys can help."""
    folder, (ids, logits) = copy_toy(name, tmp_path), expected_of(name)
    (folder / "config.json").write_text(json.dumps(describe(open_toy(name).architecture)))
    out = export(tmp_path, name, to, folder)["out"]
    np.testing.assert_allclose(
        run_transformers(torch_python, "logits", out, ids=ids.tolist()), logits, rtol=0, atol=1e-4
    )
