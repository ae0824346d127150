"""What the kernels of a step on CPU keep for themselves, outside MindSpore's pool."""

import ctypes
import gc

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, ops

from mindllm.runtime.broadcasting import TileWithBprop, tiled
from tests.jobs import QWEN3_MOE
from tests.training.test_engine import Run

ROWS, LENGTH, WIDTH = 4, 128, 256
TABLE = 16 * ROWS * LENGTH * WIDTH  # the bytes that one kernel keeps if it broadcasts over the hidden states


class Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ["arena", "a", "b", "c", "mapped", "d", "e", "used", "f", "g"]]


def allocated() -> int:
    """By malloc's count. Resident memory would not grow where an earlier test has left room."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    mallinfo.restype = Mallinfo
    gc.collect()
    counts = mallinfo()
    return int(counts.mapped + counts.used)


@pytest.mark.parametrize(
    "settings",
    [
        f"train.global_batch={ROWS}",
        f"train.global_batch={2 * ROWS} model.family=bloom",
        pytest.param(f"train.global_batch={ROWS} {QWEN3_MOE} model.expert_ffn=64", marks=pytest.mark.ci),
    ],
)
def test_a_step_keeps_no_table_for_broadcasting(settings: str) -> None:
    shape = f"train.micro_batch={ROWS} data.seq_length={LENGTH} model.hidden={WIDTH} model.vocab={WIDTH}"
    run = Run(shape, settings)
    # Another graph of this size goes first, so that the pool and the libraries' own caches are there.
    warm = Run(shape, settings)
    warm.step(1)
    before = allocated()
    run.step(1)
    assert allocated() - before < TABLE


@pytest.mark.parametrize(
    "shapes", [((2, 3), (3,)), ((2, 1), (2, 3)), ((2, 1, 4), (3, 1)), ((3,), (1, 3)), ((2, 3), ()), ((1, 1), (3,))]
)
def test_tiled_operands_give_what_broadcasting_does(shapes: tuple[tuple[int, ...], ...]) -> None:
    x, y = (np.asarray(np.random.default_rng(seed).random(shape), np.float32) for seed, shape in enumerate(shapes))
    difference = tiled(ops.Sub(), TileWithBprop())(Tensor(x), Tensor(y))
    assert difference.dtype == ms.float32
    np.testing.assert_array_equal(difference.asnumpy(), x - y, strict=True)
