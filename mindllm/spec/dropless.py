"""Dropless experts: every token reaches all the experts that it chooses."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from mindllm.mesh import Mesh
from mindllm.spec.cost import Cost, CostContext, OpCounts, ring
from mindllm.spec.mlp import MLPSpec
from mindllm.spec.params import Dim, ParamSpec, TensorSpec


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    hidden: Dim
    experts: int
    top_k: int
    score: Literal["softmax", "sigmoid"]
    normalize: bool
    scale: float
    groups: int
    top_groups: int
    has_bias: bool

    @property
    def limits_groups(self) -> bool:
        return self.top_groups < self.groups

    def params(self, prefix: str) -> Iterator[ParamSpec]:
        routes = Dim("routes", self.experts)
        yield ParamSpec.of(f"{prefix}weight", "matrix", routes, self.hidden)
        if self.has_bias:
            yield ParamSpec.of(f"{prefix}balancing_bias", "buffer", routes)

    def cost(self, c: CostContext, prefix: str) -> Cost:
        scores = c.sp_tokens * self.experts
        cost = c.kernel("router", c.hidden_states) + c.matmul(f"{prefix}weight", c.sp_tokens, c.requires_grad)
        cost += c.kernel("scores", scores) + c.kernel("group_limit", scores * self.limits_groups)
        return cost + c.kernel("one_hot", scores * self.top_k)


@dataclass(frozen=True, kw_only=True)
class DroplessMoESpec:
    """SwiGLU experts, which mp does not split, and beside them a dense layer of shared ones."""

    router: RouterSpec
    ffn: int
    shared: MLPSpec | None

    @property
    def filler_tokens(self) -> int:
        """Each rank adds so many tokens of zeros, so that no expert is left without one."""
        return math.ceil(self.router.experts / self.router.top_k)

    def params(self, prefix: str) -> Iterator[ParamSpec]:
        def of_experts(names: tuple[str, ...], *dims: Dim) -> ParamSpec:
            tensors = [
                [TensorSpec.of(f"{prefix}experts.{i}.{name}.weight", "matrix", *dims) for name in names]
                for i in range(self.router.experts)
            ]
            return ParamSpec.of_dropless_experts(f"{prefix}experts.{names[-1]}.weight", tensors)

        yield from self.router.params(f"{prefix}router.")
        yield of_experts(("gate", "up"), Dim("units", self.ffn), self.router.hidden)
        yield of_experts(("down",), self.router.hidden, Dim("units", self.ffn))
        if self.shared:
            yield from self.shared.params(f"{prefix}shared.")

    def sharded_dims(self) -> list[Dim]:
        return self.shared.sharded_dims() if self.shared else []

    def shrunk(self, mesh: Mesh) -> dict[str, int]:
        groups = 2 if self.router.limits_groups else 1
        sizes = {
            "expert_ffn": 8 * mesh.stage_size,
            "experts": math.lcm(2 * mesh.stage_size, 8),
            "ffn": 24 * mesh.stage_size,
        }
        return sizes | {"top_k": min(self.router.top_k, 3), "expert_groups": groups, "top_groups": 1}

    def saves_input(self, c: CostContext, prefix: str) -> bool:
        return bool(self.shared and self.shared.saves_input(c, f"{prefix}shared."))

    def cost(self, c: CostContext, prefix: str) -> Cost:
        """With evenly loaded experts."""
        input_grad = c.requires_grad
        cost = self.router.cost(c, f"{prefix}router.") + self._experts_cost(c, f"{prefix}experts.")
        if self.shared:
            cost += self.shared.cost(c, f"{prefix}shared.") + c.kernel("add", c.hidden_states).never_recomputed()
        return cost + c.summed(2 + bool(self.shared), c.hidden_states * input_grad)

    def _experts_cost(self, c: CostContext, prefix: str) -> Cost:
        w, ep, hidden = c.itemsize, c.mesh.ep, self.router.hidden.size
        rows = (c.sp_tokens + self.filler_tokens) * self.router.top_k
        routed, units = w * rows * hidden, rows * self.ffn  # bytes, and elements
        each, is_trained = rows // (self.router.experts // ep), c.params[f"{prefix}up.weight"].trained
        exchange = OpCounts(traffic=2 * routed * (ep > 1), launches=3 * (ep > 1), folded_ep=routed * ring(ep))
        permute = OpCounts(traffic=3 * routed // self.router.top_k + routed, launches=5)
        cost = c.passes(permute + exchange, permute + exchange, routed * is_trained, routed)
        cost += c.matmul(f"{prefix}up.weight", each, c.requires_grad)
        cost += c.kernel("fused_swiglu", units) + c.save(units * is_trained)
        cost += c.matmul(f"{prefix}down.weight", each, c.requires_grad)
        cost += c.passes(exchange, exchange + permute + OpCounts(traffic=routed), routed, 2 * routed)
        return cost + c.passes(permute, OpCounts()).never_recomputed()
