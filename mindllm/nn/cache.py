"""The KV cache.

Each sequence has a slot, with room for every position, and a query sees the positions up to its own. So sequences of
unequal length need no padding mask, and whatever an earlier prompt or a padding token left further on is never seen.
"""

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindllm.nn import Layer
from mindllm.nn.masks import MASK_VALUE, RIGHT_DOWN, causal_mask
from mindllm.nn.positions import alibi_slopes
from mindllm.runtime._mindspore import IncreFlashAttention, PromptFlashAttention
from mindllm.runtime.context import BuildContext
from mindllm.spec.attention import AttentionSpec, CoreAttentionSpec
from mindllm.spec.latent_attention import LatentAttentionSpec

CachedSpec = AttentionSpec | LatentAttentionSpec
Masks = tuple[Tensor, Tensor | None]  # the attention mask, and ALiBi's bias or the samples' or the slots' lengths

_CACHE = "batch kv_heads keys head_dim"
_HEADS_FIRST = (0, 2, 1, 3)


class CacheInputs(Layer):
    """What attention over the cache takes: its masks, the rows' slots, and where the new tokens go."""

    def __init__(self, spec: CachedSpec, ctx: BuildContext) -> None:
        super().__init__()
        self.by_query = (ctx.batch_size, 1, ctx.seq_length, 1)
        # A place is (slot, head, position), with the heads counted on each rank from 0.
        heads = next(spec.cache("", ctx.mesh, 1, ctx.cache_length)).shape[1]
        own_heads = np.arange(heads) % (heads // ctx.mesh.shards("kv_heads"))
        along_slots, along_heads, along_positions = np.eye(3, dtype=np.int32).reshape(3, 1, 1, 1, 3)
        self.heads = ctx.constant(along_heads * own_heads.astype(np.int32).reshape(-1, 1, 1), "1 kv_heads 1 index")
        self.along_slots, self.along_positions = Tensor(along_slots), Tensor(along_positions)
        self.offset = ctx.op(ops.Mul(), "batch 1 queries 1, 1 1 1 index")
        self.add_slots = ctx.op(ops.Add(), "batch 1 queries index, batch 1 1 index")
        self.add_heads = ctx.op(ops.Add(), "batch 1 queries index, 1 kv_heads 1 index")
        self.masks = (SlotLengths if ctx.kernels.flash_decoding else CacheMasks)(spec, ctx)

    def construct(self, position_ids: Tensor, slots: Tensor, filled: Tensor) -> tuple[Masks, Tensor, Tensor]:
        positions = ops.reshape(position_ids, self.by_query)
        firsts = self.offset(ops.reshape(slots, (-1, 1, 1, 1)), self.along_slots)
        places = self.add_heads(self.add_slots(self.offset(positions, self.along_positions), firsts), self.heads)
        return self.masks(positions, filled), slots, places


class SlotLengths(Layer):
    """For the fused kernels, which read each slot only as far as it is filled."""

    def __init__(self, spec: CachedSpec, ctx: BuildContext) -> None:
        super().__init__()
        self.causal = causal_mask()

    def construct(self, positions: Tensor, lengths: Tensor) -> Masks:
        return self.causal, lengths


class CacheMasks(Layer):
    """The mask and ALiBi's bias as terms to add to the scores, from the positions of the queries and of the keys."""

    def __init__(self, spec: CachedSpec, ctx: BuildContext) -> None:
        super().__init__()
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
        self.repeats = (1, spec.heads, 1, 1) if ctx.kernels.tiled_operands else None

    def construct(self, positions: Tensor, keys: Tensor) -> Masks:
        distance = self.distance(keys, ops.cast(positions, ms.float32))
        unseen = self.later(distance, self.zero)
        if self.window is not None:
            unseen = self.either(unseen, self.too_early(distance, self.window))
        mask = self.exclude(ops.cast(unseen, ms.float32), MASK_VALUE)
        alibi = None if self.slopes is None else self.weigh(distance, self.slopes)
        return mask if self.repeats is None else ops.tile(mask, self.repeats), alibi


class FlashDecoding(Layer):
    """Attention over the cache by Ascend's kernels: one for a piece of a prompt, and one for a token of each slot."""

    def __init__(self, spec: CoreAttentionSpec, ctx: BuildContext) -> None:
        super().__init__()
        self.is_prompt = ctx.seq_length > 1
        settings = {
            "num_heads": ctx.size("heads", spec.heads),
            "num_key_value_heads": ctx.size("kv_heads", spec.kv_heads),
            "scale_value": spec.scale,
            "input_layout": "BNSD",
            "inner_precise": 0,  # the softmax in fp32
        }
        operands = f"batch heads queries head_dim, {_CACHE}, {_CACHE}"
        if self.is_prompt:
            kernel = PromptFlashAttention(sparse_mode=RIGHT_DOWN, **settings)
            self.kernel = ctx.op(kernel, f"{operands}, queries keys, batch")
        else:
            self.kernel = ctx.op(IncreFlashAttention(**settings), f"{operands}, batch")
        self.heads_first = ctx.op(ops.Transpose(), "batch seq heads head_dim")
        self.seq_first = ctx.op(ops.Transpose(), "batch heads seq head_dim")

    def construct(self, q: Tensor, k: Tensor, v: Tensor, masks: Masks, dropout_seeds: Tensor) -> Tensor:
        q, (causal, lengths) = self.heads_first(q, _HEADS_FIRST), masks
        if self.is_prompt:
            return self.seq_first(self.kernel(q, k, v, causal, None, lengths, *(None,) * 6), _HEADS_FIRST)
        return self.seq_first(self.kernel(q, (k,), (v,), None, lengths, *(None,) * 10), _HEADS_FIRST)


class ClearAndAdd(Layer):
    """`ScatterNdUpdate` in place. A CPU's own copies the whole cache."""

    def __init__(self) -> None:
        super().__init__()
        self.mul, self.add = ops.ScatterNdMul(), ops.ScatterNdAdd()

    def construct(self, cache: Tensor, places: Tensor, new: Tensor) -> Tensor:
        self.mul(cache, places, ops.zeros_like(new))
        return self.add(cache, places, new)


class CachedAttention(Layer):
    """Stores the new keys and values, then lets `core` see those of the rows' slots. With no values, the keys serve."""

    def __init__(self, core: Layer, ctx: BuildContext, prefix: str) -> None:
        super().__init__()
        self.core = core
        self.keys, self.values = ctx.parameters[f"{prefix}cached_keys"], ctx.parameters.get(f"{prefix}cached_values")
        self.heads_first = ctx.op(ops.Transpose(), "batch seq kv_heads head_dim")
        new = "batch kv_heads queries"
        signature = f"{_CACHE}, {new} index, {new} head_dim => {_CACHE}"
        self.store = ClearAndAdd() if ctx.kernels.clear_and_add else ctx.op(ops.ScatterNdUpdate(), signature)
        self.pick = ctx.op(ops.Gather(), f"{_CACHE}, batch") if ctx.batch_size < self.keys.shape[0] else None
        self.is_cut = ctx.kernels.cut_cache

    def seen(self, cache: Tensor, slots: Tensor, mask: Tensor) -> Tensor:
        x = cache if self.pick is None else self.pick(cache, slots, 0)
        if self.is_cut:
            return ops.strided_slice(x, (0, 0, 0, 0), (x.shape[0], x.shape[1], mask.shape[3], x.shape[3]), (1, 1, 1, 1))
        return x

    def construct(self, q: Tensor, k: Tensor, v: Tensor | None, inputs: tuple, dropout_seeds: Tensor) -> Tensor:
        masks, slots, places = inputs
        self.store(self.keys, places, self.heads_first(k, _HEADS_FIRST))
        keys = self.seen(self.keys, slots, masks[0])
        if v is None:
            return self.core(q, keys, keys, masks, dropout_seeds)
        self.store(self.values, places, self.heads_first(v, _HEADS_FIRST))
        return self.core(q, keys, self.seen(self.values, slots, masks[0]), masks, dropout_seeds)
