"""Real processes, stopped by real signals, must end where an unbroken run ends."""

import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

import mindllm
from mindllm.checkpoint import history, latest_checkpoint
from mindllm.errors import UserError
from mindllm.spec.params import STATE_KINDS
from tests.checkpoint.toys import assert_identical, contents
from tests.ports import free_ports
from tests.training.test_resume import untimed

SETTINGS = [
    *("model.dropout=0.1", "train.precision=fp16", "train.loss_scale={initial: 1048576, window: 7}"),
    *("train.micro_batch=4", "data.eval=[]", "data.shuffle=true", "optimizer.schedule=cosine"),
]


class Job:
    def __init__(self, recipe, folder, workers, *overrides):
        self.recipe, self.folder, self.workers, self.overrides = recipe, folder, workers, overrides

    @contextmanager
    def started(self):
        (port,) = free_ports(1)
        command = ["train"] if self.workers == 1 else ["launch", f"--master-port={port}", f"parallel.dp={self.workers}"]
        command += [f"--config={self.recipe}", f"output_dir={self.folder}", *SETTINGS, *self.overrides]
        with self.log.open("w") as log:
            process = psutil.Popen([sys.executable, "-m", "mindllm", *command], stdout=log, stderr=subprocess.STDOUT)
        try:
            yield process
        finally:
            if process.poll() is None:
                kill(process)

    @property
    def log(self):
        return self.folder.with_suffix(".log")

    def run(self):
        with self.started() as process:
            assert process.wait(600) == 0, self.log.read_text()

    def steps(self):
        path = self.folder / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def is_saving(self):
        folders = history.step_folders(self.folder)
        return bool(folders) and not history.is_complete(folders[max(folders)])

    def wait_until(self, process, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.001)


def kill(process):
    """The command alone, as `kill -9` would. Whatever it started must go by itself."""
    children = process.children(recursive=True)
    process.kill()
    process.wait(30)
    for child in psutil.wait_procs(children, timeout=0.5)[1]:
        with suppress(psutil.NoSuchProcess):
            child.kill()


def worker(launcher, rank):
    return next(child for child in launcher.children() if child.environ().get("RANK_ID") == str(rank))


def assert_same_run(job, unbroken, read_metrics):
    assert untimed(read_metrics(job.folder)) == untimed(read_metrics(unbroken.folder))
    assert_identical(*(contents(latest_checkpoint(each.folder), STATE_KINDS) for each in (job, unbroken)))


def test_ctrl_c_saves_and_a_second_job_is_refused(tiny_recipe, tmp_path):
    job = Job(tiny_recipe, tmp_path / "run", 1, "train.steps=100000")
    with job.started() as process:
        job.wait_until(process, job.steps)
        with pytest.raises(UserError, match=f"Another job \\(process {process.pid} on"):
            mindllm.train(tiny_recipe, [f"output_dir={job.folder}"])
        process.send_signal(signal.SIGINT)
        assert process.wait(60) in (130, 143), job.log.read_text()
    assert latest_checkpoint(job.folder).step == job.steps()
    assert "stopped by a signal, and saved" in job.log.read_text()


@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.ci), pytest.param(2, marks=pytest.mark.prove)])
def test_sigterm_to_one_rank_saves_all_and_a_kill_loses_nothing(tiny_recipe, tmp_path, read_metrics, workers):
    settings = ("train.steps=150", "checkpoint.every=50")
    job, unbroken = (Job(tiny_recipe, tmp_path / name, workers, *settings) for name in ("broken", "unbroken"))
    with job.started() as process:
        job.wait_until(process, job.steps)
        (process if workers == 1 else worker(process, 1)).terminate()
        assert process.wait(60) == 143, job.log.read_text()
    assert latest_checkpoint(job.folder).step == job.steps() < 50
    with job.started() as process:
        job.wait_until(process, lambda: job.steps() > 70)
    job.run()
    unbroken.run()
    assert_same_run(job, unbroken, read_metrics)


@pytest.mark.prove
@pytest.mark.parametrize("workers", [1, 2])
def test_twenty_kills(tiny_recipe, tmp_path, read_metrics, workers):
    settings = ("train.steps=300", "checkpoint.every=5")
    job, unbroken = (Job(tiny_recipe, tmp_path / name, workers, *settings) for name in ("broken", "unbroken"))
    moments, in_mid_save = random.Random(workers), 0
    for number in range(20):
        target = job.steps() + moments.randint(1, 9)
        with job.started() as process:
            if number % 5 == 0:  # while it starts, prepares its data or resumes
                time.sleep(moments.uniform(1, 5))
            else:
                job.wait_until(process, lambda target=target: job.steps() >= target)
                if number % 2:
                    job.wait_until(process, job.is_saving)
                time.sleep(moments.uniform(0, 0.01))
            assert process.poll() is None, job.log.read_text()
        in_mid_save += number % 5 != 0 and job.is_saving()
    print(f"{in_mid_save} of 20 kills left a checkpoint half written; the last came at step {job.steps()}")
    assert in_mid_save >= 3
    job.run()
    unbroken.run()
    assert any(line["overflow"] for line in read_metrics(job.folder))
    assert_same_run(job, unbroken, read_metrics)
