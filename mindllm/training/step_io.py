"""What the host gives a rank's step and reads back. It is NumPy, so that `mindllm rehearse` can share it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mindllm.config.schema import Config
from mindllm.data.types import Batch
from mindllm.objectives import DPO, Inputs, LanguageModel, Metrics
from mindllm.objectives.language_model import EXPERT_COUNTS
from mindllm.planning.kernels import execution
from mindllm.runtime.world import World
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import decoder_spec
from mindllm.spec.params import ACCUMULATOR, FIRST_MOMENT, MASTER, SECOND_MOMENT, WEIGHTS, TensorSlice, TensorSource

CONTROLS = "control.values"  # the parameter that the host writes before each step
_DIGIT = 4096  # token counts travel as two digits, so that their fp32 sum over ranks is exact


@dataclass(frozen=True)
class StepArgs:
    """The host's decisions for one step."""

    step: int  # counted from 1
    lr: float
    loss_scale: float
    updates: int  # applied so far, for bias correction
    grad_norm_limit: float = math.inf
    stop: bool = False


@dataclass(frozen=True)
class StepResult:
    """The same on every rank, but for `bad_tensor`, which each rank picks from its own gradients."""

    loss: float
    grad_norm: float
    overflow: bool
    skipped: bool  # after an overflow, or a gradient norm past the limit
    stop: bool  # some rank asked to stop
    tokens: int
    bad_tensor: str | None
    metrics: Metrics = field(default_factory=dict)  # the objective's, besides the loss


class Controls(NamedTuple):
    """What goes to the device for a step, as one fp32 vector. The last three are summed over all ranks."""

    lr: float
    loss_scale: float
    norm_limit: float
    first_correction: float
    second_correction: float
    updates: int
    stop: bool
    tokens_high: int
    tokens_low: int


class _Totals(NamedTuple):
    """The start of the one vector that a step sums over all ranks. The objective's metrics follow."""

    squared_norm: float
    saturated: float
    stop: float
    tokens_high: float
    tokens_low: float


class StepIO:
    def __init__(self, config: Config, arch: Architecture, world: World) -> None:
        self._config, self._arch, self._world = config, arch, world
        self.spec = decoder_spec(arch, config.train.freeze)
        self.objective = DPO(arch, config.dpo, config.micro_batch) if config.dpo else LanguageModel(arch)
        self.run = execution(config, arch, world.chip)
        self.shards = world.shards(config, arch)
        self.trained = [shard for shard in self.shards if shard.param.trained]
        self.bias_update_rate = arch.bias_update_rate
        self._has_masters = config.train.precision != "fp32"

    def balancing_biases(self) -> dict[str, int]:
        """Those that this rank updates, each with the place of its experts' counts in the step's totals.

        Beside adapters they are part of the base, which does not change.
        """
        if self._arch.lora or not (self._arch.router_bias and self._arch.bias_update_rate):
            return {}
        own = {shard.param.name for shard in self.shards if not self.spec.freezes(shard.param)}
        names = [f"{prefix}mlp.router.balancing_bias" for prefix, _ in self.spec.routed_blocks]
        starts = self.objective.starts(EXPERT_COUNTS)
        return {name: len(_Totals._fields) + start for name, start in zip(names, starts, strict=True) if name in own}

    def initial_state(self, source: TensorSource) -> Iterator[tuple[str, np.ndarray]]:
        """The values of this rank's weights, masters, moments and accumulators, one at a time."""
        for shard in self.shards:
            name, values = shard.param.name, shard.read(source, WEIGHTS)
            yield name, values
            if not shard.param.trained:
                continue
            if self._has_masters:
                yield f"{MASTER}.{name}", values
            for moment in (FIRST_MOMENT, SECOND_MOMENT):
                yield f"{moment}.{name}", shard.read(source, moment)
            if self._world.holds_shards and self._config.has_accumulators:
                gathered = 1 if self._config.parallel.shard_accumulators else shard.param.optimizer_shards
                yield f"{ACCUMULATOR}.{name}", np.zeros((len(values) * gathered, *values.shape[1:]), np.float32)

    def state_dict(self, read: Callable[[str], np.ndarray], *, replicas: bool = False) -> Iterator[TensorSlice]:
        """This rank's part of the state. Without `replicas`, each slice comes from one rank only."""
        for shard in self.shards:
            if self._arch.lora and not self.spec.is_in_adapter(shard.param):
                continue
            if not replicas and not (shard.is_first_replica and (self._world.holds_shards or self._world.rank == 0)):
                continue
            name, trained = shard.param.name, shard.param.trained
            yield from shard.slices(WEIGHTS, read(f"{MASTER}.{name}" if trained and self._has_masters else name))
            for moment in (FIRST_MOMENT, SECOND_MOMENT) if trained else ():
                yield from shard.slices(moment, read(f"{moment}.{name}"))

    def inputs(self, batch: Batch, step: int) -> Inputs:
        count, length = batch.input_ids.shape
        sequences = range(self._world.dp_rank * count, (self._world.dp_rank + 1) * count)
        seeds = dropout_seeds(self._config.seed, step, sequences, length) if self._arch.has_dropout else None
        return self.objective.encode(batch, self.run, seeds)

    def controls(self, args: StepArgs, tokens: int) -> np.ndarray:
        """`tokens` counts this rank's share of the batch."""
        # After this many updates both corrections are 1, which is how the fused kernel is made to leave them out.
        updates = args.updates if self._config.optimizer.bias_correction else 2**30
        first, second = (1 - beta ** (updates + 1) for beta in self._config.optimizer.betas)
        counts_tokens = self._world.rank == self._world.dp_rank * self.run.mesh.stride("dp")  # one rank for each share
        norm_limit = min(args.grad_norm_limit, float(np.finfo(np.float32).max))
        rates, digits = (args.lr, args.loss_scale, norm_limit, first, second), divmod(tokens * counts_tokens, _DIGIT)
        return np.array(Controls(*rates, updates, args.stop, *digits), np.float32)

    def result(self, vector: np.ndarray) -> StepResult:
        (applied, norm), summed, squared_norms = np.split(vector, [2, -len(self.trained)])
        header, metrics = np.split(summed, [len(_Totals._fields)])
        totals, values = _Totals(*header.tolist()), self.objective.decode(metrics)
        overflow = totals.saturated > 0 or not math.isfinite(norm)
        # The backward pass starts at the last tensor, and a bad value spreads from there to all before it.
        bad = np.flatnonzero(~np.isfinite(squared_norms))
        return StepResult(
            loss=values["loss"].item(),
            grad_norm=math.inf if totals.saturated else float(norm),
            overflow=overflow,
            skipped=not applied,
            stop=totals.stop > 0,
            tokens=round(totals.tokens_high) * _DIGIT + round(totals.tokens_low),
            bad_tensor=self.trained[bad[-1] if bad.size else squared_norms.argmax()].param.name if overflow else None,
            metrics=self.objective.report(values),
        )


def dropout_seeds(seed: int, step: int, sequences: range, length: int) -> np.ndarray:
    """An odd seed for each token, from the run's seed, the step and the token's place in the global batch."""
    generators = (np.random.default_rng([seed, step, sequence]) for sequence in sequences)
    return np.stack([random.integers(-(2**31), 2**31, length, np.int32) for random in generators]) | 1


def count_tokens(batch: Batch) -> int:
    return int(np.count_nonzero(batch.segment_ids))
