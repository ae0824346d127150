"""Choosing a token from its logits, on the host. Ranks that hold the same logits and seed choose alike."""

from collections.abc import Sequence

import numpy as np

from mindllm.config.generation import GenerationConfig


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
