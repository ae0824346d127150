"""Evaluation and generation."""

from mindllm.inference.evaluation import evaluate
from mindllm.inference.generation import generate

__all__ = ["evaluate", "generate"]
