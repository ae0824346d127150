"""Rows and their counts, as a prepared folder holds them."""

import bisect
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
from mindllm.config.data import DataConfig
from mindllm.data.dataset import StoredDataset
from mindllm.data.formats import mindrecord
from mindllm.data.preparation.cache import CountsManifest, RowsManifest, remedy
from mindllm.data.preparation.packing import Samples, pack
from mindllm.data.sources import MANIFEST, stamp
from mindllm.data.types import IGNORE, Origin, PackedSequence, Report, Sample
from mindllm.errors import UserError

_COLUMNS = {"tokens": "int32", "layout": "int64"}
_COUNTS = "counts.npy"
_MAX_BYTES_A_POSITION = 80  # in a row of one-token samples


class RowCounter:
    """Counts and hashes rows as they go by, and can write them. The counters of several shards add up to one."""

    def __init__(self, report: Report, seq_length: int) -> None:
        self.report, self.seq_length = report, seq_length
        self._counts, self._largest = array("i"), 0
        self._hash: Any = hashlib.sha256()
        self._digests: list[str] = []
        self._is_target = np.zeros(0, bool)  # by id
        self._shards: dict[str, int] = {}
        self._checksums: dict[str, str] = {}

    def add(self, row: PackedSequence) -> PackedSequence:
        targets, samples = row.counts()
        self._counts.extend((targets, samples))
        self.report.rows += 1
        self.report.positions += self.seq_length
        self.report.tokens += len(row.tokens)
        self.report.targets += targets
        for values in (row.tokens, row.labels, row.lengths):
            self._hash.update(np.ascontiguousarray(values, "<i4").data)
        self._mark(row.labels[row.labels != IGNORE].astype(np.intp), int(row.tokens.max(initial=0)))
        return row

    def write(self, folder: Path, number: int, rows: Iterable[PackedSequence], size: int) -> None:
        """`size` is that of the raw text, in bytes."""
        records = ({"tokens": row.tokens, "layout": _layout(row)} for row in map(self.add, rows))
        page = max(_MAX_BYTES_A_POSITION * self.seq_length, size // 8)
        self._shards |= (written := mindrecord.write(folder / f"rows_{number:05}", _COLUMNS, records, page))
        self._checksums |= {file: _checksum(folder / file) for name in written for file in (name, f"{name}.db")}

    def closed(self) -> "RowCounter":
        """It takes no more rows, and can be pickled."""
        self._digests += [self._hash.hexdigest()] if self._counts and not self._digests else []
        self._hash = None
        return self

    def extend(self, shard: "RowCounter") -> None:
        self.report.add(shard.report)
        self._counts += shard._counts
        self._digests += shard._digests
        self._shards |= shard._shards
        self._checksums |= shard._checksums
        self._mark(np.flatnonzero(shard._is_target), shard._largest)

    def save(self, folder: Path) -> dict[str, Any]:
        """Gives the fields of the manifest."""
        np.save(folder / _COUNTS, np.frombuffer(self._counts, np.int32).reshape(-1, 2))
        digests = self.closed()._digests
        digest = digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
        fields: dict[str, Any] = {"fingerprint": digest[:16], "report": vars(self.report)}
        if self._shards:
            fields |= {
                "columns": _COLUMNS,
                "shards": self._shards,
                "checksums": self._checksums,
                "largest_id": self._largest,
            }
        return fields | {"target_ids": np.flatnonzero(self._is_target).tolist()}

    def _mark(self, targets: np.ndarray, largest_token: int) -> None:
        self._largest = max(self._largest, largest_token, int(targets.max(initial=0)))
        if self._largest >= len(self._is_target):
            self._is_target = np.pad(self._is_target, (0, self._largest + 1 - len(self._is_target)))
        self._is_target[targets] = True


class InMemory(StoredDataset):
    """Samples to be scored, which share rows only if the job's graphs keep them apart."""

    def __init__(
        self, samples: Sequence[Sample], data: DataConfig, report: Report, files: Sequence[str], pad_id: int
    ) -> None:
        data = data.model_copy(update={"packing": data.packing and data.isolates_samples and data.restarts_positions})
        packed = map(RowCounter(report, data.seq_length).add, pack([Samples.of(samples)], data))
        rows = [row._replace(origins=list(map(Origin._make, np.asarray(row.origins).tolist()))) for row in packed]
        super().__init__(rows.__getitem__, np.array([row.counts() for row in rows]), report, "", files, pad_id)


def verify_once(folder: Path, manifest: RowsManifest, note: Callable[[str], Path]) -> None:
    """MindSpore's reader can crash on a damaged shard. A note spares the same files another reading."""
    files = [file for shard in shards(folder, manifest) for file in (shard, Path(f"{shard}.db"))]
    mark = note(f".{stamp([folder / MANIFEST, *files])}.verified")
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
    return np.concatenate(
        [[len(row.lengths)], row.lengths, np.ravel(row.origins), odd, row.labels[odd]], dtype=np.int64
    )


def _row(tokens: np.ndarray, layout: np.ndarray) -> PackedSequence:
    origins_at = 1 + int(layout[0])
    odd_at = origins_at + int(layout[0]) * len(Origin._fields)
    odd, values = layout[odd_at:].reshape(2, -1)
    labels = np.empty_like(tokens)
    labels[:-1] = tokens[1:]
    labels[odd] = values
    origins = layout[origins_at:odd_at].reshape(-1, len(Origin._fields)).tolist()
    return PackedSequence(tokens, labels, layout[1:origins_at], list(map(Origin._make, origins)))


def _is_sound(row: PackedSequence, manifest: RowsManifest) -> bool:
    labels = row.labels[row.labels != IGNORE]
    return (
        row.lengths.min() > 0
        and row.lengths.sum() == len(row.tokens) <= manifest.settings.seq_length
        and all(0 <= ids.min(initial=0) <= ids.max(initial=0) <= manifest.largest_id for ids in (row.tokens, labels))
        and all(0 <= origin.file < len(manifest.files) for origin in row.origins)
    )


def shards(folder: Path, manifest: RowsManifest) -> list[Path]:
    """The MindRecord files of a prepared folder, each found whole."""
    if sum(manifest.shards.values()) != manifest.report.rows:
        raise UserError(f"The manifest of {folder} does not add up. {remedy(folder)}")
    for name, rows in manifest.shards.items():
        header = mindrecord.read_header(folder / name)
        if (header.rows, header.columns) != (rows, _COLUMNS):
            raise UserError(f"{folder / name} does not hold the rows that its manifest describes. {remedy(folder)}")
    return [folder / name for name in manifest.shards]


def open_written(folder: Path, manifest: RowsManifest, pad_id: int) -> StoredDataset:
    readers = [mindrecord.Reader(path, list(_COLUMNS)) for path in shards(folder, manifest)]

    firsts = list(itertools.accumulate(manifest.shards.values(), initial=0))

    def read(index: int) -> PackedSequence:
        shard = bisect.bisect_right(firsts, index) - 1
        index -= firsts[shard]
        with suppress(ValueError, IndexError):
            if _is_sound(row := _row(*readers[shard][index]), manifest):
                return row
        raise UserError(f"{readers[shard].path}, record {index + 1} does not fit its manifest. {remedy(folder)}")

    return open_tallied(folder, manifest, read, manifest.files, pad_id)


def open_tallied(
    folder: Path, manifest: CountsManifest, read: Callable[[int], PackedSequence], files: Sequence[str], pad_id: int
) -> StoredDataset:
    try:
        counts = np.load(folder / _COUNTS, mmap_mode="r").view(np.ndarray)
        # The loss is divided by these, so a wrong one would mis-scale a step in silence.
        found = (counts.shape, counts.dtype, counts[:, 0].sum(dtype=np.int64))
        if found != ((manifest.report.rows, 2), np.int32, manifest.report.targets):
            raise ValueError(found)
    except Exception as error:  # NumPy parses the header as Python, which can raise nearly anything.
        raise UserError(f"{folder / _COUNTS} is missing, or does not fit its manifest. {remedy(folder)}") from error
    return StoredDataset(read, counts, manifest.report, manifest.fingerprint, files, pad_id, manifest.target_ids)
