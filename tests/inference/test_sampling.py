import numpy as np
import pytest

from mindllm.config.model import GenerationConfig
from mindllm.inference.sampling import choose, distribution

LOGITS = np.log([0.1, 0.4, 0.2, 0.3])


def probabilities(logits=LOGITS, seen=(0,), **settings):
    ids, values = distribution(np.array(logits), seen, GenerationConfig(**settings))
    return np.bincount(ids, values, len(logits))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0, 1, 0, 0]),
        ({"temperature": 0, "top_k": 3}, [0, 1, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"temperature": 1}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 9}, [1, 4, 2, 3]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 1}, [1, 4, 2, 3]),
        ({"top_p": 0.75, "top_k": 3}, [0, 4, 0, 3]),  # 7/9 of what top-k leaves
        ({"top_p": 0.75, "temperature": 0.5}, [0, 16, 0, 9]),
    ],
)
def test_worked_examples(settings, weights):
    np.testing.assert_allclose(probabilities(**settings), np.divide(weights, sum(weights)))


def test_the_penalty_lowers_each_seen_token_once_whatever_its_sign():
    weights = np.exp([1.0, -2.0, 1.5])
    penalised = probabilities([2.0, -1.0, 1.5], [0, 1, 0], repetition_penalty=2, temperature=1)
    np.testing.assert_allclose(penalised, weights / weights.sum())


def test_draws_follow_the_distribution():
    random, settings = np.random.default_rng(0), GenerationConfig(top_k=3)
    draws = [choose(LOGITS, [0], settings, random) for _ in range(3000)]
    np.testing.assert_allclose(np.bincount(draws) / 3000, np.array([0, 4, 2, 3]) / 9, atol=0.03)
