"""What a compiled graph costs before any back-end fusion: it is unrolled, and its operators and tensors are counted."""

import copy
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from mindllm.config.cluster import ParallelConfig
from mindllm.mesh import Mesh
from mindllm.planning.estimate import Memory
from mindllm.rehearsal.graph import Function, Graph, Node, TensorType
from mindllm.rehearsal.interpreter import COMMUNICATION
from mindllm.rehearsal.operators import VIEWS
from mindllm.spec.params import ACCUMULATOR, FIRST_MOMENT, MASTER, SECOND_MOMENT
from mindllm.virtual.grouped import BY_INNER_AXIS

# Operators that write into their first operands, and how many.
_IN_PLACE = {"Assign": 1, "AssignAdd": 1, "AdamW": 3, "InplaceCopy": 1, "InplaceZero": 1, "InplaceScatterAdd": 1}
# By the first part of a parameter's name.
_KINDS = {
    **dict.fromkeys((MASTER, FIRST_MOMENT, SECOND_MOMENT), "optimizer"),
    **dict.fromkeys(("constant", "control"), "transient"),
    ACCUMULATOR: "accumulators",
}
_SCATTER = ["ReduceScatter"]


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
    graph = _evenly_loaded(graph)
    tracer = _Tracer(graph, micro_batches)
    tracer.call(graph.main, [_allocate(graph.types[name]) for name in graph.main.inputs], frozenset())
    return tracer.calls


def _evenly_loaded(graph: Graph) -> Graph:
    """With each length that depends on the routing as it is when every rank receives as many rows as it sends."""
    exchanges = [node for node in graph.nodes() if node.operator == "AlltoAllV"]
    if not exchanges:
        return graph
    numbers = max(graph.types[node.inputs[0]].shape[0] for node in exchanges)  # Those on the way back have -1.
    width = exchanges[0].attributes["block_size"]
    rows = numbers // width

    def known(kind: Any) -> Any:
        if not isinstance(kind, TensorType):
            return kind and tuple(map(known, kind))
        if kind.shape == (-1,) and kind.dtype.kind != "i":
            return kind._replace(shape=(numbers,))
        shape = (rows, width) if kind.shape == (-1, -1) else kind.shape
        unknown = width if len(shape) == 3 else rows  # The gradient of a weight has no axis of rows.
        return kind._replace(shape=tuple(unknown if length < 0 else length for length in shape))

    even = copy.copy(graph)
    even.types = {name: known(kind) for name, kind in graph.types.items()}
    return even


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


@dataclass
class GraphCounts:
    matmul_flops: int = 0
    attention_flops: int = 0  # inside flash attention, counting the masked half too
    traffic_bytes: int = 0  # read and written by every other operator
    sent_bytes: Counter[tuple[str, str]] = field(default_factory=Counter)  # by collective and group


def count(calls: list[Call], parallel: ParallelConfig, seq_length: int) -> GraphCounts:
    counts = GraphCounts()
    for call in calls:
        node, operands = call.node, call.operand_types
        if node.operator in ("MatMul", "BatchMatMul"):
            inner = operands[0].shape[-2 if operands[2] else -1]
            counts.matmul_flops += 2 * inner * math.prod(call.type.shape)
        elif node.operator == "GroupedMatmul":
            counts.matmul_flops += 2 * math.prod(operands[0][0].shape) * call.type[0].shape[-1]
        elif node.operator.startswith("FlashAttentionScore"):
            q, k, v = (operand.shape for operand in operands[:3])
            # The backward pass computes the scores again.
            widths = 3 * k[-1] + 2 * v[-1] if node.operator.endswith("Grad") else k[-1] + v[-1]
            counts.attention_flops += 2 * math.prod(q[:-1]) * seq_length * widths  # as if no row were packed
        elif node.operator in COMMUNICATION:
            if node.operator != "Receive":
                counts.sent_bytes[node.operator, _group_name(node, parallel)] += _sent(node, operands[0], call.type)
        else:
            counts.traffic_bytes += _moved(call)
    return counts


def _moved(call: Call) -> int:
    operator, operands = call.node.operator, call.operand_types
    if operator == "GatherD":  # This and the scatter touch only the entries that they are given.
        return operands[2].bytes + 2 * call.type.bytes
    if operator == "InplaceScatterAdd":
        return operands[2].bytes + 3 * operands[3].bytes
    overwrites = operator in ("InplaceCopy", "InplaceZero")
    return sum(tensor.bytes for tensor in (call.reads if overwrites else (*call.reads, *call.writes)))


