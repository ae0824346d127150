"""Continuing prompts, in NumPy: what each call of the graphs is fed, and how a token is chosen from its logits.

Ranks that hold the same logits and seed choose alike.
"""

import itertools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mindllm.config.model import GenerationConfig
from mindllm.errors import RunError

# Prompts go in this many tokens at a time, and replies one at a time. So two graphs serve every length.
CHUNK = 32


class Tokens(NamedTuple):
    """The same number of tokens for each slot, end to end, as [1, N]."""

    input_ids: np.ndarray
    position_ids: np.ndarray
    last: np.ndarray  # for each slot, the place whose logits are wanted
    last_positions: np.ndarray  # for each token, that of its prompt and reply so far, which dynamic RoPE goes by

    @property
    def width(self) -> int:
        return self.input_ids.size // len(self.last)


class TokenEvent(NamedTuple):
    slot: int
    token: int
    finished: bool


@dataclass
class _Request:
    tokens: list[int]  # the prompt, and the reply so far
    max_length: int
    stop_ids: Container[int]
    random: np.random.Generator


class Generator:
    """Continues a prompt in each of the cache's `slots`, within `context` positions."""

    def __init__(
        self,
        next_logits: Callable[[Tokens], np.ndarray],
        slots: int,
        context: int,
        settings: GenerationConfig,
        seed: int,
        unscaled: float = math.inf,
    ) -> None:
        """Past `unscaled` tokens, the keys in the cache depend on the length, as they do under dynamic RoPE."""
        self._unscaled = unscaled
        self.slots, self.context = slots, context
        self._next_logits, self._settings = next_logits, settings
        self._randoms = (np.random.default_rng([seed, number]) for number in itertools.count())  # one a prompt
        self._requests: dict[int, _Request] = {}  # by slot
        self._cached: list[list[int]] = [[] for _ in range(slots)]  # the tokens whose keys and values each slot holds

    def submit(self, prompt: list[int], stop_ids: Container[int]) -> int:
        """Takes the first free slot, and gives its number. The prompt must leave room for its reply."""
        slot = min(set(range(self.slots)) - self._requests.keys())
        max_length = len(prompt) + self._settings.new_tokens(len(prompt))
        self._requests[slot] = _Request(list(prompt), max_length, stop_ids, next(self._randoms))
        if max(len(prompt), len(self._cached[slot])) > self._unscaled:
            self._cached[slot].clear()
        del self._cached[slot][_shared_start(self._cached[slot], prompt[:-1]) :]  # a conversation is not read again
        return slot

    def step(self) -> list[TokenEvent]:
        """One call of a graph. Each request whose prompt has been read gains a token, and may free its slot."""
        logits = self._advance({slot: it.tokens[len(self._cached[slot]) :] for slot, it in self._requests.items()})
        events = []
        for slot, request in list(self._requests.items()):
            if len(self._cached[slot]) < len(request.tokens):
                continue
            if not np.isfinite(logits[slot]).all():
                raise RunError("The model's logits are not finite. Check the weights, or try a wider train.precision.")
            token = choose(logits[slot], request.tokens, self._settings, request.random)
            request.tokens.append(token)
            events.append(
                TokenEvent(slot, token, token in request.stop_ids or len(request.tokens) >= request.max_length)
            )
            if events[-1].finished:
                del self._requests[slot]
        return events

    def stream(self, prompts: Sequence[list[int]], stop_ids: Container[int]) -> Iterator[tuple[int, int]]:
        """Each new token as it is chosen, after the index of its prompt. It drops any request under way."""
        self._requests.clear()
        for prompt in prompts:
            self.submit(prompt, stop_ids)
        while self._requests:
            yield from ((event.slot, event.token) for event in self.step())

    def replies(self, prompts: Sequence[list[int]], stop_ids: Container[int]) -> list[list[int]]:
        """The new tokens of any number of prompts, each up to and including its stop token."""
        replies: list[list[int]] = [[] for _ in prompts]
        for first in range(0, len(prompts), self.slots):
            for index, token in self.stream(prompts[first : first + self.slots], stop_ids):
                replies[first + index].append(token)
        return replies

    def _advance(self, pending: dict[int, list[int]]) -> np.ndarray:
        """Feeds each slot the start of what is pending, and gives the logits after the last token fed."""
        width = CHUNK if max(map(len, pending.values())) > CHUNK // 2 else 1
        # Padding lands after a slot's tokens, where the next ones overwrite it. No real token needs the last position.
        starts = np.array([len(cached) for cached in self._cached])
        positions = np.minimum(starts[:, None] + np.arange(width), self.context - 1).astype(np.int32)
        ids, last = np.zeros_like(positions), np.arange(self.slots, dtype=np.int32) * width
        fed = {slot: tokens[:width] for slot, tokens in pending.items()}
        for slot, tokens in fed.items():
            ids[slot, : len(tokens)] = tokens
            last[slot] += len(tokens) - 1
        ends = (starts + [len(pending.get(slot, ())) - 1 for slot in range(self.slots)]).astype(np.int32)
        logits = self._next_logits(Tokens(ids.reshape(1, -1), positions.reshape(1, -1), last, ends.repeat(width)[None]))
        for slot, tokens in fed.items():
            self._cached[slot] += tokens
        return logits


def _shared_start(first: list[int], second: list[int]) -> int:
    return sum(itertools.takewhile(bool, (a == b for a, b in zip(first, second, strict=False))))


def choose(logits: np.ndarray, seen: Sequence[int], settings: GenerationConfig, random: np.random.Generator) -> int:
    ids, probabilities = distribution(logits, seen, settings)
    return int(random.choice(ids, p=probabilities))


def distribution(logits: np.ndarray, seen: Sequence[int], settings: GenerationConfig) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that may come next, and their probabilities. The steps are in transformers' order."""
    scores, penalty = logits.astype(np.float64), settings.repetition_penalty
    if penalty != 1:
        repeated = np.unique(seen)
        scores[repeated] *= np.where(scores[repeated] < 0, penalty, 1 / penalty)
    temperature = settings.temperature
    if temperature is None:
        temperature = 1 if settings.top_k or settings.top_p else 0
    if temperature == 0:
        return scores.argmax(keepdims=True), np.ones(1)
    ids = np.arange(len(scores))
    if settings.top_k and settings.top_k < len(scores):
        ids = np.argpartition(scores, -settings.top_k)[-settings.top_k :]
    weights = np.exp((scores[ids] - scores.max()) / temperature)
    if settings.top_p:
        order = np.argsort(-weights)
        kept = order[: np.searchsorted(weights[order].cumsum(), settings.top_p * weights.sum()) + 1]
        ids, weights = ids[kept], weights[kept]
    return ids, weights / weights.sum()
