"""The decoder as a tree of layer specs. Parameters and costs both come from walking it, so they cannot differ."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Protocol

from mindllm.mesh import Mesh
from mindllm.spec.architecture import Architecture
from mindllm.spec.attention import AttentionSpec, RopeSpec
from mindllm.spec.cost import Cost, CostContext
from mindllm.spec.embedding import EMBEDDING, EmbeddingSpec, HeadSpec
from mindllm.spec.linear import LinearSpec, NormSpec
from mindllm.spec.mlp import MLPSpec, MoESpec
from mindllm.spec.params import Dim, ParamSpec, TensorSpec


class LayerSpec(Protocol):
    """A layer with no values and no MindSpore. As in a `state_dict`, `prefix` starts its parameters' names."""

    def params(self, prefix: str) -> Iterator[ParamSpec]: ...

    def cost(self, c: CostContext, prefix: str) -> Cost:
        """Of one micro-batch. It follows the layer's cell, operator for operator."""
        ...


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """A pre-norm transformer block."""

    norm: NormSpec
    attention: AttentionSpec
    mlp: MLPSpec | MoESpec
    dropout: float

    @property
    def has_router(self) -> bool:
        return isinstance(self.mlp, MoESpec)

    def params(self, prefix: str) -> Iterator[ParamSpec]:
        yield from self.norm.params(f"{prefix}attention_norm.")
        yield from self.attention.params(f"{prefix}attention.")
        yield from self.norm.params(f"{prefix}mlp_norm.")
        yield from self.mlp.params(f"{prefix}mlp.")

    def cost(self, c: CostContext, prefix: str) -> Cost:
        def normed(layer: AttentionSpec | MLPSpec | MoESpec, name: str) -> Cost:
            return self.norm.cost(c, f"{name}_norm.", layer.saves_input(c, f"{name}.")) + layer.cost(c, f"{name}.")

        def residual() -> Cost:
            return c.dropout(self.dropout, c.hidden_states) + c.kernel("residual", c.hidden_states)

        cost = normed(self.attention, f"{prefix}attention") + residual() + normed(self.mlp, f"{prefix}mlp")
        cost += residual().never_recomputed()
        # MindSpore saves the results of reductions over mp, and so need not repeat the products before them.
        return c.recomputed("full", cost, c.hidden_states * (2 if c.mesh.mp > 1 else 1))


@dataclass(frozen=True, kw_only=True)
class MTPSpec:
    """One depth of multi-token prediction. It shares the decoder's embedding and head."""

    embedding: EmbeddingSpec
    norm: NormSpec
    block: BlockSpec

    def params(self, prefix: str) -> Iterator[ParamSpec]:
        hidden = self.norm.width
        yield from self.norm.params(f"{prefix}token_norm.")
        yield from self.norm.params(f"{prefix}stream_norm.")  # of the hidden states
        yield ParamSpec.of(f"{prefix}merge.weight", "matrix", hidden, Dim("pair", 2 * hidden.size))
        yield from self.block.params(prefix)
        yield from self.norm.params(f"{prefix}final_norm.")

    def cost(self, c: CostContext, prefix: str) -> Cost:
        """Up to its final norm, whose cost depends on the head."""
        cost = self.embedding.cost(c, EMBEDDING)
        cost += self.norm.cost(c, f"{prefix}token_norm.") + self.norm.cost(c, f"{prefix}stream_norm.")
        cost += c.kernel("copy", 2 * c.hidden_states) + c.save(2 * c.hidden_states)
        return cost + c.matmul(f"{prefix}merge.weight", c.sp_tokens, c.requires_grad) + self.block.cost(c, prefix)


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """All that follows the blocks, on the last pipeline stage."""

    norm: NormSpec
    head: HeadSpec
    mtp: tuple[MTPSpec, ...]

    def params(self, prefix: str) -> Iterator[ParamSpec]:
        yield from self.norm.params(f"{prefix}final_norm.")
        yield from self.head.params()
        for depth, layer in enumerate(self.mtp):
            yield from layer.params(f"{prefix}mtp.{depth}.")

    def uses(self, name: str) -> tuple[int, int]:
        """How often a forward pass here looks up a parameter of the embedding or the head, and multiplies by it."""
        return len(self.mtp) * name.startswith(EMBEDDING), (1 + len(self.mtp)) * (name == self.head.weight)

    def cost(self, c: CostContext, prefix: str) -> Cost:
        is_saved = self.head.saves_input(c)
        cost = self.norm.cost(c, f"{prefix}final_norm.", is_saved) + self.head.cost(c)
        for depth, layer in enumerate(self.mtp):
            cost += layer.cost(c, f"{prefix}mtp.{depth}.")
            cost += layer.norm.cost(c, f"{prefix}mtp.{depth}.final_norm.", is_saved) + self.head.cost(c, is_repeat=True)
        return cost


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    embedding: EmbeddingSpec
    blocks: tuple[BlockSpec, ...]
    output: OutputSpec
    modules_to_save: tuple[str, ...] = ()  # the parameters that are trained in full beside adapters, as in PEFT

    def is_in_adapter(self, param: ParamSpec) -> bool:
        return param.is_adapter or param.name in self.modules_to_save

    @property
    def named_blocks(self) -> list[tuple[str, BlockSpec]]:
        return [(f"layers.{index}.", block) for index, block in enumerate(self.blocks)]

    @property
    def named_layers(self) -> list[tuple[str, LayerSpec]]:
        """With their prefixes, in the order of the forward pass."""
        return [(EMBEDDING, self.embedding), *self.named_blocks, ("", self.output)]

    @cached_property
    def sharded_dims(self) -> list[Dim]:
        """What the mesh must divide. The vocabulary is padded to fit."""
        return list(dict.fromkeys(dim for layer in self._sublayers for dim in layer.sharded_dims()))

    def shrunk(self, mesh: Mesh) -> dict[str, int]:
        """Small sizes, by their fields in `Architecture`, at which every layer splits over `mesh` as it does now."""
        return {key: size for layer in (self.embedding, *self._sublayers) for key, size in layer.shrunk(mesh).items()}

    @property
    def _sublayers(self) -> list[AttentionSpec | MLPSpec | MoESpec]:
        return [layer for block in self.blocks for layer in (block.attention, block.mlp)]

    def params(self) -> Iterator[ParamSpec]:
        return (param for prefix, layer in self.named_layers for param in layer.params(prefix))


