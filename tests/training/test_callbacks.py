import math

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from mindllm import Config
from mindllm.training.callbacks import watching


def tensorboard_reads(folder, tag):
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Tensors(tag)
    return [(event.step, event.tensor_proto.float_val[0]) for event in events]


def attempt(folder, steps, loss, rank=0, **last):
    with watching(Config(output_dir=str(folder)), steps[0] - 1, rank) as notify:
        for step in steps:
            notify({"step": step, "loss": loss} | (last if step == steps[-1] else {}))


def test_tensorboard_forgets_the_steps_that_a_resume_runs_again(tmp_path):
    attempt(tmp_path, range(1, 3), 1.0, eval_loss=0.5)
    attempt(tmp_path, range(3, 9), 2.0, eval_loss=0.25)
    attempt(tmp_path, range(5, 7), 3.0)
    assert tensorboard_reads(tmp_path, "loss") == [(1, 1), (2, 1), (3, 2), (4, 2), (5, 3), (6, 3)]
    assert tensorboard_reads(tmp_path, "eval_loss") == [(2, 0.5)]
    attempt(tmp_path, range(1, 2), 4.0)
    assert tensorboard_reads(tmp_path, "loss") == [(1, 4)]


def test_a_step_is_in_the_file_before_the_next_so_a_kill_loses_none(tmp_path):
    with watching(Config(output_dir=str(tmp_path)), 0, 0) as notify:
        notify({"step": 1, "grad_norm": math.inf, "mtp_losses": [2.0]})
        assert tensorboard_reads(tmp_path, "grad_norm") == [(1, math.inf)]
        assert tensorboard_reads(tmp_path, "mtp_losses/1") == [(1, 2)]


def test_other_ranks_write_nothing(tmp_path):
    attempt(tmp_path, range(1, 3), 1.0, rank=1)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.ci
def test_a_real_run_that_goes_back_shows_what_its_log_holds(cli, tiny_recipe, tmp_path, read_metrics):
    command = ["train", "--config", tiny_recipe, f"output_dir={tmp_path}", "checkpoint={every: 2, keep: 3}"]
    cli(*command)
    cli(*command, "checkpoint.resume=2", "train.skip_steps=[3]", "train.steps=5")
    lines = read_metrics(tmp_path)
    assert [line["step"] for line in lines if not line["skipped"]] == [1, 2, 4, 5]
    for tag in ("tokens", "eval_loss"):
        expected = [(line["step"], pytest.approx(line[tag])) for line in lines if tag in line]
        initial = [(0, pytest.approx(lines[0]["initial_eval_loss"]))] if tag == "eval_loss" else []
        assert tensorboard_reads(tmp_path, tag) == initial + expected
