"""Data sets as the loader sees them: numbered rows, wherever they are stored, and the order in which a run reads them.

The row at any place of a run can be computed alone, so a resume seeks at no cost.
"""

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from mindllm.data.types import IGNORE, PackedSequence, Report

BLEND_PERIOD = 100_000
_ROUNDS = 6


class Dataset(ABC):
    report: Report
    fingerprint: str  # of the contents, whatever the paths and dates of the files
    files: Sequence[str]  # what the `file` of each origin indexes
    pad_id: int
    most_samples: int  # with a target, in any one row

    def __len__(self) -> int:
        return self.report.rows

    @property
    def targets(self) -> int:
        return self.report.targets

    @abstractmethod
    def __getitem__(self, index: int) -> PackedSequence: ...

    @abstractmethod
    def counts(self, indices: np.ndarray) -> np.ndarray:
        """`PackedSequence.counts` of each of these rows, without reading them."""

    @abstractmethod
    def target_ids(self) -> np.ndarray:
        """Every token that is a target somewhere."""

    def order(self, places: np.ndarray, seed: int | None) -> np.ndarray:
        """The rows at these places of an endless run; unshuffled without a seed."""
        return places % len(self) if seed is None else shuffled(places, len(self), seed)


class StoredDataset(Dataset):
    """The rows that `read` fetches from one set of files."""

    def __init__(
        self,
        read: Callable[[int], PackedSequence],
        counts: np.ndarray,
        report: Report,
        fingerprint: str,
        files: Sequence[str],
        pad_id: int,
        target_ids: Sequence[int] | None = None,
    ) -> None:
        self._read, self._counts, self._target_ids = read, counts, target_ids
        self.report, self.fingerprint, self.files, self.pad_id = report, fingerprint, files, pad_id
        self.most_samples = int(counts[:, 1].max(initial=0))

    def __getitem__(self, index: int) -> PackedSequence:
        if not 0 <= index < len(self):
            raise IndexError(index)
        return self._read(int(index))

    def counts(self, indices: np.ndarray) -> np.ndarray:
        return self._counts[indices]

    def target_ids(self) -> np.ndarray:
        if self._target_ids is None:  # Format 1 does not record them.
            self._target_ids = list(
                {id_ for index in range(len(self)) for id_ in self[index].labels.tolist()} - {IGNORE}
            )
        return np.array(self._target_ids, np.int64)


class BlendedDataset(Dataset):
    """Several data sets end to end. With weights, a run draws on each at its own pace and in its own epochs."""

    def __init__(self, parts: Sequence[Dataset], weights: tuple[float, ...] | None = None) -> None:
        self.parts, self.weights = parts, weights
        self.report = Report.total(part.report for part in parts)
        self.files = [file for part in parts for file in part.files]
        self.pad_id, self.most_samples = parts[0].pad_id, max(part.most_samples for part in parts)
        contents = [part.fingerprint for part in parts], weights and [weight / sum(weights) for weight in weights]
        self.fingerprint = hashlib.sha256(repr(contents).encode()).hexdigest()[:16]
        self._first_rows = np.cumsum([0, *map(len, parts[:-1])])
        self._first_files = np.cumsum([0, *(len(part.files) for part in parts[:-1])]).tolist()

    def __getitem__(self, index: int) -> PackedSequence:
        part = int(self._first_rows.searchsorted(index, "right")) - 1
        row = self.parts[part][index - self._first_rows[part]]
        return row._replace(origins=[o._replace(file=o.file + self._first_files[part]) for o in row.origins])

    def counts(self, indices: np.ndarray) -> np.ndarray:
        parts = self._first_rows.searchsorted(indices, "right") - 1
        counts = np.zeros((len(indices), 2), np.int32)
        for part in np.unique(parts):
            counts[parts == part] = self.parts[part].counts(indices[parts == part] - self._first_rows[part])
        return counts

    def target_ids(self) -> np.ndarray:
        return np.unique(np.concatenate([part.target_ids() for part in self.parts]))

    def order(self, places: np.ndarray, seed: int | None) -> np.ndarray:
        if self.weights is None:
            return super().order(places, seed)
        parts, taken = blended(places, self.weights)
        indices = self._first_rows[parts]
        for part in np.unique(parts).tolist():
            own_seed = None if seed is None else seed + (part << 32)
            indices[parts == part] += self.parts[part].order(taken[parts == part], own_seed)
        return indices


def join(parts: Sequence[Dataset], weights: tuple[float, ...] | None = None) -> Dataset:
    return parts[0] if len(parts) == 1 else BlendedDataset(parts, weights)


def shuffled(places: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The rows at `places` in an endless run of epochs, each a different permutation of `size` rows.

    The permutation is a Feistel network over the next power of four, repeated until it lands below `size`.
    """
    epochs, rows = np.divmod(places.astype(np.uint64), np.uint64(size))
    keys = _mix(_mix(np.full(1, seed % 2**64, np.uint64)) + epochs)
    half = np.uint64(max(3, ((size - 1).bit_length() + 1) // 2))
    low = (np.uint64(1) << half) - np.uint64(1)
    moving = np.arange(len(rows))
    while len(moving):
        left, right, key = rows[moving] >> half, rows[moving] & low, keys[moving]
        for _ in range(_ROUNDS):
            key = _mix(key)
            left, right = right, left ^ (_mix(right + key) & low)
        rows[moving] = left << half | right
        moving = moving[rows[moving] >= size]
    return rows.astype(np.int64)


def blended(places: np.ndarray, weights: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The source that fills each place, and how many rows it has given before."""
    sources, earlier, totals = _blend_period(weights)
    periods, within = np.divmod(places, BLEND_PERIOD)
    return sources[within], periods * totals[sources[within]] + earlier[within]


@functools.lru_cache(maxsize=1)
def _blend_period(weights: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Megatron's rule: each place goes to the source that is furthest behind its share."""
    shares = np.array(weights) / sum(weights)
    sources, earlier = np.zeros((2, BLEND_PERIOD), np.int64)
    taken = np.zeros(len(weights))
    for place in range(BLEND_PERIOD):
        sources[place] = source = (shares * max(place, 1) - taken).argmax()
        earlier[place] = taken[source]
        taken[source] += 1
    return sources, earlier, taken.astype(np.int64)


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64. NumPy's generators do not promise the same stream in every release."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
