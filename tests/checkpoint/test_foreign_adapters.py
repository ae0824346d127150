"""Adapters to and from PEFT, and from MindFormers."""

import json
import shutil
import subprocess

import mindspore as ms
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mindllm.checkpoint import for_inference, open_checkpoint, open_start, open_weights, start_architecture
from mindllm.checkpoint.export import export_adapter
from mindllm.config import Config
from mindllm.errors import UserError
from mindllm.spec.params import WEIGHTS
from tests.checkpoint.test_mindformers import BAICHUAN, baichuan_tensors
from tests.checkpoint.test_references import logits_of
from tests.checkpoint.toys import REFERENCES, assert_identical, contents, open_toy, save_adapter, toy_config

EXPORTS = {
    "gpt2": ["query", "value", "down"],
    "bloom": ["query", "key", "value", "output", "up"],
    "qwen2": ["key", "gate", "up", "down"],
    "baichuan2_rope": ["value"],
}


def ids_of(name):
    return load_file(REFERENCES / "models" / name / "expected.safetensors")["input_ids"]


def with_adapter(name, folder):
    return open_start(toy_config(name, {"weights": str(folder)}))


def exported(name, out):
    config = toy_config(name, {"rank": 2, "alpha": 0.3, "targets": EXPORTS[name]})
    weights = open_start(config, open_checkpoint(save_adapter(out.with_suffix(".step"), config)))
    export_adapter(weights, None, out)
    return weights


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(REFERENCES / "adapters/gpt2", tmp_path / "adapter")


@pytest.mark.parametrize("name", ["gpt2", "bloom", "llama_tied", "llama_biased", "cpm"])
def test_adapters_that_peft_made_give_its_logits_merged_or_not(name):
    folder = REFERENCES / "adapters" / name
    weights = with_adapter(name, folder)
    assert start_architecture(toy_config(name, {"weights": str(folder)})) == weights.architecture
    for source in (weights, for_inference(weights)):
        np.testing.assert_allclose(
            logits_of(source, ids_of(name) % source.architecture.vocab),
            np.load(folder / "logits.npy"),
            rtol=0,
            atol=1e-4,
        )


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_comes_back_bit_for_bit_and_knows_its_base(tmp_path, name):
    weights, copy = exported(name, tmp_path / "out"), with_adapter(name, tmp_path / "out")
    assert copy.architecture == weights.architecture
    assert_identical(contents(copy), contents(weights))
    with pytest.raises(UserError, match="is another model"):
        with_adapter("llama_biased", tmp_path / "out")


@pytest.mark.ci
def test_peft_loads_our_exports(torch_python, tmp_path):
    names = ["gpt2", "bloom", "qwen2"]
    ours = [logits_of(exported(name, tmp_path / name), ids_of(name)) for name in names]
    requests = [(str(REFERENCES / "models" / name), str(tmp_path / name), ids_of(name).tolist()) for name in names]
    answer = subprocess.check_output(
        [torch_python, REFERENCES / "peft_logits.py"], input=json.dumps(requests), text=True
    )
    for actual, expected in zip(ours, json.loads(answer), strict=True):
        print(f"largest difference {np.abs(actual - expected).max():.1e}")
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def test_an_adapter_on_baichuans_packed_projection(tmp_path):
    rng, tensors = np.random.default_rng(0), {}
    for layer in (f"base_model.model.model.layers.{i}.self_attn.W_pack" for i in (0, 1)):
        tensors[f"{layer}.lora_A.weight"] = a = rng.standard_normal((1, 16)).astype(np.float16)
        tensors[f"{layer}.lora_B.weight"] = b = rng.standard_normal((48, 1)).astype(np.float16)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 32}')
    merged, base = (
        contents(for_inference(with_adapter("baichuan2_rope", tmp_path))),
        contents(open_toy("baichuan2_rope")),
    )
    keys = [(WEIGHTS, f"layers.1.attention.{part}.weight") for part in ("query", "key", "value")]
    np.testing.assert_allclose(np.vstack([merged[key] - base[key] for key in keys]), 32 * np.float32(b) @ a, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "`use_dora` is not supported"),
        ({"modules_to_save": ["lm_head"]}, "`modules_to_save` names lm_head"),
        ({"a_later_option": 1}, "`a_later_option` is not supported"),
        ({"bias": "all"}, "`bias` is 'all'"),
        ({"init_lora_weights": "pissa"}, "`init_lora_weights` is 'pissa'"),
        ({"peft_type": "IA3"}, "`peft_type` is 'IA3'"),
        ({"lora_alpha": "3"}, "`lora_alpha` is '3', and must be a positive number"),
        ({"r": 4}, "the rank 4, but its tensors have 2"),
        ({"alpha_pattern": {"(": 1}}, "adapter_config.json: .*unterminated"),
    ],
)
def test_options_that_change_the_maths_are_refused_by_name(folder, change, message):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        with_adapter("gpt2", folder)


