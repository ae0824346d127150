"""Moving values between NumPy and the parameters of a compiled cell."""

from collections.abc import Iterable

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from mindllm.errors import RunError


def assign(parameters: dict[str, ms.Parameter], values: Iterable[tuple[str, np.ndarray]]) -> None:
    for name, array in values:
        parameter = parameters[name]
        if array.shape != parameter.shape:
            raise RunError(f"the compiler gave {name} the shape {parameter.shape} on this rank, not {array.shape}")
        if parameter.has_init:
            parameter.set_data(ms.Tensor(array, parameter.dtype), slice_shape=parameter.sliced)
        else:  # in place: a graph that has run keeps the old buffer, and would not see `set_data`
            ops.assign(parameter, ms.Tensor(array, parameter.dtype))


def read(parameter: ms.Parameter) -> np.ndarray:
    return np.array(parameter.asnumpy(), np.float32)


def compile_graph(cell: nn.Cell, *inputs: np.ndarray) -> None:
    """Compiles without running. That also cuts each parameter to this rank's shape."""
    if ms.get_context("mode") == ms.GRAPH_MODE:
        cell.compile(*map(ms.Tensor, inputs))
