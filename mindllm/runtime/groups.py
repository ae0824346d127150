"""Collectives over groups of our own making."""

import functools
from collections.abc import Callable

import mindspore as ms
from mindspore.ops import Primitive


def collective(make: Callable[..., Primitive], kind: str, ranks: tuple[int, ...]) -> Primitive:
    """`make(group=...)`, for a group that this rank is in."""
    # `mindllm rehearse` needs the ranks, which the graph lists only for groups that the partitioner made.
    return make(group=_group(kind, ranks)).add_prim_attr("members", list(ranks))


@functools.cache
def _group(kind: str, ranks: tuple[int, ...]) -> str:
    name = f"{kind}_{ranks[0]}_{ranks[-1]}"
    ms.communication.create_group(name, list(ranks))
    return name