def test_tensors_that_do_not_fit_are_all_listed(folder):
    tensors, layer = load_file(folder / "adapter_model.safetensors"), "base_model.model.transformer.h"
    tensors["base_model.model.lm_head.lora_A.weight"] = tensors.pop(f"{layer}.0.attn.c_attn.lora_A.weight")
    tensors[f"{layer}.1.attn.c_attn.lora_A.weight"] = np.ones((2, 5), np.float32)
    tensors[f"{layer}.1.mlp.c_proj.lora_B.weight"][0, 0] = np.nan
    save_file(tensors, folder / "adapter_model.safetensors")
    faults = r"missing: \S+0.attn.c_attn\n.*misshapen: \S+1.attn.c_attn .*\n.*finite.*c_proj\n.*layer: lm_head.lora_A"
    with pytest.raises(UserError, match=faults):
        with_adapter("gpt2", folder)
    with pytest.raises(UserError, match=r"trained on models/gpt2\. Name that model in model\.weights"):
        open_start(Config(lora={"weights": str(folder)}))


def test_the_first_record_of_a_base_still_reads(folder):
    base = open_checkpoint(REFERENCES / "checkpoint_v2").base
    record = {"version": 1, "base": {"fingerprint": base.fingerprint, "weights": "elsewhere/gpt2", "seed": None}}
    (folder / "mindllm.json").write_text(json.dumps(record))
    assert with_adapter("gpt2", folder).base.fingerprint == base.fingerprint
    (folder / "mindllm.json").write_text(json.dumps(record | {"version": 2}))
    with pytest.raises(UserError, match="version 2, so upgrade"):
        with_adapter("gpt2", folder)


def save_ckpt(path, tensors):
    ms.save_checkpoint([{"name": name, "data": ms.Tensor(values)} for name, values in tensors.items()], str(path))
    return str(path)


def merged_value(base, **lora):
    weights = open_start(Config(model=BAICHUAN.model_copy(update={"weights": base}), lora=lora))
    return contents(for_inference(weights))[WEIGHTS, "layers.1.attention.value.weight"]


@pytest.mark.parametrize("mark", ["mindpet", "tk"])
def test_a_ckpt_holds_an_adapter_with_its_base_or_alone(tmp_path, mark):
    rng, base, deltas = np.random.default_rng(0), baichuan_tensors(), {}
    for layer in (f"model.layers.{i}.attention.wv" for i in (0, 1)):
        deltas[f"{layer}.{mark}_delta_lora_a"] = a = rng.standard_normal((2, 16), np.float32)
        deltas[f"{layer}.{mark}_delta_lora_b"] = b = rng.standard_normal((16, 2), np.float32)
    expected = base[f"{layer}.weight"] + 5 / 2 * b @ a
    both, alone = save_ckpt(tmp_path / "both.ckpt", base | deltas), save_ckpt(tmp_path / "alone.ckpt", deltas)
    np.testing.assert_allclose(merged_value(both, alpha=5), expected, atol=1e-5)
    np.testing.assert_allclose(
        merged_value(save_ckpt(tmp_path / "base.ckpt", base), alpha=5, weights=alone), expected, atol=1e-5
    )
    with pytest.raises(UserError, match=r"whose scale it does not record\. Set lora\.alpha"):
        open_weights(both, BAICHUAN)
    with pytest.raises(UserError, match=r"only an adapter\. Name it in lora\.weights"):
        open_weights(alone, BAICHUAN)


MINDPET = """
import mindspore as ms, numpy as np
from mindpet.delta.lora import LoRADense
ms.set_device("CPU")
layer = LoRADense(16, 16, 2, 5, lora_b_init="ones", has_bias=False, weight_init=ms.Tensor(np.load("weight.npy")))
layer.update_parameters_name("model.layers.1.attention.wv.")
ms.save_checkpoint([{"name": p.name, "data": p.data} for p in layer.get_parameters()], "adapter.ckpt")
np.save("response.npy", layer(ms.Tensor(np.eye(16, dtype=np.float32))).asnumpy())
"""


@pytest.mark.ci
def test_the_layer_that_mindformers_uses_agrees(mindformers_python, tmp_path):
    np.save(tmp_path / "weight.npy", baichuan_tensors()["model.layers.1.attention.wv.weight"])
    subprocess.run([mindformers_python, "-c", MINDPET], cwd=tmp_path, check=True)
    merged = merged_value(
        save_ckpt(tmp_path / "base.ckpt", baichuan_tensors()), alpha=5, weights=str(tmp_path / "adapter.ckpt")
    )
    np.testing.assert_allclose(merged.T, np.load(tmp_path / "response.npy"), atol=1e-2)  # that layer computes in fp16
