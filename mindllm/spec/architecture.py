"""Every choice that the one decoder offers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import ConfigDict, with_config
from pydantic_core import to_jsonable_python

from mindllm.config.model import Lora, RopeScaling

MAX_LAYERS = 512
# Fields that stored weights leave to the config, and fields that an export does not record.
TRAINING_OPTIONS = ("dropout", "z_loss", "mtp_depth", "mtp_loss")
NOT_EXPORTED = ("dropout", "z_loss", "init_std", "capacity_factor", "balance_loss", "bias_update_rate", "mtp_loss")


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
    output_bias: bool = False  # on attention's output
    head_dim: int | None = None  # unless it is hidden / heads
    sliding_window: int = 0
    full_attention_layers: int = 0  # the first ones, which have no window
    # Latent attention, if `kv_lora_rank` is given. RoPE then turns only the `rope_head_dim` beside `head_dim`.
    q_lora_rank: int = 0
    kv_lora_rank: int = 0
    rope_head_dim: int = 0
    v_head_dim: int = 0
    rope_interleave: bool = False  # a pair is two neighbours, and not one from each half
    qk_norm: bool = False  # of each head of the queries and the keys, before RoPE
    embedding_norm: bool = False
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    rope_fraction: float = 1.0  # of a head, from its start
    init_std: float | None = 0.02  # None is CPM's rule: the inverse root of a linear layer's outputs or a table's width
    dropout: float = 0.0
    z_loss: float = 0.0  # Baichuan2's max-z loss: this times the square of the largest logit
    experts: int = 0
    top_k: int = 1
    capacity_factor: float = 1.0
    balance_loss: float = 0.01
    # Dropless experts, if `expert_ffn` is given.
    expert_ffn: int = 0
    shared_experts: int = 0
    dense_layers: tuple[int, ...] = ()
    router_score: Literal["softmax", "sigmoid"] = "softmax"
    normalize_top_k: bool = True
    router_scale: float = 1.0
    expert_groups: int = 1
    top_groups: int = 1
    router_bias: bool = False  # DeepSeek's balancing bias
    bias_update_rate: float = 0.001
    mtp_depth: int = 0
    mtp_loss: float = 0.1
    lora: Lora | None = None

    def __post_init__(self) -> None:
        """So that equal models compare equal."""
        if self.head_dim and self.head_dim * self.heads == self.hidden:
            object.__setattr__(self, "head_dim", None)
        if not self.sliding_window or self.full_attention_layers >= self.layers:
            object.__setattr__(self, "sliding_window", 0)
            object.__setattr__(self, "full_attention_layers", 0)
        object.__setattr__(self, "dense_layers", tuple(sorted({i for i in self.dense_layers if i < self.layers})))

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden // self.heads

    @property
    def rope_size(self) -> int:
        """How much of a head RoPE turns."""
        return self.rope_head_dim or int(self.head_size * self.rope_fraction)

    @property
    def context(self) -> int:
        """The most tokens in a row. Dynamic scaling starts where `positions` ends."""
        scaling = self.rope_scaling
        return int(self.positions * scaling.factor) if scaling and scaling.kind == "dynamic" else self.positions

    @property
    def is_dropless(self) -> bool:
        return self.expert_ffn > 0

    @property
    def expert_layers(self) -> Sequence[int]:
        """The layers whose feed-forward is a mixture of experts."""
        if self.is_dropless:
            return sorted(set(range(self.layers)) - set(self.dense_layers))
        return range(1, self.layers if self.experts else 0, 2)

    @property
    def training_only_layers(self) -> str | None:
        """What inference leaves out, in words."""
        return "the modules of multi-token prediction" if self.mtp_depth else None

    def as_json(self) -> dict[str, Any]:
        return to_jsonable_python(self)

    def bare(self) -> "Architecture":
        """Without the tensors that only training adds."""
        return replace(self, lora=None, mtp_depth=0)

    @property
    def has_dropout(self) -> bool:
        return self.dropout > 0 or (self.lora is not None and self.lora.dropout > 0)
