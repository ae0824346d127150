"""The head's product and the loss, as one step. Ranks that split the vocabulary exchange a few numbers a token."""

from collections.abc import Sequence

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindllm.nn import Layer
from mindllm.nn.embedding import HeadInputs, vocab_padding
from mindllm.runtime._mindspore import scatter_add, split_with_sizes
from mindllm.runtime.context import BuildContext
from mindllm.runtime.groups import collective
from mindllm.spec.embedding import HeadSpec
from mindllm.spec.placement import padded_vocab

_LEAST_SHARE = 1e-12  # so that it can be divided by


class VocabChunk(Layer):
    """The logits of some consecutive tokens of the vocabulary, and the softmax over those alone."""

    def __init__(self, head: HeadSpec, ctx: BuildContext, ids: np.ndarray) -> None:
        super().__init__()
        padding = vocab_padding(head, ctx)
        self.padding = None if padding is None else Tensor(padding[ids])
        self.first, self.last = (Tensor(np.array(token, np.int32)) for token in (ids[0], ids[-1]))
        self.places = Tensor(np.arange(len(ids), dtype=np.int32)[None]) if ctx.kernels.one_hot else None
        self.product, self.largest = ops.MatMul(transpose_b=True), ops.ArgMaxWithValue(1, keep_dims=True)
        self.softmax, self.pick, self.scatter_add = ops.Softmax(), ops.GatherD(), scatter_add()

    def logits(self, x: Tensor, weight: Tensor) -> Tensor:
        logits = self.product(x, weight)
        return logits if self.padding is None else _wide(logits) + self.padding

    def probs(self, logits: Tensor) -> Tensor:
        return self.softmax(_wide(logits))

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The place nearest to each id, and 1 where that is its own."""
        nearest = ops.minimum(ops.maximum(ids, self.first), self.last)
        return nearest - self.first, _wide(ops.equal(nearest, ids))

    def add_at(self, x: Tensor, places: Tensor, values: Tensor) -> Tensor:
        if self.places is None:
            return self.scatter_add(x, ops.cast(places, ms.int64), values)
        return x + _wide(ops.equal(self.places, places)) * values

    def construct(self, x: Tensor, weight: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's log-sum-exp, largest logit and logits at `ids` in a row; the largest's place; the softmax."""
        logits = self.logits(x, weight)
        (best, largest), (places, is_own) = self.largest(logits), self.find(ids)
        picked = _wide(self.pick(logits, 1, places)) * is_own
        probs = self.probs(ops.depend(logits, (largest, picked)))  # last, so that the logits are freed before it
        log_sum = _wide(largest) - ops.log(self.pick(probs, 1, best))  # That probability cannot underflow.
        return ops.concat((log_sum, _wide(largest), picked), 1), best, probs


