"""Rows to a batch, in plain NumPy. A run with no data gets random rows, with the irregularities of real ones."""

import functools
from collections.abc import Sequence

import numpy as np

from mindllm.config.data import DataConfig
from mindllm.config.schema import Config
from mindllm.data.types import IGNORE, Batch, PackedSequence, lengths_from_ends


def collate(rows: Sequence[PackedSequence], data: DataConfig, *, pad_id: int, divisor: int) -> Batch:
    """Pad rows to `data.seq_length` and add positions, segments, loss weights and, with `mask: tril`, the mask.

    `divisor` is `loss_divisor` of the global batch, of which `rows` may be a part. Boundaries and padding come from
    lengths, never from token values.
    """
    shape = (len(rows), data.seq_length)
    input_ids = np.full(shape, pad_id, np.int32)
    labels = np.full(shape, IGNORE, np.int32)
    position_ids = np.tile(np.arange(data.seq_length, dtype=np.int32), (len(rows), 1))
    segment_ids = np.zeros(shape, np.int32)
    shares = np.ones(shape, np.float32)
    for i, row in enumerate(rows):
        size, lengths = len(row.tokens), row.lengths
        input_ids[i, :size] = row.tokens
        labels[i, :size] = row.labels
        segment_ids[i, :size] = np.arange(1, len(lengths) + 1).repeat(lengths) if data.isolates_samples else 1
        if data.restarts_positions:
            position_ids[i, :size] -= (lengths.cumsum() - lengths).repeat(lengths)
            position_ids[i, size:] -= size
        if data.loss_average == "sample":
            targets = row.sample_targets()
            shares[i, :size] /= np.maximum(targets.repeat(lengths) if data.restarts_positions else targets.sum(), 1)
    loss_weights = shares * (labels != IGNORE) / np.float32(max(divisor, 1))
    mask = _attention_mask(segment_ids) if data.mask == "tril" else None
    return Batch(input_ids, position_ids, segment_ids, labels, loss_weights, mask)


def loss_divisor(counts: np.ndarray, data: DataConfig) -> int:
    """What the summed loss of some rows is divided by, given `PackedSequence.counts` of each."""
    targets, samples = counts.T
    if data.loss_average == "token":
        return int(targets.sum(dtype=np.int64))
    # A row whose positions run through is one sequence, as in Pai-Megatron-Patch.
    return int(samples.sum(dtype=np.int64)) if data.restarts_positions else np.count_nonzero(targets)


def _attention_mask(segment_ids: np.ndarray) -> np.ndarray:
    """`tril & (segment_q == segment_k)`, written block by block so that most of it is never touched."""
    rows, length = segment_ids.shape
    mask = np.zeros((rows, length, length), np.uint8)
    for row_mask, segments in zip(mask, segment_ids, strict=True):
        ends = [*(np.flatnonzero(segments[1:] != segments[:-1]) + 1).tolist(), length]
        for start, end in zip([0, *ends], ends, strict=False):
            row_mask[start:end, start:end] = _tril(length)[: end - start, : end - start]
    return mask


@functools.lru_cache(maxsize=1)
def _tril(length: int) -> np.ndarray:
    return np.tri(length, dtype=np.uint8)


def synthetic_batch(config: Config, vocab: int, *, step: int, dp_rank: int) -> Batch:
    """One rank's share of a global batch that depends only on the seed and the step."""
    random = np.random.default_rng([config.seed, step])
    data = config.data
    rows = [_row(random, vocab, data.seq_length, data.isolates_samples) for _ in range(config.train.global_batch)]
    divisor = loss_divisor(np.array([row.counts() for row in rows]), data)
    share = len(rows) // config.parallel.dp
    return collate(rows[dp_rank * share : (dp_rank + 1) * share], data, pad_id=0, divisor=divisor)


def _row(random: np.random.Generator, vocab: int, seq_length: int, packed: bool) -> PackedSequence:
    size = random.integers((seq_length + 1) // 2, seq_length + 1)
    tokens = random.integers(vocab, size=size + 1, dtype=np.int32)
    is_end = np.zeros(size, bool)
    if packed and size > 2:
        is_end[random.integers(1, size - 1, size=2)] = True
    untrained = is_end | (random.random(size) < random.uniform(0, 0.5))
    untrained[0] = False
    return PackedSequence(tokens[:-1], np.where(untrained, IGNORE, tokens[1:]), lengths_from_ends(is_end))
