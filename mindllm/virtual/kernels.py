"""What Ascend's plain kernels compute, in NumPy. The virtual card and the replay both call these."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Array = np.ndarray
Axes = int | Sequence[int] | Array | None

_GELU = (np.sqrt(2 / np.pi).item(), 0.044715)


def axes_of(axes: Axes) -> Any:
    """As NumPy takes them. None stands for all, as an empty list does."""
    return None if axes is None else tuple(np.ravel(axes).tolist()) or None


def strided_slice(
    x: Array,
    begin: Any,
    end: Any,
    strides: Any,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Array:
    if ellipsis_mask or new_axis_mask:
        raise ValueError("slices with an ellipsis or a new axis are not modelled")

    def index(axis: int) -> int | slice:
        if shrink_axis_mask >> axis & 1:
            return int(begin[axis])
        first, last = None if begin_mask >> axis & 1 else begin[axis], None if end_mask >> axis & 1 else end[axis]
        return slice(first, last, strides[axis])

    return x[(*map(index, range(len(begin))), ...)]


def strided_slice_grad(dy: Array, shape: Sequence[int], *slicing: Any, **masks: int) -> Array:
    dx = np.zeros(shape, dy.dtype)
    strided_slice(dx, *slicing, **masks)[...] = dy
    return dx


def _in_range(indices: Array, length: int) -> Array:
    """NumPy would count a negative index from the end, which no card does."""
    if indices.size and not 0 <= indices.min() <= indices.max() < length:
        raise ValueError(f"indices from {indices.min()} to {indices.max()} into an axis of {length}")
    return indices


def gather(x: Array, ids: Array, axis: int, batch_axes: int = 0) -> Array:
    if batch_axes:
        return np.stack([gather(*pair, axis - 1, batch_axes - 1) for pair in zip(x, ids, strict=True)])
    return np.take(x, _in_range(ids, x.shape[axis]), axis)


def gather_elements(x: Array, axis: int, ids: Array) -> Array:
    return np.take_along_axis(x, _in_range(ids, x.shape[axis]), axis)


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    order = np.argsort(-x, -1, kind="stable")[..., :k]
    return np.take_along_axis(x, order, -1), order


def segment_sum(values: Array, ids: Array, count: int) -> Array:
    """Each addition rounds to the type of `values`."""
    sums = np.zeros((int(count), *values.shape[ids.ndim :]), values.dtype)
    np.add.at(sums, _in_range(ids, int(count)), values)
    return sums


def segment_max(values: Array, ids: Array, count: int) -> Array:
    largest = np.full((int(count), *values.shape[ids.ndim :]), np.finfo(np.float32).min, values.dtype)
    np.maximum.at(largest, _in_range(ids, int(count)), values)
    return largest


def scatter_add(x: Array, axis: int, indices: Array, values: Array) -> Array:
    place = list(np.indices(indices.shape))
    place[axis] = _in_range(indices, x.shape[axis])
    sums = x.copy()
    np.add.at(sums, tuple(place), values)
    return sums


def scatter_update(target: Array, places: Array, rows: Array) -> Array:
    """In place. The last axis of `places` holds indices into the first axes of `target`."""
    target[tuple(map(_in_range, np.moveaxis(places, -1, 0), target.shape))] = rows
    return target


def split_with_sizes(x: Array, sizes: Sequence[int], axis: int) -> tuple[Array, ...]:
    return tuple(np.split(x, np.cumsum(sizes)[:-1], axis))


def cumulative_sum(x: Array, axis: int, exclusive: bool = False, reverse: bool = False) -> Array:
    sums = np.flip(np.cumsum(np.flip(x, axis), axis), axis) if reverse else np.cumsum(x, axis)
    return sums - x if exclusive else sums


def softmax(x: Array, axis: Axes = -1) -> Array:
    weights = np.exp(x - x.max(axes_of(axis), keepdims=True))
    return weights / weights.sum(axes_of(axis), keepdims=True)


def softmax_grad(dy: Array, y: Array, axis: int = -1) -> Array:
    return y * (dy - (dy * y).sum(axis, keepdims=True))


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def silu_grad(dy: Array, x: Array) -> Array:
    gate = sigmoid(x)
    return dy * gate * (1 + x * (1 - gate))


def _gelu_tanh(x: Array) -> Array:
    return np.tanh(_GELU[0] * (x + _GELU[1] * x * x * x))


def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + _gelu_tanh(x))


def gelu_grad(dy: Array, x: Array) -> Array:
    tanh = _gelu_tanh(x)
    return dy * 0.5 * (1 + tanh + x * (1 - tanh * tanh) * _GELU[0] * (1 + 3 * _GELU[1] * x * x))


def vector_norm(x: Array, order: float, axes: Axes, keep: bool, *_: Any) -> Array:
    return (np.abs(x) ** order).sum(axes_of(axes), keepdims=keep) ** (1 / order)


def rsqrt(x: Array) -> Array:
    return 1 / np.sqrt(x)


def rsqrt_grad(y: Array, dy: Array) -> Array:
    return -0.5 * dy * y * y * y


def layer_norm(x: Array, gain: Array, bias: Array, eps: float) -> tuple[Array, Array, Array]:
    """Over the last axis. Also gives each row's mean, and the inverse of its standard deviation."""
    mean, inverse = x.mean(-1, keepdims=True), rsqrt(x.var(-1, keepdims=True) + eps)
    return (x - mean) * inverse * gain + bias, mean, inverse


def layer_norm_grad(dy: Array, x: Array, mean: Array, inverse: Array, gain: Array) -> tuple[Array, Array, Array]:
    unit, scaled = (x - mean) * inverse, dy * gain
    dx = inverse * (scaled - scaled.mean(-1, keepdims=True) - unit * (scaled * unit).mean(-1, keepdims=True))
    return dx, sum_of_rows(dy * unit), sum_of_rows(dy)


def sum_of_rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1]).sum(0)
