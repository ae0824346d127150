"""The `checkpoint` block."""

from pydantic import PositiveInt

from mindllm.config.section import Section


class CheckpointConfig(Section):
    every: PositiveInt | None = None
    """Steps between checkpoints. The last step is always saved."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints to keep."""
