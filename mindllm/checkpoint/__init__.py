"""Weights on disk: our own checkpoints, and import and export of other formats."""

from mindllm.checkpoint.adaptation import adapt
from mindllm.checkpoint.arrays import DamagedFile
from mindllm.checkpoint.history import latest_checkpoint
from mindllm.checkpoint.initial import InitialWeights
from mindllm.checkpoint.native import Checkpoint, open_checkpoint, write_manifest, write_part
from mindllm.checkpoint.opening import open_weights, peek_architecture
from mindllm.checkpoint.saver import Saver
from mindllm.checkpoint.weights import Weights

__all__ = [
    "Checkpoint",
    "DamagedFile",
    "InitialWeights",
    "Saver",
    "Weights",
    "adapt",
    "latest_checkpoint",
    "open_checkpoint",
    "open_weights",
    "peek_architecture",
    "write_manifest",
    "write_part",
]
