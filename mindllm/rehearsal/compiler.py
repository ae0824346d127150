"""Compiles ranks with MindSpore's Ascend partitioner, for virtual cards."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from mindllm import host, virtual
from mindllm.config.schema import Config
from mindllm.errors import RunError
from mindllm.planning.chips import Chip, find_chip
from mindllm.rehearsal.graph import Graph, from_mindir
from mindllm.rehearsal.processes import run_in_subprocesses
from mindllm.runtime.setup import join, set_mode
from mindllm.runtime.world import World
from mindllm.spec.architecture import Architecture

if TYPE_CHECKING:
    from mindllm.training.engine import TrainEngine

Compiled = TypeVar("Compiled")

_CARDS_A_NODE = 8  # MindSpore gives MC2 only a group within one node.


@dataclass(frozen=True)
class CompiledRank:
    world: World
    step: Graph
    evaluation: list[Graph]  # one for each segment


def compile_ranks(
    config: Config, arch: Architecture, ranks: Iterable[int], *, evaluation: bool = False, out: Path | None = None
) -> list[CompiledRank]:
    """The graphs that `train` would run on these ranks. With `out`, each step is saved there as MindIR."""
    work = partial(_compile, config, arch, evaluation, out.resolve() if out else None)
    return on_simulated_ranks(config, ranks, work, at_once=1 if out else None)  # full-size graphs take gigabytes each


def on_simulated_ranks(
    config: Config, ranks: Iterable[int], work: Callable[[World], Compiled], at_once: int | None = None
) -> list[Compiled]:
    """What `work` returns on each rank, in a process of its own that can compile for Ascend but not run."""
    tasks = {f"compiling rank {rank}": partial(_as_rank, config, rank, work) for rank in ranks}
    return run_in_subprocesses(tasks, compiler_environment(find_chip(config.chip)), at_once)


def compiler_environment(chip: Chip, trace: Path | None = None, *, checks: bool = True) -> dict[str, str]:
    """Cards that compute nothing, for a rank whose peers are simulated."""
    environment = virtual.environment(chip, _CARDS_A_NODE, trace=trace, computes=False, alone=True, checks=checks)
    if host.has_mindspore(">=2.10"):  # MindSpore would choose the slow, pure Python one, which only older ones need
        environment["PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"] = "upb"
    return environment


def _as_rank(config: Config, rank: int, work: Callable[[World], Compiled]) -> Compiled:
    import mindspore as ms

    from mindllm.runtime._mindspore import start_simulated_communication

    size = config.parallel.cards
    # Set after the import, or MindSpore does not ask the card for the chip's name.
    os.environ.update(MS_SIMULATION_LEVEL="0", RANK_SIZE=str(size), RANK_ID=str(rank))
    set_mode(config)
    ms.set_device("Ascend")
    start_simulated_communication()
    return work(join(config, rank, size, find_chip(config.chip)))


def _compile(config: Config, arch: Architecture, evaluation: bool, out: Path | None, world: World) -> CompiledRank:
    from mindllm.runtime._mindspore import compiled_graph
    from mindllm.training.engine import TrainEngine

    engine = TrainEngine(config, arch, world)
    engine.compile_step()
    step = step_graph(engine, world.rank, out)
    forward = [from_mindir(compiled_graph(cell)) for cell in engine.evaluator.cells()] if evaluation else []
    return CompiledRank(world, step, forward)


def step_graph(engine: "TrainEngine", rank: int, out: Path | None) -> Graph:
    """Of an engine that has compiled. With `out`, it is saved there as MindIR."""
    from mindllm.runtime._mindspore import compiled_graph

    message = compiled_graph(engine.cell)
    if out:
        (out / f"rank_{rank}.mindir").write_bytes(message.SerializeToString())
    step = from_mindir(message)
    for value, name in step.parameters.items():
        held, taken = engine.parameters[name].shape, step.types[value].shape
        if held != taken:
            raise RunError(f"rank {rank} would hold {name} as {held}, but its graph takes {taken}")
    return step
