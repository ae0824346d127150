import json
import subprocess
from dataclasses import replace
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from safetensors.numpy import load_file

import mindllm
from mindllm.checkpoint import Saver, export, open_start, open_weights
from mindllm.config import Config
from mindllm.config.model import LoraConfig, ModelConfig
from mindllm.errors import RunError, UserError
from mindllm.families import FAMILIES, resolve_architecture
from mindllm.formats import ckpt
from mindllm.formats.arrays import BFLOAT16
from mindllm.spec.params import WEIGHTS
from mindllm.tokenizers import load_tokenizer, train_tokenizer
from tests.checkpoint.test_mindformers import baichuan_tensors, cpm_tensors
from tests.checkpoint.test_references import logits_of
from tests.checkpoint.toys import (
    MODELS,
    OPTIONS,
    REFERENCES,
    RandomState,
    assert_identical,
    contents,
    copy_toy,
    model_block,
    open_toy,
    rank_slices,
    save,
    save_adapter,
    toy_config,
    toy_folder,
)


def convert(tmp_path, weights, to, out="out", model=None, **settings):
    model = (model or ModelConfig()).model_copy(update={"weights": str(weights)})
    return Path(
        mindllm.export(Config(output_dir=str(tmp_path / "run"), model=model, **settings), to=to, out=tmp_path / out)[
            "out"
        ]
    )


def convert_toy(tmp_path, name, to, **keys):
    return convert(tmp_path, toy_folder(name), to, model=model_block(name, **keys))


@pytest.mark.parametrize("name", MODELS + OPTIONS)
def test_every_family_comes_back_bit_for_bit(tmp_path, name):
    """Through each of its formats, with no `model` keys after the first step."""
    arch = open_toy(name).architecture
    folder = convert_toy(tmp_path, name, "mindformers" if "mindformers" in FAMILIES[arch.family].names else "hf")
    back = convert(tmp_path, folder, "hf", "back")
    stored = {key: x for key, x in load_file(toy_folder(name) / "model.safetensors").items() if x.size}
    assert_identical(load_file(back / "model.safetensors"), stored)
    assert open_weights(str(back), ModelConfig()).architecture == arch


def test_a_router_scale_that_qwens_config_cannot_hold_is_folded_in(tmp_path):
    weights, ids = open_toy("qwen3_moe"), np.arange(9)[None]
    scaled = replace(weights, architecture=replace(weights.architecture, router_scale=1.5))
    exported = open_weights(str(convert_toy(tmp_path, "qwen3_moe", "hf", router_scale=1.5)), ModelConfig())
    np.testing.assert_allclose(logits_of(exported, ids), logits_of(scaled, ids), rtol=0, atol=1e-5)


@pytest.mark.ci
def test_transformers_loads_each_option_from_a_config_of_ours_alone(torch_python, tmp_path):
    requests, expected = [], []
    for name in OPTIONS:
        (tmp_path / name).mkdir()
        out = convert(tmp_path, save(tmp_path / name, open_toy(name)), "hf", f"{name}.hf")
        expected.append(load_file(toy_folder(name) / "expected.safetensors"))
        requests.append([str(out), None, expected[-1]["input_ids"].tolist()])
    answer = subprocess.check_output(
        [torch_python, REFERENCES / "peft_logits.py"], input=json.dumps(requests), text=True
    )
    for name, found, wanted in zip(OPTIONS, json.loads(answer), expected, strict=True):
        np.testing.assert_allclose(found, wanted["logits"], rtol=0, atol=1e-4, err_msg=name)


