"""Rows to a stream of batches, through MindSpore's dataset engine."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from mindllm.config.schema import Config
from mindllm.config.section import changed
from mindllm.data.collation import collate, collate_share
from mindllm.data.dataset import Dataset
from mindllm.data.types import EMPTY_ROW, Batch
from mindllm.errors import UserError
from mindllm.spec.execution import MAX_SAMPLES

logger = logging.getLogger(__name__)

_ENDLESS = 2**31 - 1
_PLANNED_ROWS = 4096  # The order is worked out this far ahead.
_PREFETCHED_BATCHES = 2


def step_rows(rows: Dataset, config: Config, first_row: int, steps: int = 1) -> np.ndarray:
    """The indices of the global batches that follow `first_row` rows of the run, as [steps, global_batch]."""
    return _rows_from(rows, config, first_row, steps * config.train.global_batch).reshape(steps, -1)


def batch_history(run: Mapping[str, Any]) -> list[list[int]]:
    """Each global batch of a recorded run, after the steps and the rows that came before it."""
    return list(run.get("batches") or [[0, 0, run["settings"]["train.global_batch"]]])


def rows_of_step(rows: Dataset, config: Config, step: int, run: Mapping[str, Any]) -> np.ndarray:
    """With the batch sizes that a recorded `run` has used, if there is one."""
    history = batch_history(run) if run else [[0, 0, config.train.global_batch]]
    steps, first_row, size = next(batch for batch in reversed(history) if batch[0] < step)
    return _rows_from(rows, config, first_row + (step - 1 - steps) * size, size)


def _rows_from(rows: Dataset, config: Config, first_row: int, count: int) -> np.ndarray:
    return rows.order(np.arange(first_row, first_row + count), config.seed if config.data.shuffle else None)


def with_mask_if_crowded(config: Config, datasets: Iterable[Dataset]) -> Config:
    """For cards: a mask in place of the samples' lengths, if a micro-batch may hold more than their kernel takes."""
    in_a_row = max(rows.most_samples for rows in datasets) * (2 if config.dpo else 1)  # Rejected ones are not counted.
    most, fused = config.micro_batch * (1 + in_a_row), config.ascend.fused
    takes_lengths = fused.varlen_attention and config.data.isolates_samples and config.data.mask == "segments"
    if most <= MAX_SAMPLES or not takes_lengths or config.parallel.cp > 1:  # Rows that need cp leave a mask no room.
        return config
    logger.info(
        "varlen_attention: using a mask, because a micro-batch may hold %d samples, and the kernel takes %d",
        most,
        MAX_SAMPLES,
    )
    return changed(config, ascend={"fused": {"varlen_attention": False}})


def train_dataset(rows: Dataset, config: Config, *, first_row: int = 0, dp_rank: int) -> Any:
    """An endless `mindspore.dataset` of one rank's batches. Its columns are the fields of Batch that are in use."""
    import mindspore.dataset as ds

    ds.config.set_prefetch_size(_PREFETCHED_BATCHES)  # The default keeps dozens of masks in memory.
    in_use = {"attention_mask": config.data.mask == "tril", "pair_weights": config.dpo, "reference_logps": config.dpo}
    columns = [name for name in Batch._fields if in_use.get(name, True)]
    return ds.GeneratorDataset(_Steps(rows, config, first_row, dp_rank), columns, shuffle=False)


def train_batches(rows: Dataset, config: Config, *, first_row: int = 0, dp_rank: int) -> Iterator[Batch]:
    """One rank's share of every step from `first_row` on. Rows mark the place, as the global batch may change."""
    dataset = train_dataset(rows, config, first_row=first_row, dp_rank=dp_rank)
    try:
        for columns in dataset.create_dict_iterator(num_epochs=1, output_numpy=True):
            yield Batch(**columns)
    except RuntimeError as error:  # MindSpore hands on whatever the source raised as the text of a trace.
        if refusal := re.search(rf"^{UserError.__name__}: (.+)", str(error), re.MULTILINE):
            raise UserError(refusal[1]) from error
        raise


def eval_batches(rows: Dataset, config: Config, *, batch_rows: int, dp_rank: int) -> Iterator[Batch]:
    """One rank's share of a single pass in order. Empty rows fill the last batch; the weights of the pass sum to 1.

    Every token counts equally, whatever `data.loss_average` is, so that the loss is the log of the perplexity.
    """
    data = config.data.model_copy(update={"loss_average": "token"})
    for start in range(0, len(rows), batch_rows):
        mine = np.split(np.arange(start, start + batch_rows), config.parallel.dp)[dp_rank]
        chosen = [rows[i] if i < len(rows) else EMPTY_ROW for i in mine]
        yield collate(chosen, data, pad_id=rows.pad_id, divisor=rows.targets)


class _Steps:
    """The source of `train_dataset`. Every iteration starts at the first row, since MindSpore probes it for shapes."""

    def __init__(self, rows: Dataset, config: Config, first_row: int, dp_rank: int) -> None:
        self.rows, self.config, self.first_row, self.dp_rank = rows, config, first_row, dp_rank

    def __len__(self) -> int:
        return _ENDLESS  # Without a length, MindSpore would count the steps.

    def __deepcopy__(self, memo: object) -> "_Steps":
        return self  # MindSpore copies a pipeline for each iterator; open files stay shared.

    def __iter__(self) -> Iterator[tuple[np.ndarray, ...]]:
        rows, config = self.rows, self.config
        ahead = max(_PLANNED_ROWS // config.train.global_batch, 1)
        for first in itertools.count(self.first_row, ahead * config.train.global_batch):
            for indices in step_rows(rows, config, first, ahead):
                mine = indices.reshape(config.parallel.dp, -1)[self.dp_rank]
                batch = collate_share([rows[i] for i in mine], rows.counts(indices), config, pad_id=rows.pad_id)
                yield tuple(column for column in batch if column is not None)
