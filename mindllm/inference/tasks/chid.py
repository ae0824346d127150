"""ChID accuracy, from the scores of each sample."""

from collections.abc import Iterable

from mindllm.config.data import DataConfig
from mindllm.data import Dataset
from mindllm.data.formats.chid import answer_ids
from mindllm.inference.tasks.base import ScoredRow, Scores
from mindllm.tokenizers import Tokenizer


def is_cloze(rows: Dataset) -> bool:
    return any(origin.answer >= 0 for origin in rows[0].origins)


class ChidTask:
    """One pass over ChID rows.

    A fine-tuning sample is right if its answer has the largest logit of the ten options. Of a blank's zero-shot
    samples, the one with the lowest mean loss is chosen.
    """

    def __init__(self, rows: Dataset, data: DataConfig, tokenizer: Tokenizer) -> None:
        self._rows = rows
        zero_shot = rows[0].origins[0].candidate >= 0
        self.options = () if zero_shot else tuple(data.mindrecord.answer_ids or answer_ids(tokenizer))

    def score(self, scored: Iterable[ScoredRow]) -> Scores:
        loss = 0.0
        chosen: dict[object, tuple[float, bool]] = {}  # for each blank: the lowest mean loss, and if that one is right
        samples = (each for row, sums in scored for each in zip(row.origins, row.sample_targets(), sums, strict=True))
        for origin, targets, scores in samples:
            loss += float(scores[0])
            if self.options:
                chosen[len(chosen)] = (0.0, scores[1:].argmax() == origin.answer)
                continue
            blank, mean = (origin.file, origin.question), scores[0] / targets
            if blank not in chosen or mean < chosen[blank][0]:
                chosen[blank] = (mean, origin.candidate == origin.answer)
        right = sum(bool(is_right) for _, is_right in chosen.values())
        return {"loss": loss / self._rows.targets, "accuracy": right / len(chosen), "blanks": len(chosen)}
