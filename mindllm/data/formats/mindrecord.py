"""MindRecord files: looking into them without MindSpore, reading and writing them with it, and the rows that CPM and
MindFormers keep in them.
"""

import itertools
import operator
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeInt

from mindllm import storage
from mindllm.config.data import DataConfig
from mindllm.data.formats.fields import UNUSED, Note, ignore
from mindllm.data.types import IGNORE, Origin, PackedSequence, document_row
from mindllm.errors import UserError, brief, listed
from mindllm.storage.parsing import Fields, wrap_errors

# A file sets aside a whole header and two pages. MindSpore's own sizes would make the smallest one 48 MiB.
_HEADER_BYTES, _MIN_PAGE_BYTES, _MAX_PAGE_BYTES = 1 << 18, 1 << 15, 1 << 28
FILE_PAGES = 256  # A quarter of what the header can list, since pages are not filled to the brim.
_WRITE_BYTES = 1 << 21
_MAX_HEADER_BYTES = 1 << 27
_MAX_QUERY_STEPS = 10**7  # An index can hold a view that never ends.
_CPM = ("input_ids", "labels", "loss_mask", "size")
_CPM_TASK = ("sid", "cid", "truth")


class Header(NamedTuple):
    columns: dict[str, str]  # their types, by name
    rows: int
    first_lengths: dict[str, int]  # of the first record's leading integer array


class _Column(Fields):
    type: str


class _Schema(Fields):
    blob_fields: list[str]
    columns: dict[str, _Column] = Field(alias="schema")


class _Page(Fields):
    page_id: NonNegativeInt
    page_size: NonNegativeInt  # the part that is in use


class _StoredHeader(Fields):
    header_size: NonNegativeInt
    page_size: NonNegativeInt
    page: list[_Page]
    schemas: list[_Schema] = Field(alias="schema", min_length=1, max_length=1)

    def start(self, page: int) -> int:
        return self.header_size + page * self.page_size


