"""The decoder as a tree of layer specs. Parameters and costs both come from walking it, so they cannot differ."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Protocol

from mindllm.mesh import Mesh
from mindllm.spec.architecture import Architecture
from mindllm.spec.attention import AttentionSpec, RopeSpec
from mindllm.spec.cost import Cost, CostContext
from mindllm.spec.dropless import DroplessMoESpec, RouterSpec
from mindllm.spec.embedding import EMBEDDING, EmbeddingSpec, HeadSpec
from mindllm.spec.latent_attention import LatentAttentionSpec
from mindllm.spec.linear import LinearSpec, NormSpec
from mindllm.spec.mlp import MLPSpec, MoESpec
from mindllm.spec.params import Dim, ParamSpec, TensorSpec, is_frozen

FeedForwardSpec = MLPSpec | MoESpec | DroplessMoESpec
SublayerSpec = AttentionSpec | LatentAttentionSpec | FeedForwardSpec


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
    attention: AttentionSpec | LatentAttentionSpec
    mlp: FeedForwardSpec
    dropout: float

    @property
    def has_router(self) -> bool:
        return not isinstance(self.mlp, MLPSpec)

    def params(self, prefix: str) -> Iterator[ParamSpec]:
        yield from self.norm.params(f"{prefix}attention_norm.")
        yield from self.attention.params(f"{prefix}attention.")
        yield from self.norm.params(f"{prefix}mlp_norm.")
        yield from self.mlp.params(f"{prefix}mlp.")

    def cost(self, c: CostContext, prefix: str) -> Cost:
        def normed(layer: SublayerSpec, name: str) -> Cost:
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
        cost = self.norm.final_cost(c, prefix, is_saved) + self.head.cost(c)
        for depth, layer in enumerate(self.mtp):
            cost += layer.cost(c, f"{prefix}mtp.{depth}.")
            cost += layer.norm.final_cost(c, f"{prefix}mtp.{depth}.", is_saved) + self.head.cost(c, is_repeat=True)
        return cost


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    embedding: EmbeddingSpec
    blocks: tuple[BlockSpec, ...]
    output: OutputSpec
    modules_to_save: tuple[str, ...] = ()  # the parameters that are trained in full beside adapters, as in PEFT
    freeze: tuple[str, ...] = ()  # patterns of the tensors that are not trained

    def freezes(self, param: ParamSpec) -> bool:
        return any(is_frozen(tensor.name, self.freeze) for tensor in param.stored_as)

    def trains(self, param: ParamSpec) -> bool:
        """With adapters, only they and their `modules_to_save` are trained."""
        return self.is_in_adapter(param) == self._has_adapters and not self.freezes(param) and not param.is_buffer

    @cached_property
    def _has_adapters(self) -> bool:
        return any(param.is_adapter for param in self.params())

    def stacked_gains(self, mesh: Mesh) -> ParamSpec | None:
        """Those of the blocks' RMSNorms as one parameter, if they can be: it is summed and updated in one go."""
        if mesh.pp > 1 or self.blocks[0].norm.kind != "rms":
            return None
        names = [f"{prefix}{name}_norm." for prefix, _ in self.named_blocks for name in ("attention", "mlp")]
        gains = [gain for name in names for gain in self.blocks[0].norm.params(name)]
        is_trained = all(map(self.trains, gains))
        return ParamSpec.concatenated("layers.gains", [gain.stored_as[0] for gain in gains]) if is_trained else None

    def is_in_adapter(self, param: ParamSpec) -> bool:
        return param.is_adapter or param.name in self.modules_to_save

    def depends_on_packing(self, seq_length: int) -> bool:
        """An expert's capacity and dynamic RoPE act on a whole row, so a sample's neighbours move its logits."""
        rope = self.blocks[0].attention.rope
        is_stretched = rope is not None and rope.is_dynamic and rope.positions < seq_length
        return is_stretched or any(isinstance(block.mlp, MoESpec) for block in self.blocks)

    @property
    def named_blocks(self) -> list[tuple[str, BlockSpec]]:
        return [(f"layers.{index}.", block) for index, block in enumerate(self.blocks)]

    @property
    def routed_blocks(self) -> list[tuple[str, BlockSpec]]:
        """Those that have a router, in the order of their statistics."""
        mtp = [(f"mtp.{depth}.", layer.block) for depth, layer in enumerate(self.output.mtp)]
        return [(prefix, block) for prefix, block in self.named_blocks + mtp if block.has_router]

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
    def _sublayers(self) -> list[SublayerSpec]:
        blocks = [*self.blocks, *(layer.block for layer in self.output.mtp)]
        return [layer for block in blocks for layer in (block.attention, block.mlp)]

    def params(self) -> Iterator[ParamSpec]:
        return (param for prefix, layer in self.named_layers for param in layer.params(prefix))


