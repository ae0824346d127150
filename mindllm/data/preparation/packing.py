"""Samples to rows."""

import bisect
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from mindllm.config.data import DataConfig
from mindllm.data.types import IGNORE, Origin, PackedSequence, Sample

WINDOW_ROWS = 1024  # Samples are packed this many rows' worth at a time, which bounds the memory.


def pieces(document: np.ndarray, start_id: int | None, end_id: int, origin: Origin, seq_length: int) -> list[Sample]:
    """A document with its start and end, cut to fit rows. Each piece predicts the first token of the next."""
    if not len(document):
        return []
    first = int(start_id is not None)
    ids = np.empty(first + len(document) + 2, np.int32)
    ids[0] = start_id or 0
    ids[first:-2], ids[-2], ids[-1] = document, end_id, IGNORE
    found = [Sample((labels := ids[: seq_length + 1])[:-1], labels, origin)]
    for start in range(seq_length, len(ids) - 2, seq_length):
        labels = ids[start : start + seq_length + 1]
        found.append(Sample(labels[:-1], np.append(np.int32(IGNORE), labels[1:]), origin))
    return found


def pack(samples: Iterable[Sample], data: DataConfig) -> Iterator[PackedSequence]:
    """Rows of whole samples, none of which may be longer than a row."""
    if not data.packing:
        yield from (_join([sample], data) for sample in samples)
        return
    for window in _windows(samples, WINDOW_ROWS * data.seq_length):
        for members in best_fit([len(sample.tokens) for sample in window], data.seq_length):
            yield _join([window[i] for i in members], data)


def best_fit(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Indices grouped by best-fit decreasing. Groups and their members are then put back in the order of `sizes`."""
    groups: list[list[int]] = []
    spaces: list[tuple[int, int]] = []  # (room, group), sorted
    for i in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        tightest = bisect.bisect_left(spaces, (sizes[i], 0))
        if tightest < len(spaces):
            room, group = spaces.pop(tightest)
        else:
            room, group = capacity, len(groups)
            groups.append([])
        groups[group].append(i)
        if room > sizes[i]:
            bisect.insort(spaces, (room - sizes[i], group))
    return sorted(map(sorted, groups))


def _windows(samples: Iterable[Sample], tokens: int) -> Iterator[list[Sample]]:
    window, size = [], 0
    for sample in samples:
        window.append(sample)
        size += len(sample.tokens)
        if size >= tokens:
            yield window
            window, size = [], 0
    yield window


def _join(samples: Sequence[Sample], data: DataConfig) -> PackedSequence:
    lengths = np.array([len(sample.tokens) for sample in samples], np.int32)
    labels = np.concatenate([sample.labels[1:] for sample in samples])
    if not data.eod_mask_loss:
        for end, following in zip(lengths.cumsum() - 1, samples[1:], strict=False):
            if labels[end] == IGNORE:
                labels[end] = following.labels[0]
    tokens = np.concatenate([sample.tokens for sample in samples])
    return PackedSequence(tokens, labels, lengths, [sample.origin for sample in samples])
