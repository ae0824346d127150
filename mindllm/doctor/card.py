"""What one card offers: its memory, and the rates that the planner needs."""

from collections.abc import Iterator
from functools import partial

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, ops

from mindllm.config import Config
from mindllm.doctor.timing import MIB, Call, rate
from mindllm.result import Finding
from mindllm.runtime._mindspore import card_memory
from mindllm.runtime.world import World

_SIDES = (512, 1024, 2048, 4096, 8192)
_BYTES = (16 * MIB, 64 * MIB, 256 * MIB, 1024 * MIB)  # The last is far more than a card's cache holds.


def measure_card(config: Config, world: World) -> Iterator[Finding]:
    """Each figure has its name in a chip file."""
    assert world.chip
    chip, offered = world.chip, card_memory()[1] // MIB
    detail = f"the runtime offers {offered:,} MiB, and mindllm assumed {chip.runtime_mib:,}"
    if offered < chip.pool_gb * 1024:
        yield Finding("card memory", "warning", f"{detail}. Set ascend.max_memory_gb below that")
    else:
        yield Finding("card memory", "note", detail, {"runtime_mib": offered})
    rates = [("matmul in fp16", "tflops", "TFLOPS", _products(ms.float16))]
    rates += [("matmul in fp32", "fp32_tflops", "TFLOPS", _products(ms.float32))] * (not chip.first_generation)
    for subject, figure, unit, cases in [*rates, ("memory bandwidth", "memory_gbps", "GB/s", _sums())]:
        measured = rate(world, cases)
        detail = f"{measured:.4g} {unit}, of an assumed peak of {getattr(chip, figure):g}"
        yield Finding(subject, "note", detail, {figure: measured})


def _products(dtype: ms.Type) -> Iterator[tuple[float, Call]]:
    """Of random numbers, as constant ones draw less power and can run faster."""
    for side in _SIDES:
        matrix = Tensor(np.random.default_rng(0).standard_normal((side, side), np.float32) / side**0.5, dtype)
        yield 2 * side**3 / 1e12, partial(ops.MatMul(transpose_b=True), matrix, matrix)


def _sums() -> Iterator[tuple[float, Call]]:
    """Each reads two operands and writes one."""
    for size in _BYTES:
        yield 3 * size / 1e9, partial(mint.add, *(mint.ones(size // 4, dtype=ms.float32) for _ in range(2)))
