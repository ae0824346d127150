"""`mindllm compile`: the full-size graph of one rank in each stage, and what it costs."""

import json
import os
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from mindllm import console, host, storage, virtual
from mindllm.config.schema import Config
from mindllm.data import synthetic_batch
from mindllm.errors import RunError, UserError, counted
from mindllm.planning.chips import find_chip
from mindllm.planning.estimate import EVEN_LOADS, GIB, HEADROOM, Memory, pool_bytes
from mindllm.planning.kernels import execution
from mindllm.planning.timing import Busy, timer
from mindllm.rehearsal.compiler import CompiledRank, compile_ranks, compiler_environment
from mindllm.rehearsal.counts import GraphCounts, count, peak_memory, unroll
from mindllm.rehearsal.processes import run_apart
from mindllm.rehearsal.replay import check_graph
from mindllm.rehearsal.shrink import changed, describe
from mindllm.runtime import setup
from mindllm.spec.architecture import Architecture
from mindllm.spec.cost import OpCounts
from mindllm.training.step_io import StepArgs
from mindllm.virtual import trace

_POOL_GIB = 250  # More than any card has, so that a layout which does not fit still shows its peak.
_STEPS = 2  # The first also copies the graph's constants to the card.


@dataclass(frozen=True)
class BackEndCost:
    launches: int
    kernel_bytes: int
    host_syncs: int
    allocator_peak_bytes: int


@dataclass(frozen=True)
class RankCost:
    rank: int
    stage: int
    counts: GraphCounts
    memory: Memory
    limit: int
    seconds: Busy  # what `plan`'s formulas make of the counts
    back_end: BackEndCost | None = None

    @property
    def spare(self) -> float:
        return 1 - self.memory.peak / self.limit

    def as_json(self) -> dict[str, Any]:
        sent = sorted(self.counts.sent_bytes.items())
        return {
            "rank": self.rank,
            "stage": self.stage,
            "matmul_flops": self.counts.matmul_flops,
            "attention_flops": self.counts.attention_flops,
            "bytes_sent": self.counts.sent_bytes.total(),
            "collectives": [{"operator": name, "group": group, "bytes": size} for (name, group), size in sent],
            "traffic_bytes": self.counts.traffic_bytes,
            "memory_bytes": {**asdict(self.memory), "peak": self.memory.peak, "limit": self.limit},
            "seconds": self.seconds._asdict(),
            "fits": self.spare >= HEADROOM,
            **{field.name: getattr(self.back_end, field.name, None) for field in fields(BackEndCost)},
        }

    def summary(self) -> str:
        counts, memory = self.counts, self.memory
        sent = [f"{name} over {group} {size / 1e9:.2f}" for (name, group), size in counts.sent_bytes.most_common()]
        kinds = ", ".join(f"{kind} {size / GIB:.1f}" for kind, size in asdict(memory).items())
        verdict = f"{self.spare:.0%} to spare" if self.spare >= 0 else "DOES NOT FIT"
        if self.spare < HEADROOM:
            verdict += f"; keep {HEADROOM:.0%} free with recompute, sequence, shard_optimizer, or more mp or pp"
        matmul, attention = counts.matmul_flops / 1e12, counts.attention_flops / 1e12
        text = (
            f"Stage {self.stage} (rank {self.rank})\n"
            f"  matmul   {matmul:.1f} TFLOP, and {attention:.1f} in flash attention\n"
            f"  sent     {counts.sent_bytes.total() / 1e9:.2f} GB: {', '.join(sent) or 'nothing'}\n"
            f"  traffic  {counts.traffic_bytes / 1e9:.1f} GB read and written by the other operators\n"
            f"  memory   {memory.peak / GIB:.1f} of {self.limit / GIB:g} GiB ({kinds}): {verdict}"
        )
        if ran := self.back_end:
            text += (
                f"\n  back end {ran.launches:,} launches, {ran.kernel_bytes / 1e9:.1f} GB through the other kernels, "
                f"{ran.host_syncs} host waits, and {ran.allocator_peak_bytes / GIB:.1f} GiB at the allocator's peak"
            )
        return text


@dataclass(frozen=True)
class CostReport:
    heading: str
    ranks: list[RankCost]
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        return {"ranks": [rank.as_json() for rank in self.ranks], "notes": self.notes}

    def summary(self) -> str:
        return "\n".join([self.heading, *(rank.summary() for rank in self.ranks), *self.notes])


