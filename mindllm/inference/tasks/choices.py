"""Accuracy on multiple-choice questions, by subject and in all."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from mindllm.data.formats.schemas import LETTERS
from mindllm.data.questions import Questions
from mindllm.inference.tasks.base import ScoredRow, Scores


class ChoicesTask:
    """The model's answer is the option whose letter has the largest logit."""

    def __init__(self, rows: Questions) -> None:
        self.options, self._rows = rows.options, rows

    def score(self, scored: Iterable[ScoredRow]) -> Scores:
        """Questions that come without answers get the model's `answers` alone, by subject and id."""
        answers, are_right, losses = defaultdict[str, dict](dict), defaultdict(list), []
        for row, sums in scored:
            for origin, (loss, *logits) in zip(row.origins, sums.tolist(), strict=True):
                question = self._rows.questions[origin.question]
                chosen = max(range(len(question.choices)), key=logits.__getitem__)
                answers[question.subject][question.id] = LETTERS[chosen]
                are_right[question.subject].append(chosen == question.answer)
                losses.append(loss)
        if not self._rows.has_answers:
            return {"answers": dict(answers)}
        subjects = {name: {"accuracy": fmean(own), "questions": len(own)} for name, own in sorted(are_right.items())}
        accuracy = sum(map(sum, are_right.values())) / len(losses)
        return {"loss": fmean(losses), "accuracy": accuracy, "questions": len(losses), "subjects": subjects}
