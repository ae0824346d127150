"""The layers that are split along the vocabulary: the embedding and the head."""

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, ops

from mindllm.nn import Layer
from mindllm.nn.dropout import hidden_dropout
from mindllm.nn.linear import ALL_GATHER, ThinMatMul
from mindllm.nn.masks import MASK_VALUE
from mindllm.nn.norm import build_norm
from mindllm.runtime._mindspore import Muls, RmsNorm
from mindllm.runtime.context import BuildContext
from mindllm.spec.embedding import EMBEDDING, EmbeddingSpec, HeadSpec
from mindllm.spec.params import Dim
from mindllm.spec.placement import padded_vocab

_TINY = 1e-12  # beside a row's squared length: a padding row stays zero, and its gradient finite


class SumRepeats(Layer):
    """Identity in the forward pass. Backward, it sums each id's gradients in fp32, onto its last occurrence.

    A look-up's own gradient may add them up in 16 bits, where a frequent token's sum would soon stop growing.
    """

    def __init__(self, ctx: BuildContext, entries: int) -> None:
        super().__init__()
        self.entries, self.split = entries, ctx.move("tokens -> sp_tokens")
        self.count = ctx.global_micro_batch_size * ctx.seq_length // ctx.mesh.shards("sp_tokens")
        self.places = Tensor(np.arange(self.count, dtype=np.float32))
        self.largest, self.sum = ops.UnsortedSegmentMax(), ops.UnsortedSegmentSum()

    def construct(self, x: Tensor, ids: Tensor) -> Tensor:
        return x

    def bprop(self, x: Tensor, ids: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor, Tensor]:
        own = self.split(ids)
        last = ops.cast(ops.gather(self.largest(self.places, own, self.entries), own, 0), ms.int32)
        return ops.cast(self.sum(ops.cast(dout, ms.float32), last, self.count), dout.dtype), ops.zeros_like(ids)


class LookUp(Layer):
    """From a rank's own ids to their rows of a table, as [sp_tokens, hidden]."""

    def __init__(self, table: Parameter, entries: Dim, ctx: BuildContext) -> None:
        super().__init__()
        self.view, self.table, self.is_sharded = ctx.global_batch_view(), table, entries.axis == "vocab"
        self.split = ctx.move("tokens -> sp_tokens")
        if self.is_sharded:  # each rank needs every id, and the ranks sum what they find
            self.gather = ctx.reduce(ops.Gather(), "vocab hidden, tokens -> sp_tokens hidden")
        else:
            self.gather = ctx.op(ops.Gather(), f"{entries.axis} hidden, sp_tokens")
        # The partitioner makes no move inside a `bprop`, so an operator that changes nothing makes it beforehand.
        self.at_least, self.zero = ctx.op(ops.Maximum(), "sp_tokens, "), Tensor(np.array(0, np.int32))
        rounds = ctx.mode == "train" and table.requires_grad and ctx.dtype != ms.float32
        rows = padded_vocab(entries.size, ctx.mesh) if self.is_sharded else entries.size
        self.sum_repeats = SumRepeats(ctx, rows) if rounds else None

    def construct(self, own_ids: Tensor) -> Tensor:
        ids = ops.reshape(self.view(own_ids), (-1,))
        x = self.gather(self.table, ids if self.is_sharded else self.split(ids), 0)
        return x if self.sum_repeats is None else self.sum_repeats(x, self.at_least(ids, self.zero))


class Embedding(Layer):
    """`site` seeds its dropout, so that each use of the embedding gets a mask of its own."""

    def __init__(self, spec: EmbeddingSpec, ctx: BuildContext, site: str = "embedding") -> None:
        super().__init__()
        self.view = ctx.global_batch_view()
        self.tokens = LookUp(ctx.parameters[f"{EMBEDDING}tokens"], spec.vocab, ctx)
        self.positions = (
            LookUp(ctx.parameters[f"{EMBEDDING}positions"], spec.positions, ctx) if spec.positions else None
        )
        self.add = ctx.op(ops.Add(), "sp_tokens hidden, sp_tokens hidden")
        self.norm = build_norm(spec.norm, ctx, f"{EMBEDDING}norm.") if spec.norm else None
        self.dropout = hidden_dropout(ctx, site, spec.dropout, spec.hidden.size)

    def construct(self, input_ids: Tensor, position_ids: Tensor, dropout_seeds: Tensor) -> Tensor:
        x = self.tokens(input_ids)
        if self.positions is not None:
            x = self.add(x, self.positions(position_ids))
        return self.dropout(x if self.norm is None else self.norm(x), self.view(dropout_seeds))


