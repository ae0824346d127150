"""The trial that a layout is put through, and what one fp32 CPU device makes of it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from mindllm.checkpoint import InitialWeights
from mindllm.config.cluster import ParallelConfig
from mindllm.config.schema import Config
from mindllm.data import Batch, synthetic_batch
from mindllm.rehearsal.processes import run_apart
from mindllm.rehearsal.shrink import changed
from mindllm.runtime.setup import start
from mindllm.spec.architecture import Architecture
from mindllm.spec.params import TensorSlice
from mindllm.training.step_io import StepArgs, StepResult

STEPS = 3


@dataclass(frozen=True)
class Outcome:
    """One step's result on one rank, and the state that it left there."""

    result: StepResult
    slices: list[TensorSlice]


@dataclass(frozen=True)
class Reference:
    steps: list[Outcome]
    evaluation: float  # of the trained weights


def for_comparison(config: Config) -> Config:
    """With a small eps, Adam would magnify the rounding noise in a zero gradient, and hide a mis-scaled one."""
    clip_norm = config.optimizer.clip_norm and 0.25  # low enough to act
    return changed(config, optimizer={"eps": 1e-3, "clip_norm": clip_norm}, train={"mode": "graph"})


def trial_args(config: Config, step: int) -> StepArgs:
    """The rate and the scale change at every step, so that a graph which ignores either is caught."""
    return StepArgs(step, 1e-3 * step, 2.0 ** (6 + step) if config.train.precision == "fp16" else 1.0, step - 1)


def trial_batches(config: Config, arch: Architecture, step: int) -> list[Batch]:
    return [synthetic_batch(config, arch.vocab, step=step, dp_rank=rank) for rank in range(config.parallel.dp)]


def evaluation_batches(config: Config, arch: Architecture) -> list[Batch]:
    """For each data-parallel rank, one micro-batch a stage."""
    return [batch.take(slice(config.parallel.pp * config.micro_batch)) for batch in trial_batches(config, arch, 0)]


def one_device(config: Config, arch: Architecture) -> Reference:
    """Runs the trial with MindSpore's CPU kernels, in a process of its own."""
    return run_apart({"the run on one CPU device": partial(_run, config, arch)})[0]


def _run(config: Config, arch: Architecture) -> Reference:
    from mindllm.training.engine import TrainEngine

    rows = config.micro_batch
    single = changed(config, device="cpu", parallel=ParallelConfig(), train={"precision": "fp32", "micro_batch": rows})
    single = changed(single, ascend={"profile_steps": None, "jit_level": "O0"})
    engine = TrainEngine(single, arch, start(single))
    engine.compile()
    engine.load(InitialWeights(arch, config.seed))
    batches: Iterable[tuple[int, Batch]] = ((n, trial_batches(single, arch, n)[0]) for n in range(1, STEPS + 1))
    steps = [
        Outcome(engine.step(feed, trial_args(single, step)), list(engine.state_dict()))
        for step, feed in enumerate(engine.prefetch(batches), 1)
    ]
    starts = range(0, config.parallel.pp * rows, rows)
    held_out = [batch.take(slice(at, at + rows)) for batch in evaluation_batches(config, arch) for at in starts]
    losses = [float(engine.evaluator.run(batch)) for batch in held_out]
    return Reference(steps, float(np.sum(losses)))
