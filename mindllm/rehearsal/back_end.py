"""One rank's step at full size, through MindSpore's back end, on a virtual card that only counts."""

import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mindllm import virtual
from mindllm.config.schema import Config
from mindllm.config.section import changed
from mindllm.data import synthetic_batch
from mindllm.planning.chips import find_chip
from mindllm.rehearsal.compiler import CompiledRank, compiler_environment, step_graph
from mindllm.rehearsal.processes import run_in_subprocesses
from mindllm.runtime import setup
from mindllm.spec.architecture import Architecture
from mindllm.training.step_io import StepArgs
from mindllm.virtual import trace

POOL_GIB = 250  # More than any card has, so that a layout which does not fit still shows its peak.
_OUTSIDE_POOL_GIB = 16  # HCCL's buffers among them
_STEPS = 2  # The first also copies the graph's constants to the card.


@dataclass(frozen=True)
class BackEndCost:
    launches: int
    kernel_bytes: int
    host_syncs: int
    allocator_peak_bytes: int
    exposed_share: float | None  # of the bytes sent, if any are


@dataclass(frozen=True)
class TracedStep:
    calls: list[trace.Call]
    peak: int  # the allocator's, in bytes

    def cost(self) -> BackEndCost:
        calls = self.calls
        counts = len(trace.launches(calls)), trace.kernel_bytes(calls), trace.host_syncs(calls)
        return BackEndCost(*counts, self.peak, trace.exposed_share(calls))


def why_no_cards(config: Config) -> str | None:
    """What keeps this job from running on virtual cards here, if anything does."""
    if config.ascend.jit_level != "O0":
        return f"jit level {config.ascend.jit_level} generates device code, which virtual cards cannot run"
    return virtual.why_untried()


def roomy_card(config: Config, folder: Path, *, checks: bool = True) -> dict[str, str]:
    """The environment of a card that has room for a pool of `POOL_GIB`, and writes its trace to `folder`."""
    chip = changed(find_chip(config.chip), runtime_mib=(POOL_GIB + _OUTSIDE_POOL_GIB) * 1024)
    return compiler_environment(chip, folder, checks=checks)


def run_rank(config: Config, arch: Architecture, rank: int, out: Path | None = None) -> tuple[CompiledRank, TracedStep]:
    """The graph that `compile_ranks` would give, and a step of it, from one compilation."""
    plain = {"device_id": None, "compile_cache": None, "save_graphs": False, "profile_steps": None}
    config = changed(config, device="ascend", ascend=plain | {"max_memory_gb": POOL_GIB})
    with tempfile.TemporaryDirectory(prefix="mindllm-") as folder:
        task = partial(_run_steps, config, arch, rank, out.resolve() if out else None, Path(folder))
        return run_in_subprocesses({f"running rank {rank}": task}, roomy_card(config, Path(folder)))[0]


def _run_steps(
    config: Config, arch: Architecture, rank: int, out: Path | None, folder: Path
) -> tuple[CompiledRank, TracedStep]:
    import mindspore as ms

    from mindllm.training.engine import TrainEngine

    world = setup.start_simulated(config, rank)
    engine = TrainEngine(config, arch, world)
    engine.compile()
    compiled = CompiledRank(world, step_graph(engine, rank, out), [])
    for name in compiled.step.parameters.values():  # On the host, they would take minutes and gigabytes.
        parameter = engine.parameters[name]
        parameter.set_data(ms.mint.zeros(parameter.shape, dtype=parameter.dtype), slice_shape=parameter.sliced)
    batch = synthetic_batch(config, arch.vocab, step=1, dp_rank=world.dp_rank)
    feeds = engine.prefetch((step, batch) for step in range(1, _STEPS + 1))
    lr = config.optimizer.lr
    return compiled, trace_step(lambda step: engine.step(next(feeds), StepArgs(step, lr, 1.0, step - 1)), folder)


def trace_step(run: Callable[[int], object], folder: Path) -> TracedStep:
    """In the rank's own process: has it run a few steps, each by its number, and gives the last."""
    import mindspore as ms

    for step in range(1, _STEPS + 1):
        ms.runtime.synchronize()
        (path,) = folder.iterdir()
        os.truncate(path, 0)
        run(step)
    # The update may still be being launched. Its launches count, and this last wait for them does not.
    own = path.read_bytes().count(b"\n")
    ms.runtime.synchronize()
    calls = [json.loads(line) for line in path.read_bytes().splitlines()]
    late = [call for call in calls[own:] if not trace.host_syncs([call])]
    return TracedStep(calls[:own] + late, ms.runtime.max_memory_allocated())
