"""Our own format: every rank's slices of the logical tensors, and a manifest, written last, that places them."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import NonNegativeInt, PositiveInt
from xxhash import xxh3_64_hexdigest as checksum

from mindllm import storage
from mindllm.errors import RunError, UserError, brief, listed
from mindllm.formats.arrays import (
    Array,
    DamagedFile,
    FileArray,
    ShardedArray,
    View,
    as_shape,
    raw_bytes,
    relative,
    shape_of,
    tile_exactly,
    unreadable,
    whole,
)
from mindllm.formats.huggingface import parse_architecture
from mindllm.formats.safetensors import write_safetensors
from mindllm.formats.weights import Base, Weights
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import decoder_spec
from mindllm.spec.params import STATE_KINDS, WEIGHTS, Region, TensorSlice, TensorSpec
from mindllm.storage.parsing import Fields, wrap_errors

MANIFEST = "manifest.json"
TENSOR_FILES = "*-[0-9][0-9][0-9][0-9][0-9].safetensors"
VERSION = 3

_MAX_NAME_BYTES = 255
_FP32 = np.dtype(np.float32)
_BLOCK_BYTES = 4 << 20  # each block of rows has a checksum, so a reader checks what it reads and no more


class _File(Fields):
    bytes: NonNegativeInt
    checksum: str | None = None  # of a file that holds no slices


class _Slice(Fields):
    kind: str
    name: str
    region: list[list[NonNegativeInt]]  # a start and a stop for each axis
    block_rows: PositiveInt
    checksums: list[str]
    file: str
    offset: NonNegativeInt


class _Manifest(Fields):
    step: NonNegativeInt
    architecture: dict[str, Any]
    state: dict[str, Any]
    files: dict[str, _File]
    slices: list[_Slice]
    base: Base | None = None


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Weights):
    """Weights with the rest of a run's state. Reading a damaged slice raises DamagedFile.

    With LoRA it holds only the adapter, until `open_start` adds the base.
    """

    step: int
    state: dict[str, Any]
    moments: Mapping[tuple[str, str], Array]  # by kind and name; a frozen tensor may have none

    def _array(self, kind: str, name: str) -> Array | None:
        return self.tensors[name] if kind == WEIGHTS else self.moments.get((kind, name))


def saved_tensors(arch: Architecture) -> dict[str, TensorSpec]:
    spec = decoder_spec(arch)
    params = (param for param in spec.params() if spec.is_in_adapter(param) or not arch.lora)
    return {tensor.name: tensor for param in params for tensor in param.stored_as}


def part_marker(folder: Path, rank: int) -> Path:
    return folder / f"part-{rank:05d}.json"


def failure_marker(folder: Path, rank: int) -> Path:
    return folder / f"failed-{rank:05d}.txt"


def write_part(folder: Path, rank: int, slices: Iterable[TensorSlice]) -> None:
    """Write one rank's slices, a file for each kind, and then the marker that says that they are done."""
    by_kind = defaultdict(list)
    for tensor in slices:
        if tensor.values.shape != shape_of(tensor.region):
            raise RunError(f"{_key(tensor)} was given values of shape {list(tensor.values.shape)}.")
        if tensor.values.size:  # a rank may hold only padding
            by_kind[tensor.kind].append(tensor)
    files, entries = {}, []
    for kind, group in by_kind.items():
        path = folder / f"{kind}-{rank:05d}.safetensors"
        layout = {_key(tensor): (tensor.values.shape, _FP32) for tensor in group}
        offsets = write_safetensors(path, layout, (np.asarray(tensor.values, _FP32) for tensor in group))
        files[path.name] = {"bytes": path.stat().st_size}
        entries += [_entry(tensor) | {"file": path.name, "offset": offsets[_key(tensor)]} for tensor in group]
    storage.write_json(part_marker(folder, rank), {"files": files, "slices": entries}, indent=None)


def write_manifest(
    folder: Path,
    ranks: int,
    arch: Architecture,
    state: dict[str, Any],
    *,
    step: int,
    extras: Iterable[str] = (),
    base: Base | None = None,
) -> None:
    """Complete a checkpoint whose parts are all done. `extras` name its other files, such as the tokenizer's."""
    if arch.lora and base is None:
        raise RunError(f"{folder} would hold an adapter that does not know its base.")
    markers = [part_marker(folder, rank) for rank in range(ranks)]
    if missing := [rank for rank, marker in enumerate(markers) if not marker.exists()]:
        raise RunError(f"{folder} lacks the part of rank {listed(missing)}.")
    parts = [storage.read_json(marker) for marker in markers]
    files = {name: entry for part in parts for name, entry in part["files"].items()}
    for name in extras:
        content = (folder / name).read_bytes()
        files[name] = {"bytes": len(content), "checksum": checksum(content)}
    slices = [entry for part in parts for entry in part["slices"]]
    body: dict[str, Any] = {"step": step, "architecture": arch.as_json(), "state": state, "files": files}
    body |= {"slices": slices, "base": base and base.model_dump()}
    try:
        _sharded_arrays(folder, arch, _Manifest.model_validate(body))
    except ValueError as error:
        raise RunError(f"The parts of {folder} make no checkpoint: {error}.") from error
    storage.write_json(folder / MANIFEST, {"version": VERSION, "checksum": _digest(body), **body}, indent=None)
    for marker in markers:
        storage.remove(marker)


def open_checkpoint(folder: Path, lock: storage.SharedLock | None = None) -> Checkpoint:
    """Check the manifest and the size of every file. Slices are checked as they are read, and keep `lock` alive."""
    path = folder / MANIFEST
    if not storage.retried(path, path.is_file):
        raise DamagedFile(f"{folder} has no {MANIFEST}, so its save never finished or that file was deleted.")
    try:
        body = storage.read_json(path)
    except UserError as error:
        cause = error.__cause__
        raise (unreadable(path, cause) if isinstance(cause, OSError) else DamagedFile(str(error))) from error
    version, expected = body.pop("version", None), body.pop("checksum", None)
    if isinstance(version, int) and version > VERSION:
        raise UserError(f"{path} has format version {version}, and this mindllm reads up to {VERSION}. Upgrade it.")
    if version not in range(1, VERSION + 1) or expected != _digest(body):
        raise DamagedFile(f"{path} does not match its checksum.")
    with wrap_errors(f"{path} describes no checkpoint", "Restore a copy.", DamagedFile):
        manifest = _Manifest.model_validate(body)
        for name, entry in manifest.files.items():
            _check_file(folder, name, entry)
        arch = parse_architecture(manifest.architecture)
        if arch.lora and manifest.base is None:
            raise ValueError("its adapter does not know its base")
        arrays = _sharded_arrays(folder, arch, manifest, lock)
    return Checkpoint(
        architecture=arch,
        folder=folder,
        tensors={name: arrays[WEIGHTS, name] for name in saved_tensors(arch)},
        base=manifest.base if arch.lora else None,
        moments={key: array for key, array in arrays.items() if key[0] != WEIGHTS},
        step=manifest.step,
        state=manifest.state,
    )


