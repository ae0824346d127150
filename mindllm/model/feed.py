"""The decoder's inputs and weights for one rank, in NumPy."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mindllm.config.schema import Config
from mindllm.data.batch import Batch
from mindllm.families.architecture import Architecture
from mindllm.families.placement import Shard, shards
from mindllm.families.tensors import WEIGHTS, TensorSource
from mindllm.parallel.world import World


class Inputs(NamedTuple):
    """Each array has one line for each micro-batch, with that micro-batch's rows end to end."""

    input_ids: np.ndarray
    position_ids: np.ndarray
    visibility: np.ndarray  # the attention mask, or the segment ids that the device derives it from
    keys: np.ndarray  # seed the dropout
    labels: np.ndarray
    weights: np.ndarray


def decoder_inputs(batch: Batch, micro_batches: int = 1, keys: np.ndarray | None = None) -> Inputs:
    visibility = batch.segment_ids if batch.attention_mask is None else batch.attention_mask
    keys = np.zeros_like(batch.input_ids) if keys is None else keys
    columns = (batch.input_ids, batch.position_ids, visibility, keys, batch.labels, batch.loss_weights)
    return Inputs(*(np.ascontiguousarray(column).reshape(micro_batches, -1) for column in columns))


def blank_inputs(config: Config, micro_batches: int) -> Inputs:
    """Zeros of the right shapes and types, to compile with."""
    shape = (micro_batches * config.micro_batch, config.data.seq_length)
    ids = np.zeros(shape, np.int32)
    mask = np.zeros((*shape, shape[1]), np.uint8) if config.data.mask == "tril" else None
    return decoder_inputs(Batch(ids, ids, ids, ids, np.zeros(shape, np.float32), mask), micro_batches)


def dropout_keys(seed: int, step: int, rows: range, length: int) -> np.ndarray:
    """An odd key for each token, from the seed, the step and the token's place in the global batch."""
    generators = (np.random.default_rng([seed, step, row]) for row in rows)
    return np.stack([random.integers(-(2**31), 2**31, length, np.int32) for random in generators]) | 1


def held_shards(config: Config, arch: Architecture, world: World) -> list[Shard]:
    return shards(arch, world.splits(config.parallel), world.rank if world.partitioned else 0)


def working_weights(
    config: Config, arch: Architecture, world: World, source: TensorSource
) -> Iterator[tuple[str, np.ndarray]]:
    """This rank's weights, one at a time, so that the host never holds the model."""
    return ((shard.spec.name, shard.read(source, WEIGHTS)) for shard in held_shards(config, arch, world))
