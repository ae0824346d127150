"""Stored logical tensors, whatever format they came in, and how a family's table of names finds them in a file."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydantic import NonNegativeInt
from xxhash import xxh3_64

from mindllm.errors import RunError, UserError, listed
from mindllm.families import FAMILIES, find_family
from mindllm.families.family import Format
from mindllm.families.naming import Naming, StoredTensor
from mindllm.formats.arrays import FLOATS, Array, Shape, Transposed, View, raw_bytes, shape_of
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import logical_tensors
from mindllm.spec.params import WEIGHTS, Region, TensorSource, TensorSpec
from mindllm.storage.parsing import Fields

logger = logging.getLogger(__name__)

_PATCH = (16, 256)  # rows and columns; stored fingerprints depend on it
_FORMAT_NAMES = {"hf": "Hugging Face", "mindformers": "MindFormers .ckpt"}


class Base(Fields):
    fingerprint: str
    weights: str | None = None  # the hub id or path where they were
    seed: NonNegativeInt | None = None  # that they were drawn from, if they never were in a file

    def model_post_init(self, context: object) -> None:
        if not self.weights and self.seed is None:
            raise ValueError("it gives neither weights nor a seed")

    def __str__(self) -> str:
        return self.weights or f"fresh weights of seed {self.seed}"


def fingerprint(source: TensorSource, arch: Architecture, *, with_adapter: bool = False) -> str:
    """A hash of every tensor's name and shape, and of a patch from its middle. The file format does not change it."""
    digest = xxh3_64()
    for name, spec in sorted(logical_tensors(arch if with_adapter else arch.bare()).items()):
        digest.update(f"{name}{list(spec.shape)}".encode())
        digest.update(raw_bytes(source.read(WEIGHTS, name, _patch(spec.shape))))
    return digest.hexdigest()


def _patch(shape: Shape) -> Region:
    sides = zip(shape, _PATCH[-len(shape) :], strict=True)
    return tuple(slice(max(length - side, 0) // 2, min((length + side) // 2, length)) for length, side in sides)


@dataclass(frozen=True, kw_only=True)
class Weights:
    """A TensorSource that reads only the region asked for."""

    architecture: Architecture
    folder: Path  # where the tokenizer is
    tensors: Mapping[str, Array]
    base: Base | None = None  # with LoRA: what identifies the tensors that are no adapters
    deltas: Mapping[str, Array] = field(default_factory=dict)  # an adapter that a .ckpt holds too, without its scale

    def read(self, kind: str, name: str, region: Region) -> np.ndarray:
        array = self._array(kind, name)
        if array is None:
            return np.zeros(shape_of(region), np.float32)
        if any(axis.stop > length for axis, length in zip(region, array.shape, strict=True)):
            raise RunError(f"{name} in {self.folder} has the shape {list(array.shape)}, and the model asks for more.")
        return np.ascontiguousarray(array.read(region), np.float32)

    def _array(self, kind: str, name: str) -> Array | None:
        return self.tensors[name] if kind == WEIGHTS else None


def naming_for(arch: Architecture, format: Format) -> Naming:
    naming = find_family(arch.family).names.get(format)
    if naming is None:
        others = ", ".join(name for name, family in FAMILIES.items() if format in family.names)
        raise UserError(f"The {arch.family} family has no {_FORMAT_NAMES[format]} names. These have: {others}.")
    if unnamed := naming.unnamed(arch):
        raise UserError(f"{arch.family}'s {_FORMAT_NAMES[format]} format has no place for {listed(unnamed)}.")
    return naming


def logical_arrays(found: Mapping[str, Array], naming: Naming, arch: Architecture, origin: Path) -> dict[str, Array]:
    """Every logical tensor as a view of what was found, or an error that lists all that does not fit."""
    wanted = {naming.bare(name): stored for name, stored in naming.stored_tensors(arch).items()}
    arrays = {naming.bare(name): array for name, array in found.items() if not naming.is_buffer(name)}
    arrays = {name: array for name, array in arrays.items() if name in wanted or not _is_no_expert(name, array)}
    _drop_copies(arrays, naming, arch, origin)
    copy = arrays.pop(naming.tied_copy, None) if naming.tied_copy and arch.head == "tied" else None
    table = naming.bare(naming.token_table)
    if copy is not None:
        arrays[table] = _Tied(arrays[table], copy, origin) if table in arrays else copy
    shared = [(stored, arrays[name]) for name, stored in wanted.items() if name in arrays]
    extra = arrays.keys() - wanted.keys()
    faults = {
        "missing": [stored.name for name, stored in wanted.items() if name not in arrays],
        "extra": [name for name in found if naming.bare(name) in extra],
        "there twice": [name for name in found if naming.bare(name) != name and naming.bare(name) in found],
        "misshapen": [f"{s.name} is {list(a.shape)}, not {list(s.shape)}" for s, a in shared if a.shape != s.shape],
        "not floating-point": [f"{s.name} is {a.dtype}" for s, a in shared if a.dtype not in FLOATS],
    }
    remedy = "Check that family and shape are those of these weights, and that no file is missing."
    refuse_misfits(faults, f"The tensors in {origin} do", arch, remedy)
    return {
        part.name: _Part(Transposed(array) if stored.transposed else array, stored, part)
        for stored, array in shared
        for part in stored.parts
    }


def _is_no_expert(name: str, array: Array) -> bool:
    """Where a model has no shared experts, transformers saves some of no width."""
    return ".shared_experts." in name and 0 in array.shape


def _drop_copies(arrays: dict[str, Array], naming: Naming, arch: Architecture, origin: Path) -> None:
    for name, of_table in naming.copies(arch).items():
        copy, table = arrays.pop(naming.bare(name), None), arrays.get(naming.bare(of_table))
        if copy is None or table is None:
            continue
        patch = _patch(table.shape)
        if copy.shape != table.shape or not np.array_equal(copy.read(patch), table.read(patch)):
            logger.warning("%s in %s differs from %s, which takes its place.", name, origin, of_table)


def refuse_misfits(faults: Mapping[str, list[str]], subject: str, arch: Architecture, remedy: str) -> None:
    """`faults` lists names under what is wrong with them."""
    if lines := "".join(f"\n  {fault}: {listed(names)}" for fault, names in faults.items() if names):
        raise UserError(
            f"{subject} not fit {arch.family} with {arch.layers} layers of width {arch.hidden}:{lines}\n{remedy}"
        )


@dataclass(frozen=True)
class _Part(View):
    """One logical tensor within a stored one."""

    stored: StoredTensor
    spec: TensorSpec

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    def read(self, region: Region) -> np.ndarray:
        runs = list(self.stored.locate(self.spec, region[0])) or [slice(0, 0)]
        values = [self.source.read((rows, *region[1:])) for rows in runs]
        return values[0] if len(values) == 1 else np.concatenate(values)


@dataclass(frozen=True)
class _Tied(View):
    """A tied table that the file holds twice. Dropping a copy that differs would silently change the model."""

    copy: Array
    origin: Path

    def read(self, region: Region) -> np.ndarray:
        values = self.source.read(region)
        if self.copy.shape != self.shape or not np.array_equal(values, self.copy.read(region)):
            raise UserError(
                f"The head in {self.origin} differs from the embedding, although the two are said to be tied. "
                'Set "tie_word_embeddings" to false in its config.json.'
            )
        return values
