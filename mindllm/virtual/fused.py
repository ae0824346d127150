"""What Ascend's fused kernels compute, as CANN's manual defines it. The virtual card and the replay both call these."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mindllm.spec.execution import ALIBI_ROWS
from mindllm.virtual.kernels import Array, rsqrt, silu, silu_grad, sum_of_rows

GIVEN_MASK, CAUSAL, RIGHT_DOWN, BAND = 0, 2, 3, 4  # flash attention's sparse modes
_REPEATS = 8  # The kernel writes each of the softmax's statistics this many times.


@dataclass(frozen=True)
class FlashAttentionKernel:
    """Over operands of [rows, length, heads, head size]."""

    shift: Array | None
    mask: Array
    scale: float
    pre_tokens: int
    next_tokens: int
    sparse_mode: int

    def forward(self, q: Array, k: Array, v: Array) -> tuple[Array, Array, None, Array]:
        scores = self._scores(q, k)
        largest = scores.max(-1, keepdims=True)
        odds = np.exp(scores - largest)
        total = odds.sum(-1, keepdims=True)
        mixed = odds / total @ _by_head(v, q.shape[2])
        return largest.repeat(_REPEATS, -1), total.repeat(_REPEATS, -1), None, mixed.swapaxes(1, 2)

    def backward(
        self, q: Array, k: Array, v: Array, dy: Array, largest: Array, total: Array, mixed: Array
    ) -> tuple[Array, Array, Array, None]:
        weights = np.exp(self._scores(q, k) - largest[..., :1]) / total[..., :1]
        queries, keys, values, dy, mixed = (_by_head(x, q.shape[2]) for x in (q, k, v, dy, mixed))
        scores = self.scale * weights * (dy @ values.swapaxes(2, 3) - (dy * mixed).sum(-1, keepdims=True))

        def like(x: Array, by_head: Array) -> Array:
            return by_head.swapaxes(1, 2).reshape(*x.shape[:3], -1, x.shape[3]).sum(3)

        dq, dk, dv = scores @ keys, scores.swapaxes(2, 3) @ queries, weights.swapaxes(2, 3) @ dy
        return like(q, dq), like(k, dk), like(v, dv), None

    def _scores(self, q: Array, k: Array) -> Array:
        length, heads = q.shape[1:3]
        scores = _by_head(q, heads) @ _by_head(k, heads).swapaxes(2, 3)
        scores = self.scale * (scores if self.shift is None else scores + _whole_shift(self.shift, length))
        return np.where(self._discarded(length, k.shape[1]), -np.inf, scores)

    def _discarded(self, queries: int, keys: int) -> Array:
        query, key = np.indices((queries, keys))
        if self.sparse_mode in (RIGHT_DOWN, BAND):  # The diagonal ends at the last key.
            query = query + keys - queries
        skipped = (key - query > self.next_tokens) | (query - key > self.pre_tokens)
        if self.sparse_mode == GIVEN_MASK:
            if not self.mask[..., skipped].all():
                raise ValueError("the mask keeps scores that the kernel may skip; its 1 must mean discard")
            return self.mask != 0
        if not np.array_equal(self.mask, np.triu(np.ones_like(self.mask), 1)):
            raise ValueError("the compressed causal mask must be 1 above the diagonal and 0 elsewhere (1 = discard)")
        return skipped if self.sparse_mode == BAND else key > query


@dataclass(frozen=True)
class VarlenAttentionKernel:
    """Over operands of [tokens, heads, head size] (TND): `kernel` on each sample by itself."""

    kernel: FlashAttentionKernel
    query_ends: Sequence[int]
    key_ends: Sequence[int]

    def forward(self, q: Array, k: Array, v: Array) -> tuple[Array, Array, None, Array]:
        results = [self.kernel.forward(q[own], k[keys], v[keys]) for own, keys in self._samples(q, k)]
        largest, total, _, mixed = zip(*results, strict=True)
        by_token = (np.concatenate(rows, 2)[0].swapaxes(0, 1) for rows in (largest, total))
        return next(by_token), next(by_token), None, np.concatenate(mixed, 1)[0]

    def backward(
        self, q: Array, k: Array, v: Array, dy: Array, largest: Array, total: Array, mixed: Array
    ) -> tuple[Array, Array, Array, None]:
        dq, dk, dv = map(np.zeros_like, (q, k, v))
        for own, keys in self._samples(q, k):
            statistics = largest[own].swapaxes(1, 2), total[own].swapaxes(1, 2)
            dq[own], dk[keys], dv[keys], _ = self.kernel.backward(
                q[own], k[keys], v[keys], dy[own], *statistics, mixed[own]
            )
        return dq, dk, dv, None

    def _samples(self, q: Array, k: Array) -> Iterator[tuple[tuple[None, slice], tuple[None, slice]]]:
        """The indices that make a row of each sample's queries, and of its keys."""
        ends = np.array([[0, *self.query_ends], [0, *self.key_ends]])
        queries, keys = np.diff(ends)
        if tuple(ends[:, -1]) != (len(q), len(k)) or queries.min() < 0 or (keys < queries).any():
            raise ValueError(f"samples that end at {ends[:, 1:].tolist()}, for {len(q)} queries and {len(k)} keys")
        for index in np.flatnonzero(queries):
            yield (None, slice(*ends[0, index : index + 2])), (None, slice(*ends[1, index : index + 2]))


