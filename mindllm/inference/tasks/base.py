from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from mindllm.data.types import PackedSequence

Scores = dict[str, Any]


class ScoredRow(NamedTuple):
    row: PackedSequence
    sums: np.ndarray  # [samples, 1 + options]: over each sample's targets, the loss and then each option's logit


class Task(Protocol):
    options: tuple[int, ...]  # the tokens whose logits it needs

    def score(self, scored: Iterable[ScoredRow]) -> Scores:
        """From one pass over the rows."""
