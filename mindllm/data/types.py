"""What every format is turned into before it is collated, and the report of what that dropped or cut."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mindllm.spec.execution import MAX_SAMPLES

IGNORE = -100  # the label of a position that has no target
SIDES = ("chosen", "rejected")  # of a preference pair
_MAX_ITEMS = 100  # that one note names


class Origin(NamedTuple):
    """Where a sample came from and, in ChID, what it asks. With no `question`, a `candidate` is one of SIDES."""

    file: int  # an index into the `files` of its rows
    record: int  # counted from 1; the line, in a file that has a record a line
    question: int = -1
    candidate: int = -1
    answer: int = -1


class Sample(NamedTuple):
    """A document, a piece of a long one, or a conversation.

    `labels` is not shifted, and is one longer than `tokens`: the target of `tokens[i]` is `labels[i + 1]`.
    """

    tokens: np.ndarray
    labels: np.ndarray
    origin: Origin


class PackedSequence(NamedTuple):
    """The samples of one row, end to end and without padding."""

    tokens: np.ndarray
    labels: np.ndarray  # shifted, and as long as `tokens`
    lengths: np.ndarray  # of each sample
    origins: Sequence[Origin] = ()
    reference_logps: np.ndarray | None = None  # of each sample, under DPO

    @property
    def has_pairs(self) -> bool:
        """Whether its samples are preference pairs: each chosen reply, and then its rejected one."""
        last = Origin(*self.origins[-1]) if len(self.origins) else Origin(0, 0)
        return last.candidate >= 0 and last.question < 0 and last.answer < 0

    def in_cross_entropy(self) -> np.ndarray:
        """The tokens that have a target, but for those of rejected replies."""
        is_target = self.labels != IGNORE
        return is_target & (np.arange(len(self.lengths)) % 2 == 0).repeat(self.lengths) if self.has_pairs else is_target

    def counts(self) -> tuple[int, int]:
        """The tokens that are `in_cross_entropy`, and the samples that have any."""
        trained = self.in_cross_entropy()
        starts = self.lengths.cumsum() - self.lengths
        return np.count_nonzero(trained), np.count_nonzero(np.logical_or.reduceat(trained, starts))

    def sample_targets(self) -> np.ndarray:
        return np.add.reduceat(self.labels != IGNORE, self.lengths.cumsum() - self.lengths, dtype=np.int32)


EMPTY_ROW = PackedSequence(*np.zeros((3, 0), np.int32))


def most_pairs(seq_length: int) -> int:
    """In a row. Its padding counts as one more of the samples whose lengths flash attention takes."""
    return min(seq_length, MAX_SAMPLES - 1) // 2


def lengths_from_ends(is_end: np.ndarray) -> np.ndarray:
    """Sample lengths of a row whose samples' last tokens are marked. What follows the last mark is a sample too."""
    return np.diff(np.flatnonzero(is_end[:-1]), prepend=-1, append=len(is_end) - 1)


def document_row(values: np.ndarray, end_id: int, eod_mask_loss: bool) -> PackedSequence:
    """A row from a stretch of a token stream, one longer than the row, in which only end tokens mark documents."""
    tokens, labels = values[:-1], values[1:]
    is_end = tokens == end_id
    return PackedSequence(
        tokens, np.where(is_end, IGNORE, labels) if eod_mask_loss else labels, lengths_from_ends(is_end)
    )


class Batch(NamedTuple):
    """One data-parallel rank's rows of one optimizer step. Arrays are [rows, seq_length] unless noted."""

    input_ids: np.ndarray  # int32
    position_ids: np.ndarray  # int32
    segment_ids: np.ndarray  # int32; 0 is padding, and tokens attend only within their segment
    labels: np.ndarray  # int32, already shifted; -100 where there is no target
    loss_weights: np.ndarray  # float32; they sum to 1 over the global batch
    attention_mask: np.ndarray | None = None  # uint8 [rows, seq_length, seq_length]; 1 = may attend
    pair_weights: np.ndarray | None = None  # float32 [rows, most_pairs]; they sum to 1 over the global batch
    reference_logps: np.ndarray | None = None  # float32; each reply's, shared evenly among its targets

    def take(self, rows: slice | np.ndarray) -> "Batch":
        return Batch._make(None if column is None else column[rows] for column in self)


@dataclass
class Report:
    rows: int = 0
    positions: int = 0  # rows x seq_length
    tokens: int = 0  # the positions that are not padding
    targets: int = 0
    reasons: Counter[str] = field(default_factory=Counter)  # samples dropped, by cause
    cuts: Counter[str] = field(default_factory=Counter)  # samples kept in part, by cause
    examples: dict[str, str] = field(default_factory=dict)  # where each cause first applied
    notes: dict[str, Counter[str]] = field(default_factory=dict)  # what is said of a source, and of which items

    @property
    def dropped(self) -> int:
        return self.reasons.total()

    @property
    def fill(self) -> float:
        return self.tokens / max(self.positions, 1)

    def drop(self, cause: str, place: str) -> None:
        self.reasons[cause] += 1
        self.examples.setdefault(cause, place)

    def cut(self, cause: str, place: str) -> None:
        self.cuts[cause] += 1
        self.examples.setdefault(cause, place)

    def note(self, source: str, cause: str, item: str) -> None:
        self._count(f"{source}: {cause}", item, 1)

    def _count(self, heading: str, item: str, count: int) -> None:
        items = self.notes.setdefault(heading, Counter())
        items[item if item in items or len(items) < _MAX_ITEMS else "others"] += count

    def add(self, other: "Report") -> None:
        self.rows += other.rows
        self.positions += other.positions
        self.tokens += other.tokens
        self.targets += other.targets
        self.reasons += other.reasons
        self.cuts += other.cuts
        self.examples = other.examples | self.examples
        for heading, items in other.notes.items():
            for item, count in items.items():
                self._count(heading, item, count)

    @classmethod
    def total(cls, reports: Iterable["Report"]) -> "Report":
        total = cls()
        for report in reports:
            total.add(report)
        return total

    def losses(self) -> list[str]:
        """A line for each cause of dropping or cutting."""
        return [
            f"{verb} {count:,}: {cause} (first: {self.examples[cause]})"
            for verb, causes in (("dropped", self.reasons), ("cut", self.cuts))
            for cause, count in causes.most_common()
        ]

    def warnings(self) -> list[str]:
        """A line for each note, with how often it applied."""
        lines = []
        for heading, items in self.notes.items():
            counted = ", ".join(item + f" ({count:,}x)" * (count > 1) for item, count in items.items())
            lines.append(heading + ("" if "" in items else ": ") + counted)
        return lines

    def summary(self) -> str:
        size = f"{self.rows:,} rows, {self.tokens:,} tokens ({self.targets:,} trained), {self.fill:.1%} full"
        return "\n  ".join([size, *self.losses()])

    def as_json(self) -> dict[str, Any]:
        counts = {name: value for name, value in vars(self).items() if name != "notes"}
        return counts | {"dropped": self.dropped, "cut": self.cuts.total(), "fill": self.fill}