def compile_report(config: Config, arch: Architecture, out: Path, *, back_end: bool = True) -> CostReport:
    """The ranks of a stage differ only in their slices, so one a stage is compiled, however many cards there are."""
    parallel, chip = config.parallel, find_chip(config.chip)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{out}: cannot make this folder ({error.strerror}); choose another with --out") from error
    config = changed(config, train={"mode": "graph"})
    with console.phase(f"Compiling {counted(parallel.pp, 'stage')} at full size"):
        compiled = compile_ranks(config, arch, range(0, parallel.cards, parallel.dp * parallel.mp), out=out)
    with console.phase("Counting"):
        ranks = [rank_cost(config, stage, rank) for stage, rank in enumerate(compiled)]
    notes = [*execution(config, arch, chip).kernels.notices, *host.rehearsal_notes()]
    if arch.is_dropless and parallel.ep > 1:
        notes.append(EVEN_LOADS)
    if back_end:
        ranks, note = _with_back_end(config, arch, ranks, compiled)
        notes.append(note)
    notes.append("The other figures are counts from the compiled graphs. Nothing was measured on a card.")
    heading = f"One optimizer step on {describe(parallel)}, {chip.name}; graphs in {storage.address(out)}"
    return CostReport(heading, ranks, notes)


def _with_back_end(
    config: Config, arch: Architecture, ranks: list[RankCost], compiled: list[CompiledRank]
) -> tuple[list[RankCost], str]:
    left_out = "The back end's launches, bytes, waits and peak are left out:"
    if arch.is_dropless and config.parallel.ep > 1:
        return ranks, f"{left_out} MindSpore cannot run a rank alone when its peers decide how many tokens it gets."
    if reason := why_no_cards(config):
        return ranks, f"{left_out} {reason}."
    try:
        with console.phase("Running each stage on a virtual card"):
            costs = [back_end_cost(config, arch, rank) for rank in compiled]
    except RunError as error:
        return ranks, f"{left_out} {error}"
    note = "The back end ran on a virtual card, so its peak lacks CANN's workspaces and HCCL's buffers."
    return [replace(rank, back_end=cost) for rank, cost in zip(ranks, costs, strict=True)], note


def rank_cost(config: Config, stage: int, compiled: CompiledRank) -> RankCost:
    check_graph(compiled, compiled.step)
    calls = unroll(compiled.step, config.accumulation)
    limit = pool_bytes(config, find_chip(config.chip))
    counts = count(calls, config.parallel)
    return RankCost(compiled.world.rank, stage, counts, peak_memory(calls), limit, _seconds(config, counts))


def _seconds(config: Config, counts: GraphCounts) -> Busy:
    sent: Counter[str] = Counter()
    over = "folded_ep" if any(operator == "AlltoAllV" for operator, _ in counts.sent_bytes) else "ep"
    for (operator, group), size in (+counts.sent_bytes).items():  # a group over several axes is as slow as its first
        sent[over if operator.startswith("AlltoAll") and config.parallel.ep > 1 else group.split()[0]] += size
    work = OpCounts(counts.matmul_flops, counts.attention_flops, counts.traffic_bytes, **sent)
    return timer(config, find_chip(config.chip))(work)


def why_no_cards(config: Config) -> str | None:
    """What keeps this job from running on virtual cards here, if anything does."""
    if config.ascend.jit_level != "O0":
        return f"jit level {config.ascend.jit_level} generates device code, which virtual cards cannot run"
    return virtual.why_untried()


def back_end_cost(config: Config, arch: Architecture, compiled: CompiledRank) -> BackEndCost:
    plain = {"device_id": None, "compile_cache": None, "save_graphs": False, "profile_steps": None}
    config = changed(config, device="ascend", ascend=plain | {"max_memory_gb": _POOL_GIB})
    chip = changed(find_chip(config.chip), runtime_mib=(_POOL_GIB + 4) * 1024)
    rank, held = compiled.world.rank, list(compiled.step.parameters.values())
    with tempfile.TemporaryDirectory(prefix="mindllm-") as folder:
        task = partial(_run_steps, config, arch, rank, held, Path(folder))
        return run_apart({f"running rank {rank}": task}, compiler_environment(chip, Path(folder)))[0]


def _run_steps(config: Config, arch: Architecture, rank: int, held: list[str], folder: Path) -> BackEndCost:
    import mindspore as ms

    from mindllm.training.engine import TrainEngine

    world = setup.start_simulated(config, rank)
    engine = TrainEngine(config, arch, world)
    engine.compile()
    for parameter in (engine.parameters[name] for name in held):  # On the host, they would take minutes and gigabytes.
        parameter.set_data(ms.mint.zeros(parameter.shape, dtype=parameter.dtype), slice_shape=parameter.sliced)
    batch = synthetic_batch(config, arch.vocab, step=1, dp_rank=world.dp_rank)
    feeds = engine.prefetch((step, batch) for step in range(1, _STEPS + 1))
    for step in range(1, _STEPS + 1):
        ms.runtime.synchronize()
        (path,) = folder.iterdir()
        os.truncate(path, 0)
        engine.step(next(feeds), StepArgs(step, config.optimizer.lr, 1.0, step - 1))
    # The update may still be being launched. Its launches count, and this last wait for them does not.
    waits = trace.host_syncs(_calls(path))
    ms.runtime.synchronize()
    calls = _calls(path)
    return BackEndCost(len(trace.launches(calls)), trace.kernel_bytes(calls), waits, world.peak_memory())


def _calls(path: Path) -> list[trace.Call]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]
