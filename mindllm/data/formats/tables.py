"""Records from tables: CSV and TSV, Excel's workbooks, Parquet and Arrow."""

import csv
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from mindllm.data.formats.decoding import MAX_RECORD_CHARACTERS, Record, TextFile, check_growth
from mindllm.data.formats.fields import BadRecord, Note, ignore, is_filled
from mindllm.data.formats.schemas import KNOWN_FIELDS
from mindllm.errors import UserError, brief

_DELIMITERS = ",\t;|"
_TITLE_ROWS = 20  # at most, above the header
_BATCH_ROWS = 64
_MMLU_COLUMNS = ("question", "A", "B", "C", "D", "answer")
_EMPTY_ROW = re.compile(r"(sep=.)?[\s,;]*")  # or the hint that Excel reads

Row = tuple[int, Sequence[Any]]  # its number, and its cells


def is_header(cells: Iterable[Any]) -> bool:
    return any(isinstance(cell, str) and cell.strip().strip('"').lower() in KNOWN_FIELDS for cell in cells)


def _is_bare_question(cells: Sequence[Any]) -> bool:
    """MMLU's files have no header."""
    width = len(_MMLU_COLUMNS)
    if len(cells) < width or any(map(is_filled, cells[width:])):
        return False
    names = {str(cell).strip().lower() for cell in cells}  # A header may end in the last option.
    return str(cells[width - 1]).strip().upper() in ("A", "B", "C", "D") and not names >= {"question", "a", "b"}


def delimited(text: TextFile, prefers_tabs: bool, note: Note) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    for mark in _DELIMITERS:
        first = next(csv.reader(text.head().lstrip().split("\n"), delimiter=mark), [])
        if _is_bare_question(first):
            is_spaced = all(cell.startswith(" ") for cell in first[1:])
            return _records(text.path, "line", _rows(text, {"delimiter": mark, "skipinitialspace": is_spaced}), note)
    top = [line for line in text.head().split("\n")[: 2 * _TITLE_ROWS] if not _EMPTY_ROW.fullmatch(line)]
    header = next((line for line in top if is_header(re.split(f"[{_DELIMITERS}]", line))), top[0] if top else "")
    delimiter = max(_DELIMITERS, key=lambda mark: (header.count(mark), prefers_tabs and mark == "\t"))
    options: dict[str, Any] = {
        "delimiter": delimiter if delimiter in header else "\x1f",  # One column is all of its line, commas included.
        "skipinitialspace": 0 < header.count(delimiter) == header.count(f"{delimiter} "),  # as people type a table
    }
    if (prefers_tabs or delimiter == "\t") and not _has_quoting(text, options, header.count("\t")):
        note("quotation marks are read as text, since they do not enclose cells", "")
        options["quoting"] = csv.QUOTE_NONE
    return _records(text.path, "line", _rows(text, options), note)


def _rows(text: TextFile, options: dict[str, Any]) -> Iterator[Row]:
    reader, line = csv.reader(text.lines(), strict=True, **options), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{text.path}, line {line}: {error}. "
            'A cell that holds a quote must be quoted, with its own quotes doubled ("").'
        ) from error


def _has_quoting(text: TextFile, options: dict[str, Any], tabs: int) -> bool:
    """Spreadsheets quote the cells of a TSV, and most programs do not. Theirs has a whole record on every line."""
    is_regular = all(line.count("\t") == tabs for line in text.lines() if line.strip("\n"))
    text.stream.seek(0)
    if not is_regular:
        return True
    try:
        # Unless there is one column, no quoted cell that spans lines would leave each with all its tabs.
        return not any(tabs and "\n" in cell for _, cells in _rows(text, options) for cell in cells)
    except UserError:
        return False
    finally:
        text.stream.seek(0)


def _records(path: Path, unit: str, rows: Iterator[Row], note: Note) -> Iterator[Record]:
    rows = (row for row in rows if any(cell.strip() if isinstance(cell, str) else cell is not None for cell in row[1]))
    top = [
        row
        for row in itertools.islice(rows, _TITLE_ROWS)
        if not _EMPTY_ROW.fullmatch(f"{row[1][0]};") or any(row[1][1:])
    ]
    if not top:
        return
    if _is_bare_question(top[0][1]):
        top.insert(0, (0, _MMLU_COLUMNS))
    width = max(sum(map(is_filled, cells)) for _, cells in top)
    # A title fills one cell. Any fuller row is the header, be its names ours or not.
    at = next((i for i, (_, cells) in enumerate(top) if is_header(cells)), 0)
    at = at if width == 1 or all(sum(map(is_filled, cells)) < max(width, 3) for _, cells in top[:at]) else 0
    for _, cells in top[:at]:
        note("these rows stand above the header, and are left out", brief(repr(next(filter(is_filled, cells), "")), 60))
    names = ["" if cell is None else str(cell).strip() for cell in top[at][1]]
    if repeated := [name for name, count in Counter(map(str.lower, names)).items() if name and count > 1]:
        raise UserError(f"{path}, {unit} {top[at][0]}: two columns are called {brief(repr(repeated[0]))}. Rename one.")
    for number, cells in itertools.chain(top[at + 1 :], rows):
        if any(map(is_filled, cells[len(names) :])):
            yield Record(unit, number, BadRecord(f"{len(cells)} cells under a header of {len(names)}"))
        elif len(cells) == len(names) and all(
            str(cell or "").strip() == name for cell, name in zip(cells, names, strict=True)
        ):
            note("the header is repeated among the records, and is left out there", "")
        else:
            fields = dict(zip(names, cells, strict=False))
            if "" in fields:  # Several columns may lack a name.
                fields[""] = next(
                    (cell for name, cell in zip(names, cells, strict=False) if not name and is_filled(cell)), None
                )
            yield Record(unit, number, fields)


