"""Conversations to tokens. Training rows and prompts are laid out by the same code, so they cannot disagree."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mindllm.config.data import DataConfig
from mindllm.data.examples import Turn
from mindllm.data.row import IGNORE
from mindllm.errors import UserError
from mindllm.tokenizers import Tokenizer

BAICHUAN_USER, BAICHUAN_ASSISTANT = 195, 196


class Span(NamedTuple):
    ids: list[int]
    reply: Turn | None = None  # the turn, if these are the tokens that the model has to produce for it


class ChatFormat(ABC):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.stop_ids = frozenset({tokenizer.end_id})

    @abstractmethod
    def spans(self, turns: Sequence[Turn]) -> Iterator[Span]:
        """The tokens of a conversation that ends in a reply."""

    def encode(self, turns: Sequence[Turn]) -> tuple[list[int], list[int]]:
        """Tokens and unshifted labels. Only replies are trained, and each learns to stop."""
        tokens: list[int] = []
        labels: list[int] = []
        unstopped = []
        for ids, reply in self.spans(turns):
            trained = reply is not None and reply.trained
            tokens += ids
            labels += ids if trained else [IGNORE] * len(ids)
            if trained and not self.stop_ids.intersection(ids[-1:]):
                unstopped.append(len(tokens))
        if len(tokens) in unstopped:
            tokens.append(self.tokenizer.end_id)
            labels.append(IGNORE)
        for after in unstopped:  # Whatever follows such a reply in the row, the model learns to end it.
            labels[after] = self.tokenizer.end_id
        return tokens, labels

    def prompt(self, turns: Sequence[Turn]) -> list[int]:
        """The tokens that precede the next reply in a training row."""
        spans = list(self.spans([*turns, Turn("assistant", "0")]))
        last_reply = max(i for i, span in enumerate(spans) if span.reply)
        return [id_ for span in spans[:last_reply] for id_ in span.ids]


class MarkedChat(ChatFormat):
    """Each turn is its role's marker, then its text."""

    def __init__(self, tokenizer: Tokenizer, markers: dict[str, list[int]], gap: list[int], closes: bool) -> None:
        super().__init__(tokenizer)
        self.markers, self.gap = markers, gap
        self.closing = [tokenizer.end_id] if closes else []

    def spans(self, turns: Sequence[Turn]) -> Iterator[Span]:
        for turn in turns:
            yield Span(self.markers.get(turn.role, []))
            ids = self.tokenizer.encode(turn.text)
            yield Span(ids + self.closing, turn) if turn.role == "assistant" else Span(ids + self.gap)


def chat_format(data: DataConfig, tokenizer: Tokenizer) -> ChatFormat:
    name = data.chat_format
    if name == "auto":
        reserved = {id_ for spelling, id_ in tokenizer.special_ids.items() if spelling.startswith("<reserved_")}
        is_baichuan = reserved >= {BAICHUAN_USER, BAICHUAN_ASSISTANT}
        name = "template" if tokenizer.chat_template else "baichuan2" if is_baichuan else "plain"
    if name == "template":
        from mindllm.data.template import TemplateChat

        return TemplateChat(tokenizer)
    if name == "baichuan2":
        if tokenizer.vocab_size <= BAICHUAN_ASSISTANT:
            raise UserError("data.chat_format: baichuan2 needs the ids 195 and 196, which this tokenizer lacks.")
        return MarkedChat(tokenizer, {"user": [BAICHUAN_USER], "assistant": [BAICHUAN_ASSISTANT]}, [], closes=False)
    if name == "plain":
        markers = {role: tokenizer.encode(f"{role.title()}:\n") for role in ("system", "user", "assistant")}
        return MarkedChat(tokenizer, markers, tokenizer.encode("\n"), closes=True)
    return MarkedChat(tokenizer, {}, [], closes=True)
