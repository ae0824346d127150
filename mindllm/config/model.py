"""The `model`, `lora` and `generation` blocks."""

from typing import Any, Literal, get_args

from pydantic import Field, field_validator, model_validator

from mindllm import extensions
from mindllm.config.section import (
    BelowOne,
    Count,
    Factor,
    HubOrLocation,
    Location,
    NonNegative,
    Positive,
    Section,
    Whole,
)

Target = Literal["query", "key", "value", "output", "gate", "up", "down"]
TARGETS: tuple[Target, ...] = get_args(Target)
YARN_KEYS = ("beta_slow", "beta_fast", "attention_factor", "mscale", "mscale_all_dim")
_QKV = ("query", "key", "value")
_PEFT_NAMES = {  # of layers and tables, in the models of transformers
    **{f"{short}_proj": (name,) for short, name in zip(("q", "k", "v", "o", *TARGETS[4:]), TARGETS, strict=True)},
    **dict.fromkeys(("w_pack", "c_attn", "query_key_value"), _QKV),
    **dict.fromkeys(("all", "all-linear"), TARGETS),
    **dict.fromkeys(("c_fc", "dense_h_to_4h"), ("up",)),
    **dict.fromkeys(("embed_tokens", "wte", "word_embeddings"), ("embedding",)),
    **dict.fromkeys(("q_a_proj", "q_b_proj"), ("query",)),
    **dict.fromkeys(("kv_a_proj_with_mqa", "kv_b_proj"), ("key", "value")),
    "dense": ("output",),
    "dense_4h_to_h": ("down",),
    "lm_head": ("head",),
}


class RopeScaling(Section):
    kind: Literal["linear", "llama3", "yarn", "dynamic"]
    """`linear` stretches every wavelength, and the others only the long ones. `yarn` also sharpens the attention.
    `dynamic` acts on rows that are longer than `model.positions`, and the more the longer they are."""
    factor: Factor
    """By how much."""
    original_positions: Count = 8192
    """For `llama3` and `yarn`: the context that the model was first trained on."""
    low_frequency_factor: Positive = 1.0
    """For `llama3`: waves with fewer turns in that context are stretched fully."""
    high_frequency_factor: Positive = 4.0
    """For `llama3`: waves with more turns in that context are left alone."""
    beta_slow: Positive | None = None
    """For `yarn`: waves with fewer turns in that context are stretched fully. Default: 1."""
    beta_fast: Positive | None = None
    """For `yarn`: waves with more turns in that context are left alone. Default: 32."""
    attention_factor: Positive | None = None
    """For `yarn`: multiplies queries and keys. Default: 1 + ln(`factor`) / 10."""
    mscale: Positive | None = None
    """For `yarn`, as in DeepSeek's config.json: weighs that logarithm, if `mscale_all_dim` is given too."""
    mscale_all_dim: Positive | None = None
    """For `yarn`: the weight with which latent attention also scales what RoPE does not turn."""

    @model_validator(mode="after")
    def _has_only_its_own_keys(self) -> "RopeScaling":
        given = [key for key in YARN_KEYS if getattr(self, key)]
        if given and self.kind != "yarn":
            raise ValueError(f"`{given[0]}` is for the kind `yarn`; remove it")
        return self


