"""Linear layers and norms."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from mindllm.config.model import Lora
from mindllm.spec.cost import Cost, CostContext, OpCounts
from mindllm.spec.params import Dim, ParamSpec


@dataclass(frozen=True)
class NormSpec:
    kind: Literal["layer", "rms"]
    width: Dim
    eps: float

    def params(self, prefix: str) -> Iterator[ParamSpec]:
        yield ParamSpec.of(f"{prefix}gain", "gain", self.width)
        if self.kind == "layer":
            yield ParamSpec.of(f"{prefix}bias", "bias", self.width)

    def cost(self, c: CostContext, prefix: str, saves_output: bool = False, size: int | None = None) -> Cost:
        """Of the hidden states, unless it is of `size` other elements."""
        c.requires_grad |= c.params[f"{prefix}gain"].trained
        return c.cheap_kernel(self._kernel(c), size or c.hidden_states, size or c.hidden_states, saves_output)

    def final_cost(self, c: CostContext, prefix: str, saves_output: bool) -> Cost:
        """Before a head, where it is never recomputed."""
        c.requires_grad |= c.params[f"{prefix}final_norm.gain"].trained
        return c.kernel(self._kernel(c), c.hidden_states) + c.save(c.hidden_states * saves_output)

    def _kernel(self, c: CostContext) -> str:
        return "fused_rms_norm" if c.kernels.rms_norm else f"{self.kind}_norm"


@dataclass(frozen=True)
class LinearSpec:
    """Column-parallel if mp splits its outputs, and row-parallel if mp splits its inputs."""

    inputs: Dim
    outputs: Dim
    bias: bool = False
    lora: Lora | None = None

    def params(self, prefix: str) -> Iterator[ParamSpec]:
        yield ParamSpec.of(f"{prefix}weight", "matrix", self.outputs, self.inputs)
        if self.bias:
            yield ParamSpec.of(f"{prefix}bias", "bias", self.outputs)
        if self.lora:
            rank = Dim("rank", self.lora.rank)
            yield ParamSpec.of(f"{prefix}lora_a", "matrix", rank, self.inputs)
            yield ParamSpec.of(f"{prefix}lora_b", "zeros", self.outputs, rank)

    def saves_input(self, c: CostContext, prefix: str) -> bool:
        """Whether the gradient of its weight or its adapter needs the input."""
        return (self.lora is not None and not self.lora.dropout) or c.params[f"{prefix}weight"].trained

    def replicated_cost(self, c: CostContext, prefix: str, input_grad: bool) -> Cost:
        """Of a layer that mp does not split, without the sum of its input's gradients."""
        cost = c.matmul(f"{prefix}weight", c.sp_tokens, input_grad)
        return cost + self.adapter_and_bias_cost(c, prefix, input_grad, c.sp_tokens, c.sp_tokens)

    def row_parallel_cost(self, c: CostContext, prefix: str, recomputed: bool) -> Cost:
        input_grad, inputs = c.requires_grad, c.tokens * self.inputs.size // c.mesh.shards(self.inputs.axis)
        cost = c.matmul(f"{prefix}weight", c.tokens, input_grad) + c.reduce()
        extras = self.adapter_and_bias_cost(c, prefix, input_grad, c.tokens, c.sp_tokens)
        sums = c.summed(1 + bool(self.lora), inputs * input_grad)
        return (cost if recomputed else cost.never_recomputed()) + extras + sums

    def adapter_and_bias_cost(self, c: CostContext, prefix: str, input_grad: bool, before: int, after: int) -> Cost:
        """Sequence parallelism gives a rank `before` tokens of the input, but `after` tokens of the output."""
        cost, outputs = Cost(), after * c.params[f"{prefix}weight"].rows
        if self.lora:
            if self.lora.dropout:  # its output is saved for the adapter, even where its input needs no gradient
                inputs, dropout = (
                    before * self.inputs.size // c.mesh.shards(self.inputs.axis),
                    c.kernel_costs["dropout"],
                )
                forward = OpCounts(traffic=dropout.forward * inputs, launches=dropout.launches[0])
                saved = (c.itemsize + dropout.saved * input_grad) * inputs
                cost = Cost(forward + OpCounts(traffic=dropout.backward * inputs * input_grad), forward, saved, saved)
            cost += c.matmul(f"{prefix}lora_a", before, input_grad) + c.matmul(f"{prefix}lora_b", after, True)
            cost += c.kernel("add", outputs)
        if self.bias:
            trained = c.params[f"{prefix}bias"].trained
            c.requires_grad |= trained
            cost += c.kernel("bias" if trained else "frozen_bias", outputs)
        return cost


def fused_params(prefix: str, linears: Mapping[str, LinearSpec]) -> Iterator[ParamSpec]:
    """One weight, and one bias, for linear layers that read the same input. Each is stored under its own prefix."""
    for params in zip(*(linear.params(name) for name, linear in linears.items()), strict=True):
        kind = params[0].name.rpartition(".")[2]
        yield ParamSpec.concatenated(prefix + kind, [tensor for param in params for tensor in param.stored_as])


def column_parallel_saves_input(c: CostContext, linears: Mapping[str, LinearSpec]) -> bool:
    """Whether linear layers, by prefix, save the hidden states as they are before the all-gather."""
    if any(c.params[f"{prefix}weight"].trained for prefix in linears):
        return not c.sequence_parallel
    return any(linear.saves_input(c, prefix) for prefix, linear in linears.items())


def column_parallel_cost(c: CostContext, linears: Mapping[str, LinearSpec]) -> Cost:
    """Linear layers, by prefix, that share one all-gather of their input. An adapter reads it before that."""
    input_grad, width = c.requires_grad, next(iter(linears.values())).inputs.size
    cost = c.all_gather(c.itemsize, any(c.params[f"{prefix}weight"].trained for prefix in linears), width)
    for prefix, linear in linears.items():
        cost += c.matmul(f"{prefix}weight", c.tokens, input_grad)
        cost += linear.adapter_and_bias_cost(c, prefix, input_grad, c.sp_tokens, c.tokens)
    adapters = sum(linear.lora is not None for linear in linears.values())
    width *= input_grad
    if c.sequence_parallel:
        return cost + c.summed(len(linears), c.tokens * width) + c.summed(1 + adapters, c.sp_tokens * width)
    return cost + c.summed(len(linears) + adapters, c.tokens * width)
