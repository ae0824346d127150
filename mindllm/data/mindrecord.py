"""MindRecord files: looking into them without MindSpore, and reading and writing them with it."""

import itertools
import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mindllm.errors import UserError

SHARD_ROWS = 250_000
_WRITE_VALUES = 1 << 19
_MAX_HEADER_BYTES = 1 << 27


class Header(NamedTuple):
    columns: dict[str, str]  # their types, by name
    rows: int
    first_lengths: dict[str, int]  # of the first record's leading integer array


def read_header(path: Path) -> Header:
    """Also refuses the faults that MindSpore would answer with a C++ trace."""
    index = Path(f"{path}.db")
    try:
        with path.open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)))
            (schema,) = header["schema"]
            columns = {name: column["type"] for name, column in schema["schema"].items()}
            pages = {
                page["page_id"]: header["header_size"] + page["page_id"] * header["page_size"]
                for page in header["page"]
            }
            needed = max((pages[page["page_id"]] + page["page_size"] for page in header["page"]), default=0)
            if path.stat().st_size < needed:
                raise UserError(
                    f"{path} is cut short: it has {path.stat().st_size:,} of {needed:,} bytes. Copy it again."
                )
            rows, first = _read_index(index, path)
            lengths = {}
            blobs = schema["blob_fields"]
            if first and blobs and columns[blobs[0]] in ("int32", "int64"):
                # An integer array is compressed behind its length; several arrays each have their size first.
                file.seek(pages[first[0]] + first[1] + 8 + (8 if len(blobs) > 1 else 0))
                lengths[blobs[0]] = int.from_bytes(file.read(4), "big")
            return Header(columns, rows, lengths)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is not a MindRecord file, or its header is damaged. Copy it again.") from error


def _read_index(index: Path, path: Path) -> tuple[int, tuple[int, int] | None]:
    """The number of records, and the page and offset of the first."""
    if not index.is_file():
        raise UserError(f"{index} is missing. A MindRecord file needs this index beside it: copy both.")
    try:
        with closing(sqlite3.connect(f"{index.absolute().as_uri()}?mode=ro&immutable=1", uri=True)) as database:
            (name,) = database.execute("SELECT NAME FROM SHARD_NAME").fetchone()
            (rows,) = database.execute("SELECT COUNT(*) FROM INDEXES").fetchone()
            first = database.execute("SELECT PAGE_ID_BLOB, PAGE_OFFSET_BLOB FROM INDEXES WHERE ROW_ID = 0").fetchone()
    except sqlite3.Error as error:
        raise UserError(f"{index} is damaged ({error}). Copy it again.") from error
    if name != path.name:
        raise UserError(f"{path} was written as {name}, and MindRecord files cannot be renamed. Restore that name.")
    return rows, first


class Reader:
    """Random access to the records of one file, through MindDataset."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path, self.columns = path, list(columns)

    def __getitem__(self, index: int) -> list[np.ndarray]:
        return self._dataset[index]

    @cached_property
    def _dataset(self) -> Any:
        from mindspore.dataset import MindDataset

        return MindDataset([str(self.path)], self.columns, num_parallel_workers=1, shuffle=False)


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"rows_{number:05}.mindrecord"


def write(folder: Path, types: dict[str, str], records: Iterable[dict[str, np.ndarray]]) -> None:
    """Write records of one-dimensional arrays to files of `SHARD_ROWS` each."""
    records = iter(records)
    for number, first in enumerate(records):
        from mindspore.mindrecord import FileWriter

        path = shard_path(folder, number)
        writer = FileWriter(str(path))
        writer.add_schema({name: {"type": type_, "shape": [-1]} for name, type_ in types.items()})
        for group in _groups(itertools.chain([first], itertools.islice(records, SHARD_ROWS - 1))):
            writer.write_raw_data(group)
        writer.commit()
        for file in (path, Path(f"{path}.db")):  # MindSpore makes them private, whatever the umask.
            file.chmod(folder.stat().st_mode & 0o666)


def _groups(records: Iterable[dict[str, np.ndarray]]) -> Iterator[list[dict[str, np.ndarray]]]:
    group, size = [], 0
    for record in records:
        group.append(record)
        size += sum(map(len, record.values()))
        if size >= _WRITE_VALUES:
            yield group
            group, size = [], 0
    if group:
        yield group
