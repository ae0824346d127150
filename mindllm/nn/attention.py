"""Causal self-attention with grouped keys and values."""

import math

import mindspore as ms
from mindspore import Tensor, ops

from mindllm.nn import Layer
from mindllm.nn.cache import CachedAttention, FlashDecoding, Masks
from mindllm.nn.dropout import Dropout
from mindllm.nn.linear import ALL_GATHER, Linear
from mindllm.nn.masks import BAND, CAUSAL, GIVEN_MASK, RIGHT_DOWN
from mindllm.nn.norm import build_norm
from mindllm.nn.positions import ApplyRotary, PartialRotary
from mindllm.runtime._mindspore import FlashAttentionScore, Muls, split_with_sizes
from mindllm.runtime.context import BuildContext
from mindllm.spec.attention import AttentionSpec, CoreAttentionSpec

CosSin = tuple[Tensor, Tensor] | None


class SoftmaxWithBprop(Layer):
    """For a CPU, where MindSpore's own gradient broadcasts: see `runtime/broadcasting.py`."""

    def __init__(self, ctx: BuildContext) -> None:
        super().__init__()
        self.softmax, self.sum, self.sub = ops.Softmax(), ops.ReduceSum(keep_dims=True), ctx.op(ops.Sub())

    def construct(self, scores: Tensor) -> Tensor:
        return self.softmax(scores)

    def bprop(self, scores: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor]:
        return (out * self.sub(dout, self.sum(dout * out, -1)),)


