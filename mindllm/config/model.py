"""The `model` block."""

from typing import Literal

from pydantic import Field

from mindllm.config.section import Section
from mindllm.config.values import BelowOne, Count, Factor, Location, NonNegative, Positive


class RopeScaling(Section):
    kind: Literal["linear", "llama3"]
    """`linear` stretches every wavelength, and `llama3` only the long ones."""
    factor: Factor
    """By how much."""
    original_positions: Count = 8192
    """For `llama3`: the context that the model was first trained on."""
    low_frequency_factor: Positive = 1.0
    """For `llama3`: waves with fewer turns in that context are stretched fully."""
    high_frequency_factor: Positive = 4.0
    """For `llama3`: waves with more turns in that context are left alone."""


class ModelConfig(Section):
    family: str | None = None
    """The model family. Optional when `weights` is given."""
    size: str | None = None
    """A published size of the family, which the other keys override."""
    weights: Location | None = None
    """A hub id, a folder or a checkpoint. It supplies family, shape and tokenizer."""
    strategy: Location | None = None
    """For weights that MindFormers saved a rank at a time: its strategy file or folder. Default: beside them."""
    layers: Count | None = None
    """Decoder layers."""
    hidden: Count | None = None
    """Width of the hidden states."""
    heads: Count | None = None
    """Attention heads."""
    kv_heads: Count | None = None
    """Key and value heads. Default: `heads`."""
    ffn: Count | None = None
    """Width of the feed-forward layer. Default: the family's ratio to `hidden`."""
    vocab: Count | None = None
    """Rows of the embedding. Default: the preset's, else the tokenizer's."""
    positions: Count | None = None
    """The longest context. Default: as the family's smallest preset."""
    position_scheme: Literal["learned", "rope", "alibi"] | None = None
    """Default: the preset's, else the family's."""
    head: Literal["tied", "plain", "normalized"] | None = None
    """The output layer; `normalized` is Baichuan2's NormHead. Default: the family's."""
    norm_eps: Positive | None = None
    """The epsilon of every norm. Default: the preset's, else the family's."""
    rope_theta: Positive | None = None
    """The base of RoPE's wavelengths. Default: the preset's, else the family's."""
    rope_scaling: RopeScaling | None = None
    """Stretches RoPE to a longer context. Default: the preset's."""
    experts: Count | None = Field(None, ge=2)
    """For `gpt_moe`: the experts in every second layer. Default: the preset's, else 4."""
    top_k: int | None = Field(None, ge=1, le=2)
    """The experts that each token goes to. Default: 1."""
    capacity_factor: Positive | None = None
    """An expert takes at most this many times its even share of a row's tokens. Default: 1."""
    balance_loss: NonNegative | None = None
    """Weight of each router's balance loss. Default: 0.01."""
    mtp_depth: int = Field(0, ge=0, le=8)
    """Multi-token prediction: how many further tokens each position is trained to predict."""
    mtp_loss: NonNegative = 0.1
    """Weight of the mean loss of those further tokens."""
    dropout: BelowOne = 0.0
    """Dropout on the embedding, the attention probabilities and both residual branches."""
    z_loss: NonNegative = 0.0
    """Weight of the max-z loss, the squared largest logit of each trained token."""
