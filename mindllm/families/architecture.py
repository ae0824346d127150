"""Every choice that the one decoder offers."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    kind: Literal["linear", "llama3"]
    factor: float
    # llama3 stretches only the wavelengths that are long beside the context which the model was first trained on.
    original_positions: int = 8192
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: str
    vocab: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    ffn: int
    positions: int
    position_scheme: Literal["learned", "rope", "alibi"]
    norm: Literal["layer", "rms"]
    norm_eps: float
    activation: Literal["gelu", "swiglu"]  # GELU in its tanh form
    bias: bool  # on every linear layer but the head
    head: Literal["tied", "plain", "normalized"]
    qkv_bias: bool = False  # on query, key and value alone
    embedding_norm: bool = False
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    init_std: float | None = 0.02  # None is CPM's rule: the inverse root of a linear layer's outputs or a table's width
    dropout: float = 0.0
    z_loss: float = 0.0

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads
