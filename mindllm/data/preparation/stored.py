"""Rows and their counts, as a prepared folder holds them."""

import hashlib
import itertools
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64

from mindllm import console, storage
from mindllm.data.dataset import StoredDataset
from mindllm.data.formats import mindrecord
from mindllm.data.preparation.cache import Tallied, Written, remedy
from mindllm.data.sources import MANIFEST, stamp
from mindllm.data.types import IGNORE, Origin, PackedSequence, Report
from mindllm.errors import UserError

_COLUMNS = {"tokens": "int32", "layout": "int64"}
_COUNTS = "counts.npy"


class RowCounter:
    """Counts and hashes rows as they go by."""

    def __init__(self, report: Report, seq_length: int) -> None:
        self.report, self.seq_length = report, seq_length
        self._counts, self._digest = array("i"), hashlib.sha256()

    def add(self, row: PackedSequence) -> PackedSequence:
        targets, samples = row.counts()
        self._counts.extend((targets, samples))
        self.report.rows += 1
        self.report.positions += self.seq_length
        self.report.tokens += len(row.tokens)
        self.report.targets += targets
        for values in (row.tokens, row.labels, row.lengths):
            self._digest.update(np.ascontiguousarray(values, "<i4").data)
        return row

    def save(self, folder: Path) -> dict[str, Any]:
        np.save(folder / _COUNTS, np.frombuffer(self._counts, np.int32).reshape(-1, 2))
        return {"fingerprint": self._digest.hexdigest()[:16], "report": self.report.as_json()}


def write_rows(folder: Path, rows: Iterable[PackedSequence]) -> dict[str, Any]:
    largest = 0

    def record(row: PackedSequence) -> dict[str, np.ndarray]:
        nonlocal largest
        largest = max(largest, int(row.tokens.max()), int(row.labels.max()))
        return {"tokens": row.tokens, "layout": _layout(row)}

    mindrecord.write(folder, _COLUMNS, map(record, rows))
    checksums = {file.name: _checksum(file) for file in sorted(folder.iterdir())}
    return {"columns": _COLUMNS, "shard_rows": mindrecord.SHARD_ROWS, "largest_id": largest, "checksums": checksums}


def verify_once(folder: Path, manifest: Written, notes: Path) -> None:
    """MindSpore's reader can crash on a damaged shard. A mark in `notes` spares the same files another reading."""
    files = [file for shard in shards(folder, manifest) for file in (shard, Path(f"{shard}.db"))]
    mark = notes / f".{stamp([folder / MANIFEST, *files])}.verified"
    if manifest.checksums is None or mark.exists():
        return
    with console.phase(f"Verifying {folder}", announce=False):
        for file in files:
            if _checksum(file) != manifest.checksums.get(file.name):
                raise UserError(f"{file} does not match its checksum. {remedy(folder)}")
    with suppress(OSError):
        storage.write_text(mark, "")


def _checksum(path: Path) -> str:
    digest = xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _layout(row: PackedSequence) -> np.ndarray:
    """All but the tokens: the number of samples, their lengths and origins, then the places and values of odd labels.

    Most labels are the next token and are left out, which halves the files. Each further column would slow the writer.
    """
    odd = np.append(row.labels[:-1] != row.tokens[1:], True).nonzero()[0]
    origins = list(itertools.chain.from_iterable(row.origins))
    return np.concatenate([[len(row.lengths)], row.lengths, origins, odd, row.labels[odd]], dtype=np.int64)


def _row(tokens: np.ndarray, layout: np.ndarray) -> PackedSequence:
    origins_at = 1 + int(layout[0])
    odd_at = origins_at + int(layout[0]) * len(Origin._fields)
    odd, values = layout[odd_at:].reshape(2, -1)
    labels = np.empty_like(tokens)
    labels[:-1] = tokens[1:]
    labels[odd] = values
    origins = layout[origins_at:odd_at].reshape(-1, len(Origin._fields)).tolist()
    return PackedSequence(tokens, labels, layout[1:origins_at], list(map(Origin._make, origins)))


def _is_sound(row: PackedSequence, manifest: Written) -> bool:
    labels = row.labels[row.labels != IGNORE]
    return (
        row.lengths.min() > 0
        and row.lengths.sum() == len(row.tokens) <= manifest.settings.seq_length
        and all(0 <= ids.min(initial=0) <= ids.max(initial=0) <= manifest.largest_id for ids in (row.tokens, labels))
        and all(0 <= origin.file < len(manifest.files) for origin in row.origins)
    )


def shards(folder: Path, manifest: Written) -> list[Path]:
    """The MindRecord files of a prepared folder, each found whole."""
    paths, rows = [], manifest.report.rows
    for number, first in enumerate(range(0, rows, manifest.shard_rows)):
        paths.append(mindrecord.shard_path(folder, number))
        header = mindrecord.read_header(paths[-1])
        if (header.rows, header.columns) != (min(rows - first, manifest.shard_rows), _COLUMNS):
            raise UserError(f"{paths[-1]} does not hold the rows that its manifest describes. {remedy(folder)}")
    return paths


def open_written(folder: Path, manifest: Written, pad_id: int) -> StoredDataset:
    readers = [mindrecord.Reader(path, list(_COLUMNS)) for path in shards(folder, manifest)]

    def read(index: int) -> PackedSequence:
        shard, index = divmod(index, manifest.shard_rows)
        with suppress(ValueError, IndexError):
            if _is_sound(row := _row(*readers[shard][index]), manifest):
                return row
        raise UserError(f"{readers[shard].path}, record {index + 1} does not fit its manifest. {remedy(folder)}")

    return open_tallied(folder, manifest, read, manifest.files, pad_id)


def open_tallied(
    folder: Path, manifest: Tallied, read: Callable[[int], PackedSequence], files: Sequence[str], pad_id: int
) -> StoredDataset:
    try:
        counts = np.load(folder / _COUNTS, mmap_mode="r").view(np.ndarray)
        # The loss is divided by these, so a wrong one would mis-scale a step in silence.
        found = (counts.shape, counts.dtype, counts[:, 0].sum(dtype=np.int64))
        if found != ((manifest.report.rows, 2), np.int32, manifest.report.targets):
            raise ValueError(found)
    except Exception as error:  # NumPy parses the header as Python, which can raise nearly anything.
        raise UserError(f"{folder / _COUNTS} is missing, or does not fit its manifest. {remedy(folder)}") from error
    return StoredDataset(read, counts, manifest.report, manifest.fingerprint, files, pad_id)