@lru_cache
def decoder_spec(arch: Architecture) -> DecoderSpec:
    """The one place that turns an architecture's flags into layers."""
    hidden, ffn, vocab = Dim("hidden", arch.hidden), Dim("mlp", arch.ffn), Dim("vocab", arch.vocab)
    q_dim, kv_dim = Dim("q_dim", arch.heads * arch.head_size), Dim("kv_dim", arch.kv_heads * arch.head_size)
    norm = NormSpec(arch.norm, hidden, arch.norm_eps)

    def linear(name: str, inputs: Dim, outputs: Dim, bias: bool = False) -> LinearSpec:
        lora = arch.lora if arch.lora and name in arch.lora.targets else None
        return LinearSpec(inputs, outputs, arch.bias or bias, lora)

    def block(mlp: MLPSpec | MoESpec) -> BlockSpec:
        return BlockSpec(norm=norm, attention=attention, mlp=mlp, dropout=arch.dropout)

    attention = AttentionSpec(
        heads=arch.heads,
        kv_heads=arch.kv_heads,
        head_dim=arch.head_size,
        query=linear("query", hidden, q_dim, arch.qkv_bias),
        key=linear("key", hidden, kv_dim, arch.qkv_bias),
        value=linear("value", hidden, kv_dim, arch.qkv_bias),
        output=linear("output", q_dim, hidden),
        qk_norm=NormSpec("rms", Dim("head_dim", arch.head_size), arch.norm_eps) if arch.qk_norm else None,
        rope=RopeSpec(arch.head_size, arch.rope_theta, arch.rope_scaling) if arch.position_scheme == "rope" else None,
        alibi=arch.position_scheme == "alibi",
        dropout=arch.dropout,
    )
    mlp = MLPSpec(
        activation=arch.activation,
        gate=linear("gate", hidden, ffn) if arch.activation == "swiglu" else None,
        up=linear("up", hidden, ffn),
        down=linear("down", ffn, hidden),
    )
    moe = MoESpec(hidden=hidden, ffn=ffn, experts=arch.experts, top_k=arch.top_k, capacity_factor=arch.capacity_factor)
    embedding = EmbeddingSpec(
        vocab=vocab,
        hidden=hidden,
        positions=Dim("positions", arch.positions) if arch.position_scheme == "learned" else None,
        norm=norm if arch.embedding_norm else None,
        dropout=arch.dropout,
    )
    output = OutputSpec(
        norm=norm,
        head=HeadSpec(kind=arch.head, vocab=vocab, hidden=hidden, z_loss=arch.z_loss),
        mtp=(MTPSpec(embedding=embedding, norm=norm, block=block(mlp)),) * arch.mtp_depth,
    )
    blocks = tuple(block(moe if layer in arch.expert_layers else mlp) for layer in range(arch.layers))
    tables = {"embedding": f"{EMBEDDING}tokens", "head": output.head.weight}
    saved = tuple(dict.fromkeys(tables[module] for module in arch.lora.modules_to_save)) if arch.lora else ()
    return DecoderSpec(embedding=embedding, blocks=blocks, output=output, modules_to_save=saved)


def logical_tensors(arch: Architecture) -> dict[str, TensorSpec]:
    """Every tensor that a checkpoint stores, in the order of the forward pass. A tied table stands once."""
    return {tensor.name: tensor for param in decoder_spec(arch).params() for tensor in param.stored_as}


def parameter_count(arch: Architecture) -> int:
    return sum(tensor.size for tensor in logical_tensors(arch).values())