class ModelConfig(Section):
    family: str | None = None
    """The model family. Optional when `weights` is given."""
    size: str | None = None
    """A published size of the family, which the other keys override."""
    weights: HubOrLocation | None = None
    """A Hugging Face id, `modelscope://owner/name`, a folder or a checkpoint. Supplies family, shape and tokenizer."""
    strategy: Location | None = None
    """For weights that MindFormers saved a rank at a time: its strategy file or folder. Default: beside them."""
    layers: Count | None = None
    """Decoder layers."""
    hidden: Count | None = None
    """Width of the hidden states."""
    heads: Count | None = None
    """Attention heads."""
    kv_heads: Count | None = None
    """Key and value heads. Default: the preset's if it has as many `heads`, else `heads`."""
    head_dim: Count | None = None
    """Width of a head. Default: the preset's if it has the same `hidden` and `heads`, else `hidden` / `heads`."""
    q_lora_rank: Whole | None = None
    """For latent attention: the width that queries are compressed to, or 0 for none. Default: the preset's."""
    kv_lora_rank: Count | None = None
    """For latent attention: the width that keys and values are compressed to. Default: the preset's."""
    rope_head_dim: Count | None = None
    """For latent attention: the width that RoPE turns, which a head has beside `head_dim`. Default: the preset's."""
    v_head_dim: Count | None = None
    """For latent attention: the width of a head's values. Default: the preset's."""
    sliding_window: Whole | None = None
    """A token sees this many tokens, itself included, or all with 0. Default: the preset's."""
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
    """The routed experts of a layer. Default: the preset's, else the family's."""
    top_k: Count | None = None
    """The experts that each token goes to. Default: the preset's, else the family's. `gpt_moe` has 1, and takes 2."""
    capacity_factor: Positive | None = None
    """For `gpt_moe`: an expert takes at most this many times its even share of a row's tokens. Default: 1."""
    balance_loss: NonNegative | None = None
    """Weight of each router's balance loss. Default: the family's, which is 0.01 for `gpt_moe`."""
    expert_ffn: Count | None = None
    """Width of a dropless expert. Default: the preset's, in proportion to `hidden`."""
    shared_experts: Whole | None = None
    """Further experts that take every token. Default: the preset's."""
    dense_layers: tuple[Whole, ...] | None = None
    """The layers, from 0, that have a dense feed-forward in place of dropless experts. Default: the preset's."""
    router_score: Literal["softmax", "sigmoid"] | None = None
    """What turns a router's logits into scores. Default: the family's."""
    normalize_top_k: bool | None = None
    """Divide the scores of a token's experts by their sum. Default: the preset's."""
    router_scale: Positive | None = None
    """Multiplies the routed experts' output. Default: the preset's."""
    expert_groups: Count | None = None
    """The experts form this many groups, ranked by their two best scores. Default: the preset's, with its `experts`."""
    top_groups: Count | None = None
    """The groups that a token chooses its experts from. Default: the preset's, with its `experts`."""
    bias_update_rate: NonNegative | None = None
    """The step by which a router's balancing bias moves toward even loads. Default: 0.001."""
    mtp_depth: int = Field(0, ge=0, le=8)
    """Multi-token prediction: how many further tokens each position is trained to predict."""
    mtp_loss: NonNegative = 0.1
    """Weight of the mean loss of those further tokens."""
    init_std: Positive | None = None
    """The standard deviation of fresh weights. Default: the family's, which is 0.02 but for CPM."""
    dropout: BelowOne = 0.0
    """Dropout on the embedding, the attention probabilities and both residual branches."""
    z_loss: NonNegative = 0.0
    """Weight of the max-z loss, the squared largest logit of each trained token."""

    @field_validator("family")
    @classmethod
    def _in_any_case(cls, name: str | None) -> str | None:
        return name and extensions.spelled("families", name)


class Lora(Section):
    """The shape of the adapters, which a checkpoint records."""

    rank: Count = 8
    """The width of each adapter."""
    alpha: Positive = 16.0
    """An adapter's output is scaled by `alpha / rank`."""
    dropout: BelowOne = 0.0
    """Dropout on an adapter's input."""
    targets: tuple[Target, ...] = Field(("query", "key", "value", "output"), min_length=1)
    """The linear layers that get an adapter: attention's four, and a dense or shared feed-forward's `gate`, `up`
    and `down`. `all` is every one, and transformers' names, such as `q_proj`, are understood."""
    modules_to_save: tuple[Literal["embedding", "head"], ...] = ()
    """Tables that are trained in full beside the adapters, and saved with them. New tokens need both."""

    @field_validator("targets", "modules_to_save", mode="before")
    @classmethod
    def _in_our_names(cls, names: Any) -> Any:
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
            return names
        return tuple(ours for name in names for ours in _PEFT_NAMES.get(name.lower(), [name.lower()]))

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class LoraConfig(Lora):
    weights: Location | None = None
    """An adapter to start from or to run with: a PEFT folder or a checkpoint. It supplies rank, alpha and targets."""


class GenerationConfig(Section):
    max_new_tokens: Count = 64
    """The longest reply. `--max-new-tokens` overrides it."""
    max_length: Count | None = None
    """A reply also ends once it and its prompt have this many tokens. `chat` takes no notice of it."""
    temperature: NonNegative | None = None
    """Divides the logits before sampling; 0 is greedy. Default: 1 with `top_k` or `top_p`, else 0."""
    top_k: Count | None = None
    """Sample from this many of the likeliest tokens."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Sample from the fewest likeliest tokens whose probabilities add up to this."""
    repetition_penalty: Positive = 1.0
    """Above 1, makes the tokens of the prompt and of the reply so far less likely."""
    stop_ids: tuple[Whole, ...] = ()
    """Token ids that end a reply, besides those of the tokenizer and the chat format."""
    add_start: bool = False
    """Put the tokenizer's start token before a prompt that is not in the chat format."""
    batch: Count = 8
    """Prompts that are continued at once."""

    def new_tokens(self, prompt_length: int) -> int:
        """The longest reply to a prompt of this length."""
        if self.max_length is None:
            return self.max_new_tokens
        return min(self.max_new_tokens, self.max_length - prompt_length)
