"""A reply's text as its tokens come: stop strings, and tool calls in Qwen's format."""

import json
import re
from collections.abc import Callable, Sequence

from mindllm.data.formats.conversations import ToolCall

_CALL_OPENS = "<tool_call>"
_CALL = re.compile(rf"\s*{_CALL_OPENS}(.*?)</tool_call>\s*", re.DOTALL)


class Reply:
    """What `add` gives is final. It holds back text that may yet become a character, a stop string or a call."""

    def __init__(
        self, decode: Callable[[list[int]], str], stops: Sequence[str] = (), calls_tools: bool = False
    ) -> None:
        self._decode, self._stops, self._calls_tools = decode, stops, calls_tools
        self.ids: list[int] = []
        self.text = ""  # all that has been given
        self.calls: list[ToolCall] = []
        self.is_stopped = False  # by a stop string

    def add(self, token: int, is_last: bool = False) -> str:
        self.ids.append(token)
        text = self._decode(self.ids)
        if places := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            text, self.is_stopped = text[: min(places)], True
        if not (is_last or self.is_stopped):
            text = self._settled(text)
        elif self._calls_tools:
            text, self.calls = split_calls(text)
        new = text[len(self.text) :]
        self.text += new
        return new

    def _settled(self, text: str) -> str:
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")
        marks = [*self._stops, *[_CALL_OPENS] * self._calls_tools]
        starts = range(max(len(text) - max(map(len, marks), default=0), 0), len(text))
        text = text[: next((at for at in starts if any(mark.startswith(text[at:]) for mark in marks)), None)]
        return text.partition(_CALL_OPENS)[0].rstrip() if self._calls_tools else text


def split_calls(text: str) -> tuple[str, list[ToolCall]]:
    """The text around the calls, and those. If any is broken, all stays text, for the client to see."""
    try:
        found = [json.loads(body) for body in _CALL.findall(text)]
        calls = [ToolCall(call["name"], call.get("arguments", {})) for call in found]
    except (ValueError, KeyError, TypeError, RecursionError):
        return text, []
    if not all(isinstance(call.name, str) for call in calls):
        return text, []
    return "\n".join(filter(None, _CALL.split(text)[::2])), calls