def workbook(path: Path, file: IO[bytes], note: Note) -> Iterator[Record]:
    """The first sheet whose header has a known field, else the first."""
    try:
        import openpyxl
    except ImportError as error:
        raise UserError(f"Reading {path} needs openpyxl: pip install 'mindllm[excel]'.") from error
    try:
        check_growth(path, sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions, which hold no data
            book, typed = (openpyxl.load_workbook(file, read_only=True, data_only=only) for only in (True, False))
        tops = {
            sheet: list(itertools.islice(_cells(sheet, typed[sheet.title], ignore), 2 * _TITLE_ROWS))
            for sheet in book.worksheets
        }
        sheets = [sheet for sheet, top in tops.items() if any(any(map(is_filled, cells)) for _, cells in top)]
        sheets.sort(
            key=lambda sheet: (sheet.sheet_state != "visible", not any(is_header(row[1]) for row in tops[sheet]))
        )
        for sheet in sheets[1:]:
            note(f"only the sheet {brief(repr(sheets[0].title))} is read, and these are not", brief(repr(sheet.title)))
        yield from _records(path, "row", _cells(sheets[0], typed[sheets[0].title], note) if sheets else iter(()), note)
    except UserError:
        raise
    except Exception as error:  # A broken zip or XML file can raise nearly anything.
        raise UserError(f"{path} is not a sound Excel workbook ({brief(error)}). Save it again as .xlsx.") from error


def _cells(values: Any, formulas: Any, note: Note) -> Iterator[Row]:
    """Of two views of a sheet. pandas saves any text that starts with `=` as a formula, and computes none."""

    def read(value: Any, formula: Any) -> Any:
        if value.value is None and value.data_type == "n" and formula.data_type == "f":
            note("these formulas have no stored result, and are read as text", formula.coordinate)
            return getattr(formula.value, "text", formula.value)  # An array formula is an object.
        return _shown(value)

    for sheet in (values, formulas):
        sheet.reset_dimensions()  # Some programs record too small a range, and rows past it would be lost.
    for number, rows in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        yield number, list(map(read, *rows))


def _shown(cell: Any) -> Any:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if type(value) in (int, float):
        return f"{100 * value:.13g}%" if "%" in (cell.number_format or "") else f"{value:.15g}"
    return _plain(value)


def columnar(path: Path, file: Any, is_parquet: bool, groups: Sequence[int] | None, first: int) -> Iterator[Record]:
    """Of a Parquet file, only these row `groups` if there are any."""
    number, size = first - 1, 0
    try:
        for batch in _batches(path, file, is_parquet, groups):
            check_growth(path, size := size + batch.nbytes + len(batch))
            for fields in batch.to_pylist():
                yield Record("record", number := number + 1, {name: _plain(value) for name, value in fields.items()})
    except (
        _pyarrow(path).ArrowException,
        OSError,
        ValueError,
        OverflowError,
        KeyError,
    ) as error:  # some come from values
        place, kind = f" after record {number}" if number else "", "Parquet" if is_parquet else "Arrow"
        raise UserError(f"{path} is not a whole {kind} file{place} ({brief(error)}). Copy it again.") from error


def row_groups(path: Path) -> list[int]:
    """The records in each of a Parquet file's. None for a damaged one, which says so when it is read."""
    pyarrow = _pyarrow(path)
    try:
        metadata = pyarrow.parquet.read_metadata(path)
    except (pyarrow.ArrowException, OSError):
        return []
    return [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]


def _batches(path: Path, file: io.BufferedIOBase, is_parquet: bool, groups: Sequence[int] | None) -> Iterator[Any]:
    pyarrow = _pyarrow(path)
    if is_parquet:
        return pyarrow.parquet.ParquetFile(file).iter_batches(_BATCH_ROWS, groups, use_threads=False)
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        batches = pyarrow.ipc.open_stream(file)
    else:
        reader = pyarrow.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    return (
        batch[at : at + _BATCH_ROWS] for batch in map(_validated, batches) for at in range(0, len(batch), _BATCH_ROWS)
    )


def _validated(batch: Any) -> Any:
    batch.validate(full=True)  # Arrow trusts a file's offsets.
    return batch


def _pyarrow(path: Path) -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"Reading {path} needs pyarrow: pip install 'mindllm[parquet]'.") from error
    return pyarrow


def _plain(value: Any) -> Any:
    """As JSON would hold it. Arrow gives every object of a column all the keys of the others, as nulls."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return value if value is None or isinstance(value, str | int | float) else str(value)