class LinearCrossEntropy(Layer):
    """On one rank's shard of the head: each token's loss at its first id, then its logits at the others, in fp32.

    With `has_gap`, a last column says how far the first id's logit is below the largest.

    With several chunks it holds one chunk's logits at a time, and the backward pass makes them again. In a `Morph`,
    MindSpore compiles no branch in a loop of `bprop`, nor in a plain function that both passes call, as `zip` is.
    """

    def __init__(self, head: HeadSpec, ctx: BuildContext, options: int, has_gap: bool = False) -> None:
        super().__init__()
        vocab = padded_vocab(head.vocab.size, ctx.mesh)
        own = np.arange(vocab)[ctx.mesh.local_slice("vocab", vocab, ctx.rank)]
        chunks = np.array_split(own, min(ctx.loss_chunks, len(own)))
        self.chunks = ms.nn.CellList([VocabChunk(head, ctx, ids) for ids in chunks], auto_prefix=False)
        self.sizes, self.columns = tuple(map(len, chunks)), (1, 1, 1) + (options,) * (options > 0)
        self.has_gap = has_gap
        self.is_chunked, self.shards = len(chunks) > 1, ctx.mesh.shards("vocab")
        self.z_loss = head.z_loss if ctx.mode == "train" else 0.0
        self.scales_hidden_states = head.scales_hidden_states(ctx, len(own))
        self.is_trained = ctx.parameters[head.weight].requires_grad
        self.gather = collective(ops.AllGather, "vocab", ctx.mesh.group("mp", ctx.rank)) if self.shards > 1 else None
        self.by_chunk = (self.shards * len(chunks), -1, 3 + options)
        self.split, self.max, self.sum = split_with_sizes(), ops.ReduceMax(), ops.ReduceSum()
        self.input_grad, self.weight_grad, self.mul = ops.MatMul(), ops.MatMul(transpose_a=True), ctx.op(ops.Mul())

    def cut(self, weight: Tensor) -> tuple[Tensor, ...]:
        return self.split(weight, self.sizes, 0) if self.is_chunked else (weight,)

    def join(self, parts: tuple[Tensor, ...]) -> Tensor:
        return ops.concat(parts) if self.is_chunked else parts[0]

    def combine(self, rows: Tensor) -> tuple:
        """From every chunk's rows, those of the whole vocabulary, and how many chunks have the largest logit."""
        if self.by_chunk[0] == 1:
            return (*self.split(rows, self.columns, 1), 1.0)
        rows = ops.reshape(rows if self.gather is None else self.gather(rows), self.by_chunk)
        log_sums, each_largest = self.split(rows, self.columns, 2)[:2]
        largest = self.max(each_largest, 0)
        log_sum = largest + ops.log(self.sum(ops.exp(log_sums - largest), 0))
        picked = self.split(self.sum(rows, 0), self.columns, 1)[2:]
        return (log_sum, largest, *picked, self.sum(_wide(ops.equal(each_largest, largest)), 0))

    def construct(self, x: Tensor, weight: Tensor, ids: Tensor) -> tuple:
        """The result, and then what the gradient needs."""
        weights = self.cut(weight)
        rows: tuple = ()
        saved: tuple = ()
        for index in range(len(self.sizes)):
            row, best, probs = self.chunks[index](x, weights[index], ids)
            rows, saved = (*rows, row), (*saved, (row, best, (probs,)[: 1 - self.is_chunked]))
            x = ops.depend(x, row)  # one chunk after another
        whole = self.combine(self.join(rows))
        log_sum, largest, target = whole[:3]
        losses = log_sum - target + ops.square(largest) * self.z_loss if self.z_loss else log_sum - target
        others = (*whole[3:-1], largest - target) if self.has_gap else whole[3:-1]
        return ops.concat((losses, *others), 1) if others else losses, log_sum, largest, whole[-1], saved

    def chunk_grads(self, index: int, x: Tensor, weight: Tensor, ids: Tensor, out: tuple, scale: Tensor) -> tuple:
        """`scale` x (softmax - one-hot), with the max-z loss's term, taken back through one chunk's product."""
        _, log_sum, largest, ties, saved = out
        chunk, (row, best, kept) = self.chunks[index], saved[index]
        probs = chunk.probs(chunk.logits(x, weight)) if self.is_chunked else kept[0]
        own_log_sum, own_largest, _ = self.split(row, self.columns, 1)
        share = ops.maximum(ops.exp(own_log_sum - log_sum), _LEAST_SHARE)  # of a token's probability
        places, is_own = chunk.find(ids)
        d_logits, factor = chunk.add_at(probs, places, -is_own / share), share * scale
        if self.z_loss:
            has_largest = _wide(ops.equal(own_largest, largest)) / ties
            d_logits = chunk.add_at(d_logits, best, has_largest * largest * (2 * self.z_loss) / share)
        if not self.scales_hidden_states:
            d_logits = ops.cast(self.mul(d_logits, factor), x.dtype)
            return self.input_grad(d_logits, weight), self.weight_grad(d_logits, x)
        d_logits, scaled = ops.cast(d_logits, x.dtype), ops.cast(self.mul(x, factor), x.dtype)
        return self.mul(self.input_grad(d_logits, weight), factor), self.weight_grad(d_logits, scaled)

    def bprop(self, x: Tensor, weight: Tensor, ids: Tensor, out: tuple, dout: tuple) -> tuple:
        """Training asks for no options."""
        scale = dout[0] * self.shards  # The ranks that share a token each get a share of its weight.
        # Waiting for `dout` keeps the compiler from merging a chunk's recomputation with the forward pass.
        x, weights = ops.depend(x, scale), self.cut(ops.depend(weight, scale))
        last = self.chunk_grads(0, x, weights[0], ids, out, scale)
        d_x, d_weights = last[0], last[1:]
        for index in range(1, len(self.sizes)):
            x = ops.depend(x, (d_x, last[1])[: 1 + self.is_trained])
            last = self.chunk_grads(index, x, weights[index], ids, out, scale)
            d_x, d_weights = _wide(d_x) + _wide(last[0]), (*d_weights, last[1])
        return ops.cast(d_x, x.dtype), self.join(d_weights), ops.zeros_like(ids)


def _wide(x: Tensor) -> Tensor:
    return ops.cast(x, ms.float32)


class _Result(Layer):
    def __init__(self, cell: Layer) -> None:
        super().__init__()
        self.cell = cell

    def construct(self, x: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
        return self.cell(x, weight, ids)[0]


class TokenLosses(Layer):
    """From the normed hidden states and a rank's labels to each token's loss and its logits for `options`.

    In training, the loss has the max-z term too.
    """

    def __init__(
        self,
        head: HeadSpec,
        ctx: BuildContext,
        options: Sequence[int] = (),
        is_repeat: bool = False,
        has_gap: bool = False,
    ) -> None:
        super().__init__()
        self.view, self.inputs = ctx.global_batch_view(), HeadInputs(head, ctx, is_repeat)
        tokens = ctx.global_micro_batch_size * ctx.seq_length
        repeated = np.tile(np.array(options, np.int32), (tokens, 1))
        self.options = ctx.constant(repeated, "tokens scores") if options else None
        self.concat = ctx.op(ops.Concat(1), "tokens scores, tokens scores")
        signature = "tokens hidden, vocab hidden, tokens scores -> tokens scores"
        cell = _Result(LinearCrossEntropy(head, ctx, len(options), has_gap))
        self.cross_entropy = ctx.local_map(cell, signature, (ctx.tokens, 1 + len(options) + has_gap), ms.float32)

    def construct(self, x: Tensor, labels: Tensor) -> Tensor:
        ids = ops.reshape(self.view(labels), (-1, 1))  # No chunk has the label of a token with no target.
        return self.cross_entropy(*self.inputs(x), ids if self.options is None else self.concat((ids, self.options)))


class WeightedSum(Layer):
    def __init__(self, ctx: BuildContext) -> None:
        super().__init__()
        self.view, self.mul = ctx.global_batch_view(), ctx.op(ops.Mul(), "tokens 1, tokens 1")
        self.total = ctx.reduce(ops.ReduceSum(), "tokens 1 ->")

    def construct(self, losses: Tensor, weights: Tensor) -> Tensor:
        return self.total(self.mul(losses, ops.reshape(self.view(weights), (-1, 1))))
