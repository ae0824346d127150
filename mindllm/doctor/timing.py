"""How fast a card works. Every rank of a job makes the same calls."""

import time
from collections.abc import Callable, Iterable

import mindspore as ms
import numpy as np

from mindllm.runtime.world import World

MIB = 2**20
_REPEATS = 5
_LONG_ENOUGH = 0.02  # seconds a call, beside which its launch is nothing

Call = Callable[[], object]


def rate(world: World, cases: Iterable[tuple[float, Call]]) -> float:
    """Work a second, in the first of these ever larger cases that takes long enough, or else in the last."""
    for work, call in cases:
        call()  # The first also compiles, allocates and connects.
        ms.runtime.synchronize()
        world.barrier()
        each = float(by_rank(world, seconds(call, _REPEATS)).max())  # Some ranks may take no part.
        found = work / each
        if each > _LONG_ENOUGH:
            break
    return found


def seconds(call: Call, repeats: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    ms.runtime.synchronize()
    return (time.perf_counter() - started) / repeats


def by_rank(world: World, value: float) -> np.ndarray:
    return world.sum_array(np.eye(world.size)[world.rank] * value)
