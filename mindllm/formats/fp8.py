"""Weights in FP8, as DeepSeek and Qwen publish them: each block of a matrix has a scale."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mindllm.errors import UserError
from mindllm.formats.arrays import FLOAT8, FLOATS, Array, View, whole
from mindllm.spec.params import Region

_SCALES = "_scale_inv"  # follows a weight's name. Despite it, a block is multiplied by its entry.


def dequantized(arrays: Mapping[str, Array], block: tuple[int, int] | None, origin: Path) -> dict[str, Array]:
    found = dict(arrays)
    for name, array in arrays.items():
        if array.dtype != FLOAT8:
            continue
        if block is None:
            raise UserError(f"{name} in {origin} is in FP8, but config.json has no `quantization_config`. Restore it.")
        scales = found.pop(name + _SCALES, None)
        shape = tuple(-(-length // side) for length, side in zip(array.shape, block, strict=False))
        if scales is None or scales.shape != shape or scales.dtype not in FLOATS or len(array.shape) != 2:
            raise UserError(
                f"{name} in {origin} is in FP8, so it must be a matrix, with floats of shape {list(shape)} in "
                f"{name}{_SCALES}. Copy or download the weights again."
            )
        found[name] = _Scaled(array, scales, block)
    return found


@dataclass(frozen=True)
class _Scaled(View):
    scales: Array
    block: tuple[int, int]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def read(self, region: Region) -> np.ndarray:
        blocks = (np.arange(axis.start, axis.stop) // side for axis, side in zip(region, self.block, strict=True))
        scales = self.scales.read(whole(self.scales.shape)).astype(np.float32)
        return self.source.read(region).astype(np.float32) * scales[np.ix_(*blocks)]
