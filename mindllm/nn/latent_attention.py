"""DeepSeek's multi-head latent attention (MLA), as it is trained and as it decodes."""

from dataclasses import replace

import numpy as np
from mindspore import Tensor, ops

from mindllm.nn import Layer
from mindllm.nn.attention import Masks, core_attention
from mindllm.nn.linear import ALL_GATHER, Linear
from mindllm.nn.norm import build_norm
from mindllm.nn.positions import ApplyRotary, InterleavedRotary
from mindllm.runtime.context import BuildContext
from mindllm.spec.latent_attention import LatentAttentionSpec
from mindllm.spec.linear import LinearSpec

_GATHER_LATENT = "sp_tokens latent -> tokens latent"
_HEADS = "cp_batch seq heads head_dim"


def build_latent_attention(spec: LatentAttentionSpec, ctx: BuildContext, prefix: str) -> Layer:
    return (AbsorbedAttention if ctx.mode == "decode" else ExpandedAttention)(spec, ctx, prefix)


class Compress(Layer):
    """From the hidden states to a normed latent vector, for all of a rank's tokens."""

    def __init__(self, down: LinearSpec, ctx: BuildContext, name: str) -> None:
        super().__init__()
        self.down = Linear(down, ctx, f"{name}_down.")
        self.norm = build_norm(LatentAttentionSpec.norm_after(down), ctx, f"{name}_norm.")
        self.gather = ctx.move(_GATHER_LATENT)

    def construct(self, x: Tensor, dropout_seeds: Tensor) -> Tensor:
        return self.gather(self.norm(self.down(x, dropout_seeds)))


class LatentAttention(Layer):
    """The projections that both forms share. `key_heads` get a copy of the one turned key."""

    def __init__(self, spec: LatentAttentionSpec, ctx: BuildContext, prefix: str, key_heads: int) -> None:
        super().__init__()
        self.by_head = (*ctx.cp_rows, ctx.size("heads", spec.heads), -1)
        self.as_one_head, self.by_token = (*ctx.cp_rows, 1, -1), (ctx.tokens, -1)
        self.gather, self.gather_key = ctx.move(ALL_GATHER), ctx.move(_GATHER_LATENT)
        self.reshape = ctx.op(ops.Reshape())
        self.compress_query = Compress(spec.query_down, ctx, f"{prefix}query") if spec.query_down else None
        self.compress = Compress(spec.kv_down, ctx, f"{prefix}kv")
        self.query = Linear(spec.query, ctx, f"{prefix}query.")
        self.query_rope = Linear(spec.query_rope, ctx, f"{prefix}query_rope.")
        self.key_rope = Linear(spec.key_rope, ctx, f"{prefix}key_rope.")
        rotary = InterleavedRotary if spec.rope_interleave else ApplyRotary
        self.rotate_query, self.rotate_key = rotary(ctx, "heads"), rotary(ctx, "1")
        self.zeros = ops.cast(ctx.constant(np.zeros((1, 1, key_heads, 1), np.float32), "1 1 heads 1"), ctx.dtype)
        self.repeat = ctx.op(ops.Add(), "cp_batch seq 1 head_dim, 1 1 heads 1")
        self.join = ctx.op(ops.Concat(3), f"{_HEADS}, {_HEADS}")
        self.output = Linear(spec.output, ctx, f"{prefix}output.")

    def queries(self, x: Tensor, cos_sin: tuple[Tensor, Tensor], dropout_seeds: Tensor) -> tuple[Tensor, Tensor]:
        """The part of each head that RoPE leaves alone, and the part that it turns."""
        x = self.gather(x) if self.compress_query is None else self.compress_query(x, dropout_seeds)
        turned = self.rotate_query(self.reshape(self.query_rope(x, dropout_seeds), self.by_head), *cos_sin)
        return self.reshape(self.query(x, dropout_seeds), self.by_head), turned

    def turned_keys(self, x: Tensor, cos_sin: tuple[Tensor, Tensor], dropout_seeds: Tensor) -> Tensor:
        key = self.reshape(self.gather_key(self.key_rope(x, dropout_seeds)), self.as_one_head)
        return self.repeat(self.rotate_key(key, *cos_sin), self.zeros)


