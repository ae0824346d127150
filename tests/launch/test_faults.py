"""200 seeded faults in four jobs that nobody tends. Each must end as the unbroken job does, bit for bit."""

import errno
import json
import os
import random
import signal
import statistics
import subprocess
import time
from collections import defaultdict
from contextlib import suppress
from itertools import chain
from pathlib import Path

import psutil
import pytest

from mindllm import virtual
from mindllm.checkpoint import history, latest_checkpoint, open_checkpoint
from mindllm.planning.chips import find_chip
from mindllm.spec.params import STATE_KINDS
from tests.checkpoint.toys import assert_identical, contents
from tests.launch.test_restarts import Launcher, left_of, steps_in
from tests.planted import with_faults
from tests.storage.conftest import bucket, confined, line, server
from tests.training.test_resume import untimed
from tests.virtual.kit import MINDLLM

__all__ = ["bucket", "confined", "line", "server"]
pytestmark = pytest.mark.prove

SIGNALS = ("SIGKILL", "SIGTERM", "SIGSTOP")
KINDS = (*SIGNALS, "a full disk", "a failed collective", "a bucket outage")
CPU = ["parallel.dp=2", "train.precision=fp16", "train.loss_scale={initial: 1048576, window: 30}"]
CARDS = ["device=ascend", "train.precision=bf16", "model.layers=2", "ascend.deterministic=true"]
# The settings, whether the job writes to a bucket, its faults, and the steps that it has for each.
JOBS = {
    "CPU workers on a disk": (CPU, False, 55, 16),
    "CPU workers and a bucket": (CPU, True, 61, 22),
    "virtual cards, dp 2": ([*CARDS, "parallel.dp=2", "parallel.shard_optimizer=true"], True, 42, 11),
    "virtual cards, pp 2": ([*CARDS, "parallel.pp=2"], True, 42, 11),
}
RECIPE = """
device: cpu
model: {family: baichuan2, layers: 1, hidden: 32, heads: 2, ffn: 64, dropout: 0.1}
tokenizer: {train_vocab: 400}
data: {train: %s, eval: [{path: dev.json, format: chid_zero_shot}], seq_length: 32}
train: {global_batch: 4, micro_batch: 2, eval_every: 7, hang_timeout: 8}
optimizer: {lr: 3e-3, schedule: cosine}
checkpoint: {every: 4}
"""


def write_cloze(path, draw):
    """A word or its anagram, in ChID's form, so that there is an accuracy, and with it a best checkpoint."""
    words = [
        "object",
        "method",
        "class",
        "value",
        "called",
        "should",
        "return",
        "instance",
        "attribute",
        "default",
        "special",
        "sequence",
    ]
    blanks = [f"#idiom{number:06d}#" for number in range(len(words))]
    records = [
        {"content": [f"the {blank}"], "candidates": ["".join(draw.sample(word, len(word))), word]}
        for blank, word in zip(blanks, words, strict=True)
    ]
    path.write_text("\n".join(map(json.dumps, records)))
    path.with_name(f"{path.stem}_answer.json").write_text(json.dumps(dict.fromkeys(blanks, 1)))


class Saboteur:
    """Strikes a job whose disk is a small tmpfs, which only its own mount namespace has."""

    def __init__(self, launcher, disk, output, line, request, draw):
        self.launcher, self.disk, self.output, self.request, self.draw = launcher, disk, output, request, draw
        self.seconds, self.outage_ends, self.manifests, self.outages = defaultdict(list), 0.0, [], []
        line.watch = self.is_cut_off

    def is_cut_off(self, request):
        if time.monotonic() < self.outage_ends:
            return True
        if request.startswith("PUT") and "manifest.json" in request:
            self.manifests.append(time.monotonic())

    def strike(self, kinds):
        """Each at a random moment. A signal may also come during an outage, or while the job starts again."""
        while kinds:
            target = steps_in(self.output) + self.draw.randint(1, 4)
            self.launcher.wait_until(lambda target=target: steps_in(self.output) >= target)
            time.sleep(self.draw.uniform(0, 0.05))
            if (kind := kinds.pop()) == "a bucket outage":
                self.outage_ends = time.monotonic() + self.draw.uniform(2, 8)
                self.outages.append(self.outage_ends)
                if not (kinds and kinds[-1] in SIGNALS):
                    time.sleep(self.outage_ends - time.monotonic())
                continue
            struck = [(kind, self.fail(kind))]
            reached = steps_in(self.output)
            if kinds and kinds[-1] in SIGNALS and self.draw.random() < 0.2:
                self.launcher.wait_until(lambda: len(self.launcher.processes()) == 3)
                time.sleep(self.draw.uniform(0.5, 3))
                struck.append((kinds[-1], self.fail(kinds.pop())))
            self.launcher.wait_until(lambda reached=reached: steps_in(self.output) > reached)
            for kind, moment in struck:
                self.seconds[kind].append(time.monotonic() - moment)

    def fail(self, kind):
        """Gives the moment of the fault, once the launcher has ended the attempt."""
        restarts, moment, processes = self.restarts, time.monotonic(), self.launcher.processes()
        if kind in SIGNALS:  # The scheduler ignores SIGTERM.
            victim = self.draw.choice([0, 1] if kind == "SIGTERM" else [0, 1, "scheduler"])
            processes[victim].send_signal(getattr(signal, kind))
        elif kind == "a failed collective":
            self.request.touch()
        while self.restarts == restarts:
            assert self.launcher.poll() is None and time.monotonic() < moment + 300, self.launcher.output[-6000:]
            if kind == "a full disk":
                self.fill()
            time.sleep(0.01)
        if kind == "a full disk":
            time.sleep(self.draw.uniform(0, 2))
            (self.disk / "ballast").unlink()
        assert not left_of(processes.values())
        return moment

    def fill(self):
        with (self.disk / "ballast").open("ab", buffering=0) as file, pytest.raises(OSError) as full:
            while True:
                file.write(bytes(1 << 20))
        assert full.value.errno == errno.ENOSPC

    @property
    def restarts(self):
        return self.launcher.output.count("\nRestart ")

    def recoveries(self):
        """The seconds until the job is past where it stood. From an outage's end, until the bucket has a new save."""
        outages = [min(moment for moment in self.manifests if moment > end) - end for end in self.outages]
        return self.seconds | ({"a bucket outage": outages} if outages else {})


