"""The trial that a layout is put through, what one fp32 CPU device makes of it, and how far a layout may stray."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from mindllm.checkpoint import InitialWeights
from mindllm.config.cluster import ParallelConfig
from mindllm.config.schema import Config
from mindllm.config.section import changed
from mindllm.config.training import OptimizerConfig
from mindllm.data import Batch, synthetic_batch
from mindllm.rehearsal.processes import run_in_subprocesses
from mindllm.runtime.setup import start
from mindllm.spec.architecture import Architecture
from mindllm.spec.params import FIRST_MOMENT, WEIGHTS, Region, TensorSlice, TensorSource
from mindllm.training.step_io import StepArgs, StepResult

STEPS = 3
TOLERANCE = 1e-5  # relative for the loss and the gradient norm, absolute for tensors
# Relative bounds: on the loss and the gradient norm, and on each tensor's gradient and update.
BOUNDS = {"fp32": (1e-4, 1e-3), "fp16": (5e-3, 2e-2), "bf16": (4e-2, 1.6e-1)}


@dataclass(frozen=True)
class StepSnapshot:
    """One step's result on one rank, and the state that it left there."""

    result: StepResult
    slices: list[TensorSlice]


@dataclass(frozen=True)
class Baseline:
    steps: list[StepSnapshot]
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


def one_device(config: Config, arch: Architecture) -> Baseline:
    return baselines({"the run": (config, arch)})[0]


def baselines(jobs: Mapping[str, tuple[Config, Architecture]]) -> list[Baseline]:
    """Runs each job's trial with MindSpore's CPU kernels, in a process of its own."""
    return run_in_subprocesses({f"{name} on one CPU device": partial(_run, *job) for name, job in jobs.items()})


def _run(config: Config, arch: Architecture) -> Baseline:
    from mindllm.training.engine import TrainEngine

    rows = config.micro_batch
    single = changed(config, device="cpu", parallel=ParallelConfig(), train={"precision": "fp32", "micro_batch": rows})
    single = changed(single, ascend={"profile_steps": None, "jit_level": "O0"})
    engine = TrainEngine(single, arch, start(single))
    engine.compile()
    engine.load(InitialWeights(arch, config.seed))
    batches: Iterable[tuple[int, Batch]] = ((n, trial_batches(single, arch, n)[0]) for n in range(1, STEPS + 1))
    steps = [
        StepSnapshot(engine.step(feed, trial_args(single, step)), list(engine.state_dict()))
        for step, feed in enumerate(engine.prefetch(batches), 1)
    ]
    starts = range(0, config.parallel.pp * rows, rows)
    held_out = [batch.take(slice(at, at + rows)) for batch in evaluation_batches(config, arch) for at in starts]
    losses = [float(engine.evaluator.run(batch)) for batch in held_out]
    return Baseline(steps, float(np.sum(losses)))


def relative_difference(value: float, expected: float) -> float:
    return abs(value - expected) / abs(expected) if math.isfinite(value) else math.inf


class Comparison:
    """Takes the steps in order. It reads gradients off Adam's first moments, so the graphs need no extra outputs."""

    def __init__(self, optimizer: OptimizerConfig, tolerance: float = TOLERANCE) -> None:
        self._optimizer, self._tolerance = optimizer, tolerance
        self._moments: dict[tuple[int | None, str], np.ndarray] = {}
        self.largest = {"loss": 0.0, "gradient norm": 0.0, "gradient": 0.0, "weight": 0.0}

    def differences(self, ranks: Sequence[StepSnapshot], expected: StepSnapshot) -> list[str]:
        """What is out of bounds after one more step: of each kind, the first that differs."""
        found: dict[str, str] = {}

        def note(kind: str, difference: float, message: str) -> None:
            self.largest[kind] = max(self.largest[kind], difference)
            if not difference <= self._tolerance:
                found.setdefault(kind, message)

        for rank, outcome in enumerate(ranks):
            pairs = {
                "loss": (outcome.result.loss, expected.result.loss),
                "gradient norm": (outcome.result.grad_norm, expected.result.grad_norm),
            }
            for kind, (value, wanted) in pairs.items():
                message = f"the {kind} is {value:.7g} on rank {rank}, and {wanted:.7g} on one device"
                note(kind, relative_difference(value, wanted), message)
            for name, wanted_figure in expected.result.metrics.items():
                figure = outcome.result.metrics[name]
                difference = float(np.nan_to_num(np.abs(np.subtract(figure, wanted_figure)).max(), nan=np.inf))
                note("loss", difference, f"{name} is {figure} on rank {rank}, and {wanted_figure} on one device")

        whole = {(kind, name): values for kind, name, _, values in self._tensors(None, expected)}
        held: dict[tuple[str, str], list[tuple[int, Region, np.ndarray]]] = {key: [] for key in whole}
        for rank, outcome in enumerate(ranks):
            for kind, name, region, values in self._tensors(rank, outcome):
                held[kind, name].append((rank, region, values))
        for kind, name in reversed(whole):  # the order of the backward pass, in which a fault spreads
            for rank, region, values in held[kind, name]:
                difference = float(np.nan_to_num(np.abs(values - whole[kind, name][region]).max(), nan=np.inf))
                message = f"the first {kind} that differs is that of {name}, by {difference:.2g} on rank {rank}"
                note(kind, difference, message)
        return [found[kind] for kind in self.largest if kind in found]

    def _tensors(self, rank: int | None, outcome: StepSnapshot) -> Iterator[tuple[str, str, Region, np.ndarray]]:
        beta, clip_norm = self._optimizer.betas[0], self._optimizer.clip_norm
        unclip = max(outcome.result.grad_norm / clip_norm, 1) if clip_norm else 1
        for tensor in outcome.slices:
            if tensor.kind == WEIGHTS:
                yield "weight", tensor.name, tensor.region, tensor.values
            elif tensor.kind == FIRST_MOMENT:
                before = self._moments.get((rank, tensor.name), 0)
                self._moments[rank, tensor.name] = tensor.values
                yield "gradient", tensor.name, tensor.region, (tensor.values - beta * before) * (unclip / (1 - beta))


def tensor_errors(
    slices: Sequence[TensorSlice], expected: Sequence[TensorSlice], start: TensorSource, precision: str
) -> dict[str, float]:
    """Adam's first moments stand for the gradients, whose running mean they are.

    In 16 bits a token near a tie may rightly go to another expert, so the layers that route are left out.
    """
    routed = tuple(tensor.name.partition(".router.")[0] for tensor in expected if ".router." in tensor.name)
    errors = {}
    for label, kind in (("gradient", FIRST_MOMENT), ("update", WEIGHTS)):
        wholes = {tensor.name: tensor for tensor in expected if tensor.kind == kind}
        found = {name: np.full_like(whole.values, np.nan) for name, whole in wholes.items()}
        for tensor in slices:
            if tensor.kind == kind:
                found[tensor.name][tensor.region] = tensor.values
        sizes = {name: _rms(whole.values - start.read(kind, name, whole.region)) for name, whole in wholes.items()}
        largest = max(sizes.values())
        for name, whole in wholes.items():
            if precision != "fp32" and name.startswith(routed):
                continue
            # A key's bias has no true gradient. It gets the rounding of terms as large as the other gradients.
            scale = largest / 10 if sizes[name] < 1e-4 * largest else max(sizes[name], largest / 100)
            errors[f"{label} of {name}"] = _rms(found[name] - whole.values) / scale
    return errors


def _rms(values: np.ndarray) -> float:
    size = math.sqrt(np.mean(np.square(values, dtype=np.float64)))
    return math.inf if math.isnan(size) else size
