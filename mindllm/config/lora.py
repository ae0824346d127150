"""The `lora` block."""

from typing import Literal

from pydantic import Field

from mindllm.config.section import Section
from mindllm.config.values import BelowOne, Count, Location, Positive

Target = Literal["query", "key", "value", "output", "gate", "up", "down"]


class Lora(Section):
    """The shape of the adapters, which a checkpoint records."""

    rank: Count = 8
    """The width of each adapter."""
    alpha: Positive = 16.0
    """An adapter's output is scaled by `alpha / rank`."""
    dropout: BelowOne = 0.0
    """Dropout on an adapter's input."""
    targets: tuple[Target, ...] = Field(("query", "key", "value", "output"), min_length=1)
    """The linear layers that get an adapter: attention's four, and the dense feed-forward's `gate`, `up` and `down`."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class LoraConfig(Lora):
    weights: Location | None = None
    """An adapter to start from or to run with: a PEFT folder or a checkpoint. It supplies rank, alpha and targets."""