def flash_attention(
    shift: Array | None, mask: Array, ends: Sequence[Any], scale: float, before: int, after: int, sparse_mode: int
) -> FlashAttentionKernel | VarlenAttentionKernel:
    """`ends` are those of the queries and of the keys, if any are given."""
    kernel = FlashAttentionKernel(shift, mask, scale, before, after, sparse_mode)
    return VarlenAttentionKernel(kernel, *ends) if any(ends) else kernel


def cached_attention(q: Array, k: Array, v: Array, mask: Array | None, lengths: Sequence[int], scale: float) -> Array:
    """The kernels for decoding, over [rows, heads, length, head size]. A row's last query meets its last filled key."""
    if len(lengths) != len(q) or not q.shape[2] <= min(lengths) <= max(lengths) <= k.shape[2]:
        raise ValueError(f"the lengths {list(lengths)}, for {q.shape[2]} queries and {k.shape[2]} keys a row")
    kernel = FlashAttentionKernel(None, np.zeros((1, 1)) if mask is None else mask, scale, 0, 0, RIGHT_DOWN)
    rows = ((q[row], k[row, :, :length], v[row, :, :length]) for row, length in enumerate(lengths))
    return np.concatenate([kernel.forward(*(x.swapaxes(0, 1)[None] for x in row))[3] for row in rows]).swapaxes(1, 2)


def _by_head(x: Array, heads: int) -> Array:
    return np.repeat(x.swapaxes(1, 2), heads // x.shape[2], axis=1)


def _whole_shift(shift: Array, length: int) -> Array:
    """From its last rows, the kernel continues the bias along its diagonals."""
    if shift.shape[2] == length:
        return shift
    query, key = np.indices((length, length))
    row = np.maximum(query, length - ALIBI_ROWS)
    return shift[:, :, row - (length - ALIBI_ROWS), np.minimum(key + row - query, length - 1)]


def rms_norm(x: Array, gain: Array, eps: float) -> tuple[Array, Array]:
    inverse = rsqrt(np.square(x).mean(-1, keepdims=True) + eps)
    return x * inverse * gain, inverse


def rms_norm_grad(dy: Array, x: Array, inverse: Array, gain: Array) -> tuple[Array, Array]:
    unit, scaled = x * inverse, dy * gain
    return inverse * (scaled - unit * (scaled * unit).mean(-1, keepdims=True)), sum_of_rows(dy * unit)


def _quarter_turn(x: Array) -> Array:
    first, second = np.split(x, 2, -1)
    return np.concatenate([-second, first], -1)


def rope(x: Array, cos: Array, sin: Array) -> Array:
    return x * cos + _quarter_turn(x) * sin


def rope_grad(dy: Array, cos: Array, sin: Array) -> tuple[Array, None, None]:
    return dy * cos - _quarter_turn(dy * sin), None, None


def swiglu(x: Array, axis: int) -> Array:
    gate, up = np.split(x, 2, axis)
    return silu(gate) * up


def swiglu_grad(dy: Array, x: Array, axis: int) -> Array:
    gate, up = np.split(x, 2, axis)
    return np.concatenate([silu_grad(dy * up, gate), dy * silu(gate)], axis)


def adamw(
    weight: Array, first: Array, second: Array, _largest: Array | None, gradient: Array, done: Array, *settings: float
) -> tuple[Array, Array, Array]:
    """In place. `done` counts the earlier updates."""
    lr, beta1, beta2, decay, eps = settings[:5]
    step = done.item() + 1
    first[...] = beta1 * first + (1 - beta1) * gradient
    second[...] = beta2 * second + (1 - beta2) * np.square(gradient)
    direction = first / (1 - beta1**step) / (np.sqrt(second / (1 - beta2**step)) + eps)
    weight[...] = weight * (1 - lr * decay) - lr * direction
    return weight, first, second
