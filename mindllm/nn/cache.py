"""The KV cache.

Each sequence has a slot for each position, and a query sees the slots up to its own. So sequences of unequal length
need no padding mask, and whatever an earlier prompt or a padding token left in later slots is never seen.
"""

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindllm.nn import Layer
from mindllm.nn.masks import MASK_VALUE
from mindllm.nn.positions import alibi_slopes
from mindllm.runtime.context import BuildContext
from mindllm.spec.attention import AttentionSpec
from mindllm.spec.latent_attention import LatentAttentionSpec

CacheMasks = tuple[Tensor, Tensor | None, Tensor]


class CacheSlots(Layer):
    """From the new tokens' positions: the mask and ALiBi's bias over the cache, and the slots that the tokens go to."""

    def __init__(self, spec: AttentionSpec | LatentAttentionSpec, ctx: BuildContext) -> None:
        super().__init__()
        self.by_query = (ctx.batch_size, 1, ctx.seq_length, 1)
        self.keys = Tensor(np.arange(ctx.cache_length, dtype=np.float32).reshape(1, 1, 1, -1))
        # A slot is (sequence, head, position), with the heads counted on each rank from 0.
        cache = next(spec.cache("", ctx.mesh, ctx.global_micro_batch_size, ctx.cache_length))
        sequences, heads = np.indices(cache.shape[:2], np.int32)
        heads %= heads.shape[1] // ctx.mesh.shards("kv_heads")
        first_slots = np.stack([sequences, heads, np.zeros_like(heads)], -1)[:, :, None]
        self.first_slots = ctx.constant(first_slots, "batch kv_heads 1 index")
        self.along_positions = Tensor(np.array([0, 0, 1], np.int32).reshape(1, 1, 1, 3))
        slopes = alibi_slopes(spec.heads).astype(np.float32).reshape(1, -1, 1, 1)
        self.slopes = ctx.constant(slopes, "1 heads 1 1") if spec.alibi else None
        self.zero = Tensor(np.array(0, np.float32))
        self.distance = ctx.op(ops.Sub(), "1 1 1 keys, batch 1 queries 1")
        self.later = ctx.op(ops.Greater(), "batch 1 queries keys, ")
        self.window = Tensor(np.array(-spec.window, np.float32)) if spec.slides_within(ctx.cache_length) else None
        self.too_early = ctx.op(ops.LessEqual(), "batch 1 queries keys, ")
        self.either = ctx.op(ops.LogicalOr(), "batch 1 queries keys, batch 1 queries keys")
        self.exclude = ctx.op(ops.Mul(), "batch 1 queries keys, ")
        self.weigh = ctx.op(ops.Mul(), "batch 1 queries keys, 1 heads 1 1")
        self.offset = ctx.op(ops.Mul(), "batch 1 queries 1, 1 1 1 index")
        self.add = ctx.op(ops.Add(), "batch kv_heads 1 index, batch 1 queries index")

    def construct(self, position_ids: Tensor) -> CacheMasks:
        positions = ops.reshape(position_ids, self.by_query)
        distance = self.distance(self.keys, ops.cast(positions, ms.float32))
        unseen = self.later(distance, self.zero)
        if self.window is not None:
            unseen = self.either(unseen, self.too_early(distance, self.window))
        mask = self.exclude(ops.cast(unseen, ms.float32), MASK_VALUE)
        slots = self.add(self.first_slots, self.offset(positions, self.along_positions))
        return mask, None if self.slopes is None else self.weigh(distance, self.slopes), slots


class CachedAttention(Layer):
    """Stores the new keys and values, then lets `core` see all that are stored. With no values, the keys serve."""

    def __init__(self, core: Layer, ctx: BuildContext, prefix: str) -> None:
        super().__init__()
        self.core = core
        self.keys, self.values = ctx.parameters[f"{prefix}cached_keys"], ctx.parameters.get(f"{prefix}cached_values")
        self.heads_first = ctx.op(ops.Transpose(), "batch seq kv_heads head_dim")
        cache, new = "batch kv_heads keys head_dim", "batch kv_heads queries"
        self.store = ctx.op(ops.ScatterNdUpdate(), f"{cache}, {new} index, {new} head_dim => {cache}")

    def construct(self, q: Tensor, k: Tensor, v: Tensor | None, masks: CacheMasks, dropout_seeds: Tensor) -> Tensor:
        mask, alibi, slots = masks
        self.store(self.keys, slots, self.heads_first(k, (0, 2, 1, 3)))
        if v is None:
            return self.core(q, self.keys, self.keys, (mask, alibi), dropout_seeds)
        self.store(self.values, slots, self.heads_first(v, (0, 2, 1, 3)))
        return self.core(q, self.keys, self.values, (mask, alibi), dropout_seeds)
