"""How a token is chosen from its logits. Ranks that hold the same logits and seed choose alike."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mindllm.config.model import GenerationConfig

SAMPLING_KEYS = {"temperature", "top_k", "top_p", "repetition_penalty"}


class Logprobs(NamedTuple):
    """The model's own, before any temperature or penalty."""

    own: float
    top: list[tuple[int, float]]  # the likeliest tokens, each with its own

    @classmethod
    def of(cls, logits: np.ndarray, token: int, count: int) -> "Logprobs":
        values = logits - logits.max()
        values -= np.log(np.exp(values).sum())
        top = np.argpartition(-values, min(count, len(values) - 1))[:count]
        return cls(float(values[token]), [(int(id_), float(values[id_])) for id_ in top[np.argsort(-values[top])]])


def temperature_of(settings: GenerationConfig) -> float:
    if settings.temperature is None:
        return 1 if settings.top_k or settings.top_p else 0
    return settings.temperature


def takes_likeliest(settings: GenerationConfig) -> bool:
    return temperature_of(settings) == 0 and settings.repetition_penalty == 1


def choose(logits: np.ndarray, seen: Sequence[int], settings: GenerationConfig, random: np.random.Generator) -> int:
    ids, probabilities = distribution(logits, seen, settings)
    return int(random.choice(ids, p=probabilities))


def distribution(logits: np.ndarray, seen: Sequence[int], settings: GenerationConfig) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that may come next, and their probabilities. The steps are in transformers' order."""
    scores, penalty = logits.astype(np.float64), settings.repetition_penalty
    if penalty != 1:
        repeated = np.unique(seen)
        scores[repeated] *= np.where(scores[repeated] < 0, penalty, 1 / penalty)
    if (temperature := temperature_of(settings)) == 0:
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
