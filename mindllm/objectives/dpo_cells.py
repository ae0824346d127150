"""DPO's side of the graph."""

from collections.abc import Sequence
from dataclasses import replace

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindllm.config.training import DpoConfig
from mindllm.data.types import most_pairs
from mindllm.nn import Layer
from mindllm.nn.loss import WeightedSum
from mindllm.objectives.cells import Columns, MetricsRow, Scored
from mindllm.runtime._mindspore import Muls, split_with_sizes
from mindllm.runtime.context import BuildContext
from mindllm.spec.decoder import DecoderSpec


class DPOLoss(Scored):
    def __init__(self, spec: DecoderSpec, ctx: BuildContext, settings: DpoConfig, is_count: Sequence[bool]) -> None:
        output = replace(spec.output, head=replace(spec.output.head, z_loss=0))  # It would enter the rewards.
        super().__init__(output, ctx, ctx.shareable(WeightedSum(ctx)))
        self.rewards, self.means = Rewards(ctx, settings.beta), PairMeans(ctx, settings.label_smoothing)
        self.metrics = MetricsRow(ctx, 5 + bool(is_count), is_count)

    def construct(self, hidden_states: Tensor, router_stats: Tensor | None, batch: Columns) -> Tensor:
        losses, weights = self.losses(self.final_norm(hidden_states), batch["labels"]), batch["loss_weights"]
        chosen, rejected = self.rewards(losses, batch["reference_logps"], batch["reply_ids"])
        means = self.means(chosen, rejected, batch["pair_weights"])
        return self.metrics((*means, self.total(losses, weights)), router_stats, weights)


class Rewards(Layer):
    """beta x log(policy / reference) of each chosen and each rejected reply, as [dp, pairs of a micro-batch].

    The reference is taken off token by token, as a long reply's own sum would lose the difference in its rounding.
    """

    def __init__(self, ctx: BuildContext, beta: float) -> None:
        super().__init__()
        pairs, ranks = ctx.micro_batch_size * most_pairs(ctx.seq_length), ctx.size("batch", ctx.mesh.dp)
        self.view, self.factor = ctx.global_batch_view(), -beta
        self.sizes, self.by_piece = (pairs, pairs, 1), (ranks, ctx.mesh.cp, -1)
        self.add = ctx.op(ops.Add(), "tokens 1, tokens 1")
        shape, signature = (ranks * ctx.mesh.cp, sum(self.sizes)), "tokens 1, tokens 1 -> cp_batch replies"
        self.sums = ctx.local_map(_Caller(SegmentSums(sum(self.sizes))), signature, shape, ms.float32)
        self.over_pieces = ctx.op(ops.ReduceSum(), "batch pieces replies")
        self.scale, self.split = ctx.op(Muls(), "batch replies"), ctx.op(split_with_sizes(), "batch replies")

    def construct(self, losses: Tensor, reference_logps: Tensor, reply_ids: Tensor) -> tuple[Tensor, Tensor]:
        differences = self.add(losses, ops.reshape(self.view(reference_logps), (-1, 1)))
        pieces = self.sums(differences, ops.reshape(self.view(reply_ids), (-1, 1)))
        sums = self.over_pieces(ops.reshape(pieces, self.by_piece), 1)
        return self.split(self.scale(sums, self.factor), self.sizes, 1)[:2]


class SegmentSums(Layer):
    """Of one rank's tokens, as [1, count]."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count, self.sum, self.gather = count, ops.UnsortedSegmentSum(), ops.Gather()

    def construct(self, values: Tensor, ids: Tensor) -> Tensor:
        return ops.reshape(self.sum(values, ops.reshape(ids, (-1,)), self.count), (1, -1))

    def bprop(self, values: Tensor, ids: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor, Tensor]:
        return self.gather(ops.reshape(dout, (-1,)), ids, 0), ops.zeros_like(ids)


class _Caller(Layer):
    """`local_map` takes a cell's `construct` alone, so one with a `bprop` goes inside another."""

    def __init__(self, cell: Layer) -> None:
        super().__init__()
        self.cell = cell

    def construct(self, values: Tensor, ids: Tensor) -> Tensor:
        return self.cell(values, ids)


class PairMeans(Layer):
    """The loss, the two rewards and the accuracy, each weighted by the pairs' shares of the global batch."""

    def __init__(self, ctx: BuildContext, label_smoothing: float) -> None:
        super().__init__()
        one, two = "batch replies", "batch replies, batch replies"
        self.view, self.label_smoothing = ctx.global_batch_view(), label_smoothing
        self.zero = Tensor(np.array(0, np.float32))
        self.add, self.sub, self.mul, self.greater = (
            ctx.op(op(), two) for op in (ops.Add, ops.Sub, ops.Mul, ops.Greater)
        )
        self.exp, self.log, self.scale = (ctx.op(op(), one) for op in (ops.Exp, ops.Log, Muls))
        self.at_most = ctx.op(ops.Minimum(), f"{one}, ")
        self.total = ctx.reduce(ops.ReduceSum(), f"{one} ->")

    def construct(self, chosen: Tensor, rejected: Tensor, pair_weights: Tensor) -> tuple[Tensor, ...]:
        margins, weights = self.sub(chosen, rejected), self.view(pair_weights)
        # -log sigmoid, as a log-sum-exp. Through `relu` and `abs`, the first step's margin of 0 would get no gradient.
        shift = ops.stop_gradient(self.at_most(margins, self.zero))
        losses = self.sub(self.log(self.add(self.exp(shift), self.exp(self.sub(shift, margins)))), shift)
        if self.label_smoothing:  # The other label's loss is this one's and the margin.
            losses = self.add(losses, self.scale(margins, self.label_smoothing))
        is_right = ops.cast(self.greater(chosen, rejected), ms.float32)
        return tuple(self.total(self.mul(values, weights)) for values in (losses, chosen, rejected, is_right))
