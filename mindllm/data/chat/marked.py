"""The formats of Baichuan2 and PAI, which encode each turn by itself and join the ids."""

import json
from collections.abc import Mapping

from mindllm.data.chat.base import ChatFormat, Encoded
from mindllm.data.formats.conversations import Conversation, Turn
from mindllm.data.formats.fields import UNUSED, BadRecord, Note, ignore
from mindllm.tokenizers import Tokenizer

_REMEDY = "Set data.chat_format to plain, or to template with a chat_template.jinja that knows tools"


class MarkedChat(ChatFormat):
    """Each turn is its role's marker, then its text. If it `closes`, the end token follows every reply."""

    def __init__(self, tokenizer: Tokenizer, parses_special: bool, markers: Mapping[str, int], closes: bool) -> None:
        super().__init__(tokenizer, parses_special)
        self._markers, self._closes = markers, closes
        spellings = tokenizer.special_spellings
        spelled = {role: spellings.get(id_) or tokenizer.decode([id_]) for role, id_ in markers.items()}
        start, end = tokenizer.spelling("bos") if self._start() else "", tokenizer.spelling("eos") if closes else ""
        self.template = (
            f"{{% set markers, start, end = {json.dumps([spelled, start, end], ensure_ascii=False)} %}}"
            "{{ start }}{% for message in messages %}{{ markers[message.role] }}{{ message.content }}"
            "{{ end if message.role == 'assistant' }}{% endfor %}{{ markers.assistant if add_generation_prompt }}"
        )

    def encode(self, conversation: Conversation, note: Note = ignore) -> list[Encoded]:
        for name in [*conversation.options, *(name for turn in conversation.turns for name in turn.extras)]:
            note(UNUSED, f"`{name}`")
        tokens, replies = self._joined(conversation)
        end = [] if self._closes else [self.tokenizer.end_id]
        return [self._labelled(tokens + end, replies)]

    def prompt(self, conversation: Conversation) -> list[int]:
        if conversation.options:
            raise BadRecord(f"this chat format has no template to take `{next(iter(conversation.options))}`")
        return self._joined(conversation)[0] + self._marker("assistant")

    def _joined(self, conversation: Conversation) -> tuple[list[int], list[tuple[int, int, bool]]]:
        if conversation.tools or any(turn.calls or turn.role == "tool" for turn in conversation.turns):
            raise BadRecord("it uses tools, which this chat format has no place for", _REMEDY)
        encode = self.tokenizer.encode_special if self.parses_special else self.tokenizer.encode
        tokens, replies = list(self._start()), []
        for turn in conversation.turns:
            tokens += self._marker(turn.role)
            start = len(tokens)
            tokens += encode(_with_reasoning(turn))
            if turn.role == "assistant":
                tokens += [self.tokenizer.end_id] * self._closes
                replies += [(start, len(tokens), self._closes)] * turn.trained
        return tokens, replies

    def _marker(self, role: str) -> list[int]:
        return [self._markers[role]] if role in self._markers else []


def _with_reasoning(turn: Turn) -> str:
    return f"<think>\n{turn.reasoning}\n</think>\n\n{turn.text}" if turn.reasoning else turn.text
