"""What the kernels of dropless experts compute, by CANN's manual. The card and the replay both call these."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from mindllm.virtual.kernels import Array, gather

BY_ROWS, BY_INNER_AXIS = 0, 2  # a grouped product's group types


def permute(x: Array, ids: Array, *_: Any) -> tuple[Array, Array]:
    """A row for each of a token's ids, in the order of the ids, and the place that each went to."""
    order = np.argsort(ids, None, kind="stable")
    return x.repeat(ids.size // len(x), 0)[order], np.argsort(order)


def permute_grad(dy: Array, places: Array, top_k: int, *_: Any) -> Array:
    return gather(dy, places.reshape(-1, top_k), 0).sum(1)


def unpermute(rows: Array, places: Array, gates: Array | None, *_: Any) -> Array:
    if gates is None:
        return gather(rows, places, 0)
    return np.einsum("tk,tkh->th", gates, gather(rows, places.reshape(gates.shape), 0))


def unpermute_grad(rows: Array, dy: Array, places: Array, gates: Array, *_: Any) -> tuple[Array, Array]:
    places, d_rows = places.reshape(gates.shape), np.empty_like(rows)
    d_rows[places] = gates[..., None] * dy[:, None]
    return d_rows, np.einsum("th,tkh->tk", dy, gather(rows, places, 0))


def matmul(xs: Sequence[Array], weights: Sequence[Array], ends: Array, group_type: int) -> tuple[Array]:
    """The manual does not say what an empty group along the inner axis gives, so here it is not a number."""
    (x,), (weight,), groups = xs, weights, [slice(*pair) for pair in pairwise([0, *ends.tolist()])]
    if ends[-1] != x.shape[group_type == BY_INNER_AXIS] or any(group.start > group.stop for group in groups):
        raise ValueError(f"groups that end at {ends.tolist()} for an operand of shape {x.shape}")
    if group_type == BY_ROWS:
        return (np.concatenate([x[group] @ matrix for group, matrix in zip(groups, weight, strict=True)]),)
    return (np.stack([x[:, group] @ weight[group] + (0 if group.stop > group.start else np.nan) for group in groups]),)
