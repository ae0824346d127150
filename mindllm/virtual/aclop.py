"""CANN's older operators, which take tensors in order and attributes by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mindllm.virtual import kernels, limits, other_operators
from mindllm.virtual.card import Card, CardError, Launch
from mindllm.virtual.kernels import Array, axes_of

_LAYER_NORM_GRAD_EPSILON = 1e-12  # MindSpore passes none. A published copy of CANN's kernel has this one built in.


def bind(card: Card, request: dict[str, Any]) -> Launch:
    name = request["call"].removeprefix("aclop")
    inputs, outputs = card.decode([request["inputs"], request["outputs"]])
    if name in _ON_REGISTER:
        return Launch(partial(_ON_REGISTER[name], card), inputs, outputs, {})
    if name not in OPERATORS:
        raise CardError("is an operator that the card lacks")
    attributes = {key: card.decode(value) for key, value in request["attributes"].items()}
    needs = limits.of_one_type(*inputs) if name in _OF_ONE_TYPE else {}
    return Launch(partial(OPERATORS[name], **attributes), inputs, outputs, needs, name not in _NOT_WIDENED)


def _clear_register(card: Card) -> tuple[()]:
    card.overflowed = False
    return ()


def _layer_norm(x: Array, gain: Array, bias: Array, *, epsilon: float, **_: int) -> tuple[Array, ...]:
    return *kernels.layer_norm(x, gain, bias, epsilon)[:2], x.var(-1, keepdims=True)


def _layer_norm_grad(dy: Array, x: Array, variance: Array, mean: Array, gain: Array) -> tuple[Array, ...]:
    return kernels.layer_norm_grad(dy, x, mean, kernels.rsqrt(variance + _LAYER_NORM_GRAD_EPSILON), gain)


_ON_REGISTER: dict[str, Callable[..., Any]] = {
    "NPUClearFloatStatusV2": _clear_register,
    "NPUGetFloatStatusV2": lambda card: np.array([card.overflowed, 0, 0, 0, 0, 0, 0, 0]),
}
_OF_ONE_TYPE = ("AddN", "Assign", "Pack")
_NOT_WIDENED = (
    *("Assign", "GatherV2", "ScatterNdUpdate", "StridedSlice", "TensorMove"),  # They only move data.
    *("ApplyMomentum", "SGD"),  # They update state that is not among their outputs.
    "UnsortedSegmentSum",  # The manual does not say in which type it sums, so the card takes the worse case.
)

OPERATORS: dict[str, Callable[..., Any]] = other_operators.ACLOP | {
    "AddN": lambda *terms, N: sum(terms),
    "Assign": lambda _target, value, **_: value,
    "AssignAdd": lambda total, x, **_: total + x,
    "ClipByValue": np.clip,
    "Cumsum": lambda x, axis, **settings: kernels.cumulative_sum(x, axis.item(), **settings),
    "GatherV2": lambda x, ids, axis, batch_dims, **_: kernels.gather(x, ids, axis.item(), batch_dims),
    "InitData": lambda **_: (),
    "LayerNorm": _layer_norm,
    "LayerNormGrad": _layer_norm_grad,
    "LayerNormGradV3": lambda dy, x, inverse, mean, gain: kernels.layer_norm_grad(dy, x, mean, inverse, gain),
    "LayerNormV3": lambda x, gain, bias, epsilon, **_: kernels.layer_norm(x, gain, bias, epsilon),
    "Pack": lambda *parts, axis, N: np.stack(parts, axis),
    "RealDiv": np.divide,
    "ReduceMean": lambda x, axes, keep_dims, **_: x.mean(axes_of(axes), keepdims=keep_dims),
    "ReduceSum": lambda x, axes, keep_dims, **_: x.sum(axes_of(axes), keepdims=keep_dims),
    "RsqrtGrad": kernels.rsqrt_grad,
    "ScatterNdUpdate": lambda target, places, rows, **_: kernels.scatter_update(target, places, rows),
    "Split": lambda axis, x, num_split: np.split(x, num_split, axis.item()),
    "StridedSlice": kernels.strided_slice,
    "StridedSliceGrad": lambda shape, *rest, **masks: kernels.strided_slice_grad(rest[3], shape, *rest[:3], **masks),
    "Sub": np.subtract,
    "TensorMove": lambda x: x,
    "TopK": lambda x, k, **_: kernels.top_k(x, k.item()),
    "UnsortedSegmentMax": lambda x, ids, count, **_: kernels.segment_max(x, ids, count.item()),
    "UnsortedSegmentSum": lambda x, ids, count, **_: kernels.segment_sum(x, ids, count.item()),
    "ZerosLike": np.zeros_like,
}
