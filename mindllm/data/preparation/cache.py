"""Prepared folders and their `prepared.json`: made once, whole or not at all, and never changed afterwards."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt
from xxhash import xxh3_64_hexdigest

from mindllm import console, storage
from mindllm.data.sources import MANIFEST
from mindllm.data.types import Report
from mindllm.errors import RunError, UserError, brief
from mindllm.storage.parsing import Fields, wrap_errors

logger = logging.getLogger(__name__)

VERSION = 2
_BLOCK_BYTES = 8 << 20


class Manifest(Fields):
    stamp: str  # of the files that the folder was made from


class Trained(Manifest):
    """A tokenizer."""

    train_vocab: int


class _DataSettings(Fields):
    seq_length: int
    packing: bool
    eod_mask_loss: bool
    tokenizer: str


def _adds_up(report: Report) -> Report:
    is_ordered = report.rows >= 0 and 0 <= report.targets <= report.tokens <= report.positions
    if not is_ordered or report.examples.keys() != {*report.reasons, *report.cuts}:
        raise ValueError("it does not add up")
    return report


class CountsManifest(Manifest):
    """The counts of rows that lie elsewhere."""

    fingerprint: str
    report: Annotated[Report, AfterValidator(_adds_up)]
    target_ids: list[Annotated[int, Field(ge=0, lt=1 << 31)]] | None = None  # from version 2 on


class RowsManifest(CountsManifest):
    """Rows with their counts."""

    settings: _DataSettings
    files: list[str]
    shards: dict[Annotated[str, Field(pattern=r"^rows_[0-9_]+\.mindrecord$")], PositiveInt]  # their rows, by name
    largest_id: NonNegativeInt
    checksums: dict[str, str] | None = None  # of the shards and their indexes, by name


class _EvenShards(CountsManifest):
    """In version 1, every shard but the last has the same number of rows."""

    shard_rows: PositiveInt

    def shards(self) -> dict[str, int]:
        firsts = range(0, self.report.rows, self.shard_rows)[:100_000]
        return {
            f"rows_{n:05}.mindrecord": min(self.report.rows - first, self.shard_rows) for n, first in enumerate(firsts)
        }


Kind = TypeVar("Kind", bound=Manifest)


def parse_manifest(fields: dict[str, Any], kind: type[Kind], folder: Path) -> Kind:
    if fields.get("version") not in range(1, VERSION + 1):
        raise UserError(
            f"{folder} has format version {brief(fields.get('version'))}, and this mindllm reads up to {VERSION}. "
            "Upgrade mindllm, or delete the folder and prepare the data again."
        )
    if kind is RowsManifest and "columns" not in fields:
        raise UserError(f"{folder} holds no rows of its own. Name the files that it was made from.")
    with wrap_errors(f"The manifest of {folder} is damaged", remedy(folder)):
        if kind is RowsManifest and fields["version"] == 1:
            fields = fields | {"shards": _EvenShards.model_validate_json(json.dumps(fields)).shards()}
        return kind.model_validate_json(json.dumps(fields))


def remedy(folder: Path) -> str:
    return f"Copy {folder} again, or delete it and prepare the data again."


def read_manifest(folder: Path, kind: type[Kind]) -> Kind:
    return parse_manifest(storage.read_json(folder / MANIFEST), kind, folder)


def find(folder: Path, kind: type[Kind]) -> Kind | None:
    """The manifest of a folder that is here, or that an earlier job left in the bucket."""
    return read_manifest(folder, kind) if _is_made(folder) else None


def place(folder: Path, scratch: Path | None) -> Path:
    """A command that only looks has a `scratch` folder, for what nobody has made yet."""
    return scratch / folder.name if scratch and not _is_made(folder) else folder


def lock_file(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.lock")


def _is_made(folder: Path) -> bool:
    if storage.url_of(folder) and not (folder / MANIFEST).is_file():
        with _lock(folder):
            return _download(folder)
    return (folder / MANIFEST).is_file()


def make_once(folder: Path, kind: type[Kind], make: Callable[[Path], dict[str, Any]]) -> Kind:
    """The manifest of `folder`. If it is absent, one process makes it while the others wait."""

    def current() -> Kind | None:
        return read_manifest(folder, kind) if (folder / MANIFEST).is_file() else None

    if manifest := current():
        return manifest
    partial = folder.with_name(f".{folder.name}.partial")
    with _lock(folder):
        if manifest := current() or (current() if _download(folder) else None):
            return manifest
        try:
            storage.remove(partial)
            partial.mkdir()
            fields = {"version": VERSION} | make(partial)
            for file in partial.iterdir():
                with file.open("r+b") as written:  # Windows syncs only a file that is open for writing.
                    os.fsync(written.fileno())
            storage.write_json(partial / MANIFEST, fields)
            storage.remove(folder)  # which has no manifest
            partial.rename(folder)
        except (OSError, RuntimeError) as error:  # MindSpore reports a full disk as the latter.
            raise RunError(f"Cannot make {folder}: {_cause(error, partial)}") from error
        finally:
            storage.remove(partial)
    return parse_manifest(fields, kind, folder)


def _cause(error: Exception, folder: Path) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}."
    free = storage.free_bytes(folder) / 1e6
    return f"MindSpore could not write its files, and {free:,.0f} MB are free. Free some space, or change output_dir."


def content_digest(files: Sequence[Path], note: Path) -> str:
    """Of the files' names and bytes. `note` keeps it, and must be named after their sizes and dates."""
    with suppress(OSError, ValueError):
        return f"{int(note.read_text(), 16):016x}"
    blocks = [(file, start) for file in files for start in range(0, file.stat().st_size + 1, _BLOCK_BYTES)]
    try:
        with console.phase("Reading the data", announce=False), ThreadPoolExecutor() as pool:
            digest = xxh3_64_hexdigest(repr(list(pool.map(_block_digest, blocks))).encode())
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    with suppress(OSError):
        storage.write_text(note, digest)
    return digest


def _block_digest(block: tuple[Path, int]) -> tuple[str, str]:
    with block[0].open("rb") as file:
        file.seek(block[1])
        return block[0].name, xxh3_64_hexdigest(file.read(_BLOCK_BYTES))


def _download(folder: Path) -> bool:
    with wrap_errors(storage.address(folder / MANIFEST), "Delete its folder from the bucket."):
        fields = storage.parse_json(storage.stored_bytes(folder / MANIFEST) or b"{}")
    if fields.get("version") not in range(1, VERSION + 1):
        return False
    storage.pull(folder, last=MANIFEST)
    return True


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    """The kernel releases this lock when its holder dies, so nobody waits for a process that is gone."""
    from filelock import FileLock, Timeout

    lock = FileLock(lock_file(folder))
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
