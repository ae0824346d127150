"""The logical tensors of an architecture: the names, shapes and axes that no layout changes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from mindllm.families.architecture import Architecture

Region = tuple[slice, ...]  # one slice an axis, each with its start and stop

WEIGHTS, FIRST_MOMENT, SECOND_MOMENT = STATE_KINDS = ("weights", "first_moment", "second_moment")


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    role: Literal["table", "matrix", "gain", "bias"]
    layer: int  # -1 before the first layer, and the layer count after the last

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def whole(self) -> Region:
        return tuple(slice(0, length) for length in self.shape)


@dataclass(frozen=True)
class Piece:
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


def logical_tensors(arch: Architecture) -> dict[str, TensorSpec]:
    """Every tensor in the order of the forward pass. Matrices are [out, in], and a tied table stands once."""
    return {spec.name: spec for spec in _specs(arch)}


def parameter_count(arch: Architecture) -> int:
    return sum(spec.size for spec in _specs(arch))


def _specs(arch: Architecture) -> Iterator[TensorSpec]:
    length = {
        "vocab": arch.vocab,
        "positions": arch.positions,
        "hidden": arch.hidden,
        "heads": arch.heads * arch.head_size,
        "kv_heads": arch.kv_heads * arch.head_size,
        "mlp": arch.ffn,
    }

    def tensor(name: str, role: Literal["table", "matrix", "gain", "bias"], layer: int, *axes: str) -> TensorSpec:
        return TensorSpec(name, tuple(length[axis] for axis in axes), axes, role, layer)

    def norm(name: str, layer: int) -> Iterator[TensorSpec]:
        yield tensor(f"{name}.gain", "gain", layer, "hidden")
        if arch.norm == "layer":
            yield tensor(f"{name}.bias", "bias", layer, "hidden")

    def linear(name: str, layer: int, outputs: str, inputs: str) -> Iterator[TensorSpec]:
        yield tensor(f"{name}.weight", "matrix", layer, outputs, inputs)
        if arch.bias or (arch.qkv_bias and outputs in ("heads", "kv_heads")):
            yield tensor(f"{name}.bias", "bias", layer, outputs)

    yield tensor("embedding.tokens", "table", -1, "vocab", "hidden")
    if arch.position_scheme == "learned":
        yield tensor("embedding.positions", "table", -1, "positions", "hidden")
    if arch.embedding_norm:
        yield from norm("embedding.norm", -1)
    for i in range(arch.layers):
        yield from norm(f"layers.{i}.attention_norm", i)
        yield from linear(f"layers.{i}.attention.query", i, "heads", "hidden")
        yield from linear(f"layers.{i}.attention.key", i, "kv_heads", "hidden")
        yield from linear(f"layers.{i}.attention.value", i, "kv_heads", "hidden")
        yield from linear(f"layers.{i}.attention.output", i, "hidden", "heads")
        yield from norm(f"layers.{i}.mlp_norm", i)
        if arch.activation == "swiglu":
            yield from linear(f"layers.{i}.mlp.gate", i, "mlp", "hidden")
        yield from linear(f"layers.{i}.mlp.up", i, "mlp", "hidden")
        yield from linear(f"layers.{i}.mlp.down", i, "hidden", "mlp")
    yield from norm("final_norm", arch.layers)
    if arch.head != "tied":
        yield tensor("head.weight", "table", arch.layers, "vocab", "hidden")
