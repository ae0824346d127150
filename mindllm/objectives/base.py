"""An objective owns its loss, its metrics and its columns (named tensors of the batch, such as `labels`).

A graph takes its inputs by position and gives one row, and this is the only place that knows their order. Every metric
is a weighted sum over sequences, so it adds up over micro-batches and ranks as the loss does.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mindllm.data.types import Batch
from mindllm.errors import UserError
from mindllm.spec.decoder import DecoderSpec
from mindllm.spec.execution import MAX_SAMPLES, Execution

if TYPE_CHECKING:
    from mindspore import nn

    from mindllm.runtime.context import BuildContext

Inputs = tuple[np.ndarray, ...]
Metrics = dict[str, float | list]


class Metric(NamedTuple):
    name: str  # several may share one
    size: int = 1
    weight: float = 0  # in what is minimized


class Objective(ABC):
    metrics: tuple[Metric, ...] = (Metric("loss", weight=1),)

    @abstractmethod
    def cell(self, spec: DecoderSpec, ctx: "BuildContext") -> "nn.Cell":
        """From the hidden states, the routers' statistics and the columns to the metrics, as [1, N] or a scalar.

        All its operators must lie in its sub-cells, which are given to the last stage.
        """

    def columns(self, batch: Batch) -> dict[str, np.ndarray]:
        """What the cell needs besides the decoder's own inputs, each with a row for each sequence."""
        return {"labels": batch.labels, "loss_weights": batch.loss_weights}

    def report(self, values: dict[str, np.ndarray]) -> Metrics:
        """The fields that a step's line in `metrics.jsonl` gains, from `decode`'s values."""
        return {}

    def model(self, spec: DecoderSpec, ctx: "BuildContext") -> "nn.Cell":
        """The decoder with this objective, for one micro-batch of `encode`'s inputs."""
        from mindllm.objectives.cells import Model

        names = tuple(self._all_columns(_blank_batch(1, 1, has_mask=False), None))
        return Model(spec, ctx, self.cell(spec, ctx.on_last_stage()), names)

    def encode(self, batch: Batch, run: Execution, dropout_seeds: np.ndarray | None = None) -> Inputs:
        """Each input has a row for each micro-batch, with that micro-batch's sequences end to end."""
        columns = self._all_columns(batch, dropout_seeds)
        if run.kernels.varlen_attention:
            columns["mask_input"] = sample_ends(batch.segment_ids, run.micro_batches)
        return tuple(np.ascontiguousarray(column).reshape(run.micro_batches, -1) for column in columns.values())

    def blank_inputs(self, run: Execution) -> Inputs:
        """Zeros of the right shapes and types, to compile with."""
        batch = _blank_batch(run.micro_batches * run.micro_batch_size, run.seq_length, has_mask=run.mask == "tril")
        return self.encode(batch, run)

    def metric_weights(self) -> np.ndarray:
        """What each number of the cell's result counts for, in the result's shape."""
        weights = [metric.weight for metric in self.metrics for _ in range(metric.size)]
        return np.array([weights] if len(weights) > 1 else weights[0], np.float32)

    def starts(self, name: str) -> list[int]:
        """Where each metric of this name starts in the cell's result."""
        ends = np.cumsum([metric.size for metric in self.metrics]).tolist()
        return [end - metric.size for metric, end in zip(self.metrics, ends, strict=True) if metric.name == name]

    def decode(self, result: np.ndarray) -> dict[str, np.ndarray]:
        """For each name, a row for each metric that has it."""
        rows = defaultdict(list)
        ends = np.cumsum([metric.size for metric in self.metrics])
        for metric, values in zip(self.metrics, np.split(result.astype(float), ends[:-1]), strict=True):
            rows[metric.name].append(values)
        return {name: np.stack(values) for name, values in rows.items()}

    def _all_columns(self, batch: Batch, dropout_seeds: np.ndarray | None) -> dict[str, np.ndarray]:
        return {
            "input_ids": batch.input_ids,
            "position_ids": batch.position_ids,
            "mask_input": batch.segment_ids if batch.attention_mask is None else batch.attention_mask,
            "dropout_seeds": np.zeros_like(batch.input_ids) if dropout_seeds is None else dropout_seeds,
            "segment_ids": batch.segment_ids,
            **self.columns(batch),
        }


def _blank_batch(sequences: int, length: int, has_mask: bool) -> Batch:
    ids = np.zeros((sequences, length), np.int32)
    mask = np.zeros((sequences, length, length), np.uint8) if has_mask else None
    return Batch(ids, ids, ids, ids, np.zeros(ids.shape, np.float32), mask)


def sample_ends(segment_ids: np.ndarray, micro_batches: int) -> np.ndarray:
    """For each micro-batch, the tokens up to the end of each of its samples. Empty samples fill the list."""
    is_last = (np.diff(segment_ids, append=-1) != 0).reshape(micro_batches, -1)
    tokens = is_last.shape[1]
    ends = np.full((micro_batches, min(tokens, MAX_SAMPLES)), tokens, np.int64)
    for own, places in zip(ends, map(np.flatnonzero, is_last), strict=True):
        if len(places) > MAX_SAMPLES:
            raise UserError(
                f"data: a micro-batch holds {len(places):,} samples, and flash attention takes the lengths of "
                f"{MAX_SAMPLES:,}. Lower train.micro_batch, or set ascend.fused.varlen_attention to false"
            )
        own[: len(places)] = places + 1
    return ends
