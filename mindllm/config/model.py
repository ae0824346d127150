"""The `model` block."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from mindllm.config.section import Section


class ModelConfig(Section):
    family: str | None = None
    """The model family. Optional when `weights` is given."""
    size: str | None = None
    """A published size of the family, which the other keys override."""
    weights: str | None = None
    """A hub id, a folder or a checkpoint. It supplies family, shape and tokenizer."""
    layers: PositiveInt | None = None
    """Decoder layers."""
    hidden: PositiveInt | None = None
    """Width of the residual stream."""
    heads: PositiveInt | None = None
    """Attention heads."""
    kv_heads: PositiveInt | None = None
    """Key and value heads. Default: `heads`."""
    ffn: PositiveInt | None = None
    """Width of the feed-forward layer. Default: the family's ratio to `hidden`."""
    vocab: PositiveInt | None = None
    """Rows of the embedding. Default: the preset's, else the tokenizer's."""
    positions: PositiveInt | None = None
    """The longest context. Default: as the family's smallest preset."""
    position_scheme: Literal["learned", "rope", "alibi"] | None = None
    """Default: the preset's, else the family's."""
    head: Literal["tied", "plain", "normalized"] | None = None
    """The output layer; `normalized` is Baichuan2's NormHead. Default: the family's."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the embedding, the attention probabilities and both residual branches."""
    z_loss: NonNegativeFloat = 0.0
    """Weight of the max-z loss, the squared largest logit of each trained token."""
