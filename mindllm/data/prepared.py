"""Prepared folders: made once, whole or not at all, and checked before they are reused."""

import hashlib
import itertools
import json
import logging
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mindllm import storage
from mindllm.data import mindrecord
from mindllm.data.files import MANIFEST
from mindllm.data.report import Report
from mindllm.data.row import Origin, Row
from mindllm.data.rows import StoredRows
from mindllm.errors import RunError, UserError

logger = logging.getLogger(__name__)

VERSION = 1
Manifest = dict[str, Any]

_COLUMNS = {"tokens": "int32", "layout": "int64"}
_COUNTS = "counts.npy"


def read_manifest(folder: Path) -> Manifest:
    manifest = storage.read_json(folder / MANIFEST)
    if manifest.get("version") != VERSION:
        raise UserError(
            f"{folder} has format version {manifest.get('version')}, and this mindllm reads version {VERSION}. "
            "Prepare the data again."
        )
    return manifest


def make_once(folder: Path, is_current: Callable[[Manifest], bool], make: Callable[[Path], Manifest]) -> Manifest:
    """The manifest of `folder`. Unless that is current, one process makes the folder anew while the others wait."""

    def current() -> Manifest | None:
        manifest = read_manifest(folder) if (folder / MANIFEST).is_file() else None
        return manifest if manifest and is_current(manifest) else None

    if manifest := current():
        return manifest
    partial = folder.with_name(f".{folder.name}.partial")
    with _lock(folder):
        if manifest := current() or _download(folder, is_current):
            return manifest
        try:
            storage.remove(partial)
            partial.mkdir()
            manifest = {"version": VERSION} | make(partial)
            for file in partial.iterdir():
                with file.open("r+b") as written:  # Windows syncs only a file that is open for writing.
                    os.fsync(written.fileno())
            storage.write_json(partial / MANIFEST, manifest)
            (folder / MANIFEST).unlink(missing_ok=True)
            storage.remove(folder)
            partial.rename(folder)
        except (OSError, RuntimeError) as error:  # MindSpore reports a full disk as the latter.
            raise RunError(f"Cannot make {folder}: {error}") from error
        finally:
            storage.remove(partial)
    return manifest


def _download(folder: Path, is_current: Callable[[Manifest], bool]) -> Manifest | None:
    """An earlier job may have left the folder in the bucket."""
    manifest = json.loads(storage.stored_bytes(folder / MANIFEST) or "{}")
    if manifest.get("version") != VERSION or not is_current(manifest):
        return None
    (folder / MANIFEST).unlink(missing_ok=True)
    storage.pull(folder, last=MANIFEST)
    return manifest


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    """The kernel releases this lock when its holder dies, so nobody waits for a process that is gone."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        logger.info("Waiting for another process to prepare %s.", folder)
        lock.acquire()
    except OSError as error:
        raise UserError(f"Cannot write to {folder.parent}: {error.strerror}. Choose another output_dir.") from error
    try:
        yield
    finally:
        lock.release()


class Tally:
    """Counts and hashes rows as they go by."""

    def __init__(self, report: Report, seq_length: int) -> None:
        self.report, self.seq_length = report, seq_length
        self._counts, self._digest = array("i"), hashlib.sha256()

    def add(self, row: Row) -> Row:
        targets, samples = row.counts()
        self._counts.extend((targets, samples))
        self.report.rows += 1
        self.report.positions += self.seq_length
        self.report.tokens += len(row.tokens)
        self.report.targets += targets
        for values in (row.tokens, row.labels, row.lengths):
            self._digest.update(np.ascontiguousarray(values, "<i4").data)
        return row

    def save(self, folder: Path) -> Manifest:
        np.save(folder / _COUNTS, np.frombuffer(self._counts, np.int32).reshape(-1, 2))
        return {"fingerprint": self._digest.hexdigest()[:16], "report": self.report.as_json()}


def write_rows(folder: Path, rows: Iterable[Row]) -> Manifest:
    largest = 0

    def record(row: Row) -> dict[str, np.ndarray]:
        nonlocal largest
        largest = max(largest, int(row.tokens.max()), int(row.labels.max()))
        return {"tokens": row.tokens, "layout": _layout(row)}

    mindrecord.write(folder, _COLUMNS, map(record, rows))
    return {"columns": _COLUMNS, "shard_rows": mindrecord.SHARD_ROWS, "largest_id": largest}


def _layout(row: Row) -> np.ndarray:
    """All but the tokens: the number of samples, their lengths and origins, then the places and values of odd labels.

    Most labels are the next token and are left out, which halves the files. Each further column would slow the writer.
    """
    odd = np.append(row.labels[:-1] != row.tokens[1:], True).nonzero()[0]
    origins = list(itertools.chain.from_iterable(row.origins))
    return np.concatenate([[len(row.lengths)], row.lengths, origins, odd, row.labels[odd]], dtype=np.int64)


def _row(tokens: np.ndarray, layout: np.ndarray) -> Row:
    origins_at = 1 + int(layout[0])
    odd_at = origins_at + int(layout[0]) * len(Origin._fields)
    odd, values = layout[odd_at:].reshape(2, -1)
    labels = np.empty_like(tokens)
    labels[:-1] = tokens[1:]
    labels[odd] = values
    origins = layout[origins_at:odd_at].reshape(-1, len(Origin._fields)).tolist()
    return Row(tokens, labels, layout[1:origins_at], list(map(Origin._make, origins)))


def shards(folder: Path, manifest: Manifest) -> list[Path]:
    """The MindRecord files of a prepared folder, each found whole."""
    if "columns" not in manifest:
        raise UserError(f"{folder} holds no rows of its own. Name the files that it was made from.")
    paths = [mindrecord.shard_path(folder, n) for n in range(-(-manifest["report"]["rows"] // manifest["shard_rows"]))]
    for path in paths:
        mindrecord.read_header(path)
    return paths


def open_written(folder: Path, manifest: Manifest, pad_id: int) -> StoredRows:
    readers = [mindrecord.Reader(path, list(_COLUMNS)) for path in shards(folder, manifest)]

    def read(index: int) -> Row:
        shard, index = divmod(index, manifest["shard_rows"])
        return _row(*readers[shard][index])

    return open_tallied(folder, manifest, read, manifest["files"], pad_id)


def open_tallied(
    folder: Path, manifest: Manifest, read: Callable[[int], Row], files: Sequence[str], pad_id: int
) -> StoredRows:
    try:
        counts = np.load(folder / _COUNTS, mmap_mode="r").view(np.ndarray)
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{folder / _COUNTS} is missing or damaged. Delete {folder} and prepare it again.") from error
    return StoredRows(read, counts, Report.from_json(manifest["report"]), manifest["fingerprint"], files, pad_id)