@lru_cache
def decoder_spec(arch: Architecture, freeze: tuple[str, ...] = ()) -> DecoderSpec:
    """The one place that turns an architecture's flags into layers. `freeze` changes no logical tensor."""
    hidden, vocab = Dim("hidden", arch.hidden), Dim("vocab", arch.vocab)
    norm, dense = NormSpec(arch.norm, hidden, arch.norm_eps), _mlp(arch, arch.ffn)
    experts, expert_layers = _experts(arch), set(arch.expert_layers)

    def block(layer: int, mlp: FeedForwardSpec) -> BlockSpec:
        window = arch.sliding_window if layer >= arch.full_attention_layers else 0
        prefix = f"layers.{layer}." if layer < arch.layers else f"mtp.{layer - arch.layers}."
        fuses_qkv = _trains_qkv_alike(arch, f"{prefix}attention.", freeze)
        attention = _latent_attention(arch, window) if arch.kv_lora_rank else _attention(arch, window, fuses_qkv)
        return BlockSpec(norm=norm, attention=attention, mlp=mlp, dropout=arch.dropout)

    embedding = EmbeddingSpec(
        vocab=vocab,
        hidden=hidden,
        positions=Dim("positions", arch.positions) if arch.position_scheme == "learned" else None,
        norm=norm if arch.embedding_norm else None,
        dropout=arch.dropout,
    )
    further = (block(arch.layers + depth, experts if arch.is_dropless else dense) for depth in range(arch.mtp_depth))
    mtp = tuple(MTPSpec(embedding=embedding, norm=norm, block=own) for own in further)
    head = HeadSpec(kind=arch.head, vocab=vocab, hidden=hidden, z_loss=arch.z_loss)
    output = OutputSpec(norm=norm, head=head, mtp=mtp)
    blocks = tuple(block(layer, experts if layer in expert_layers else dense) for layer in range(arch.layers))
    tables = {"embedding": f"{EMBEDDING}tokens", "head": output.head.weight}
    saved = tuple(dict.fromkeys(tables[module] for module in arch.lora.modules_to_save)) if arch.lora else ()
    return DecoderSpec(embedding=embedding, blocks=blocks, output=output, modules_to_save=saved, freeze=freeze)


def _linear(arch: Architecture, name: str, inputs: Dim, outputs: Dim, bias: bool = False) -> LinearSpec:
    is_adapted = arch.lora and set(lora_targets_of(name)) & set(arch.lora.targets)
    return LinearSpec(inputs, outputs, arch.bias or bias, arch.lora if is_adapted else None)


def lora_targets_of(linear: str) -> list[str]:
    """The names in `lora.targets` that give a linear layer an adapter. Latent attention has several of each."""
    kind = linear.partition("_")[0]
    return ["key", "value"] if kind == "kv" else [kind]


def _trains_qkv_alike(arch: Architecture, prefix: str, freeze: tuple[str, ...]) -> bool:
    names = ("query", "key", "value")
    frozen = {tuple(is_frozen(f"{prefix}{name}.{kind}", freeze) for kind in ("weight", "bias")) for name in names}
    return len(frozen) == 1 and not (arch.lora and set(names) & set(arch.lora.targets))


