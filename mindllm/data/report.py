"""What preparing made of the data."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Report:
    rows: int = 0
    positions: int = 0  # rows x seq_length
    tokens: int = 0  # the positions that are not padding
    targets: int = 0
    reasons: Counter[str] = field(default_factory=Counter)  # samples dropped, by cause
    cuts: Counter[str] = field(default_factory=Counter)  # samples kept in part, by cause
    examples: dict[str, str] = field(default_factory=dict)  # where each cause first applied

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

    def add(self, other: "Report") -> None:
        self.rows += other.rows
        self.positions += other.positions
        self.tokens += other.tokens
        self.targets += other.targets
        self.reasons += other.reasons
        self.cuts += other.cuts
        self.examples = other.examples | self.examples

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

    def summary(self) -> str:
        size = f"{self.rows:,} rows, {self.tokens:,} tokens ({self.targets:,} trained), {self.fill:.1%} full"
        return "\n  ".join([size, *self.losses()])

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"dropped": self.dropped, "cut": self.cuts.total(), "fill": self.fill}
