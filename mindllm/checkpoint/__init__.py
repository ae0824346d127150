"""Weights on disk: our own checkpoints, and import and export of other formats."""

from mindllm.checkpoint.history import latest_checkpoint
from mindllm.checkpoint.native import Checkpoint, open_checkpoint, write_manifest, write_part
from mindllm.checkpoint.resolve import open_weights, recorded_run, stored_architecture
from mindllm.checkpoint.saver import Saver
from mindllm.checkpoint.start import InitialState, InitialWeights, OpenModel, open_start, start_architecture
from mindllm.checkpoint.transforms import adapt, for_inference
from mindllm.formats.arrays import DamagedFile
from mindllm.formats.weights import Base, Weights
