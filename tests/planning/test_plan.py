"""`mindllm plan`, and the memory check in `check` and `train`."""

import itertools
import logging
import re
from pathlib import Path

import pytest

from mindllm import Config, UserError, check, load_config, plan, train
from mindllm.config.cluster import ParallelConfig
from mindllm.config.loading import with_overrides
from mindllm.families import resolve_architecture
from mindllm.planning import check_layout, check_memory
from mindllm.planning.chips import find_chip
from mindllm.planning.search import Planner, with_layout

ROOT = Path(__file__).parents[2]
RECIPE = ROOT / "configs" / "baichuan2" / "finetune_7b_64gb.yaml"
SEVEN_B = "model.family=baichuan model.size=7b data.seq_length=4096 data.mask=segments train.precision=bf16"


def seven_b(*settings):
    return with_overrides(Config(), " ".join([SEVEN_B, *settings]).split())[0]


def suggested(message):
    return [line.split() for line in re.findall(r"^ +(.*=.*?)  \(about", message, re.MULTILINE)]


def test_the_command_ranks_without_mindspore_and_writes_a_config_that_passes_check(cli, tmp_path):
    probe = "import sys; from mindllm.cli import main; sys.exit(main() or 'mindspore' in sys.modules)"
    request = ["--cards", 64, "--chip", "910B3", "--out", tmp_path / "best.yaml", "train.global_batch=256", "--json"]
    report = cli("plan", "--config", RECIPE, *request, program=("-c", probe)).json
    speeds = [layout["tokens_per_second"] for layout in report["layouts"]]
    assert len(speeds) > 10 and speeds == sorted(speeds, reverse=True)
    assert all(layout["memory_bytes"]["peak"] <= 0.9 * 58 * 2**30 for layout in report["layouts"])
    assert "estimates" in report["notes"][-1]

    best, written = report["layouts"][0], load_config(tmp_path / "best.yaml")
    given = load_config(RECIPE, ["chip=910B3", "train.global_batch=256"])
    assert written == with_layout(given, ParallelConfig(**best["parallel"]), best["micro_batch"])
    assert written.parallel.cards == 64
    assert check(written, ["data.train=[]"])["peak_memory_bytes"] == best["memory_bytes"]["peak"]


def test_the_text_gives_the_best_as_overrides_beside_the_layout_of_the_config():
    result = plan(RECIPE, ["parallel.recompute=full"])
    assert "As configured" in str(result) and "estimates" in str(result)
    assert result["configured"]["parallel"]["recompute"] == "full"
    overrides = re.search(r"The best: (.*)", str(result))[1].split()
    again = plan(RECIPE, ["parallel.recompute=full", *overrides])
    assert again["configured"] == result["layouts"][0] and "The best: as configured" in str(again)


