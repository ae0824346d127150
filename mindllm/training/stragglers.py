"""Finds a rank that is steadily slow.

Collectives make a step last as long on every rank. So the ranks compare what each does alone: its host's work between
steps, and a matrix product on its device.
"""

import logging
from collections import deque

import numpy as np

from mindllm.runtime.world import World

logger = logging.getLogger(__name__)

_EVERY, _ROUNDS = 10, 5  # steps in a round; rounds in a row that make a rank steadily slow
_PROBE_SHARE, _PROBE_SECONDS = 0.01, 0.05  # of a round, and at most
_LARGEST_MATRIX = {"ascend": 4096, "cpu": 512}
_SLOW_DEVICE = 1.3  # times the median
_SLOW_HOST_SHARE, _SLOW_HOST_SECONDS = 0.1, 0.005  # above the median: of a step, and at least


class StragglerDetector:
    def __init__(self, world: World, hidden: int) -> None:
        self._world, self._size = world, min(hidden, _LARGEST_MATRIX[world.device])
        self._steps: list[tuple[float, float]] = []
        self._rounds: deque[np.ndarray] = deque(maxlen=_ROUNDS)
        self._named: set[int] = set()
        self.finding: str | None = None

    def after(self, seconds: float, host_seconds: float) -> None:
        """All ranks call this after each step that they compute."""
        if self._world.size == 1:
            return
        self._steps.append((seconds, host_seconds))
        if len(self._steps) < _EVERY:
            return
        own = np.zeros((self._world.size, 3))
        step, host = np.mean(self._steps, axis=0)
        probe = self._world.time_matmul(self._size, min(_PROBE_SHARE * _EVERY * step, _PROBE_SECONDS))
        own[self._world.rank] = step, host, probe
        self._steps.clear()
        self._rounds.append(self._world.sum_array(own))
        found = slow_rank(np.array(self._rounds)) if len(self._rounds) == _ROUNDS else None
        self.finding = found and f"rank {found[0]} is steadily slow: {found[1]}"
        if found and found[0] not in self._named:
            self._named.add(found[0])
            logger.warning("%s.", self.finding)


def slow_rank(rounds: np.ndarray) -> tuple[int, str] | None:
    """From [rounds, ranks, 3]: the seconds of a step, of the host's part of it, and of the product."""
    usual = np.quantile(rounds, 0.5, axis=1, method="lower", keepdims=True)
    ratio = (rounds[..., 2] / usual[..., 2]).min(axis=0)
    delay = (rounds[..., 1] - usual[..., 1]).min(axis=0)
    if delay.max() > max(_SLOW_HOST_SHARE * usual[..., 0].mean(), _SLOW_HOST_SECONDS):
        return int(delay.argmax()), f"its host takes {delay.max():.2g} s longer for each step than the others'"
    if ratio.max() > _SLOW_DEVICE:
        return int(ratio.argmax()), f"a matrix product takes {ratio.max():.1f} times as long there as on the others"
    return None
