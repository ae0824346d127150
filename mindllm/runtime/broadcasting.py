"""Arithmetic that never asks a CPU kernel to broadcast.

A kernel that does so lists where each element of its result comes from, and keeps that list for ever. At 16 bytes an
element for each operator in the graph, these lists outweigh the model, its optimizer and its activations together.
In fp32 a kernel needs none for equal shapes or a scalar. `Tile` keeps nothing, and the two together are the quicker.
"""

from collections.abc import Callable

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

Arithmetic = Callable[[Tensor, Tensor], Tensor]
Tile = Callable[[Tensor, tuple[int, ...]], Tensor]

BROADCASTING = (ops.Add, ops.Sub, ops.Mul, ops.Div, ops.RealDiv)


@ops.constexpr
def _repeats(shape: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...]:
    """How often each axis of an operand is to be repeated. Empty if the kernel can take it as it is."""
    whole = np.broadcast_shapes(shape, other)
    if np.prod(shape) in (1, np.prod(whole)):
        return ()
    padded = (1,) * (len(whole) - len(shape)) + shape
    return tuple(length // own for length, own in zip(whole, padded, strict=True))


class TileWithBprop(nn.Cell):
    """Its gradient is a broadcast's, bit for bit. `Tile`'s own adds up in another order, and rounds otherwise."""

    def __init__(self) -> None:
        super().__init__()
        self.tile, self.sum = ops.Tile(), ops.ReduceSum(keep_dims=True)

    def construct(self, x: Tensor, repeats: tuple[int, ...]) -> Tensor:
        return self.tile(x, repeats)

    def bprop(self, x: Tensor, repeats: tuple[int, ...], out: Tensor, dout: Tensor) -> tuple:
        return ops.reshape(self.sum(dout, _repeated_axes(x.shape, dout.shape)), x.shape), repeats


@ops.constexpr
def _repeated_axes(shape: tuple[int, ...], whole: tuple[int, ...]) -> tuple[int, ...]:
    padded = (1,) * (len(whole) - len(shape)) + shape
    return tuple(axis for axis, length in enumerate(whole) if padded[axis] != length)


def recomputed_tile() -> Tile:
    """A cell with a `bprop` cannot be recomputed. So this leaves out the last axis, where the rounding would differ."""
    tile = ops.Tile().recompute()

    def apply(x: Tensor, repeats: tuple[int, ...]) -> Tensor:
        return x if repeats[-1] > 1 else tile(x, repeats)

    return apply


def tiled(operator: Arithmetic, tile: Tile) -> Arithmetic:
    """`operator`, on operands that have been given the shape of its result."""

    def apply(x: Tensor, y: Tensor) -> Tensor:
        if isinstance(y, Tensor) and x.dtype == ms.float32:
            for_x, for_y = _repeats(x.shape, y.shape), _repeats(y.shape, x.shape)
            return operator(tile(x, for_x) if for_x else x, tile(y, for_y) if for_y else y)
        return operator(x, y)

    return apply
