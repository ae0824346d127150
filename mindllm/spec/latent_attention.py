"""DeepSeek's multi-head latent attention (MLA)."""

from collections.abc import Iterator
from dataclasses import dataclass

from mindllm.mesh import Mesh
from mindllm.spec.attention import CoreAttentionSpec, RopeSpec
from mindllm.spec.cost import Cost, CostContext
from mindllm.spec.linear import LinearSpec, NormSpec, column_parallel_cost, column_parallel_saves_input
from mindllm.spec.params import ParamSpec

_NORM_EPS = 1e-6  # whatever the other norms have, as in DeepSeek's code


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(CoreAttentionSpec):
    """Keys and values come from one latent vector a token. RoPE turns a further part, whose key all heads share."""

    query_down: LinearSpec | None
    query: LinearSpec
    query_rope: LinearSpec
    kv_down: LinearSpec
    key_rope: LinearSpec
    key: LinearSpec
    value: LinearSpec
    rope: RopeSpec
    rope_interleave: bool

    @staticmethod
    def norm_after(down: LinearSpec) -> NormSpec:
        return NormSpec("rms", down.outputs, _NORM_EPS)

    @property
    def cached_dim(self) -> int:
        return self.kv_down.outputs.size + self.rope.head_dim

    def params(self, prefix: str) -> Iterator[ParamSpec]:
        for name, down in self._downs(prefix).items():
            yield from down.params(f"{name}_down.")
            yield from self.norm_after(down).params(f"{name}_norm.")
        for name in ("query", "query_rope", "key_rope", "key", "value", "output"):
            yield from getattr(self, name).params(f"{prefix}{name}.")

    def shrunk(self, mesh: Mesh) -> dict[str, int]:
        heads = mesh.shards("cp_heads") * (1 if mesh.cp_gather > 1 else 2)
        sizes = {"heads": heads, "kv_heads": heads, "hidden": heads * 24, "head_dim": 32, "v_head_dim": 32}
        return sizes | {"rope_head_dim": 16, "kv_lora_rank": 24, "q_lora_rank": 40 if self.query_down else 0}

    def cache(self, prefix: str, mesh: Mesh, batch_size: int, length: int) -> Iterator[ParamSpec]:
        """The latent vector and the shared key. Each rank that has some of the heads keeps a copy."""
        shape = (batch_size, mesh.shards("kv_heads"), length, self.cached_dim)
        yield ParamSpec(f"{prefix}cached_keys", shape, ("batch", "kv_heads", "keys", "head_dim"), stored_as=())

    def saves_input(self, c: CostContext, prefix: str) -> bool:
        return self.kv_down.saves_input(c, f"{prefix}kv_down.")

    def cost(self, c: CostContext, prefix: str) -> Cost:
        input_grad, rows = c.requires_grad, c.tokens * self._local_heads(c)
        queries = {f"{prefix}query.": self.query, f"{prefix}query_rope.": self.query_rope}
        keys = {f"{prefix}key.": self.key, f"{prefix}value.": self.value}
        cost = c.summed(3, c.hidden_states * input_grad)
        for name, down in self._downs(prefix).items():
            is_saved = column_parallel_saves_input(c, keys if down is self.kv_down else queries)
            cost += down.replicated_cost(c, f"{name}_down.", input_grad)
            cost += self.norm_after(down).cost(c, f"{name}_norm.", is_saved, c.sp_tokens * down.outputs.size)
        cost += self.key_rope.replicated_cost(c, f"{prefix}key_rope.", input_grad)
        cost += c.all_gather(c.itemsize, False, self.rope.head_dim)
        cost += column_parallel_cost(c, queries) + column_parallel_cost(c, keys)
        turned = (rows + c.tokens) * self.rope.head_dim
        cost += c.kernel("copy", turned * self.rope_interleave) + self.rope.cost(c, turned)
        cost += c.kernel("frozen_bias", rows * self.rope.head_dim // 2) + c.kernel("copy", 2 * rows * self.head_dim)
        return cost + self.core_cost(c, prefix)

    def _downs(self, prefix: str) -> dict[str, LinearSpec]:
        return ({f"{prefix}query": self.query_down} if self.query_down else {}) | {f"{prefix}kv": self.kv_down}
