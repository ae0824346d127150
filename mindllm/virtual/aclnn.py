"""CANN's aclnn operators: each one's C signature, its kernel and its limits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mindllm.spec.execution import MAX_SAMPLES
from mindllm.virtual import fused, grouped, kernels, limits, other_operators
from mindllm.virtual.card import Card, CardError, Launch, tensors
from mindllm.virtual.kernels import Array, axes_of

_NUMBERS = {"int": "i8", "enum": "i4", "int8": "i1", "bool": "?", "double": "f8", "float": "f4"}


@dataclass(frozen=True)
class Operator:
    """A signature lists `in`, `out` and `inout` for tensors, scalars and arrays, `name` for text, and _NUMBERS.

    The kernel takes all but the outputs. So does `needs`, after whether the card is of the first generation.
    """

    signature: str
    kernel: Callable[..., Any]
    needs: Callable[..., limits.Needs] = lambda *_: {}


def bind(card: Card, request: dict[str, Any]) -> Launch:
    if (operator := OPERATORS.get(request["call"].removeprefix("aclnn"))) is None:
        raise CardError("is an operator that the card lacks")
    kinds, words, reals = operator.signature.split(), card.decode(request["words"]), list(request["reals"])
    if len(words) != len(kinds) - kinds.count("double") - kinds.count("float"):
        raise CardError(f"was given {len(words)} arguments that are not floats, which does not fit its signature here")
    inputs, outputs = [], []
    for kind in kinds:
        word = {"word": reals.pop(0)} if kind in ("double", "float") else words.pop(0)
        if kind in _NUMBERS:  # in the low bytes of a register, whose others may hold anything
            value = np.array([word["word"]], np.int64).view(_NUMBERS[kind])[0].item()
        else:
            value = word.get("name") if isinstance(word, dict) else word  # None for a null handle
        if kind != "out":
            inputs.append(value)
        if kind in ("out", "inout"):
            outputs += value if isinstance(value, list) else [value]
    kernel = (
        partial(operator.kernel, card.first_generation) if operator.kernel in (_matmul, _addmm) else operator.kernel
    )
    return Launch(kernel, inputs, outputs, operator.needs(card.first_generation, *inputs))


def _matmul(first_generation: bool, a: Array, b: Array, cube_math_type: int) -> Array:
    if cube_math_type == limits.USE_FP16 or (cube_math_type == limits.ALLOW_NARROWING and first_generation):
        a, b = (x.astype(np.float16).astype(np.float32) for x in (a, b))
    elif cube_math_type in (limits.ALLOW_NARROWING, limits.USE_HF32):  # 11 bits of fraction: 16-bit types keep all
        a, b = (((x.view(np.uint32) + np.uint32(0x800)) & np.uint32(0xFFFFF000)).view(np.float32) for x in (a, b))
    return a @ b


def _addmm(first_generation: bool, x: Array, a: Array, b: Array, beta: float, alpha: float, math_type: int) -> Array:
    return beta * x + alpha * _matmul(first_generation, a, b, math_type)


def _flash_attention(q: Array, k: Array, v: Array, shift: Array | None, *rest: Any) -> Any:
    _drop, _padding, mask, _prefix, *ends, scale, _keep, before, after, _heads, _layout, _precise, mode = rest
    return fused.flash_attention(shift, mask, ends, scale, before, after, mode).forward(q, k, v)


def _flash_attention_grad(q: Array, k: Array, v: Array, dy: Array, shift: Array | None, *rest: Any) -> Any:
    _drop, _padding, mask, largest, total, _softmax, mixed, _prefix, *ends = rest[:-8]
    scale, _keep, before, after, *_, mode = rest[-8:]
    kernel = fused.flash_attention(shift, mask, ends, scale, before, after, mode)
    return kernel.backward(q, k, v, dy, largest, total, mixed)


def _flash_limits(first_generation: bool, q: Array, k: Array, v: Array, shift: Any, *rest: Any) -> limits.Needs:
    drop, padding, mask, prefix, *ends, _scale, keep, _before, _after, heads, layout, _precise, sparse_mode = rest
    is_plain = layout == ("TND" if ends else "BSND") and keep == 1 and drop is padding is None and not prefix
    needs = limits.flash_attention(first_generation, q, k, v, shift, mask, heads, sparse_mode, is_plain)
    return needs | {f"the ends of at most {MAX_SAMPLES} samples": all(len(own) <= MAX_SAMPLES for own in ends)}


def _incre_limits(first_generation: bool, q: Array, k: list[Array], v: list[Array], *rest: Any) -> limits.Needs:
    shift, mask, lengths, *others, heads, _scale, layout, kv_heads, _block, _precise = rest
    is_plain = layout == "BNSD" and len(k) == len(v) == 1 and bool(lengths) and _are_absent(shift, mask, *others)
    return limits.cached_attention(first_generation, q, k[0], v[0], None, (heads, kv_heads), is_plain)


def _prompt_limits(first_generation: bool, q: Array, k: Array, v: Array, shift: Any, *rest: Any) -> limits.Needs:
    mask, own_lengths, lengths, *others, heads, _scale, _before, _after, layout, kv_heads, mode, _precise = rest
    is_plain = (layout, mode) == ("BNSD", fused.RIGHT_DOWN) and bool(lengths) and not own_lengths
    return limits.cached_attention(
        first_generation, q, k, v, mask, (heads, kv_heads), is_plain and _are_absent(shift, *others)
    )


def _are_absent(*operands: Any) -> bool:
    return all(operand is None for operand in operands)


def _grouped_matmul_limits(first_generation: bool, xs: list[Array], weights: list[Array], *rest: Any) -> limits.Needs:
    ends, _split_item, group_type = rest[5:]
    is_laid_out = (xs[0].T if group_type == grouped.BY_INNER_AXIS else xs[0]).flags.c_contiguous
    needs = limits.grouped_matmul(first_generation, xs, weights, ends, group_type)
    return needs | {"an x that is a transposed view just if it is grouped along the inner axis": is_laid_out}


def _add_rms_norm(a: Array, b: Array, gain: Array, eps: float) -> tuple[Array, ...]:
    return *fused.rms_norm(a + b, gain, eps), a + b


def _floats(_first_generation: bool, *inputs: Any) -> limits.Needs:
    return limits.of_floats(*tensors(inputs))


_OF_ONE: dict[str, Callable[..., Any]] = {
    "LogicalNot": np.logical_not,
    "Neg": np.negative,
    "Relu": lambda x: np.maximum(x, 0),
}
_OF_ONE_FLOAT: dict[str, Callable[..., Any]] = {
    "Exp": np.exp,
    "Gelu": kernels.gelu,
    "Log": np.log,
    "Reciprocal": np.reciprocal,
    "Rsqrt": kernels.rsqrt,
    "Silu": kernels.silu,
    "Sqrt": np.sqrt,
    "Square": np.square,
}
_COMPARISONS: dict[str, np.ufunc] = {
    "Eq": np.equal,
    "Ge": np.greater_equal,
    "Gt": np.greater,
    "Le": np.less_equal,
    "Lt": np.less,
    "Ne": np.not_equal,
}
_OF_TWO: dict[str, Callable[..., Any]] = {
    **{name + other: compare for name, compare in _COMPARISONS.items() for other in ("Scalar", "Tensor")},
    **dict.fromkeys(("Div", "Divs"), np.divide),
    **dict.fromkeys(("Mul", "Muls"), np.multiply),
    **dict.fromkeys(("PowTensorScalar", "PowTensorTensor"), np.power),
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
}
_FLASH_SETTINGS = "double double int int int name int int"

OPERATORS = {
    **{name: Operator(*entry) for name, entry in other_operators.ACLNN.items()},
    **{name: Operator("in out", kernel) for name, kernel in _OF_ONE.items()},
    **{name: Operator("in out", kernel, _floats) for name, kernel in _OF_ONE_FLOAT.items()},
    **{name: Operator("in in out", kernel) for name, kernel in _OF_TWO.items()},
    **dict.fromkeys(("Add", "Adds"), Operator("in in in out", lambda a, b, alpha: a + alpha * b)),
    **dict.fromkeys(("Sub", "Subs"), Operator("in in in out", lambda a, b, alpha: a - alpha * b)),
    **dict.fromkeys(("BatchMatMul", "Matmul", "Mm"), Operator("in in out int8", _matmul, limits.matmul)),
    "Addmm": Operator(
        "in in in in in out int8", _addmm, lambda first, _, a, b, *rest: limits.matmul(first, a, b, rest[2])
    ),
    "AddRmsNorm": Operator(
        "in in in double out out out", _add_rms_norm, lambda first, a, _, gain, eps: limits.rms_norm(first, a, gain)
    ),
    "Amax": Operator("in in bool out", lambda x, axes, keep: x.max(axes_of(axes), keepdims=keep)),
    "ApplyAdamWV2": Operator(
        "inout inout inout in in in float float float float float bool bool", fused.adamw, limits.adamw
    ),
    "Cast": Operator("in enum out", lambda x, _: x),
    "Cat": Operator("in int out", np.concatenate, lambda _, parts, axis: limits.of_one_type(*parts)),
    "FlashAttentionScore": Operator(f"{'in ' * 8} {_FLASH_SETTINGS} {'out ' * 4}", _flash_attention, _flash_limits),
    "FlashAttentionScoreGrad": Operator(f"{'in ' * 13} {_FLASH_SETTINGS} {'out ' * 4}", _flash_attention_grad),
    "FlashAttentionUnpaddingScoreGrad": Operator(f"{'in ' * 15} {_FLASH_SETTINGS} {'out ' * 4}", _flash_attention_grad),
    "FlashAttentionVarLenScore": Operator(
        f"{'in ' * 10} {_FLASH_SETTINGS} {'out ' * 4}", _flash_attention, _flash_limits
    ),
    "Gather": Operator("in int in out", kernels.gather_elements, lambda _, x, axis, ids: limits.of_indices(ids)),
    "GeluBackward": Operator("in in out", kernels.gelu_grad, _floats),
    "GroupedMatmulV3": Operator(
        f"{'in ' * 8} int int out",
        lambda xs, weights, *rest: grouped.matmul(xs, weights, rest[5], rest[7]),
        _grouped_matmul_limits,
    ),
    "IncreFlashAttentionV4": Operator(
        f"{'in ' * 15} int double name int int int out",
        lambda q, k, v, *rest: fused.cached_attention(q, k[0], v[0], None, rest[2], rest[13]),
        _incre_limits,
    ),
    "InplaceCopy": Operator("inout in", lambda x, source: np.broadcast_to(source, x.shape)),
    "InplaceFillScalar": Operator("inout in", lambda x, value: np.full(x.shape, value)),
    "InplaceOne": Operator("inout", np.ones_like),
    "InplaceZero": Operator("inout", np.zeros_like),
    "LinalgVectorNorm": Operator("in in in bool enum out", kernels.vector_norm, _floats),
    "MaxDim": Operator(
        "in int bool out out", lambda x, axis, keep: (x.max(axis, keepdims=keep), x.argmax(axis, keepdims=keep))
    ),
    "MoeTokenPermute": Operator("in in int bool out out", grouped.permute, limits.token_permutation),
    "MoeTokenPermuteGrad": Operator("in in int bool out", grouped.permute_grad, limits.token_permutation),
    "MoeTokenUnpermute": Operator("in in in bool in out", grouped.unpermute, limits.token_permutation),
    "MoeTokenUnpermuteGrad": Operator("in in in in bool in out out", grouped.unpermute_grad, limits.token_permutation),
    "Permute": Operator("in in out", np.transpose),
    "PromptFlashAttentionV3": Operator(
        f"{'in ' * 12} int double int int name int int int out",
        lambda q, k, v, _shift, mask, *rest: fused.cached_attention(q, k, v, mask, rest[1], rest[8]),
        _prompt_limits,
    ),
    "ReduceSum": Operator("in in bool enum out", lambda x, axes, keep, _: x.sum(axes_of(axes), keepdims=keep)),
    "Repeat": Operator("in in out", np.tile),
    "RepeatInterleave": Operator("in in int out", lambda x, repeats, _: x.repeat(repeats)),
    "RmsNorm": Operator("in in double out out", fused.rms_norm, limits.rms_norm),
    "RmsNormGrad": Operator("in in in in out out", fused.rms_norm_grad),
    "RotaryPositionEmbedding": Operator(
        "in in in int out", lambda x, cos, sin, _: fused.rope(x, cos, sin), limits.rope
    ),
    "RotaryPositionEmbeddingGrad": Operator(
        "in in in in int out out out", lambda dy, cos, sin, *_: fused.rope_grad(dy, cos, sin), limits.rope_grad
    ),
    "ScatterAdd": Operator("in int in in out", kernels.scatter_add, limits.scatter_add),
    "SiluBackward": Operator("in in out", kernels.silu_grad, _floats),
    "Softmax": Operator("in int out", kernels.softmax, _floats),
    "SoftmaxBackward": Operator("in in int out", kernels.softmax_grad, _floats),
    "SplitWithSize": Operator("in in int out", kernels.split_with_sizes),
    "SwiGlu": Operator("in int out", fused.swiglu, limits.swiglu),
    "SwiGluGrad": Operator("in in int out", fused.swiglu_grad),
}
