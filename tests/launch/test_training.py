"""Real training on CPU workers under real msrun, on the loopback address."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from mindllm.checkpoint import latest_checkpoint
from mindllm.errors import UserError
from mindllm.launch import Cluster, supervisor
from mindllm.spec.params import WEIGHTS
from tests.api.results import assert_as_promised
from tests.launch.test_supervisor import wait_until

ROOT = Path(__file__).parents[2]


def assert_same_weights(folder, other):
    ours, theirs = latest_checkpoint(folder), latest_checkpoint(other)
    for name, array in theirs.tensors.items():
        whole = tuple(slice(0, length) for length in array.shape)
        np.testing.assert_allclose(ours.read(WEIGHTS, name, whole), theirs.read(WEIGHTS, name, whole), atol=1e-5)


@pytest.fixture(scope="module")
def assert_matches_one_process(cli, tiny_recipe, read_metrics, tmp_path_factory):
    alone = tmp_path_factory.mktemp("alone")
    cli("train", "--config", tiny_recipe, f"output_dir={alone}")

    def check(folder):
        for ours, theirs in zip(read_metrics(folder), read_metrics(alone), strict=True):
            del ours["tokens_per_second"], theirs["tokens_per_second"]
            assert ours == pytest.approx(theirs, rel=1e-5)
        assert_same_weights(folder, alone)

    return check


@pytest.fixture
def settings(tiny_recipe, tmp_path):
    return ["--config", str(tiny_recipe), f"output_dir={tmp_path}/out", "parallel.dp=2"]


def start_launch(*arguments):
    return subprocess.Popen([sys.executable, "-m", "mindllm", "launch", *arguments], stderr=subprocess.PIPE, text=True)


def wait_for(path, launcher):
    while not (path.exists() and path.stat().st_size):
        assert launcher.poll() is None, launcher.stderr.read()
        time.sleep(0.1)


def test_two_workers_match_one_process(cli, settings, tmp_path, free_port, assert_matches_one_process):
    done = cli("launch", *settings, "--workers", "2", "--master-port", free_port, "--json")
    assert done.json["workers"] == 2 and "Step 6/6" in done.stderr
    assert_as_promised("launch", done.json)
    assert_matches_one_process(tmp_path / "out")


@pytest.mark.ci
def test_plain_msrun_works_and_its_scheduler_stays_out(settings, tmp_path, free_port, assert_matches_one_process):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    msrun = ["msrun", "--worker_num=2", "--local_worker_num=2", f"--master_port={free_port}", "--join=True"]
    subprocess.run(
        [*msrun, ROOT / "run/run_train.py", *settings], env=environment, cwd=tmp_path, check=True, timeout=300
    )
    assert_matches_one_process(tmp_path / "out")
    assert "Compiling" not in (tmp_path / "scheduler.log").read_text()


def test_the_scheduler_writes_nothing(monkeypatch, tiny_recipe, tmp_path):
    import mindllm
    from mindllm import launch

    monkeypatch.setenv("MS_ROLE", "MS_SCHED")
    monkeypatch.setattr(launch, "serve_as_scheduler", sys.exit)
    with pytest.raises(SystemExit):
        mindllm.train(tiny_recipe, [f"output_dir={tmp_path}/out"])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.ci
def test_two_nodes_match_one_process(settings, tmp_path, free_port, assert_matches_one_process):
    cluster = [*settings, "--nodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port}"]
    with start_launch(*cluster, "--node-rank=0") as master:
        wait_for(tmp_path / "out/logs/worker_0.log", master)
        with start_launch(*cluster, "--node-rank=1") as other:
            errors = other.stderr.read() + master.stderr.read()
    assert (master.returncode, other.returncode) == (0, 0), errors
    assert_matches_one_process(tmp_path / "out")


@pytest.mark.ci
def test_a_killed_worker_ends_the_job(settings, tmp_path, free_port):
    with start_launch(*settings, "train.steps=1000000", f"--master-port={free_port}") as launcher:
        wait_for(tmp_path / "out/metrics.jsonl", launcher)
        children = psutil.Process(launcher.pid).children()
        next(child for child in children if child.environ().get("RANK_ID") == "1").kill()
        errors = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 128 + signal.SIGKILL
    assert "rank 1 ended first, with signal 9" in errors
    assert len(children) == 3 and not any(child.is_running() for child in children)


@pytest.mark.ci
def test_a_rank_that_loses_the_scheduler_fails_and_says_why(settings, tmp_path, free_port, monkeypatch):
    monkeypatch.setenv("MS_HEARTBEAT_RETRY_TIMEOUT", "1")
    with start_launch(*settings, "train.steps=1000000", f"--master-port={free_port}") as launcher:
        try:
            wait_for(tmp_path / "out/metrics.jsonl", launcher)
            launcher.send_signal(signal.SIGSTOP)  # as if msrun alone had started the job
            children = psutil.Process(launcher.pid).children()
            (left,) = (child for child in children if child.environ()["RANK_ID"] == "1")
            for child in set(children) - {left}:
                child.kill()
            wait_until(lambda: left.status() == psutil.STATUS_ZOMBIE)
        finally:
            launcher.kill()
    assert "lost a peer or msrun's scheduler" in (tmp_path / "out/logs/worker_1.log").read_text()


@pytest.mark.parametrize(("error", "waits"), [("Stopped(StopRequest(), 'step_1')", True), ("RunError('alone')", False)])
def test_a_rank_waits_for_its_peers_at_its_exit_only_if_they_stop_too(error, waits):
    script = (
        "import atexit, sys\n"
        "from mindllm import RunError, cli\n"
        "from mindllm.training.signals import Stopped, StopRequest\n"
        "atexit.register(print, 'as MindSpore does')\n"
        f"def operation(): raise {error}\n"
        "sys.exit(cli.execute(operation))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"MS_ROLE": "MS_WORKER"}, capture_output=True
    )
    assert (done.returncode, bool(done.stdout)) == (143 if waits else 1, waits)


@pytest.mark.ci
@pytest.mark.parametrize("how", ["SIGTERM to every process", "SIGINT to a rank"])
def test_a_signal_from_outside_saves_and_stops(settings, tmp_path, free_port, read_metrics, how):
    with start_launch(*settings, "train.steps=1000000", f"--master-port={free_port}") as launcher:
        wait_for(tmp_path / "out/metrics.jsonl", launcher)
        children = psutil.Process(launcher.pid).children()
        if how == "SIGINT to a rank":
            next(child for child in children if child.environ().get("RANK_ID") == "1").send_signal(signal.SIGINT)
        else:
            next(child for child in children if child.environ()["MS_ROLE"] == "MS_SCHED").terminate()
            time.sleep(1)  # A real save takes longer than a scheduler takes to end.
            for process in (*children, launcher):
                process.terminate()
        errors = launcher.communicate(timeout=60)[1]
    assert launcher.returncode in (130, 143) and "the workers were stopped by a signal" in errors, errors
    assert latest_checkpoint(tmp_path / "out").step == len(read_metrics(tmp_path / "out"))


CALLBACK = """
import os
from mindllm import Callback