@pytest.mark.parametrize("settings", ["train.global_batch=16", "train.global_batch=4 data.seq_length=32768"])
def test_no_layout_that_the_search_skips_is_faster(settings):
    config = seven_b(settings)
    arch = resolve_architecture(config.model)
    planner, speeds = Planner(config, arch, find_chip("910B2")), []
    flags, sizes = [False, True], [1, 2, 4, 8]
    for cp, mp, (pp, interleave), rows, sequence, shards, recompute in itertools.product(
        sizes, sizes, [(1, 1), (2, 1), (2, 4)], [*sizes, 16], flags, range(3), ["none", "selective", "full"]
    ):
        if cp * mp * pp <= 8 and config.data.seq_length // cp >= 2048:
            keys = {"sequence": sequence, "shard_optimizer": shards > 0, "shard_accumulators": shards > 1}
            degrees = {"dp": 8 // (cp * mp * pp), "cp": cp, "mp": mp, "pp": pp, "interleave": interleave}
            parallel = ParallelConfig(**degrees, **keys, recompute=recompute)
            if planner.is_valid(parallel, rows) and (one := planner.estimate(with_layout(config, parallel, rows))).fits:
                speeds.append(one.tokens_per_second)
    assert planner.rank(8)[0].tokens_per_second >= max(speeds)


def test_one_long_row_is_split_by_cp_and_a_deep_pipeline_is_interleaved():
    long_row = seven_b("model.family=qwen2 data.seq_length=131072 train.global_batch=1")
    assert plan(long_row, cards=16)["layouts"][0]["parallel"]["cp"] > 1  # It has only four key heads.
    layouts = [layout["parallel"] for layout in plan(seven_b("train.global_batch=16"), cards=8)["layouts"]]
    assert next(found for found in layouts if found["pp"] == 4)["interleave"] > 1


def test_a_layout_that_does_not_fit_is_told_the_single_changes_that_would():
    config = seven_b("parallel.dp=8 parallel.shard_optimizer=true train.global_batch=32")
    result = plan(config)
    assert not result["configured"]["fits"] and "parallel.recompute=full" in result["single_changes"]
    assert f"One change makes it fit: {result['single_changes'][0]}" in str(result)
    for change in result["single_changes"]:
        assert " " not in change and check(config, [change])["peak_memory_bytes"] <= 0.9 * 58 * 2**30


@pytest.mark.parametrize(
    "settings",
    [
        "model.family=gpt_moe model.size=0.35b-64 data.seq_length=2048",
        "model.family=qwen2 data.seq_length=4094 model.mtp_depth=1",
        "model.family=bloom model.size=7b1 lora.rank=8",
        "train.freeze=[embedding.*,layers.0.*,layers.1.*,layers.2.*,layers.3.*]",
    ],
)
def test_every_layout_listed_passes_the_checks(settings):
    config = seven_b(settings, "train.global_batch=24")
    arch = resolve_architecture(config.model, lora=config.lora)
    layouts = Planner(config, arch, find_chip("910B2")).rank(8)
    assert len(layouts) > 2 and not any(check_layout(layout.config, arch) for layout in layouts)
    assert any(layout.config.parallel.ep > 1 for layout in layouts) == bool(arch.experts)


def test_a_large_head_gets_a_short_last_stage():
    layouts = plan(seven_b("model.family=bloom model.size=7b1 train.global_batch=64"), cards=8)["layouts"]
    (found,) = (each["parallel"] for each in layouts if [each["parallel"][key] for key in ("mp", "pp")] == [4, 2])
    assert [sum(found["stage_layers"][stage::2]) for stage in (0, 1)] == [17, 13]  # the head is worth five layers


@pytest.mark.parametrize(
    ("settings", "request_", "message"),
    [
        ("", {"cards": 12}, "1, 2, 4 or a multiple of 8"),
        ("", {"cards": 0}, "1, 2, 4 or a multiple of 8"),
        ("", {"chip": "H100"}, "choose one of .*910B2"),
        ("", {"chip": "910A"}, "no bf16"),
        ("", {"cards": 1}, "No layout fits 1 x 910B2. Use --cards 4"),
        ("data.seq_length=1048576", {"cards": 8}, "nor more of them: shorten data.seq_length"),
        ("", {"cards": 4096}, "train.global_batch: no layout can use 4096 x 910B2"),
        ("", {"cards": 8, "out": RECIPE}, "exists"),
        ("", {"cards": 8, "out": RECIPE / "best.yaml"}, "Cannot write"),
    ],
)
def test_a_request_that_cannot_be_met_says_what_can(settings, request_, message):
    with pytest.raises(UserError, match=message):
        plan(seven_b(settings), **request_)


@pytest.mark.parametrize("cards", [1, 8])
def test_unsharded_state_is_refused_with_layouts_that_pass(cards, caplog):
    config = seven_b(f"parallel.dp={cards}")
    with pytest.raises(UserError, match=r"112\.0 GB on a card \(16 bytes for each") as refusal:
        check(config)
    change, _, layouts = str(refusal.value).partition("mindllm plan")
    assert suggested(change) == [["parallel.shard_optimizer=true"]] * (cards > 1) and len(suggested(layouts)) == 3
    for overrides in suggested(str(refusal.value)):
        assert check(config, overrides)["config"]["parallel"]["dp"] <= 8
    assert not caplog.records


def test_activations_past_the_card_are_a_warning(caplog):
    config = seven_b("parallel.dp=8 parallel.shard_optimizer=true train.global_batch=32")
    assert check(config)["peak_memory_bytes"] > 58 * 2**30
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and "probably run out of memory" in record.message
    assert check(config, suggested(record.message)[0])["peak_memory_bytes"] < 0.9 * 58 * 2**30


@pytest.mark.parametrize("settings", ["device=cpu", "generation.max_new_tokens=8", "lora.rank=8 train.global_batch=1"])
def test_one_device_is_enough_where_no_card_holds_the_optimizer(settings, caplog):
    assert check(seven_b(settings)).passed and not caplog.records


def test_the_pool_that_the_config_sets_is_the_limit():
    config = seven_b("parallel.dp=8 parallel.shard_optimizer=true")
    assert check(config).passed
    with pytest.raises(UserError, match=r"\(10 GiB\)"):
        check(config, ["ascend.max_memory_gb=10"])


def test_train_refuses_before_it_starts_a_card(tiny_recipe, tmp_path):
    shape = ["model.hidden=8192", "model.heads=64", "model.layers=16", f"output_dir={tmp_path}"]
    with pytest.raises(UserError, match="optimizer state alone"):
        train(tiny_recipe, ["device=ascend", *shape])


def test_a_run_is_held_to_the_device_that_it_finds(caplog):
    config = seven_b("parallel.dp=2 parallel.shard_optimizer=true train.precision=fp16")
    arch = resolve_architecture(config.model)
    assert "910A" in dict(check_memory(config, arch, find_chip("910A")))["parallel"]
    huge = seven_b("model.family=bloom model.size=176b")
    assert check_memory(huge, resolve_architecture(huge.model), None) == []
    assert "this machine has" in caplog.text


def test_every_recipe_is_estimated_to_fit():
    for path in ROOT.glob("configs/*/*.yaml"):
        config = load_config(path)
        if config.parallel.cards > 1:
            arch = resolve_architecture(config.model, lora=config.lora)
            assert Planner(config, arch, find_chip(config.chip)).estimate(config).fits, path
