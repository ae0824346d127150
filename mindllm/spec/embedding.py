"""The layers that are split along the vocabulary: the embedding and the head."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from mindllm.mesh import Mesh
from mindllm.spec.cost import Cost, CostContext, OpCounts
from mindllm.spec.execution import Execution
from mindllm.spec.linear import NormSpec
from mindllm.spec.params import Dim, ParamSpec

EMBEDDING = "embedding."  # its prefix, wherever it is used


@dataclass(frozen=True, kw_only=True)
class EmbeddingSpec:
    vocab: Dim
    hidden: Dim
    positions: Dim | None  # if they are learned
    norm: NormSpec | None
    dropout: float

    def params(self, prefix: str) -> Iterator[ParamSpec]:
        yield ParamSpec.of(f"{prefix}tokens", "table", self.vocab, self.hidden)
        if self.positions:
            yield ParamSpec.of(f"{prefix}positions", "table", self.positions, self.hidden)
        if self.norm:
            yield from self.norm.params(f"{prefix}norm.")

    def shrunk(self, mesh: Mesh) -> dict[str, int]:
        return {"vocab": 20 * mesh.stage_size}

    def cost(self, c: CostContext, prefix: str) -> Cost:
        cost = _look_up_cost(c, f"{prefix}tokens", c.gathered)
        if c.mesh.mp > 1:  # each rank blanks the ids that are another's
            cost += c.kernel("blank_ids", c.gathered) + c.reduce()
        if self.positions:
            cost += _look_up_cost(c, f"{prefix}positions", c.hidden_states) + c.kernel("add", c.hidden_states)
        if self.norm:
            cost += self.norm.cost(c, f"{prefix}norm.")
        return cost + c.dropout(self.dropout, c.hidden_states)


def _look_up_cost(c: CostContext, name: str, outputs: int) -> Cost:
    table = c.params[name]
    c.requires_grad |= table.trained
    moved = OpCounts(traffic=c.itemsize * (table.size + outputs), launches=1)
    cost = c.passes(moved, moved * table.trained, 0, c.itemsize * table.size * table.trained)
    return cost + c.kernel("sum_repeats", c.hidden_states * table.trained)


@dataclass(frozen=True, kw_only=True)
class HeadSpec:
    """The output projection. Its cost includes that of the loss on its logits."""

    kind: Literal["tied", "plain", "normalized"]
    vocab: Dim
    hidden: Dim
    z_loss: float

    @property
    def weight(self) -> str:
        return f"{EMBEDDING}tokens" if self.kind == "tied" else "head.weight"

    def params(self) -> Iterator[ParamSpec]:
        if self.kind != "tied":
            yield ParamSpec.of(self.weight, "table", self.vocab, self.hidden)

    def scales_hidden_states(self, run: Execution, rows: int) -> bool:
        """Whether the loss's gradient weighs each token there, and not in its many logits. fp16 lacks the range."""
        return run.precision != "fp16" and rows // run.loss_chunks > 3 * self.hidden.size

    def saves_input(self, c: CostContext) -> bool:
        return (c.params[self.weight].trained or c.run.loss_chunks > 1) and not c.sequence_parallel

    def cost(self, c: CostContext, is_repeat: bool = False) -> Cost:
        weight = c.params[self.weight]
        cost = c.all_gather(c.itemsize, saved=weight.trained or c.run.loss_chunks > 1)
        if self.kind == "normalized":
            kernel = c.kernel_costs["fused_norm_head" if c.kernels.rms_norm else "norm_head"]
            made = 0 if is_repeat else weight.size  # a repeat shares the first one's normalized weight
            forward = OpCounts(traffic=kernel.forward * made, launches=kernel.launches[0])
            backward = OpCounts(traffic=kernel.backward * weight.size, launches=kernel.launches[1]) * weight.trained
            saved = (kernel.saved if weight.trained else c.itemsize) * made
            cost += c.passes(forward, backward, saved, kernel.scratch * weight.size)
        return cost + self._loss_cost(c)

    def _loss_cost(self, c: CostContext) -> Cost:
        weight, w, chunks = c.params[self.weight], c.itemsize, c.run.loss_chunks
        logits, rows = c.tokens * weight.rows / chunks, weight.rows
        is_padded = rows * c.mesh.shards("vocab") > self.vocab.size
        scales_states = self.scales_hidden_states(c.run, rows)
        product = c.matmul(self.weight, c.tokens, c.requires_grad)
        # Only the last chunk of the last rank adds any padding. These counts are the first rank's.
        softmax = c.kernel("logits", logits) + c.kernel("padding", logits * (rows > self.vocab.size) / chunks)
        chunk = softmax + c.kernel("loss", logits) + c.kernel("z_loss", bool(self.z_loss))
        chunk += c.kernel("one_hot_term", logits * c.kernels.one_hot * (1 + bool(self.z_loss)))
        chunk += c.kernel("scale_logits", logits * (not scales_states))
        counts = product.counts._replace(launches=product.counts.launches * chunks) + chunk.counts * chunks
        # The gradient of the hidden states is widened to be scaled or summed.
        widened = (w + 4) * (chunks + 1) * (scales_states or chunks > 1) * (w < 4 or scales_states)
        of_states = widened + 12 * (chunks - 1) + (8 + 2 * w * (w < 4)) * chunks * scales_states * weight.trained
        counts += OpCounts(traffic=of_states * c.gathered + (4 - w) * logits * chunks * is_padded)
        counts += c.kernel("combine_chunks", chunks * c.mesh.mp > 1).counts
        # In fp32: the logits and their softmax, or else that, a one-hot term and their sum.
        alive, gradient = (12 if c.kernels.one_hot else 8) * logits, product.peak_bytes
        is_sharded = c.run.shard_accumulators and c.mesh.dp_cp > 1
        widening = gradient * (1 + 4 / w * (w < 4)) * is_sharded  # on the way to its accumulator
        if chunks == 1:
            return Cost(counts, saved_bytes=4 * logits, peak_bytes=max(alive, w * logits + gradient, widening))
        # Each pass cuts a copy of the weight into chunks, and the backward pass joins their gradients.
        # With sharded accumulators, all forward passes share one copy.
        copies = OpCounts(traffic=2 * w * weight.size, launches=1) * (2 + weight.trained - is_sharded)
        counts += copies + product.recompute._replace(launches=chunks) + softmax.recompute * chunks
        peak = max(alive + w * weight.size + 4 * c.gathered, 2 * gradient, widening)
        return Cost(counts, peak_bytes=peak + w * weight.size * is_sharded)
