"""Samples to rows. They travel end to end in arrays, since a short document must cost little beside its tokenizing."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mindllm.config.data import DataConfig
from mindllm.data.types import IGNORE, Origin, PackedSequence, Sample, most_pairs
from mindllm.spec.execution import MAX_SAMPLES

WINDOW_ROWS = 1024  # Samples are packed this many rows' worth at a time, which bounds the memory.
_MOST_SAMPLES = MAX_SAMPLES - 1  # in a row, whose padding counts as one more


class Samples(NamedTuple):
    tokens: np.ndarray
    labels: np.ndarray  # shifted
    lengths: np.ndarray
    openers: np.ndarray  # for each sample, what the last token before it in a row may predict: its first, or nothing
    origins: np.ndarray  # an Origin for each

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Samples":
        tokens, labels, origins = zip(*samples, strict=True)
        shifted, openers = np.concatenate([each[1:] for each in labels]), np.array([each[0] for each in labels])
        return cls(np.concatenate(tokens), shifted, np.array(list(map(len, tokens))), openers, np.array(origins))

    @classmethod
    def joined(cls, batches: Sequence["Samples"]) -> "Samples":
        return cls._make(map(np.concatenate, zip(*batches, strict=True)))

    def take(self, chosen: np.ndarray) -> "Samples":
        lengths, starts = self.lengths[chosen], (self.lengths.cumsum() - self.lengths)[chosen]
        places = np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
        return Samples(self.tokens[places], self.labels[places], lengths, self.openers[chosen], self.origins[chosen])


def pieces(
    documents: Sequence[np.ndarray], file: int, records: Sequence[int], start_id: int | None, end_id: int, length: int
) -> Samples:
    """Documents with their starts and ends, cut to fit rows. Each piece predicts the first token of the next."""
    opening, closing = np.array([] if start_id is None else [start_id], np.int32), np.array([end_id], np.int32)
    tokens = np.concatenate([part for document in documents for part in (opening, document, closing)])
    sizes = np.array(list(map(len, documents))) + len(opening) + 1
    ends, labels = sizes.cumsum(), np.roll(tokens, -1)
    labels[ends - 1] = IGNORE
    if (is_alone := (sizes - 1) % length == 0).any():  # An end token would be a piece of its own, with no target.
        tokens, labels = (np.delete(values, ends[is_alone] - 1) for values in (tokens, labels))
        sizes -= is_alone
    counts = -(-sizes // length)
    earlier = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)  # pieces of the same document
    lengths = np.minimum(np.repeat(sizes, counts) - earlier * length, length)
    origins = np.tile(np.array(Origin(file, 0)), (len(lengths), 1))
    origins[:, 1] = np.repeat(records, counts)
    return Samples(tokens, labels, lengths, np.where(earlier, IGNORE, tokens[lengths.cumsum() - lengths]), origins)


def joined_pair(chosen: Sample, rejected: Sample) -> Sample:
    """One sample, so that packing cannot part them. Until `pack` does, its `question` is the chosen one's length."""
    tokens, labels = np.append(chosen.tokens, rejected.tokens), np.append(chosen.labels, rejected.labels[1:])
    return Sample(tokens, labels, chosen.origin._replace(question=len(chosen.tokens)))


def _split_pairs(row: PackedSequence) -> PackedSequence:
    origins = [Origin(*origin) for origin in row.origins]
    lengths = np.ravel([(it.question, length - it.question) for it, length in zip(origins, row.lengths, strict=True)])
    sides = [Origin(origin.file, origin.record, candidate=side) for origin in origins for side in range(2)]
    return row._replace(lengths=lengths, origins=sides)


def pack(batches: Iterable[Samples], data: DataConfig, *, are_pairs: bool = False) -> Iterator[PackedSequence]:
    """Rows of whole samples, none of which may be longer than a row. Their origins are an array, as they are stored."""
    most = most_pairs(data.seq_length) if are_pairs else _MOST_SAMPLES
    for window in _windows(batches, WINDOW_ROWS * data.seq_length):
        sizes = window.lengths.tolist()
        rows = best_fit(sizes, data.seq_length, most) if data.packing else [[index] for index in range(len(sizes))]
        tokens, labels, lengths, openers, origins = window.take(np.array(list(itertools.chain(*rows))))
        firsts, starts = [0, *itertools.accumulate(map(len, rows))], np.append(0, lengths.cumsum())
        if not data.eod_mask_loss:
            followers = np.setdiff1d(np.arange(len(lengths)), firsts)
            followers = followers[labels[starts[followers] - 1] == IGNORE]
            labels[starts[followers] - 1] = openers[followers]
        for first, last in itertools.pairwise(firsts):
            row = slice(starts[first], starts[last])
            packed = PackedSequence(tokens[row], labels[row], lengths[first:last], origins[first:last])  # type: ignore[arg-type]
            yield _split_pairs(packed) if are_pairs else packed


def best_fit(sizes: Sequence[int], capacity: int, most: int = _MOST_SAMPLES) -> list[list[int]]:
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
        if room > sizes[i] and len(groups[group]) < most:
            bisect.insort(spaces, (room - sizes[i], group))
    return sorted(map(sorted, groups))


def _windows(batches: Iterable[Samples], tokens: int) -> Iterator[Samples]:
    """Each ends with the sample that brings it to so many tokens."""
    held, size = list[Samples](), 0
    for batch in batches:
        while size + len(batch.tokens) >= tokens:
            count = batch.lengths.cumsum().searchsorted(tokens - size) + 1
            head, batch = map(batch.take, np.split(np.arange(len(batch.lengths)), [count]))
            yield Samples.joined([*held, head])
            held, size = [], 0
        held.append(batch)
        size += len(batch.tokens)
    if size:
        yield Samples.joined(held)
