"""What a run says of itself afterwards is true: its exit, its metrics, and the rows of each step."""

import itertools
import json
import os
import shlex
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import mindllm
from mindllm.config import Config
from mindllm.errors import RunError
from mindllm.training import run_dir
from mindllm.training.callbacks import MetricsLog
from mindllm.training.schedule import Schedule
from mindllm.training.signals import Stopped
from mindllm.training.state import LossScale, TrainState


@pytest.fixture
def job(tiny_recipe, tmp_path):
    return mindllm.load_config(tiny_recipe, [f"output_dir={tmp_path}/run", "train.steps=4", "train.micro_batch=null"])


def test_weights_that_are_not_finite_fail_every_command(job, tmp_path):
    mindllm.train(job, ["train.steps=1"])
    mindllm.export(job, to="hf", out=tmp_path / "hf")
    with (tmp_path / "hf/model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32("nan").tobytes())
    broken = [f"model.weights={tmp_path}/hf", f"output_dir={tmp_path}/broken"]
    for _ in ("first", "again"):
        with pytest.raises(RunError, match="none of the run's 4 steps changed the weights"):
            mindllm.train(job, broken)
    with pytest.raises(RunError, match="is not finite"):
        mindllm.evaluate(job, broken)
    with pytest.raises(RunError, match="is not finite"):
        mindllm.export(job, broken, to="hf", out=tmp_path / "again")


def test_a_run_that_ends_in_futile_overflows_has_failed():
    ends = [TrainState(LossScale(1.0, futile_steps=count), step=9, updates=5).failure() for count in (0, 1, 2)]
    assert ends[:2] == [None, None] and "has diverged" in ends[2]


def test_a_signal_on_an_evaluation_step_loses_no_evaluation(job, tmp_path, monkeypatch, read_metrics):
    mindllm.train(job, ["train.eval_every=2", f"output_dir={tmp_path}/unbroken"])
    log = run_dir.RunDir.log
    monkeypatch.setattr(
        run_dir.RunDir,
        "log",
        lambda self, line: (log(self, line), line["step"] % 2 and signal.raise_signal(signal.SIGTERM)),
    )
    with pytest.raises(Stopped, match="step_000002"):
        mindllm.train(job, ["train.eval_every=2"])
    mindllm.train(job, ["train.eval_every=2"])  # whose last step gets a signal too
    ours, theirs = ([line.get("eval_loss") for line in read_metrics(tmp_path / name)] for name in ("run", "unbroken"))
    assert ours == theirs and list(map(bool, ours)) == [False, True, False, True]


def test_show_gives_the_rows_that_a_step_trained_on_whatever_the_batch_became(job):
    mindllm.train(job, ["data.shuffle=false", "train.global_batch=2"])
    later = ["data.shuffle=false", "train.global_batch=6", "train.steps=6", "checkpoint.allow_changes=true"]
    mindllm.train(job, later)
    shown = [[row["row"] for row in mindllm.show(job, later, step=step)["rows"]] for step in (4, 5, 6)]
    assert shown == [[6, 7], list(range(8, 14)), list(range(14, 20))]


@pytest.mark.parametrize(("every", "rows"), [*itertools.product([None, 1, 7, "epoch"], [3, 20, 64])])
def test_the_last_saves_are_found_without_walking_the_run(every, rows):
    schedule = Schedule(Config(train={"steps": 50}, checkpoint={"every": every, "keep_every": 16}), rows)
    every_save, found = list(filter(schedule.saves_after, range(21, 51))), schedule.last_saves(20)
    assert set(found) <= set(every_save) and found[-4:] == every_save[-4:] and {32, 48} <= set(found)


def test_the_metrics_are_cut_back_from_their_end(tmp_path):
    lines = [json.dumps({"step": step}) + "\n" for step in (1, 2, 3)]
    (path := tmp_path / "metrics.jsonl").write_text("".join(lines) + '{"step": 4')
    MetricsLog(path, 2).amend(2, {"eval_loss": 1})
    assert path.read_text() == lines[0] + '{"step": 2, "eval_loss": 1}\n'
    MetricsLog(path, 0)
    assert path.read_text() == ""


def test_a_suggested_command_quotes_its_path(tmp_path):
    said = str(mindllm.init("llama/finetune_8b_64gb", out=str(tmp_path / "my run.yaml")))
    assert Path(shlex.split(said.rpartition("run: ")[2])[-1]).is_file()


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_commands_that_only_look_or_are_refused_leave_no_trace(tiny_recipe, job, tmp_path, free_port):
    mindllm.show(job)
    assert not (tmp_path / "run").exists()
    mindllm.train(job, ["train.steps=1"])
    before, other = tree(tmp_path / "run"), tmp_path / "other.jsonl"
    other.write_text("".join((tiny_recipe.parent / "train.jsonl").read_text().splitlines(True)[5:]))
    assert mindllm.show(job, [f"data.train={other}"])["rows"] != mindllm.show(job)["rows"]
    mindllm.evaluate(job, [f"data.eval={other}"])
    mindllm.check(job)
    for command in (mindllm.train, partial(mindllm.launch_training, master_port=free_port)):
        for change in (f"data.train={other}", "seed=1"):
            with pytest.raises(mindllm.UserError, match="This run differs"):
                command(job, [change])
    assert tree(tmp_path / "run") == before


def test_the_held_out_loss_before_step_1_is_recorded(job, tmp_path, read_metrics):
    mindllm.train(job, ["optimizer.lr=1e-30"])  # too small to move a weight
    first, *_, last = read_metrics(tmp_path / "run")
    assert first["initial_eval_loss"] == last["eval_loss"] and "initial_eval_loss" not in last
