"""Raw files to samples, on all cores."""

import itertools
import logging
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from mindllm.config.data import DataConfig, Format
from mindllm.data.chat import chat_format
from mindllm.data.chat.base import ChatFormat
from mindllm.data.formats import chid
from mindllm.data.formats.records import BadRecord, Record, read_records
from mindllm.data.formats.schemas import Cloze, Example, Turn, interpret
from mindllm.data.preparation.packing import pieces
from mindllm.data.sources import Located
from mindllm.data.types import IGNORE, Origin, Report, Sample, Samples
from mindllm.errors import UserError
from mindllm.tokenizers import Tokenizer

logger = logging.getLogger(__name__)


Part = Literal["all", "train", "held_out"]

TOO_LONG = "longer than data.seq_length"
CHUNK_BYTES = 1 << 18
CHUNK_RECORDS = 2048
WORKER_BYTES = 1 << 20  # Less than this is done before another worker would have started.
Item = TypeVar("Item")
Result = TypeVar("Result")
_PENDING_PER_WORKER = 4
_IDLE_SECONDS = 60  # after which the workers of a killed process end themselves
_function: Callable[[Any], Any]  # in a worker


class Chunk(NamedTuple):
    file: int
    path: Path
    format: Format
    records: Iterable[Record]


def chunks(sources: Sequence[Located], part: Part, data: DataConfig, advance: Callable[[int], None]) -> Iterator[Chunk]:
    """The records of one part of some sources, in order. The held-out ones are spread evenly over each source."""
    size = 0

    def count_bytes(more: int) -> None:
        nonlocal size
        size += more
        advance(more)

    files = itertools.count()
    for source in sources:
        seen = 0
        for path, file in zip(source.files, files, strict=False):
            records, before = [], seen
            for record in read_records(path, source.format, data.encoding, count_bytes):
                seen += 1
                if part == "all" or _is_held_out(seen, data.held_out) == (part == "held_out"):
                    records.append(record)
                if size >= CHUNK_BYTES or len(records) >= CHUNK_RECORDS:
                    yield Chunk(file, path, source.format, records)
                    records, size = [], 0
            if seen == before:
                logger.warning("%s holds no records.", path)
            yield Chunk(file, path, source.format, records)


def _is_held_out(number: int, fraction: float) -> bool:
    """Whether this record brings the held-out share to another whole record, rounding error aside."""
    return int(number * fraction + 1e-9) > int((number - 1) * fraction + 1e-9)


def _reject(error: BadRecord, place: str, data: DataConfig, report: Report | None) -> None:
    """A broken record stops everything, unless the config says to skip it."""
    if not data.skip_bad_records:
        raise UserError(f"{place}: {error}. Mend the record, or set data.skip_bad_records: true.") from None
    if report:
        report.drop("a broken record", f"{place}: {error}")


def examples(chunk: Chunk, data: DataConfig, report: Report | None = None) -> Iterator[tuple[Record, Example]]:
    for record in chunk.records:
        try:
            yield record, interpret(record.value, chunk.format)
        except BadRecord as error:
            _reject(error, record.place(chunk.path), data, report)


