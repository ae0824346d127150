"""From counts to seconds. It has four constants, fitted to published speeds by `benchmarks/planner_fit.py`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mindllm.mesh import Mesh
from mindllm.planning.chips import Chip
from mindllm.planning.estimate import StageEstimate
from mindllm.spec.cost import AXES, OpCounts, ring
from mindllm.spec.execution import Execution


class Efficiency(NamedTuple):
    """The share of each of a chip's peak rates that a step sees, and what a kernel takes beyond its work."""

    matmul: float
    memory: float
    links: float
    launch_us: float = 0


FITTED = Efficiency(matmul=0.62, memory=0.93, links=1.00, launch_us=12.7)
_WEIGHT_GRADIENTS = 1 / 3  # of the products, and all that can run beside a collective over mp


@dataclass(frozen=True)
class Seconds:
    """One optimizer step, as the busiest stage spends it."""

    matmul: float  # with flash attention
    operators: float  # with every launch
    communication: float  # that is exposed
    bubble: float  # waiting for the other stages

    @property
    def total(self) -> float:
        return self.matmul + self.operators + self.communication + self.bubble


class Busy(NamedTuple):
    """The seconds that a rank spends on some work."""

    matmul: float
    operators: float
    communication: float


def timer(run: Execution, chip: Chip, efficiency: Efficiency = FITTED) -> Callable[[OpCounts, OpCounts], Busy]:
    """What turns counts into seconds in this layout. Collectives overlap only with the products of `beside`."""
    rates = link_rates(run.mesh, chip)
    # A chip with no rate in fp32 can only multiply in fp16.
    tflops = (chip.fp32_tflops or chip.tflops) if run.precision == "fp32" else chip.tflops
    flops = tflops * 1e12 * efficiency.matmul
    # Flash attention skips the masked half of its count, and is taken to run the rest at half the rate.
    # With gathered keys, all wait for the rank with the last queries, of whose scores the least are masked.
    attention = 2 - 1 / run.mesh.cp_gather

    def parts(work: OpCounts, beside: OpCounts) -> Busy:
        exposed, room = 0.0, (beside.matmul + attention * beside.attention) / flops
        for axis, size in work.sent.items():
            rate = rates[axis] * 1e9 * efficiency.links
            hidden = min(
                work.overlapping(axis) / rate, beside.matmul / flops * _WEIGHT_GRADIENTS if axis == "mp" else room
            )
            exposed, room = exposed + size / rate - hidden, room - hidden
        return Busy(
            (work.matmul + attention * work.attention) / flops,
            work.traffic / (chip.memory_gbps * 1e9 * efficiency.memory) + work.launches * efficiency.launch_us / 1e6,
            exposed,
        )

    return parts


def stage_seconds(
    run: Execution, stages: list[StageEstimate], chip: Chip, efficiency: Efficiency = FITTED
) -> list[tuple[Busy, Busy]]:
    """For each stage, those of one micro-batch and of the whole step."""
    parts, seconds = timer(run, chip, efficiency), []
    for stage in stages:
        # Weights are gathered in the first forward pass, and gradients are summed in the last backward pass.
        each, with_update = parts(stage.each, stage.each), parts(stage.each + stage.once, stage.each)
        whole = Busy(*(last + (stage.micro_batches - 1) * other for last, other in zip(with_update, each, strict=True)))
        seconds.append((each, whole))
    return seconds


def step_seconds(run: Execution, stages: list[StageEstimate], chip: Chip, efficiency: Efficiency = FITTED) -> Seconds:
    """The slowest stage sets the pace, and waits while one chunk of each other stage takes a micro-batch."""
    seconds, count = stage_seconds(run, stages, chip, efficiency), run.micro_batches
    each, once = [sum(one) for one, _ in seconds], [sum(whole) - count * sum(one) for one, whole in seconds]
    total = count * max(each) + (sum(each) - max(each)) / run.mesh.interleave + max(once)
    busiest = max((whole for _, whole in seconds), key=sum)
    return Seconds(*busiest, bubble=max(total - sum(busiest), 0) if len(stages) > 1 else 0)


def link_rates(mesh: Mesh, chip: Chip) -> dict[str, float]:
    """The GB/s at which a rank sends within its group along each mesh axis that has one."""
    rates = {"pp": chip.link_gbps if mesh.size <= chip.linked_cards else chip.network_gbps}
    for axis in (axis for axis in AXES if axis != "pp"):
        along = "dp_cp" if axis == "dp" else axis
        if (size := getattr(mesh, along)) > 1:
            stride = mesh.stride(along)
            near = math.gcd(size, chip.linked_cards // stride) if chip.linked_cards % stride == 0 else 1
            rate = _all_to_all_rate if axis in ("ep", "folded_ep", "cp_ulysses") else _ring_rate
            rates[axis] = rate(size, near, chip)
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
