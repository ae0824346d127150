"""MindSpore's strategy files, which say what slice of each tensor a rank's .ckpt holds."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mindllm.errors import UserError, brief
from mindllm.formats.arrays import DamagedFile, Shape
from mindllm.formats.ckpt import Message, open_message
from mindllm.spec.params import Region
from mindllm.storage.parsing import wrap_errors

MAX_RANKS = 1 << 16
_MAX_DEVICE_AXES = 16

_OPERATORS, _TENSORS = 2, 3
_NAME, _VALUE, _STAGE, _DIMS = 1, 2, 1, 1
_DEVICES, _TENSOR_MAP, _UNEVEN_SPLIT, _FIELD, _SHARD_STEP, _SHARD_SIZE = 1, 2, 3, 5, 6, 7


@dataclass(frozen=True)
class TensorLayout:
    stage: int
    devices: Shape  # the ranks of one pipeline stage, as a matrix
    splits: tuple[tuple[int, ...], ...]  # for each axis of the tensor, the axes of that matrix which split it
    optimizer_shards: int  # replicas that split a slice's first axis once more

    @property
    def ranks(self) -> range:
        count = math.prod(self.devices)
        return range(self.stage * count, (self.stage + 1) * count)

    def whole_shape(self, slice_shape: Shape) -> Shape:
        counts = [math.prod(self.devices[axis] for axis in axes) for axes in self.splits]
        counts[0] *= self.optimizer_shards
        return tuple(count * length for count, length in zip(counts, slice_shape, strict=True))

    def region(self, rank: int, slice_shape: Shape) -> Region:
        place = np.unravel_index(rank - self.ranks.start, self.devices)

        def index_along(axes: Sequence[int]) -> int:
            index = 0
            for axis in axes:
                index = index * self.devices[axis] + int(place[axis])
            return index

        indices = [index_along(axes) for axes in self.splits]
        replica = index_along(_unused(self.devices, self.splits))
        indices[0] = indices[0] * self.optimizer_shards + replica % self.optimizer_shards
        return tuple(slice(i * length, (i + 1) * length) for i, length in zip(indices, slice_shape, strict=True))


def read_strategies(paths: Sequence[Path]) -> dict[str, TensorLayout]:
    """Each tensor's layout in the first stage that holds it, from one merged file or from those of the ranks."""
    found: dict[tuple[int, str], tuple[TensorLayout, Path]] = {}
    for path in paths:
        remedy = "Copy it again, or name whole weights instead."
        with (
            wrap_errors(f"{path} is no usable strategy file", remedy, DamagedFile),
            open_message(path) as file,
        ):
            layouts = list(_layouts(file))
        for name, layout in layouts:
            earlier, origin = found.setdefault((layout.stage, name), (layout, path))
            if earlier != layout:
                raise UserError(f"{origin} and {path} split {brief(name)} differently. Keep one run's files.")
    return {name: found[stage, name][0] for stage, name in sorted(found, reverse=True)}


def _layouts(file: Message) -> Iterator[tuple[str, TensorLayout]]:
    if not file.messages(_TENSORS):
        raise ValueError("it places no tensor")
    own_stage = file.message(_OPERATORS).message(_VALUE).integer(_STAGE)
    for item in file.messages(_TENSORS):
        name, layout = item.text(_NAME), item.message(_VALUE)
        merged = re.fullmatch(r"(\d+)-(.+)", name)  # a merged file puts the stage before each name
        stage, name = (int(merged[1]), merged[2]) if merged else (own_stage, name)
        if layout.message(_UNEVEN_SPLIT).integers(_DIMS) or layout.integer(_FIELD) > 0:
            raise ValueError(f"{name} is split unevenly")
        devices = tuple(layout.message(_DEVICES).integers(_DIMS))
        if len(devices) > _MAX_DEVICE_AXES or min(devices, default=1) < 1 or math.prod(devices) > MAX_RANKS:
            raise ValueError(f"the device matrix of {name} is {list(devices)}; the limit is {MAX_RANKS:,} ranks")
        maps = [entry.integers(_DIMS) for entry in layout.messages(_TENSOR_MAP)]
        groups = [[entry] for entry in maps[0]] if len(maps) == 1 else [group for group in maps if group]
        # The file counts the matrix's axes from the right, and writes -1 for none.
        splits = tuple(tuple(len(devices) - 1 - entry for entry in group if entry >= 0) for group in groups)
        axes = [axis for group in splits for axis in group]
        if min(axes, default=0) < 0 or len(set(axes)) < len(axes):
            raise ValueError(f"the splits of {name} do not fit its device matrix {list(devices)}")
        shards = layout.integer(_SHARD_SIZE) if layout.integer(_SHARD_STEP) else 1
        if shards < 0:
            shards = math.prod(devices[axis] for axis in _unused(devices, splits))
        yield name, TensorLayout(stage, devices, splits, shards or 1)


def _unused(devices: Shape, splits: Sequence[Sequence[int]]) -> list[int]:
    return [axis for axis in range(len(devices)) if not any(axis in axes for axes in splits)]
