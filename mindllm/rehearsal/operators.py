"""Each operator of a compiled graph: the kernel that it calls, with its operands in MindIR's order, and its limits."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from mindllm.rehearsal.graph import Graph, Node, TensorType
from mindllm.virtual import fused, grouped, kernels, limits
from mindllm.virtual.kernels import Array, Axes, axes_of

# An operator that returns its operand, or a part of it, moves no memory. `Load` does not copy on a card either, so a
# read that the graph has not ordered before a write sees the write here too.
VIEWS: dict[str, Callable[..., Any]] = {
    "Cast": lambda x, _: x,  # the replay gives every result its node's type
    "Depend": lambda x, _: x,
    "ExpandDims": np.expand_dims,
    "Load": lambda x, _: x,
    "MakeTuple": lambda *items: items,
    "Reshape": np.reshape,
    "StopGradient": lambda x: x,
    "TensorToScalar": lambda x: x.item(),
    "TensorToTuple": lambda x: tuple(x.tolist()),
    "TransposeExtView": lambda x, first, second, *_: x.swapaxes(first, second),
    "TupleGetItem": lambda items, index: items[index],
    "UpdateState": lambda *_: None,
}
# The attributes that an operator takes by name, beside its operands.
ATTRIBUTES = {
    "Stack": ("axis",),
    "StridedSliceGrad": ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"),
}
_BSND, _TND = 3, 4


def _matmul(a: Array, b: Array, flip_a: bool, flip_b: bool) -> Array:
    return (a.swapaxes(-1, -2) if flip_a else a) @ (b.swapaxes(-1, -2) if flip_b else b)


def _reduce_sum(x: Array, axes: Axes, keep: bool, skip_if_no_axes: bool) -> Array:
    return x if skip_if_no_axes and axes_of(axes) is None else x.sum(axes_of(axes), keepdims=keep)


def _flash_attention(q: Array, k: Array, v: Array, shift: Array | None, *rest: Any) -> Any:
    _drop, _padding, mask, _prefix, *ends, _heads, _keep, scale, before, after, _precise, _layout, mode = rest
    return fused.flash_attention(shift, mask, ends, scale, before, after, mode).forward(q, k, v)


def _flash_attention_grad(q: Array, k: Array, v: Array, dy: Array, shift: Array | None, *rest: Any) -> Any:
    _drop, _padding, mask, largest, total, _softmax, mixed, _prefix, *ends = rest[:-8]
    _heads, _keep, scale, before, after, _precise, _layout, mode = rest[-8:]
    kernel = fused.flash_attention(shift, mask, ends, scale, before, after, mode)
    return kernel.backward(q, k, v, dy, largest, total, mixed)


def _assign(target: Array, value: Array, *_: Any) -> Array:
    if target.shape != np.shape(value):
        raise ValueError(f"a value of shape {np.shape(value)} for a parameter of shape {target.shape}")
    target[...] = value
    return target


OPERATORS: dict[str, Callable[..., Any]] = VIEWS | {
    "AdamW": fused.adamw,
    "Add": np.add,
    "AddN": lambda terms: reduce(np.add, terms),
    "AddScalar": lambda x, scalar, alpha=1: x + scalar * alpha,
    "ArgMaxWithValue": lambda x, axis, keep: (x.argmax(axis, keepdims=keep), x.max(axis, keepdims=keep)),
    "Assign": _assign,
    "AssignAdd": lambda target, value, *_: _assign(target, target + value),
    "BatchMatMul": _matmul,
    "BroadcastTo": np.broadcast_to,
    "ClipByValue": np.clip,
    "Concat": np.concatenate,
    "Cos": np.cos,
    "CumSum": kernels.cumulative_sum,
    "Div": np.divide,
    "Divs": np.divide,
    "EqScalar": np.equal,
    "Equal": np.equal,
    "Exp": np.exp,
    "FlashAttentionScore": _flash_attention,
    "FlashAttentionScoreGrad": _flash_attention_grad,
    "Gather": kernels.gather,
    "GatherD": kernels.gather_elements,
    "GatherDGradV2": lambda x, axis, ids, dy: kernels.scatter_add(np.zeros_like(x), axis, ids, dy),
    "GeLU": kernels.gelu,
    "GeLUGrad": lambda dy, x, _: kernels.gelu_grad(dy, x),
    "Greater": np.greater,
    "GroupedMatmul": lambda xs, weights, *rest: grouped.matmul(xs, weights, rest[5], rest[7]),
    "InnerMoeTokenUnpermute": grouped.unpermute,
    "InplaceCopy": _assign,
    "InplaceScatterAdd": lambda x, axis, ids, values, *_: _assign(x, kernels.scatter_add(x, axis, ids, values)),
    "InplaceZero": lambda x, *_: _assign(x, np.zeros_like(x)),
    "LayerNormGradV3": lambda dy, x, inverse, mean, gain, *_: kernels.layer_norm_grad(dy, x, mean, inverse, gain),
    "LayerNormV3": lambda x, gain, bias, _norm_axis, _gain_axis, eps: kernels.layer_norm(x, gain, bias, eps),
    "Less": np.less,
    "LessEqual": np.less_equal,
    "LessScalar": np.less,
    "LinalgVectorNorm": kernels.vector_norm,
    "Log": np.log,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "MatMul": _matmul,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "MoeTokenPermute": grouped.permute,
    "MoeTokenPermuteGrad": grouped.permute_grad,
    "MoeTokenUnpermuteGrad": grouped.unpermute_grad,
    "MoveTo": lambda x, *_: x,
    "Mul": np.multiply,
    "Muls": np.multiply,
    "Neg": np.negative,
    "NotEqual": np.not_equal,
    "PowTensorScalar": np.power,
    "RealDiv": np.divide,
    "Reciprocal": np.reciprocal,
    "ReduceMax": lambda x, axes, keep: x.max(axes_of(axes), keepdims=keep),
    "ReduceMean": lambda x, axes, keep: x.mean(axes_of(axes), keepdims=keep),
    "ReduceSum": _reduce_sum,
    "ReLU": lambda x: np.maximum(x, 0),
    "RepeatInterleaveTensor": lambda x, repeats, *_: x.repeat(repeats),
    "RmsNorm": fused.rms_norm,
    "RmsNormGrad": fused.rms_norm_grad,
    "RotaryPositionEmbedding": lambda x, cos, sin, _: fused.rope(x, cos, sin),
    "RotaryPositionEmbeddingGrad": lambda dy, cos, sin, *_: fused.rope_grad(dy, cos, sin),
    "Rsqrt": kernels.rsqrt,
    "RsqrtGrad": kernels.rsqrt_grad,
    "ScatterNdUpdate": lambda target, places, rows, *_: kernels.scatter_update(target, places, rows),
    "Select": np.where,
    "Sigmoid": kernels.sigmoid,
    "SigmoidGrad": lambda y, dy: dy * y * (1 - y),
    "SiLU": kernels.silu,
    "SiLUGrad": kernels.silu_grad,
    "Sin": np.sin,
    "Softmax": kernels.softmax,
    "SoftmaxBackward": kernels.softmax_grad,
    "Split": lambda x, axis, count: tuple(np.split(x, count, axis)),
    "SplitWithSize": kernels.split_with_sizes,
    "Sqrt": np.sqrt,
    "Square": np.square,
    "Stack": lambda items, *, axis: np.stack(items, axis),
    "StridedSlice": kernels.strided_slice,
    "StridedSliceGrad": kernels.strided_slice_grad,
    "Sub": np.subtract,
    "SubScalar": lambda x, scalar, alpha=1: x - scalar * alpha,
    "SumExt": lambda x, axes, keep, _: x.sum(axes_of(axes), keepdims=keep),
    "Swiglu": fused.swiglu,
    "SwigluGrad": fused.swiglu_grad,
    "TensorMove": np.copy,
    "Tile": np.tile,
    "TopK": kernels.top_k,
    "Transpose": np.transpose,
    "UnsortedSegmentMax": kernels.segment_max,
    "UnsortedSegmentSum": kernels.segment_sum,
    "ZerosLikeExt": lambda x, _: np.zeros_like(x),
}


def _flash_attention_limits(first_generation: bool, q: Any, k: Any, v: Any, shift: Any, *rest: Any) -> limits.Needs:
    drop, padding, mask, prefix, _, _, heads, keep, *_, layout, sparse_mode = rest
    is_plain = layout == (_TND if len(q.shape) == 3 else _BSND) and keep == 1 and drop is padding is prefix is None
    return limits.flash_attention(first_generation, q, k, v, shift, mask, heads, sparse_mode, is_plain)


def _matmul_limits(first_generation: bool, a: TensorType, b: TensorType, *_: bool) -> limits.Needs:
    return limits.matmul(first_generation, a, b, limits.KEEP_DTYPE)  # as the card is set up


_LIMITS: dict[str, Callable[..., limits.Needs]] = {
    "AdamW": limits.adamw,
    "BatchMatMul": _matmul_limits,
    "FlashAttentionScore": _flash_attention_limits,
    "GroupedMatmul": lambda first, xs, weights, *rest: limits.grouped_matmul(first, xs, weights, rest[5], rest[7]),
    "InplaceScatterAdd": lambda first, x, axis, ids, values, *_: limits.scatter_add(first, x, axis, ids, values),
    "MatMul": _matmul_limits,
    "MoeTokenPermute": limits.token_permutation,
    "RmsNorm": limits.rms_norm,
    "RotaryPositionEmbedding": limits.rope,
    "RotaryPositionEmbeddingGrad": limits.rope_grad,
    "Swiglu": limits.swiglu,
}


def broken_limits(graph: Graph, first_generation: bool) -> Iterator[tuple[Node, str]]:
    """Each operator that a card would refuse, with what its kernel needs."""
    for node in graph.nodes():
        operands = [graph.types.get(name) or graph.constants.get(name) for name in node.inputs]
        needs = limits.every_kernel(first_generation, (x for x in operands if isinstance(x, TensorType)))
        if node.operator in _LIMITS:
            needs |= _LIMITS[node.operator](first_generation, *operands)
        yield from ((node, need) for need, met in needs.items() if not met)
