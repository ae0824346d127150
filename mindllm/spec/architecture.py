"""Every choice that the one decoder offers."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import ConfigDict, with_config
from pydantic_core import to_jsonable_python

from mindllm.config.model import Lora, RopeScaling

# Fields that stored weights leave to the config, and fields that an export does not record.
TRAINING_OPTIONS = ("dropout", "z_loss", "mtp_depth", "mtp_loss")
NOT_EXPORTED = ("dropout", "z_loss", "init_std", "capacity_factor", "balance_loss", "mtp_loss")


@with_config(ConfigDict(strict=True))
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
    head_dim: int | None = None  # unless it is hidden / heads
    qk_norm: bool = False  # of each head of the queries and the keys, before RoPE
    embedding_norm: bool = False
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    init_std: float | None = 0.02  # None is CPM's rule: the inverse root of a linear layer's outputs or a table's width
    dropout: float = 0.0
    z_loss: float = 0.0  # Baichuan2's max-z loss: this times the square of the largest logit
    experts: int = 0
    top_k: int = 1
    capacity_factor: float = 1.0
    balance_loss: float = 0.01
    mtp_depth: int = 0
    mtp_loss: float = 0.1
    lora: Lora | None = None

    def __post_init__(self) -> None:
        if self.head_dim and self.head_dim * self.heads == self.hidden:  # so that equal models compare equal
            object.__setattr__(self, "head_dim", None)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden // self.heads

    @property
    def expert_layers(self) -> range:
        """The layers whose feed-forward is a mixture of experts."""
        return range(1, self.layers if self.experts else 0, 2)

    @property
    def training_only_layers(self) -> str | None:
        """What inference and exports leave out, in words."""
        return "the modules of multi-token prediction" if self.mtp_depth else None

    def as_json(self) -> dict[str, Any]:
        return to_jsonable_python(self)

    def bare(self) -> "Architecture":
        """Without the tensors that only training adds."""
        return replace(self, lora=None, mtp_depth=0)

    @property
    def has_dropout(self) -> bool:
        return self.dropout > 0 or (self.lora is not None and self.lora.dropout > 0)
