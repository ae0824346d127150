"""Dropless experts and their router. A token's route depends on that token alone, so no layout changes it."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindllm.nn import Layer
from mindllm.nn.grouped_experts import GroupedExperts
from mindllm.nn.masks import MASK_VALUE
from mindllm.nn.mlp import MLP
from mindllm.runtime._mindspore import SiLU, SumExt
from mindllm.runtime.context import BuildContext
from mindllm.spec.dropless import DroplessMoESpec, RouterSpec

_SCORES, _CHOICES = "sp_tokens routes", "sp_tokens choices routes"
_TINY = 1e-20  # beside a sum of sigmoids, as in DeepSeek's code


class Sum(Layer):
    """Over one axis. On a card `ReduceSum`, like `RealDiv`, takes CANN's older and slower way to launch."""

    def __init__(self, ctx: BuildContext, axes: str, keep_dims: bool = False) -> None:
        super().__init__()
        self.sum, self.keep_dims = ctx.op(SumExt(), axes), keep_dims

    def construct(self, x: Tensor, axis: int) -> Tensor:
        return self.sum(x, (axis,), self.keep_dims, None)


class MultiHot(Layer):
    """From each token's ids to a row with 1 at each of them."""

    def __init__(self, count: int, ctx: BuildContext) -> None:
        super().__init__()
        self.ids = Tensor(np.arange(count, dtype=np.int32).reshape(1, 1, -1))
        self.reshape, self.cast = ctx.op(ops.Reshape()), ctx.op(ops.Cast())
        self.equal, self.sum = ctx.op(ops.Equal(), f"{_CHOICES}, 1 1 routes"), Sum(ctx, _CHOICES)

    def construct(self, ids: Tensor) -> Tensor:
        return self.sum(self.cast(self.equal(self.reshape(ids, (*ids.shape, 1)), self.ids), ms.float32), 1)


class GroupLimit(Layer):
    """Rules out the experts of all but a token's best groups, which are those with the best two scores."""

    def __init__(self, spec: RouterSpec, ctx: BuildContext) -> None:
        super().__init__()
        self.groups, self.top_groups, by_group = spec.groups, spec.top_groups, "sp_tokens groups routes"
        self.reshape, self.multi_hot = ctx.op(ops.Reshape()), MultiHot(spec.groups, ctx)
        self.best_experts, self.sum = ctx.op(ops.TopK(), by_group), Sum(ctx, by_group)
        self.best_groups = ctx.op(ops.TopK(), "sp_tokens groups")
        self.plus, self.times = (ctx.op(op(), "sp_tokens groups, ") for op in (ops.Add, ops.Mul))
        self.add = ctx.op(ops.Add(), f"{by_group}, sp_tokens groups 1")

    def construct(self, scores: Tensor) -> Tensor:
        by_group = self.reshape(scores, (scores.shape[0], self.groups, -1))
        kept = self.multi_hot(self.best_groups(self.sum(self.best_experts(by_group, 2)[0], 2), self.top_groups)[1])
        penalty = self.reshape(self.times(self.plus(kept, -1.0), -MASK_VALUE), (*kept.shape, 1))
        return self.reshape(self.add(by_group, penalty), scores.shape)


