"""Next-token prediction: as it is trained, and as it is evaluated."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mindllm.data.types import Batch
from mindllm.mesh import Mesh
from mindllm.objectives.base import Metric, Metrics, Objective
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import DecoderSpec, decoder_spec
from mindllm.spec.execution import Execution

if TYPE_CHECKING:
    from mindspore import nn

    from mindllm.runtime.context import BuildContext

EXPERT_COUNTS = "expert_counts"  # of a dropless router: the tokens of the global batch that chose each expert


class LanguageModel(Objective):
    """The cross-entropy and max-z loss, the same for each depth of multi-token prediction, and the balance losses."""

    def __init__(self, arch: Architecture) -> None:
        self._depths = range(arch.mtp_depth)
        mtp = [Metric("mtp_losses", weight=arch.mtp_loss / arch.mtp_depth) for _ in self._depths]
        loads = [Metric("dropped_share"), Metric("expert_load", arch.experts)]
        router = [Metric("balance_loss", 1, arch.balance_loss)]
        router += [Metric(EXPERT_COUNTS, arch.experts)] if arch.is_dropless else loads
        router_stats = router * len(decoder_spec(arch).routed_blocks)
        self._is_count = [metric.name == EXPERT_COUNTS for metric in router_stats for _ in range(metric.size)]
        self.metrics = (Metric("loss", weight=1), *mtp, *router_stats)

    def cell(self, spec: DecoderSpec, ctx: "BuildContext") -> "nn.Cell":
        from mindllm.objectives.cells import LanguageModelLoss

        return LanguageModelLoss(spec, ctx, self._is_count)

    def columns(self, batch: Batch) -> dict[str, np.ndarray]:
        columns = super().columns(batch)
        for depth in self._depths:
            columns |= {f"mtp.{depth}.{name}": column for name, column in mtp_inputs(batch, depth + 1).items()}
        return columns

    def report(self, values: dict[str, np.ndarray]) -> Metrics:
        found: Metrics = {"mtp_losses": values["mtp_losses"].ravel().tolist()} if self._depths else {}
        if (counts := values.get(EXPERT_COUNTS)) is not None:
            values = values | {"expert_load": counts / np.maximum(counts.sum(1, keepdims=True), 1)}
        if "expert_load" in values:
            found |= {name: float(values[name].mean()) for name in ("balance_loss", "dropped_share") if name in values}
            found["expert_load"] = values["expert_load"].round(6).tolist()
        return found


def mtp_inputs(batch: Batch, distance: int) -> dict[str, np.ndarray]:
    """The columns from `distance` tokens further on in each sample, and zeros past its end.

    The weights are scaled so that each sequence keeps its share of the global batch.
    """

    def shifted(column: np.ndarray) -> np.ndarray:
        return np.pad(column, ((0, 0), (0, distance)))[:, distance:]

    same_segment = shifted(batch.segment_ids) == batch.segment_ids
    same_sample = same_segment & (shifted(batch.position_ids) == batch.position_ids + distance)
    names = ("input_ids", "position_ids", "labels", "loss_weights")
    columns = {name: shifted(getattr(batch, name)) * same_sample for name in names}
    left = columns["loss_weights"].sum(1, keepdims=True)
    columns["loss_weights"] *= batch.loss_weights.sum(1, keepdims=True) / np.where(left > 0, left, 1)
    return columns


@dataclass(frozen=True)
class CrossEntropyOnly(Objective):
    """The held-out loss, which has no extra terms."""

    def cell(self, spec: DecoderSpec, ctx: "BuildContext") -> "nn.Cell":
        from mindllm.nn.loss import WeightedSum
        from mindllm.objectives.cells import Scored

        return Scored(spec.output, ctx, WeightedSum(ctx))


@dataclass(frozen=True)
class TokenScores(Objective):
    """For each token: its loss, then its logit for each of `options`, and perhaps its label's gap to the largest logit.

    The micro-batches' results are summed, so each puts its scores in a place of its own and zeros in the others.
    """

    micro_batches: int
    options: tuple[int, ...] = ()
    has_gap: bool = False

    @property
    def size(self) -> int:
        return 1 + len(self.options) + self.has_gap

    def cell(self, spec: DecoderSpec, ctx: "BuildContext") -> "nn.Cell":
        from mindllm.objectives.cells import PlacedScores, Scored

        return Scored(spec.output, ctx, PlacedScores(ctx), "place", self.options, self.has_gap)

    def columns(self, batch: Batch) -> dict[str, np.ndarray]:
        return {"labels": batch.labels, "place": np.eye(self.micro_batches, dtype=np.float32)}

    def of_rank(self, result: np.ndarray, run: Execution, dp_rank: int) -> np.ndarray:
        """One data-parallel rank's part of the cell's result, as [rows, seq, size]."""
        by_rank = result.reshape(self.micro_batches, run.mesh.dp, -1)
        return by_rank[:, dp_rank].reshape(-1, run.seq_length, self.size)


@dataclass(frozen=True)
class HiddenStates(Objective):
    """What a segment of an interleaved pipeline hands to the next: a rank's own, placed as `TokenScores` are."""

    micro_batches: int

    def cell(self, spec: DecoderSpec, ctx: "BuildContext") -> "nn.Cell":
        from mindllm.objectives.cells import PlacedStates

        return PlacedStates(ctx, spec.embedding.hidden.size)

    def columns(self, batch: Batch) -> dict[str, np.ndarray]:
        return {"place": np.eye(self.micro_batches, dtype=np.float32)}


def by_segment(objective: Objective, mesh: Mesh) -> list[Objective]:
    """What each segment's forward graph computes, for the last to give `objective`."""
    return [*[HiddenStates(mesh.pp)] * (mesh.interleave - 1), objective]