def read_header(path: Path) -> Header:
    """Also refuses the faults that MindSpore would answer with a C++ trace."""
    damaged = f"{path} is not a MindRecord file, or its header or index is damaged"
    try:
        with wrap_errors(damaged, "Copy it again."), path.open("rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
            header = _StoredHeader.model_validate(storage.parse_json(file.read(length)))
            columns = {name: column.type for name, column in header.schemas[0].columns.items()}
            needed = max((header.start(page.page_id) + page.page_size for page in header.page), default=0)
            if (size := path.stat().st_size) < needed:
                raise UserError(f"{path} is cut short: it has {size:,} of {needed:,} bytes. Copy it again.")
            rows, first = _read_index(Path(f"{path}.db"), path)
            lengths, blobs = {}, header.schemas[0].blob_fields
            if first and blobs and columns[blobs[0]] in ("int32", "int64"):
                # An integer array is compressed behind its length; several arrays each have their size first.
                page, offset = map(operator.index, first)
                file.seek(header.start(page) + offset + 8 + (8 if len(blobs) > 1 else 0))
                lengths[blobs[0]] = int.from_bytes(file.read(4), "big")
            return Header(columns, rows, lengths)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Copy it again.") from error


def _read_index(index: Path, path: Path) -> tuple[int, tuple[int, int] | None]:
    """The number of records, and the page and offset of the first."""
    if not index.is_file():
        raise UserError(f"{index} is missing. A MindRecord file needs this index beside it: copy both.")
    try:
        with closing(sqlite3.connect(f"{index.absolute().as_uri()}?mode=ro&immutable=1", uri=True)) as database:
            database.set_progress_handler(lambda: True, _MAX_QUERY_STEPS)
            (name,) = database.execute("SELECT NAME FROM SHARD_NAME").fetchone()
            (rows,) = database.execute("SELECT COUNT(*) FROM INDEXES").fetchone()
            first = database.execute("SELECT PAGE_ID_BLOB, PAGE_OFFSET_BLOB FROM INDEXES WHERE ROW_ID = 0").fetchone()
    except sqlite3.Error as error:
        raise UserError(f"{index} is damaged ({brief(error)}). Copy it again.") from error
    if name != path.name:
        raise UserError(f"{path} was written as {brief(name)}, and MindRecord files cannot be renamed. Undo that.")
    return rows, first


class Reader:
    """Random access to the records of one file, through MindDataset."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path, self.columns = path, list(columns)

    def __getitem__(self, index: int) -> list[np.ndarray]:
        try:
            return self._dataset[index]
        except (RuntimeError, ValueError, MemoryError) as error:  # whose message is a C++ trace
            raise UserError(f"MindSpore cannot read record {index + 1} of {self.path}. Copy it again.") from error

    @cached_property
    def _dataset(self) -> Any:
        from mindspore.dataset import MindDataset

        return MindDataset([str(self.path)], self.columns, num_parallel_workers=1, shuffle=False)


def write(stem: Path, types: dict[str, str], records: Iterable[dict[str, np.ndarray]], page: int) -> dict[str, int]:
    """Write records of one-dimensional arrays, none larger than `page` bytes. Gives the records in each file."""
    page = min(max(1 << (page - 1).bit_length(), _MIN_PAGE_BYTES), _MAX_PAGE_BYTES)
    groups, written = _groups(records, min(page, _WRITE_BYTES)), dict[str, int]()
    for number, first in enumerate(groups):
        from mindspore.mindrecord import FileWriter

        path = Path(f"{stem}{f'_{number}' if number else ''}.mindrecord")
        writer, size = FileWriter(str(path)), 0
        writer.set_header_size(_HEADER_BYTES)
        writer.set_page_size(page)
        writer.add_schema({name: {"type": type_, "shape": [-1]} for name, type_ in types.items()})
        for group, more in itertools.chain([first], groups):
            writer.write_raw_data(group)
            written[path.name] = written.get(path.name, 0) + len(group)
            if (size := size + more) >= FILE_PAGES * page:
                break
        writer.commit()
        for file in (path, Path(f"{path}.db")):  # MindSpore makes them private, whatever the umask.
            file.chmod(stem.parent.stat().st_mode & 0o666)
    return written


def _groups(records: Iterable[dict[str, np.ndarray]], most: int) -> Iterator[tuple[list[dict[str, np.ndarray]], int]]:
    group, size = [], 0
    for record in records:
        group.append(record)
        size += sum(column.nbytes for column in record.values())
        if size >= most:
            yield group, size
            group, size = [], 0
    if group:
        yield group, size


def check_header(path: Path, seq_length: int, note: Note = ignore) -> tuple[list[str], int]:
    """The columns to read, and the number of records."""
    header = read_header(path)
    if "input_ids" not in header.columns:
        raise UserError(
            f"{path} has the columns {listed(list(header.columns))}, and no input_ids. "
            "If mindllm prepared it, name its folder."
        )
    is_cpm = header.columns.keys() >= set(_CPM)
    known = (*_CPM, *_CPM_TASK) if is_cpm else ("input_ids", "labels" if "labels" in header.columns else "target_ids")
    if not is_cpm and (others := header.columns.keys() & {"loss_mask", "actual_seq_len"}):
        raise UserError(
            f"{path} has a column {others.pop()} in neither CPM's nor MindFormers' layout, so it is not read."
        )
    for name in header.columns.keys() & set(known) - {"loss_mask"}:
        if not header.columns[name].startswith(("int", "float")):
            raise UserError(f"The column {name} of {path} holds no numbers. Write the file again with token ids.")
    if "input_ids" in header.first_lengths:
        _check_length(path, 1, header.first_lengths["input_ids"], seq_length, is_cpm)
    for name in sorted(header.columns.keys() - set(known)):
        note(UNUSED, f"`{brief(name, 60)}`")
    return [name for name in known if name in header.columns], header.rows


def _check_length(path: Path, record: int, length: int, seq_length: int, is_cpm: bool) -> None:
    # CPM pads each file to its own longest row, so its files differ in width. MindFormers' rows for training carry
    # one token more than the model reads, and those for evaluation do not.
    if length > seq_length if is_cpm else length not in (seq_length, seq_length + 1):
        needs = f"at least {length}" if is_cpm else f"{length - 1}, as these rows carry one token more"
        raise UserError(
            f"{path}, record {record} has {length} tokens, and data.seq_length is {seq_length}. Set it to {needs}."
        )


class ForeignRows:
    def __init__(self, reader: Reader, records: range, data: DataConfig, end_id: int, pad_id: int) -> None:
        self.reader = reader
        self.records, self.data = records, data
        self.end_id = end_id if data.mindrecord.end_id is None else data.mindrecord.end_id
        self.pad_id = pad_id if data.mindrecord.pad_id is None else data.mindrecord.pad_id
        is_zero_shot = "sid" in self.reader.columns and "truth" not in self.reader.columns
        self.answers = _read_answers(data.mindrecord.answers) if is_zero_shot and data.mindrecord.answers else None

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> PackedSequence:
        number, path = self.records[index] + 1, self.reader.path
        values = (column.ravel() for column in self.reader[number - 1])
        record = dict(zip(self.reader.columns, values, strict=True))
        if "target_ids" in record:  # as MindFormers' Qwen recipes call them
            record["labels"] = record.pop("target_ids")
        is_cpm, length = "size" in record, len(record["input_ids"])
        _check_length(path, number, length, self.data.seq_length, is_cpm)
        if any(len(record[name]) != length for name in ("labels", "loss_mask") if name in record):
            raise UserError(f"{path}, record {number}: its columns differ in length.")
        if not all(_is_whole(column) for name, column in record.items() if name != "loss_mask"):
            raise UserError(f"{path}, record {number}: a column is empty, or holds other than whole numbers.")
        if is_cpm and not 0 < record["size"][0] <= length:
            raise UserError(
                f"{path}, record {number}: its size of {record['size'][0]} does not fit its {length} tokens."
            )
        row = _cpm_row(record) if is_cpm else self._mindformers_row(record)
        question, candidate, answer = (int(record[name][0]) if name in record else -1 for name in _CPM_TASK)
        if self.answers is not None:
            if not 0 <= question < len(self.answers):
                raise UserError(
                    f"{path}, record {number} asks about blank {question}, but {self.data.mindrecord.answers} answers "
                    f"only the first {len(self.answers)}. Name the answers that were written with these rows."
                )
            answer = self.answers[question]
        return row._replace(origins=[Origin(0, number, question, candidate, answer)] * len(row.lengths))

    def _mindformers_row(self, record: Mapping[str, np.ndarray]) -> PackedSequence:
        """These rows do not record their length. Only a run of pad ids at the very end is taken for padding."""
        ids = record["input_ids"]
        size = np.flatnonzero(ids != self.pad_id).max(initial=0) + 1
        if self.pad_id == self.end_id:
            size += 1  # The first of the run is the real end.
        size = min(size, len(ids))
        values = np.append(ids[:size], IGNORE)[: len(ids)]
        if "labels" not in record:
            return document_row(values, self.end_id, self.data.eod_mask_loss)
        labels = np.append(record["labels"][:size], IGNORE)[1 : len(ids)]
        labels[labels == self.data.mindrecord.ignore_id] = IGNORE
        return PackedSequence(values[:-1], labels, np.array([len(labels)]))


def _is_whole(column: np.ndarray) -> bool:
    return len(column) > 0 and (column.dtype.kind == "i" or bool((column % 1 == 0).all()))


def _cpm_row(record: Mapping[str, np.ndarray]) -> PackedSequence:
    size = int(record["size"][0])
    labels = np.where(record["loss_mask"] != 0, record["labels"], IGNORE)
    return PackedSequence(record["input_ids"][:size], labels[:size], np.array([size]))


def _read_answers(name: str) -> list[int]:
    try:
        lines = storage.fetch(name).read_text("utf-8-sig").rstrip().splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"data.mindrecord.answers: cannot read {name} as UTF-8 text: {error}.") from None
    for number, line in enumerate(lines, 1):
        if not (line.strip().isdecimal() and len(line) < 10):
            raise UserError(f"{name}, line {number}: expected the number of a candidate, found {line[:40]!r}.")
    return [int(line) for line in lines]
