"""A conversation as a Jinja chat template writes it: the text, and where in it each reply stands."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from mindllm.data.chat import template_process
from mindllm.data.formats.conversations import Conversation, ToolCall, Turn, split_reasoning
from mindllm.data.formats.fields import BadRecord
from mindllm.errors import UserError, brief
from mindllm.tokenizers import Tokenizer

REMEDY = "Set data.chat_format: plain, or put another chat_template.jinja beside the tokenizer"
_REPLIES_AT_ONCE = 8
_PROBE = "Zq0"  # a text that no template has of its own
_QUESTION, _REPLY = Turn("user", "Hello"), Turn("assistant", _PROBE)
_CALL = Turn("assistant", "", calls=(ToolCall("probe", {"text": _PROBE}, "call00001"),))


class ReplySpan(NamedTuple):
    start: int
    end: int
    is_closed: bool  # by a special token


class _Style(NamedTuple):
    """How a template wants its messages. Most take the defaults, which are what transformers documents."""

    needs_parts: bool = False
    takes_parts: bool = False
    spelled_arguments: bool = False


class Renderer:
    """`for_tools` is the template for conversations with tools, where a tokenizer has one apart."""

    def __init__(self, tokenizer: Tokenizer, template: str, for_tools: str | None) -> None:
        self._templates, self._special = (template, for_tools or template), tokenizer.special_pattern
        self._names = {f"{role}_token": tokenizer.spelling(role) or "" for role in ("bos", "eos", "pad", "unk")}
        in_parts = self._tried(_REPLY, _Style(needs_parts=True))
        takes_parts = _PROBE in in_parts and not re.search("type.: .text", in_parts)  # and does not print the list
        self._style = _Style(takes_parts and _PROBE not in self._tried(_REPLY, _Style()), takes_parts)
        try:
            _, found, after = self._render(Conversation([_QUESTION, _REPLY]), (2, False))[0].rpartition(_PROBE)
            if not found:
                raise BadRecord("it does not print the reply")
            self.prompt(Conversation([_QUESTION]))
        except BadRecord as error:
            raise UserError(f"The chat template cannot lay out a prompt and a reply: {error}. {REMEDY}.") from error
        self._closing = closing[0] if (closing := self._special.search(after)) else None

    def closings(self) -> set[str]:
        """The special tokens that end a reply, with and without a call of a tool."""
        found = {self._closing} if self._closing else set()
        with suppress(BadRecord):
            [(text, reply)] = self.replies(Conversation([_QUESTION, _CALL]), [1])
            found.update(self._special.findall(text, 0, reply.end)[-1:] if reply.is_closed else ())
        return found

    def prompt(self, conversation: Conversation) -> str:
        return self._render(conversation, (len(conversation.turns), True))[0]

    def replies(self, conversation: Conversation, turns: Sequence[int]) -> Iterator[tuple[str, ReplySpan]]:
        """For each of these turns, the text up to its end. That starts with the prompt that it gets at inference."""
        for first in range(0, len(turns), _REPLIES_AT_ONCE):
            some = turns[first : first + _REPLIES_AT_ONCE]
            texts = iter(self._render(conversation, *(cut for at in some for cut in ((at, True), (at + 1, False)))))
            yield from (self._reply(conversation, at, next(texts), next(texts)) for at in some)

    def _reply(self, conversation: Conversation, at: int, prompt: str, whole: str) -> tuple[str, ReplySpan]:
        if not whole.startswith(prompt):
            whole = prompt + self._after(prompt, conversation, at)
        if self._closing:
            if (found := whole.rfind(self._closing, len(prompt))) >= 0:
                return whole, ReplySpan(len(prompt), found + len(self._closing), True)
            for special in self._special.finditer(whole, len(prompt)):
                if not whole[special.end() :].strip():
                    return whole, ReplySpan(len(prompt), special.end(), True)
        return whole, ReplySpan(len(prompt), max(len(prompt), len(whole.rstrip())), False)

    def _after(self, prompt: str, conversation: Conversation, at: int) -> str:
        """What the model must write, where the finished conversation does not start with the prompt.

        DeepSeek-R1's prompt opens the reasoning, and its finished replies have none. Mistral's moves the system prompt.
        """
        turn = conversation.turns[at]
        inline, text = split_reasoning(turn.text)
        bare, probe = (
            self._render(conversation._replace(turns=[*conversation.turns[:at], last]), (at + 1, False))[0]
            for last in (Turn("assistant", text, calls=turn.calls), _REPLY)
        )
        start = len(os.path.commonprefix([bare, probe.rpartition(_PROBE)[0]]))  # noqa: RUF071
        cut = (special.start() for special in self._special.finditer(bare) if special.start() < start < special.end())
        body = bare[next(cut, start) :]
        if prompt.rstrip().endswith("<think>"):
            return f"{turn.reasoning.strip() or inline}\n</think>\n\n{body}"
        return body

    @cached_property
    def _calling_style(self) -> _Style:
        styles = (self._style, self._style._replace(spelled_arguments=True))
        return next((style for style in styles if _PROBE in self._tried(_CALL, style)), self._style)

    def _tried(self, reply: Turn, style: _Style) -> str:
        with suppress(BadRecord):
            return self._render(Conversation([_QUESTION, reply]), (2, False), style=style)[0]
        return ""

    def _render(self, conversation: Conversation, *cuts: tuple[int, bool], style: _Style | None = None) -> list[str]:
        """For each cut, so many turns, with or without the opening of a reply."""
        turns = conversation.turns[: max(count for count, _ in cuts)]
        style = style or (self._calling_style if any(turn.calls for turn in turns) else self._style)
        variables = {
            **self._names,
            "documents": None,
            **conversation.options,
            "tools": list(conversation.tools) or None,
        }
        variables["messages"] = [_message(turn, style) for turn in turns]
        try:
            return template_process.render(self._templates[bool(conversation.tools)], variables, cuts)
        except template_process.Declined as error:
            remedy = "Mend the record, set data.skip_bad_records: true, or choose another data.chat_format"
            raise BadRecord(f"the chat template says: {brief(error).rstrip('.')}", remedy) from error
        except template_process.Unusable as error:
            raise UserError(f"The tokenizer's chat template {brief(error)}. {REMEDY}.") from error


def _message(turn: Turn, style: _Style) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.text, **turn.extras}
    if style.needs_parts or (turn.parts and style.takes_parts):
        message["content"] = [{"type": "text", "text": part} for part in turn.parts or [turn.text]]
    if turn.reasoning:
        message["reasoning_content"] = message["thinking"] = turn.reasoning  # as transformers gives it both names
    if turn.calls:
        message["tool_calls"] = [_call(call, style) for call in turn.calls]
    return message


def _call(call: ToolCall, style: _Style) -> dict[str, Any]:
    is_spelled = style.spelled_arguments and not isinstance(call.arguments, str)
    arguments = json.dumps(call.arguments, ensure_ascii=False) if is_spelled else call.arguments
    return {"type": "function", "function": {"name": call.name, "arguments": arguments}} | (
        {"id": call.id} if call.id else {}
    )


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A conversation, or a part of one, with every string in it changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {change(key): with_texts(item, change) for key, item in value.items()}
    if isinstance(value, Sequence):
        items = [with_texts(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else items
    return value


def strings(value: Any) -> Iterator[str]:
    """Those among the values of some JSON."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | Sequence):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from strings(item)
