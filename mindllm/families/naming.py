"""Two-way tables between logical tensors and the tensors of other people's files.

Import and export both read the same table, so neither direction can drift from the other.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import product

import numpy as np

from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import logical_tensors
from mindllm.spec.params import TensorSpec

QKV = ("layers.{i}.attention.query", "layers.{i}.attention.key", "layers.{i}.attention.value")


@dataclass(frozen=True)
class Rule:
    """One stored tensor, or one a layer `{i}` and expert `{e}`. It applies if the architecture has its parts.

    The modules of multi-token prediction count as further layers.
    """

    stored: str
    parts: tuple[str, ...]  # logical tensors, stacked along their outputs
    transposed: bool = False  # stored as [in, out]
    per_head: bool = False  # the parts alternate head by head instead of following one another
    applies: Callable[[Architecture], bool] | None = None  # where its parts have either of two names


def tensor(stored: str, logical: str) -> list[Rule]:
    return [Rule(stored, (logical,))]


def linear(stored: str, *logical: str, transposed: bool = False, per_head: bool = False) -> list[Rule]:
    return [
        Rule(f"{stored}.weight", tuple(f"{name}.weight" for name in logical), transposed, per_head),
        Rule(f"{stored}.bias", tuple(f"{name}.bias" for name in logical), False, per_head),
    ]


def swiglu(stored: str, logical: str) -> list[Rule]:
    return [rule for part in ("gate", "up", "down") for rule in linear(f"{stored}.{part}_proj", f"{logical}.{part}")]


def norm(stored: str, logical: str, gain: str = "weight", bias: str = "bias") -> list[Rule]:
    return [Rule(f"{stored}.{gain}", (f"{logical}.gain",)), Rule(f"{stored}.{bias}", (f"{logical}.bias",))]


@dataclass(frozen=True)
class StoredTensor:
    """A rule applied to an architecture. Its rows come in `groups`, each with an equal share of every part."""

    name: str
    parts: tuple[TensorSpec, ...]
    transposed: bool
    groups: int

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])
        return shape[::-1] if self.transposed else shape

    def locate(self, part: TensorSpec, rows: slice) -> Iterator[slice]:
        """The runs of stacked rows that hold these rows of one part, in order."""
        shares = [other.shape[0] // self.groups for other in self.parts]
        index = self.parts.index(part)
        share, before = shares[index], sum(shares[:index])
        for group in range(rows.start // share, -(-rows.stop // share)):
            shift = group * (sum(shares) - share) + before
            yield slice(max(rows.start, group * share) + shift, min(rows.stop, (group + 1) * share) + shift)

    def join(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """The stored tensor, given the whole of each part."""
        rest = values[0].shape[1:]
        grouped = [part.reshape(self.groups, -1, *rest) for part in values]
        stacked = values[0] if len(values) == 1 else np.concatenate(grouped, axis=1).reshape(-1, *rest)
        return stacked.T if self.transposed else stacked


@dataclass(frozen=True)
class Naming:
    """How one file format names the tensors of one family."""

    rules: Sequence[Rule]
    optional_prefix: str = ""  # files come with and without it
    buffers: tuple[str, ...] = ()  # patterns of stored tensors that are no weights
    tied_copy: str | None = None  # where some files repeat a tied table
    mtp_copies: Mapping[str, str] = field(default_factory=dict)  # where each module `{i}` repeats a stored table

    @property
    def token_table(self) -> str:
        return next(rule.stored for rule in self.rules if rule.parts == ("embedding.tokens",))

    def stored_tensors(self, arch: Architecture) -> dict[str, StoredTensor]:
        specs = logical_tensors(arch)
        prefixes = [f"layers.{i}." for i in range(arch.layers)] + [f"mtp.{depth}." for depth in range(arch.mtp_depth)]
        found = {}
        for rule in (rule for rule in self.rules if rule.applies is None or rule.applies(arch)):
            layers, experts = prefixes if "{i}" in rule.stored else [""], arch.experts if "{e}" in rule.stored else 1
            for (i, prefix), e in product(enumerate(layers), range(experts)):
                names = [part.replace("layers.{i}.", prefix).format(e=e) for part in rule.parts]
                if all(name in specs for name in names):
                    parts = tuple(specs[name] for name in names)
                    groups = arch.kv_heads if rule.per_head else 1
                    stored = StoredTensor(rule.stored.format(i=i, e=e), parts, rule.transposed, groups)
                    found[stored.name] = stored
        return found

    def copies(self, arch: Architecture) -> dict[str, str]:
        """For each repetition of a table in a module of multi-token prediction, the table's own name."""
        layers = range(arch.layers, arch.layers + arch.mtp_depth)
        return {copy.format(i=i): table for i in layers for copy, table in self.mtp_copies.items()}

    def unnamed(self, arch: Architecture) -> list[str]:
        """The logical tensors for which this format has no place."""
        named = {part.name for stored in self.stored_tensors(arch).values() for part in stored.parts}
        return [name for name in logical_tensors(arch) if name not in named]

    def bare(self, name: str) -> str:
        return name.removeprefix(self.optional_prefix)

    def is_buffer(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.buffers)