class ExpandedAttention(LatentAttention):
    """Each head gets keys and values of its own, which suits many queries."""

    def __init__(self, spec: LatentAttentionSpec, ctx: BuildContext, prefix: str) -> None:
        super().__init__(spec, ctx, prefix, spec.heads)
        self.key, self.value = Linear(spec.key, ctx, f"{prefix}key."), Linear(spec.value, ctx, f"{prefix}value.")
        self.core = core_attention(spec, ctx, prefix)

    def construct(self, x: Tensor, cos_sin: tuple[Tensor, Tensor], masks: Masks, dropout_seeds: Tensor) -> Tensor:
        q, latent = self.join(self.queries(x, cos_sin, dropout_seeds)), self.compress(x, dropout_seeds)
        k = self.reshape(self.key(latent, dropout_seeds), self.by_head)
        k = self.join((k, self.turned_keys(x, cos_sin, dropout_seeds)))
        v = self.reshape(self.value(latent, dropout_seeds), self.by_head)
        return self.output(self.reshape(self.core(q, k, v, masks, dropout_seeds), self.by_token), dropout_seeds)


class AbsorbedAttention(LatentAttention):
    """Queries go through the keys' weights, and results through the values', so the cache holds only latent vectors."""

    def __init__(self, spec: LatentAttentionSpec, ctx: BuildContext, prefix: str) -> None:
        assert not (spec.key.lora or spec.value.lora), "decoding takes an adapter merged"
        copies, rank = ctx.mesh.shards("kv_heads"), spec.kv_down.outputs.size
        super().__init__(spec, ctx, prefix, copies)
        self.key_weight, self.value_weight = (ctx.parameters[f"{prefix}{name}.weight"] for name in ("key", "value"))
        heads = self.by_head[2]
        self.weight_shape, self.token_heads = (heads, -1, rank), (ctx.tokens, heads, -1)
        self.latent_end = (*self.by_head[:3], rank)
        self.heads_first = ctx.op(ops.Transpose(), "tokens heads head_dim")
        self.tokens_first = ctx.op(ops.Transpose(), "heads tokens head_dim")
        self.absorb = ctx.op(ops.BatchMatMul(), "heads tokens head_dim, heads head_dim latent")
        self.expand = ctx.op(ops.BatchMatMul(transpose_b=True), "heads tokens latent, heads head_dim latent")
        self.cut = ctx.op(ops.StridedSlice(), _HEADS)
        self.core = core_attention(replace(spec, kv_heads=copies), ctx, prefix)

    def through(self, product: ops.Primitive, x: Tensor, weight: Tensor) -> Tensor:
        x = self.heads_first(self.reshape(x, self.token_heads), (1, 0, 2))
        return self.reshape(
            self.tokens_first(product(x, self.reshape(weight, self.weight_shape)), (1, 0, 2)), self.by_head
        )

    def construct(self, x: Tensor, cos_sin: tuple[Tensor, Tensor], masks: Masks, dropout_seeds: Tensor) -> Tensor:
        q, turned = self.queries(x, cos_sin, dropout_seeds)
        q = self.join((self.through(self.absorb, q, self.key_weight), turned))
        latent = self.repeat(self.reshape(self.compress(x, dropout_seeds), self.as_one_head), self.zeros)
        k = self.join((latent, self.turned_keys(x, cos_sin, dropout_seeds)))
        mixed = self.cut(self.core(q, k, None, masks, dropout_seeds), (0, 0, 0, 0), self.latent_end, (1, 1, 1, 1))
        return self.output(
            self.reshape(self.through(self.expand, mixed, self.value_weight), self.by_token), dropout_seeds
        )
