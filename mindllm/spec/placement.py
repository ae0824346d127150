"""Where each parameter lives in a mesh, and which part of it a rank holds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mindllm.mesh import Mesh
from mindllm.spec.decoder import DecoderSpec
from mindllm.spec.embedding import EMBEDDING
from mindllm.spec.params import ParamSpec, Region, TensorSlice, TensorSource

TIED_REPLICA = "tied_replica."  # prefixes the last stage's copy of a parameter of the embedding


@dataclass(frozen=True)
class PlacedParam(ParamSpec):
    """A parameter of the whole mesh, with its vocabulary padded to fit."""

    trained: bool
    stages: tuple[int, ...]  # its own, then that of its tied replica
    optimizer_shards: int  # as in FSDP, axis 0 of the weight and its optimizer state is sharded again, over dp x cp


def padded_vocab(vocab: int, mesh: Mesh) -> int:
    multiple = mesh.shards("vocab") * (mesh.dp_cp if mesh.shard_optimizer else 1)
    return math.ceil(vocab / multiple) * multiple


def place(param: ParamSpec, mesh: Mesh, trained: bool, stages: tuple[int, ...] = (0,)) -> PlacedParam:
    rows = padded_vocab(param.shape[0], mesh) if param.axes[0] == "vocab" else param.shape[0]
    # Only trained matrices are worth an all-gather of their own. Those replicated over mp are not sharded over dp.
    replicas, *others = (getattr(mesh, name) for name in mesh.stage_axes(param.axes))
    is_split = math.prod(others) == math.prod(map(mesh.shards, param.axes))
    divides = rows // mesh.shards(param.axes[0]) % replicas == 0
    cuts = replicas if mesh.shards_optimizer and trained and param.decays and is_split and divides else 1
    return PlacedParam(param.name, (rows, *param.shape[1:]), param.axes, param.stored_as, trained, stages, cuts)


def placed_params(spec: DecoderSpec, mesh: Mesh) -> dict[str, PlacedParam]:
    """In the order of the forward pass."""
    last = mesh.pp - 1
    stages = [0, *(chunk.stage for chunk in mesh.chunks(len(spec.blocks)) for _ in chunk.layers), last]
    staged = [
        (param, stage)
        for (prefix, layer), stage in zip(spec.named_layers, stages, strict=True)
        for param in layer.params(prefix)
    ]
    gains = spec.stacked_gains(mesh)
    stacked = {tensor.name: gains for tensor in gains.stored_as} if gains else {}
    params = {own.name: (own, stage) for param, stage in staged for own in [stacked.get(param.name, param)]}
    placed = {name: place(param, mesh, spec.trains(param), (stage,)) for name, (param, stage) in params.items()}
    for name in (param.name for param in tied_params(spec) if last):
        placed[name] = replace(placed[name], stages=(0, last))
        placed[TIED_REPLICA + name] = replace(placed[name], name=TIED_REPLICA + name, stages=(last, 0))
    return placed


def tied_params(spec: DecoderSpec) -> list[ParamSpec]:
    """Those of the embedding that the last stage uses too."""
    return [param for param in spec.embedding.params(EMBEDDING) if any(spec.output.uses(param.name))]


class Shard:
    """One rank's part of one parameter."""

    def __init__(self, param: PlacedParam, mesh: Mesh, rank: int) -> None:
        self.param = param
        coordinates = mesh.coordinates(rank)
        region = [mesh.local_slice(axis, length, rank) for axis, length in zip(param.axes, param.shape, strict=True)]
        stage_axes = mesh.stage_axes(param.axes)
        replicated_over = set(stage_axes) - {name for axis in param.axes for name in mesh.mesh_axes(axis)}
        rows = region[0].stop - region[0].start
        self._shard_rows = rows  # before the optimizer cuts them
        if param.optimizer_shards > 1:
            rows //= param.optimizer_shards
            start = region[0].start + rows * coordinates[stage_axes[0]]
            region[0] = slice(start, start + rows)
            replicated_over.remove(stage_axes[0])
        self.region: Region = tuple(region)
        self.shape = tuple(axis.stop - axis.start for axis in region)
        self.replicas = math.prod(getattr(mesh, name) for name in replicated_over) * len(param.stages)
        self.is_first_replica = not any(map(coordinates.get, replicated_over)) and param.stages[0] == min(param.stages)
        self.embedding_group = sorted(mesh.group("pp", rank)[stage] for stage in param.stages)

    def read(self, source: TensorSource, kind: str) -> np.ndarray:
        """This rank's values in fp32. Padding rows are zero."""
        values = np.zeros(self.shape, np.float32)
        for name, region, rows in self._spans():
            self._out_first(values)[rows] = source.read(kind, name, region)
        return values

    def slices(self, kind: str, values: np.ndarray) -> Iterator[TensorSlice]:
        """This rank's values as parts of logical tensors: the inverse of `read`."""
        for name, region, rows in self._spans():
            yield TensorSlice(kind, name, region, self._out_first(values)[rows])

    def _out_first(self, values: np.ndarray) -> np.ndarray:
        return values.swapaxes(1, 2) if self.param.axes[0] == "dropless_experts" else values

    def _spans(self) -> Iterator[tuple[str, Region, Any]]:
        """For each logical tensor held: its name, the region of it, and the index of the local rows that hold it."""
        held, tensors = self.region[0], self.param.stored_as
        if self.param.axes[0] == "experts":
            for index, tensor in enumerate(tensors[held]):
                axes = len(tensor.shape)
                yield tensor.name, self.region[-axes:], (index, 0)[: 3 - axes]
            return
        if self.param.axes[0] == "dropless_experts":
            each, rows = len(tensors) // self.param.shape[0], tensors[0].shape[0]
            for index, tensor in enumerate(tensors[held.start * each : held.stop * each]):
                yield tensor.name, tensor.whole, (index // each, slice(index % each * rows, (index % each + 1) * rows))
            return
        part, stored_rows = held.start // self._shard_rows, sum(tensor.shape[0] for tensor in tensors)
        end = part * self._shard_rows
        for tensor in tensors:
            block = self._shard_rows * tensor.shape[0] // stored_rows  # this tensor's rows in one mp shard
            origin, end = end, end + block
            shift = part * block - origin
            start, stop = max(held.start, origin), min(held.stop, end, tensor.shape[0] - shift)
            if start < stop:
                region = (slice(start + shift, stop + shift), *self.region[1:])
                yield tensor.name, region, slice(start - held.start, stop - held.start)


def shards(spec: DecoderSpec, mesh: Mesh, rank: int) -> list[Shard]:
    """The parameters that a rank's stage owns, in the order of the forward pass."""
    stage, params = mesh.coordinates(rank)["pp"], placed_params(spec, mesh).values()
    return [Shard(param, mesh, rank) for param in params if param.stages[0] == stage]
