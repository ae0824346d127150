"""CANN's kernels that fuse a matrix product with a collective (MC2). Each is modelled as the one after the other."""

from typing import Any

import numpy as np

from mindllm.virtual import limits
from mindllm.virtual.card import Card, CardError, Launch
from mindllm.virtual.hccl import Hccl
from mindllm.virtual.kernels import Array

# Each kernel's collective.
KERNELS = {
    "aclnnAllGatherMatmul": "HcclAllGather",
    "aclnnMatmulAllReduce": "HcclAllReduce",
    "aclnnMatmulReduceScatter": "HcclReduceScatter",
}
_WORDS_BEFORE_OUTPUTS = 7  # a, b, bias, group, which operand or which reduction, commTurn, streamMode


def bind(hccl: Hccl, card: Card, request: dict[str, Any]) -> Launch:
    if "group" not in request:
        raise CardError("needs the name of a group, as HcclGetCommName gives it")
    words, collective = card.decode(request["words"]), KERNELS[request["call"]]
    a, b, bias, _, choice, turns, _ = words[:_WORDS_BEFORE_OUTPUTS]
    output, *gathered = (word if isinstance(word, np.ndarray) else None for word in words[_WORDS_BEFORE_OUTPUTS:])
    assert output is not None

    def exchange(sent: Array, count: int) -> Array:
        received = np.empty(count, a.dtype)
        hccl.exchange(card, request | {"call": collective}, sent.astype(a.dtype).ravel(), received)
        return received

    def gather_and_multiply(x: Array, weight: Array) -> tuple[Array, Array]:
        whole = exchange(x, x.size * request["size"]).reshape(-1, x.shape[1])
        return whole.astype(np.float32) @ weight, whole

    def multiply_and_reduce(x: Array, weight: Array) -> Array:
        return exchange(x @ weight, output.size).reshape(output.shape)

    needs = limits.of_one_type(a, b, output) | {
        "fp16 or bf16": a.dtype.name in ("float16", "bfloat16"),
        "a group of 2, 4 or 8 cards": request["size"] in (2, 4, 8),
        "a first operand that is not transposed": a.flags.c_contiguous,
        "matrices with an inner axis from 256 to 65,534": collective == "HcclAllReduce"
        or (a.ndim == 2 and 256 <= a.shape[1] < 65535),
        "no bias, a commTurn of 0, and a sum or a gathering of the first operand": not isinstance(bias, np.ndarray)
        and not turns["word"]
        and (choice["word"] == 0 if gathered else choice.get("name") == "sum"),
    }
    return Launch(gather_and_multiply if gathered else multiply_and_reduce, [a, b], [output, *gathered], needs)
