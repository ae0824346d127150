"""Dropless experts as a card runs them. These cells see one rank's tokens and experts."""

import math
from functools import partial

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, ops

from mindllm.nn import Layer
from mindllm.runtime._mindspore import (
    GroupedMatmul,
    MoeTokenPermute,
    MoeTokenPermuteGrad,
    MoeTokenUnpermute,
    MoeTokenUnpermuteGrad,
    Swiglu,
    SwigluGrad,
    TransposeView,
)
from mindllm.runtime.context import BuildContext
from mindllm.runtime.groups import collective
from mindllm.spec.dropless import DroplessMoESpec

Tensors = tuple[Tensor, ...]

ONE_TENSOR, BY_ROWS, BY_INNER_AXIS = 3, 0, 2  # GroupedMatmul's split_item, and its group types


class LocalDispatcher(Layer):
    """For a rank that holds every expert."""

    def plan(self, counts: Tensor) -> tuple[Tensor, Tensors]:
        """From the rows that this rank has for each expert: those that each of its own experts gets, and the route."""
        return counts, ()

    def dispatch(self, rows: Tensor, route: Tensors) -> tuple[Tensor, Tensors]:
        """Takes rows in their experts' order to their experts. Also gives the way back."""
        return rows, ()

    def combine(self, rows: Tensor, way_back: Tensors) -> Tensor:
        return rows


