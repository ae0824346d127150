"""Forward graphs in any layout: the held-out loss, and the scores of tokens and samples."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from mindspore import Tensor

from mindllm import heartbeat
from mindllm.config.schema import Config
from mindllm.data import Batch, Dataset, collate, eval_batches
from mindllm.data.collation import attention_mask
from mindllm.data.types import IGNORE
from mindllm.inference.tasks import ScoredRow, Scores, task_of
from mindllm.nn import Layer
from mindllm.objectives import CrossEntropyOnly, Objective, TokenScores, by_segment
from mindllm.runtime.context import BuildContext
from mindllm.runtime.parameters import compile_graph
from mindllm.runtime.world import World
from mindllm.spec.decoder import DecoderSpec
from mindllm.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_HELD_OUT_LOSS = CrossEntropyOnly()


class Forward(Layer):
    """An objective on one micro-batch for each stage, with no dropout."""

    def __init__(self, spec: DecoderSpec, ctx: BuildContext, objective: Objective) -> None:
        super().__init__()
        self.network = ctx.over_micro_batches(objective.model(spec, ctx))
        self.set_train(False)

    def construct(self, *inputs: Tensor) -> Tensor:
        return self.network(*inputs)


class Evaluator:
    """Compiles forward graphs as they are needed. Beside a training step, use it once that step has compiled.

    MindSpore interleaves only a graph that has a backward pass. So each segment is a plain pipeline in a graph of its
    own, whose result the next one takes in place of the tokens.
    """

    def __init__(self, spec: DecoderSpec, ctx: BuildContext, config: Config, world: World) -> None:
        self._spec, self._ctx, self._config, self._world = spec, ctx.for_inference(), config, world
        self._share = ctx.mesh.loss_share(ctx.rank)
        self._cells: dict[tuple[int, Objective], Forward] = {}
        self._batch_rows = self._ctx.micro_batches * config.micro_batch * config.parallel.dp

    def cells(self, objective: Objective = _HELD_OUT_LOSS) -> list[Forward]:
        """One for each segment."""
        return [self._cell(*each) for each in enumerate(by_segment(objective, self._ctx.mesh))]

    def _cell(self, segment: int, objective: Objective) -> Forward:
        if (segment, objective) not in self._cells:
            ctx = replace(self._ctx, segment=segment)
            cell, (ids, *others) = Forward(self._spec, ctx, objective), objective.blank_inputs(ctx)
            first = Tensor(ids.repeat(self._spec.embedding.hidden.size, 1), ctx.dtype) if segment else ids
            compile_graph(cell, first, *others)
            self._cells[segment, objective] = cell
        return self._cells[segment, objective]

    def run(self, batch: Batch, objective: Objective = _HELD_OUT_LOSS) -> Tensor:
        """On this rank's share of a batch, which holds one micro-batch for each stage."""
        heartbeat.beat()
        count, result = self._ctx.micro_batches, None
        for cell, own in zip(self.cells(objective), by_segment(objective, self._ctx.mesh), strict=True):
            ids, *others = map(Tensor, own.encode(batch, self._ctx))
            result = cell(ids if result is None else result.reshape(count, -1), *others)
        return result

    def __call__(self, rows: Dataset) -> float:
        """The mean cross-entropy of all trained tokens, on every rank."""
        batches = eval_batches(rows, self._config, batch_rows=self._batch_rows, dp_rank=self._world.dp_rank)
        losses = map(self.run, batches)
        return self._world.sum(math.fsum(float(loss) * self._share if self._share else 0.0 for loss in losses))

    def token_scores(self, batch: Batch, objective: TokenScores) -> np.ndarray:
        """Those of each target, as [rows, seq, scores], and 0 where there is no target.

        Every rank passes all the rows, however many and with no need of masks, and gets all their scores.
        """
        ctx, dp, dp_rank = self._ctx, self._config.parallel.dp, self._world.dp_rank
        count, parts = len(batch.labels), []
        for start in range(0, count, self._batch_rows):
            shares = (np.arange(start, start + self._batch_rows) % count).reshape(dp, -1)  # repeats fill the last
            share = batch.take(shares[dp_rank])
            mask = attention_mask(share.segment_ids) if ctx.mask == "tril" else None
            result = self.run(share._replace(attention_mask=mask), objective)
            scores = np.zeros((*shares.shape, ctx.seq_length, objective.size), np.float32)
            if self._share:
                own = objective.of_rank(result.asnumpy(), ctx, ctx.mesh.index("batch", ctx.rank))
                scores[dp_rank] = own / ctx.mesh.stride("dp")  # so many ranks have these rows
            parts += list(self._world.sum_array(scores))
        return np.concatenate(parts)[:count] * (batch.labels != IGNORE)[..., None]

    def row_scores(self, rows: Dataset, first: int = 0, objective: TokenScores | None = None) -> Iterator[ScoredRow]:
        """In order, from the `first` row on. Every rank gets them all."""
        objective = objective or TokenScores(self._ctx.micro_batches)
        data = self._config.data.model_copy(update={"mask": "segments"})
        for start in range(first, len(rows), self._batch_rows):
            taken = [rows[index] for index in range(start, min(start + self._batch_rows, len(rows)))]
            batch = collate(taken, data, pad_id=rows.pad_id, divisor=1)
            for row, scores in zip(taken, self.token_scores(batch, objective), strict=True):
                yield ScoredRow(row, np.add.reduceat(scores, row.lengths.cumsum() - row.lengths, dtype=np.float64))

    def scoring(self, rows: Dataset, tokenizer: Tokenizer) -> Callable[[], Scores]:
        """Compiles what these rows need. The function gives their `loss`, and what their task adds."""
        if (task := task_of(rows, self._config, tokenizer)) is None:
            self.cells()
            return lambda: {"loss": self(rows)}
        if self._config.data.packing and self._spec.depends_on_packing(self._ctx.seq_length):
            logger.warning(
                "This model's expert capacity or dynamic RoPE acts on a whole row, so each sample's score depends on "
                "those packed beside it. To score each alone, set data.packing=false."
            )
        self.cells(objective := TokenScores(self._ctx.micro_batches, task.options))
        return lambda: task.score(self.row_scores(rows, 0, objective))
