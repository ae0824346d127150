"""`mindllm compile`: the full-size graph of one rank in each stage, and what it costs."""

from collections import Counter
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from mindllm import console, host, storage
from mindllm.config.schema import Config
from mindllm.config.section import changed
from mindllm.errors import RunError, UserError, counted
from mindllm.mesh import Mesh
from mindllm.planning.chips import find_chip
from mindllm.planning.estimate import EVEN_LOADS, GIB, HEADROOM, Memory, pool_bytes
from mindllm.planning.kernels import execution
from mindllm.planning.search import with_loss_chunks
from mindllm.planning.timing import Busy, timer
from mindllm.rehearsal.back_end import BackEndCost, run_rank, why_no_cards
from mindllm.rehearsal.compiler import CompiledRank, compile_ranks
from mindllm.rehearsal.counts import GraphCounts, count, peak_memory, unroll
from mindllm.rehearsal.replay import check_graph
from mindllm.rehearsal.shrink import describe
from mindllm.spec.architecture import Architecture
from mindllm.spec.cost import OpCounts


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
            if (share := ran.exposed_share) is not None:
                text += f"\n  exposed  {share:.0%} of the bytes sent can overlap with no matmul or attention"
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
    # The loss's chunks are chosen here, as the back end runs with a larger pool.
    config = changed(with_loss_chunks(config, arch, chip), train={"mode": "graph"})
    with console.phase(f"Compiling {counted(parallel.pp, 'stage')} at full size"):
        firsts = range(0, parallel.cards, Mesh.of(parallel).stage_size)
        ran, note = _through_back_end(config, arch, firsts, out) if back_end else ([], "")
        ran = ran or [(rank, None) for rank in compile_ranks(config, arch, firsts, out=out)]
    with console.phase("Counting"):
        ranks = [replace(rank_cost(config, arch, i, rank), back_end=cost) for i, (rank, cost) in enumerate(ran)]
    notes = [*execution(config, arch, chip).kernels.notices, *host.rehearsal_notes()]
    if arch.is_dropless and parallel.ep > 1:
        notes.append(EVEN_LOADS)
    if note:
        notes.append(note)
    notes.append("The other figures are counts from the compiled graphs. Nothing was measured on a card.")
    heading = f"One optimizer step on {describe(parallel)}, {chip.name}; graphs in {storage.address(out)}"
    return CostReport(heading, ranks, notes)


def _through_back_end(
    config: Config, arch: Architecture, ranks: range, out: Path
) -> tuple[list[tuple[CompiledRank, BackEndCost | None]], str]:
    """Each rank's graph and what a step of it took, or none if the back end cannot run them; and a note."""
    left_out = "The back end's launches, bytes, waits, peak and overlap are left out:"
    if config.parallel.cards > 1 and host.has_mindspore("<2.7.1"):
        return [], f"{left_out} MindSpore can start a rank without its peers only from 2.7.1 on."
    if reason := why_no_cards(config):
        return [], f"{left_out} {reason}."
    note = "The back end ran on a virtual card, so its peak lacks CANN's workspaces and HCCL's buffers."
    try:
        ran = (run_rank(config, arch, rank, out) for rank in ranks)
        return [(compiled, step.cost()) for compiled, step in ran], note
    except RunError as error:
        return [], f"{left_out} {error}"


def rank_cost(config: Config, arch: Architecture, stage: int, compiled: CompiledRank) -> RankCost:
    check_graph(compiled, compiled.step)
    calls = unroll(compiled.step, config.accumulation)
    limit = pool_bytes(config, find_chip(config.chip))
    counts = count(calls, config.parallel, config.data.seq_length)
    return RankCost(compiled.world.rank, stage, counts, peak_memory(calls), limit, _seconds(config, arch, counts))


def _seconds(config: Config, arch: Architecture, counts: GraphCounts) -> Busy:
    """The graph shows neither launches nor overlap, so all communication is charged."""
    chip = find_chip(config.chip)
    run, sent = execution(config, arch, chip), Counter[str]()
    experts = "folded_ep" if arch.is_dropless else "ep"
    for (operator, group), size in (+counts.sent_bytes).items():
        if operator.startswith("AlltoAll"):
            is_ulysses = group == "cp" and operator == "AlltoAll"
            axis = "cp_ulysses" if is_ulysses else experts if run.mesh.ep > 1 else group.split()[0]
        else:  # a group over several axes is as slow as its first
            axis = group.split()[0]
        sent["dp" if axis == "cp" else axis] += size
    work = OpCounts(counts.matmul_flops, counts.attention_flops, counts.traffic_bytes, **sent)
    return timer(run, chip)(work, work)