class RouterStats(Layer):
    """[batch, 1 + experts]: each sequence's balance loss, and how many of its tokens chose each expert."""

    def __init__(self, spec: RouterSpec, ctx: BuildContext) -> None:
        super().__init__()
        pieces = ctx.mesh.shards("sp_tokens") // ctx.mesh.shards("batch")  # cp and sp cut each row so
        self.by_piece, self.by_row = (-1, ctx.seq_length // pieces, spec.experts), (-1, pieces, spec.experts)
        self.factor, self.multi_hot = float(spec.experts * spec.top_k), MultiHot(spec.experts, ctx)
        self.reshape, self.gather = ctx.op(ops.Reshape()), ctx.move(f"{_SCORES} -> batch routes")
        self.mask = ctx.op(ops.Mul(), f"{_SCORES}, sp_tokens 1")
        self.sum_piece = Sum(ctx, "sp_tokens seq routes")
        self.sum_pieces = Sum(ctx, "batch seq routes")
        self.sum = Sum(ctx, "batch routes", keep_dims=True)
        self.mul, self.div = (ctx.op(op(), "batch routes, batch routes") for op in (ops.Mul, ops.Div))
        self.times, self.at_least = (ctx.op(op(), "batch routes, ") for op in (ops.Mul, ops.Maximum))
        self.concat = ctx.op(ops.Concat(1), "batch stats, batch stats")

    def sum_by_row(self, x: Tensor, token_mask: Tensor) -> Tensor:
        pieces = self.sum_piece(self.reshape(self.mask(x, token_mask), self.by_piece), 1)
        return self.sum_pieces(self.reshape(self.gather(pieces), self.by_row), 1)

    def construct(self, probs: Tensor, ids: Tensor, token_mask: Tensor) -> Tensor:
        counts = self.sum_by_row(self.multi_hot(ids), token_mask)
        choices = self.at_least(self.sum(counts, 1), 1.0)
        weights = ops.stop_gradient(self.times(self.div(self.div(counts, choices), choices), self.factor))
        return self.concat((self.sum(self.mul(self.sum_by_row(probs, token_mask), weights), 1), counts))


class TopKRouter(Layer):
    """Each token's experts, their gates, and the statistics. The balancing bias sways the choice, but no gate."""

    def __init__(self, spec: RouterSpec, ctx: BuildContext, prefix: str) -> None:
        super().__init__()
        self.weight = ctx.parameters[f"{prefix}weight"]
        self.bias = ctx.parameters[f"{prefix}balancing_bias"] if spec.has_bias else None
        self.top_k, self.normalizes, self.scale = spec.top_k, spec.normalize, spec.scale
        self.is_softmax = spec.score == "softmax"
        self.cast = ctx.op(ops.Cast())
        self.score = ctx.op(ops.MatMul(transpose_b=True), "sp_tokens hidden, routes hidden")
        self.activation = ctx.op(ops.Softmax() if self.is_softmax else ops.Sigmoid(), _SCORES)
        self.add_bias, self.best = ctx.op(ops.Add(), f"{_SCORES}, routes"), ctx.op(ops.TopK(), _SCORES)
        self.group_limit = GroupLimit(spec, ctx) if spec.limits_groups else None
        self.pick = ctx.op(ops.GatherD(), f"{_SCORES}, sp_tokens choices")
        self.sum = Sum(ctx, _SCORES, keep_dims=True)
        self.plus, self.times = (ctx.op(op(), f"{_SCORES}, ") for op in (ops.Add, ops.Mul))
        self.div, self.mul = (ctx.op(op(), f"{_SCORES}, sp_tokens 1") for op in (ops.Div, ops.Mul))
        self.stats = RouterStats(spec, ctx)

    def normalized(self, scores: Tensor) -> Tensor:
        return self.div(scores, self.plus(self.sum(scores, 1), _TINY))

    def construct(self, x: Tensor, token_mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores = self.activation(self.score(self.cast(x, ms.float32), ops.cast(self.weight, ms.float32)))
        ranked = ops.stop_gradient(scores)
        if self.bias is not None:
            ranked = self.add_bias(ranked, self.bias)
        if self.group_limit is not None:
            ranked = self.group_limit(ranked)
        ids = ops.stop_gradient(self.best(ranked, self.top_k)[1])
        gates = self.pick(scores, 1, ids)
        gates = self.mul(self.normalized(gates) if self.normalizes else gates, self.times(token_mask, self.scale))
        return ids, gates, self.stats(scores if self.is_softmax else self.normalized(scores), ids, token_mask)


class AllExperts(Layer):
    """The plain form, for a CPU: every expert computes every token, and those not chosen have a gate of 0."""

    def __init__(self, spec: DroplessMoESpec, ctx: BuildContext) -> None:
        super().__init__()
        self.ids = Tensor(np.arange(spec.router.experts, dtype=np.int32).reshape(-1, 1, 1))
        self.product, self.mul = ops.BatchMatMul(), ctx.op(ops.Mul())
        self.halve, self.silu = ops.Split(2, 2), SiLU()

    def construct(self, x: Tensor, gates: Tensor, ids: Tensor, up: Tensor, down: Tensor) -> Tensor:
        gates = ops.reduce_sum(self.mul(ops.cast(ops.equal(ids, self.ids), gates.dtype), gates), 2)  # [experts, tokens]
        gate, units = self.halve(self.product(ops.tile(x, (up.shape[0], 1, 1)), up))
        units = self.mul(self.silu(gate) * units, ops.cast(ops.expand_dims(gates, 2), x.dtype))
        return ops.reduce_sum(self.product(units, down), 0)


class DroplessMoE(Layer):
    def __init__(self, spec: DroplessMoESpec, ctx: BuildContext, prefix: str) -> None:
        super().__init__()
        self.router, self.split = TopKRouter(spec.router, ctx, f"{prefix}router."), ctx.move("tokens 1 -> sp_tokens 1")
        self.up, self.down = (ctx.parameters[f"{prefix}experts.{name}.weight"] for name in ("up", "down"))
        is_trained = self.up.requires_grad or self.down.requires_grad
        routed = "sp_tokens hidden, sp_tokens choices, sp_tokens choices"
        self.experts = ctx.local_map(
            GroupedExperts(spec, ctx, is_trained) if ctx.kernels.grouped_matmul else AllExperts(spec, ctx),
            f"{routed}, dropless_experts hidden units, dropless_experts units hidden -> sp_tokens hidden",
            (ctx.tokens, spec.router.hidden.size),
            ctx.dtype,
        )
        self.shared = MLP(spec.shared, ctx, f"{prefix}shared.") if spec.shared else None
        self.add = ctx.op(ops.Add(), "sp_tokens hidden, sp_tokens hidden")

    def construct(self, x: Tensor, dropout_seeds: Tensor, token_mask: Tensor) -> tuple[Tensor, tuple[Tensor]]:
        ids, gates, router_stats = self.router(x, self.split(ops.reshape(token_mask, (-1, 1))))
        y = self.experts(x, gates, ids, self.up, self.down)
        return y if self.shared is None else self.add(y, self.shared(x, dropout_seeds, None)[0]), (router_stats,)
