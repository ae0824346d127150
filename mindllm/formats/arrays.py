"""Arrays that stay on disk until a region of them is read. Every format is opened as a composition of these."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from io import RawIOBase
from pathlib import Path
from typing import Protocol

import ml_dtypes
import numpy as np

from mindllm import storage
from mindllm.errors import UserError
from mindllm.spec.params import Region

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
FLOATS = (np.dtype(np.float64), np.dtype(np.float32), np.dtype(np.float16), BFLOAT16)

MAX_AXES = 8

Shape = tuple[int, ...]
Layout = Mapping[str, tuple[Shape, np.dtype]]  # of the tensors in a file, by name


class DamagedFile(UserError):
    """A file of weights that is missing, cut short or not what its format says."""


def unreadable(path: Path, error: OSError) -> UserError:
    """A run goes back to an earlier checkpoint for damage. A lack of rights is none."""
    kind = DamagedFile if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError) else UserError
    return kind(f"Cannot read {path}: {error.strerror}.")


class Array(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...

    def read(self, region: Region) -> np.ndarray:
        """A new array of the region, in the stored type."""
        ...


def as_shape(lengths: Sequence[int]) -> Shape:
    """Lengths from a file. Raises ValueError before anyone multiplies them."""
    if len(lengths) > MAX_AXES or not all(type(length) is int and 0 <= length < 2**63 for length in lengths):
        raise ValueError(f"a tensor's shape is not a list of at most {MAX_AXES} whole numbers")
    return tuple(lengths)


def whole(shape: Iterable[int]) -> Region:
    return tuple(slice(0, length) for length in shape)


def shape_of(region: Region) -> Shape:
    return tuple(axis.stop - axis.start for axis in region)


def relative(region: Region, origin: Region) -> Region:
    return tuple(slice(axis.start - o.start, axis.stop - o.start) for axis, o in zip(region, origin, strict=True))


def raw_bytes(values: np.ndarray) -> memoryview:
    """The bytes in row-major order, without a copy where they already are."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


@dataclass(frozen=True)
class FileArray:
    """Row-major values in a file. They may lie in several extents, each an offset and a length in bytes."""

    path: Path
    extents: Sequence[tuple[int, int]]
    shape: Shape
    dtype: np.dtype

    def __post_init__(self) -> None:
        size = sum(length for _, length in self.extents)
        if size != math.prod(as_shape(self.shape)) * self.dtype.itemsize:
            raise ValueError(f"{size} bytes do not make a {self.dtype} tensor of shape {list(self.shape)}")

    def read(self, region: Region) -> np.ndarray:
        values = np.empty(shape_of(region), self.dtype)
        # The region is contiguous in the file from its last partial axis on.
        split = max((i for i, length in enumerate(values.shape) if length != self.shape[i]), default=0)
        strides = [math.prod(self.shape[i + 1 :]) * self.dtype.itemsize for i in range(len(self.shape))]
        starts = np.array([sum(axis.start * stride for axis, stride in zip(region, strides, strict=True))])
        for length, stride in zip(values.shape[:split], strides, strict=False):
            starts = np.add.outer(starts, np.arange(length) * stride).ravel()
        target, run = raw_bytes(values), values.nbytes // max(len(starts), 1)

        def fill() -> None:
            with self.path.open("rb", buffering=0) as file:
                for i, start in enumerate(starts.tolist()):
                    self._fill(file, target[i * run : (i + 1) * run], start)

        try:
            storage.retried(self.path, fill)
        except OSError as error:
            raise unreadable(self.path, error) from error
        return values

    def _fill(self, file: RawIOBase, target: memoryview, start: int) -> None:
        for offset, length in self.extents:
            while target and start < length:
                file.seek(offset + start)
                count = file.readinto(target[: length - start])
                if not count:
                    raise DamagedFile(f"{self.path} is cut short: byte {offset + length} is missing. Copy it again.")
                target, start = target[count:], start + count
            start -= length


@dataclass(frozen=True)
class InMemory:
    values: np.ndarray

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def read(self, region: Region) -> np.ndarray:
        return self.values[region].copy()


@dataclass(frozen=True)
class View:
    """An array that is read through another, whose shape and type it has unless it says otherwise."""

    source: Array

    @property
    def shape(self) -> Shape:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype


class Transposed(View):
    @property
    def shape(self) -> Shape:
        return self.source.shape[::-1]

    def read(self, region: Region) -> np.ndarray:
        return self.source.read(region[::-1]).T


@dataclass(frozen=True)
class ShardedArray:
    """An array made of tiles that do not overlap, such as the slices that different ranks hold."""

    shape: Shape
    tiles: Sequence[tuple[Region, Array]]

    @property
    def dtype(self) -> np.dtype:
        return self.tiles[0][1].dtype

    def read(self, region: Region) -> np.ndarray:
        values = np.empty(shape_of(region), self.dtype)
        for place, tile in self.tiles:
            shared = tuple(
                slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(region, place, strict=True)
            )
            if shared == region:
                return tile.read(relative(region, place))
            if min(shape_of(shared)) > 0:
                values[relative(shared, region)] = tile.read(relative(shared, place))
        return values


def tile_exactly(regions: Sequence[Region], shape: Shape) -> bool:
    """Whether every element lies in just one region, which is when their signed corners add up to the whole's."""
    if any(len(region) != len(shape) or min(shape_of(region), default=1) <= 0 for region in regions):
        return False
    corners: Counter[Shape] = Counter()
    for sign, region in [(-1, whole(shape)), *((1, region) for region in regions)]:
        for corner in itertools.product(*(((axis.start, 1), (axis.stop, -1)) for axis in region)):
            corners[tuple(place for place, _ in corner)] += sign * math.prod(side for _, side in corner)
    return not any(corners.values())


def row_blocks(shape: Shape, elements: int = 1 << 22) -> Iterator[Region]:
    """Regions of whole rows that cover an array, each small enough to hold in memory."""
    rows = max(1, elements // math.prod(shape[1:]))
    for start in range(0, shape[0], rows):
        yield (slice(start, min(start + rows, shape[0])), *whole(shape[1:]))
