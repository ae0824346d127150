"""Changes to stored weights, made as they are read: a larger vocabulary, a plain head, a merged adapter, a type."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np

from mindllm.config.model import ModelConfig
from mindllm.formats.arrays import Array, ShardedArray, View, row_blocks, shape_of, whole
from mindllm.formats.weights import Weights
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import decoder_spec, logical_tensors
from mindllm.spec.params import Region

logger = logging.getLogger(__name__)


def adapted_architecture(stored: Architecture, model: ModelConfig) -> Architecture:
    head = "plain" if (stored.head, model.head) == ("normalized", "plain") else stored.head
    return replace(stored, vocab=max(stored.vocab, model.vocab or 0), head=head)


def adapt(weights: Weights, model: ModelConfig) -> Weights:
    """The weights alone, with no optimizer state."""
    stored, arch = weights.architecture, adapted_architecture(weights.architecture, model)
    tensors = dict(weights.tensors)
    if arch.head != stored.head:
        logger.debug("Folding the head's normalisation into its weights.")
        tensors["head.weight"] = _UnitRows(tensors["head.weight"])
    if arch.vocab != stored.vocab:
        logger.info("Growing the vocabulary from %d to %d; new rows start from the mean.", stored.vocab, arch.vocab)
        for spec in logical_tensors(arch).values():
            if spec.axes[0] == "vocab":
                old, new = tensors[spec.name], (slice(stored.vocab, arch.vocab), *spec.whole[1:])
                tiles = [(whole(old.shape), old), (new, _MeanRows(old))]
                tensors[spec.name] = ShardedArray(spec.shape, tiles)
    return Weights(architecture=arch, folder=weights.folder, tensors=tensors, base=weights.base)


class _MeanRows(View):
    """Every row is the mean of the source's rows, however many are asked for."""

    def read(self, region: Region) -> np.ndarray:
        return np.tile(self._mean[region[1]], (shape_of(region)[0], 1))

    @cached_property
    def _mean(self) -> np.ndarray:
        sums = [self.source.read(block).astype(np.float64).sum(axis=0) for block in row_blocks(self.shape)]
        return np.asarray(np.sum(sums, axis=0) / self.shape[0], self.dtype)


class _UnitRows(View):
    dtype = np.dtype(np.float32)

    def read(self, region: Region) -> np.ndarray:
        rows = self.source.read((region[0], slice(0, self.shape[1]))).astype(np.float32, copy=False)
        rows /= np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1e-12)[:, None]
        return rows[:, region[1]]


def for_inference(weights: Weights) -> Weights:
    if left_out := weights.architecture.training_only_layers:
        logger.info("Leaving out %s, which only training uses.", left_out)
    return merged(replace(weights, architecture=replace(weights.architecture, mtp_depth=0)))


def merged(weights: Weights) -> Weights:
    """With any adapter merged into its base."""
    lora, arch = weights.architecture.lora, replace(weights.architecture, lora=None)
    tensors = {name: weights.tensors[name] for name in logical_tensors(arch)}
    if lora:
        logger.info("Merging the adapter, of rank %d and alpha %g, into its base.", lora.rank, lora.alpha)
        for linear in adapted_linears(weights, arch):
            base, a, b = (weights.tensors[f"{linear}.{part}"] for part in ("weight", "lora_a", "lora_b"))
            tensors[f"{linear}.weight"] = _Merged(base, a, b, lora.scale)
    return Weights(architecture=arch, folder=weights.folder, tensors=tensors)


def fold_router_scale(weights: Weights) -> Weights:
    """The same model with a scale of 1, for a config.json that has no key for it."""
    arch = weights.architecture
    logger.info("Folding the router's scale of %g into the experts' weights.", arch.router_scale)
    downs = (name for name in weights.tensors if fnmatchcase(name, "*.experts.*.down.weight"))
    tensors = {**weights.tensors, **{name: _Times(weights.tensors[name], arch.router_scale) for name in downs}}
    return replace(weights, architecture=replace(arch, router_scale=1.0), tensors=tensors)


@dataclass(frozen=True)
class _Times(View):
    factor: float

    def read(self, region: Region) -> np.ndarray:
        return (self.source.read(region).astype(np.float32) * np.float32(self.factor)).astype(self.dtype)


def adapted_linears(weights: Weights, within: Architecture) -> list[str]:
    kept = logical_tensors(within)
    linears = (name.removesuffix(".lora_a") for name in weights.tensors if name.endswith(".lora_a"))
    return [linear for linear in linears if f"{linear}.weight" in kept]


def main_dtype(weights: Weights) -> np.dtype:
    """That of most numbers in the layers' matrices. Some files keep their norms or tables wider."""
    sizes: Counter[np.dtype] = Counter()
    for name, spec in logical_tensors(weights.architecture.bare()).items():
        sizes[weights.tensors[name].dtype] += spec.size * (spec.role == "matrix")
    return sizes.most_common(1)[0][0]


def in_stored_dtype(weights: Weights, stored: Weights) -> Weights:
    """What was computed from the `stored` weights, or trained beside them, takes their type."""
    dtype, trained = main_dtype(stored), decoder_spec(stored.architecture).modules_to_save
    changed = {
        name: _Cast(array, dtype)
        for name, array in weights.tensors.items()
        if array.dtype != dtype and (name in trained or array.dtype != stored.tensors[name].dtype)
    }
    return replace(weights, tensors={**weights.tensors, **changed}) if changed else weights


@dataclass(frozen=True)
class _Cast(View):
    to: np.dtype

    @property
    def dtype(self) -> np.dtype:
        return self.to

    def read(self, region: Region) -> np.ndarray:
        return self.source.read(region).astype(self.to)


@dataclass(frozen=True)
class _Merged(View):
    """W + scale x BA. In fp32, because 16 bits would round much of a small update away."""

    a: Array
    b: Array
    scale: float

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def read(self, region: Region) -> np.ndarray:
        rank = slice(0, self.a.shape[0])
        values = (np.float32(self.scale) * self.b.read((region[0], rank))) @ self.a.read((rank, region[1]))
        values += self.source.read(region).astype(np.float32, copy=False)
        return values
