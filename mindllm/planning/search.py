"""The layouts of a job on some cards, and which of them fit."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from mindllm.config.cluster import ParallelConfig
from mindllm.config.schema import Config
from mindllm.config.section import MAX_CARDS, changed
from mindllm.mesh import Mesh
from mindllm.planning.checks import check_split, divisors, ep_ranks, is_partitionable
from mindllm.planning.chips import Chip
from mindllm.planning.estimate import HEADROOM, Estimator, Memory, StageEstimate, pool_bytes
from mindllm.planning.kernels import execution
from mindllm.planning.timing import Seconds, step_seconds
from mindllm.spec.architecture import Architecture
from mindllm.spec.execution import DTYPE_BYTES, Execution

_MAX_MICRO_BATCH = 2048  # flash attention's limit
_MAX_COMPILED_MICRO_BATCHES = 8  # with sharded accumulators, the decoder is compiled once for each
_LOSS_CHUNKS = 8
_INTERLEAVES = (2, 3, 4)
_MIN_CP_TOKENS = 2048  # of a row, on one rank: the formulas leave out that small products are slow
_REFINED = 16  # the most promising meshes
_RECOMPUTES: tuple[str, ...] = ("none", "selective", "full")


@dataclass(frozen=True)
class Layout:
    config: Config
    chip: Chip
    run: Execution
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
        return step_seconds(self.run, self.stages, self.chip)

    @property
    def tokens_per_second(self) -> float:
        """Over all cards, counting padding."""
        return self.config.train.global_batch * self.config.data.seq_length / self.seconds.total


def with_layout(config: Config, parallel: ParallelConfig, micro_batch: int | None) -> Config:
    return changed(config, parallel=parallel, train={"micro_batch": micro_batch})


def with_loss_chunks(config: Config, arch: Architecture, chip: Chip | None) -> Config:
    """With `parallel.loss_chunks` set as the planner chooses it. `chip` is None on CPU."""
    if config.parallel.loss_chunks or chip is None:
        return config
    chunks = Planner(config, arch, chip).estimate(config).run.loss_chunks
    return changed(config, parallel={"loss_chunks": chunks})


class Planner:
    """Chooses `parallel` and `train.micro_batch`, which change only the rounding. The global batch is the user's."""

    def __init__(self, config: Config, arch: Architecture, chip: Chip) -> None:
        self.config, self.arch, self.chip = config, arch, chip
        self._estimator = Estimator(config, arch)

    def estimate(self, config: Config) -> Layout:
        """Unless the config says otherwise, the loss is chunked only where that relieves a card that is too full."""
        run = execution(config, self.arch, self.chip)
        whole = Layout(config, self.chip, run, self._estimator.stages(run))
        if config.parallel.loss_chunks or whole.fits or whole.memory is not whole.stages[-1].memory:
            return whole
        run = replace(run, loss_chunks=_LOSS_CHUNKS)
        chunked = Layout(config, self.chip, run, self._estimator.stages(run))
        return chunked if chunked.memory.peak < whole.memory.peak else whole

    def rank(self, cards: int) -> list[Layout]:
        """For each mesh of `cards` cards, the fastest settings that fit; the fastest first."""
        meshes = (mesh for mesh in self.meshes(cards) if is_partitionable(cards) and self.is_valid(mesh))
        found = sorted(filter(None, map(self._fastest, meshes)), key=_promise)
        return sorted([*map(self._refined, found[:_REFINED]), *found[_REFINED:]], key=_seconds)

    def on_more_cards(self, cards: int) -> list[Layout]:
        """The ranking for the first power of two above `cards` on which anything fits."""
        state = self.estimate(with_layout(self.config, ParallelConfig(), None)).stages[0].state
        while (cards := 2 ** cards.bit_length()) <= MAX_CARDS:
            if state / cards < pool_bytes(self.config, self.chip) and (layouts := self.rank(cards)):
                return layouts
        return []

    def meshes(self, cards: int) -> Iterator[ParallelConfig]:
        """Sharding the optimizer saves memory and never sends more, so every mesh with dp or cp has it."""
        length = self.config.data.seq_length
        for mp in divisors(math.gcd(cards, self.arch.heads)):
            for pp in (pp for pp in range(1, self.arch.layers + 1) if cards // mp % pp == 0):
                replicas = cards // (mp * pp)
                for cp in divisors(math.gcd(replicas, length)):
                    if cp == 1 or length // cp >= _MIN_CP_TOKENS:
                        mesh = ParallelConfig(dp=replicas // cp, cp=cp, mp=mp, pp=pp, shard_optimizer=replicas > 1)
                        eps = divisors(math.gcd(ep_ranks(mesh, self.arch), self.arch.experts or 1))
                        yield from (mesh.model_copy(update={"ep": ep}) for ep in eps)

    def is_valid(self, parallel: ParallelConfig, micro_batch: int = 1) -> bool:
        shared = self.config.train.global_batch % parallel.dp == 0  # asked first, as its message is slow to word
        return shared and not check_split(with_layout(self.config, parallel, micro_batch), self.arch)

    def single_changes(self) -> list[Layout]:
        """The layouts that fit and differ from the config's in one setting, the fastest first."""
        config, own = self.config, self.config.parallel
        flags = ["shard_optimizer", "shard_accumulators", *["sequence"] * (own.mp > 1)]
        changes: list[dict[str, object]] = [{flag: True} for flag in flags]
        changes += [{"recompute": level} for level in _RECOMPUTES]
        changes += [{"loss_chunks": _LOSS_CHUNKS}] * (own.loss_chunks is not None)
        changes += [{"interleave": 1}, {"fp32_reduce": False}]
        others = [with_layout(config, own.model_copy(update=change), config.train.micro_batch) for change in changes]
        smaller = [with_layout(config, own, rows) for rows in divisors(config.micro_batch)[:-1]]

        def fitting(configs: list[Config]) -> list[Layout]:
            layouts = (self.estimate(one) for one in configs if one != config and not check_split(one, self.arch))
            return sorted((layout for layout in layouts if layout.fits), key=_seconds)

        return sorted(fitting(others) + fitting(smaller)[:1], key=_seconds)

    def _fastest(self, mesh: ParallelConfig) -> Layout | None:
        mesh = mesh.model_copy(update={"fp32_reduce": self.config.parallel.fp32_reduce})
        leanest = mesh.model_copy(update={"sequence": mesh.mp > 1, "recompute": "full", "loss_chunks": 1})
        even = self.estimate(with_layout(self.config, leanest, 1))
        itemsize, pool = DTYPE_BYTES[even.run.precision], pool_bytes(self.config, self.chip)
        if sum(stage.parameters * itemsize + stage.memory.optimizer for stage in even.stages) > pool * mesh.pp:
            return None
        splits = self._splits(mesh, even)
        return self._best_of(splits) or self._best_of(map(_with_sharded_accumulators, splits))

    def _refined(self, layout: Layout) -> Layout:
        """Or a faster one of its mesh, with interleaved stages or sharded accumulators."""
        own = layout.config.parallel
        splits = [own]
        if own.pp > 1 and not self.config.train.freeze:  # which may leave a chunk with nothing to train
            plain = dict.fromkeys([own.model_copy(update={"stage_layers": None}), own])
            splits += filter(None, (self._interleaved(split, chunks) for split in plain for chunks in _INTERLEAVES))
        if own.shard_optimizer and not own.shard_accumulators:
            splits += [_with_sharded_accumulators(split) for split in splits]
        return min(layout, self._best_of(splits[1:]) or layout, key=_seconds)

    def _splits(self, mesh: ParallelConfig, even: Layout) -> list[ParallelConfig]:
        """The even stages, and ones that spare the last for the head, if each of them has something to train."""
        layouts = {mesh: even}
        if mesh.pp > 1 and (counts := self._balanced(even)):
            uneven = even.config.parallel.model_copy(update={"stage_layers": counts})
            balanced = self.estimate(with_layout(self.config, uneven, 1))
            if _seconds(balanced) < _seconds(even):
                layouts[mesh.model_copy(update={"stage_layers": counts})] = balanced
        return [split for split, layout in layouts.items() if all(stage.memory.optimizer for stage in layout.stages)]

    def _interleaved(self, split: ParallelConfig, chunks: int) -> ParallelConfig | None:
        counts = self._stage_layers(split)
        if min(counts) < chunks:
            return None
        cut = tuple(count // chunks + (chunk < count % chunks) for chunk in range(chunks) for count in counts)
        default = split.model_copy(update={"interleave": chunks, "stage_layers": None})
        return default if self._stage_layers(default) == cut else default.model_copy(update={"stage_layers": cut})

    def _stage_layers(self, parallel: ParallelConfig) -> tuple[int, ...]:
        return tuple(len(chunk.layers) for chunk in Mesh.of(parallel).chunks(self.arch.layers))

    def _balanced(self, even: Layout) -> tuple[int, ...] | None:
        layers, pp, counts = self.arch.layers, even.config.parallel.pp, self._stage_layers(even.config.parallel)
        first, *_, last = (stage.each.matmul + stage.each.attention for stage in even.stages)
        head = last / (first / counts[0]) - counts[-1]  # in layers
        ending = max(round((layers + head) / pp - head), 1)
        if ending >= counts[-1]:
            return None
        each, extra = divmod(layers - ending, pp - 1)
        # The later stages take the extra layers, as they hold fewer micro-batches at once.
        return (*[each] * (pp - 1 - extra), *[each + 1] * extra, ending)

    def _best_of(self, splits: Iterable[ParallelConfig]) -> Layout | None:
        layouts: list[Layout] = []
        for split in splits:
            sequence = split.model_copy(update={"sequence": True})
            levels = _RECOMPUTES
            if split.mp > 1 and self.is_valid(sequence):
                layouts += (found := list(self._fitting(sequence, levels)))
                # It is leaner and no slower, but that full recomputation repeats its all-gathers.
                levels = ("full",) if any(layout.run.recompute == "full" for layout in found) else ()
            layouts += self._fitting(split.model_copy(update={"sequence": False}), levels)
        return min(layouts, key=_seconds, default=None)

    def _fitting(self, parallel: ParallelConfig, levels: tuple[str, ...]) -> Iterator[Layout]:
        """Micro-batches grow while that pays. A rank's whole share may pay yet, as it needs no accumulators."""
        share = self.config.train.global_batch // parallel.dp
        least = math.ceil(share / _MAX_COMPILED_MICRO_BATCHES) if parallel.shard_accumulators else 1
        smaller = [rows for rows in range(least, min(share, _MAX_MICRO_BATCH)) if share % rows == 0]
        for sizes in (smaller, [share] * (parallel.pp == 1 and not parallel.shard_accumulators)):
            seconds = math.inf
            for rows in (rows for rows in sizes if levels and self.is_valid(parallel, rows)):
                if not (layout := self._least_recomputed(parallel, rows, levels)):
                    break
                yield layout
                if _seconds(layout) > seconds:
                    break
                seconds = _seconds(layout)

    def _least_recomputed(self, parallel: ParallelConfig, micro_batch: int, levels: tuple[str, ...]) -> Layout | None:
        """The fastest that fits, since more recomputation may spare the loss its chunks."""
        layouts = []
        for level in reversed(levels):
            choice = parallel.model_copy(update={"recompute": level})
            if not (layout := self.estimate(with_layout(self.config, choice, micro_batch))).fits:
                break
            layouts.append(layout)
        return min(reversed(layouts), key=_seconds, default=None)


def _seconds(layout: Layout) -> float:
    return layout.seconds.total


def _promise(layout: Layout) -> float:
    """About its seconds if more chunks ended its bubble, and more room its second forward pass."""
    return (_seconds(layout) - layout.seconds.bubble) * (3 / 4 if layout.run.recompute == "full" else 1)


def _with_sharded_accumulators(parallel: ParallelConfig) -> ParallelConfig:
    return parallel.model_copy(update={"shard_accumulators": True})