class Diary(Callback):
    def on_start(self, config, step):
        self.file = open(f"{config.output_dir}/diary_{os.environ.get('RANK_ID')}", "a")
        print("start", step, file=self.file)

    def on_step(self, metrics):
        print(metrics["step"], metrics["loss"], file=self.file)

    def on_end(self):
        print("end", file=self.file, flush=True)
"""


@pytest.mark.prove
def test_two_workers_train_and_resume_an_adapter_while_rank_0_runs_a_callback(
    cli, tiny_recipe, read_metrics, tmp_path, monkeypatch, free_port
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    Path("diary.py").write_text(CALLBACK)
    Path("diary-1.dist-info").mkdir()
    Path("diary-1.dist-info/METADATA").write_text("Name: diary\nVersion: 1\n")
    Path("diary-1.dist-info/entry_points.txt").write_text("[mindllm.callbacks]\ndiary = diary:Diary\n")
    cli("train", "--config", tiny_recipe, "output_dir=base", "train.steps=1")
    adapter = ["--config", tiny_recipe, "model.weights=base", "lora.rank=2", "train.callbacks=[diary]"]
    cli("train", *adapter, "output_dir=alone")
    for steps in (3, 6):
        cli("launch", *adapter, "output_dir=two", "parallel.dp=2", f"train.steps={steps}", f"--master-port={free_port}")

    ours, theirs = ([line["loss"] for line in read_metrics(name)] for name in ("two", "alone"))
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert_same_weights("two", "alone")
    assert all("lora" in name for name in latest_checkpoint("two").tensors)
    (diary,) = Path("two").glob("diary_*")
    steps = [f"{step} {loss}" for step, loss in enumerate(ours, 1)]
    assert diary.name == "diary_0"
    assert diary.read_text().splitlines() == ["start 0", *steps[:3], "end", "start 3", *steps[3:], "end"]


def test_a_second_launcher_is_refused_before_it_touches_the_logs(tmp_path, monkeypatch, free_port):
    (log := tmp_path / "worker_0.log").write_text("Step 1")
    monkeypatch.setattr("mindllm.storage.local.LOCK_SECONDS", 0)
    with supervisor._owning(tmp_path, 0), pytest.raises(UserError, match="Another job is running"):
        supervisor.run_workers(Cluster(2, master_port=free_port), ["-c", ""], tmp_path)
    assert log.read_text() == "Step 1"