@pytest.mark.ci
def test_peft_loads_adapters_on_latent_attention_and_beside_experts(torch_python, tmp_path):
    requests, ours, ids = [], [], np.arange(12)[None]
    for name in ("deepseek_v3", "deepseek_v3-plain", "qwen3_moe", "glm4_moe", "mistral"):
        config = toy_config(name, LoraConfig(rank=2, alpha=0.02, targets="all"))
        (adapter := tmp_path / name).mkdir()
        job = [f"lora.weights={save_adapter(adapter, config)}", f"output_dir={tmp_path}/run"]
        mindllm.export(config, job, to="peft", out=tmp_path / f"{name}.peft")
        requests.append([str(toy_folder(name)), f"{tmp_path}/{name}.peft", ids.tolist()])
        ours.append(logits_of(open_start(toy_config(name, LoraConfig(weights=str(adapter)))), ids))
    answer = subprocess.check_output(
        [torch_python, REFERENCES / "peft_logits.py"], input=json.dumps(requests), text=True
    )
    for request, found, wanted in zip(requests, json.loads(answer), ours, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4, err_msg=request[0])


@pytest.mark.parametrize(("name", "expected"), [("cpm", cpm_tensors), ("baichuan2_rope", baichuan_tensors)])
def test_mindspore_loads_the_ckpt(tmp_path, monkeypatch, name, expected):
    monkeypatch.setattr(ckpt, "RECORD_BYTES", 1000)
    loaded = ms.load_checkpoint(str(convert_toy(tmp_path, name, "mindformers") / "model.ckpt"))
    assert_identical({name: value.asnumpy() for name, value in loaded.items()}, expected())


