"""Causal self-attention with grouped keys and values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mindllm.config.model import RopeScaling
from mindllm.mesh import Mesh
from mindllm.spec.cost import Cost, CostContext, OpCounts, ring
from mindllm.spec.linear import LinearSpec, NormSpec, column_parallel_cost, column_parallel_saves_input, fused_params
from mindllm.spec.params import Dim, ParamSpec

_FLASH_STATISTICS = 64  # bytes for each token and head: eight copies of a maximum and a sum


@dataclass(frozen=True)
class RopeSpec:
    head_dim: int  # as much of a head as it turns
    theta: float
    scaling: RopeScaling | None
    positions: int  # past which dynamic scaling starts

    @property
    def is_dynamic(self) -> bool:
        return self.scaling is not None and self.scaling.kind == "dynamic"

    def yarn_mscale(self, weight: float | None) -> float:
        """By how much YaRN lengthens queries and keys."""
        return 1 + weight * math.log(self.scaling.factor) / 10 if self.scaling and weight else 1.0

    def cost(self, c: CostContext, size: int) -> Cost:
        return c.kernel("fused_rope" if c.kernels.rope else "rope", size)


@dataclass(frozen=True, kw_only=True)
class CoreAttentionSpec:
    """What every kind of attention does once it has its queries, keys and values."""

    heads: int
    kv_heads: int
    head_dim: int  # of queries and keys
    value_dim: int
    scale: float
    window: int  # the tokens that a query sees, or 0 for all
    output: LinearSpec
    rope: RopeSpec | None
    alibi: bool
    dropout: float

    def sharded_dims(self) -> list[Dim]:
        return [Dim("heads", self.heads), Dim("kv_heads", self.kv_heads)]

    def slides_within(self, length: int) -> bool:
        return 0 < self.window < length

    def core_cost(self, c: CostContext, prefix: str) -> Cost:
        """With the output layer."""
        heads = self._local_heads(c)
        queries, mixed = c.tokens * heads * self.head_dim, c.tokens * heads * self.value_dim
        own = (queries + mixed) * self.kv_heads // self.heads
        keys_and_values = own * c.mesh.cp_gather
        operands = queries + keys_and_values + mixed
        scoring, mixing = (2 * size * c.run.seq_length for size in (queries, mixed))  # FLOPs
        if c.kernels.flash_attention:
            saved = c.itemsize * operands + _FLASH_STATISTICS * c.tokens * heads
            gradients = c.itemsize * (operands + self._bias_size(c))  # the kernel makes the bias's too
            forward = OpCounts(attention=scoring + mixing, launches=1)
            backward = OpCounts(attention=3 * scoring + 2 * mixing, launches=1)
            cost = c.passes(forward, backward, saved, gradients)
        else:
            flops = OpCounts(scoring + mixing, launches=2)
            core = c.kernel("scale", queries) + c.kernel("copy", operands)
            core += c.passes(flops, flops * 2, c.itemsize * (queries + keys_and_values))
            core += self._softmax_cost(c)
            core += c.save(mixed * self.output.saves_input(c, f"{prefix}output."))
            cost = c.recomputed("selective", core, queries + keys_and_values)
        cost += self._whole_rows_cost(c, queries + own + mixed, own)
        if c.mesh.cp_ulysses > 1:  # what comes back is a copy of the result
            cost += c.save(mixed * self.output.saves_input(c, f"{prefix}output."))
        return cost + self.output.row_parallel_cost(c, f"{prefix}output.", recomputed=c.mesh.mp == 1)

    def _whole_rows_cost(self, c: CostContext, exchanged: int, keys_and_values: int) -> Cost:
        """Context parallelism's all-to-alls, and its all-gather."""
        ulysses, gather = c.mesh.cp_ulysses, c.mesh.cp_gather
        sent = OpCounts(cp_ulysses=exchanged * ring(ulysses), cp_gather=keys_and_values * (gather - 1))
        return c.collective(sent * c.itemsize) + c.kernel("exchange", exchanged * (ulysses > 1))

    def mask_cost(self, c: CostContext) -> Cost:
        """Of the mask and the bias, which a stage makes once for all its blocks."""
        form = "flash" if c.kernels.flash_attention else "plain"
        cost, entries, bias = Cost(), c.run.micro_batch_size * c.run.seq_length**2, self._bias_size(c)
        if c.run.has_dense_mask:
            cost = c.kernel(f"mask_from_{c.run.mask}", entries) + c.kernel(f"{form}_mask", entries)
        if c.kernels.bounded_alibi:
            return (
                cost
                + c.kernel("bounded_distances", c.run.alibi_rows * c.run.seq_length)
                + c.kernel("bounded_alibi", bias)
            )
        return cost + c.kernel(f"{form}_alibi", bias)

    def _softmax_cost(self, c: CostContext) -> Cost:
        mask = c.run.micro_batch_size * c.run.seq_length**2
        scores = mask * self._local_heads(c) // c.mesh.cp
        cost = c.passes(OpCounts(traffic=4 * mask), OpCounts())
        if self.alibi:
            cost += c.passes(OpCounts(traffic=8 * scores + 4 * self._bias_size(c), launches=1), OpCounts())
        cost += c.kernel("softmax", scores) + c.dropout(self.dropout, scores)
        return cost + c.save(scores * (c.requires_grad and (c.itemsize < 4 or self.dropout > 0)))

    def _local_heads(self, c: CostContext) -> int:
        return self.heads // c.mesh.shards("heads")

    def _bias_size(self, c: CostContext) -> int:
        return self.heads // c.mesh.shards("cp_heads") * c.run.alibi_rows * c.run.seq_length if self.alibi else 0


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(CoreAttentionSpec):
    query: LinearSpec
    key: LinearSpec
    value: LinearSpec
    qk_norm: NormSpec | None
    fuses_qkv: bool  # into one parameter

    def params(self, prefix: str) -> Iterator[ParamSpec]:
        if self.fuses_qkv:
            yield from fused_params(f"{prefix}qkv.", self._linears(prefix))
        else:
            yield from (param for name, linear in self._linears(prefix).items() for param in linear.params(name))
        yield from self.output.params(f"{prefix}output.")
        if self.qk_norm:
            yield from self.qk_norm.params(f"{prefix}query_norm.")
            yield from self.qk_norm.params(f"{prefix}key_norm.")

    def shrunk(self, mesh: Mesh) -> dict[str, int]:
        is_power_of_two = self.heads.bit_count() == 1  # ALiBi's slopes follow another rule otherwise
        each = 1 if mesh.cp_gather > 1 else 2 if is_power_of_two else 3  # heads that run out stay so
        kv_heads = mesh.shards("cp_kv_heads") * each
        heads = kv_heads * min(self.heads // self.kv_heads, 2)
        head_dim = 16 if self.query.outputs.size == self.query.inputs.size else 32
        return {"heads": heads, "kv_heads": kv_heads, "hidden": heads * 16, "head_dim": head_dim}

    def cache(self, prefix: str, mesh: Mesh, batch_size: int, length: int) -> Iterator[ParamSpec]:
        """In the form that attention multiplies: to reshape or transpose a cache would copy it for each token."""
        shape, axes = (batch_size, self.kv_heads, length, self.head_dim), ("batch", "kv_heads", "keys", "head_dim")
        return (ParamSpec(f"{prefix}cached_{kind}", shape, axes, stored_as=()) for kind in ("keys", "values"))

    def saves_input(self, c: CostContext, prefix: str) -> bool:
        return column_parallel_saves_input(c, self._qkv(prefix))

    def cost(self, c: CostContext, prefix: str) -> Cost:
        queries = c.tokens * self._local_heads(c) * self.head_dim
        keys = queries * self.kv_heads // self.heads
        cost = column_parallel_cost(c, self._qkv(prefix))
        cost += c.kernel("copy", (queries + 2 * keys) * self.fuses_qkv)
        if self.qk_norm:
            cost += self.qk_norm.cost(c, f"{prefix}query_norm.", size=queries)
            cost += self.qk_norm.cost(c, f"{prefix}key_norm.", size=keys)
        if self.rope:
            for size in (queries, keys):
                cost += self.rope.cost(c, size * self.rope.head_dim // self.head_dim)
            cost += c.kernel("partial_rope", (queries + keys) * (self.rope.head_dim < self.head_dim))
        return cost + self.core_cost(c, prefix)

    def _qkv(self, prefix: str) -> dict[str, LinearSpec]:
        return {f"{prefix}qkv.": self.query} if self.fuses_qkv else self._linears(prefix)

    def _linears(self, prefix: str) -> dict[str, LinearSpec]:
        return {f"{prefix}query.": self.query, f"{prefix}key.": self.key, f"{prefix}value.": self.value}
