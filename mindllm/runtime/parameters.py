"""Moving values between NumPy and the parameters of a compiled cell."""

from collections.abc import Iterable, Mapping

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from mindllm.errors import RunError


def assign(parameters: Mapping[str, ms.Parameter], values: Iterable[tuple[str, np.ndarray]]) -> None:
    tensor = None
    for name, array in values:
        parameter = parameters[name]
        if array.shape != parameter.shape:
            raise RunError(f"the compiler gave {name} the shape {parameter.shape} on this rank, not {array.shape}")
        tensor = ms.Tensor(array, parameter.dtype)
        if parameter.has_init:
            parameter.set_data(tensor, slice_shape=parameter.sliced)
        # In place, as a graph that has run keeps its buffer. After `set_data` too, which leaves the values on the
        # host: a graph would keep that copy of a parameter that only a branch reads, and never see a later write.
        ops.assign(parameter, tensor)
    if tensor is not None and ms.get_context("device_target") == "Ascend":
        ms.runtime.synchronize()  # Or a graph's first receive, on another stream, may overwrite an unread source.


def read(parameter: ms.Parameter) -> np.ndarray:
    return np.array(parameter.asnumpy(), np.float32)


def compile_graph(cell: nn.Cell, *inputs: np.ndarray | ms.Tensor) -> None:
    """Compiles without running. That also cuts each parameter to this rank's shape."""
    if ms.get_context("mode") == ms.GRAPH_MODE:
        cell.compile(*(ms.Tensor(x) if isinstance(x, np.ndarray) else x for x in inputs))
