"""What every operation returns."""

import math
from typing import Any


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
