"""A compiled graph as plain data, read from MindIR."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

# MindIR's numbers for element types.
_DTYPES: dict[int, Any] = {
    1: np.float32, 2: np.uint8, 3: np.int8, 5: np.int16, 6: np.int32, 7: np.int64, 9: np.bool_,
    10: np.float16, 11: np.float64, 12: np.uint32, 13: np.uint64, 16: ml_dtypes.bfloat16, 17: np.float64,
}  # fmt: skip


class TensorType(NamedTuple):
    shape: tuple[int, ...]  # with -1 for a length that depends on the routing
    dtype: np.dtype

    def admits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(own in (-1, it) for own, it in zip(self.shape, shape, strict=True))

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Node:
    name: str
    operator: str  # "call" runs the function or closure that is its first input
    inputs: tuple[str, ...]
    attributes: dict[str, Any]
    scope: str  # the cells that it came from


@dataclass(frozen=True)
class Function:
    name: str
    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    output: str


@dataclass
class Graph:
    """Values have names that are unique in the graph. Functions are among the constants."""

    main: Function = field(init=False)
    constants: dict[str, Any] = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict)  # the parameter's own name, by its value's
    types: dict[str, Any] = field(default_factory=dict)  # a TensorType, a tuple of them, or None

    def nodes(self) -> Iterator[Node]:
        for function in (self.main, *(value for value in self.constants.values() if isinstance(value, Function))):
            yield from function.nodes


def from_mindir(model: Any) -> Graph:
    graph = Graph()
    primitives = {p.name: (p.op_type, {a.name: _value(a) for a in p.attribute}) for p in model.primitives}
    for _, attributes in primitives.values():
        if "members" in attributes:
            attributes["group_rank_ids"] = attributes["members"]
    for parameter in model.graph.parameter:
        graph.parameters[parameter.name] = parameter.name.split(":", 1)[1]
        graph.types[parameter.name] = _tensor_type(parameter)

    def function(proto: Any) -> Function:
        for value in proto.input:
            graph.types[value.name] = _tensor_type(value.tensor[0]) if value.tensor else _type(value.attr_info)
        nodes = []
        for node in proto.node:
            name, callee = node.output[0], node.op_type.removeprefix("REF::")
            if callee == "Constant":
                constant = graph.constants[name] = _value(node.attribute[0])
                is_tensor = isinstance(constant, np.ndarray)
                graph.types[name] = TensorType(constant.shape, constant.dtype) if is_tensor else None
                continue
            graph.types[name] = next((_type(a) for a in node.attribute if a.name == "shape"), None)
            operator, attributes = primitives.get(callee, ("call", {}))
            inputs = (*node.input,) if callee in primitives else (callee, *node.input)
            nodes.append(Node(name, operator, inputs, attributes, node.domain))
        return Function(proto.name, tuple(value.name for value in proto.input), tuple(nodes), proto.output[0].name)

    graph.main = function(model.graph)
    graph.constants |= {proto.name: function(proto) for proto in model.functions}
    return graph


def _kind(attribute: Any) -> str:
    return str(attribute.AttributeType.Name(attribute.type))


def _tensor_type(tensor: Any) -> TensorType | None:
    return TensorType(tuple(tensor.dims), np.dtype(_DTYPES[tensor.data_type])) if tensor.data_type in _DTYPES else None


def _type(attribute: Any) -> Any:
    if _kind(attribute) in ("TUPLE", "LIST"):
        return tuple(map(_type, attribute.values))
    return _tensor_type(attribute.tensors[0]) if _kind(attribute) == "TENSORS" else None


def _value(attribute: Any) -> Any:
    kind = _kind(attribute)
    if kind in ("TUPLE", "LIST"):
        return tuple(map(_value, attribute.values))
    if kind == "TENSORS":
        tensor = attribute.tensors[0]
        spec = _tensor_type(tensor)
        has_values = spec is not None and len(tensor.raw_data) == spec.bytes
        return np.frombuffer(tensor.raw_data, spec.dtype).reshape(spec.shape) if spec and has_values else spec
    if kind.startswith(("INT", "UINT", "BOOL")):
        number = attribute.ints[0] if attribute.ints else attribute.i
        return bool(number) if kind == "BOOL" else number
    if kind == "FLOAT":
        return attribute.floats[0] if attribute.floats else attribute.f
    if kind == "DOUBLE":
        return attribute.doubles[0] if attribute.doubles else attribute.d
    return attribute.s.decode() if kind == "STRING" else None
