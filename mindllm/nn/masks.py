"""What each query may see, in the form that the attention in use takes. It is made once a stage, on the device."""

import math

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindllm.nn import Layer
from mindllm.nn.positions import AlibiBias, BoundedAlibiBias
from mindllm.runtime.context import BuildContext
from mindllm.spec.attention import CoreAttentionSpec

MASK_VALUE = -1e30  # added in fp32 to a score or a logit that must get no probability
CAUSAL_MASK_SIZE = 2048  # flash attention's compressed causal mask has this size, whatever the sequence's
GIVEN_MASK, CAUSAL, RIGHT_DOWN, BAND = 0, 2, 3, 4  # its sparse modes. In the third, the last query meets the last key.


class AttentionMask(Layer):
    """True where a query may not attend, as [batch, 1, seq, seq], from the collate's mask or its segment ids."""

    def __init__(self, spec: CoreAttentionSpec, ctx: BuildContext) -> None:
        super().__init__()
        self.batch, self.seq, self.is_given = ctx.batch_size, ctx.seq_length, ctx.mask == "tril"
        index = np.arange(ctx.seq_length, dtype=np.int32)
        self.keys, self.queries = Tensor(index.reshape(1, 1, 1, -1)), Tensor(index.reshape(1, 1, -1, 1))
        self.first_seen = (
            Tensor(index.reshape(1, 1, -1, 1) - (spec.window - 1)) if spec.slides_within(ctx.seq_length) else None
        )
        self.earlier = ctx.op(ops.Less(), "1 1 1 keys, 1 1 queries 1")
        self.zero = Tensor(np.array(0, np.uint8))
        self.is_zero = ctx.op(ops.Equal(), "batch 1 queries keys, ")
        self.later = ctx.op(ops.Greater(), "1 1 1 keys, 1 1 queries 1")
        self.apart = ctx.op(ops.NotEqual(), "batch 1 1 keys, batch 1 queries 1")
        self.either = ctx.op(ops.LogicalOr(), "batch 1 queries keys, 1 1 queries keys")

    def construct(self, mask_input: Tensor) -> Tensor:
        batch, seq, keys = self.batch, self.seq, ops.depend(self.keys, mask_input)
        if self.is_given:
            mask = self.is_zero(ops.reshape(mask_input, (batch, 1, seq, seq)), self.zero)
        else:
            apart = self.apart(ops.reshape(mask_input, (batch, 1, 1, seq)), ops.reshape(mask_input, (batch, 1, seq, 1)))
            mask = self.either(apart, self.later(keys, self.queries))
        return mask if self.first_seen is None else self.either(mask, self.earlier(keys, self.first_seen))


class AdditiveMasks(Layer):
    """The mask and ALiBi's bias as terms to add to the scaled scores."""

    def __init__(self, spec: CoreAttentionSpec, ctx: BuildContext) -> None:
        super().__init__()
        self.mask = AttentionMask(spec, ctx)
        self.exclude = ctx.op(ops.Mul(), "batch 1 queries keys, ")
        self.alibi = AlibiBias(spec, ctx, 1.0) if spec.alibi else None

    def construct(self, mask_input: Tensor) -> tuple[Tensor, Tensor | None]:
        mask = self.exclude(ops.cast(self.mask(mask_input), ms.float32), MASK_VALUE)
        return mask, None if self.alibi is None else self.alibi(mask_input)


class FlashMasks(Layer):
    """The mask and the bias as flash attention takes them: 1 discards, and the bias is added before the scale."""

    def __init__(self, spec: CoreAttentionSpec, ctx: BuildContext) -> None:
        super().__init__()
        self.causal = None if ctx.has_dense_mask else causal_mask()
        self.mask, self.dtype = AttentionMask(spec, ctx), ctx.dtype
        bias = BoundedAlibiBias if ctx.kernels.bounded_alibi else AlibiBias
        self.alibi = bias(spec, ctx, math.sqrt(spec.head_dim)) if spec.alibi else None

    def construct(self, mask_input: Tensor) -> tuple[Tensor, Tensor | None]:
        mask = ops.cast(self.mask(mask_input), ms.uint8) if self.causal is None else self.causal
        return mask, None if self.alibi is None else ops.cast(self.alibi(mask_input), self.dtype)


class CuSeqlens(Layer):
    """For flash attention over packed samples: its causal mask, and where each of a rank's samples ends."""

    def __init__(self, spec: CoreAttentionSpec, ctx: BuildContext) -> None:
        super().__init__()
        self.causal = causal_mask()

    def construct(self, ends: Tensor) -> tuple[Tensor, Tensor]:
        return self.causal, ops.reshape(ends, (-1,))


def causal_mask() -> Tensor:
    return Tensor(np.triu(np.ones((CAUSAL_MASK_SIZE,) * 2, np.uint8), 1))


def build_masks(spec: CoreAttentionSpec, ctx: BuildContext) -> Layer:
    if not ctx.kernels.flash_attention:
        return AdditiveMasks(spec, ctx)
    return (CuSeqlens if ctx.kernels.varlen_attention else FlashMasks)(spec, ctx)
