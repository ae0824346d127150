"""How logical tensors become parameters, and which part of each a rank holds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np

from mindllm.config.cluster import ParallelConfig
from mindllm.families.architecture import Architecture
from mindllm.families.axes import coordinates, mesh_axes, parts, stage_layers
from mindllm.families.tensors import Piece, Region, TensorSource, TensorSpec, logical_tensors


@dataclass(frozen=True)
class ParameterSpec:
    """A parameter of the decoder, before it is split.

    It holds one logical tensor with its vocabulary padded, or gate and up together for SwiGLU. The pair is stacked
    within each model-parallel part, so that a rank's rows are its gate rows followed by its up rows.
    """

    name: str
    tensors: tuple[TensorSpec, ...]
    shape: tuple[int, ...]
    stages: tuple[int, ...]  # its own, then that of its twin: the last stage keeps a copy of a tied table
    optimizer_parts: int  # a sharded optimizer cuts each rank's rows once more

    @property
    def axes(self) -> tuple[str, ...]:
        return self.tensors[0].axes

    @property
    def decays(self) -> bool:
        return len(self.shape) > 1


def is_frozen(spec: ParameterSpec, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(tensor.name, pattern) for tensor in spec.tensors for pattern in patterns)


def padded_vocab(arch: Architecture, parallel: ParallelConfig) -> int:
    multiple = parts("vocab", parallel) * (parallel.dp if parallel.shard_optimizer else 1)
    return math.ceil(arch.vocab / multiple) * multiple


def parameter_specs(arch: Architecture, parallel: ParallelConfig) -> dict[str, ParameterSpec]:
    groups: dict[str, list[TensorSpec]] = {}
    for tensor in logical_tensors(arch).values():
        groups.setdefault(tensor.name.replace(".mlp.gate.", ".mlp.up."), []).append(tensor)
    stage_of = {layer: stage for stage, layers in enumerate(stage_layers(arch.layers, parallel)) for layer in layers}
    stage_of |= {-1: 0, arch.layers: parallel.pp - 1}

    def spec(name: str, tensors: list[TensorSpec]) -> ParameterSpec:
        first = tensors[0]
        rows = padded_vocab(arch, parallel) if first.axes[0] == "vocab" else first.shape[0] * len(tensors)
        # Only matrices are worth a collective of their own, and only those whose replicas are the dp group are cut.
        cut = (
            parallel.shard_optimizer
            and len(first.shape) > 1
            and math.prod(parts(axis, parallel) for axis in first.axes) == parallel.mp
            and rows // parts(first.axes[0], parallel) % parallel.dp == 0
        )
        shape = (rows, *first.shape[1:])
        return ParameterSpec(name, tuple(tensors), shape, (stage_of[first.layer],), parallel.dp if cut else 1)

    specs = {name: spec(name, tensors) for name, tensors in groups.items()}
    if arch.head == "tied" and parallel.pp > 1:
        table = specs["embedding.tokens"] = replace(specs["embedding.tokens"], stages=(0, parallel.pp - 1))
        specs["head.weight"] = replace(table, name="head.weight", stages=table.stages[::-1])
    return specs


class Shard:
    """One rank's part of one parameter."""

    def __init__(self, spec: ParameterSpec, parallel: ParallelConfig, rank: int) -> None:
        self.spec = spec
        place = coordinates(rank, parallel)
        region = [
            _part(slice(0, length), parts(axis, parallel), place["mp"])
            for axis, length in zip(spec.axes, spec.shape, strict=True)
        ]
        self._block = (region[0].stop - region[0].start) // len(spec.tensors)
        region[0] = _part(region[0], spec.optimizer_parts, place["dp"])
        self.region: Region = tuple(region)
        self.shape = tuple(axis.stop - axis.start for axis in region)

        split_by = {name for axis in spec.axes for name in mesh_axes(axis, parallel)}
        if spec.optimizer_parts > 1:
            split_by.add("dp")
        copied_over = {"dp", "mp"} - split_by
        self.replicas = math.prod(getattr(parallel, name) for name in copied_over) * len(spec.stages)
        self.is_first_replica = all(place[name] == 0 for name in copied_over) and spec.stages[0] == min(spec.stages)
        self.twins = sorted(rank + (stage - place["pp"]) * parallel.dp * parallel.mp for stage in spec.stages)

    def read(self, source: TensorSource, kind: str) -> np.ndarray:
        """This rank's values in fp32. Padding rows are zero."""
        values = np.zeros(self.shape, np.float32)
        for name, region, rows in self._spans():
            values[rows] = source.read(kind, name, region)
        return values

    def pieces(self, kind: str, values: np.ndarray) -> Iterator[Piece]:
        """This rank's values as parts of logical tensors: the inverse of `read`."""
        for name, region, rows in self._spans():
            yield Piece(kind, name, region, values[rows])

    def _spans(self) -> Iterator[tuple[str, Region, slice]]:
        """For each logical tensor held: its name, the region of it, and the local rows that hold that region."""
        held, tensors = self.region[0], self.spec.tensors
        part = held.start // (self._block * len(tensors))
        for index, tensor in enumerate(tensors):
            origin = (part * len(tensors) + index) * self._block  # where this tensor's block starts in the parameter
            shift = part * self._block - origin
            start = max(held.start, origin)
            stop = min(held.stop, origin + self._block, tensor.shape[0] - shift)
            if start < stop:
                region = (slice(start + shift, stop + shift), *self.region[1:])
                yield tensor.name, region, slice(start - held.start, stop - held.start)


def shards(arch: Architecture, parallel: ParallelConfig, rank: int) -> list[Shard]:
    """The parameters that a rank's stage owns, in the order of the forward pass."""
    stage = coordinates(rank, parallel)["pp"]
    return [Shard(spec, parallel, rank) for spec in parameter_specs(arch, parallel).values() if spec.stages[0] == stage]


def _part(whole: slice, count: int, index: int) -> slice:
    length = (whole.stop - whole.start) // count
    start = whole.start + index % count * length
    return slice(start, start + length)
