"""The mesh of cards, and the table that says which logical axis is split over which of its axes.

Operator strategies, checkpoint slices, divisibility checks and costs all read it, so they cannot disagree.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from mindllm.config.cluster import ParallelConfig

_SHARDED = {
    ("dp",): ["batch", "batch_tokens"],  # batch_tokens = batch x seq
    # Outside attention's core, cp is more dp: a rank has its share of `tokens`, which are `cp_batch` rows of seq / cp.
    ("dp", "cp"): ["tokens", "cp_batch"],
    ("dp", "cp", "sp"): ["sp_tokens"],  # the tokens of the hidden states, which sequence parallelism splits further
    ("mp",): ["heads", "kv_heads", "q_dim", "kv_dim", "mlp", "mp_shards", "vocab"],  # q_dim = heads x head_dim
    # Inside it, cp is seen as cp_gather x cp_ulysses: the first splits the queries, and the second the heads.
    ("mp", "cp_ulysses"): ["cp_heads", "cp_kv_heads"],
    ("cp_gather",): ["cp_queries"],
    ("dp", "cp_gather"): ["cp_tokens"],
    # Around the experts, dp is seen as edp x ep: ep neighbours share out the experts, and send each other tokens.
    ("edp",): ["expert_replicas"],
    ("ep",): ["experts", "senders"],
    # Dropless experts are whole. As in Megatron's parallel folding, all of a stage is seen as folded_edp x folded_ep.
    ("folded_ep",): ["dropless_experts"],
}
_REPLICATED = [
    *["1", "hidden", "pair", "head_dim", "rank", "units", "positions"],  # pair: 2 x hidden; rank: LoRA's
    *["latent", "halves", "groups"],  # latent: a compressed width; halves: of RoPE's pairs; groups: of experts
    *["seq", "queries", "keys", "index", "rank_tokens"],  # index: a scatter's coordinates; rank_tokens: one dp rank's
    *["routes", "choices", "slots", "sources", "counts", "stats"],  # routes: all experts, as a router sees them
    *["replies", "pieces"],  # DPO's, in one dp rank's micro-batch; the cp ranks' parts of a sum
    *["metrics", "scores", "micro_batches", "all_tokens", "all_vocab"],  # all_tokens: those of every dp rank
]
_RULES = {axis: over for over, axes in _SHARDED.items() for axis in axes} | dict.fromkeys(_REPLICATED, ())


class Chunk(NamedTuple):
    """Consecutive layers on one pipeline stage. A segment is one pass through all the stages."""

    stage: int
    segment: int
    layers: range


@dataclass(frozen=True)
class Mesh:
    """mp is tensor parallelism. Ranks are numbered along pp, dp, cp, then mp, which most needs fast links."""

    pp: int = 1
    dp: int = 1
    mp: int = 1
    ep: int = 1
    sequence: bool = False  # sequence parallelism, over mp
    shard_optimizer: bool = False
    stage_layers: tuple[int, ...] | None = None
    interleave: int = 1
    cp: int = 1
    cp_ulysses: int = 1

    @classmethod
    def of(cls, parallel: ParallelConfig) -> "Mesh":
        return cls(**{key: value for key, value in vars(parallel).items() if key in cls.__dataclass_fields__})

    def for_heads(self, kv_heads: int) -> "Mesh":
        """With as much of cp by Ulysses as the heads allow."""
        return replace(self, cp_ulysses=math.gcd(self.cp, kv_heads // self.mp or 1))

    @property
    def size(self) -> int:
        return self.pp * self.stage_size

    @property
    def stage_size(self) -> int:
        return self.dp_cp * self.mp

    @property
    def dp_cp(self) -> int:
        """The ranks that hold the same dense weights."""
        return self.dp * self.cp

    @property
    def cp_gather(self) -> int:
        return self.cp // self.cp_ulysses

    @property
    def shards_optimizer(self) -> bool:
        return self.shard_optimizer and self.dp_cp > 1

    @property
    def edp(self) -> int:
        """The data-parallel ranks that hold the same experts."""
        return self.dp // self.ep or 1

    @property
    def folded_ep(self) -> int:
        return self.ep

    @property
    def folded_edp(self) -> int:
        """The ranks of a stage that hold the same dropless experts."""
        return self.stage_size // self.ep

    def stage_axes(self, logical_axes: Sequence[str]) -> tuple[str, ...]:
        """The mesh axes of a stage, as a parameter with these axes sees it. An optimizer shards over the first."""
        if "dropless_experts" in logical_axes:
            return "folded_edp", "folded_ep"
        return ("edp", "ep", "mp") if "experts" in logical_axes else ("dp_cp", "mp")

    def mesh_axes(self, logical_axis: str) -> tuple[str, ...]:
        """The mesh axes that split `logical_axis`, outermost first."""
        if logical_axis not in _RULES:
            raise KeyError(f"{logical_axis!r} is no logical axis; add it to the table in mesh.py")
        over = _RULES[logical_axis]
        return over if "sp" not in over else (*over[:-1], "mp") if self.sequence else over[:-1]

    def shards(self, logical_axis: str) -> int:
        return math.prod([getattr(self, name) for name in self.mesh_axes(logical_axis)])

    def index(self, logical_axis: str, rank: int) -> int:
        """Which shard of `logical_axis` a rank holds."""
        index, coordinates = 0, self.coordinates(rank)
        for name in self.mesh_axes(logical_axis):
            index = index * getattr(self, name) + coordinates[name]
        return index

    def local_slice(self, logical_axis: str, length: int, rank: int) -> slice:
        size = length // self.shards(logical_axis)
        start = self.index(logical_axis, rank) * size
        return slice(start, start + size)

    def coordinates(self, rank: int) -> dict[str, int]:
        return {axis: rank // stride % getattr(self, axis) for axis, stride in self._strides().items()}

    def stride(self, mesh_axis: str) -> int:
        """The distance between ranks that are neighbours along `mesh_axis`."""
        return self._strides()[mesh_axis]

    def _strides(self) -> dict[str, int]:
        mp, dp = self.mp, self.cp * self.mp
        plain = {"pp": self.stage_size, "dp": dp, "cp": mp, "mp": 1, "dp_cp": mp}
        of_experts = {"edp": self.ep * dp, "ep": dp, "folded_edp": self.ep, "folded_ep": 1}
        return plain | of_experts | {"cp_gather": self.cp_ulysses * mp, "cp_ulysses": mp}

    def group(self, mesh_axis: str, rank: int) -> tuple[int, ...]:
        """The ranks that differ from `rank` along `mesh_axis` alone."""
        stride = self.stride(mesh_axis)
        first = rank - self.coordinates(rank)[mesh_axis] * stride
        return tuple(range(first, first + getattr(self, mesh_axis) * stride, stride))

    def loss_share(self, rank: int) -> float:
        """What a rank's loss counts for in a sum over all ranks. Those of the last stage each have all of it."""
        return (self.coordinates(rank)["pp"] == self.pp - 1) / self.stage_size

    def chunks(self, layers: int) -> list[Chunk]:
        """In the order of the layers. The end stages get the fewest, as they also hold the embedding and the head."""
        places = [(stage, segment) for segment in range(self.interleave) for stage in range(self.pp)]
        even, extra = divmod(layers, len(places))
        by_room = [*range(1, self.pp - 1), 0, self.pp - 1]
        favoured = [(stage, segment) for segment in range(self.interleave) for stage in by_room][:extra]
        counts = self.stage_layers or [even + (place in favoured) for place in places]
        spans = pairwise(accumulate(counts, initial=0))
        return [Chunk(*place, range(*span)) for place, span in zip(places, spans, strict=True)]
