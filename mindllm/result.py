"""What every operation returns, and a line of the doctor's result."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal


class Result(dict[str, Any]):
    """The fields that `--json` prints. As a string, it is the text that a person sees."""

    def __init__(self, summary: str, /, **fields: Any) -> None:
        super().__init__(fields)
        self.summary = summary

    @property
    def passed(self) -> bool:
        return bool(self.get("passed", True))

    def __str__(self) -> str:
        return self.summary


def finite(value: Any) -> Any:
    """JSON has no infinity or NaN, so these become null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True)
class Finding:
    subject: str
    verdict: Literal["ok", "FAILED", "warning", "skipped", "note"]
    detail: str
    figures: dict[str, object] = field(default_factory=dict)

    @classmethod
    def judged(cls, subject: str, passed: bool, detail: str, **figures: object) -> "Finding":
        return cls(subject, "ok" if passed else "FAILED", detail, figures)

    def __str__(self) -> str:
        return f"{self.verdict:8}{self.subject}: {self.detail}"
