"""A card that only counts. It leaves large tensors untouched, and computes just what steers a step."""

import os
from typing import Any

import numpy as np

from mindllm.virtual.card import Binder, Card, CardError, Launch, tensors
from mindllm.virtual.kernels import Array

# Between a router's counts and the lengths that the host reads, these kernels have results that are floats.
_TALLIES = ("aclnnCast", "aclnnReduceSum", "aclopReduceSum", "aclnnCumsum", "aclopCumsum")


class CountingCard(Card):
    def __init__(self, memory: int) -> None:
        super().__init__(memory)
        self._largest = int(os.environ["MINDLLM_VIRTUAL_LARGEST"])
        self._checks = bool(os.environ["MINDLLM_VIRTUAL_CHECKS"])
        self._one_hot: int | None = None  # where the latest one lies

    def is_computed(self, tensor: Array) -> bool:
        return tensor.nbytes <= self._largest

    def perform(self, request: dict[str, Any], bind: Binder) -> None:
        """Counters and conditions are computed, and experts get even loads. Other small results are zero."""
        name, launch = request["call"], self._bound(request, bind)
        inputs, outputs = list(tensors(launch.inputs)), list(tensors(launch.outputs))
        if self._checks:
            self.check(launch)
        if name.endswith("OneHot"):
            self._one_hot = _address(outputs[0])
        steers = name in _TALLIES or all(x.dtype.kind in "biu" for x in outputs)
        if steers and all(map(self.is_computed, inputs + outputs)):
            return self.run(launch)
        for output in filter(self.is_computed, outputs):
            output[...] = _spread(self._choices(name, inputs, output), output.size).reshape(output.shape)

    def _bound(self, request: dict[str, Any], bind: Binder) -> Launch:
        try:
            return bind(self, request)
        except CardError:
            if self._checks:
                raise
        operands = list(tensors(self.decode([request.get(key) for key in ("words", "inputs", "outputs")])))
        return Launch(lambda *_: np.zeros_like(operands[-1]), operands[:-1], operands[-1:], {})

    def _choices(self, name: str, inputs: list[Array], output: Array) -> int:
        """How many choices of experts this kernel counts, if that is what it does."""
        if name == "aclopUnsortedSegmentSum" and output.ndim == 1:
            return inputs[1].size
        if name.endswith("ReduceSum") and _address(inputs[0]) == self._one_hot and inputs[0].dtype.kind == "i":
            return inputs[0].size // inputs[0].shape[-1]
        return 0


def _address(tensor: Array) -> int:
    return tensor.ctypes.data


def _spread(total: int, parts: int) -> Array:
    return total // max(parts, 1) + (np.arange(parts) < total % max(parts, 1))