def _attention(arch: Architecture, window: int, fuses_qkv: bool) -> AttentionSpec:
    hidden, size = Dim("hidden", arch.hidden), arch.head_size
    q_dim, kv_dim = Dim("q_dim", arch.heads * size), Dim("kv_dim", arch.kv_heads * size)
    return AttentionSpec(
        heads=arch.heads,
        kv_heads=arch.kv_heads,
        head_dim=size,
        value_dim=size,
        scale=size**-0.5,
        window=window,
        query=_linear(arch, "query", hidden, q_dim, arch.qkv_bias),
        key=_linear(arch, "key", hidden, kv_dim, arch.qkv_bias),
        value=_linear(arch, "value", hidden, kv_dim, arch.qkv_bias),
        output=_linear(arch, "output", q_dim, hidden, arch.output_bias),
        qk_norm=NormSpec("rms", Dim("head_dim", size), arch.norm_eps) if arch.qk_norm else None,
        fuses_qkv=fuses_qkv,
        rope=_rope(arch) if arch.position_scheme == "rope" else None,
        alibi=arch.position_scheme == "alibi",
        dropout=arch.dropout,
    )


def _latent_attention(arch: Architecture, window: int) -> LatentAttentionSpec:
    hidden, size, rope = Dim("hidden", arch.hidden), arch.head_size + arch.rope_head_dim, _rope(arch)
    q_latent, kv_latent = Dim("latent", arch.q_lora_rank), Dim("latent", arch.kv_lora_rank)
    queried, values = q_latent if arch.q_lora_rank else hidden, Dim("q_dim", arch.heads * arch.v_head_dim)
    unturned, turned = (Dim("q_dim", arch.heads * part) for part in (arch.head_size, arch.rope_head_dim))
    return LatentAttentionSpec(
        heads=arch.heads,
        kv_heads=arch.heads,
        head_dim=size,
        value_dim=arch.v_head_dim,
        scale=size**-0.5 * rope.yarn_mscale(rope.scaling.mscale_all_dim if rope.scaling else None) ** 2,
        window=window,
        query_down=_linear(arch, "query_down", hidden, q_latent, arch.qkv_bias) if arch.q_lora_rank else None,
        query=_linear(arch, "query", queried, unturned),
        query_rope=_linear(arch, "query_rope", queried, turned),
        kv_down=_linear(arch, "kv_down", hidden, kv_latent, arch.qkv_bias),
        key_rope=_linear(arch, "key_rope", hidden, Dim("latent", arch.rope_head_dim), arch.qkv_bias),
        key=_linear(arch, "key", kv_latent, unturned),
        value=_linear(arch, "value", kv_latent, values),
        output=_linear(arch, "output", values, hidden, arch.output_bias),
        rope=rope,
        rope_interleave=arch.rope_interleave,
        alibi=False,
        dropout=arch.dropout,
    )


def _rope(arch: Architecture) -> RopeSpec:
    return RopeSpec(arch.rope_size, arch.rope_theta, arch.rope_scaling, arch.positions)


def _mlp(arch: Architecture, units: int) -> MLPSpec:
    hidden, ffn = Dim("hidden", arch.hidden), Dim("mlp", units)
    return MLPSpec(
        activation=arch.activation,
        gate=_linear(arch, "gate", hidden, ffn) if arch.activation == "swiglu" else None,
        up=_linear(arch, "up", hidden, ffn),
        down=_linear(arch, "down", ffn, hidden),
    )


def _experts(arch: Architecture) -> MoESpec | DroplessMoESpec:
    hidden, ffn = Dim("hidden", arch.hidden), Dim("mlp", arch.ffn)
    if not arch.is_dropless:
        return MoESpec(
            hidden=hidden, ffn=ffn, experts=arch.experts, top_k=arch.top_k, capacity_factor=arch.capacity_factor
        )
    router = RouterSpec(
        hidden=hidden,
        experts=arch.experts,
        top_k=arch.top_k,
        score=arch.router_score,
        normalize=arch.normalize_top_k,
        scale=arch.router_scale,
        groups=arch.expert_groups,
        top_groups=arch.top_groups,
        has_bias=arch.router_bias,
    )
    shared = _mlp(arch, arch.shared_experts * arch.expert_ffn) if arch.shared_experts else None
    return DroplessMoESpec(router=router, ffn=arch.expert_ffn, shared=shared)


@lru_cache(maxsize=4)
def logical_tensors(arch: Architecture) -> Mapping[str, TensorSpec]:
    """Every tensor that a checkpoint stores, in the order of the forward pass. A tied table stands once."""
    return {tensor.name: tensor for param in decoder_spec(arch).params() for tensor in param.stored_as}


def parameter_count(arch: Architecture) -> int:
    return sum(tensor.size for tensor in logical_tensors(arch).values())
