"""Runs one rank's compiled graph in NumPy, with every float widened to fp32, pausing wherever it needs its peers."""

import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mindllm.errors import RunError
from mindllm.rehearsal.graph import Function, Graph, Node, TensorType
from mindllm.rehearsal.operators import ATTRIBUTES, OPERATORS, VIEWS
from mindllm.spec.execution import FP16_MAX

COMMUNICATION = ("AllGather", "AllReduce", "AlltoAll", "AlltoAllV", "ReduceScatter", "Send", "Receive")

_CONTROL = ("call", "Partial", "Switch", "GetNext", "NPUGetFloatStatusV2")


class ReplayError(RunError):
    """The graphs would fail on cards, or hold something that the replay cannot vouch for."""


@dataclass(frozen=True)
class Request:
    """A communication operator that a rank has reached."""

    node: Node
    operand: np.ndarray
    type: TensorType  # of the result
    parts: Sequence[np.ndarray] = ()  # of an AlltoAllV: the blocks that go to each peer, and that come from each


Replay = Generator[Request, Any, Any]


def unknown_operators(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes() if node.operator not in (*OPERATORS, *_CONTROL, *COMMUNICATION)]


def place(node: Node) -> str:
    """The layer that a node came from, as in "stage 1 block 0 attention.output, backward"."""
    cells = [cell.split("-")[0] for cell in node.scope.split("/")[:-1] if "-" in cell]
    path = ".".join(cell for cell in cells if cell not in ("step", "network", "decoder", "objective"))
    path = re.sub(r"stages\.(\d+)\.(?:blocks\.(\d+)\.?)?", _name_block, path.removeprefix("gradients.")).strip()
    return (path or "the step") + (", backward" if node.scope.startswith("Gradients") else "")


def _name_block(match: re.Match[str]) -> str:
    return f"stage {match[1]} " + (f"block {match[2]} " if match[2] else "")


def _widened(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind in "biu" else np.dtype(np.float32)


class Interpreter:
    def __init__(self, rank: int, saturates: bool) -> None:
        self.rank, self._saturates = rank, saturates
        self.parameters: dict[str, np.ndarray] = {}
        self._overflowed = False  # the chip's status register

    def run(self, graph: Graph, inputs: Sequence[np.ndarray]) -> Replay:
        """`inputs` are the graph's arguments, or the next entry of its data queue."""
        self._overflowed = False  # as the engine clears it
        values = {name: self._constant(value) for name, value in graph.constants.items()}
        for name, own_name in graph.parameters.items():
            if own_name not in self.parameters:
                raise ReplayError(f"rank {self.rank} never sets {own_name}, which its graph uses")
            values[name], shape = self.parameters[own_name], graph.types[name].shape
            if values[name].shape != shape:
                raise ReplayError(f"rank {self.rank} holds {own_name} as {values[name].shape}; its graph takes {shape}")
        return self._call(graph, values, graph.main, inputs if graph.main.inputs else (), tuple(inputs))

    def _call(self, graph: Graph, outer: dict[str, Any], function: Function, arguments: Any, queued: Any) -> Replay:
        values = outer | dict(zip(function.inputs, arguments, strict=True))
        for node in function.nodes:
            operands, expected = [values[name] for name in node.inputs], graph.types[node.name]
            if node.operator == "call":
                callee, *bound = _closure(operands[0])
                result = yield from self._call(graph, outer, callee, [*bound, *operands[1:]], queued)
            elif node.operator in COMMUNICATION:
                result = yield Request(
                    node, operands[0], expected, operands[1:3] if node.operator == "AlltoAllV" else ()
                )
            else:
                result = queued if node.operator == "GetNext" else self._compute(node, operands)
            values[node.name] = self._conform(node, result, expected)
        return values[function.output]

    def _compute(self, node: Node, operands: list[Any]) -> Any:
        match node.operator:
            case "Partial":
                return [*_closure(operands[0]), *operands[1:]]
            case "Switch":
                return operands[1] if operands[0] else operands[2]
            case "NPUGetFloatStatusV2":
                return np.full(8, self._overflowed)
        named = {name: node.attributes[name] for name in ATTRIBUTES.get(node.operator, ())}
        try:
            with np.errstate(all="ignore"):
                return OPERATORS[node.operator](*operands, **named)
        except (ValueError, TypeError, IndexError) as error:
            raise ReplayError(f"rank {self.rank}: {node.operator} in {place(node)}: {error}") from error

    def _conform(self, node: Node, result: Any, expected: Any) -> Any:
        """Gives a result the type that the compiler gave its node, and holds it to that node's shape."""
        hands_on = node.operator in ("call", "Depend", "MakeTuple", "TensorToTuple", "TupleGetItem")
        if hands_on or result is None or not expected:
            return result
        if not isinstance(expected, TensorType):
            return tuple(self._conform(node, *pair) for pair in zip(result, expected, strict=True))
        array = np.asarray(result, _widened(expected.dtype))
        if not expected.admits(array.shape):
            raise ReplayError(
                f"rank {self.rank}: {node.operator} in {place(node)} gives {array.shape}, not {expected.shape}"
            )
        if self._saturates and node.operator not in VIEWS and not np.isfinite(array).all():
            self._overflowed = True
            array = np.nan_to_num(array, posinf=FP16_MAX, neginf=-FP16_MAX)
        return array

    @staticmethod
    def _constant(value: Any) -> Any:
        return value.astype(_widened(value.dtype), copy=False) if isinstance(value, np.ndarray) else value


def _closure(callee: Function | list[Any]) -> list[Any]:
    return [callee] if isinstance(callee, Function) else callee
