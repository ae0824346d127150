"""Streams of records from raw files, whole or a span at a time. Text and JSON are read here, and tables beside it."""

import io
import itertools
import json
import re
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from mindllm.config.data import FORMATS, Format
from mindllm.data.formats import tables
from mindllm.data.formats.decoding import Record, TextFile, encoding_of, unpacked
from mindllm.data.formats.fields import UNUSED, BadRecord, Note, ignore, is_filled
from mindllm.data.formats.schemas import KNOWN_FIELDS
from mindllm.data.sources import RECORD_SUFFIXES, suffix
from mindllm.errors import UserError, brief, listed

Layout = Literal["lines", "document", "json_lines", "json_values", "csv", "tsv", "parquet"]

MAX_NESTING = 64
_TOO_DEEP = f"the JSON is nested deeper than the limit of {MAX_NESTING} levels"
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_FIRST_KEY = re.compile(r'\s*\[?\s*\{\s*"[^"\n]*"\s*:')
_SCAN_BYTES = 1 << 20
_WIDE = ("utf-16", "utf-32")  # in which a byte 10 need not end a line
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TEXT_SUFFIXES = (".txt", *_JSON_SUFFIXES)


class Span(NamedTuple):
    """Records that can be read without those before them: lines from a byte on, or Parquet's row groups."""

    layout: Layout
    encoding: str
    start: int
    length: int  # in lines or row groups
    first: int  # the number of its first line or record
    size: int  # in bytes


def read_records(
    path: Path,
    format_: Format,
    encoding: str,
    note: Note = ignore,
    span: Span | None = None,
    advance: Callable[[int], None] | None = None,
) -> Generator[Record, None, None]:
    """`note` is told of all that is no record, and `advance` how many more of the file's bytes have been read."""
    try:
        with path.open("rb") as file:
            records = _read(path, file, format_, encoding, note, span)
            if advance is None:
                yield from records
                return
            done = 0
            for count, record in enumerate(records):
                yield record
                if count % 8 == 0 and not file.closed:
                    advance(max(file.tell() - done, 0))
                    done = max(file.tell(), done)
            advance(path.stat().st_size - done)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error


