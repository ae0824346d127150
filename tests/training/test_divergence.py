"""Loss spikes and streaks of overflows: what is taken for one, what is kept, and going back."""

import json
import math
import random
import signal
from dataclasses import replace

import pytest

import mindllm
from mindllm.checkpoint import history, latest_checkpoint
from mindllm.config import Config
from mindllm.config.training import TrainConfig
from mindllm.errors import RunError
from mindllm.spec.params import STATE_KINDS
from mindllm.training.divergence import Divergence
from mindllm.training.run_dir import RunDir
from mindllm.training.schedule import Schedule
from mindllm.training.signals import Stopped
from mindllm.training.state import SKIPPED, LossScale, TrainState
from tests.checkpoint.toys import assert_identical, contents

OVERFLOW = None


def after(losses):
    divergence = Divergence()
    for step, loss in enumerate(losses, 1):
        result = replace(SKIPPED, loss=loss or math.nan, overflow=loss is OVERFLOW, skipped=loss is OVERFLOW)
        divergence = divergence.after(step, result)
    return divergence


@pytest.mark.parametrize(
    ("losses", "offending"),
    [
        ([2.0] * 20 + [2.4, 2.0], (0, 0)),
        ([2.0] * 20 + [2.6, 2.0], (20, 21)),
        ([2.0] * 20 + [OVERFLOW] * 2 + [2.0], (0, 0)),
        ([2.0] * 20 + [OVERFLOW] * 3 + [2.0], (20, 23)),
        ([OVERFLOW] * 12 + [2.0], (0, 12)),
        ([2.0] * 20 + [9.0] * 500, (20, 520)),
        ([2.0] * 20 + [9.0] + [2.0] * 5 + [9.0], (20, 27)),
        ([2.0] * 20 + [9.0] + [2.0] * 15 + [9.0], (36, 37)),
    ],
    ids=["a ripple", "a spike", "a scale too high", "a streak", "the start", "for good", "a relapse", "a later one"],
)
def test_what_counts_as_divergence_and_where_it_began(losses, offending):
    divergence = after(losses)
    assert (divergence.first, divergence.last) == offending


@pytest.mark.parametrize("noise", [0.01, 0.5])
def test_a_noisy_run_that_learns_has_no_spike(noise):
    draw = random.Random(0).gauss
    assert not after([3 + 8 / math.sqrt(step) + draw(0, noise) for step in range(1, 5000)]).first


@pytest.fixture
def job(tiny_recipe, tmp_path):
    settings = ["train.steps=40", "train.micro_batch=null", "data.eval=[]", "checkpoint={every: 5, keep: 1}"]
    return mindllm.load_config(tiny_recipe, [f"output_dir={tmp_path}/run", *settings])


def ruin_the_weights_at(monkeypatch, *steps, rate=math.inf):
    usual = Schedule.learning_rate
    monkeypatch.setattr(Schedule, "learning_rate", lambda self, step: rate if step in steps else usual(self, step))


def state_of(folder):
    return contents(latest_checkpoint(folder), STATE_KINDS)


def test_the_last_good_checkpoint_outlasts_a_streak_of_overflows(job, tmp_path, monkeypatch):
    """Step 15 looks sound and is saved, but it is the one that does the harm."""
    ruin_the_weights_at(monkeypatch, 15)
    with pytest.raises(RunError, match=r"10 steps in a row overflowed.*add checkpoint\.resume=10\."):
        mindllm.train(job)
    assert list(history.complete_folders(tmp_path / "run")) == [10, 20]


def test_the_last_good_checkpoint_outlasts_a_spike(job, tmp_path, monkeypatch, caplog):
    ruin_the_weights_at(monkeypatch, 22, rate=1.0)
    mindllm.train(job)
    assert list(history.complete_folders(tmp_path / "run")) == [20, 40]
    assert "at step 23. The last checkpoint before step 22 is kept" in caplog.text


