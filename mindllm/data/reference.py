"""The reference's log-probability of each reply of some preference pairs: their file, and the rows that carry them."""

from pathlib import Path

import numpy as np

from mindllm import storage
from mindllm.data.dataset import Dataset
from mindllm.data.types import PackedSequence
from mindllm.errors import UserError, brief

VERSION = 1


class WithReference(Dataset):
    def __init__(self, rows: Dataset, logps: np.ndarray) -> None:
        self.report, self.fingerprint, self.files = rows.report, rows.fingerprint, rows.files
        self.pad_id, self.most_samples = rows.pad_id, rows.most_samples
        self._rows, self._logps, self._starts = rows, logps, sample_starts(rows)

    def __getitem__(self, index: int) -> PackedSequence:
        return self._rows[index]._replace(reference_logps=self._logps[self._starts[index] : self._starts[index + 1]])

    def counts(self, indices: np.ndarray) -> np.ndarray:
        return self._rows.counts(indices)

    def target_ids(self) -> np.ndarray:
        return self._rows.target_ids()

    def order(self, places: np.ndarray, seed: int | None) -> np.ndarray:
        return self._rows.order(places, seed)


def sample_starts(rows: Dataset) -> np.ndarray:
    """How many samples come before each row of pairs, and then how many there are in all."""
    return np.append(0, 2 * rows.counts(np.arange(len(rows)))[:, 1].cumsum(dtype=np.int64))


def write_logps(path: Path, logps: np.ndarray) -> None:
    """Those of the first rows so far."""
    with storage.replacing(path) as file:
        np.savez(file, version=VERSION, logps=logps)


def read_logps(path: Path, starts: np.ndarray) -> np.ndarray:
    """None at all if the file is not there."""
    if not storage.fetch(path).is_file():
        return np.zeros(0, np.float32)
    name = storage.address(path)
    try:
        with np.load(path, allow_pickle=False) as file:
            version = file["version"].item()
            logps = file["logps"] if version == VERSION else None
    except Exception as error:  # A broken zip file or header can raise nearly anything.
        raise UserError(f"{name} is damaged ({brief(error)}). Delete it, and it is computed again.") from error
    if logps is None:
        raise UserError(f"{name} has format version {brief(version)}, and this mindllm reads up to {VERSION}. Upgrade.")
    if logps.dtype != np.float32 or logps.ndim != 1 or len(logps) not in starts or not np.isfinite(logps).all():
        raise UserError(f"{name} does not fit its rows. Delete it, and it is computed again.")
    return logps