def spans(path: Path, format_: Format, encoding: str, size: int, note: Note) -> Iterator[Span]:
    """Of about `size` bytes each. There are none in a file that can only be read from its start."""
    if path.suffix.lower() == ".parquet":
        counts, first = tables.row_groups(path), 1
        for group, count in enumerate(counts):
            yield Span("parquet", encoding, group, 1, first, path.stat().st_size * count // max(sum(counts), 1))
            first += count
    elif suffix(path) in _TEXT_SUFFIXES or (suffix(path) not in RECORD_SUFFIXES and format_ != "auto"):
        with path.open("rb") as file:
            if unpacked(path, file) is file and not (encoding := encoding_of(file, encoding)).startswith(_WIDE):
                text = TextFile(path, file, encoding)
                layout, has_lines = _layout(text, format_, note), "\n" in text.head().strip()
                text.stream.detach()
                if layout in ("lines", "json_lines") and has_lines:
                    yield from _line_spans(file, Span(layout, encoding, 0, 0, 1, 0), size)


def _line_spans(file: io.BufferedReader, span: Span, size: int) -> Iterator[Span]:
    file.seek(0)
    while block := file.read(min(size, _SCAN_BYTES)) + file.readline(1 << 30):
        lines = block.count(b"\n") + (not block.endswith(b"\n"))
        if b"\r" in block:  # which ends a line too, where it stands alone
            lines += block.count(b"\r") - block.count(b"\r\n")
        span = span._replace(length=span.length + lines, size=span.size + len(block))
        if span.size >= size or not file.peek(1):
            yield span
            span = span._replace(start=span.start + span.size, length=0, first=span.first + span.length, size=0)


def _read(
    path: Path, file: io.BufferedReader, format_: Format, encoding: str, note: Note, span: Span | None
) -> Iterator[Record]:
    ending = suffix(path)
    if ending not in RECORD_SUFFIXES and (format_ == "auto" or ending == ".xls"):
        endings = ", ".join(RECORD_SUFFIXES)
        remedy = "Save it as .xlsx" if ending in (".xls", ".ods") else f"End it in one of {endings}, or set data.format"
        raise UserError(f"The name of {path} does not say what it holds, or says what is not read. {remedy}.")
    if ending == ".xlsx":
        yield from tables.workbook(path, file, note)
    elif ending in (".parquet", ".arrow", ".feather"):
        groups, first = ([span.start], span.first) if span else (None, 1)
        yield from tables.columnar(path, unpacked(path, file), ending == ".parquet", groups, first)
    else:
        binary = file if span else unpacked(path, file)
        binary.seek(span.start if span else 0)
        text = TextFile(path, binary, span.encoding if span else encoding_of(binary, encoding))
        try:
            yield from _of_text(text, span.layout if span else _layout(text, format_, note), format_, note, span)
        except UnicodeError as error:
            raise UserError(f"{path} is not valid {text.stream.encoding} ({error}). Save it again as UTF-8.") from error
        finally:
            if not file.closed:
                text.stream.detach()


def _layout(text: TextFile, format_: Format, note: Note) -> Layout:
    """The name decides between tables, JSON and text, but for a `.txt` that plainly holds one of the other two."""
    ending, head = suffix(text.path), text.head().lstrip()
    first_line = head.partition("\n")[0]
    if ending in (".csv", ".tsv"):
        return "csv" if ending == ".csv" else "tsv"
    if ending not in _JSON_SUFFIXES:
        if format_ in ("text", "document"):
            return "lines" if format_ == "text" else "document"
        instead = "For a document a line, set data.format: text"
        if re.fullmatch(r'[\w"]*([\t,;][\w"]*)+', first_line) and tables.is_header(re.split("[\t,;]", first_line)):
            note(f"its first line names columns, so it is read as a table. {instead}", "")
            return "csv"
        if format_ == "auto":
            if not (_FIRST_KEY.match(head) and any(f'"{name}"' in head.lower() for name in KNOWN_FIELDS)):
                return "lines"
            note(f"it holds JSON, and is read as that. {instead}", "")
    is_indented = first_line.rstrip().endswith(("{", "[", ","))
    return "json_values" if head.startswith("[") or is_indented else "json_lines"


def _of_text(text: TextFile, layout: Layout, format_: Format, note: Note, span: Span | None) -> Iterator[Record]:
    if layout in ("csv", "tsv"):
        return tables.delimited(text, layout == "tsv", note)
    if layout == "document":
        return iter([Record("record", 1, {"text": text.whole().strip("\n")})])
    first = span.first if span else 1
    lines = enumerate(itertools.islice(text.lines(first), span.length if span else None), first)
    if layout == "lines":
        return (Record("line", number, {"text": line.rstrip("\n")}) for number, line in lines if not line.isspace())
    records = iter(_JsonValues(text)) if layout == "json_values" else _json_lines(lines)
    return records if span or format_ not in FORMATS else _unwrapped(text.path, records, note)


def _json_lines(lines: Iterator[tuple[int, str]]) -> Iterator[Record]:
    for number, line in lines:
        if line and not line.isspace():
            try:
                value = _shallow(_parsed(line), line)
            except (ValueError, RecursionError) as error:
                value = BadRecord(_json_fault(error))
            yield Record("line", number, value)


def _parsed(line: str) -> Any:
    try:
        return from_json(line)
    except (ValueError, TypeError):  # Python's parser is several times slower, but words its errors better.
        return json.loads(line)


def _unwrapped(path: Path, records: Iterator[Record], note: Note) -> Iterator[Record]:
    """A file's only value may be a whole table."""
    top = list(itertools.islice(records, 2))
    if len(top) == 1 and isinstance(top[0].value, dict) and (items := _table_in(path, top[0].value, note)) is not None:
        return (Record("record", number, item) for number, item in enumerate(items, 1))
    return itertools.chain(top, records)


def _table_in(path: Path, value: dict[str, Any], note: Note) -> list[Any] | None:
    """The records of each `orient` of pandas' `to_json`, or of an object that wraps one list of them."""
    if value and all(isinstance(item, dict) for item in value.values()):
        if not any(map(tables.is_header, value.values())) and tables.is_header(value):
            indices = dict.fromkeys(index for column in value.values() for index in column)
            return [{name: column.get(index) for name, column in value.items()} for index in indices]
        return list(value.values()) if all(map(tables.is_header, value.values())) else None
    if tables.is_header(value):
        return None
    names, rows = value.get("columns"), value.get("data")
    if isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
        return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    lists = [name for name, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
    if len(lists) > 1:
        raise UserError(f"{path} holds several lists of records: {listed(lists)}. Give each a file of its own.")
    for name in (name for name in value if lists and name not in lists and is_filled(value[name])):
        note(UNUSED, f"`{brief(name, 60)}`")
    return value[lists[0]] if lists else None


def _shallow(value: Any, source: str) -> Any:
    """`value`, or a BadRecord if it is nested too deeply."""
    if len(source) <= 2 * MAX_NESTING or source.count("[") + source.count("{") <= MAX_NESTING:
        return value
    level = [value]
    for _ in range(MAX_NESTING):
        groups = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = list(itertools.chain.from_iterable(groups))
    return BadRecord(_TOO_DEEP) if any(isinstance(item, dict | list) for item in level) else value


def _json_fault(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    return f"not valid JSON ({getattr(error, 'msg', error)})".replace(" starting at)", ")").replace(" at)", ")")


class _JsonValues:
    """The items of top-level arrays, and other top-level values, with one in memory at a time."""

    def __init__(self, text: TextFile) -> None:
        self.path, self.text = text.path, text
        self.buffer, self.at, self.line = "", 0, 1

    def __iter__(self) -> Iterator[Record]:
        number, in_array = 0, False
        while character := self._next_character():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                self.at += 1
            else:
                number += 1
                yield Record("record", number, self._value(number))
        if in_array:
            raise UserError(f"{self.path} ends after record {number}, without its closing `]`. Copy it again.")

    def _next_character(self) -> str:
        while True:
            self.at = _BETWEEN_VALUES.match(self.buffer, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.buffer) or not self._read_more():
                return self.buffer[self.at : self.at + 1]

    def _value(self, number: int) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.buffer, self.at)
            except (ValueError, RecursionError) as error:
                fault = getattr(error, "pos", self.at)
                line = self.line + self.buffer.count("\n", 0, fault)
                wants_more = fault > len(self.buffer) - len("-Infinity") or "Unterminated" in str(error)
                if not (wants_more and self._read_more(number)):
                    raise UserError(
                        f"{self.path}, record {number}, line {line}: {_json_fault(error)}. Mend it: "
                        "the records after a fault in an array cannot be found."
                    ) from None
            else:
                source, self.at = self.buffer[self.at : end], end
                return _shallow(value, source)

    def _read_more(self, number: int = 0) -> bool:
        self.line += self.buffer.count("\n", 0, self.at)
        rest = self.buffer[self.at :]
        more = self.text.more(len(rest), number, self.line + rest.count("\n"))
        self.buffer, self.at = rest + more, 0
        return bool(more)