class DotProductAttention(Layer):
    """softmax(q kᵀ / √d + bias) v on [batch, seq, heads, head_dim], with the softmax in fp32."""

    def __init__(self, spec: CoreAttentionSpec, ctx: BuildContext, prefix: str) -> None:
        super().__init__()
        batch, seq = ctx.batch_size, ctx.seq_length
        self.factor = spec.scale
        # The query heads of a group are stacked along the sequence, so that keys and values need no copies.
        self.grouped = (batch, ctx.size("cp_kv_heads", spec.kv_heads), spec.heads // spec.kv_heads * seq, -1)
        self.by_head = (batch, ctx.size("cp_heads", spec.heads), seq, -1)
        scores, keys = "batch cp_heads queries keys", "batch cp_kv_heads keys head_dim"
        self.reshape, self.cast = ctx.op(ops.Reshape()), ctx.op(ops.Cast())
        self.scale = ctx.op(Muls(), "batch seq cp_heads head_dim")
        self.heads_first = ctx.op(ops.Transpose(), "batch seq cp_heads head_dim")
        self.score = ctx.op(ops.BatchMatMul(transpose_b=True), f"batch cp_kv_heads queries head_dim, {keys}")
        self.add_mask = ctx.op(ops.Add(), f"{scores}, batch 1 queries keys")
        self.add_alibi = ctx.op(ops.Add(), f"{scores}, 1 cp_heads queries keys")
        has_bprop = ctx.kernels.tiled_operands and ctx.mode == "train" and not ctx.recomputes
        self.softmax = SoftmaxWithBprop(ctx) if has_bprop else ctx.op(ops.Softmax(), scores)
        self.is_flat, self.is_cached = ctx.kernels.flat_softmax, ctx.mode == "decode"
        self.dropout = Dropout(
            ctx, prefix.removesuffix("."), spec.dropout, scores, {"cp_heads": spec.heads, "keys": seq}
        )
        self.weigh = ctx.op(ops.BatchMatMul(), f"batch cp_kv_heads queries keys, {keys}")
        self.seq_first = ctx.op(ops.Transpose(), "batch cp_heads seq head_dim")

    def construct(self, q: Tensor, k: Tensor, v: Tensor, masks: Masks, dropout_seeds: Tensor) -> Tensor:
        mask, alibi = masks
        swap = (0, 2, 1, 3)
        q = self.reshape(self.heads_first(self.scale(q, self.factor), swap), self.grouped)
        if not self.is_cached:  # a cache has its heads first
            k, v = self.heads_first(k, swap), self.heads_first(v, swap)
        scores = self.reshape(self.score(q, k), self.by_head)
        scores = self.add_mask(self.cast(scores, ms.float32), mask)
        if alibi is not None:
            scores = self.add_alibi(scores, alibi)
        if self.is_flat:
            scores = self.reshape(scores, (-1, scores.shape[-1]))
        probs = self.dropout(self.cast(self.reshape(self.softmax(scores), self.by_head), v.dtype), dropout_seeds)
        context = self.weigh(self.reshape(probs, self.grouped), v)
        return self.seq_first(self.reshape(context, self.by_head), swap)


class FlashAttention(Layer):
    """The same result from Ascend's fused kernel, which needs no transposes and saves no scores.

    For packed samples it takes [tokens, heads, head_dim] (TND), and where each sample ends. Unused ends make empty
    samples, which CANN's manual allows and MindSpore's docstring does not: `mindllm doctor` tries them.
    """

    def __init__(self, spec: CoreAttentionSpec, ctx: BuildContext) -> None:
        super().__init__()
        self.is_varlen = ctx.kernels.varlen_attention
        # With one micro-batch, MindSpore would recompute all the layers that share their ends at once.
        self.has_own_ends = ctx.recomputes and ctx.micro_batches == 1
        band = {"pre_tokens": spec.window - 1} if spec.slides_within(ctx.seq_length) else {}
        triangle = RIGHT_DOWN if self.is_varlen else CAUSAL
        kernel = FlashAttentionScore(
            head_num=ctx.size("cp_heads", spec.heads),
            scale_value=spec.scale,
            next_tokens=0,  # blocks above the diagonal are skipped, with either mask
            input_layout="TND" if self.is_varlen else "BSND",
            sparse_mode=GIVEN_MASK if ctx.has_dense_mask else BAND if band else triangle,
            **band,
        )
        queries, keys = ("cp_tokens", "batch_tokens") if self.is_varlen else ("batch cp_queries", "batch seq")
        operands = [f"{queries} cp_heads head_dim", *[f"{keys} cp_kv_heads head_dim"] * 2]
        operands += ["1 cp_heads queries keys"] * spec.alibi
        operands += ["batch 1 queries keys" if ctx.has_dense_mask else "queries keys", *["batch"] * 2 * self.is_varlen]
        self.kernel = ctx.op(kernel, ", ".join(operands))

    def construct(self, q: Tensor, k: Tensor, v: Tensor, masks: Masks, dropout_seeds: Tensor) -> Tensor:
        if self.is_varlen:
            ends = ops.depend(masks[1], q) if self.has_own_ends else masks[1]
            return self.kernel(q, k, v, None, None, None, masks[0], None, ends, ends)[3]
        return self.kernel(q, k, v, masks[1], None, None, masks[0], None, None, None)[3]


class ContextParallelAttention(Layer):
    """Gives `core` whole rows. Under cp, Ulysses' all-to-all trades some tokens of all heads for all tokens of some.

    Where the heads run out, a rank keeps its share of the queries, and gathers the keys and values.
    """

    def __init__(self, core: Layer, ctx: BuildContext) -> None:
        super().__init__()
        rows = (ctx.batch_size, ctx.seq_length)
        self.core, self.rows = core, (math.prod(rows),) if ctx.kernels.varlen_attention else rows
        self.reshape = ctx.op(ops.Reshape())
        self.to_queries = ctx.move("cp_batch seq heads head_dim -> batch cp_queries cp_heads head_dim")
        self.to_keys = ctx.move("cp_batch seq kv_heads head_dim -> batch seq cp_kv_heads head_dim")
        self.back = ctx.move("batch cp_queries cp_heads head_dim -> cp_batch seq heads head_dim")

    def whole(self, x: Tensor) -> Tensor:
        return self.reshape(x, (*self.rows, *x.shape[2:]))

    def construct(self, q: Tensor, k: Tensor, v: Tensor, masks: Masks, dropout_seeds: Tensor) -> Tensor:
        q, k, v = self.whole(self.to_queries(q)), self.whole(self.to_keys(k)), self.whole(self.to_keys(v))
        return self.back(self.core(q, k, v, masks, dropout_seeds))


def core_attention(spec: CoreAttentionSpec, ctx: BuildContext, prefix: str) -> Layer:
    if ctx.mode == "decode":
        core = FlashDecoding(spec, ctx) if ctx.kernels.flash_decoding else DotProductAttention(spec, ctx, prefix)
        return CachedAttention(core, ctx, prefix)
    if ctx.kernels.flash_attention:
        return ContextParallelAttention(FlashAttention(spec, ctx), ctx)
    return ContextParallelAttention(DotProductAttention(spec, ctx.recomputed("selective"), prefix), ctx)


class SeparateQKV(Layer):
    def __init__(self, spec: AttentionSpec, ctx: BuildContext, prefix: str) -> None:
        super().__init__()
        self.query = Linear(spec.query, ctx, f"{prefix}query.")
        self.key = Linear(spec.key, ctx, f"{prefix}key.")
        self.value = Linear(spec.value, ctx, f"{prefix}value.")

    def construct(self, x: Tensor, dropout_seeds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.query(x, dropout_seeds), self.key(x, dropout_seeds), self.value(x, dropout_seeds)


class FusedQKV(Layer):
    """One product. Each shard of its result holds its queries, then its keys and its values."""

    def __init__(self, spec: AttentionSpec, ctx: BuildContext, prefix: str) -> None:
        super().__init__()
        shards = ctx.mesh.shards("q_dim")
        self.by_shard = (ctx.tokens, ctx.size("mp_shards", shards), -1)
        self.sizes = tuple(linear.outputs.size // shards for linear in (spec.query, spec.key, spec.value))
        self.linear, self.reshape = Linear(spec.query, ctx, f"{prefix}qkv."), ctx.op(ops.Reshape())
        self.split = ctx.op(split_with_sizes(), "tokens mp_shards units")

    def construct(self, x: Tensor, dropout_seeds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.split(self.reshape(self.linear(x, dropout_seeds), self.by_shard), self.sizes, 2)


class Attention(Layer):
    def __init__(self, spec: AttentionSpec, ctx: BuildContext, prefix: str) -> None:
        super().__init__()
        self.by_head, self.by_token = (*ctx.cp_rows, -1, spec.head_dim), (ctx.tokens, -1)
        self.gather, self.reshape = ctx.move(ALL_GATHER), ctx.op(ops.Reshape())
        self.qkv = (FusedQKV if spec.fuses_qkv else SeparateQKV)(spec, ctx, prefix)
        self.has_qk_norm = spec.qk_norm is not None
        if spec.qk_norm:
            self.query_norm = build_norm(spec.qk_norm, ctx, f"{prefix}query_norm.", "cp_batch seq heads")
            self.key_norm = build_norm(spec.qk_norm, ctx, f"{prefix}key_norm.", "cp_batch seq kv_heads")
        rotary = PartialRotary if spec.rope and spec.rope.head_dim < spec.head_dim else ApplyRotary
        self.rotate_query, self.rotate_key = rotary(ctx, "heads"), rotary(ctx, "kv_heads")
        self.core = core_attention(spec, ctx, prefix)
        self.output = Linear(spec.output, ctx, f"{prefix}output.")

    def construct(self, x: Tensor, cos_sin: CosSin, masks: Masks, dropout_seeds: Tensor) -> Tensor:
        q, k, v = self.qkv(self.gather(x), dropout_seeds)
        q, k, v = self.reshape(q, self.by_head), self.reshape(k, self.by_head), self.reshape(v, self.by_head)
        if self.has_qk_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        if cos_sin is not None:
            q, k = self.rotate_query(q, *cos_sin), self.rotate_key(k, *cos_sin)
        return self.output(self.reshape(self.core(q, k, v, masks, dropout_seeds), self.by_token), dropout_seeds)
