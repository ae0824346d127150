"""Rotary embeddings and ALiBi."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindllm.nn import Layer
from mindllm.runtime._mindspore import RotaryPositionEmbedding
from mindllm.runtime.context import BuildContext
from mindllm.spec.attention import CoreAttentionSpec, RopeSpec
from mindllm.spec.execution import FP16_MAX


def alibi_slopes(heads: int) -> np.ndarray:
    """A geometric series for the largest power of two, then every other slope of the series twice as long."""
    power = 1 << (heads.bit_length() - 1)
    exponents = [8 * h / power for h in range(1, power + 1)] + [4 * (2 * h + 1) / power for h in range(heads - power)]
    return np.exp2(-np.array(exponents))


def rotary_frequencies(spec: RopeSpec) -> np.ndarray:
    """The angle by which each pair of a head turns from one position to the next."""
    frequencies, scaling = spec.theta ** (-np.arange(0, spec.head_dim, 2) / spec.head_dim), spec.scaling
    if scaling is None or scaling.kind == "dynamic":
        return frequencies
    if scaling.kind == "linear":
        return frequencies / scaling.factor
    if scaling.kind == "yarn":  # Its ramp is even in the pairs' numbers, where Llama 3's is even in their turns.
        bounds = np.array([scaling.beta_fast or 32, scaling.beta_slow or 1])
        fast, slow = spec.head_dim / 2 * np.log(scaling.original_positions / (2 * np.pi * bounds)) / np.log(spec.theta)
        first, last = max(np.floor(fast), 0), min(np.ceil(slow), spec.head_dim - 1)
        stretched = np.clip((np.arange(len(frequencies)) - first) / (last - first or 1), 0, 1)
        return frequencies * (1 - stretched + stretched / scaling.factor)
    turns = frequencies * scaling.original_positions / (2 * np.pi)  # within the context that was first trained on
    band = (scaling.low_frequency_factor, scaling.high_frequency_factor)
    return frequencies * np.interp(turns, band, (1 / scaling.factor, 1))


def rotary_magnitude(spec: RopeSpec) -> float:
    if spec.scaling is None or spec.scaling.kind != "yarn":
        return 1.0
    own, of_all = spec.scaling.mscale, spec.scaling.mscale_all_dim
    derived = spec.yarn_mscale(own) / spec.yarn_mscale(of_all) if own and of_all else spec.yarn_mscale(1)
    return spec.scaling.attention_factor or derived


class RotaryEmbedding(Layer):
    """The cosine and sine of each token's angles, as [cp_batch, seq, 1, head_dim]."""

    def __init__(self, spec: RopeSpec, ctx: BuildContext) -> None:
        super().__init__()
        angles = np.outer(np.arange(ctx.cache_length or ctx.seq_length), rotary_frequencies(spec))
        cos, sin = rotary_magnitude(spec) * np.cos(angles), rotary_magnitude(spec) * np.sin(angles)
        sign = 1 if ctx.kernels.rope else -1  # the kernel negates half of each head itself
        self.cos, self.sin = (
            Tensor(np.hstack(halves).astype(np.float32)) for halves in ((cos, cos), (sign * sin, sin))
        )
        self.look_up = ctx.op(ops.Gather(), "positions head_dim, cp_batch seq 1")
        self.shape, self.dtype = (*ctx.cp_rows, 1), ctx.dtype

    def construct(self, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        positions = ops.reshape(position_ids, self.shape)
        cos, sin = self.look_up(self.cos, positions, 0), self.look_up(self.sin, positions, 0)
        return ops.cast(cos, self.dtype), ops.cast(sin, self.dtype)


class DynamicRotaryEmbedding(Layer):
    """Dynamic NTK scaling: the base grows with each row's largest `last_positions`, padding aside."""

    def __init__(self, spec: RopeSpec, ctx: BuildContext) -> None:
        super().__init__()
        assert spec.scaling
        pairs, sign = np.arange(0, spec.head_dim, 2), 1 if ctx.kernels.rope else -1
        self.frequencies, self.exponents, self.signs = (
            Tensor(np.hstack(halves).astype(np.float32).reshape(1, 1, 1, -1))
            for halves in (
                [rotary_frequencies(spec)] * 2,
                [-pairs / max(spec.head_dim - 2, 1)] * 2,
                [np.full(len(pairs), sign), np.ones(len(pairs))],
            )
        )
        self.last_unscaled, self.slope = spec.positions - 1.0, spec.scaling.factor / spec.positions
        self.shape, self.dtype, axes = (ctx.batch_size, ctx.seq_length, 1, 1), ctx.dtype, "batch seq 1 head_dim"
        self.split = (*ctx.cp_rows, 1, -1)
        self.largest = ctx.op(ops.ReduceMax(keep_dims=True), axes)
        self.plus, self.times, self.at_least = (ctx.op(op(), f"{axes}, ") for op in (ops.Add, ops.Mul, ops.Maximum))
        self.log, self.exp, self.cos, self.sin = (ctx.op(op(), axes) for op in (ops.Log, ops.Exp, ops.Cos, ops.Sin))
        self.by_pair, self.mul = ctx.op(ops.Mul(), f"{axes}, 1 1 1 head_dim"), ctx.op(ops.Mul(), f"{axes}, {axes}")

    def construct(self, position_ids: Tensor, last_positions: Tensor, token_mask: Tensor) -> tuple[Tensor, Tensor]:
        last = self.largest(self.mul(ops.cast(ops.reshape(last_positions, self.shape), ms.float32), token_mask), 1)
        growth = self.plus(self.times(self.at_least(self.plus(last, -self.last_unscaled), 0.0), self.slope), 1.0)
        frequencies = self.by_pair(self.exp(self.by_pair(self.log(growth), self.exponents)), self.frequencies)
        angles = self.mul(ops.cast(ops.reshape(position_ids, self.shape), ms.float32), frequencies)
        cos, sin = self.cos(angles), self.by_pair(self.sin(angles), self.signs)
        return ops.cast(ops.reshape(cos, self.split), self.dtype), ops.cast(ops.reshape(sin, self.split), self.dtype)


class ApplyRotary(Layer):
    """Turns each pair (x[i], x[i + half]) of a head by its token's angle."""

    def __init__(self, ctx: BuildContext, heads: str) -> None:
        super().__init__()
        x, angles = f"cp_batch seq {heads} head_dim", "cp_batch seq 1 head_dim"
        self.fused = ctx.op(RotaryPositionEmbedding(), f"{x}, {angles}, {angles}") if ctx.kernels.rope else None
        self.halve = ctx.op(ops.Split(3, 2), x)
        self.join = ctx.op(ops.Concat(3), f"{x}, {x}")
        self.mul = ctx.op(ops.Mul(), f"{x}, {angles}")
        self.add = ctx.op(ops.Add(), f"{x}, {x}")

    def construct(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self.fused is not None:
            return self.fused(x, cos, sin, 0)
        first, second = self.halve(x)
        return self.add(self.mul(x, cos), self.mul(self.join((second, first)), sin))


class PartialRotary(Layer):
    """Turns the start of each head, as far as there are angles."""

    def __init__(self, ctx: BuildContext, heads: str) -> None:
        super().__init__()
        x = f"cp_batch seq {heads} head_dim"
        self.rotate = ApplyRotary(ctx, heads)
        self.start, self.rest = ctx.op(ops.StridedSlice(), x), ctx.op(ops.StridedSlice(), x)
        self.join = ctx.op(ops.Concat(3), f"{x}, {x}")

    def construct(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        size, steps = cos.shape[3], (1, 1, 1, 1)
        turned = self.rotate(self.start(x, (0, 0, 0, 0), (*x.shape[:3], size), steps), cos, sin)
        return self.join((turned, self.rest(x, (0, 0, 0, size), x.shape, steps)))


class InterleavedRotary(Layer):
    """Turns each pair (x[2i], x[2i + 1]). It leaves them in halves, which changes no product of a query and a key."""

    def __init__(self, ctx: BuildContext, heads: str) -> None:
        super().__init__()
        self.rotate, self.reshape = ApplyRotary(ctx, heads), ctx.op(ops.Reshape())
        self.halves_first = ctx.op(ops.Transpose(), f"cp_batch seq {heads} head_dim halves")

    def construct(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        halves = self.halves_first(self.reshape(x, (*x.shape[:3], -1, 2)), (0, 1, 2, 4, 3))
        return self.rotate(self.reshape(halves, x.shape), cos, sin)


class AlibiBias(Layer):
    """slope * (key - query) for the last `alibi_rows` queries, as [1, heads, queries, seq] in fp32."""

    def __init__(self, spec: CoreAttentionSpec, ctx: BuildContext, scale: float) -> None:
        super().__init__()
        index = np.arange(ctx.seq_length, dtype=np.float32)
        self.keys = Tensor(index.reshape(1, 1, 1, -1))
        self.queries = Tensor(index[-ctx.alibi_rows :].reshape(1, 1, -1, 1))
        slopes = alibi_slopes(spec.heads) * scale
        self.slopes = ctx.constant(slopes.astype(np.float32).reshape(1, -1, 1, 1), "1 cp_heads 1 1")
        self.distance = ctx.op(ops.Sub(), "1 1 1 keys, 1 1 queries 1")
        self.weigh = ctx.op(ops.Mul(), "1 1 queries keys, 1 cp_heads 1 1")

    def construct(self, depends_on: Tensor) -> Tensor:
        # Waiting for an input stops the compiler from folding heads x seq x seq numbers into the graph.
        return self.weigh(self.distance(ops.depend(self.keys, depends_on), self.queries), self.slopes)


class BoundedAlibiBias(AlibiBias):
    """The same within fp16's range. That changes no attention: a key whose bias is at the bound has no weight left."""

    def __init__(self, spec: CoreAttentionSpec, ctx: BuildContext, scale: float) -> None:
        super().__init__(spec, ctx, scale)
        self.zero, self.lowest = (Tensor(np.array(bound, np.float32)) for bound in (0, -FP16_MAX))
        self.at_most = ctx.op(ops.Minimum(), "1 1 queries keys, ")
        self.at_least = ctx.op(ops.Maximum(), "1 cp_heads queries keys, ")

    def construct(self, depends_on: Tensor) -> Tensor:
        # Later keys are masked whatever their bias, so they are bounded once for all heads.
        distance = self.at_most(self.distance(ops.depend(self.keys, depends_on), self.queries), self.zero)
        return self.at_least(self.weigh(distance, self.slopes), self.lowest)