def test_bf16_stays_bf16_and_large_models_are_sharded(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 4000)
    name = "baichuan2_rope"
    ckpt = convert(tmp_path, REFERENCES / "torch_files" / name, "mindformers", model=model_block(name))
    assert {value.dtype for value in ms.load_checkpoint(str(ckpt / "model.ckpt")).values()} == {ms.bfloat16}
    back = convert(tmp_path, ckpt, "hf", "back")
    files = json.loads((back / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) == 3
    original = load_file(REFERENCES / "models" / name / "model.safetensors")
    assert_identical(
        {key: load_file(back / file)[key] for key, file in files.items()},
        {key: values.astype(BFLOAT16) for key, values in original.items()},
    )
    assert json.loads((back / "config.json").read_text())["dtype"] == "bfloat16"


def test_a_folded_head_is_recorded(tmp_path):
    copy = open_weights(str(convert_toy(tmp_path, "baichuan2_alibi", "hf", head="plain", vocab=40)), ModelConfig())
    assert (copy.architecture.head, copy.architecture.position_scheme, copy.architecture.vocab) == (
        "plain",
        "alibi",
        40,
    )
    np.testing.assert_allclose(np.linalg.norm(contents(copy)[WEIGHTS, "head.weight"][:37], axis=1), 1, rtol=1e-6)


def test_the_sources_files_travel_through_a_checkpoint(tmp_path):
    source = copy_toy("baichuan2_rope", tmp_path)
    tokenizer = train_tokenizer(["a few words, and a few more"], 300)
    config = json.loads((source / "config.json").read_text()) | {"auto_map": {"AutoModel": "modeling.Model"}}
    files = {
        "modeling.py": b"raise SystemExit('never run')",
        "spiece.model": tokenizer.files["tokenizer.model"],
        "chat_template.jinja": b"{{ messages }}",
        "generation_config.json": b'{"eos_token_id":2}',
    }
    for name, content in (files | {"config.json": json.dumps(config).encode()}).items():
        (source / name).write_bytes(content)
    weights = open_toy("baichuan2_rope", source, vocab=300)
    saver = Saver(Config(output_dir=str(tmp_path / "run")), weights.architecture, load_tokenizer(source), source=source)
    saver.save(1, rank_slices(weights), {})
    saver.wait()

    out = convert(tmp_path, "/the/checkpoint/comes/first", "hf")
    exported = {path.name: path.read_bytes() for path in out.iterdir() if path.name != "model.safetensors"}
    written = json.loads(exported.pop("config.json"))
    assert exported == files
    assert (written["auto_map"], written["vocab_size"], written["eos_token_id"]) == (config["auto_map"], 300, 2)

    train_tokenizer(["other text"], 300).save(tmp_path / "other")
    out = convert(tmp_path, source, "hf", "replaced", tokenizer={"path": str(tmp_path / "other")})
    assert [path.name for path in out.glob("*.model")] == ["tokenizer.model"]


@pytest.mark.parametrize("name", ["qwen2", "llama_tied", "llama_biased"])
def test_a_changed_rope_theta_has_one_spelling(tmp_path, name):
    weights = open_toy(name)
    trained = replace(weights, architecture=replace(weights.architecture, rope_theta=123456.0))
    export.export_weights(trained, None, "hf", tmp_path)
    written = json.loads((tmp_path / "config.json").read_text())
    assert written["rope_theta"] == 123456 and "rope_parameters" not in written


@pytest.mark.parametrize("to", ["hf", "llama"])
def test_the_sources_end_tokens_stay_and_the_end_of_a_turn_joins_them(tmp_path, to):
    source = copy_toy("baichuan2_rope", tmp_path)
    train_tokenizer(["a few words, and a few more"], 300).save(source)
    config = json.loads((source / "config.json").read_text()) | {"eos_token_id": [7, 2], "pad_token_id": 9}
    files = {
        "config.json": json.dumps(config),
        "generation_config.json": '{"eos_token_id": 8, "top_k": 5}',
        "added_tokens.json": '{"<|end|>": 300}',
        "chat_template.jinja": "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}",
    }
    for name, text in files.items():
        (source / name).write_text(text)
    model = model_block("baichuan2_rope", vocab=301)

    out = convert(tmp_path, source, to, model=model)
    assert json.loads((out / "config.json").read_text())["eos_token_id"] == [7, 2, 8, 300]
    assert json.loads((out / "generation_config.json").read_text()) == {"eos_token_id": [7, 2, 8, 300], "top_k": 5}

    (other := train_tokenizer(["other text"], 300)).save(tmp_path / "other")
    out = convert(tmp_path, source, to, "replaced", model, tokenizer={"path": str(tmp_path / "other")})
    written = json.loads((out / "config.json").read_text())
    assert (written["eos_token_id"], written["pad_token_id"]) == (other.end_id, other.pad_id)


@pytest.mark.parametrize(
    ("keys", "to", "message"),
    [
        ({"family": "gpt2"}, "mindformers", "gpt2 family has no MindFormers .ckpt names"),
        ({"family": "cpm", "head": "plain"}, "mindformers", "no place for head.weight"),
        ({"family": "cpm", "position_scheme": "rope"}, "hf", "cpm model with position_scheme = rope"),
        ({"family": "baichuan", "kv_heads": 1}, "hf", "kv_heads = 1"),
        ({"family": "baichuan", "head": "normalized"}, "hf", "Add model.head=plain"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(tmp_path, keys, to, message):
    arch = resolve_architecture(ModelConfig(layers=1, hidden=8, heads=2, vocab=9, positions=4, **keys))
    with pytest.raises(UserError, match=message):
        convert(tmp_path, save(tmp_path / "saved", RandomState(arch)), to)
    assert not (tmp_path / "out").exists()


def test_a_wrong_export_is_caught_and_removed(tmp_path, monkeypatch):
    values = export._values
    monkeypatch.setattr(export, "_values", lambda w, s, d: values(w, s, d).T if "o_proj" in s.name else values(w, s, d))
    with pytest.raises(RunError, match=r"These differ: layers\.0\.attention\.output\.weight, layers\.1"):
        convert_toy(tmp_path, "baichuan_rope", "hf")
    assert not list((tmp_path / "out").iterdir())


def test_the_run_script_exports_and_overwrites_nothing(tmp_path, cli):
    (tmp_path / "run.yaml").write_text(f"model: {{weights: {REFERENCES / 'models/gpt2'}}}\n")
    options = {"program": [Path(__file__).parents[2] / "run/run_export.py"], "cwd": tmp_path}
    arguments = ["--config", "run.yaml", "--to", "hf", "--out", "hf", "--json"]
    assert cli(*arguments, **options).json["out"] == "hf"
    assert "not an empty folder" in cli(*arguments, code=2, **options).stderr
    assert (tmp_path / "hf/model.safetensors").exists()
