"""Raw sources in chunks that workers can read by themselves. Which records are held out depends on the files alone."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from mindllm.config.data import DataConfig, Format
from mindllm.config.schema import Config
from mindllm.data.formats.conversations import Conversation
from mindllm.data.formats.decoding import Record
from mindllm.data.formats.fields import BadRecord
from mindllm.data.formats.records import Span, read_records, spans
from mindllm.data.formats.schemas import Example, Question, interpret
from mindllm.data.sources import Located
from mindllm.data.types import Report
from mindllm.errors import UserError

Part = Literal["all", "train", "held_out"]
Content = Literal["text", "pairs", "questions"]  # what a source is read for: next tokens, DPO, or accuracy

CHUNK_BYTES = 4 << 20
_GOLDEN = (math.sqrt(5) - 1) / 2  # whose multiples spread evenly between 0 and 1


class FileSlice(NamedTuple):
    """A file, a span of one, or records that have been read from one."""

    file: int
    path: Path
    span: Span | None = None
    records: list[Record] | None = None


class Chunk(NamedTuple):
    source: str
    format: Format
    stretches: list[FileSlice]
    size: int  # in bytes
    phase: float = 0.0  # the share of a held-out record that is owed at its start
    seen: int = 0  # the records before it, where one file is read in several chunks


def chunks(sources: Sequence[Located], data: DataConfig, report: Report, size: float = CHUNK_BYTES) -> Iterator[Chunk]:
    """In order, and of about `size` bytes, but for files that can only be read from their start."""
    files = itertools.count()
    for source in sources:
        if source.limit:
            yield from _first_records(source, source.limit, [next(files) for _ in source.files], data, report)
            continue
        phases = (number * _GOLDEN % 1 for number in itertools.count())
        small, small_size = list[FileSlice](), 0
        for path, file in zip(source.files, files, strict=False):
            is_large = (length := path.stat().st_size) > size
            if small and small_size + length > size:
                yield Chunk(source.path, source.format, small, small_size, next(phases))
                small, small_size = [], 0
            if not is_large:
                small.append(FileSlice(file, path))
                small_size += length
                continue
            span = None
            for span in spans(path, source.format, data.encoding, int(size), partial(report.note, source.path)):
                yield Chunk(source.path, source.format, [FileSlice(file, path, span)], span.size, next(phases))
            if span is None:
                yield Chunk(source.path, source.format, [FileSlice(file, path)], length, next(phases))
        if small:
            yield Chunk(source.path, source.format, small, small_size, next(phases))


def _first_records(source: Located, limit: int, files: list[int], data: DataConfig, report: Report) -> Iterator[Chunk]:
    seen = 0
    for path, file in zip(source.files, files, strict=True):
        for chunk in read_ahead(Chunk(source.path, source.format, [FileSlice(file, path)], 0), data, report):
            records = (chunk.stretches[0].records or [])[: limit - seen]
            yield chunk._replace(stretches=[FileSlice(file, path, records=records)], seen=seen)
            if (seen := seen + len(records)) == limit:
                return


def read_ahead(chunk: Chunk, data: DataConfig, report: Report) -> Iterator[Chunk]:
    """A large file's records, read here, so that several workers can share the rest of the work."""
    (stretch,), records, sizes, seen = chunk.stretches, [], list[int](), 0
    note, size = partial(report.note, chunk.source), 0
    for record in read_records(stretch.path, chunk.format, data.encoding, note, advance=sizes.append):
        records.append(record)
        size += sizes.pop() if sizes else 0
        if size >= CHUNK_BYTES:
            yield chunk._replace(stretches=[stretch._replace(records=records)], size=size, seen=seen)
            records, size, seen = [], 0, seen + len(records)
    yield chunk._replace(stretches=[stretch._replace(records=records)], size=size + sum(sizes), seen=seen)


def examples(
    chunk: Chunk, part: Part, data: DataConfig, report: Report, content: Content = "text"
) -> Iterator[tuple[FileSlice, Record, Example]]:
    """Those of one part. The held-out ones are spread evenly."""
    note, seen = partial(report.note, chunk.source), chunk.seen
    for stretch in chunk.stretches:
        records: Iterable[Record] | None = stretch.records
        if records is None:
            records = read_records(stretch.path, chunk.format, data.encoding, note, stretch.span)
        before = seen
        for record in records:
            seen += 1
            if part == "all" or _is_held_out(seen, data.held_out, chunk.phase) == (part == "held_out"):
                try:
                    yield stretch, record, _as(content, interpret(record.value, chunk.format, note))
                except BadRecord as error:
                    reject(error, record.place(stretch.path), data, report)
        if seen == before and not (stretch.span or chunk.seen):
            note("these files hold no records", stretch.path.name)


def content_of(source: Located, config: Config, *, is_trained: bool) -> Content:
    """A held-out source goes by its first sound record."""
    if is_trained or source.kind != "raw":
        return "pairs" if is_trained and config.dpo else "text"
    with closing(read_records(source.files[0], source.format, config.data.encoding)) as records:
        for record in records:
            with suppress(BadRecord):
                return _content(interpret(record.value, source.format), takes_pairs=bool(config.dpo))
    return "text"


def _content(example: Example, takes_pairs: bool) -> Content:
    if isinstance(example, Question):
        return "questions"
    return "pairs" if takes_pairs and isinstance(example, Conversation) and example.is_pair else "text"


def _as(content: Content, example: Example) -> Example:
    if _content(example, takes_pairs=content == "pairs") == content:
        return example
    if content == "pairs":
        raise BadRecord("DPO needs a chosen and a rejected reply, and this record is no such pair")
    if content == "questions":
        raise BadRecord("this is no multiple-choice question, as the first record of its source is")
    raise BadRecord(
        "this is a multiple-choice question, which is scored in a source of its own in data.eval",
        "To train on it, write the options into `question`, and remove their own fields",
    )


def reject(error: BadRecord, place: str, data: DataConfig, report: Report) -> None:
    """A record that cannot be used stops everything, unless the config says to skip it."""
    if not data.skip_bad_records:
        raise UserError(f"{place}: {error}. {error.remedy}.") from None
    report.drop("a broken record", f"{place}: {error}")


def _is_held_out(number: int, fraction: float, phase: float) -> bool:
    """Whether this record brings the held-out share to another whole record, rounding error aside."""
    return int(number * fraction + phase + 1e-9) > int((number - 1) * fraction + phase + 1e-9)
