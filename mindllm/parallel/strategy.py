"""From an operator's named axes to its `shard()` strategy."""

from mindspore import Layout
from mindspore.ops import Primitive

from mindllm.config.cluster import ParallelConfig
from mindllm.families.axes import mesh_axes, parts

Operands = list[tuple[str, ...]]


def shard(operator: Primitive, signature: str, parallel: ParallelConfig) -> None:
    """Applies a signature such as "tokens hidden, mlp hidden". An output after "->" is redistributed as it says."""
    inputs, _, output = signature.partition("->")
    sides = [[tuple(operand.split()) for operand in side.split(",")] for side in (inputs, output) if side]
    convert = _counts if _implies_mesh(sides[0], parallel) else _layouts
    operator.shard(*(convert(side, parallel) for side in sides))


def _implies_mesh(operands: Operands, parallel: ParallelConfig) -> bool:
    """Given counts alone, the partitioner deals ranks out to the split axes in their order, and to replicas last."""
    used = [name for axes in operands for axis in axes for name in mesh_axes(axis, parallel)]
    return 1 in (parallel.dp, parallel.mp) or not used or used[0] == "dp"


def _counts(operands: Operands, parallel: ParallelConfig) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(parts(axis, parallel) for axis in axes) for axes in operands)


def _layouts(operands: Operands, parallel: ParallelConfig) -> tuple[Layout, ...]:
    mesh = Layout((parallel.dp, parallel.mp), ("dp", "mp"))

    def entry(axis: str) -> str | tuple[str, ...]:
        names = mesh_axes(axis, parallel)
        return names if len(names) > 1 else (*names, "None")[0]

    return tuple(mesh(*map(entry, axes)) for axes in operands)