class NormHead(Layer):
    """The head's weight with each row at unit length. It is made anew each time, so the stored one never changes."""

    def __init__(self, spec: HeadSpec, ctx: BuildContext) -> None:
        super().__init__()
        self.square = ctx.op(ops.Square(), "vocab hidden")
        self.sum = ctx.op(ops.ReduceSum(keep_dims=True), "vocab hidden -> vocab 1")
        self.add = ctx.op(ops.Add(), "vocab 1, ")
        self.rsqrt = ctx.op(ops.Rsqrt(), "vocab 1")
        self.mul = ctx.op(ops.Mul(), "vocab hidden, vocab 1")

    def construct(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        wide = ops.cast(weight, ms.float32)
        squared_length = self.add(self.sum(self.square(wide), 1), _TINY)
        return x, ops.cast(self.mul(wide, self.rsqrt(squared_length)), weight.dtype)


class FusedNormHead(Layer):
    """The same logits from one pass over the weight. RMSNorm leaves rows √hidden long, which `x` makes up for."""

    def __init__(self, spec: HeadSpec, ctx: BuildContext) -> None:
        super().__init__()
        hidden = spec.hidden.size
        self.ones, self.factor = Tensor(np.ones(hidden), ctx.dtype), hidden**-0.5
        self.normalize = ctx.op(RmsNorm(_TINY / hidden), "vocab hidden, hidden")
        self.scale = ctx.op(Muls(), "sp_tokens hidden")

    def construct(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return self.scale(x, self.factor), self.normalize(weight, self.ones)[0]


class HeadInputs(Layer):
    """The two operands of the head's product: all of a rank's tokens, and the weight."""

    def __init__(self, spec: HeadSpec, ctx: BuildContext, is_repeat: bool = False) -> None:
        super().__init__()
        self.weight = ctx.parameters[spec.weight]
        norm_head = FusedNormHead if ctx.kernels.rms_norm else NormHead
        self.norm_head = norm_head(spec, ctx) if spec.kind == "normalized" else None
        self.reuse = ctx.reuse("vocab hidden") if is_repeat and spec.kind == "tied" else None
        self.gather = ctx.move(ALL_GATHER)

    def construct(self, x: Tensor) -> tuple[Tensor, Tensor]:
        weight = self.weight
        if self.norm_head is not None:  # Not before `x`, or the first kernel would wait for every weight's all-gather.
            x, weight = self.norm_head(x, ops.depend(weight, x))
        return self.gather(x), weight if self.reuse is None else self.reuse(weight)


def vocab_padding(spec: HeadSpec, ctx: BuildContext) -> np.ndarray | None:
    """What to add to the logits, in fp32, so that the padding of the vocabulary gets no probability."""
    is_padding = np.arange(padded_vocab(spec.vocab.size, ctx.mesh)) >= spec.vocab.size
    return np.where(is_padding, MASK_VALUE, 0).astype(np.float32) if is_padding.any() else None


class Head(Layer):
    """The logits, as [tokens, padded vocabulary]."""

    def __init__(self, spec: HeadSpec, ctx: BuildContext) -> None:
        super().__init__()
        self.inputs, padding = HeadInputs(spec, ctx), vocab_padding(spec, ctx)
        matmul = ctx.op(ops.MatMul(transpose_b=True), "tokens hidden, vocab hidden")
        self.matmul = ThinMatMul() if ThinMatMul.suits(ctx, ctx.batch_size) else matmul
        self.padding = None if padding is None else ctx.constant(padding, "vocab")
        self.add = ctx.op(ops.Add(), "tokens vocab, vocab")

    def construct(self, x: Tensor) -> Tensor:
        logits = self.matmul(*self.inputs(x))
        return logits if self.padding is None else self.add(ops.cast(logits, ms.float32), self.padding)