def test_rollbacks_are_bounded_and_outlast_a_stop(job, tmp_path, monkeypatch, read_metrics):
    def stop_once(self, line, log=RunDir.log):
        log(self, line)
        if line.get("rollback") and not stops:
            stops.append(signal.raise_signal(signal.SIGTERM))

    stops = []
    ruin_the_weights_at(monkeypatch, 3, 21)
    monkeypatch.setattr(RunDir, "log", stop_once)
    with pytest.raises(Stopped):
        mindllm.train(job, ["train.max_rollbacks=1"])
    with pytest.raises(RunError, match="stopped at step 31"):
        mindllm.train(job, ["train.max_rollbacks=1"])
    result = mindllm.train(job, ["train.max_rollbacks=2"])
    passed_over = {line["step"]: line["rollback"] for line in read_metrics(tmp_path / "run") if line["skipped"]}
    assert passed_over == dict.fromkeys(range(3, 14), 1) | dict.fromkeys(range(21, 32), 2)
    assert (result["rollbacks"], result["restarts"], result["lost_steps"]) == (2, 2, 13 + 1 + 11)


def test_a_rollback_never_starts_a_long_run_afresh(job, tmp_path, monkeypatch):
    mindllm.train(job, ["train.steps=15"])
    ruin_the_weights_at(monkeypatch, 16)
    monkeypatch.setattr(history, "survivors", lambda steps, policy: {steps[-1]})
    monkeypatch.setattr(Divergence, "doubtful", set())
    with pytest.raises(RunError, match="has no earlier checkpoint left"):
        mindllm.train(job, ["train.max_rollbacks=1"])


def with_noise(tiny_recipe, folder):
    """Settings under which the run, after some 50 steps, meets a stretch of bytes that the text never has."""
    texts = (tiny_recipe.parent / "train.jsonl").read_text().splitlines()
    noise = json.dumps({"text": "".join(chr(random.Random(n).randrange(0x4E00, 0x9FFF)) for n in range(250))})
    (folder / "spiked.jsonl").write_text("\n".join([*texts[:70], noise, *texts[70:]]))
    return [f"data.train={folder}/spiked.jsonl", "data.shuffle=false", "train.steps=80", "checkpoint.every=10"]


def test_a_spike_is_rolled_back_as_one_would_by_hand_and_the_run_then_learns(tiny_recipe, tmp_path, read_metrics):
    spiked = [*with_noise(tiny_recipe, tmp_path), "train.micro_batch=null", "train.eval_every=20", "model.dropout=0.1"]
    result = mindllm.train(tiny_recipe, [*spiked, f"output_dir={tmp_path}/run", "train.max_rollbacks=3"])
    lines = read_metrics(tmp_path / "run")
    first, *_, last = (line["step"] for line in lines if "rollback" in line)
    assert [line["step"] for line in lines] == list(range(1, 81)) and not any("spike" in line for line in lines)
    assert result["rollbacks"] == 1 and "1 rollback, " in str(result).splitlines()[-1]

    mindllm.train(tiny_recipe, [*spiked, f"output_dir={tmp_path}/by_hand", f"train.skip_steps={first}-{last}"])
    assert_identical(state_of(tmp_path / "run"), state_of(tmp_path / "by_hand"))
    mindllm.train(tiny_recipe, [*spiked, f"output_dir={tmp_path}/left"])
    left = read_metrics(tmp_path / "left")
    assert [line["step"] for line in left if "spike" in line] == list(range(first + 1, last - 2))
    held_out = {line["step"]: line["eval_loss"] for line in lines if "eval_loss" in line}
    print(f"\nsteps {first}-{last} peak at {max(line['loss'] for line in left[first:last]):.2f}; held out: {held_out}")
    assert held_out[80] < min(held_out[40], held_out[60])


def test_the_best_checkpoint_from_before_a_spike_stays_while_a_rollback_may_need_it():
    state = TrainState(LossScale(1.0))
    for step, accuracy in [(4, 0.1), (8, 0.2), (21, 0.3), (22, 0.4)]:
        state = replace(state, step=step, divergence=after([*[2.0] * 20, 9.0, 9.0][:step])).scored(accuracy)
    assert (state.doubtful(TrainConfig()), state.doubtful(TrainConfig(max_rollbacks=1))) == ({20}, {8 + 1, 20})


def test_what_a_second_rollback_blames_does_not_depend_on_the_checkpoints():
    config, diverged = Config(), TrainState(LossScale(1.0), 24, divergence=after([2.0] * 20 + [9.0] * 4))
    sound, ends = replace(SKIPPED, loss=2.0, skipped=False), []
    for saved in (10, 19):
        state = TrainState(LossScale(1.0), saved, divergence=after([2.0] * saved)).with_rollback(diverged)
        while state.step < 24:
            state = state.after(SKIPPED if state.rollback_of(state.step + 1) else sound, config)
        ends.append(state.divergence)
    assert ends[0] == ends[1]
