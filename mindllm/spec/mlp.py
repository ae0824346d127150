"""The feed-forward layers: dense, and a mixture of experts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from mindllm.mesh import Mesh
from mindllm.spec.cost import Cost, CostContext, OpCounts, ring
from mindllm.spec.linear import LinearSpec, column_parallel_cost, column_parallel_saves_input, fused_params
from mindllm.spec.params import Dim, ParamSpec, Role, TensorSpec


@dataclass(frozen=True, kw_only=True)
class MLPSpec:
    activation: Literal["gelu", "swiglu"]
    gate: LinearSpec | None
    up: LinearSpec
    down: LinearSpec

    @property
    def separate_gate(self) -> LinearSpec | None:
        """Gate and up are one parameter, under the name of up, unless an adapter must add to one of them."""
        return self.gate if self.gate and (self.gate.lora or self.up.lora) else None

    def params(self, prefix: str) -> Iterator[ParamSpec]:
        if self.gate and not self.separate_gate:
            yield from fused_params(f"{prefix}up.", {f"{prefix}gate.": self.gate, f"{prefix}up.": self.up})
        else:
            for name, linear in self._column_parallel(prefix).items():
                yield from linear.params(name)
        yield from self.down.params(f"{prefix}down.")

    def sharded_dims(self) -> list[Dim]:
        return [self.up.outputs]

    def shrunk(self, mesh: Mesh) -> dict[str, int]:
        return {"ffn": 24 * mesh.stage_size}

    def saves_input(self, c: CostContext, prefix: str) -> bool:
        return column_parallel_saves_input(c, self._column_parallel(prefix))

    def cost(self, c: CostContext, prefix: str) -> Cost:
        units = c.tokens * self.up.outputs.size // c.mesh.shards("mlp")
        cost = column_parallel_cost(c, self._column_parallel(prefix))
        is_saved = self.down.saves_input(c, f"{prefix}down.")
        if self.activation == "gelu":
            activation = c.cheap_kernel("gelu", units, units, is_saved or c.requires_grad)
        else:
            kernel = "gate" if self.separate_gate else "fused_swiglu" if c.kernels.swiglu else "swiglu"
            activation = c.cheap_kernel(kernel, units, 2 * units, is_saved)
            if kernel == "fused_swiglu" and not is_saved:
                activation = activation.never_recomputed()
        return cost + activation + self.down.row_parallel_cost(c, f"{prefix}down.", recomputed=False)

    def _column_parallel(self, prefix: str) -> dict[str, LinearSpec]:
        gate = self.separate_gate
        return ({f"{prefix}gate.": gate} if gate else {}) | {f"{prefix}up.": self.up}


@dataclass(frozen=True, kw_only=True)
class MoESpec:
    """GELU experts with a capacity. As in GPT-MoE, an expert has no second bias."""

    hidden: Dim
    ffn: Dim
    experts: int
    top_k: int
    capacity_factor: float

    def params(self, prefix: str) -> Iterator[ParamSpec]:
        def of_experts(name: str, role: Role, *dims: Dim) -> ParamSpec:
            tensors = [TensorSpec.of(f"{prefix}experts.{i}.{name}", role, *dims) for i in range(self.experts)]
            return ParamSpec.of_experts(f"{prefix}experts.{name}", tensors)

        yield ParamSpec.of(f"{prefix}router.weight", "matrix", Dim("routes", self.experts), self.hidden)
        yield of_experts("up.weight", "matrix", self.ffn, self.hidden)
        yield of_experts("up.bias", "bias", self.ffn)
        yield of_experts("down.weight", "matrix", self.hidden, self.ffn)

    def sharded_dims(self) -> list[Dim]:
        return [self.ffn]

    def shrunk(self, mesh: Mesh) -> dict[str, int]:
        return {"ffn": 24 * mesh.stage_size, "experts": min(self.experts, 2 * mesh.dp) // mesh.ep * mesh.ep}

    def saves_input(self, c: CostContext, prefix: str) -> bool:
        return False  # the router's own copy is counted with it

    def cost(self, c: CostContext, prefix: str) -> Cost:
        mp, ep, batch_size, seq_length = c.mesh.mp, c.mesh.ep, c.run.micro_batch_size, c.run.seq_length
        capacity = math.ceil(min(self.capacity_factor * self.top_k / self.experts, 1) * seq_length)
        slots, expert_slots = batch_size * self.experts * capacity, batch_size * ep * capacity
        routed, units = slots * self.hidden.size, slots * self.ffn.size // c.mesh.shards("mlp")

        router, itemsize = ("narrow_router", c.itemsize) if c.kernels.narrow_router else ("router", 4)
        cost = c.all_gather(c.itemsize, saved=False)
        cost += c.kernel(router, c.hidden_states) + c.all_gather(itemsize, saved=True)
        cost += c.matmul(f"{prefix}router.weight", c.tokens, c.requires_grad)
        cost += c.kernel("queue", slots * seq_length) + c.kernel("dispatch", routed)
        cost += c.collective(OpCounts(ep=2 * c.itemsize * routed * ring(ep)))
        cost += c.matmul(f"{prefix}experts.up.weight", expert_slots, c.requires_grad) + c.kernel("bias", units)
        cost += c.cheap_kernel("gelu", units, units, c.requires_grad)
        down = c.matmul(f"{prefix}experts.down.weight", expert_slots, c.requires_grad)
        down += c.collective(OpCounts(mp=2 * c.itemsize * routed * ring(mp)))
        cost += down.never_recomputed() if mp > 1 else down
        return cost + c.kernel("combine", self.top_k * c.gathered) + c.kernel("copy", c.gathered)