class AllToAllDispatcher(LocalDispatcher):
    """The lengths of the parts must come to the host, so each pass waits for the card here."""

    def __init__(self, spec: DroplessMoESpec, ctx: BuildContext) -> None:
        super().__init__()
        self.ep, self.hidden, ranks = ctx.mesh.ep, spec.router.hidden.size, ctx.mesh.group("folded_ep", ctx.rank)
        self.swap_counts = collective(partial(ops.AlltoAll, self.ep, 0, 0), "experts", ranks)
        self.send, self.send_back = (
            collective(partial(ops.AlltoAllV, block_size=self.hidden), "experts", ranks) for _ in range(2)
        )
        self.own_experts = Tensor(np.tile(np.arange(spec.router.experts // self.ep, dtype=np.int32), self.ep))
        self.to_host, self.permute, self.unpermute = ops.MoveTo(), MoeTokenPermute(), MoeTokenUnpermute()

    def rows_by_rank(self, counts: Tensor) -> Tensor:
        return self.to_host(ops.cast(mint.sum(counts, 1), ms.int64), "CPU", True)

    def plan(self, counts: Tensor) -> tuple[Tensor, Tensors]:
        leaving = ops.reshape(counts, (self.ep, -1))
        arriving = self.swap_counts(leaving)
        experts = mint.repeat_interleave(self.own_experts, ops.cast(ops.reshape(arriving, (-1,)), ms.int64))
        return mint.sum(arriving, 0), (self.rows_by_rank(leaving), self.rows_by_rank(arriving), experts)

    def dispatch(self, rows: Tensor, route: Tensors) -> tuple[Tensor, Tensors]:
        leaving, arriving, experts = route
        rows = ops.reshape(self.send(ops.reshape(rows, (-1,)), leaving, arriving), (-1, self.hidden))
        rows, places = self.permute(rows, experts)
        rows = ops.reshape(rows, (-1, self.hidden))  # The compiler has lost track of the width.
        return rows, (leaving, arriving, places)

    def combine(self, rows: Tensor, way_back: Tensors) -> Tensor:
        leaving, arriving, places = way_back
        return self.send_back(ops.reshape(self.unpermute(rows, places), (-1,)), arriving, leaving)


class RoutedProducts(Layer):
    """Sorts the tokens by expert, sends them there, and sums what comes back.

    MindSpore cannot recompute inside a rank's own code, so the gradient is written out, and does that itself.
    """

    def __init__(self, spec: DroplessMoESpec, ctx: BuildContext, is_trained: bool) -> None:
        super().__init__()
        self.is_trained = is_trained
        self.top_k, self.experts, self.recomputes = spec.router.top_k, spec.router.experts, ctx.recomputes
        self.dispatcher = AllToAllDispatcher(spec, ctx) if ctx.mesh.ep > 1 else LocalDispatcher()
        self.permute, self.permute_grad = MoeTokenPermute(), MoeTokenPermuteGrad()
        self.unpermute, self.unpermute_grad = MoeTokenUnpermute(), MoeTokenUnpermuteGrad()
        self.swiglu, self.swiglu_grad, self.count = Swiglu(), SwigluGrad(), ops.UnsortedSegmentSum()
        self.by_rows, self.by_inner_axis = (GroupedMatmul(ONE_TENSOR, kind) for kind in (BY_ROWS, BY_INNER_AXIS))
        # The kernel takes a transposed operand as a view. In a `Morph`, MindSpore allows views only in `bprop`.
        self.transposed = TransposeView()

    def product(self, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        return self.by_rows([x], [weights], None, None, None, None, None, ends)[0]

    def weight_grad(self, dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
        return self.by_inner_axis([self.transposed(x, 0, 1)], [dy], None, None, None, None, None, ends)[0]

    def plan(self, ids: Tensor) -> tuple[Tensor, Tensors]:
        counts = self.count(ops.ones(ids.shape, ms.float32), ids, self.experts)
        own_counts, route = self.dispatcher.plan(counts)
        return ops.cast(ops.cumsum(own_counts, 0), ms.int64), route

    def through_experts(
        self, x: Tensor, ids: Tensor, up: Tensor, down: Tensor, ends: Tensor, route: Tensors
    ) -> Tensors:
        sent, places = self.permute(x, ids)
        rows, way_back = self.dispatcher.dispatch(sent, route)
        wide = self.product(rows, up, ends)
        units = self.swiglu(wide, -1)
        outputs = self.dispatcher.combine(self.product(units, down, ends), way_back)
        return ops.reshape(outputs, sent.shape), places, rows, wide, units

    def construct(self, x: Tensor, gates: Tensor, ids: Tensor, up: Tensor, down: Tensor) -> tuple:
        """The result, and then what the gradient needs."""
        ends, route = self.plan(ids)
        saved = self.through_experts(x, ids, up, down, ends, route)
        return self.unpermute(saved[0], saved[1], gates), ends, route, () if self.recomputes else saved

    def bprop(self, x: Tensor, gates: Tensor, ids: Tensor, up: Tensor, down: Tensor, out: tuple, dout: tuple) -> tuple:
        _, ends, route, saved = out
        if self.recomputes:  # Waiting for `dout` keeps the compiler from merging this with the forward pass.
            saved = self.through_experts(ops.depend(x, dout[0]), ids, up, down, ends, route)
        outputs, places, rows, wide, units = saved
        d_sent, d_gates = self.unpermute_grad(outputs, dout[0], places, gates)
        d_outputs, way_back = self.dispatcher.dispatch(d_sent, route)
        d_wide = self.swiglu_grad(self.product(d_outputs, self.transposed(down, 1, 2), ends), wide, -1)
        d_rows = self.dispatcher.combine(self.product(d_wide, self.transposed(up, 1, 2), ends), way_back)
        d_x = self.permute_grad(ops.reshape(d_rows, d_sent.shape), places, self.top_k)
        if not self.is_trained:  # The views below would stay in the graph, and keep their operands alive.
            return d_x, d_gates, ops.zeros_like(ids), ops.zeros_like(up), ops.zeros_like(down)
        d_up, d_down = self.weight_grad(d_wide, rows, ends), self.weight_grad(d_outputs, units, ends)
        return d_x, d_gates, ops.zeros_like(ids), d_up, d_down


class GroupedExperts(Layer):
    """Adds tokens of zeros, which go to the experts in turn: CANN does not promise to take an empty group, or no rows.

    Choices with a gate of 0 go in turn too, as padding would crowd a few experts. No operator here is recomputed,
    which MindSpore cannot compile next to a cell with its own `bprop`.
    """

    def __init__(self, spec: DroplessMoESpec, ctx: BuildContext, is_trained: bool) -> None:
        super().__init__()
        router, tokens = spec.router, ctx.global_micro_batch_size * ctx.seq_length // ctx.mesh.shards("sp_tokens")
        # Without a gradient, it is enough that each rank gets a row. Decoding then reads few experts' weights.
        stride = 1 if ctx.mode == "train" else router.experts // ctx.mesh.ep
        fillers = math.ceil(spec.filler_tokens / stride)
        in_turn = np.arange((tokens + fillers) * router.top_k, dtype=np.int32) * stride % router.experts
        self.in_turn, self.filler_ids = map(Tensor, np.split(in_turn.reshape(-1, router.top_k), [tokens]))
        self.filler_x, self.filler_gates = (
            Tensor(np.zeros((fillers, width)), ctx.dtype) for width in (router.hidden.size, router.top_k)
        )
        self.products, self.cut = RoutedProducts(spec, ctx, is_trained), ops.StridedSlice()

    def construct(self, x: Tensor, gates: Tensor, ids: Tensor, up: Tensor, down: Tensor) -> Tensor:
        ids = ops.concat((ops.select(ops.greater(gates, 0.0), ids, self.in_turn), self.filler_ids))
        gates = ops.concat((ops.cast(gates, x.dtype), self.filler_gates))
        y = self.products(ops.concat((x, self.filler_x)), gates, ids, up, down)[0]
        return self.cut(y, (0, 0), x.shape, (1, 1))
