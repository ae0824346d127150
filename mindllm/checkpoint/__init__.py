"""Weights on disk: our own checkpoints, and import and export of other formats."""

from mindllm.checkpoint.initial import InitialWeights

__all__ = ["InitialWeights"]