@pytest.fixture(scope="module")
def recoveries():
    yield (found := defaultdict(list))
    if found:
        print_table("All jobs", found)


def print_table(title, seconds):
    print(f"\n{title}")
    for kind, each in (seconds | {"in all": [*chain(*seconds.values())]}).items():
        print(f"  {kind}: {len(each)}, median {statistics.median(each):.1f} s, longest {max(each):.1f} s to recover")


@pytest.mark.parametrize("name", JOBS)
def test_a_job_ends_as_if_nothing_had_happened(
    name, bucket, line, tiny_recipe, tmp_path, free_port, read_metrics, recoveries
):
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("this machine allows no user namespace, in which to fill a disk")
    settings, has_bucket, count, steps = JOBS[name]
    draw, disk, steps = random.Random(name), tmp_path / "disk", count * steps
    write_cloze(tmp_path / "dev.json", draw)
    (tmp_path / "run.yaml").write_text(RECIPE % (tiny_recipe.parent / "train.jsonl"))
    variables = with_faults(tmp_path, "an HCCL call that fails on request", "a CPU's all-reduce that fails on request")
    if "device=ascend" in settings:
        machine = virtual.environment(find_chip("910B2"), 2)
        path = os.pathsep.join([str(tmp_path), machine["PYTHONPATH"]])
        variables |= machine | {"PYTHONPATH": path, "MINDLLM_VIRTUAL_ROOT": str(tmp_path)}
    options = {"cwd": tmp_path, "env": variables | {"MINDLLM_CACHE": str(disk)}}
    launch = [*MINDLLM, "launch", "--config=run.yaml", f"--master-port={free_port}", f"train.steps={steps}", *settings]

    unbroken = Launcher([*launch, "output_dir=unbroken"], tmp_path / "unbroken.log", **options)
    assert unbroken.wait(3000) == 0, unbroken.output

    disk.mkdir()
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=96m none disk && exec "$@"']
    launch += [f"output_dir={bucket.url if has_bucket else disk}/run", f"--max-restarts={3 * count}"]
    launcher = Launcher([*mounted, "sh", *launch], tmp_path / "broken.log", **options)
    try:
        launcher.wait_until(lambda: "Starting 2 workers" in launcher.output)
        seen = Path(f"/proc/self/fd/{os.open(f'/proc/{launcher.pid}/root{disk}', os.O_RDONLY)}")  # It outlives the job.
        output = seen / (f"obs/{bucket.name}/run" if has_bucket else "run")
        kinds = [KINDS[number % (len(KINDS) - (not has_bucket))] for number in range(count)]
        draw.shuffle(kinds)
        (saboteur := Saboteur(launcher, seen, output, line, tmp_path / "request", draw)).strike(kinds)
        print(f"\nthe last fault came at step {steps_in(output)} of {steps}")
        assert launcher.wait(3000) == 0, launcher.output[-6000:]
    finally:
        with suppress(psutil.Error):
            launcher.kill_whole()
    print_table(f"{name}: {launcher.output.splitlines()[-1]}", found := saboteur.recoveries())
    for kind, seconds in found.items():
        recoveries[kind] += seconds

    runs = (bucket.get_folder("run", tmp_path / "run") if has_bucket else output, tmp_path / "unbroken")
    assert sum(map(len, found.values())) == count
    assert json.loads((runs[0] / "goodput.json").read_text())["restarts"] == saboteur.restarts
    assert untimed(read_metrics(runs[0])) == untimed(read_metrics(runs[1]))
    last = [latest_checkpoint(run) for run in runs]
    assert last[0].state["best_step"] == last[1].state["best_step"] < last[0].step == steps
    best = [open_checkpoint(history.step_folder(run, last[0].state["best_step"])) for run in runs]
    for pair in (last, best):
        assert_identical(*(contents(checkpoint, STATE_KINDS) for checkpoint in pair))
