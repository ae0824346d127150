"""The layouts of a job on some cards, and which of them fit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from mindllm.config.cluster import ParallelConfig
from mindllm.config.schema import Config
from mindllm.config.section import MAX_CARDS
from mindllm.mesh import Mesh
from mindllm.planning.checks import check_split, divisors, ep_ranks, is_partitionable
from mindllm.planning.chips import Chip
from mindllm.planning.estimate import HEADROOM, Estimator, Memory, StageEstimate, pool_bytes
from mindllm.planning.timing import Seconds, step_seconds
from mindllm.spec.architecture import Architecture

_MAX_MICRO_BATCH = 2048  # flash attention's limit
_MAX_COMPILED_MICRO_BATCHES = 8  # with sharded accumulators, the decoder is compiled once for each


@dataclass(frozen=True)
class Layout:
    config: Config
    chip: Chip
    stages: list[StageEstimate]

    @cached_property
    def memory(self) -> Memory:
        """That of the fullest stage."""
        return max((stage.memory for stage in self.stages), key=lambda memory: memory.peak)

    @property
    def fits(self) -> bool:
        return self.memory.peak <= (1 - HEADROOM) * pool_bytes(self.config, self.chip)

    @cached_property
    def seconds(self) -> Seconds:
        return step_seconds(self.config, self.stages, self.chip)

    @property
    def tokens_per_second(self) -> float:
        """Over all cards, counting padding."""
        return self.config.train.global_batch * self.config.data.seq_length / self.seconds.total


def with_layout(config: Config, parallel: ParallelConfig, micro_batch: int | None) -> Config:
    train = config.train.model_copy(update={"micro_batch": micro_batch})
    return config.model_copy(update={"parallel": parallel, "train": train})


class Planner:
    """Chooses `parallel` and `train.micro_batch`, which change only the rounding. The global batch is the user's."""

    def __init__(self, config: Config, arch: Architecture, chip: Chip) -> None:
        self.config, self.arch, self.chip = config, arch, chip
        self._estimator = Estimator(config, arch, chip)

    def estimate(self, config: Config) -> Layout:
        return Layout(config, self.chip, self._estimator.stages(config))

    def rank(self, cards: int) -> list[Layout]:
        """For each mesh of `cards` cards, the fastest settings that fit; the fastest first."""
        found = (self._fastest(mesh) for mesh in self.meshes(cards) if is_partitionable(cards) and self.is_valid(mesh))
        return sorted(filter(None, found), key=lambda layout: layout.seconds.total)

    def on_more_cards(self, cards: int) -> list[Layout]:
        """The ranking for the first power of two above `cards` on which anything fits."""
        state = self.estimate(with_layout(self.config, ParallelConfig(), None)).stages[0].state
        while (cards := 2 ** cards.bit_length()) <= MAX_CARDS:
            if state / cards < pool_bytes(self.config, self.chip) and (layouts := self.rank(cards)):
                return layouts
        return []

    def meshes(self, cards: int) -> Iterator[ParallelConfig]:
        """Sharding the optimizer saves memory and never sends more, so every mesh with dp has it."""
        for mp in divisors(math.gcd(cards, self.arch.heads)):
            for pp in (pp for pp in range(1, self.arch.layers + 1) if cards // mp % pp == 0):
                dp = cards // (mp * pp)
                mesh = ParallelConfig(dp=dp, mp=mp, pp=pp, shard_optimizer=dp > 1)
                for ep in divisors(math.gcd(ep_ranks(mesh, self.arch), self.arch.experts or 1)):
                    yield mesh.model_copy(update={"ep": ep})

    def is_valid(self, parallel: ParallelConfig, micro_batch: int = 1) -> bool:
        shared = self.config.train.global_batch % parallel.dp == 0  # asked first, as its message is slow to word
        return shared and not check_split(with_layout(self.config, parallel, micro_batch), self.arch)

    def _fastest(self, mesh: ParallelConfig) -> Layout | None:
        splits = self._splits(mesh)
        layouts = [layout for split in splits for layout in self._fitting(split)]
        if not layouts and mesh.dp > 1:  # a last resort, as it compiles slowly
            sharded = (split.model_copy(update={"shard_accumulators": True}) for split in splits)
            fitting = (layout for split in sharded for layout in self._fitting(split))
            layouts = [layout for layout in fitting if layout.config.accumulation <= _MAX_COMPILED_MICRO_BATCHES]
        return min(layouts, key=lambda layout: layout.seconds.total, default=None)

    def _splits(self, mesh: ParallelConfig) -> list[ParallelConfig]:
        """The even stages, and ones that spare the last for the head, if each of them has something to train."""
        even = self.estimate(with_layout(self.config, mesh, 1))
        layouts = [even]
        if mesh.pp > 1 and (counts := self._balanced(even)):
            balanced = self.estimate(with_layout(self.config, mesh.model_copy(update={"stage_layers": counts}), 1))
            layouts += [balanced] * (balanced.seconds.total < even.seconds.total)
        return [layout.config.parallel for layout in layouts if all(stage.memory.optimizer for stage in layout.stages)]

    def _balanced(self, even: Layout) -> tuple[int, ...] | None:
        layers, pp = self.arch.layers, even.config.parallel.pp
        counts = [len(stage) for stage in Mesh.of(even.config.parallel).stages(layers)]
        first, *_, last = (stage.each.matmul + stage.each.attention for stage in even.stages)
        head = last / (first / counts[0]) - counts[-1]  # in layers
        ending = max(round((layers + head) / pp - head), 1)
        if ending >= counts[-1]:
            return None
        each, extra = divmod(layers - ending, pp - 1)
        # The later stages take the extra layers, as they hold fewer micro-batches at once.
        return (*[each] * (pp - 1 - extra), *[each + 1] * extra, ending)

    def _fitting(self, split: ParallelConfig) -> Iterator[Layout]:
        """Micro-batches grow until one does not fit. A rank's whole share may yet, as it needs no accumulators."""
        share = self.config.train.global_batch // split.dp
        smaller = [rows for rows in range(1, min(share, _MAX_MICRO_BATCH)) if share % rows == 0]
        for sequence in [True, False] if split.mp > 1 else [False]:
            parallel = split.model_copy(update={"sequence": sequence, "fp32_reduce": self.config.parallel.fp32_reduce})
            for sizes in (smaller, [share] * (split.pp == 1)):
                for rows in sizes:
                    if not (layout := self._least_recomputed(parallel, rows)):
                        break
                    yield layout

    def _least_recomputed(self, parallel: ParallelConfig, micro_batch: int) -> Layout | None:
        if not self.is_valid(parallel, micro_batch):
            return None
        choices = (parallel.model_copy(update={"recompute": level}) for level in ("none", "selective", "full"))
        layouts = (self.estimate(with_layout(self.config, choice, micro_batch)) for choice in choices)
        return next((layout for layout in layouts if layout.fits), None)
