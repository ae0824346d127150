"""From counts to seconds. It has three constants, fitted to published speeds by `benchmarks/planner_fit.py`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mindllm.config.cluster import ParallelConfig
from mindllm.config.schema import Config
from mindllm.mesh import Mesh
from mindllm.planning.chips import Chip
from mindllm.planning.estimate import StageEstimate
from mindllm.spec.cost import OpCounts, ring


class Efficiency(NamedTuple):
    """The share of each of a chip's peak rates that a step sees."""

    matmul: float
    memory: float
    links: float  # no overlap with computing is modelled, so this holds whatever overlap there was


FITTED = Efficiency(matmul=0.70, memory=0.73, links=0.83)


@dataclass(frozen=True)
class Seconds:
    """One optimizer step, as the busiest stage spends it."""

    matmul: float  # with flash attention
    operators: float
    communication: float
    bubble: float  # waiting for the other stages

    @property
    def total(self) -> float:
        return self.matmul + self.operators + self.communication + self.bubble


class Busy(NamedTuple):
    """The seconds that a rank spends on some work."""

    matmul: float
    operators: float
    communication: float


def timer(config: Config, chip: Chip, efficiency: Efficiency = FITTED) -> Callable[[OpCounts], Busy]:
    """What turns counts into seconds in this layout."""
    rates = link_rates(config.parallel, chip)
    # A chip with no rate in fp32 can only multiply in fp16.
    tflops = (chip.fp32_tflops or chip.tflops) if config.train.precision == "fp32" else chip.tflops

    def parts(work: OpCounts) -> Busy:
        # Flash attention skips the masked half of its count, and is taken to run the rest at half the rate.
        return Busy(
            (work.matmul + work.attention) / (tflops * 1e12 * efficiency.matmul),
            work.traffic / (chip.memory_gbps * 1e9 * efficiency.memory),
            sum(size / rates[axis] for axis, size in work.sent.items() if size) / (1e9 * efficiency.links),
        )

    return parts


def step_seconds(config: Config, stages: list[StageEstimate], chip: Chip, efficiency: Efficiency = FITTED) -> Seconds:
    """One micro-batch passes through every stage, and the others follow at the pace of the slowest."""
    parts = timer(config, chip, efficiency)
    each = [sum(parts(stage.each)) for stage in stages]
    total = sum(each) + (config.accumulation - 1) * max(each) + max(sum(parts(stage.once)) for stage in stages)
    busiest = max((parts(stage.counts) for stage in stages), key=sum)
    return Seconds(*busiest, bubble=max(total - sum(busiest), 0) if len(stages) > 1 else 0)


def link_rates(parallel: ParallelConfig, chip: Chip) -> dict[str, float]:
    """The GB/s at which a rank sends within its group along each mesh axis that has one."""
    mesh = Mesh.of(parallel)
    rates = {"pp": chip.link_gbps if parallel.cards <= chip.linked_cards else chip.network_gbps}
    for axis in ("mp", "ep", "edp", "dp", "folded_ep", "folded_edp"):
        size, stride = (mesh.dp_cp, mesh.mp) if axis == "dp" else (getattr(mesh, axis), mesh.stride(axis))
        near = math.gcd(size, chip.linked_cards // stride) if chip.linked_cards % stride == 0 else 1
        if size > 1:
            rates[axis] = (_all_to_all_rate if axis in ("ep", "folded_ep") else _ring_rate)(size, near, chip)
    return {"dp": rates.get("mp", math.inf), **rates}  # even with no dp, mp sums the gradients of what it copies


def _seconds_to_neighbours(near: int, chip: Chip) -> float:
    """To send a GB to each of `near` - 1 neighbours. Pairwise links work at once, but a link to a switch is shared."""
    return (near - 1 if chip.switched else near > 1) / chip.link_gbps


def _ring_rate(size: int, near: int, chip: Chip) -> float:
    """A rank sends each neighbour its share of the tensor. Only its own share then crosses the network."""
    seconds = _seconds_to_neighbours(near, chip) / near + ring(size // near) / (near * chip.network_gbps)
    return ring(size) / seconds


def _all_to_all_rate(size: int, near: int, chip: Chip) -> float:
    """Every other rank gets an equal piece, and all the far ones share the network."""
    return (size - 1) / max(_seconds_to_neighbours(near, chip), (size - near) / chip.network_gbps)
