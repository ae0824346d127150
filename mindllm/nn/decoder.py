"""The one decoder, which every family configures: its blocks, its pipeline stages, and multi-token prediction."""

from collections.abc import Callable, Sequence
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindllm.nn import Layer
from mindllm.nn.attention import Attention, CosSin, Masks
from mindllm.nn.cache import CacheInputs
from mindllm.nn.dropless import DroplessMoE
from mindllm.nn.dropout import hidden_dropout
from mindllm.nn.embedding import Embedding, Head
from mindllm.nn.latent_attention import build_latent_attention
from mindllm.nn.masks import build_masks
from mindllm.nn.mlp import MLP
from mindllm.nn.moe import MoE, TokenMask
from mindllm.nn.norm import build_final_norm, build_norm
from mindllm.nn.positions import DynamicRotaryEmbedding, RotaryEmbedding
from mindllm.runtime.context import BuildContext
from mindllm.spec.attention import AttentionSpec
from mindllm.spec.decoder import BlockSpec, DecoderSpec, LayerSpec, MTPSpec
from mindllm.spec.dropless import DroplessMoESpec
from mindllm.spec.embedding import EmbeddingSpec
from mindllm.spec.latent_attention import LatentAttentionSpec
from mindllm.spec.mlp import MLPSpec, MoESpec
from mindllm.spec.params import ParamSpec

_CELLS: dict[type, Callable[..., Layer]] = {
    AttentionSpec: Attention,
    LatentAttentionSpec: build_latent_attention,
    MLPSpec: MLP,
    MoESpec: MoE,
    DroplessMoESpec: DroplessMoE,
}


def build(spec: LayerSpec, ctx: BuildContext, prefix: str) -> Layer:
    return _CELLS[type(spec)](spec, ctx, prefix)


