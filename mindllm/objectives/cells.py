"""The objectives' side of the graph."""

from collections.abc import Sequence

import numpy as np
from mindspore import Tensor, nn, ops

from mindllm.nn import Layer
from mindllm.nn.decoder import Decoder, MTPLayer
from mindllm.nn.loss import TokenLosses, WeightedSum
from mindllm.nn.norm import build_final_norm
from mindllm.runtime.context import BuildContext
from mindllm.spec.decoder import DecoderSpec, OutputSpec

Columns = dict[str, Tensor]


class Model(Layer):
    """The decoder, then an objective's cell. `names` are those of the inputs."""

    def __init__(self, spec: DecoderSpec, ctx: BuildContext, objective: nn.Cell, names: tuple[str, ...]) -> None:
        super().__init__()
        self.decoder, self.objective, self.names = Decoder(spec, ctx), objective, names
        for cell in objective.cells():
            ctx.assign_stage(cell, ctx.mesh.pp - 1)

    def construct(self, *inputs: Tensor) -> Tensor:
        batch = {self.names[index]: inputs[index] for index in range(len(inputs))}
        hidden_states, router_stats = self.decoder(
            batch["input_ids"], batch["position_ids"], batch["mask_input"], batch["dropout_seeds"], batch["segment_ids"]
        )
        return self.objective(hidden_states, router_stats, batch)


class Scored(Layer):
    """The final norm, each token's loss, and `total` of those and one more column."""

    def __init__(
        self,
        spec: OutputSpec,
        ctx: BuildContext,
        total: nn.Cell,
        column: str = "loss_weights",
        options: Sequence[int] = (),
        has_gap: bool = False,
    ) -> None:
        super().__init__()
        self.final_norm = build_final_norm(spec.norm, ctx, "")
        self.losses = TokenLosses(spec.head, ctx, options, has_gap=has_gap)
        self.total, self.column = total, column

    def construct(self, hidden_states: Tensor, router_stats: Tensor | None, batch: Columns) -> Tensor:
        return self.total(self.losses(self.final_norm(hidden_states), batch["labels"]), batch[self.column])


class LanguageModelLoss(Scored):
    def __init__(self, spec: DecoderSpec, ctx: BuildContext, is_count: Sequence[bool]) -> None:
        """`is_count` has an entry for each of the routers' statistics."""
        head, mtp = spec.output.head, spec.output.mtp
        super().__init__(spec.output, ctx, ctx.shareable(WeightedSum(ctx)))
        self.prefixes = tuple(f"mtp.{depth}." for depth in range(len(mtp)))
        layers, has_routers = [], any(block.has_router for block in spec.blocks)
        for layer, prefix in zip(mtp, self.prefixes, strict=True):
            layers.append(MTPLayer(layer, ctx, prefix, has_routers))
            has_routers |= layer.block.has_router
        self.mtp = nn.CellList(layers, auto_prefix=False)
        self.mtp_losses = nn.CellList([TokenLosses(head, ctx, is_repeat=True) for _ in mtp], auto_prefix=False)
        self.mtp_totals = nn.CellList([WeightedSum(ctx) for _ in mtp], auto_prefix=False)
        self.metrics = MetricsRow(ctx, 1 + len(mtp) + has_routers, is_count) if mtp or has_routers else None

    def construct(self, hidden_states: Tensor, router_stats: Tensor | None, batch: Columns) -> Tensor:
        x = self.final_norm(hidden_states)
        losses: tuple[Tensor, ...] = (self.total(self.losses(x, batch["labels"]), batch["loss_weights"]),)
        shared = (batch["position_ids"], batch["mask_input"], batch["dropout_seeds"], batch["segment_ids"])
        for depth, prefix in enumerate(self.prefixes):
            following = (batch[prefix + "input_ids"], batch[prefix + "position_ids"])
            x, router_stats = self.mtp[depth](x, router_stats, *shared, *following)
            each = self.mtp_losses[depth](x, batch[prefix + "labels"])
            losses += (self.mtp_totals[depth](each, batch[prefix + "loss_weights"]),)
        return losses[0] if self.metrics is None else self.metrics(losses, router_stats, batch["loss_weights"])


class MetricsRow(Layer):
    """The losses, then the routers' statistics. Counts are summed; the rest are weighted by each row's share.

    MindSpore shards axis 0 of a pipeline's output over dp, so they are returned as [1, N].
    """

    def __init__(self, ctx: BuildContext, operands: int, is_count: Sequence[bool]) -> None:
        super().__init__()
        self.view, self.by_sequence = ctx.global_batch_view(), (ctx.batch_size, ctx.seq_length)
        self.is_count = Tensor(np.array([is_count], np.float32)) if any(is_count) else None
        self.sum_over_seq = ctx.op(ops.ReduceSum(keep_dims=True), "batch seq")
        self.at_least = ctx.op(ops.Maximum(), "batch 1, 1 stats")
        self.weigh = ctx.op(ops.Mul(), "batch stats, batch stats")
        self.sum_over_batch = ctx.reduce(ops.ReduceSum(keep_dims=True), "batch stats -> 1 stats")
        self.concat = ctx.op(ops.Concat(1), ", ".join(["1 metrics"] * operands))

    def construct(self, losses: tuple[Tensor, ...], router_stats: Tensor | None, loss_weights: Tensor) -> Tensor:
        metrics = tuple(ops.reshape(loss, (1, 1)) for loss in losses)
        if router_stats is not None:
            shares = self.sum_over_seq(ops.reshape(self.view(loss_weights), self.by_sequence), 1)
            weights = shares if self.is_count is None else self.at_least(shares, self.is_count)
            metrics += (self.sum_over_batch(self.weigh(router_stats, weights), 0),)
        return self.concat(metrics)


class PlacedScores(Layer):
    """See `TokenScores`. It has no matrix product, which a 910A could not make in fp32."""

    def __init__(self, ctx: BuildContext) -> None:
        super().__init__()
        self.gather = ctx.move("tokens scores -> all_tokens scores")
        self.place = ctx.op(ops.Mul(), "1 all_tokens scores, micro_batches 1 1")

    def construct(self, scores: Tensor, place: Tensor) -> Tensor:
        return ops.reshape(self.place(ops.expand_dims(self.gather(scores), 0), ops.reshape(place, (-1, 1, 1))), (1, -1))


class PlacedStates(Layer):
    """See `HiddenStates`."""

    def __init__(self, ctx: BuildContext, hidden: int) -> None:
        super().__init__()
        self.rows = _PlacedRows(ctx, hidden)

    def construct(self, hidden_states: Tensor, router_stats: Tensor | None, batch: Columns) -> Tensor:
        return self.rows(hidden_states, batch["place"])


class _PlacedRows(Layer):
    def __init__(self, ctx: BuildContext, hidden: int) -> None:
        super().__init__()
        self.own, self.place = ctx.own_share(hidden), ctx.op(ops.Mul(), "1 rank_tokens, micro_batches 1")

    def construct(self, x: Tensor, place: Tensor) -> Tensor:
        return ops.reshape(self.place(self.own(x), ops.reshape(ops.cast(place, x.dtype), (-1, 1))), (1, -1))
