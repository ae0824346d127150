"""Preparing on all cores. Each worker reads, encodes, packs and writes a shard of its own.

The shards depend on the files and the settings, and not on the cores, so every machine makes the same rows.
"""

import gc
import math
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

from mindllm.data.preparation import reading, stored
from mindllm.data.preparation.encoding import Encoder
from mindllm.data.preparation.packing import pack
from mindllm.data.preparation.reading import Chunk, Part
from mindllm.data.sources import Located
from mindllm.data.types import Report

Item = TypeVar("Item")
Result = TypeVar("Result")

_SHARDS = 512  # about, in a large corpus
_BYTES_A_POSITION = 1024  # So a shard has some 256 rows or more, and its last, half-empty one counts for little.
_MAX_SENT_BYTES = 32 << 20  # of a shard whose records are sent to its worker
_WHOLE_FILES = 16  # With this many, each worker reads files of its own, even those that cannot be split.
_WORKER_MEMORY = 1 << 30
_GC_OBJECTS = 1_000_000  # Samples hold no cycles, and looking for some among them takes a tenth of the time.
_PENDING_PER_WORKER = 2
_IDLE_SECONDS = 60  # after which the workers of a killed process end themselves
_function: Callable[[Any], Any]  # in a worker


@dataclass(frozen=True)
class ShardWriter:
    encoder: Encoder
    part: Part
    folder: Path

    def write_all(
        self, sources: Sequence[Located], advance: Callable[[int], None], *, as_one: bool
    ) -> stored.RowCounter:
        data, report = self.encoder.data, Report()
        total = sum(file.stat().st_size for source in sources for file in source.files)
        size = math.inf if as_one else max(reading.CHUNK_BYTES, total / _SHARDS, _BYTES_A_POSITION * data.seq_length)

        def chunks() -> Iterator[Chunk]:
            for chunk in reading.chunks(sources, data, report, size if as_one else reading.CHUNK_BYTES):
                is_unread = not chunk.stretches[0].span and chunk.stretches[0].records is None
                is_shared = is_unread and chunk.size > max(size, total / _WHOLE_FILES)
                yield from reading.read_ahead(chunk, data, report) if is_shared else [chunk]

        counter = stored.RowCounter(report, data.seq_length)
        workers = min(math.ceil(total / size), psutil.virtual_memory().available // _WORKER_MEMORY)
        for shard, done in map_on_cores(self.write, enumerate(_shards(chunks(), size)), workers):
            counter.extend(shard)
            advance(done)
        return counter

    def write(self, numbered: tuple[int, list[Chunk]]) -> tuple[stored.RowCounter, int]:
        (number, chunks), data = numbered, self.encoder.data
        counter, size = stored.RowCounter(Report(), data.seq_length), sum(chunk.size for chunk in chunks)
        samples = (batch for chunk in chunks for batch in self.encoder.samples(chunk, self.part, counter.report))
        counter.write(self.folder, number, pack(samples, data, are_pairs=self.encoder.content == "pairs"), size)
        return counter.closed(), size


def _shards(chunks: Iterable[Chunk], size: float) -> Iterator[list[Chunk]]:
    shard, held = [], 0
    for chunk in chunks:
        shard.append(chunk)
        held += chunk.size
        if held >= (size if chunk.stretches[0].records is None else min(size, _MAX_SENT_BYTES)):
            yield shard
            shard, held = [], 0
    if shard:
        yield shard


def map_on_cores(function: Callable[[Item], Result], items: Iterable[Item], most_workers: int) -> Iterator[Result]:
    """`map(function, items)`. Each worker is sent `function` once."""
    # loky starts fresh interpreters: a fork would inherit MindSpore's threads, and a spawn would rerun the script.
    import loky

    workers = min(loky.cpu_count(), most_workers)
    if workers < 2:
        yield from map(function, items)
        return
    # Starting a worker unblocks SIGINT, which a rank keeps from MindSpore.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, []) if sys.platform != "win32" else None
    pool = loky.ProcessPoolExecutor(workers, initializer=_start, initargs=(function,), timeout=_IDLE_SECONDS)
    pending: deque[Any] = deque()
    try:
        for item in items:
            pending.append(pool.submit(_call, item))
            if len(pending) > _PENDING_PER_WORKER * workers:
                yield pending.popleft().result()
        while pending:
            yield pending[0].result()
            pending.popleft()
    finally:
        pool.shutdown(kill_workers=bool(pending))
        if blocked:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    gc.set_threshold(_GC_OBJECTS)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.


def _call(item: Any) -> Any:
    return _function(item)
