"""What each member of a group receives from each collective. The virtual card and the replay both call these."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from mindllm.virtual.kernels import Array, split_with_sizes

REDUCTIONS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def all_reduce(sent: Sequence[Array], reduction: str) -> list[Array]:
    """Each step rounds to the operands' type, as on a ring."""
    with np.errstate(all="ignore"):
        return [np.asarray(reduce(REDUCTIONS[reduction], sent))] * len(sent)


def reduce_scatter(sent: Sequence[Array], reduction: str) -> list[Array]:
    return np.split(all_reduce(sent, reduction)[0], len(sent))


def all_gather(sent: Sequence[Array]) -> list[Array]:
    return [np.concatenate(sent)] * len(sent)


def all_to_all(sent: Sequence[Array], split_axis: int = 0, joined_axis: int = 0) -> list[Array]:
    parts = [np.split(operand, len(sent), split_axis) for operand in sent]
    return [np.concatenate(received, joined_axis) for received in zip(*parts, strict=True)]


def all_to_all_v(
    sent: Sequence[Array], leaving: Sequence[Sequence[int]], arriving: Sequence[Sequence[int]]
) -> list[Array]:
    """Each member gives the lengths of the parts that it sends, and of those that it expects."""
    if not np.array_equal(np.transpose(leaving), arriving) or [len(x) for x in sent] != np.sum(leaving, 1).tolist():
        raise ValueError(
            f"the ranks send parts of {np.array(leaving).tolist()} and expect {np.array(arriving).tolist()}"
        )
    parts = [split_with_sizes(operand, sizes, 0) for operand, sizes in zip(sent, leaving, strict=True)]
    return [np.concatenate(received) for received in zip(*parts, strict=True)]
