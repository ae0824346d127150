"""One rank's card as the server sees it: its memory, its registers, and the running of a kernel on them."""

import math
import mmap
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from mindllm.virtual import limits
from mindllm.virtual.kernels import Array

# AscendCL's numbers for element types.
DTYPES = {
    number: np.dtype(name)
    for number, name in {
        0: "f4", 1: "f2", 2: "i1", 3: "i4", 4: "u1", 6: "i2", 7: "u2", 8: "u4", 9: "i8", 10: "u8", 11: "f8", 12: "?",
        27: ml_dtypes.bfloat16,
    }.items()
}  # fmt: skip


class CardError(Exception):
    """What a real card would refuse, or what this one lacks."""


@dataclass(frozen=True)
class Launch:
    kernel: Callable[..., Any]
    inputs: Sequence[Any]
    outputs: Sequence[Array | None]
    needs: limits.Needs
    widens: bool = True  # whether it works in fp32 and rounds once, or works in its operands' own type


Binder = Callable[["Card", dict[str, Any]], Launch]


class Card:
    def __init__(self, memory: int) -> None:
        self._memory = mmap.mmap(memory, 0)
        self._registers = np.frombuffer(self._memory, np.int32, 3)  # `Registers` in card.h
        self.first_generation = bool(os.environ["MINDLLM_VIRTUAL_FIRST_GENERATION"])
        self.is_alone = bool(os.environ["MINDLLM_VIRTUAL_ALONE"])
        self.rank = int(self._registers[0])
        self.overflowed = False  # the status register
        self.has_ended = False
        self.busy_streams: set[int] = set()
        self.last_active = time.monotonic()

    @property
    def host_waits(self) -> bool:
        return bool(self._registers[1])

    def is_computed(self, tensor: Array) -> bool:
        return True

    def decode(self, value: Any) -> Any:
        """A tensor becomes a view of the card's memory, and a scalar a number."""
        if isinstance(value, list):
            return [self.decode(item) for item in value]
        if not isinstance(value, dict) or "dtype" not in value:
            return value
        if value["dtype"] not in DTYPES:
            raise CardError(f"has an operand of AscendCL's type {value['dtype']}, which the card lacks")
        dtype, shape = DTYPES[value["dtype"]], value.get("shape")
        if shape is None:
            return np.array([value["bits"]], np.int64).view(dtype)[0].item()
        if 0 in shape:
            return np.empty(shape, dtype)
        if "data" in value:
            return np.frombuffer(bytes(value["data"]), dtype, math.prod(shape)).reshape(shape)
        if value["at"] is None:
            raise CardError("has an operand that is not in the card's memory")
        strides = [stride * dtype.itemsize for stride in value["strides"]] if "strides" in value else None
        return np.ndarray(shape, dtype, self._memory, value["at"] + value.get("offset", 0) * dtype.itemsize, strides)

    def perform(self, request: dict[str, Any], bind: Binder) -> None:
        launch = bind(self, request)
        self.check(launch)
        self.run(launch)

    def check(self, launch: Launch) -> None:
        operands = list(tensors([launch.inputs, launch.outputs]))
        for need, met in (limits.every_kernel(self.first_generation, operands) | launch.needs).items():
            if not met:
                raise CardError(f"needs {need}. Its operands are {', '.join(map(describe, operands))}")

    def run(self, launch: Launch) -> None:
        results = launch.kernel(*(_widened(launch.inputs) if launch.widens else launch.inputs))
        results = results if isinstance(results, tuple | list) else (results,)
        # All are copied before any is stored, as a result may be a view of another's place.
        pairs = zip(launch.outputs, results, strict=True)
        rounded = [
            (to, np.array(result).astype(to.dtype)) for to, result in pairs if to is not None and result is not None
        ]
        for output, result in rounded:
            self.store(output, result)

    def store(self, output: Array, result: Array) -> None:
        if result.shape != output.shape and (result.size, output.size) != (1, 1):
            raise CardError(f"gives {describe(result)}, but was handed {describe(output)} to write it to")
        saturates = self.first_generation or self._registers[2]
        if saturates and output.dtype.kind == "f" and not np.isfinite(result).all():
            self.overflowed, result = True, np.nan_to_num(result)  # the largest finite number for an infinity
        output[...] = result.reshape(output.shape)


def tensors(values: Sequence[Any]) -> Iterator[Array]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from tensors(value)
        elif isinstance(value, np.ndarray):
            yield value


def describe(tensor: Array) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


def _widened(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_widened(item) for item in value]
    is_half = isinstance(value, np.ndarray) and value.dtype in (DTYPES[1], DTYPES[27])
    return value.astype(np.float32) if is_half else value
