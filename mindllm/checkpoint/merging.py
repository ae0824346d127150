"""Weights as inference and exports take them: an adapter merged in, and what only training uses left out."""

import logging
from dataclasses import dataclass

import numpy as np

from mindllm.checkpoint.arrays import Array, View
from mindllm.checkpoint.base import bare_architecture
from mindllm.checkpoint.weights import Weights
from mindllm.families.tensors import Region, logical_tensors

logger = logging.getLogger(__name__)


def for_inference(weights: Weights) -> Weights:
    lora, arch = weights.architecture.lora, bare_architecture(weights.architecture)
    tensors = {name: weights.tensors[name] for name in logical_tensors(arch)}
    if weights.architecture.mtp_depth:
        logger.info("Leaving out the modules of multi-token prediction, which only training uses.")
    if lora:
        logger.info("Merging the adapter, of rank %d and alpha %g, into its base.", lora.rank, lora.alpha)
        for linear in adapted_linears(weights):
            base, a, b = (weights.tensors[f"{linear}.{part}"] for part in ("weight", "lora_a", "lora_b"))
            tensors[f"{linear}.weight"] = _Merged(base, a, b, lora.scale)
    return Weights(architecture=arch, folder=weights.folder, tensors=tensors)


def adapted_linears(weights: Weights) -> list[str]:
    return [name.removesuffix(".lora_a") for name in weights.tensors if name.endswith(".lora_a")]


@dataclass(frozen=True)
class _Merged(View):
    """W + scale x BA. It stays in fp32, because 16 bits would round much of a small update away."""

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
