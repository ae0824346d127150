"""Samples from a Jinja chat template. Each is encoded whole, as in transformers, and its replies are then found."""

import bisect
import functools
import json
import logging
import re
from collections.abc import Iterator
from typing import Any

from mindllm.data.chat.base import ChatFormat, Encoded
from mindllm.data.chat.rendering import Renderer, ReplySpan, strings, with_texts
from mindllm.data.formats.conversations import Conversation
from mindllm.data.formats.fields import BadRecord, Note, ignore
from mindllm.tokenizers import Tokenizer
from mindllm.tokenizers.base import any_of

logger = logging.getLogger(__name__)

MAX_TURNS = 1000  # Each reply renders all that comes before it.
LEFT_OUT = "the chat template leaves this out of the rows"
_KINDS = {
    "system": "a system prompt",
    "user": "a user's text",
    "assistant": "a reply's text",
    "tool": "a tool's result",
}
_TOOL = "the definition of a tool"
_SHORT = 64  # characters; the openings of replies, which are the same again and again


class TemplateChat(ChatFormat):
    def __init__(self, tokenizer: Tokenizer, parses_special: bool, template: str, for_tools: str | None = None) -> None:
        super().__init__(tokenizer, parses_special)
        self.template, self._renderer = template, Renderer(tokenizer, template, for_tools)
        self.stop_ids |= {tokenizer.special_ids[closing] for closing in self._renderer.closings()}
        # Any text may give the unknown token. The other special tokens stand in the ids as they do in the text.
        self._anchors = {name: id_ for name, id_ in tokenizer.special_ids.items() if "unk" not in name.lower()}
        self._anchor = any_of(self._anchors)
        self._encode_short = functools.lru_cache(256)(tokenizer.encode_special)

    def encode(self, conversation: Conversation, note: Note = ignore) -> list[Encoded]:
        """One sample, unless the template rewrites a reply once the conversation goes on. Another then starts."""
        conversation = self._escaped(conversation)
        samples: list[tuple[str, list[ReplySpan]]] = []
        written, turns, so_far = {}, conversation.replies, ""
        if turns[:1] == [0]:
            note("a reply that opens its conversation has no prompt, and is only context", "")
            del turns[0]
        for at, (text, reply) in zip(turns, self._renderer.replies(conversation, turns), strict=True):
            earlier = samples.pop()[1] if samples and text.startswith(so_far, 0, reply.start) else []
            samples.append((text, [*earlier, reply]))
            so_far = text[: reply.end]
            written[at] = text[reply.start : reply.end]
        for kind in dict.fromkeys(_left_out(conversation, "".join(text for text, _ in samples), written)):
            note(LEFT_OUT, kind)
        return [self._encoded(text, replies) for text, replies in samples]

    def prompt(self, conversation: Conversation) -> list[int]:
        text = self._renderer.prompt(conversation := self._escaped(conversation))
        for kind in dict.fromkeys(_left_out(conversation, text, {})):
            if kind == _TOOL:
                raise BadRecord(f"the chat template leaves out {kind}. Use one that knows tools, or give none")
            if kind != "reasoning":  # which templates drop from earlier replies on purpose
                logger.warning("The chat template leaves %s out of the prompt.", kind)
        return self.tokenizer.encode_special(text)

    def _escaped(self, conversation: Conversation) -> Conversation:
        if len(conversation.turns) > MAX_TURNS:
            raise BadRecord(f"{len(conversation.turns):,} turns are more than a chat template's limit of {MAX_TURNS:,}")
        if self.parses_special or not any(map(self.tokenizer.special_pattern.search, conversation.texts())):
            return conversation
        return with_texts(conversation, self.tokenizer.escape)

    def _encoded(self, text: str, replies: list[ReplySpan]) -> Encoded:
        tokens = self.tokenizer.encode_special(text)
        anchors = {special.start(): self._anchors[special[0]] for special in self._anchor.finditer(text)}
        offsets, places = [0], [0]  # of each, in the text and in the tokens
        if sum(map(tokens.count, set(anchors.values()))) == len(anchors):
            for offset, id_ in anchors.items():
                places.append(tokens.index(id_, places[-1] + (len(places) > 1)))
                offsets.append(offset)

        def place_of(offset: int, *, rounds_up: bool) -> int:
            """Only the text since the last special token is encoded again. A token may lie across the offset."""
            anchor = max(bisect.bisect_left(offsets, offset) - 1, 0)
            stretch, place = text[offsets[anchor] : offset], places[anchor]
            ids = self._encode_short(stretch) if len(stretch) < _SHORT else self.tokenizer.encode_special(stretch)
            if tokens[place : place + len(ids)] == ids:
                return place + len(ids)
            same = next((i for i, id_ in enumerate(tokens[place : place + len(ids)]) if id_ != ids[i]), None)
            return len(tokens) if same is None else place + same + rounds_up

        spans = [
            (place_of(start, rounds_up=False), place_of(end, rounds_up=True), closed) for start, end, closed in replies
        ]
        return self._labelled(tokens, spans)


def _left_out(conversation: Conversation, rendered: str, written: dict[int, str]) -> Iterator[str]:
    """The kinds of text that are missing. That of a trained reply must stand in what is `written` for it."""
    for at, turn in enumerate(conversation.turns):
        text = written.get(at, rendered)
        if not _holds(text, turn.text):
            is_reasoning = "</think>" in turn.text and _holds(text, turn.text.rpartition("</think>")[2])
            yield "reasoning" if is_reasoning else _KINDS[turn.role]
        if not _holds(text, turn.reasoning):
            yield "reasoning"
        if not all(_holds(text, part) for call in turn.calls for part in (call.name, *strings(call.arguments))):
            yield "a tool call"
        yield from (f"`{name}`" for name, value in turn.extras.items() if not _holds(rendered, value))
    for function in (tool["function"] for tool in conversation.tools if isinstance(tool["function"], dict)):
        if not all(_holds(rendered, str(function.get(key) or "")) for key in ("name", "description")):
            yield _TOOL
        elif not all(_holds(rendered, name) for name in _parameter_names(function)):
            yield "the parameters of a tool"


def _parameter_names(function: dict[str, Any]) -> list[str]:
    schema = function.get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return list(properties) if isinstance(properties, dict) else []


def _holds(rendered: str, text: str) -> bool:
    """White space aside, and as it is or as JSON spells it."""
    if text.strip() in rendered:
        return True
    lines = (line.strip() for line in re.split(r"</?think>|\n", text))
    return all(line in rendered or json.dumps(line, ensure_ascii=False)[1:-1] in rendered for line in lines)
