"""Worked examples of goodput, and of finding a slow rank."""

import numpy as np
import pytest

from mindllm.heartbeat import Attempt
from mindllm.report.goodput import read_goodput
from mindllm.training import goodput
from mindllm.training.goodput import GoodputMeter
from mindllm.training.stragglers import slow_rank


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Starts at a time, takes 100 s to compile, and then steps of 20 s."""

    def run(start, *, steps, kept=0, lost=0, launcher=None, finishes=False):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in Attempt("", *launcher, True).environment().items() if launcher else ():
                patch.setenv(name, value)
            patch.setattr(goodput.time, "time", lambda: now)
            now, meter = start, GoodputMeter(tmp_path / "goodput.json", start, is_new_run=False)
            meter.go_back(lost, 20.0 * kept, rollbacks=0)
            for step in range(1, steps + 1):
                now = start + 100 + 20 * step
                meter.add_step(20.0, None)
            meter.write(finishes)
        return str(read_goodput(tmp_path / "goodput.json"))

    return run


def test_a_week_of_rest_does_not_count_and_a_longer_run_is_no_restart(job):
    assert job(1000, steps=15) == "0 restarts, 0 lost steps, goodput 75.0%"
    assert job(600_000, kept=10, lost=5, steps=15, finishes=True) == "1 restart, 5 lost steps, goodput 62.5%"
    assert job(900_000, kept=25, steps=5) == "1 restart, 5 lost steps, goodput 60.0%"


def test_under_one_launcher_the_time_between_attempts_counts_and_so_do_false_starts(job):
    job(1000, steps=15, launcher=(1000.0, 0))
    assert job(1600, kept=10, lost=5, steps=15, launcher=(1000.0, 3)) == "3 restarts, 5 lost steps, goodput 50.0%"


@pytest.mark.parametrize("content", ["", "[]", '{"restarts": -1}', '{"seconds": "long"}'])
def test_a_damaged_file_is_said_and_fails_nothing(tmp_path, caplog, content):
    (tmp_path / "goodput.json").write_text(content)
    assert read_goodput(tmp_path / "goodput.json") is None and "goodput.json" in caplog.text


def test_only_a_rank_that_is_slow_in_every_round_is_named():
    rounds = np.tile([2.0, 0.01, 0.001], (5, 4, 1))
    rounds[:4, 2, 2] = 0.002
    rounds[:, 0, 1] = 0.1  # a twentieth of a step
    assert slow_rank(rounds) is None
    rounds[4, 2, 2] = 0.0015
    assert slow_rank(rounds) == (2, "a matrix product takes 1.5 times as long there as on the others")
    rounds[:, 3, 1] = 0.51
    assert slow_rank(rounds) == (3, "its host takes 0.5 s longer for each step than the others'")
