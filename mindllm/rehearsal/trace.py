"""A graph unrolled into the operators that one step runs, with the tensors that each reads and writes."""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mindllm.rehearsal.graph import Function, Graph, Node, TensorType
from mindllm.rehearsal.operators import VIEWS

# Operators that write into their first operands, and how many.
_IN_PLACE = {"Assign": 1, "AssignAdd": 1, "AdamW": 3}


@dataclass(eq=False)
class Tensor:
    bytes: int
    parameter: str | None = None  # its name, if it outlives the step


@dataclass(eq=False)
class Call:
    node: Node
    operand_types: list[Any]  # a constant that is no tensor stands for itself
    type: Any
    reads: list[Tensor]
    writes: list[Tensor]
    after: set[int]  # the calls, by index, that must run first


@dataclass(frozen=True)
class _Value:
    """A tensor, a tuple of values, a closure or nothing, and the calls that it waits for."""

    content: Any = None
    after: frozenset[int] = frozenset()

    def tensors(self) -> Iterator[Tensor]:
        if isinstance(self.content, Tensor):
            yield self.content
        elif isinstance(self.content, tuple):
            for item in self.content:
                yield from item.tensors()

    def waits_for(self) -> frozenset[int]:
        items = self.content if isinstance(self.content, tuple) else ()
        return self.after.union(*(item.waits_for() for item in items))


def unroll(graph: Graph, micro_batches: int) -> list[Call]:
    """The calls of a step that does not overflow, in the graph's own order."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + 4 * micro_batches))  # a graph loops by recursion
    tracer = _Tracer(graph, micro_batches)
    tracer.call(graph.main, [_allocate(graph.types[name]) for name in graph.main.inputs], frozenset())
    return tracer.calls


def _allocate(kind: Any, after: frozenset[int] = frozenset(), parameter: str | None = None) -> _Value:
    if isinstance(kind, TensorType):
        return _Value(Tensor(kind.bytes, parameter), after)
    return _Value(tuple(_allocate(item, after) for item in kind) if kind else None, after)


class _Tracer:
    def __init__(self, graph: Graph, micro_batches: int) -> None:
        self._graph, self._micro_batches = graph, micro_batches
        self._visits: Counter[str] = Counter()
        self.calls: list[Call] = []
        self._outer = {
            name: _Value([value]) if isinstance(value, Function) else _allocate(graph.types[name], parameter="constant")
            for name, value in graph.constants.items()
        }
        self._outer |= {name: _allocate(graph.types[name], parameter=own) for name, own in graph.parameters.items()}

    def call(self, function: Function, arguments: list[_Value], entered_after: frozenset[int]) -> _Value:
        values = self._outer | dict(zip(function.inputs, arguments, strict=True))
        for node in function.nodes:
            values[node.name] = self._evaluate(node, [values[name] for name in node.inputs], entered_after)
        return values[function.output]

    def _evaluate(self, node: Node, operands: list[_Value], entered_after: frozenset[int]) -> _Value:
        first = operands[0] if operands else _Value()
        match node.operator:
            case "call":
                callee, *bound = first.content
                # A call starts once all its arguments are there, which is how a pipeline's schedule is expressed.
                ready = entered_after.union(*(operand.waits_for() for operand in operands))
                return self.call(callee, [*bound, *operands[1:]], ready)
            case "Partial":
                return _Value([*first.content, *operands[1:]], first.after)
            case "Switch":
                # The update's branch is reached once, and taken. One card's loop ends after its micro-batches.
                self._visits[node.name] += 1
                taken = operands[1 if self._visits[node.name] <= self._micro_batches else 2]
                return _Value(taken.content, first.after)
            case "MakeTuple":
                return _Value(tuple(operands))
            case "TupleGetItem":
                item = first.content[self._graph.constants[node.inputs[1]]]
                return _Value(item.content, item.after | first.after)
        kinds = [self._graph.types.get(name) or self._graph.constants.get(name) for name in node.inputs]
        kind = self._graph.types[node.name]
        if node.operator in VIEWS and (node.operator != "Cast" or kind == kinds[0]):
            return _Value(first.content, first.after.union(*(operand.waits_for() for operand in operands[1:])))

        done = frozenset([len(self.calls)])
        reads = list(dict.fromkeys(tensor for operand in operands for tensor in operand.tensors()))
        if node.operator in _IN_PLACE:
            targets = [_Value(operand.content, done) for operand in operands[: _IN_PLACE[node.operator]]]
            result = _Value(tuple(targets)) if len(targets) > 1 else targets[0]
        else:
            result = _allocate(kind, done)
        after = set(entered_after).union(*(operand.waits_for() for operand in operands))
        self.calls.append(Call(node, kinds, kind, reads, list(result.tensors()), after))
        return result
