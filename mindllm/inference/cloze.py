"""ChID accuracy, from the scores of each sample."""

from collections.abc import Callable, Iterator

import numpy as np

from mindllm.config.data import DataConfig
from mindllm.data import Batch, Dataset, collate
from mindllm.data.formats.chid import answer_ids
from mindllm.data.types import Origin
from mindllm.tokenizers import Tokenizer


def is_cloze(rows: Dataset) -> bool:
    return any(origin.answer >= 0 for origin in rows[0].origins)


class ChidTask:
    """One pass over ChID rows.

    A fine-tuning sample is right if its answer has the largest logit of the ten options. Of a blank's zero-shot
    samples, the one with the lowest mean loss is chosen.
    """

    def __init__(self, rows: Dataset, data: DataConfig, tokenizer: Tokenizer) -> None:
        self._rows, self._data = rows, data
        zero_shot = rows[0].origins[0].candidate >= 0
        self.options = () if zero_shot else tuple(data.mindrecord.answer_ids or answer_ids(tokenizer))

    def score(self, token_scores: Callable[[Batch], np.ndarray], batch_rows: int) -> dict[str, float]:
        """`token_scores` is an `Evaluator`'s, with these options."""
        loss = 0.0
        chosen: dict[object, tuple[float, bool]] = {}  # for each blank: the lowest mean loss, and if that one is right
        for origin, targets, scores in self._samples(token_scores, batch_rows):
            loss += float(scores[0])
            if self.options:
                chosen[len(chosen)] = (0.0, scores[1:].argmax() == origin.answer)
                continue
            blank, mean = (origin.file, origin.question), scores[0] / targets
            if blank not in chosen or mean < chosen[blank][0]:
                chosen[blank] = (mean, origin.candidate == origin.answer)
        right = sum(bool(is_right) for _, is_right in chosen.values())
        return {"loss": loss / self._rows.targets, "accuracy": right / len(chosen), "blanks": len(chosen)}

    def _samples(
        self, token_scores: Callable[[Batch], np.ndarray], batch_rows: int
    ) -> Iterator[tuple[Origin, int, np.ndarray]]:
        """Each sample's origin, the number of its targets, and the sum of their scores."""
        for start in range(0, len(self._rows), batch_rows):
            rows = [self._rows[i] for i in range(start, min(start + batch_rows, len(self._rows)))]
            batch = collate(rows, self._data, pad_id=self._rows.pad_id, divisor=1)
            for row, scores in zip(rows, token_scores(batch), strict=True):
                sums = np.add.reduceat(scores, row.lengths.cumsum() - row.lengths, dtype=np.float64)
                yield from zip(row.origins, row.sample_targets(), sums, strict=True)
