"""The `checkpoint` block."""

from typing import Literal

from mindllm.config.section import Section
from mindllm.config.values import Count


class CheckpointConfig(Section):
    every: Count | Literal["epoch"] | None = None
    """Steps between checkpoints, or `epoch`. The last step is always saved."""
    keep: Count = 2
    """How many of the newest checkpoints to keep."""
    keep_every: Count | None = None
    """A checkpoint is also saved at each multiple of this step, and kept for good."""
    resume: Literal["latest", "never"] | Count = "latest"
    """Where `train` continues: at the newest sound checkpoint, nowhere, or at this step. Later ones are moved aside."""
    allow_changes: bool = False
    """Resume although settings or data differ from the checkpoint's."""
