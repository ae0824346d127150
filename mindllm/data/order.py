"""Which row comes at each place of a run. Any place can be computed alone, so a resume seeks at no cost."""

import functools

import numpy as np

BLEND_PERIOD = 100_000
_ROUNDS = 6


def shuffled(places: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The rows at `places` in an endless run of epochs, each a different permutation of `size` rows.

    The permutation is a Feistel network over the next power of four, repeated until it lands below `size`.
    """
    epochs, rows = np.divmod(places.astype(np.uint64), np.uint64(size))
    keys = _mix(_mix(np.full(1, seed % 2**64, np.uint64)) + epochs)
    half = np.uint64(max(3, ((size - 1).bit_length() + 1) // 2))
    low = (np.uint64(1) << half) - np.uint64(1)
    moving = np.arange(len(rows))
    while len(moving):
        left, right, key = rows[moving] >> half, rows[moving] & low, keys[moving]
        for _ in range(_ROUNDS):
            key = _mix(key)
            left, right = right, left ^ (_mix(right + key) & low)
        rows[moving] = left << half | right
        moving = moving[rows[moving] >= size]
    return rows.astype(np.int64)


def blended(places: np.ndarray, weights: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The source that fills each place, and how many rows it has given before."""
    sources, earlier, totals = _blend_period(weights)
    periods, within = np.divmod(places, BLEND_PERIOD)
    return sources[within], periods * totals[sources[within]] + earlier[within]


@functools.lru_cache(maxsize=1)
def _blend_period(weights: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Megatron's rule: each place goes to the source that is furthest behind its share."""
    shares = np.array(weights) / sum(weights)
    sources, earlier = np.zeros((2, BLEND_PERIOD), np.int64)
    taken = np.zeros(len(weights))
    for place in range(BLEND_PERIOD):
        sources[place] = source = (shares * max(place, 1) - taken).argmax()
        earlier[place] = taken[source]
        taken[source] += 1
    return sources, earlier, taken.astype(np.int64)


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64. NumPy's generators do not promise the same stream in every release."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
