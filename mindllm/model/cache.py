"""The keys and values of earlier tokens, for generation.

Each row has a slot for each position, and a query sees the slots up to its own. So rows of unequal length need no
padding mask, and whatever an earlier prompt or a padding token left in later slots is never seen.
"""

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindllm._mindspore import empty_parameter
from mindllm.model.builder import Builder
from mindllm.model.layers import Layer
from mindllm.model.masks import EXCLUDED
from mindllm.model.positions import alibi_slopes

CacheMasks = tuple[Tensor, Tensor | None, Tensor]


def cache_parameters(build: Builder) -> dict[str, ms.Parameter]:
    shape = (build.rows * build.cache_length, build.arch.kv_heads, build.arch.head_size)
    names = (f"layers.{i}.attention.cached_{kind}" for i in range(build.arch.layers) for kind in ("keys", "values"))
    return {name: empty_parameter(name, shape, build.dtype) for name in names}


class Slots(Layer):
    """From the new tokens' positions: the mask and ALiBi over the cache, and the slots that the tokens go to."""

    def __init__(self, build: Builder) -> None:
        super().__init__()
        self.by_query, self.by_row = (build.rows, 1, build.length, 1), (build.rows, build.length)
        self.keys = Tensor(np.arange(build.cache_length, dtype=np.float32).reshape(1, 1, 1, -1))
        self.first_slots = Tensor(np.arange(build.rows, dtype=np.int32).reshape(-1, 1) * build.cache_length)
        slopes = alibi_slopes(build.arch.heads).astype(np.float32).reshape(1, -1, 1, 1)
        self.slopes = Tensor(slopes) if build.arch.position_scheme == "alibi" else None
        self.zero = Tensor(np.array(0, np.float32))
        self.distance = build.op(ops.Sub(), "1 1 1 keys, rows 1 queries 1")
        self.later = build.op(ops.Greater(), "rows 1 queries keys, ")
        self.exclude = build.op(ops.Mul(), "rows 1 queries keys, ")
        self.weigh = build.op(ops.Mul(), "rows 1 queries keys, 1 heads 1 1")
        self.add = build.op(ops.Add(), "rows length, rows 1")

    def construct(self, position_ids: Tensor) -> CacheMasks:
        distance = self.distance(self.keys, ops.cast(ops.reshape(position_ids, self.by_query), ms.float32))
        mask = self.exclude(ops.cast(self.later(distance, self.zero), ms.float32), EXCLUDED)
        slots = ops.reshape(self.add(ops.reshape(position_ids, self.by_row), self.first_slots), (-1,))
        return mask, None if self.slopes is None else self.weigh(distance, self.slopes), slots


class Cached(Layer):
    """Stores the new keys and values, then lets `attend` see all that are stored."""

    def __init__(self, build: Builder, name: str, attend: Layer) -> None:
        super().__init__()
        self.attend = attend
        self.keys, self.values = build.parameters[f"{name}.cached_keys"], build.parameters[f"{name}.cached_values"]
        self.by_token = (build.tokens, -1, build.arch.head_size)
        self.by_row = (build.rows, build.cache_length, -1, build.arch.head_size)
        self.store = build.op(ops.ScatterUpdate(), "slots kv_heads head, tokens, tokens kv_heads head")

    def construct(self, q: Tensor, k: Tensor, v: Tensor, masks: CacheMasks, dropout_keys: Tensor) -> Tensor:
        mask, alibi, slots = masks
        self.store(self.keys, slots, ops.reshape(k, self.by_token))
        self.store(self.values, slots, ops.reshape(v, self.by_token))
        k, v = ops.reshape(self.keys, self.by_row), ops.reshape(self.values, self.by_row)
        return self.attend(q, k, v, (mask, alibi), dropout_keys)
