"""Continuous batching, in NumPy: which request has which slot of the cache, and what each call of a graph is fed."""

import itertools
import math
import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mindllm.config.model import GenerationConfig
from mindllm.errors import RunError
from mindllm.inference.sampling import Logprobs, choose, takes_likeliest

# A prompt is read in pieces of these widths, each for as long as more than so many tokens are left. The rest goes in a
# token at a time, beside the other slots' replies. So three graphs serve every length.
PREFILL_CHUNKS = {256: 192, 32: 8}


class Tokens(NamedTuple):
    """The same number of tokens for each row. The first four are as a graph takes them."""

    input_ids: np.ndarray  # the rows end to end, as [1, N]
    position_ids: np.ndarray
    last: np.ndarray  # for each row, the place whose logits are wanted
    ends: np.ndarray  # for each token, the last position of its prompt and reply so far, which dynamic RoPE goes by
    slots: np.ndarray  # of each row
    lengths: np.ndarray  # the positions of each row's slot that its last token sees

    @property
    def width(self) -> int:
        return self.input_ids.size // len(self.slots)


class Prediction(NamedTuple):
    """For each row. The logits stay on the card unless they are asked for."""

    likeliest: np.ndarray
    is_finite: np.ndarray
    logits: Callable[[], np.ndarray]


class TokenEvent(NamedTuple):
    slot: int
    token: int
    finished: bool
    logprobs: Logprobs | None = None


@dataclass(frozen=True)
class SamplingParams:
    """What one request asks for."""

    settings: GenerationConfig
    stop_ids: Container[int]
    seed: Sequence[int] | None = None  # Default: the generator's, and the number of the request.
    top_logprobs: int | None = None  # With any, even 0, each token comes with its log-probability.
    echoes: bool = False  # The prompt's tokens after its first are events too. It is then read a token at a time.


@dataclass
class _Request:
    tokens: list[int]  # the prompt, and the reply so far
    max_length: int
    params: SamplingParams
    random: np.random.Generator


