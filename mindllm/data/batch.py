"""The one batch that every data format becomes."""

from typing import NamedTuple

import numpy as np


class Batch(NamedTuple):
    """One data-parallel rank's rows of one optimizer step. Arrays are [rows, seq_length] unless noted."""

    input_ids: np.ndarray  # int32
    position_ids: np.ndarray  # int32
    segment_ids: np.ndarray  # int32; 0 is padding, and tokens attend only within their segment
    labels: np.ndarray  # int32, already shifted; -100 where there is no target
    loss_weights: np.ndarray  # float32; they sum to 1 over the global batch
    attention_mask: np.ndarray | None = None  # uint8 [rows, seq_length, seq_length]; 1 = may attend