@dataclass(frozen=True)
class _CheckedSlice(View):
    """From a bucket, its file is sparse, and the checksums also tell which blocks are still to be downloaded."""

    source: FileArray
    entry: _Slice
    lock: storage.SharedLock | None

    def read(self, region: Region) -> np.ndarray:
        size, path = self.entry.block_rows, self.source.path
        rows = slice(region[0].start // size * size, min(-(-region[0].stop // size) * size, self.shape[0]))
        blocks = (rows, *whole(self.shape[1:]))
        unsound = self._unsound(values := self.source.read(blocks), rows.start)
        if unsound and storage.url_of(path):
            storage.pull_ranges(path, lambda: self._unsound(self.source.read(blocks), rows.start))
            unsound = self._unsound(values := self.source.read(blocks), rows.start)
        if unsound:
            raise DamagedFile(f"{storage.address(path)} is damaged: {self.entry.name} does not match its checksum.")
        return values if blocks == region else values[relative(region, blocks)].copy()

    def _unsound(self, values: np.ndarray, first_row: int) -> list[tuple[int, int]]:
        """The offset in the file and the size of each block that does not match its checksum."""
        size, row_bytes = self.entry.block_rows, values[:1].nbytes
        return [
            (self.entry.offset + block * size * row_bytes, min(size, self.shape[0] - block * size) * row_bytes)
            for block, found in enumerate(_checksums(values, size), first_row // size)
            if [found] != self.entry.checksums[block : block + 1]
        ]


def _key(tensor: TensorSlice) -> str:
    return f"{tensor.name}[{','.join(f'{axis.start}:{axis.stop}' for axis in tensor.region)}]"


def _entry(tensor: TensorSlice) -> dict[str, Any]:
    values = np.asarray(tensor.values, _FP32)
    block_rows = max(1, _BLOCK_BYTES // values[:1].nbytes)
    return {
        "kind": tensor.kind,
        "name": tensor.name,
        "region": [(int(axis.start), int(axis.stop)) for axis in tensor.region],
        "block_rows": block_rows,
        "checksums": _checksums(values, block_rows),
    }


def _checksums(values: np.ndarray, block_rows: int) -> list[str]:
    return [checksum(raw_bytes(values[row : row + block_rows])) for row in range(0, len(values), block_rows)]


def _digest(body: Mapping[str, Any]) -> str:
    return checksum(json.dumps(body).encode())


def _check_file(folder: Path, name: str, entry: _File) -> None:
    path = folder / name
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"{name} is outside its folder")
    if len(name.encode()) > _MAX_NAME_BYTES or not storage.retried(path, path.is_file):
        raise DamagedFile(f"{folder / brief(name)} is missing.")
    if (size := storage.retried(path, path.stat).st_size) != entry.bytes:
        fault = "cut short" if size < entry.bytes else "too long"
        raise DamagedFile(f"{path} is {fault}: it has {size} bytes instead of {entry.bytes}.")
    if entry.checksum is not None and checksum(storage.retried(path, path.read_bytes)) != entry.checksum:
        raise DamagedFile(f"{path} does not match its checksum.")


def _sharded_arrays(
    folder: Path, arch: Architecture, manifest: _Manifest, lock: storage.SharedLock | None = None
) -> dict[tuple[str, str], Array]:
    specs, paths = saved_tensors(arch), {name: folder / name for name in manifest.files}
    tiles: dict[tuple[str, str], list[tuple[Region, Array]]] = {(WEIGHTS, name): [] for name in specs}
    for entry in manifest.slices:
        if entry.kind not in STATE_KINDS or entry.name not in specs:
            raise ValueError(f"the model has no {entry.kind} of {entry.name}")
        region = tuple(slice(start, stop) for start, stop in entry.region)
        shape = as_shape(shape_of(region))
        size = math.prod(shape) * _FP32.itemsize
        if entry.file not in paths or entry.offset + size > manifest.files[entry.file].bytes:
            raise ValueError(f"a slice of {entry.name} lies outside the checkpoint's files")
        stored = FileArray(paths[entry.file], [(entry.offset, size)], shape, _FP32)
        tiles.setdefault((entry.kind, entry.name), []).append((region, _CheckedSlice(stored, entry, lock)))
    if faulty := [
        f"{kind} of {name}"
        for (kind, name), found in tiles.items()
        if not tile_exactly([region for region, _ in found], specs[name].shape)
    ]:
        raise ValueError(f"slices are missing or overlap in the {listed(faulty)}")
    return {(kind, name): ShardedArray(specs[name].shape, found) for (kind, name), found in tiles.items()}