class Generator:
    """Continues a prompt in each of the cache's `slots`, within `context` positions."""

    def __init__(
        self,
        predict: Callable[[Tokens], Prediction],
        slots: int,
        context: int,
        settings: GenerationConfig,
        seed: int,
        original_positions: float = math.inf,
    ) -> None:
        """Past `original_positions`, the keys in the cache depend on the length, as they do under dynamic RoPE."""
        self.slots, self.context = slots, context
        self._predict, self._settings, self._original_positions = predict, settings, original_positions
        self._seeds = ([seed, number] for number in itertools.count())
        self._requests: dict[int, _Request] = {}  # by slot, oldest first
        self._cached: list[list[int]] = [[] for _ in range(slots)]  # the tokens whose keys and values each slot holds
        self._row_counts = [slots]  # of the graphs for single tokens

    @property
    def running(self) -> int:
        return len(self._requests)

    def warm_up(self) -> None:
        """Compiles every graph now, and two of fewer rows, so that a few requests do not pay for all the slots."""
        self._row_counts = sorted({1, -(-self.slots // 2), self.slots})
        pieces = [(1, width) for width in PREFILL_CHUNKS if width <= self.context]
        for rows, width in [*((count, 1) for count in self._row_counts), *pieces]:
            self._advance(range(rows), width)

    def submit(self, prompt: list[int], params: SamplingParams) -> int:
        """Takes the free slot that holds the most of the prompt, and gives its number. The reply must have room."""
        shared = {
            slot: _shared_prefix(cached, prompt[:-1]) * (max(len(prompt), len(cached)) <= self._original_positions)
            for slot, cached in enumerate(self._cached)
            if slot not in self._requests
        }
        slot = max(shared, key=shared.__getitem__)
        del self._cached[slot][0 if params.echoes else shared[slot] :]
        random = np.random.default_rng(next(self._seeds) if params.seed is None else params.seed)
        max_length = len(prompt) + params.settings.new_tokens(len(prompt))
        self._requests[slot] = _Request(list(prompt), max_length, params, random)
        return slot

    def cancel(self, slot: int) -> None:
        del self._requests[slot]

    def step(self) -> list[TokenEvent]:
        """One call of a graph: a piece of the oldest prompt that needs one, or else a token of every request."""
        for slot, request in self._requests.items():
            left = 0 if request.params.echoes else len(request.tokens) - len(self._cached[slot])
            if widths := [width for width, least in PREFILL_CHUNKS.items() if left > least and width <= self.context]:
                return self._advance([slot], widths[0])
        rows = next(count for count in self._row_counts if count >= self.running)
        busy_first = sorted(range(self.slots), key=lambda slot: slot not in self._requests)
        return self._advance(sorted(busy_first[:rows]), 1)

    def run(self, requests: Iterable[tuple[list[int], SamplingParams]]) -> Iterator[tuple[int, TokenEvent]]:
        """Each event as it comes, after the index of its request. It drops any request under way."""
        self._requests.clear()
        waiting, indices = enumerate(requests), {}
        while True:
            for index, request in itertools.islice(waiting, self.slots - self.running):
                indices[self.submit(*request)] = index
            if not self.running:
                return
            yield from ((indices[event.slot], event) for event in self.step())

    def stream(self, prompts: Sequence[list[int]], stop_ids: Container[int]) -> Iterator[tuple[int, TokenEvent]]:
        """The same for prompts that share the generator's own settings."""
        params = SamplingParams(self._settings, stop_ids)
        return self.run((prompt, params) for prompt in prompts)

    def replies(self, prompts: Sequence[list[int]], stop_ids: Container[int]) -> list[list[int]]:
        """The new tokens of any number of prompts, each up to and including its stop token."""
        replies: list[list[int]] = [[] for _ in prompts]
        for index, event in self.stream(prompts, stop_ids):
            replies[index].append(event.token)
        return replies

    def _advance(self, slots: Sequence[int], width: int) -> list[TokenEvent]:
        # Padding lands after a slot's tokens, where the next ones overwrite it. No real token needs the last position.
        # A piece that would pass it starts sooner, and reads some tokens again.
        starts = np.array([min(len(self._cached[slot]), self.context - width) for slot in slots], np.int32)
        ids, (last, ends) = np.zeros((len(slots), width), np.int32), np.zeros((2, len(slots)), np.int32)
        lengths = np.full_like(starts, width)
        rows = {slot: row for row, slot in enumerate(slots) if slot in self._requests}
        for slot, row in rows.items():
            tokens, start = self._requests[slot].tokens, starts[row]
            self._cached[slot][start:] = fed = tokens[start : start + width]
            ids[row, : len(fed)] = fed
            last[row], ends[row], lengths[row] = row * width + len(fed) - 1, len(tokens) - 1, start + width
        positions = starts[:, None] + np.arange(width, dtype=np.int32)
        by_token = ids.reshape(1, -1), positions.reshape(1, -1), last, ends.repeat(width)[None]
        prediction = self._predict(Tokens(*by_token, np.array(slots, np.int32), lengths))
        return [event for slot, row in rows.items() if (event := self._event(slot, prediction, row))]

    def _event(self, slot: int, prediction: Prediction, row: int) -> TokenEvent | None:
        request, read = self._requests[slot], len(self._cached[slot])
        params, is_prompt = request.params, read < len(request.tokens)
        if is_prompt and not params.echoes:
            return None
        if not prediction.is_finite[row]:
            raise RunError("The model's logits are not finite. Check the weights, or try a wider train.precision.")
        if is_prompt:
            token = request.tokens[read]
        elif takes_likeliest(params.settings):
            request.tokens.append(token := int(prediction.likeliest[row]))
        else:
            token = choose(prediction.logits()[row], request.tokens, params.settings, request.random)
            request.tokens.append(token)
        if finished := not is_prompt and (token in params.stop_ids or len(request.tokens) >= request.max_length):
            self.cancel(slot)
        count = params.top_logprobs
        logprobs = None if count is None else Logprobs.of(prediction.logits()[row], token, count)
        return TokenEvent(slot, token, finished, logprobs)


def _shared_prefix(first: list[int], second: list[int]) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071
