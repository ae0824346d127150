"""Ascend's fused kernels in NumPy, as CANN's manual defines them, and the limits that it sets on their operands.

The compiler accepts many operands that the kernels refuse, so the limits are checked here.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mindllm.rehearsal.graph import Graph, Node, TensorType
from mindllm.rehearsal.operators import Array, silu, silu_grad, softmax, softmax_grad

_BSND = 3
_GIVEN_MASK, _CAUSAL = 0, 2
_ALIBI_ROWS = 1024


def _by_head(x: Array, heads: int) -> Array:
    return np.repeat(x.swapaxes(1, 2), heads // x.shape[2], axis=1)


def _whole_shift(shift: Array, length: int) -> Array:
    """From its last rows, the kernel continues the bias along its diagonals."""
    if shift.shape[2] == length:
        return shift
    query, key = np.indices((length, length))
    row = np.maximum(query, length - _ALIBI_ROWS)
    return shift[:, :, row - (length - _ALIBI_ROWS), np.minimum(key + row - query, length - 1)]


def _probabilities(q: Array, k: Array, shift: Array | None, mask: Array, settings: tuple[Any, ...]) -> Array:
    heads, _, scale, _, next_tokens, _, _, sparse_mode = settings
    length = q.shape[1]
    scores = _by_head(q, heads) @ _by_head(k, heads).swapaxes(-1, -2)
    scores = scale * (scores if shift is None else scores + _whole_shift(shift, length))
    if sparse_mode == _CAUSAL:
        if not np.array_equal(mask, np.triu(np.ones_like(mask), 1)):
            raise ValueError("the compressed causal mask must be 1 above the diagonal and 0 elsewhere (1 = discard)")
        mask = np.triu(np.ones((length, length), bool), 1)
    elif not mask[..., np.triu(np.ones((length, length), bool), min(next_tokens, length) + 1)].all():
        raise ValueError("the mask keeps scores that next_tokens lets the kernel skip; its 1 must mean discard")
    return softmax(np.where(mask != 0, -np.inf, scores))


def _flash_attention(q: Array, k: Array, v: Array, shift: Array | None, *rest: Any) -> tuple[Array | None, ...]:
    mask, settings = rest[2], rest[6:]
    mixed = _probabilities(q, k, shift, mask, settings) @ _by_head(v, q.shape[2])
    return None, None, None, mixed.swapaxes(1, 2)  # the backward pass below needs none of the softmax's statistics


def _flash_attention_grad(q: Array, k: Array, v: Array, dy: Array, shift: Array | None, *rest: Any) -> tuple[Any, ...]:
    mask, settings, heads = rest[2], rest[10:], q.shape[2]
    weights, dy = _probabilities(q, k, shift, mask, settings), _by_head(dy, heads)
    scores = softmax_grad(dy @ _by_head(v, heads).swapaxes(-1, -2), weights) * settings[2]

    def like(x: Array, by_head: Array) -> Array:
        return by_head.swapaxes(1, 2).reshape(*x.shape[:3], -1, x.shape[3]).sum(3)

    dq, dk = scores @ _by_head(k, heads), scores.swapaxes(-1, -2) @ _by_head(q, heads)
    return like(q, dq), like(k, dk), like(v, weights.swapaxes(-1, -2) @ dy), None


def _rms_norm(x: Array, gain: Array, eps: float) -> tuple[Array, Array]:
    inverse = 1 / np.sqrt(np.square(x).mean(-1, keepdims=True) + eps)
    return x * inverse * gain, inverse


def _rms_norm_grad(dy: Array, x: Array, inverse: Array, gain: Array) -> tuple[Array, Array]:
    unit, scaled = x * inverse, dy * gain
    return inverse * (scaled - unit * (scaled * unit).mean(-1, keepdims=True)), (dy * unit).sum(0)


def _quarter_turn(x: Array) -> Array:
    first, second = np.split(x, 2, -1)
    return np.concatenate([-second, first], -1)


def _swiglu(x: Array, axis: int) -> Array:
    gate, up = np.split(x, 2, axis)
    return silu(gate) * up


def _swiglu_grad(dy: Array, x: Array, axis: int) -> Array:
    gate, up = np.split(x, 2, axis)
    return np.concatenate([silu_grad(dy * up, gate), dy * silu(gate)], axis)


def _adamw(weight: Array, first: Array, second: Array, _: Array, gradient: Array, done: Array, *rest: Any) -> Any:
    lr, beta1, beta2, decay, eps = rest[:5]
    step = done.item() + 1  # the kernel is given the count of earlier updates
    first[...] = beta1 * first + (1 - beta1) * gradient
    second[...] = beta2 * second + (1 - beta2) * np.square(gradient)
    direction = first / (1 - beta1**step) / (np.sqrt(second / (1 - beta2**step)) + eps)
    weight[...] = weight * (1 - lr * decay) - lr * direction
    return weight, first, second


KERNELS: dict[str, Callable[..., Any]] = {
    "AdamW": _adamw,
    "FlashAttentionScore": _flash_attention,
    "FlashAttentionScoreGrad": _flash_attention_grad,
    "RmsNorm": _rms_norm,
    "RmsNormGrad": _rms_norm_grad,
    "RotaryPositionEmbedding": lambda x, cos, sin, _: x * cos + _quarter_turn(x) * sin,
    "RotaryPositionEmbeddingGrad": lambda dy, cos, sin, *_: (dy * cos - _quarter_turn(dy * sin), None, None),
    "Swiglu": _swiglu,
    "SwigluGrad": _swiglu_grad,
}


def _flash_limits(q: TensorType, k: TensorType, v: TensorType, shift: Any, *rest: Any) -> dict[str, bool]:
    drop_mask, padding_mask, mask, prefix, query_lengths, _, heads, keep, *_, layout, sparse_mode = rest
    rows, length, _, size = q.shape
    masks = [(2048, 2048)] if sparse_mode == _CAUSAL else [(rows, 1, length, length), (length, length)]
    shift_rows = {length, _ALIBI_ROWS} if sparse_mode == _CAUSAL and length > _ALIBI_ROWS else {length}
    shifts = [(batch, heads, queries, length) for batch in (1, rows) for queries in shift_rows]
    return {
        "only what the replay models: BSND, sparse mode 0 or 2, no dropout, prefix or lengths": (
            layout == _BSND
            and sparse_mode in (_GIVEN_MASK, _CAUSAL)
            and keep == 1
            and drop_mask is padding_mask is prefix is query_lengths is None
        ),
        "fp16 or bf16 operands of one type": q.dtype.itemsize == 2 and q.dtype == k.dtype == v.dtype,
        "a head size that is a multiple of 16, up to 512": size % 16 == 0 and size <= 512,
        "head_num equal to the query's heads, up to 256": heads == q.shape[2] <= 256,
        "key and value heads that divide the query's": heads % k.shape[2] == 0 and k.shape == v.shape,
        "at most 2,048 rows of 524,288 tokens": rows <= 2048 and length <= 512 * 1024,
        f"a one-byte mask of shape {masks[0]}": mask is not None and mask.dtype.itemsize == 1 and mask.shape in masks,
        f"a shift of the query's type and shape {shifts[0]}": not shift or (shift.shape in shifts and shift[1] == q[1]),
    }


def _rope_limits(x: TensorType, cos: TensorType, sin: TensorType, mode: int) -> dict[str, bool]:
    rows, length, heads, size = x.shape
    waves = [(batch, length, 1, size) for batch in (1, rows)]
    return {
        "only what the replay models: half-split pairs": mode == 0,
        "an even head size below 896": size % 2 == 0 and size < 896,
        "under 1,000 rows and heads": max(rows, heads) < 1000,
        f"cosines and sines of x's type and shape {waves[1]}": cos == sin and cos[0] in waves and cos[1] == x[1],
    }


def _adamw_limits(weight: TensorType, first: Any, second: Any, _: Any, gradient: Any, *rest: Any) -> dict[str, bool]:
    return {
        "only what the replay models: no AMSGrad, minimising": not any(rest[6:8]),
        "weight, moments and gradient of one shape and type": weight == first == second == gradient,
        "fp16 or fp32": weight.dtype in (np.float16, np.float32),
    }


_LIMITS: dict[str, Callable[..., dict[str, bool]]] = {
    "AdamW": _adamw_limits,
    "FlashAttentionScore": _flash_limits,
    "RmsNorm": lambda x, gain, _: {"a gain as long as the last axis": gain.shape == x.shape[-1:]},
    "RotaryPositionEmbedding": _rope_limits,
    "RotaryPositionEmbeddingGrad": lambda dy, cos, *_: {"fewer rows than tokens": cos.shape[0] < max(dy.shape[1], 2)},
    "Swiglu": lambda x, axis: {"an axis of even length": x.shape[axis] % 2 == 0},
}


def broken_limits(graph: Graph, first_generation: bool) -> Iterator[tuple[Node, str]]:
    """Each use of a fused kernel that a card would refuse, with what the kernel needs."""
    for node in graph.nodes():
        if node.operator in _LIMITS:
            operands = [graph.types.get(name) or graph.constants.get(name) for name in node.inputs]
            limits = {"a 910B": not first_generation} | _LIMITS[node.operator](*operands)
            yield from ((node, need) for need, met in limits.items() if not met)
