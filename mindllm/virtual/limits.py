"""What CANN's manual requires of each kernel's operands. MindSpore's compiler accepts much that a card refuses.

Each function gives every need, in words, with whether it is met. The virtual card and the replay both call them.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from mindllm.spec.execution import ALIBI_ROWS
from mindllm.virtual.fused import BAND, CAUSAL, GIVEN_MASK, RIGHT_DOWN
from mindllm.virtual.grouped import BY_INNER_AXIS, BY_ROWS

Needs = dict[str, bool]

# A product's cubeMathType.
KEEP_DTYPE, ALLOW_NARROWING, USE_FP16, USE_HF32 = range(4)

_FLOATS = ("float16", "bfloat16", "float32")


class Operand(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


def _alike(*operands: Operand) -> bool:
    return len({(operand.shape, operand.dtype) for operand in operands}) == 1


def every_kernel(first_generation: bool, operands: Iterable[Operand]) -> Needs:
    kinds = [(len(operand.shape), operand.dtype.name) for operand in operands]
    return {
        "a 910B for bf16": not first_generation or all(name != "bfloat16" for _, name in kinds),
        "at most 8 axes": all(axes <= 8 for axes, _ in kinds),
    }


def of_floats(*operands: Operand) -> Needs:
    return {"fp16, bf16 or fp32": all(operand.dtype.name in _FLOATS for operand in operands)}


def of_one_type(*operands: Operand) -> Needs:
    return {"operands of one type": len({operand.dtype for operand in operands}) == 1}


def of_indices(indices: Operand) -> Needs:
    return {"int32 or int64 indices": indices.dtype in (np.int32, np.int64)}


def matmul(first_generation: bool, a: Operand, b: Operand, cube_math_type: int) -> Needs:
    types = {a.dtype.name, b.dtype.name}
    return of_floats(a, b) | {
        "fp16 operands on the first-generation 910, which cannot multiply in fp32 (cubeMathType 0)": not (
            first_generation and "float32" in types and cube_math_type == KEEP_DTYPE
        ),
        "no bf16 with cubeMathType 2": cube_math_type != USE_FP16 or "bfloat16" not in types,
        "fp32 on a 910B with cubeMathType 3": cube_math_type != USE_HF32
        or (not first_generation and types == {"float32"}),
    }


def scatter_add(first_generation: bool, x: Operand, _axis: int, indices: Operand, values: Operand) -> Needs:
    return {"a 910B": not first_generation} | of_indices(indices) | of_one_type(x, values)


def flash_attention(
    first_generation: bool,
    q: Operand,
    k: Operand,
    v: Operand,
    shift: Operand | None,
    mask: Operand | None,
    heads: int,
    sparse_mode: int,
    is_plain: bool,
) -> Needs:
    """`is_plain` is whether the layout is BSND, or TND for three axes, with no dropout, padding mask or prefix."""
    modelled = "only what mindllm models: BSND or TND, sparse mode 0, 2, 3 or 4, no dropout or prefix"
    if not (is_plain and sparse_mode in (GIVEN_MASK, CAUSAL, RIGHT_DOWN, BAND)):
        return {modelled: False}
    is_varlen = len(q.shape) == 3
    rows, length, own_heads, size = (1, *q.shape)[-4:]
    masks = [(2048, 2048)] if sparse_mode != GIVEN_MASK else [(rows, 1, length, length), (length, length)]
    shift_rows = {length, ALIBI_ROWS} if sparse_mode == CAUSAL and length > ALIBI_ROWS else {length}
    shifts = [(batch, heads, queries, length) for batch in (1, rows) for queries in shift_rows]
    return {
        "a 910B": not first_generation,
        "fp16 or bf16 operands of one type": q.dtype.itemsize == 2 and q.dtype == k.dtype == v.dtype,
        "a head size that is a multiple of 16, up to 512": size % 16 == 0 and size <= 512,
        "head_num equal to the query's heads, up to 256": heads == own_heads <= 256,
        "key and value heads that divide the query's": heads % k.shape[-2] == 0 and k.shape[:-1] == v.shape[:-1],
        "values that are no wider than keys": v.shape[-1] <= k.shape[-1] == size,
        "at most 2,048 rows of 524,288 tokens, or twice that in TND": rows <= 2048 and length <= 2 ** (19 + is_varlen),
        "no shift in TND, whose samples may be empty": shift is None or not is_varlen,
        f"a one-byte mask of shape {masks[0]}": mask is not None and mask.dtype.itemsize == 1 and mask.shape in masks,
        f"a shift of the query's type and shape {shifts[0]}": shift is None
        or (shift.shape in shifts and shift.dtype == q.dtype),
    }


def cached_attention(
    first_generation: bool, q: Operand, k: Operand, v: Operand, mask: Operand | None, heads: tuple, is_plain: bool
) -> Needs:
    """With a mask, of the kernel for prompts. `heads` are those that it is told of the queries and of the keys."""
    if not is_plain:
        return {"only what mindllm models: BNSD, the keys' lengths, and for prompts sparse mode 3": False}
    _, own_heads, queries, size = q.shape
    return {
        "a 910B": not first_generation,
        "fp16 or bf16 operands of one type": q.dtype.itemsize == 2 and q.dtype == k.dtype and _alike(k, v),
        "a head size that is a multiple of 16, up to 512": size % 16 == 0 and size == k.shape[3] <= 512,
        "the operands' own numbers of heads, up to 256": heads == (own_heads, k.shape[1]) and own_heads <= 256,
        "up to 64 query heads for each key head": own_heads % k.shape[1] == 0 and own_heads <= 64 * k.shape[1],
        "one query a row, or a one-byte mask of shape (2048, 2048)": queries == 1
        if mask is None
        else (mask.shape, mask.dtype.itemsize) == ((2048, 2048), 1),
    }


def rope(first_generation: bool, x: Operand, cos: Operand, sin: Operand, mode: int) -> Needs:
    rows, length, heads, size = x.shape
    waves = [(batch, length, 1, size) for batch in (1, rows)]
    return {
        "a 910B": not first_generation,
        "only what mindllm models: half-split pairs": mode == 0,
        "an even head size below 896": size % 2 == 0 and size < 896,
        "under 1,000 rows and heads": max(rows, heads) < 1000,
        f"cosines and sines of x's type and shape {waves[1]}": _alike(cos, sin)
        and cos.shape in waves
        and cos.dtype == x.dtype,
    }


def rope_grad(first_generation: bool, dy: Operand, cos: Operand, *_: Any) -> Needs:
    return {"a 910B": not first_generation, "fewer rows than tokens": cos.shape[0] < max(dy.shape[1], 2)}


def rms_norm(first_generation: bool, x: Operand, gain: Operand, *_: Any) -> Needs:
    return {"a 910B": not first_generation, "a gain as long as the last axis": gain.shape == x.shape[-1:]}


def swiglu(first_generation: bool, x: Operand, axis: int) -> Needs:
    return {"a 910B": not first_generation, "an axis of even length": x.shape[axis] % 2 == 0}


def adamw(
    first_generation: bool, weight: Operand, first: Operand, second: Operand, _: Any, gradient: Operand, *rest: Any
) -> Needs:
    return {
        "a 910B": not first_generation,
        "only what mindllm models: no AMSGrad, minimising": not any(rest[6:8]),
        "weight, moments and gradient of one shape and type": _alike(weight, first, second, gradient),
        "fp16 or fp32": weight.dtype in (np.float16, np.float32),
    }


def token_permutation(first_generation: bool, x: Operand, *_: Any) -> Needs:
    return {
        "a 910B": not first_generation,
        "a matrix with some rows": len(x.shape) == 2 and 0 not in x.shape,
    } | of_floats(x)


def grouped_matmul(
    first_generation: bool, xs: Sequence[Operand], weights: Sequence[Operand], ends: Operand, group_type: int
) -> Needs:
    operands = (*xs, *weights)
    return (
        of_floats(*operands)
        | of_one_type(*operands)
        | {
            "a 910B": not first_generation,
            "only what mindllm models: one tensor on each side, grouped by rows or along the inner axis": len(operands)
            == 2
            and group_type in (BY_ROWS, BY_INNER_AXIS),
            "the ends of at most 1,024 groups, in int64": ends.dtype == np.int64 and ends.shape[0] <= 1024,
            "operands that are not empty": all(0 not in operand.shape for operand in operands),
        }
    )
