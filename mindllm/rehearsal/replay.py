"""All ranks of a job, replayed in one process.

Weights and batches reach them as they reach real ranks, and each blocks on its collectives in the order of its graph.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mindllm.config.schema import Config
from mindllm.data.types import Batch
from mindllm.mesh import Mesh
from mindllm.objectives import CrossEntropyOnly, by_segment
from mindllm.rehearsal.compiler import CompiledRank, compile_ranks
from mindllm.rehearsal.graph import Graph
from mindllm.rehearsal.interpreter import Interpreter, Replay, ReplayError, Request, place, unknown_operators
from mindllm.rehearsal.operators import broken_limits
from mindllm.spec.architecture import Architecture
from mindllm.spec.params import TensorSlice, TensorSource
from mindllm.training.step_io import CONTROLS, StepArgs, StepIO, StepResult, count_tokens
from mindllm.virtual import collectives


def check_graph(compiled: CompiledRank, graph: Graph) -> None:
    """Refuses a graph that a kernel would refuse, or that holds an operator which the replay does not know."""
    rank, chip = compiled.world.rank, compiled.world.chip
    for node in unknown_operators(graph):
        raise ReplayError(f"rank {rank}: the replay does not know the operator {node.operator}, in {place(node)}")
    for node, need in broken_limits(graph, bool(chip and chip.first_generation)):
        raise ReplayError(f"rank {rank}: {node.operator} in {place(node)} needs {need}")


class ReplayedRanks:
    def __init__(self, config: Config, arch: Architecture, compiled: Sequence[CompiledRank] | None = None) -> None:
        self._config = config
        self.compiled = compiled or compile_ranks(config, arch, range(config.parallel.cards), evaluation=True)
        for rank in self.compiled:
            for graph in (rank.step, *rank.evaluation):
                check_graph(rank, graph)
            reads = sum(node.operator == "GetNext" for node in rank.step.nodes())
            if config.sinks and reads != 1:
                raise ReplayError(f"rank {rank.world.rank} would read its data queue {reads} times a step, and so hang")
        self.ios = [StepIO(config, arch, rank.world) for rank in self.compiled]
        self.interpreters = [Interpreter(rank.world.rank, rank.world.saturates) for rank in self.compiled]

    def load(self, source: TensorSource) -> None:
        for io, interpreter in zip(self.ios, self.interpreters, strict=True):
            interpreter.parameters |= {name: values.copy() for name, values in io.initial_state(source)}

    def state_dict(self, rank: int, *, replicas: bool = False) -> Iterator[TensorSlice]:
        """What this rank would save; with `replicas`, all that it holds."""
        parameters = self.interpreters[rank].parameters
        return self.ios[rank].state_dict(lambda name: parameters[name].copy(), replicas=replicas)

    def step(self, batches: Sequence[Batch], args: StepArgs) -> list[StepResult]:
        """Every rank's result, from one batch for each data-parallel rank."""
        runs = []
        for rank, io, interpreter in zip(self.compiled, self.ios, self.interpreters, strict=True):
            batch = batches[rank.world.dp_rank]
            interpreter.parameters[CONTROLS] = io.controls(args, count_tokens(batch))
            runs.append(interpreter.run(rank.step, io.inputs(batch, args.step)))
        return [io.result(outputs) for io, outputs in zip(self.ios, run_together(runs), strict=True)]

    def evaluate(self, batches: Sequence[Batch]) -> float:
        """The forward graphs' loss, from one batch of a micro-batch a stage for each data-parallel rank."""
        mesh = Mesh.of(self._config.parallel)
        run = replace(self.ios[0].run, micro_batches=mesh.pp)
        results: list[Any] = [None] * len(self.compiled)
        for segment, objective in enumerate(by_segment(CrossEntropyOnly(), mesh)):
            runs = []
            for rank, interpreter, result in zip(self.compiled, self.interpreters, results, strict=True):
                ids, *others = objective.encode(batches[rank.world.dp_rank], run)
                first = result.reshape(mesh.pp, -1) if segment else ids
                runs.append(interpreter.run(rank.evaluation[segment], (first, *others)))
            results = run_together(runs)
        shares = [mesh.loss_share(rank.world.rank) for rank in self.compiled]
        return float(np.sum([share * loss for share, loss in zip(shares, results, strict=True) if share]))


def run_together(runs: Sequence[Replay]) -> list[Any]:
    """Each rank's result."""
    return _Network(runs).finish()