class Encoder:
    """Turns records into samples that fit a row and have something to learn."""

    def __init__(self, tokenizer: Tokenizer, data: DataConfig, vocab: int) -> None:
        self.tokenizer, self.data, self.vocab = tokenizer, data, vocab

    def __call__(self, chunk: Chunk) -> tuple[Samples, Report]:
        samples, report = Samples(), Report()
        found = list(examples(chunk, self.data, report))
        documents = iter(self.tokenizer.encode_many([example for _, example in found if isinstance(example, str)]))
        for record, example in found:
            origin, place = Origin(chunk.file, record.number), record.place(chunk.path)
            try:
                if isinstance(example, str):
                    encoded = self._document(next(documents), origin, report, place)
                elif isinstance(example, Cloze):
                    encoded = self._cloze(example, chunk, origin, report, place)
                else:
                    encoded = self._conversation(example, origin, report, place)
            except BadRecord as error:
                _reject(error, place, self.data, report)
                continue
            if self.vocab < self.tokenizer.vocab_size:
                self._check_ids(encoded, place)
            samples += encoded
        return samples, report

    @cached_property
    def _chat(self) -> ChatFormat:
        return chat_format(self.data, self.tokenizer)

    def _document(self, ids: np.ndarray, origin: Origin, report: Report, place: str) -> list[Sample]:
        if not len(ids):
            report.drop("no text", place)
        return list(pieces(ids, self.tokenizer.end_id, origin, self.data.seq_length))

    def _cloze(self, cloze: Cloze, chunk: Chunk, origin: Origin, report: Report, place: str) -> list[Sample]:
        lay_out = chid.zero_shot_samples if chunk.format == "chid_zero_shot" else chid.fine_tuning_samples
        samples = list(lay_out(cloze, chunk.path, self.tokenizer, origin))
        if not samples:
            report.drop("no blank to fill", place)
        return [fitted for sample in samples for fitted in self._fit(sample, report, place)]

    def _conversation(self, turns: list[Turn], origin: Origin, report: Report, place: str) -> list[Sample]:
        turns = [turn if turn.text.strip() else turn._replace(trained=False) for turn in turns]
        replies = [i for i, turn in enumerate(turns) if turn.role == "assistant" and turn.trained]
        if not replies:
            report.drop("no reply", place)
            return []
        if not any(turn.text.strip() for turn in turns[: replies[-1]]):
            report.drop("no prompt", place)
            return []
        if replies[-1] + 1 < len(turns):
            report.cut("turns after the last reply", place)
        tokens, labels = self._chat.encode(turns[: replies[-1] + 1])
        sample = Sample(np.array(tokens, np.int32), np.array([IGNORE, *labels[1:], IGNORE], np.int32), origin)
        return self._fit(sample, report, place)

    def _fit(self, sample: Sample, report: Report, place: str) -> list[Sample]:
        length = self.data.seq_length
        if (sample.labels[1 : length + 1] == IGNORE).all():
            report.drop("the prompt alone fills data.seq_length", place)
            return []
        if (sample.labels[length + 1 :] != IGNORE).any():
            report.cut(TOO_LONG, place)
        return [Sample(sample.tokens[:length], sample.labels[: length + 1], sample.origin)]

    def _check_ids(self, samples: list[Sample], place: str) -> None:
        largest = max((max(sample.tokens.max(), sample.labels.max()) for sample in samples), default=0)
        if largest >= self.vocab:
            raise UserError(
                f"{place}: token id {largest} is outside the model's vocabulary of {self.vocab}. "
                f"Use the model's own tokenizer, or set model.vocab to {self.tokenizer.vocab_size}."
            )


def encode(work: Iterable[Chunk], encoder: Encoder, report: Report, *, size: int) -> Iterator[Sample]:
    """The samples of `size` bytes' worth of chunks, in order. What is dropped or cut is added to `report`."""
    for samples, losses in map_on_cores(encoder, work, most_workers=size // WORKER_BYTES):
        report.add(losses)
        yield from samples


def map_on_cores(function: Callable[[Item], Result], items: Iterable[Item], most_workers: int) -> Iterator[Result]:
    """`map(function, items)`. Each worker is sent `function` once."""
    # loky starts fresh interpreters: a fork would inherit MindSpore's threads, and a spawn would rerun the script.
    import loky

    workers = min(loky.cpu_count(), most_workers)
    if workers < 2:
        yield from map(function, items)
        return
    pool = loky.ProcessPoolExecutor(workers, initializer=_start, initargs=(function,), timeout=_IDLE_SECONDS)
    pending: deque[Any] = deque()
    try:
        for item in items:
            pending.append(pool.submit(_call, item))
            if len(pending) > _PENDING_PER_WORKER * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown()


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.


def _call(item: Any) -> Any:
    return _function(item)
