"""Rows as a person wants to see them."""

import itertools
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mindllm.config.schema import Config
from mindllm.data.collation import collate, loss_divisor
from mindllm.data.dataset import Dataset
from mindllm.data.loader import rows_of_step
from mindllm.data.sources import suffix
from mindllm.data.types import IGNORE, SIDES, PackedSequence
from mindllm.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

OPEN, CLOSE = "⟦", "⟧"
SPELLED_OPEN, SPELLED_CLOSE = "⌜", "⌝"
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # which a terminal would obey


@dataclass(frozen=True)
class Preview:
    rows: list[dict[str, Any]]

    def as_json(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def summary(self) -> str:
        lines = [f"Trained tokens are in {OPEN}brackets{CLOSE}."]
        for row in self.rows:
            tokens, targets = sum(map(bool, row["segment_ids"])), sum(label != IGNORE for label in row["labels"])
            lines.append(f"\nRow {row['row']}: {tokens} tokens, {targets} trained")
            lines += [f"--- {_place(sample)}\n{sample['text']}" for sample in row["samples"]]
        if any(SPELLED_OPEN in line for line in lines):
            lines[0] += f" In {SPELLED_OPEN}corners{SPELLED_CLOSE} is text that only spells a special token."
        return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], "\n".join(lines))


def show(
    rows: Dataset,
    config: Config,
    tokenizer: Tokenizer,
    *,
    count: int | None = None,
    step: int | None = None,
    run: Mapping[str, Any] = {},
) -> Preview:
    """The first `count` rows unshuffled, or the rows of `step` in the recorded `run`, counted from 1."""
    if step is None:
        indices = rows.order(np.arange(min(count or 3, len(rows))), None)
    else:
        if run and run["data"] != rows.fingerprint:
            logger.warning(
                "The run in %s trained on other rows, since data or tokenizer have changed.", config.output_dir
            )
        indices = rows_of_step(rows, config, step, run)
    data = config.data.model_copy(update={"mask": "segments"})
    divisor = loss_divisor(rows.counts(indices), data)
    shown = []
    for index in indices[:count].tolist():
        row = rows[index]
        batch = collate([row], data, pad_id=rows.pad_id, divisor=divisor)
        columns = {name: column[0].tolist() for name, column in batch._asdict().items() if column is not None}
        shown.append({"row": index, **columns, "samples": _samples(row, rows, tokenizer)})
    return Preview(shown)


def _place(sample: dict[str, Any]) -> str:
    is_by_line = suffix(Path(sample["file"])) in (".jsonl", ".ndjson", ".txt", ".csv", ".tsv")
    side = f", {sample['side']}" if "side" in sample else ""
    return f"{sample['file']}, {'line' if is_by_line else 'record'} {sample['record']}{side}"


def _samples(row: PackedSequence, rows: Dataset, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    ends = row.lengths.cumsum()[:-1]
    return [
        {"file": rows.files[origin.file], "record": origin.record, "text": _marked(tokens, labels, tokenizer)}
        | ({"side": SIDES[origin.candidate]} if row.has_pairs else {})
        for origin, tokens, labels in zip(
            row.origins, np.split(row.tokens, ends), np.split(row.labels, ends), strict=True
        )
    ]


def _marked(tokens: np.ndarray, labels: np.ndarray, tokenizer: Tokenizer) -> str:
    """A target that is not the next token, such as the stop after a Baichuan reply, is shown before that token."""
    marks: list[tuple[int, bool]] = []
    for token, target in itertools.zip_longest(tokens.tolist(), [IGNORE, *labels.tolist()]):
        if target != IGNORE:
            marks.append((target, True))
        if token not in (None, target):
            marks.append((token, False))
    spellings = tokenizer.special_spellings
    text = ""
    for special, stretch in itertools.groupby(marks, lambda mark: mark[0] in spellings):
        shown, before = "", list[int]()
        for trained, run in itertools.groupby(stretch, lambda mark: mark[1]):
            ids = [id_ for id_, _ in run]
            part = "".join(spellings[id_] for id_ in ids) if special else tokenizer.decode_after(before, ids)
            shown, before = shown + (f"{OPEN}{part}{CLOSE}" if trained else part), ids
        text += shown if special else _with_corners(shown, tokenizer)
    return text.replace(CLOSE + OPEN, "")


def _with_corners(text: str, tokenizer: Tokenizer) -> str:
    """Around what spells a special token, even where a bracket falls within it."""
    spelled = set(tokenizer.special_pattern.findall(text.replace(OPEN, "").replace(CLOSE, "")))
    patterns = [
        f"[{OPEN}{CLOSE}]?".join(map(re.escape, spelling)) for spelling in sorted(spelled, key=len, reverse=True)
    ]
    return re.sub("|".join(patterns), rf"{SPELLED_OPEN}\g<0>{SPELLED_CLOSE}", text) if patterns else text
