"""A model's own Jinja chat template."""

import json
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mindllm.data.chat import ChatFormat, Span
from mindllm.data.examples import Turn
from mindllm.data.records import BadRecord
from mindllm.errors import UserError
from mindllm.tokenizers import Tokenizer

_REMEDY = "Set data.chat_format: plain, or put another chat_template.jinja beside the tokenizer."
# Put inside the special tokens that a message spells, while it is rendered. No valid text holds a lone surrogate.
_DISARM = "\ud800"
_CONTEXT_CHARACTERS = 32
_TODAY = datetime(2025, 1, 1)  # Rows must not depend on the day they were prepared.


class TemplateChat(ChatFormat):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        if not tokenizer.chat_template:
            raise UserError(f"The tokenizer has no chat template. {_REMEDY}")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        names = {f"{role}_token": tokenizer.spelling(role) or "" for role in ("bos", "eos", "pad", "unk")}
        environment.globals.update(names, raise_exception=_refuse, strftime_now=_TODAY.strftime)
        # transformers' own tag marks the replies, which are found here without it.
        source = re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", tokenizer.chat_template)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is broken at line {error.lineno}: {error.message} {_REMEDY}") from error
        self._specials = {**tokenizer.special_ids, names["eos_token"]: tokenizer.end_id}
        self._special = re.compile(f"({'|'.join(map(re.escape, sorted(self._specials, key=len, reverse=True)))})")
        try:
            *_, reply, _ = self.spans([Turn("user", "Hello"), Turn("assistant", "Hello")])
        except BadRecord as error:
            raise UserError(f"The chat template cannot lay out a prompt and a reply: {error}. {_REMEDY}") from error
        self.stop_ids |= set(reply.ids[-1:]) & set(self._specials.values())

    def spans(self, turns: Sequence[Turn]) -> Iterator[Span]:
        messages = [{"role": turn.role, "content": self._special.sub(_disarm, turn.text)} for turn in turns]
        done = ""
        for i, turn in enumerate(turns):
            if turn.role != "assistant":
                continue
            prompt, whole = self._render(messages[:i], True), self._render(messages[: i + 1], False)
            if not (prompt.startswith(done) and whole.startswith(prompt)):
                raise BadRecord(
                    "the chat template rewrites earlier text as a conversation grows, so use another format"
                )
            yield Span(self._encode(prompt, len(done), len(prompt)))
            # A reply ends with the first special token after it; line ends after that belong to the next prompt.
            text_end = len(prompt) + max(whole[len(prompt) :].find(messages[i]["content"].strip()), 0)
            closing = self._special.search(whole, text_end)
            done = whole[: closing.end()] if closing else whole[: max(len(prompt), len(whole.rstrip()))]
            yield Span(self._encode(whole, len(prompt), len(done)), turn)
        yield Span(self._encode(whole, len(done), len(whole)) if closing else [])

    def _render(self, messages: list[dict[str, str]], for_reply: bool) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=for_reply)
        except (jinja2.TemplateError, TypeError, ArithmeticError, RecursionError) as error:
            raise BadRecord(f"the chat template says: {error}") from error

    def _encode(self, text: str, start: int, end: int) -> list[int]:
        ids = []
        context = self._special.split(text[max(start - _CONTEXT_CHARACTERS, 0) : start])[-1]
        for i, part in enumerate(self._special.split(text[start:end])):
            ids += [self._specials[part]] if i % 2 else self._continue("" if i else context, part)
        return ids

    def _continue(self, context: str, text: str) -> list[int]:
        """The ids of `text` after `context`, without the space that some tokenizers put before a fresh text."""
        context, text = context.replace(_DISARM, ""), text.replace(_DISARM, "")
        before, both = self.tokenizer.encode(context), self.tokenizer.encode(context + text)
        return both[len(before) :] if both[: len(before)] == before else self.tokenizer.encode(text)


def _disarm(special: re.Match[str]) -> str:
    return _DISARM.join(special[0])


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
