"""Whole runs through the scripts that users call."""

import math
import re
from pathlib import Path

import pytest

from mindllm.training.state import PATIENCE

ROOT = Path(__file__).parents[2]
STEPS = 60


@pytest.fixture(scope="module")
def trained(cli, tiny_recipe, tmp_path_factory):
    """An fp16 run that starts at a scale far too high."""
    folder = tmp_path_factory.mktemp("fp16")
    settings = ["--config", tiny_recipe, f"output_dir={folder}", "train.precision=fp16", "--json"]
    run = [f"train.steps={STEPS}", f"train.loss_scale.initial={2**32}", "train.eval_every=10", "checkpoint.every=25"]
    return folder, settings, cli(*settings, *run, program=[ROOT / "run/run_train.py"])


def test_fp16_overflows_skips_backs_off_and_then_learns(trained, read_metrics):
    lines = read_metrics(trained[0])
    assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
    skipped = next(index for index, line in enumerate(lines) if not line["overflow"])
    assert skipped > 10
    assert [line["loss_scale"] for line in lines[: skipped + 1]] == [2.0 ** (32 - n) for n in range(skipped + 1)]
    untouched = f"before training: {lines[9]['eval_loss']:.4f}"
    assert untouched in trained[2].stderr
    assert lines[-1]["eval_loss"] < lines[9]["eval_loss"] - 1


def test_train_reports_its_result_and_keeps_the_screen_clean(trained, read_metrics):
    folder, _, done = trained
    last = read_metrics(folder)[-1]
    expected = {"step": STEPS, "loss": last["loss"], "checkpoint": str(folder / "checkpoints/step_000060")}
    assert done.json.items() >= expected.items()
    assert sorted(path.name for path in folder.glob("checkpoints/*")) == ["step_000050", "step_000060"]
    assert "Compiling" in done.stderr and "tokens/s" in done.stderr
    assert "WARNING" not in done.stderr and "Warning" not in done.stderr


def test_eval_uses_the_newest_checkpoint(cli, trained, read_metrics):
    folder, settings, _ = trained
    done = cli(*settings, program=[ROOT / "run/run_eval.py"])
    assert "step_000060" in done.stderr
    assert done.json["loss"] == pytest.approx(read_metrics(folder)[-1]["eval_loss"], rel=1e-3)
    assert done.json["perplexity"] == pytest.approx(math.exp(done.json["loss"]))


def test_predict_gives_new_tokens_for_each_prompt(cli, trained):
    flags = ["--prompt", "The object", "Called to", "The object", "--max-new-tokens", "5"]
    first, _, third = cli(*trained[1], *flags, program=[ROOT / "run/run_predict.py"]).json["outputs"]
    assert first == third and 0 < len(first["token_ids"]) <= 5 and "The object" not in first["text"]


def test_a_run_stuck_at_the_lowest_scale_stops_and_says_why(cli, tiny_recipe, tmp_path, read_metrics):
    """One absurd update takes the weights out of fp16's range."""
    settings = ["train.precision=fp16", "train.loss_scale.initial=4", "optimizer.lr=1e6", "train.steps=100"]
    done = cli("train", "--config", tiny_recipe, f"output_dir={tmp_path}", "data.eval=[]", *settings, code=1)
    assert f"{PATIENCE} steps in a row overflowed at loss scale 1" in done.stderr
    assert re.search(r"not finite is that of \w+\.\w+", done.stderr) and "Traceback" not in done.stderr
    assert [line["overflow"] for line in read_metrics(tmp_path)] == [False] + [True] * (2 + PATIENCE)


@pytest.mark.prove
def test_fine_tuning_distilgpt2_lowers_its_held_out_loss(cli, tmp_path, read_metrics):
    settings = ["--config", ROOT / "configs/gpt2/finetune_distilgpt2.yaml", "--json"]
    cli("init", "gpt2/finetune_distilgpt2", cwd=tmp_path)
    held_out = tmp_path / "output/sample_text/held_out.jsonl"
    held_out.write_text("".join(held_out.read_text().splitlines(keepends=True)[:6]))
    before = cli("eval", *settings, cwd=tmp_path).json["loss"]
    cli(*settings, "train.steps=8", program=[ROOT / "run/run_train.py"], cwd=tmp_path)
    assert read_metrics(tmp_path / "output/distilgpt2")[-1]["eval_loss"] + 0.05 < before < 4.5


@pytest.mark.ci
def test_experts_and_further_tokens_learn_and_are_logged(cli, tiny_recipe, read_metrics, tmp_path):
    model = ["model.family=gpt_moe", "model.layers=2", "model.mtp_depth=1", "train.steps=20", "train.micro_batch=8"]
    cli("train", "--config", tiny_recipe, f"output_dir={tmp_path}", *model)
    first, *_, last = read_metrics(tmp_path)
    assert last["loss"] < first["loss"] - 0.5
    assert last["mtp_losses"][0] < first["mtp_losses"][0] - 0.5
    assert 0 < first["dropped_share"] < 0.75
    assert first["balance_loss"] == pytest.approx(1, abs=0.2)
    assert [sum(load) for load in last["expert_load"]] == pytest.approx([1], abs=1e-4)


def test_a_config_in_the_place_of_the_resolved_one_is_kept(cli, tiny_recipe, tmp_path):
    (tmp_path / "config.yaml").write_text(own := f"# Why these settings.\nbase_config: {tiny_recipe}\n")
    cli(
        "train",
        "--config",
        "config.yaml",
        "output_dir=.",
        "train={steps: 1, mode: pynative}",
        "data.eval=[]",
        cwd=tmp_path,
    )
    assert (tmp_path / "config.original.yaml").read_text() == own != (tmp_path / "config.yaml").read_text()
