"""Rows to a batch, in plain NumPy. A run with no data gets random rows, with the irregularities of real ones."""

import functools
from collections.abc import Sequence

import numpy as np

from mindllm.config.data import DataConfig
from mindllm.config.schema import Config
from mindllm.data.types import IGNORE, Batch, Origin, PackedSequence, lengths_from_ends, most_pairs


def collate(rows: Sequence[PackedSequence], data: DataConfig, *, pad_id: int, divisor: int, pairs: int = 0) -> Batch:
    """Pad rows to `data.seq_length` and add positions, segments, loss weights and, with `mask: tril`, the mask.

    `divisor` is `loss_divisor` of the global batch, of which `rows` may be a part. With the number of its `pairs`, the
    batch has DPO's columns too. Boundaries and padding come from lengths, never from token values.
    """
    shape = (len(rows), data.seq_length)
    input_ids = np.full(shape, pad_id, np.int32)
    labels = np.full(shape, IGNORE, np.int32)
    position_ids = np.tile(np.arange(data.seq_length, dtype=np.int32), (len(rows), 1))
    segment_ids = np.zeros(shape, np.int32)
    shares = np.zeros(shape, np.float32)
    for i, row in enumerate(rows):
        size, lengths = len(row.tokens), row.lengths
        input_ids[i, :size] = row.tokens
        labels[i, :size] = row.labels
        shares[i, :size] = row.in_cross_entropy()
        segment_ids[i, :size] = np.arange(1, len(lengths) + 1).repeat(lengths) if data.isolates_samples else 1
        if data.restarts_positions:
            position_ids[i, :size] -= (lengths.cumsum() - lengths).repeat(lengths)
            position_ids[i, size:] -= size
        if data.loss_average == "sample":
            targets = row.sample_targets()
            shares[i, :size] /= np.maximum(targets.repeat(lengths) if data.restarts_positions else targets.sum(), 1)
    loss_weights = shares / np.float32(max(divisor, 1))
    mask = attention_mask(segment_ids) if data.mask == "tril" else None
    for_dpo = _pair_columns(rows, data.seq_length, pairs) if pairs else ()
    return Batch(input_ids, position_ids, segment_ids, labels, loss_weights, mask, *for_dpo)


def collate_share(rows: Sequence[PackedSequence], counts: np.ndarray, config: Config, *, pad_id: int) -> Batch:
    """A rank's rows of a step. `counts` are those of every row of the global batch."""
    pairs = int(counts[:, 1].sum(dtype=np.int64)) if config.dpo else 0
    return collate(rows, config.data, pad_id=pad_id, divisor=loss_divisor(counts, config.data), pairs=pairs)


def _pair_columns(rows: Sequence[PackedSequence], length: int, pairs: int) -> tuple[np.ndarray, np.ndarray]:
    weights, reference = (np.zeros((len(rows), size), np.float32) for size in (most_pairs(length), length))
    for i, row in enumerate(rows):
        assert row.reference_logps is not None
        weights[i, : len(row.lengths) // 2] = 1 / pairs
        reference[i, : len(row.tokens)] = (row.reference_logps / row.sample_targets()).repeat(row.lengths)
    return weights, reference


def loss_divisor(counts: np.ndarray, data: DataConfig) -> int:
    """What the summed loss of some rows is divided by, given `PackedSequence.counts` of each."""
    targets, samples = counts.T
    if data.loss_average == "token":
        return int(targets.sum(dtype=np.int64))
    # A row whose positions run through is one sequence, as in Pai-Megatron-Patch.
    return int(samples.sum(dtype=np.int64)) if data.restarts_positions else np.count_nonzero(targets)


def attention_mask(segment_ids: np.ndarray) -> np.ndarray:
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
    make_row, is_packed = (_row_of_pairs, data.packing) if config.dpo else (_row, data.isolates_samples)
    rows = [make_row(random, vocab, data.seq_length, is_packed) for _ in range(config.train.global_batch)]
    share, counts = len(rows) // config.parallel.dp, np.array([row.counts() for row in rows])
    return collate_share(rows[dp_rank * share : (dp_rank + 1) * share], counts, config, pad_id=0)


def _row(random: np.random.Generator, vocab: int, seq_length: int, packed: bool) -> PackedSequence:
    size = random.integers((seq_length + 1) // 2, seq_length + 1)
    tokens = random.integers(vocab, size=size + 1, dtype=np.int32)
    is_end = np.zeros(size, bool)
    if packed and size > 2:
        is_end[random.integers(1, size - 1, size=2)] = True
    untrained = is_end | (random.random(size) < random.uniform(0, 0.5))
    untrained[0] = False
    return PackedSequence(tokens[:-1], np.where(untrained, IGNORE, tokens[1:]), lengths_from_ends(is_end))


def _row_of_pairs(random: np.random.Generator, vocab: int, seq_length: int, packed: bool) -> PackedSequence:
    size = random.integers(max((seq_length + 1) // 2, 2), seq_length + 1)
    count = 2 * random.integers(1, min(size // 2, 2 if packed else 1) + 1)
    lengths = 1 + random.multinomial(size - count, np.full(count, 1 / count))
    tokens, labels = random.integers(vocab, size=(2, size), dtype=np.int32)
    is_prompt = np.concatenate([np.arange(length) < length // 3 for length in lengths])
    origins = [Origin(0, 0, candidate=index % 2) for index in range(count)]
    row = PackedSequence(tokens, np.where(is_prompt, IGNORE, labels), lengths, origins)
    return row._replace(reference_logps=random.normal(-np.log(vocab) * row.sample_targets()).astype(np.float32))