def _sent(node: Node, operand: TensorType, result: TensorType) -> int:
    """A ring sends (n - 1) / n of the whole tensor, and an all-reduce is two rings."""
    if node.operator == "Send":
        return operand.bytes
    size = len(node.attributes["group_rank_ids"])
    return max(operand.bytes, result.bytes) * (size - 1) // size * (2 if node.operator == "AllReduce" else 1)


def _group_name(node: Node, parallel: ParallelConfig) -> str:
    """The mesh axes along which the group's ranks differ, as in "dp x mp"."""
    if node.operator == "Send":
        return "pp"
    places = [Mesh.of(parallel).coordinates(rank) for rank in node.attributes["group_rank_ids"]]
    return " x ".join(axis for axis in ("dp", "cp", "mp", "pp") if len({place[axis] for place in places}) > 1)


def peak_memory(calls: list[Call]) -> Memory:
    """A tensor lives from the call that writes it to the last that reads it. Kernels' workspaces are not counted."""
    lasting: Counter[str] = Counter()
    for tensor in {tensor for call in calls for tensor in call.reads}:
        if tensor.parameter:
            lasting[_KINDS.get(tensor.parameter.split(".")[0], "weights")] += tensor.bytes
    transient = lasting["transient"] + _Schedule(calls).run()
    return Memory(lasting["weights"], lasting["optimizer"], lasting["accumulators"], transient)


class _Schedule:
    """The graph's order is one valid order and no schedule: it leaves every weight gradient for the very end.

    Here calls keep that order, but one that is ready runs at once if it frees as much as it takes, and so does a
    weight's gradient, with the scaling of its operand, and its widening on the way to a sharded accumulator.
    """

    def __init__(self, calls: list[Call]) -> None:
        self._calls = calls
        self._blockers = [len(call.after) for call in calls]
        self._followers: dict[int, list[int]] = defaultdict(list)
        self._readers: dict[Tensor, set[int]] = defaultdict(set)
        for index, call in enumerate(calls):
            for earlier in call.after:
                self._followers[earlier].append(index)
            for tensor in call.reads:
                self._readers[tensor].add(index)
        self._done = [False] * len(calls)
        self._live: set[Tensor] = set()
        self._bytes = self._peak = 0

    def run(self) -> int:
        for index in range(len(self._calls)):
            pending = [] if self._done[index] else self._execute(index)
            while pending:
                candidate = pending.pop()
                if not self._done[candidate] and not self._blockers[candidate] and self._is_eager(candidate):
                    pending += self._execute(candidate)
        return self._peak

    def _is_eager(self, index: int) -> bool:
        call = self._calls[index]
        if self._leads_to_weight_gradient(index):
            return True
        if call.node.operator == "Cast" and [self._calls[i].node.operator for i in self._followers[index]] == _SCATTER:
            return True
        freed = sum(tensor.bytes for tensor in call.reads if tensor in self._live and len(self._readers[tensor]) == 1)
        return freed >= sum(tensor.bytes for tensor in call.writes if self._is_new(tensor))

    def _leads_to_weight_gradient(self, index: int) -> bool:
        call, followers = self._calls[index], self._followers[index]
        match call.node.operator:
            case "MatMul":
                return bool(call.operand_types[2])  # only a weight's gradient transposes its first
            case "GroupedMatmul":
                return call.operand_types[9] == BY_INNER_AXIS
            case "Mul" | "Cast":  # the loss scales the hidden states for the head's
                return len(followers) == 1 and self._leads_to_weight_gradient(followers[0])
        return False

    def _is_new(self, tensor: Tensor) -> bool:
        return not tensor.parameter and tensor not in self._live

    def _execute(self, index: int) -> list[int]:
        """Runs a call, and gives the calls that it may have made ready or worthwhile."""
        call, self._done[index] = self._calls[index], True
        for tensor in filter(self._is_new, call.writes):
            self._live.add(tensor)
            self._bytes += tensor.bytes
        self._peak = max(self._peak, self._bytes)
        affected = list(self._followers[index])
        for follower in affected:
            self._blockers[follower] -= 1
        for tensor in self._live.intersection([*call.reads, *call.writes]):
            readers = self._readers[tensor]
            readers.discard(index)
            if not readers:
                self._live.remove(tensor)
                self._bytes -= tensor.bytes
            elif len(readers) == 1:
                affected += readers
        return sorted(affected, reverse=True)
