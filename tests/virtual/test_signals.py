"""Signals and lost processes in a job of two virtual cards, through MindSpore's Ascend runtime and real msrun."""

import re
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from mindllm.checkpoint import latest_checkpoint
from tests.virtual.kit import MINDLLM

pytestmark = pytest.mark.prove

TIMEOUTS = {"MS_NODE_TIMEOUT": "1800", "HCCL_CONNECT_TIMEOUT": "7200", "HCCL_EXEC_TIMEOUT": "7200"}


@pytest.fixture
def training(tiny_recipe, tmp_path, monkeypatch):
    """Starts an endless job, and gives its first process and msrun's, by rank, once it has taken a step."""
    for name in TIMEOUTS:
        monkeypatch.delenv(name, raising=False)
    settings = ["--config", tiny_recipe, f"output_dir={tmp_path}/out", "device=ascend", "parallel.dp=2"]
    metrics, log = tmp_path / "out/metrics.jsonl", tmp_path / "job.log"

    @contextmanager
    def start(*starter):
        command = [*MINDLLM, "virtual", "--cards=2", "--", *starter, *settings, "train.steps=1000000", "data.eval=[]"]
        with log.open("w") as file:
            job = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT, cwd=tmp_path)
        children = []
        try:
            while not (metrics.exists() and metrics.stat().st_size):
                assert job.poll() is None, log.read_text()
                time.sleep(0.1)
            children = job.children()  # msrun also starts a `tail` for each rank
            yield job, {name_of(child): child for child in children if "--config" in child.cmdline()}
        finally:
            for process in (*children, job):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            job.wait(30)

    return start


def name_of(process):
    return "scheduler" if process.environ()["MS_ROLE"] == "MS_SCHED" else int(process.environ()["RANK_ID"])


def blocks_ctrl_c(status):
    try:
        return int(re.search(r"SigBlk:\s*(\w+)", status.read_text())[1], 16) >> (signal.SIGINT - 1) & 1
    except (FileNotFoundError, ProcessLookupError):  # The thread has ended.
        return True


@pytest.mark.parametrize(("target", "number"), [("launcher", signal.SIGTERM), (1, signal.SIGINT)])
def test_a_signal_from_outside_saves_and_stops(training, tmp_path, free_port, read_metrics, target, number):
    with training(*MINDLLM, "launch", f"--master-port={free_port}") as (launcher, processes):
        assert [TIMEOUTS.items() <= process.environ().items() for process in processes.values()] == [True] * 3
        threads = [Path(f"/proc/{processes[1].pid}/task/{thread.id}/status") for thread in processes[1].threads()]
        assert sum(not blocks_ctrl_c(status) for status in threads) == 1  # the relay, while it waits
        processes.get(target, launcher).send_signal(number)
        assert launcher.wait(120) in (143, 128 + number)
    assert "the workers were stopped by a signal" in (tmp_path / "job.log").read_text()
    assert latest_checkpoint(tmp_path / "out").step == len(read_metrics(tmp_path / "out"))


def test_a_killed_scheduler_fails_the_launch(training, tmp_path, free_port):
    with training(*MINDLLM, "launch", f"--master-port={free_port}") as (launcher, processes):
        processes["scheduler"].kill()
        assert launcher.wait(120) == 128 + signal.SIGKILL
        assert [process.is_running() for process in processes.values()] == [False] * 3
    assert "the scheduler ended first, with signal 9" in (tmp_path / "job.log").read_text()


def test_a_rank_in_a_collective_ends_by_itself_without_the_scheduler(training, tmp_path, free_port, monkeypatch):
    """Under msrun alone, with no launcher to end it or to set its timeouts."""
    monkeypatch.setenv("MS_SUBMODULE_LOG_v", "{DISTRIBUTED:1}")
    monkeypatch.setenv("MS_HEARTBEAT_RETRY_TIMEOUT", "5")
    msrun = ["msrun", "--worker_num=2", "--local_worker_num=2", f"--master_port={free_port}", "--join=True"]
    with training(*msrun, Path(__file__).parents[2] / "run/run_train.py") as (job, processes):
        job.suspend()
        processes[0].suspend()  # as if its node had fallen silent
        processes["scheduler"].kill()
        deadline = time.monotonic() + 120
        while processes[1].status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.1)
    log = (tmp_path / "worker_1.log").read_text()
    assert "Node timeout after exception is 1800 seconds" in log
    assert "error: this rank lost a peer or msrun's scheduler" in log
