"""What every operation returns."""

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
