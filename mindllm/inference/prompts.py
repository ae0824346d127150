"""Generation in terms of text: prompts in, replies out, and conversations."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mindllm import console
from mindllm.config.cluster import ParallelConfig
from mindllm.config.schema import Config
from mindllm.data.formats.conversations import Conversation, Turn, read_conversation
from mindllm.data.formats.fields import BadRecord, RecordFields
from mindllm.errors import UserError
from mindllm.formats.companions import Prompting
from mindllm.inference.generation import PREFILL_CHUNKS, Generator
from mindllm.inference.replies import Reply
from mindllm.spec.architecture import Architecture

logger = logging.getLogger(__name__)

Write = Callable[[str], object]
Output = dict[str, Any]  # a reply's `text` and `token_ids`
Message = Mapping[str, Any]  # as OpenAI's API has it
Prompt = str | Sequence[Message]
_NOTHING_SAID = Conversation([])


def check_generation_layout(layout: ParallelConfig) -> None:
    if layout.cards != layout.mp:
        raise UserError(
            f"parallel: generation splits a model by mp alone. Add parallel.dp=1 parallel.pp=1"
            f"{layout.unset('cp', 'interleave')} parallel.mp={layout.cards}, or start it without msrun."
        )


class Prompter:
    """Lays prompts out as training would, and decodes the replies. In a chat format, a prompt is a user's turn."""

    def __init__(self, config: Config, arch: Architecture, prompting: Prompting, weights: Path | None = None) -> None:
        settings = config.generation
        if unknown := [id_ for id_ in settings.stop_ids if id_ >= arch.vocab]:
            raise UserError(f"generation.stop_ids: {unknown[0]} is outside the model's vocabulary of {arch.vocab}.")
        self.tokenizer, self.stop_ids = prompting.tokenizer, set(prompting.all_stop_ids(weights))
        self._format, self._parses_special = prompting.chat, config.data.parse_special_tokens
        self._positions, self._settings = arch.context, settings

    def encode(self, prompt: Prompt, name: str, earlier: Conversation = _NOTHING_SAID) -> list[int]:
        if self._format:
            return self._opening(with_messages(earlier, prompt, name), name)
        assert isinstance(prompt, str)
        _check_text(prompt, name, is_turn=False)
        ids = (self.tokenizer.encode_special if self._parses_special else self.tokenizer.encode)(prompt)
        if not ids:
            raise UserError(f"{name} is empty. Give some text to continue.")
        start = self.tokenizer.start_id if self._settings.add_start else self.tokenizer.opening_id
        return ids if start in (None, ids[0]) else [start, *ids]

    def _opening(self, conversation: Conversation, name: str) -> list[int]:
        assert self._format
        if not conversation.turns or conversation.turns[-1].role in ("assistant", "system"):
            raise UserError(f"{name} leaves nothing to reply to. End it with the message of a user or a tool.")
        try:
            return self._format.prompt(conversation)
        except BadRecord as error:
            raise UserError(f"{name}: {error}.") from error

    def context(self, length: int, name: str) -> int:
        """The positions to keep for a prompt of this length and its reply."""
        if (new_tokens := self._settings.new_tokens(length)) < 1:
            limit = self._settings.max_length
            raise UserError(f"{name} has {length} tokens, and generation.max_length is {limit}. Raise it.")
        if length + new_tokens > self._positions:
            raise UserError(
                f"{name} has {length} tokens; with {new_tokens} new ones, the model's {self._positions} "
                f"positions leave room for {max(self._positions - new_tokens, 0)}. "
                "Shorten it, or lower --max-new-tokens."
            )
        return min(-(-(length + new_tokens) // min(PREFILL_CHUNKS)) * min(PREFILL_CHUNKS), self._positions)

    def decode(self, ids: Iterable[int], prompt: Sequence[int] = ()) -> str:
        """Outside a chat the text continues `prompt`, and so may begin with a space."""
        before = [] if self._format else list(prompt)
        return self.tokenizer.decode_after(before, [id_ for id_ in ids if id_ not in self.stop_ids])

    def outputs(self, generator: Generator, prompts: Sequence[list[int]], write: Write | None = None) -> list[Output]:
        """With `write`, the prompts go one at a time, and it gets each reply piece by piece, then a line end."""
        if write:
            replies = [self._streamed(generator, prompt, write) for prompt in prompts]
        else:
            with console.phase("Generating", announce=False):
                replies = generator.replies(prompts, self.stop_ids)
        return [{"text": self.decode(ids, at), "token_ids": ids} for at, ids in zip(prompts, replies, strict=True)]

    def converse(
        self, generator: Generator, said: Conversation, messages: Iterable[str | Message], write: Write | None
    ) -> Iterator[Output]:
        """A reply to each text, and one to the messages that end the input. Old turns are forgotten for room."""
        room = generator.context - self._settings.max_new_tokens
        for prompt in _prompts(messages):
            asked = with_messages(said, prompt, "The message")
            kept = asked.turns[: asked.turns[0].role == "system"]
            starts = [at for at, turn in enumerate(asked.turns) if turn.role == "user"][1:]
            for turns in (asked.turns, *(kept + asked.turns[at:] for at in starts)):
                if len(ids := self._opening(asked._replace(turns=turns), "The message")) <= room:
                    break
            else:
                logger.warning("That message has %d tokens, and there is room for %d. It was not sent.", len(ids), room)
                continue
            if len(turns) < len(asked.turns):
                logger.info("Forgetting the oldest exchange. A larger data.seq_length keeps more.")
            [output] = self.outputs(generator, [ids], write)
            said = asked._replace(turns=[*turns, Turn("assistant", output["text"])])
            yield output

    def _streamed(self, generator: Generator, prompt: list[int], write: Write) -> list[int]:
        reply = Reply(partial(self.decode, prompt=prompt))
        for _, event in generator.stream([prompt], self.stop_ids):
            if text := reply.add(event.token, event.finished) + "\n" * event.finished:
                write(text)
        return reply.ids


def new_conversation(system: str | None, tools: Sequence[Message]) -> Conversation:
    """What precedes the first message."""
    return _read({"messages": [], "system": system, "tools": list(tools)}, "The system prompt or a tool")


def with_messages(conversation: Conversation, prompt: Prompt, name: str) -> Conversation:
    if isinstance(prompt, str):
        _check_text(prompt, name, is_turn=True)
    turns = [Turn("user", prompt)] if isinstance(prompt, str) else _read({"messages": list(prompt)}, name).turns
    return conversation._replace(turns=[*conversation.turns, *turns])


def _read(record: dict[str, Any], name: str) -> Conversation:
    def warn(cause: str, item: str) -> None:
        logger.warning("%s: %s: %s.", name, cause, item)

    try:
        return read_conversation(RecordFields(record, warn), has_messages=True)
    except BadRecord as error:
        raise UserError(f"{name}: {error}.") from error


def _check_text(text: str, name: str, *, is_turn: bool) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{name} is not valid UTF-8. Check the encoding of your terminal.") from None
    if is_turn and not text.strip():
        raise UserError(f"{name} is empty. Give some text to continue.")


def _prompts(messages: Iterable[str | Message]) -> Iterator[Prompt]:
    """Messages wait for the next text, or for the end. Nothing is taken from `messages` before it is needed."""
    waiting: list[Message] = []
    for message in messages:
        if not isinstance(message, str):
            waiting.append(message)
        elif message.strip():
            yield [*waiting, {"role": "user", "content": message}] if waiting else message
            waiting = []
    if waiting:
        yield waiting
