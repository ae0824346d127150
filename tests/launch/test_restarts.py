"""Real launchers and real training on the loopback address, with ranks and nodes that die or hang."""

import json
import os
import re
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from mindllm.checkpoint import latest_checkpoint
from mindllm.launch import Cluster, run_workers, supervisor
from mindllm.launch.supervisor import WorkerFailed
from mindllm.spec.params import STATE_KINDS
from tests.checkpoint.toys import assert_identical, contents
from tests.launch.test_supervisor import PROLOGUE
from tests.ports import free_ports
from tests.training.test_resume import untimed

JOB = ["parallel.dp=2", "train.steps=150", "checkpoint.every=10", "model.dropout=0.1", "train.hang_timeout=5"]
# A line of Python that every rank runs before each step's batch.
BEFORE_A_BATCH = """
import os, pathlib, time
if os.environ.get("MS_ROLE") == "MS_WORKER" and "-I" not in __import__("sys").orig_argv:
    from mindllm.training.step_io import StepIO

    def inputs(self, batch, step, inputs=StepIO.inputs):
        rank, once = self._world.rank, pathlib.Path(__file__).with_name("once")
        {}
        return inputs(self, batch, step)

    StepIO.inputs = inputs
"""


class Launcher(psutil.Popen):
    def __init__(self, command, log, **options):
        with log.open("w") as file:
            super().__init__(list(map(str, command)), stdout=file, stderr=file, **options)
        self.log = log

    @property
    def output(self):
        return self.log.read_text()

    def processes(self):
        """msrun's, by rank."""
        found = {}
        for child in self.children():
            with suppress(psutil.Error, KeyError):
                variables = child.environ()
                found["scheduler" if variables["MS_ROLE"] == "MS_SCHED" else int(variables["RANK_ID"])] = child
        return found

    def wait_until(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.poll() is None and time.monotonic() < deadline, self.output[-6000:]
            time.sleep(0.01)

    def kill_whole(self):
        with suppress(psutil.NoSuchProcess):
            for process in (self, *self.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.wait(30)


def steps_in(folder):
    with suppress(FileNotFoundError):
        return (folder / "metrics.jsonl").read_bytes().count(b"\n")
    return 0


def left_of(processes):
    return [each for each in psutil.wait_procs(processes, 5)[1] if each.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture
def launch(tiny_recipe, tmp_path, free_port):
    with ExitStack() as stack:

        def start(*arguments, node=None, before_a_batch=None):
            command = [sys.executable, "-m", "mindllm", "launch", "--config", tiny_recipe, f"output_dir={tmp_path}/out"]
            command += [*JOB, f"--master-port={free_port}", *arguments]
            command += [] if node is None else ["--nodes=2", "--master-addr=127.0.0.1", f"--node-rank={node}"]
            (tmp_path / "sitecustomize.py").write_text(BEFORE_A_BATCH.format(before_a_batch) if before_a_batch else "")
            path = os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))
            log = tmp_path / f"launcher_{time.monotonic()}.log"
            stack.callback((launcher := Launcher(command, log, env=os.environ | {"PYTHONPATH": path})).kill_whole)
            return launcher

        yield start


@pytest.fixture(scope="module")
def assert_same_as_unbroken(cli, tiny_recipe, tmp_path_factory, read_metrics):
    unbroken = tmp_path_factory.mktemp("unbroken")
    cli("launch", "--config", tiny_recipe, f"output_dir={unbroken}", *JOB, f"--master-port={free_ports(1)[0]}")

    def check(folder):
        assert untimed(read_metrics(folder)) == untimed(read_metrics(unbroken))
        assert_identical(*(contents(latest_checkpoint(run), STATE_KINDS) for run in (folder, unbroken)))

    return check


@pytest.mark.parametrize(("code", "starts"), [(1, 2), (2, 1)])
def test_restarts_are_bounded_and_a_mistake_gets_none(tmp_path, free_port, monkeypatch, code, starts):
    monkeypatch.setattr(supervisor, "_PAUSE_SECONDS", 0)
    script = PROLOGUE + f"print('attempt', flush=True)\nif rank == '1': sys.exit({code})\ntime.sleep(300)"
    with pytest.raises(WorkerFailed, match=f"rank 1 ended first, with exit code {code}"):
        run_workers(Cluster.resolve(2, master_port=free_port), ["-c", script, str(tmp_path)], tmp_path, max_restarts=1)
    assert [log.read_text() for log in tmp_path.glob("worker_1*.log")] == ["attempt\n"] * starts


@pytest.mark.ci
def test_a_hung_rank_is_named_and_a_job_that_never_resumes_keeps_its_work(launch, tmp_path, assert_same_as_unbroken):
    hangs = "if (rank, step) == (1, 25) and not once.exists(): once.touch(); time.sleep(600)"
    launcher = launch("--max-restarts=1", "checkpoint.resume=never", before_a_batch=hangs)
    assert launcher.wait(300) == 0, launcher.output
    assert "rank 1 reading data at step 25; rank 0 computing at step 25" in launcher.output
    assert re.fullmatch(r"1 restart, 4 lost steps, goodput [\d.]+%.*", launcher.output.splitlines()[-1])
    assert_same_as_unbroken(tmp_path / "out")


@pytest.mark.prove
def test_a_stopped_rank_is_named_and_not_the_scheduler(launch, tmp_path):
    launcher = launch("train.steps=1000000", "train.hang_timeout=null")
    launcher.wait_until(lambda: steps_in(tmp_path / "out"))
    (processes := launcher.processes())[1].suspend()
    assert launcher.wait(60) == 1 and "error: rank 1 has been stopped by a signal" in launcher.output
    assert not left_of(processes.values())


@pytest.mark.prove
def test_a_run_that_diverges_is_not_restarted(launch):
    launcher = launch("--max-restarts=3", "optimizer.lr=1e30")
    assert launcher.wait(300) == 1 and "overflowed" in launcher.output and "Restart 1" not in launcher.output


@pytest.mark.prove
def test_a_slow_rank_is_named(launch, tmp_path):
    launcher = launch("train.steps=60", before_a_batch="time.sleep(0.1 * rank)")
    assert launcher.wait(300) == 0 and "; rank 1 is steadily slow: its host" in launcher.output.splitlines()[-1]
    assert json.loads((tmp_path / "out/goodput.json").read_text())["slow_rank"].startswith("rank 1 ")


@pytest.mark.parametrize(
    ("lost", "how"),
    [
        pytest.param(0, "killed", marks=pytest.mark.ci),
        *(pytest.param(*case, marks=pytest.mark.prove) for case in [(1, "killed"), (0, "silent"), (1, "silent")]),
    ],
)
def test_when_a_node_is_lost_the_other_ends(launch, tmp_path, lost, how):
    nodes = [launch("train.steps=1000000", node=node) for node in range(2)]
    nodes[0].wait_until(lambda: steps_in(tmp_path / "out") > 50)
    other, started = nodes[1 - lost], time.monotonic()
    processes = other.children(recursive=True)
    for process in (nodes[lost], *nodes[lost].processes().values()):
        process.kill() if how == "killed" else process.suspend()
    assert other.wait(120) == 1 and f"error: node {lost}, with rank {lost}, was lost first" in other.output, (
        other.output
    )
    print(f"\nnode {lost} {how}: the other had ended after {time.monotonic() - started:.1f} s")
    assert not left_of(processes)


@pytest.mark.prove
@pytest.mark.parametrize("lost", [0, 1])
def test_a_node_that_comes_back_joins_the_restart(launch, tmp_path, lost, assert_same_as_unbroken):
    nodes = [launch("--max-restarts=2", "checkpoint.resume=never", node=node) for node in range(2)]
    nodes[0].wait_until(lambda: steps_in(tmp_path / "out") > 25)
    other, started = nodes[1 - lost], time.monotonic()
    processes = other.processes().values()
    nodes[lost].kill_whole()
    other.wait_until(lambda: "Restart 1 of 2" in other.output)
    print(f"\nnode {lost} killed: the other restarted after {time.monotonic() - started:.1f} s")
    assert not left_of(processes)
    nodes[lost], done = launch("--max-restarts=2", "checkpoint.resume=never", node=lost), steps_in(tmp_path / "out")

    other.wait_until(lambda: steps_in(tmp_path / "out") > done + 10)
    nodes[1].processes()[1].kill()
    assert [node.wait(300) for node in nodes] == [0, 0]
    assert "Resuming from" in (tmp_path / f"out/logs/worker_1.attempt_{2 - lost}.log").read_text()
    assert all("rank 1 ended first, with signal 9" in node.output for node in nodes)
    assert_same_as_unbroken(tmp_path / "out")


@pytest.mark.prove
def test_two_nodes_that_are_suspended_whole_go_on_and_a_signal_to_one_ends_both(launch, tmp_path):
    nodes = [launch("train.steps=1000000", "--max-restarts=1", node=node) for node in range(2)]
    nodes[0].wait_until(lambda: steps_in(tmp_path / "out") > 20)
    processes = [process for node in nodes for process in (node, *node.processes().values())]
    for process in processes:
        process.suspend()
    time.sleep(15)
    for process in processes:
        process.resume()
    done = steps_in(tmp_path / "out")
    nodes[0].wait_until(lambda: steps_in(tmp_path / "out") > done + 100)
    nodes[1].terminate()
    assert [node.wait(60) for node in nodes] == [143, 143] and "Restart" not in nodes[0].output + nodes[1].output
