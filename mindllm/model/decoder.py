"""The one decoder, which every family configures."""

from collections.abc import Callable

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindllm.families.axes import stage_layers
from mindllm.model.attention import Angles, Attention, Masks
from mindllm.model.builder import Builder
from mindllm.model.cache import Slots
from mindllm.model.feed_forward import FeedForward
from mindllm.model.layers import AllRows, Layer, norm, stream_dropout
from mindllm.model.masks import FlashMasks, PlainMasks
from mindllm.model.positions import RotaryAngles
from mindllm.model.vocabulary import Embedding, Head, Loss

MakeLoss = Callable[[Builder], Loss]


class Block(Layer):
    def __init__(self, build: Builder, name: str) -> None:
        super().__init__()
        self.add_mlp = build.op(ops.Add(), "stream hidden, stream hidden")  # the block's output is always kept
        build = build.recomputed("full")
        self.attention_norm = norm(build, f"{name}.attention_norm")
        self.attention = Attention(build, f"{name}.attention")
        self.attention_dropout = stream_dropout(build, f"{name}.attention.output")
        self.mlp_norm = norm(build, f"{name}.mlp_norm")
        self.mlp = FeedForward(build, f"{name}.mlp")
        self.mlp_dropout = stream_dropout(build, f"{name}.mlp.down")
        self.add_attention = build.op(ops.Add(), "stream hidden, stream hidden")

    def construct(self, x: Tensor, angles: Angles, masks: Masks, keys: Tensor) -> Tensor:
        attended = self.attention(self.attention_norm(x), angles, masks, keys)
        x = self.add_attention(x, self.attention_dropout(attended, keys))
        return self.add_mlp(x, self.mlp_dropout(self.mlp(self.mlp_norm(x)), keys))


class Stage(Layer):
    """Consecutive blocks. They make their own masks and angles, so that only the stream passes between stages."""

    def __init__(self, build: Builder, layers: range) -> None:
        super().__init__()
        self.all_rows = AllRows(build)
        self.angles = RotaryAngles(build) if build.arch.position_scheme == "rope" else None
        masks = Slots if build.cache_length else FlashMasks if build.kernels.flash_attention else PlainMasks
        self.masks = masks(build)
        self.blocks = nn.CellList([Block(build, f"layers.{layer}") for layer in layers], auto_prefix=False)

    def construct(self, x: Tensor, position_ids: Tensor, visibility: Tensor, keys: Tensor) -> Tensor:
        angles = None if self.angles is None else self.angles(self.all_rows(position_ids))
        masks, keys = self.masks(self.all_rows(visibility)), self.all_rows(keys)
        for block in self.blocks:
            x = block(x, angles, masks, keys)
        return x


class Decoder(Layer):
    """One micro-batch of `feed.Inputs` in, its weighted loss out."""

    def __init__(self, build: Builder, loss: MakeLoss = Loss) -> None:
        super().__init__()
        self.embedding = Embedding(build)
        stages = [Stage(build, layers) for layers in stage_layers(build.arch.layers, build.parallel)]
        self.stages = nn.CellList(stages, auto_prefix=False)
        self.head, self.loss = Head(build), loss(build)
        if len(stages) > 1:
            self.embedding.pipeline_stage = 0
            for index, stage in enumerate(stages):
                stage.pipeline_stage = index
            self.head.pipeline_stage = self.loss.pipeline_stage = len(stages) - 1

    def stream(self, input_ids: Tensor, position_ids: Tensor, visibility: Tensor, keys: Tensor) -> Tensor:
        x = self.embedding(input_ids, position_ids, keys)
        for stage in self.stages:
            x = stage(x, position_ids, visibility, keys)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self.head(x)

    def construct(
        self, input_ids: Tensor, position_ids: Tensor, visibility: Tensor, keys: Tensor, labels: Tensor, weights: Tensor
    ) -> Tensor:
        return self.loss(self.logits(self.stream(input_ids, position_ids, visibility, keys)), labels, weights)


class SharedDecoder(Decoder):
    """A decoder that the partitioner compiles once for all micro-batches."""

    @ms.lazy_inline
    def __init__(self, build: Builder, loss: MakeLoss) -> None:
        super().__init__(build, loss)


class SharedLoss(Loss):
    @ms.lazy_inline
    def __init__(self, build: Builder) -> None:
        super().__init__(build)


def over_micro_batches(build: Builder, count: int, loss: MakeLoss = Loss) -> nn.Cell:
    """A partitioned decoder that takes `count` micro-batches at once, and gives the sum of their losses."""
    if count == 1:
        return Decoder(build, loss)
    if build.parallel.pp > 1:
        return ms.parallel.nn.Pipeline(SharedDecoder(build, loss), count)
    if build.parallel.shard_accumulators:
        # Sharded accumulators need some shared cell. But from each weight inside one, the partitioner walks every
        # path to that cell's end, which for a whole decoder takes time and memory exponential in its depth.
        return ms.parallel.nn.GradAccumulation(Decoder(build, SharedLoss), count)
    return ms.parallel.nn.GradAccumulation(SharedDecoder(build, loss), count)
