"""Parameters, and the logical tensors that checkpoints store them as. No layout changes either."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple, Protocol

import numpy as np

Region = tuple[slice, ...]  # one slice an axis, each with its start and stop
# A "table" is an embedding or the head, "zeros" a matrix that starts at zero, and a "gain" a norm's weight.
# A "buffer" is state that has no gradient, and is always in fp32.
Role = Literal["table", "matrix", "zeros", "gain", "bias", "buffer"]

WEIGHTS, FIRST_MOMENT, SECOND_MOMENT = STATE_KINDS = ("weights", "first_moment", "second_moment")
MASTER = "master"  # prefixes the fp32 copy of a 16-bit weight
ACCUMULATOR = "accu_grads"  # the partitioner finds the gradient accumulators by this prefix


def is_frozen(tensor: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(tensor, pattern) for pattern in patterns)


class Dim(NamedTuple):
    axis: str  # a logical axis of the mesh's table
    size: int


@dataclass(frozen=True)
class TensorSpec:
    """A logical tensor. Matrices are [out, in]."""

    name: str
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    role: Role

    @classmethod
    def of(cls, name: str, role: Role, *dims: Dim) -> "TensorSpec":
        return cls(name, tuple(dim.size for dim in dims), tuple(dim.axis for dim in dims), role)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_adapter(self) -> bool:
        return "rank" in self.axes

    @property
    def whole(self) -> Region:
        return tuple(slice(0, length) for length in self.shape)


@dataclass(frozen=True)
class ParamSpec:
    """What a cell computes with: one logical tensor, or several fused for one matmul (q, k and v; gate and up)."""

    name: str
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    stored_as: tuple[TensorSpec, ...]

    @staticmethod
    def of(name: str, role: Role, *dims: Dim) -> "ParamSpec":
        return ParamSpec.concatenated(name, [TensorSpec.of(name, role, *dims)])

    @staticmethod
    def concatenated(name: str, tensors: list[TensorSpec]) -> "ParamSpec":
        """Along the first axis, and within each of its shards: a rank holds its rows of one tensor, then the next's."""
        shape = (sum(tensor.shape[0] for tensor in tensors), *tensors[0].shape[1:])
        return ParamSpec(name, shape, tensors[0].axes, tuple(tensors))

    @staticmethod
    def of_experts(name: str, tensors: list[TensorSpec]) -> "ParamSpec":
        """Along a new first axis. A bias gets a middle axis too, to broadcast over an expert's tokens."""
        shape, axes = (1, *tensors[0].shape)[-2:], ("1", *tensors[0].axes)[-2:]
        return ParamSpec(name, (len(tensors), *shape), ("experts", *axes), tuple(tensors))

    @staticmethod
    def of_dropless_experts(name: str, experts: list[list[TensorSpec]]) -> "ParamSpec":
        """As [experts, in, out], which the grouped product takes, with each expert's own tensors concatenated."""
        one, tensors = ParamSpec.concatenated(name, experts[0]), tuple(itertools.chain(*experts))
        return ParamSpec(name, (len(experts), *one.shape[::-1]), ("dropless_experts", *one.axes[::-1]), tensors)

    @property
    def is_buffer(self) -> bool:
        return self.stored_as[0].role == "buffer"

    @property
    def decays(self) -> bool:
        return len(self.stored_as[0].shape) > 1

    @property
    def is_adapter(self) -> bool:
        return self.stored_as[0].is_adapter


@dataclass(frozen=True)
class TensorSlice:
    """The part of a logical tensor that one rank holds."""

    kind: str  # one of STATE_KINDS
    name: str
    region: Region
    values: np.ndarray


class TensorSource(Protocol):
    """Anything that logical tensors can be read from, a region at a time."""

    def read(self, kind: str, name: str, region: Region) -> np.ndarray:
        """The region in fp32. A source of weights alone gives zeros for the moments."""
        ...