class Block(Layer):
    def __init__(self, spec: BlockSpec, ctx: BuildContext, prefix: str, has_gains: bool) -> None:
        super().__init__()
        self.add_mlp = ctx.op(ops.Add(), "sp_tokens hidden, sp_tokens hidden")  # the block's output is always saved
        ctx, hidden = ctx.recomputed("full"), spec.norm.width.size
        self.attention_norm = build_norm(spec.norm, ctx, f"{prefix}attention_norm." if has_gains else None)
        self.attention = build(spec.attention, ctx, f"{prefix}attention.")
        self.attention_dropout = hidden_dropout(ctx, f"{prefix}attention.output", spec.dropout, hidden)
        self.add_attention = ctx.op(ops.Add(), "sp_tokens hidden, sp_tokens hidden")
        self.mlp_norm = build_norm(spec.norm, ctx, f"{prefix}mlp_norm." if has_gains else None)
        self.mlp = build(spec.mlp, ctx, f"{prefix}mlp.")
        self.mlp_dropout = hidden_dropout(ctx, f"{prefix}mlp.down", spec.dropout, hidden)

    def construct(
        self,
        x: Tensor,
        cos_sin: CosSin,
        masks: Masks,
        dropout_seeds: Tensor,
        token_mask: Tensor | None,
        gains: tuple[Tensor, ...],
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """`gains` are those of its two norms, unless it has its own."""
        attention_output = self.attention(self.attention_norm(x, *gains[:1]), cos_sin, masks, dropout_seeds)
        x = self.add_attention(x, self.attention_dropout(attention_output, dropout_seeds))
        mlp_output, router_stats = self.mlp(self.mlp_norm(x, *gains[1:]), dropout_seeds, token_mask)
        return self.add_mlp(x, self.mlp_dropout(mlp_output, dropout_seeds)), router_stats


class Stage(Layer):
    """Consecutive blocks, by prefix. They make their own masks and rotary angles.

    So only the hidden states and, in training, the MoE routers' per-sequence statistics cross a stage boundary.
    """

    def __init__(
        self,
        blocks: Sequence[tuple[str, BlockSpec]],
        ctx: BuildContext,
        follows_router: bool = False,
        gains: ParamSpec | None = None,
    ) -> None:
        super().__init__()
        attention = blocks[0][1].attention
        self.view = ctx.global_batch_view()
        rope = attention.rope
        self.is_dynamic = bool(rope and rope.is_dynamic and (ctx.cache_length or ctx.seq_length) > rope.positions)
        self.rotary: Any = (DynamicRotaryEmbedding if self.is_dynamic else RotaryEmbedding)(rope, ctx) if rope else None
        masks = CacheInputs if ctx.mode == "decode" else build_masks
        by_window = {spec.attention.window: spec.attention for _, spec in blocks}
        self.masks = nn.CellList([masks(spec, ctx) for spec in by_window.values()], auto_prefix=False)
        self.mask_of_block = tuple(list(by_window).index(spec.attention.window) for _, spec in blocks)
        self.decodes = ctx.mode == "decode"
        self.blocks = nn.CellList([Block(spec, ctx, prefix, not gains) for prefix, spec in blocks], auto_prefix=False)
        self.gains = ctx.parameters[gains.name] if gains else None
        self.split = ctx.op(ops.Split(0, 2 * len(blocks)), "hidden")
        routers = sum(spec.has_router for _, spec in blocks)
        self.token_mask = TokenMask(ctx) if routers or self.is_dynamic else None
        operands = routers + follows_router if ctx.mode == "train" else 0
        self.concat = ctx.op(ops.Concat(1), ", ".join(["batch stats"] * operands)) if operands else None

    def construct(
        self,
        hidden_states: Tensor,
        earlier_stats: Tensor | None,
        position_ids: Tensor,
        mask_input: Tensor,
        dropout_seeds: Tensor,
        segment_ids: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """In decoding, `mask_input` is a tuple: the last position of each sequence so far, then `CacheInputs`'."""
        positions, mask_input, dropout_seeds = self.view(position_ids), self.view(mask_input), self.view(dropout_seeds)
        masks = [make(positions, *mask_input[1:]) if self.decodes else make(mask_input) for make in self.masks]
        token_mask = None if self.token_mask is None else self.token_mask(segment_ids)
        if self.is_dynamic:
            cos_sin = self.rotary(positions, mask_input[0] if self.decodes else positions, token_mask)
        else:
            cos_sin = None if self.rotary is None else self.rotary(positions)
        router_stats = () if earlier_stats is None else (earlier_stats,)
        gains = () if self.gains is None else self.split(self.gains)
        for index, block in enumerate(self.blocks):
            own_masks, own_gains = masks[self.mask_of_block[index]], gains[2 * index : 2 * index + 2]
            hidden_states, own_stats = block(hidden_states, cos_sin, own_masks, dropout_seeds, token_mask, own_gains)
            router_stats += own_stats
        return hidden_states, None if self.concat is None else self.concat(router_stats)


class HandedStates(Layer):
    """In the embedding's place, for a later segment's graph: its `input_ids` are the hidden states so far."""

    def __init__(self, spec: EmbeddingSpec, ctx: BuildContext) -> None:
        super().__init__()
        self.view, self.hidden = ctx.global_batch_view(), spec.hidden.size

    def construct(self, own_states: Tensor, position_ids: Tensor, dropout_seeds: Tensor) -> Tensor:
        return ops.reshape(self.view(own_states), (-1, self.hidden))


class Decoder(Layer):
    """From a rank's micro-batch, each column as [1, N], to the last block's output and the routers' statistics."""

    def __init__(self, spec: DecoderSpec, ctx: BuildContext) -> None:
        super().__init__()
        self.embedding = (HandedStates if ctx.segment else Embedding)(spec.embedding, ctx)
        ctx.assign_stage(self.embedding, 0)
        self.stages = nn.CellList(auto_prefix=False)
        chunks = [chunk for chunk in ctx.mesh.chunks(len(spec.blocks)) if ctx.segment in (None, chunk.segment)]
        for chunk in chunks:
            for layers in ctx.staged_together(chunk.layers):
                follows_router = any(block.has_router for block in spec.blocks[: layers.start])
                blocks = spec.named_blocks[layers.start : layers.stop]
                self.stages.append(Stage(blocks, ctx, follows_router, spec.stacked_gains(ctx.mesh)))
                ctx.assign_stage(self.stages[-1], chunk.stage)

    def construct(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        mask_input: Tensor,
        dropout_seeds: Tensor,
        segment_ids: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Without `segment_ids`, no token counts as padding."""
        x, router_stats = self.embedding(input_ids, position_ids, dropout_seeds), None
        for stage in self.stages:
            x, router_stats = stage(x, router_stats, position_ids, mask_input, dropout_seeds, segment_ids)
        return x, router_stats


class CausalLM(Layer):
    """The decoder and its head on a single stage, for those who want the logits and not a loss."""

    def __init__(self, spec: DecoderSpec, ctx: BuildContext) -> None:
        super().__init__()
        self.decoder = Decoder(spec, ctx)
        self.final_norm, self.head = build_final_norm(spec.output.norm, ctx, ""), Head(spec.output.head, ctx)
        self.set_train(False)

    def hidden_states(self, input_ids: Tensor, position_ids: Tensor, mask_input: Tensor) -> Tensor:
        return self.decoder(input_ids, position_ids, mask_input, position_ids, None)[0]  # no dropout reads the seeds

    def logits(self, hidden_states: Tensor) -> Tensor:
        return ops.cast(self.head(self.final_norm(hidden_states)), ms.float32)


class MTPLayer(Layer):
    """One depth of multi-token prediction: norm(block(W [norm(embedding of the next token); norm(hidden states)]))."""

    def __init__(self, spec: MTPSpec, ctx: BuildContext, prefix: str, follows_router: bool) -> None:
        super().__init__()
        self.embedding = Embedding(spec.embedding, ctx, f"{prefix}embedding")
        self.token_norm = build_norm(spec.norm, ctx, f"{prefix}token_norm.")
        self.hidden_norm = build_norm(spec.norm, ctx, f"{prefix}stream_norm.")
        self.weight = ctx.parameters[f"{prefix}merge.weight"]
        self.concat = ctx.op(ops.Concat(1), "sp_tokens hidden, sp_tokens hidden")
        self.merge = ctx.op(ops.MatMul(transpose_b=True), "sp_tokens pair, hidden pair")
        self.stage = Stage([(prefix, spec.block)], ctx, follows_router)
        self.final_norm = build_final_norm(spec.norm, ctx, prefix)

    def construct(
        self,
        hidden_states: Tensor,
        earlier_stats: Tensor | None,
        position_ids: Tensor,
        mask_input: Tensor,
        dropout_seeds: Tensor,
        segment_ids: Tensor,
        next_ids: Tensor,
        next_position_ids: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        next_tokens = self.token_norm(self.embedding(next_ids, next_position_ids, dropout_seeds))
        merged = self.merge(self.concat((next_tokens, self.hidden_norm(hidden_states))), self.weight)
        x, router_stats = self.stage(merged, earlier_stats, position_ids, mask_input, dropout_seeds, segment_ids)
        return self.final_norm(x), router_stats