class _Network:
    def __init__(self, runs: Sequence[Replay]) -> None:
        self._runs = runs
        self._results: list[Any] = [None] * len(runs)
        self._waiting: dict[int, Request] = {}
        self._in_flight: dict[tuple[int, int], deque[Request]] = defaultdict(deque)

    def finish(self) -> list[Any]:
        for rank in range(len(self._runs)):
            self._resume(rank, None)
        while self._waiting:
            if not any(self._serve(rank) for rank in sorted(self._waiting)):
                raise ReplayError("\n".join(["deadlock:", *self._positions(), *self._undelivered()]))
        if undelivered := self._undelivered():
            raise ReplayError("\n".join(undelivered))
        return self._results

    def _resume(self, rank: int, answer: np.ndarray | None) -> None:
        try:
            self._waiting[rank] = self._runs[rank].send(answer)
        except StopIteration as end:
            self._waiting.pop(rank, None)
            self._results[rank] = end.value

    def _serve(self, rank: int) -> bool:
        """Completes the operator that `rank` waits at, if its peers have come far enough."""
        request = self._waiting[rank]
        if request.node.operator == "Send":
            copy = Request(request.node, request.operand.copy(), request.type)
            self._in_flight[rank, _peer(request)].append(copy)
            self._resume(rank, request.operand)
            return True
        if request.node.operator == "Receive":
            source = _peer(request)
            if not self._in_flight[source, rank]:
                return False
            sent = self._in_flight[source, rank].popleft()
            if sent.type != request.type:
                raise _mismatch({source: sent, rank: request})
            self._resume(rank, sent.operand)
            return True
        group = _group(request)
        if rank not in group:
            raise ReplayError(f"{_describe(rank, request)}, a group that it is not in")
        requests = {peer: self._waiting[peer] for peer in group if peer in self._waiting}
        if len(requests) < len(group) or any(_group(other) != group for other in requests.values()):
            return False
        if len({(r.node.operator, r.node.attributes.get("op"), r.type) for r in requests.values()}) > 1:
            raise _mismatch(requests)
        try:
            answers = _collective(list(requests.values()))
        except ValueError as error:
            raise ReplayError(f"{_describe(rank, request)}, and {error}") from error
        for peer, answer in zip(group, answers, strict=True):
            self._resume(peer, answer.copy())
        return True

    def _positions(self) -> list[str]:
        return [
            f"  {_describe(rank, self._waiting[rank])}" if rank in self._waiting else f"  rank {rank} has finished"
            for rank in range(len(self._runs))
        ]

    def _undelivered(self) -> list[str]:
        return [
            f"  {_describe(source, requests[0])}, which rank {target} never receives"
            for (source, target), requests in self._in_flight.items()
            if requests
        ]


def _group(request: Request) -> tuple[int, ...]:
    return () if request.node.operator in ("Send", "Receive") else tuple(request.node.attributes["group_rank_ids"])


def _peer(request: Request) -> int:
    attributes = request.node.attributes
    return int(attributes["group_rank_ids"][attributes["dest_rank" if request.node.operator == "Send" else "src_rank"]])


def _collective(requests: list[Request]) -> list[np.ndarray]:
    attributes, operands = requests[0].node.attributes, [request.operand for request in requests]
    match requests[0].node.operator:
        case "AllGather":
            return collectives.all_gather(operands)
        case "AlltoAll":
            return collectives.all_to_all(operands, attributes["split_dim"], attributes["concat_dim"])
        case "AlltoAllV":
            parts = np.array([request.parts for request in requests]) * attributes["block_size"]
            return collectives.all_to_all_v(operands, *parts.swapaxes(0, 1).tolist())
        case "ReduceScatter":
            return collectives.reduce_scatter(operands, attributes["op"])
    return collectives.all_reduce(operands, attributes["op"])


def _describe(rank: int, request: Request) -> str:
    node, (shape, dtype) = request.node, request.type
    peer = f"over ranks {_group(request)}" if _group(request) else f"with rank {_peer(request)}"
    return f"rank {rank} is at {node.operator} of {dtype}{list(shape)} {peer}, in {place(node)}"


def _mismatch(requests: dict[int, Request]) -> ReplayError:
    lines = [f"  {_describe(rank, request)}" for rank, request in requests.items()]
    return ReplayError("\n".join(["mismatched communication:", *lines]))
