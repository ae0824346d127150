"""Configs as people write them who come from other tools."""

import json

import pytest

import mindllm
from mindllm.config import Config
from mindllm.errors import UserError
from mindllm.families import resolve_architecture
from mindllm.spec.decoder import parameter_count
from tests.checkpoint.toys import copy_toy, open_toy
from tests.jobs import TOY, toy


def checked(*settings):
    return mindllm.check(Config(), [*TOY.split(), *settings])


def test_choices_are_read_in_any_letter_case():
    choices = ["device=Ascend", "train.precision=BF16", "optimizer.schedule=Cosine", "model.family=Llama"]
    choices += ["data.format=ShareGPT", "data.chat_format=Plain", "parallel.recompute=Full"]
    assert checked(*choices)["config"] == checked(*map(str.lower, choices))["config"]
    assert len({checked(f"chip={chip}")["peak_memory_bytes"] for chip in ("910B2", "910b2", "ascend910b2")}) == 1


@pytest.mark.parametrize(
    ("family", "targets", "expected"),
    [
        ("llama", "all", "down gate key output query up value"),
        ("gpt2", "all-linear", "down key output query up value"),
        ("llama", "q_proj,V_proj", "query value"),
        ("baichuan2", "[W_pack,down_proj]", "down key query value"),
    ],
)
def test_lora_targets_by_other_names(family, targets, expected):
    assert toy(f"model.family={family} lora.targets={targets}")[1].lora.targets == tuple(expected.split())


def test_restating_a_presets_heads_keeps_its_grouped_keys():
    arch = resolve_architecture(Config(model={"family": "llama", "size": "8b", "heads": 32}).model)
    assert parameter_count(arch) == 8_030_261_248


def test_rows_longer_than_the_models_positions_get_a_warning():
    assert checked("model.positions=16")["warnings"] == []
    assert "the model has 15 positions" in checked("model.positions=15")["warnings"][0]


def test_a_stage_with_no_adapter_blames_the_targets():
    with pytest.raises(UserError, match=r"lora\.targets: nothing is left to train in stage 1"):
        checked("model.family=gpt_moe", "lora.targets=down", "parallel.pp=2")


def test_a_key_that_transformers_has_a_default_for_may_be_missing(tmp_path):
    config = json.loads((file := copy_toy("llama_tied", tmp_path) / "config.json").read_text())
    del config["max_position_embeddings"]
    file.write_text(json.dumps(config))
    assert open_toy("llama_tied", file.parent).architecture.positions == 2048


@pytest.mark.parametrize(
    ("tool", "recipe"),
    [("LLaMA-Factory", "model_name_or_path: a/b\nstage: sft\ndataset: c"), ("ms-swift", "model: a/b\ndataset: c")],
)
def test_another_tools_recipe_gets_one_message(tmp_path, tool, recipe):
    (tmp_path / "a.yaml").write_text(recipe)
    with pytest.raises(UserError, match=rf"^\S+ is a recipe of {tool}, .*docs/migration\.md.*$"):
        mindllm.check(tmp_path / "a.yaml")
