"""Conversations to tokens. Training rows and prompts are laid out by the same code, so they cannot disagree."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mindllm.data.formats.conversations import Conversation
from mindllm.data.formats.fields import Note, ignore
from mindllm.data.types import IGNORE
from mindllm.tokenizers import Tokenizer


class Encoded(NamedTuple):
    tokens: list[int]
    labels: list[int]  # not shifted, and one longer, as a Sample's


class ChatFormat(ABC):
    """With `parses_special`, text that spells a special token is that token."""

    template: str  # in Jinja, for other tools

    def __init__(self, tokenizer: Tokenizer, parses_special: bool) -> None:
        self.tokenizer, self.parses_special = tokenizer, parses_special
        self.stop_ids = frozenset({tokenizer.end_id})

    @abstractmethod
    def encode(self, conversation: Conversation, note: Note = ignore) -> list[Encoded]:
        """The samples of a conversation that ends in a reply. Raises BadRecord."""

    @abstractmethod
    def prompt(self, conversation: Conversation) -> list[int]:
        """The tokens that precede the next reply in a training row."""

    def _labelled(self, tokens: list[int], replies: Iterable[tuple[int, int, bool]]) -> Encoded:
        """Each reply is a start, an end, and whether its last token stops it. If not, it learns the end token."""
        labels = [IGNORE] * (len(tokens) + 1)
        for start, end, is_closed in replies:
            labels[start:end] = tokens[start:end]
            if not is_closed:
                labels[end] = self.tokenizer.end_id
        labels[0] = IGNORE
        return Encoded(tokens, labels)

    def _start(self) -> Sequence[int]:
        return [] if self.tokenizer.opening_id is None else [self.tokenizer.opening_id]
