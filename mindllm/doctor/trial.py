"""The rehearsal's trial on real devices. This module is also what each of the trial's processes runs."""

import os
import pickle
import pkgutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from mindllm import console, host, launch, runtime
from mindllm.checkpoint import InitialWeights
from mindllm.config import Config
from mindllm.data import Batch, synthetic_batch
from mindllm.doctor.models import Job
from mindllm.errors import brief
from mindllm.rehearsal.comparison import STEPS, StepSnapshot, trial_args
from mindllm.result import Finding
from mindllm.spec.architecture import Architecture

Done = TypeVar("Done")


@dataclass(frozen=True)
class RankTrial:
    steps: list[StepSnapshot]
    skipped_overflow: bool
    """Whether this rank reported the forced overflow, and kept its state."""
    peak_bytes: int
    chip: str | None


def run_trial(config: Config, arch: Architecture, log_dir: Path, keep_state: bool = True) -> list[RankTrial]:
    return on_devices(config, partial(_train, arch=arch, keep_state=keep_state), log_dir)


def run_trials(jobs: Mapping[str, Job], log_dir: Path) -> dict[str, RankTrial | str]:
    """Jobs for one card, in one process, as a card is slow to start. One that fails gives its error."""
    return on_devices(next(iter(jobs.values()))[0], partial(_train_each, jobs=jobs), log_dir)[0]


def findings_on_devices(config: Config, trial: str, log_dir: Path) -> list[Finding]:
    """Rank 0's, from a function such as `card:measure_card`. It imports MindSpore, which this process does without."""
    return on_devices(config, partial(_call, name=f"{__package__}.{trial}"), log_dir)[0]


def on_devices(config: Config, task: Callable[[Config, runtime.World], Done], log_dir: Path) -> list[Done]:
    """What `task` returns on each rank. Raises RunError, with the end of the log, if a process fails."""
    with tempfile.TemporaryDirectory(prefix="mindllm-") as folder, console.phase(f"Trial: {log_dir.name}"):
        Path(folder, "request").write_bytes(pickle.dumps((config, task)))
        _run_processes(config.parallel.cards, ["-c", f"import {__name__} as trial; trial.work()", folder], log_dir)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(config.parallel.cards)]


def _run_processes(workers: int, arguments: list[str], log_dir: Path) -> None:
    if workers == 1:
        launch.run_alone(arguments, log_dir)
        return
    launch.run_workers(launch.Cluster(workers, master_port=host.free_port()), arguments, log_dir)


def work() -> None:
    if launch.is_scheduler():
        launch.serve_as_scheduler()
    folder = Path(sys.argv[1])
    try:
        config, task = pickle.loads((folder / "request").read_bytes())
        world = runtime.start(config)
        (folder / str(world.rank)).write_bytes(pickle.dumps(task(config, world)))
        world.barrier()
    except Exception:
        traceback.print_exc()
        os._exit(1)  # At a normal exit MindSpore waits for its peers.


def _call(config: Config, world: runtime.World, name: str) -> list[Finding]:
    findings: list[Finding] = []
    try:
        findings.extend(pkgutil.resolve_name(name)(config, world))
    except Exception as error:
        if world.size > 1:  # Its peers would wait.
            raise
        findings.append(Finding(f"the rest of {name.rpartition(':')[2]}", "FAILED", _logged(error)))
    return findings


def _train_each(_: Config, world: runtime.World, jobs: Mapping[str, Job]) -> dict[str, RankTrial | str]:
    trials: dict[str, RankTrial | str] = {}
    for name, (config, arch) in jobs.items():
        try:
            trials[name] = _train(config, world, arch, keep_state=True)
        except Exception as error:
            trials[name] = _logged(error)
    return trials


def _logged(error: Exception) -> str:
    traceback.print_exception(error)
    return brief(" ".join(f"{type(error).__name__}: {error}".split()), 600)


def _train(config: Config, world: runtime.World, arch: Architecture, keep_state: bool) -> RankTrial:
    from mindllm.training.engine import TrainEngine
    from mindllm.training.step_io import StepArgs

    engine = TrainEngine(config, arch, world)
    engine.compile()
    engine.load(InitialWeights(arch, config.seed))
    batches = [(n, synthetic_batch(config, arch.vocab, step=n, dp_rank=world.dp_rank)) for n in range(1, STEPS + 1)]
    last = batches[-1][1]
    # The step after the overflow shows whether it left anything in an accumulator.
    feeds = engine.prefetch([*batches[:-1], (STEPS, _overflowing(last) if world.dp_rank == 0 else last), batches[-1]])

    def step(controls: StepArgs) -> StepSnapshot:
        return StepSnapshot(engine.step(next(feeds), controls), list(engine.state_dict()) if keep_state else [])

    steps = [step(trial_args(config, number)) for number in range(1, STEPS)]
    forced = step(StepArgs(STEPS, 1e-3, 2.0**20, STEPS - 1))
    kept = all(np.array_equal(a.values, b.values) for a, b in zip(forced.slices, steps[-1].slices, strict=True))
    steps.append(step(trial_args(config, STEPS)))
    engine.close()
    chip = world.chip.name if world.chip else None
    return RankTrial(steps, forced.result.overflow and kept, world.peak_memory(), chip)


def _overflowing(batch: Batch) -> Batch:
    """Finite inputs, so the device's own arithmetic has to overflow: one token's scaled gradient fits no float."""
    name = "loss_weights" if batch.pair_weights is None else "pair_weights"
    weights = getattr(batch, name).copy()
    weights[0, 0] = 1e36
    return batch._replace(**{name: weights})
