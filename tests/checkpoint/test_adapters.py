"""Checkpoints that hold only an adapter: finding the base, refusing another, and merging."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mindllm
from mindllm.checkpoint import (
    InitialState,
    InitialWeights,
    Weights,
    for_inference,
    open_checkpoint,
    open_start,
    open_weights,
)
from mindllm.checkpoint.export import export_adapter, export_weights
from mindllm.config import Config
from mindllm.config.model import Lora, ModelConfig
from mindllm.errors import UserError
from mindllm.families import FAMILIES
from mindllm.formats.arrays import BFLOAT16, InMemory
from mindllm.spec.decoder import logical_tensors
from mindllm.spec.params import FIRST_MOMENT, STATE_KINDS, WEIGHTS
from tests.checkpoint.toys import (
    REFERENCES,
    RandomState,
    assert_identical,
    contents,
    copy_toy,
    open_toy,
    save,
    save_adapter,
    started,
    toy_config,
)

LORA = {"rank": 2, "alpha": 3, "targets": ["query", "output", "up"]}
TINY = {"layers": 2, "hidden": 8, "heads": 2, "vocab": 11}
QUERY = "layers.0.attention.query"


def merged_query(base, a, b, alpha):
    lora = Lora(rank=len(a), alpha=alpha, targets=("query",))
    arch = replace(FAMILIES["llama"].smallest, layers=1, hidden=2, heads=1, kv_heads=1, ffn=2, vocab=2, lora=lora)
    given = {f"{QUERY}.weight": base, f"{QUERY}.lora_a": np.float32(a), f"{QUERY}.lora_b": np.float32(b)}
    tensors = dict.fromkeys(logical_tensors(arch)) | {name: InMemory(values) for name, values in given.items()}
    merged = for_inference(Weights(architecture=arch, folder=Path(), tensors=tensors))
    return merged.read(WEIGHTS, f"{QUERY}.weight", (slice(0, 2), slice(0, 2))).tolist()


def test_the_worked_merge():
    assert merged_query(np.eye(2, dtype=np.float32), [[1, 2]], [[1], [0]], alpha=2) == [[3, 4], [0, 1]]


def test_an_update_too_small_for_the_type_of_the_base_survives():
    assert merged_query(np.eye(2, dtype=BFLOAT16), [[2**-12, 0]], [[1], [0]], alpha=1) == [[1 + 2**-12, 0], [0, 1]]


@pytest.mark.parametrize("layout", [{}, {"dp": 2, "mp": 2, "pp": 2, "shard_optimizer": True}])
def test_only_the_adapter_is_saved_and_it_finds_its_base_and_scale_again(tmp_path, layout):
    checkpoint = open_checkpoint(save_adapter(tmp_path, toy_config("llama_tied", LORA), **layout))
    assert all(".lora_" in name for path in tmp_path.glob("*.safetensors") for name in load_file(path))
    state, expected = RandomState(checkpoint.architecture).values, contents(open_toy("llama_tied"))
    resumed = open_start(Config(), checkpoint)
    for kind, name in ((kind, name) for kind in STATE_KINDS for name in checkpoint.tensors):
        assert np.array_equal(contents(resumed, [kind])[kind, name], state[kind, name])
    for linear in (f"layers.{i}.{name}" for i in (0, 1) for name in ("attention.query", "attention.output", "mlp.up")):
        update = np.float64(state[WEIGHTS, f"{linear}.lora_b"]) @ state[WEIGHTS, f"{linear}.lora_a"]
        expected[WEIGHTS, f"{linear}.weight"] += 3 / 2 * update
    for key, values in contents(for_inference(resumed)).items():
        np.testing.assert_allclose(values, expected[key], rtol=0, atol=1e-5)


def test_a_wrong_base_is_refused_and_the_right_one_may_move_or_change_format(tmp_path):
    folder = copy_toy("qwen2", tmp_path)
    checkpoint = open_checkpoint(save_adapter(tmp_path / "step", toy_config("qwen2", LORA, weights=str(folder))))
    export_weights(open_toy("qwen2"), None, "mindformers", tmp_path / "moved")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight"] *= 1.001
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"was trained on .*qwen2 \(fingerprint \w+\), and .* is another model"):
        open_start(Config(), checkpoint)
    shutil.rmtree(folder)
    with pytest.raises(UserError, match=r"holds only an adapter, trained on .*qwen2\. Name those weights"):
        open_start(Config(), checkpoint)
    found = open_start(Config(model={"weights": str(tmp_path / "moved")}), checkpoint)
    assert found.base == checkpoint.base.model_copy(update={"weights": str(tmp_path / "moved")})


@pytest.mark.parametrize(
    "config",
    [
        toy_config("baichuan2_rope", LORA, vocab=41, head="plain"),
        Config(seed=5, lora=LORA, model={"family": "gpt_moe", **TINY}),
    ],
    ids=["folded and grown", "fresh"],
)
def test_a_base_that_no_file_holds_is_made_again(tmp_path, config):
    resumed = open_start(Config(), open_checkpoint(save_adapter(tmp_path, config)))
    before, after = (
        {key: values for key, values in contents(source).items() if ".lora_" not in key[1]}
        for source in (started(config), resumed)
    )
    assert_identical(after, before)


def test_a_new_adapter_changes_nothing_and_a_named_one_has_a_fresh_optimizer(tmp_path):
    fresh = contents(started(toy_config("gpt2", LORA)))
    assert fresh[WEIGHTS, f"{QUERY}.lora_a"].all() and not fresh[WEIGHTS, f"{QUERY}.lora_b"].any()
    save_adapter(tmp_path / "checkpoints/step_000001", toy_config("gpt2", LORA))
    start = started(Config(lora={"weights": str(tmp_path), "dropout": 0.5}))
    assert start.architecture.lora == Lora(rank=2, alpha=3, targets=("output", "query", "up"), dropout=0.5)
    values, key = contents(start, STATE_KINDS), f"{QUERY}.lora_b"
    assert np.array_equal(values[WEIGHTS, key], RandomState(start.architecture).values[WEIGHTS, key])
    assert not values[FIRST_MOMENT, key].any()


def test_what_would_be_misread_is_refused(tmp_path):
    adapter = save_adapter(tmp_path / "adapter", toy_config("gpt2", LORA))
    full = open_checkpoint(save(tmp_path / "full", open_toy("gpt2")))
    with pytest.raises(UserError, match=r"lora\.alpha: the adapter in .* has 3\.0, not 32"):
        open_start(Config(lora={"alpha": 32}), open_checkpoint(adapter))
    with pytest.raises(UserError, match=r"only an adapter\. Name it in lora\.weights, and here its base, .*gpt2"):
        open_weights(str(adapter), ModelConfig())
    with pytest.raises(UserError, match="holds no adapter"):
        open_start(Config(lora={"weights": str(full.folder)}))
    seeded = save_adapter(tmp_path / "seeded", toy_config("gpt2", LORA, weights=None, family="gpt2", **TINY))
    with pytest.raises(UserError, match="drawn from a seed"):
        open_start(Config(model={"vocab": 12}, lora={"weights": str(seeded)}))
    with pytest.raises(UserError, match="cannot change to LoRA"):
        InitialState(full, open_checkpoint(adapter).architecture, 0)


def test_version_2_still_loads():
    """Made by `save_adapter(folder, toy_config("gpt2", {"rank": 1, "targets": "value"}))`."""
    resumed = open_start(toy_config("gpt2"), open_checkpoint(REFERENCES / "checkpoint_v2"))
    key = (FIRST_MOMENT, "layers.1.attention.value.lora_b")
    assert np.array_equal(contents(resumed, STATE_KINDS)[key], RandomState(resumed.architecture).values[key])


def test_modules_for_further_tokens_start_fresh_and_are_not_exported(tmp_path, caplog):
    caplog.set_level("INFO")
    start, base = started(toy_config("llama_tied", mtp_depth=1)), contents(open_toy("llama_tied"))
    assert "so they start fresh" in caplog.text
    assert_identical(contents(start), contents(InitialWeights(start.architecture, 0)) | base)
    export_weights(for_inference(open_checkpoint(save(tmp_path / "step", start))), None, "hf", tmp_path / "out")
    assert "Leaving out the modules of multi-token prediction" in caplog.text
    assert_identical(contents(open_weights(str(tmp_path / "out"), ModelConfig())), base)
    with pytest.raises(UserError, match="LoRA would not train new ones"):
        InitialState(
            open_start(toy_config("llama_tied", LORA)),
            replace(start.architecture, lora=Lora(**LORA | {"targets": tuple(LORA["targets"])})),
            0,
        )


def test_version_3_still_loads():
    """Made as version 2, with `"modules_to_save": "embedding"`."""
    resumed = open_start(toy_config("gpt2"), open_checkpoint(REFERENCES / "checkpoint_v3"))
    found, saved = contents(resumed, STATE_KINDS), RandomState(resumed.architecture).values
    assert all(np.array_equal(found[kind, "embedding.tokens"], saved[kind, "embedding.tokens"]) for kind in STATE_KINDS)


@pytest.mark.parametrize("name", ["llama_tied", "llama_biased", "gpt2", "bloom"])
def test_tables_beside_an_adapter_are_saved_merged_and_exported(tmp_path, name):
    config = toy_config(name, LORA | {"modules_to_save": ["embed_tokens", "lm_head"]})
    saved = open_start(config, open_checkpoint(save_adapter(tmp_path / "step", config, mp=2, pp=2)))
    merged, trained = contents(for_inference(saved)), RandomState(saved.architecture).values
    for table in {"embedding.tokens", "head.weight"} & saved.tensors.keys():
        assert np.array_equal(merged[WEIGHTS, table], trained[WEIGHTS, table])
    (tmp_path / "peft").mkdir()
    export_adapter(saved, None, tmp_path / "peft")
    again = for_inference(open_start(toy_config(name, {"weights": str(tmp_path / "peft")})))
    assert again.architecture == saved.architecture.bare()
    for key, values in contents(again).items():
        np.testing.assert_allclose(values, merged[key], atol=1e-5)


def test_a_starts_by_pefts_rule_in_every_family():
    start = started(Config(model={"family": "cpm", **TINY, "hidden": 256}, lora={"rank": 16}))
    a = contents(start)[WEIGHTS, f"{QUERY}.lora_a"]
    assert np.abs(a).max() <= 256**-0.5
    assert a.std() == pytest.approx((3 * 256) ** -0.5, rel=0.05)


def test_a_base_with_modules_for_further_tokens_takes_an_adapter(tmp_path):
    base = str(save(tmp_path / "base", started(toy_config("llama_tied", mtp_depth=1))))
    config = Config(model={"weights": base, "mtp_depth": 1}, lora=LORA)
    mindllm.check(config)
    saved = open_start(config, open_checkpoint(save_adapter(tmp_path / "step", config)))
    assert "mtp.0.attention.query.lora_a" in saved.tensors
    assert for_inference(saved).tensors.keys() == open_toy("llama_tied").tensors.keys()
    with pytest.raises(UserError, match="LoRA would not train new ones"):
        mindllm.check(toy_config("llama_tied", LORA, mtp_depth=1))
