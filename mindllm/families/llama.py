"""Llama: RMSNorm, SwiGLU, RoPE and grouped keys and values."""

from dataclasses import replace
from typing import Any

from mindllm.config.model import YARN_KEYS, RopeScaling
from mindllm.errors import UserError
from mindllm.families import baichuan
from mindllm.families.family import Family, HfConfig, fp8_block, positive, require
from mindllm.families.naming import Naming, linear
from mindllm.spec.architecture import Architecture

LLAMA2_7B = replace(baichuan.SEVEN_B, family="llama", vocab=32000, norm_eps=1e-5)
LLAMA3_8B = replace(
    LLAMA2_7B,
    vocab=128256,
    kv_heads=8,
    ffn=14336,
    positions=131072,
    rope_theta=500000.0,
    rope_scaling=RopeScaling(kind="llama3", factor=8.0),
)
_LLAMA3_SMALL = replace(LLAMA3_8B, ffn=8192, head="tied", rope_scaling=RopeScaling(kind="llama3", factor=32.0))

# The settings of each kind of RoPE: their names in config.json, and in RopeScaling.
_ROPE_KEYS: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {"factor": "factor"},
    "dynamic": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "original_max_position_embeddings": "original_positions",
        "low_freq_factor": "low_frequency_factor",
        "high_freq_factor": "high_frequency_factor",
    },
    "yarn": {"factor": "factor", "original_max_position_embeddings": "original_positions"},
}


HF_DEFAULTS = {  # transformers', for keys that a config.json leaves out
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


def shape_from_hf(config: HfConfig, has_partial_rope: bool = False) -> dict[str, Any]:
    """What the configs of Llama and its close relatives share."""
    require(config, "hidden_act", "silu", "swish")
    require(config, "rope_interleaved", False)
    fp8_block(config)
    hidden, heads = positive(config, "hidden_size"), positive(config, "num_attention_heads")
    return _rope_from_hf(config, has_partial_rope) | {
        "vocab": config["vocab_size"],
        "hidden": hidden,
        "layers": config["num_hidden_layers"],
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads") or heads,
        "head_dim": None if config.get("head_dim") is None else positive(config, "head_dim"),
        "ffn": config["intermediate_size"],
        "positions": config["max_position_embeddings"],
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "head": "tied" if config.get("tie_word_embeddings") else "plain",
    }


def shape_to_hf(arch: Architecture) -> dict[str, Any]:
    """RoPE is written as transformers 4 has it, which 5 reads too. DeepSeek's own code reads `type`."""
    scaling = arch.rope_scaling
    settings = {key: getattr(scaling, field) for key, field in _ROPE_KEYS[scaling.kind].items()} if scaling else {}
    settings |= scaling.model_dump(include=set(YARN_KEYS), exclude_none=True) if scaling else {}
    return {
        "vocab_size": arch.vocab,
        "hidden_size": arch.hidden,
        "num_hidden_layers": arch.layers,
        "num_attention_heads": arch.heads,
        "num_key_value_heads": arch.kv_heads,
        "head_dim": arch.head_size,
        "intermediate_size": arch.ffn,
        "max_position_embeddings": arch.positions,
        "hidden_act": "silu",
        "rms_norm_eps": arch.norm_eps,
        "tie_word_embeddings": arch.head == "tied",
        "rope_theta": arch.rope_theta,
        "rope_scaling": {"rope_type": scaling.kind, "type": scaling.kind, **settings} if scaling else None,
    }


def _rope_from_hf(config: HfConfig, is_partial: bool) -> dict[str, Any]:
    rope = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = rope.setdefault("rope_type", rope.get("type", "default"))
    if kind == "longrope":
        block = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        raise UserError(
            f"mindllm has no RoPE scaling of the kind {kind!r} yet. Remove `{block}`, but keep any `rope_theta` "
            "that it holds. The model then has only the context that it was first trained on, so put the block back "
            "in an export."
        )
    require(rope, "rope_type", *_ROPE_KEYS)
    if not is_partial:
        require(rope, "partial_rotary_factor", 1)
    keys = _ROPE_KEYS[kind]
    if kind == "yarn":
        rope = {key: value for key, value in rope.items() if value is not None and (key, value) != ("truncate", True)}
        rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
        rope = {key: value for key, value in rope.items() if value or key not in YARN_KEYS}  # 0 means the default
        keys = keys | {key: key for key in YARN_KEYS if key in rope}
    if unknown := rope.keys() - {"rope_type", "type", "rope_theta", "partial_rotary_factor", *keys}:
        raise ValueError(f"`{min(unknown)}` is not supported with the `rope_type` {kind!r}")
    theta = positive({"rope_theta": 10000.0} | rope, "rope_theta")
    settings = {field: positive(rope, key) for key, field in keys.items()}
    scaling, fraction = RopeScaling(kind=kind, **settings) if settings else None, rope.get("partial_rotary_factor", 1.0)
    return {"rope_theta": theta, "rope_scaling": scaling, "rope_fraction": fraction}


def from_hf(config: HfConfig) -> dict[str, Any]:
    bias = config.get("attention_bias", False)
    if config.get("mlp_bias", False) != bias:
        raise ValueError("`attention_bias` and `mlp_bias` differ, and only both or neither is supported")
    return shape_from_hf({**HF_DEFAULTS, **config}) | {"bias": bias}


def to_hf(arch: Architecture) -> dict[str, Any]:
    biases = {"attention_bias": arch.bias, "mlp_bias": arch.bias}
    return {"architectures": ["LlamaForCausalLM"], **shape_to_hf(arch), **biases}


HF_NAMES = Naming(
    [
        *(rule for rule in baichuan.HF_NAMES.rules if "W_pack" not in rule.stored),
        *linear("model.layers.{i}.self_attn.q_proj", "layers.{i}.attention.query"),
        *linear("model.layers.{i}.self_attn.k_proj", "layers.{i}.attention.key"),
        *linear("model.layers.{i}.self_attn.v_proj", "layers.{i}.attention.value"),
    ],
    optional_prefix="model.",
    buffers=baichuan.HF_NAMES.buffers,
    tied_copy="lm_head.weight",
)

LLAMA = Family(
    presets={
        "1.1b": replace(LLAMA2_7B, layers=22, hidden=2048, kv_heads=4, ffn=5632, positions=2048),  # TinyLlama
        "1b": replace(_LLAMA3_SMALL, layers=16, hidden=2048),
        "3b": replace(_LLAMA3_SMALL, layers=28, hidden=3072, heads=24),
        "7b": LLAMA2_7B,
        "8b": LLAMA3_8B,
        "13b": replace(LLAMA2_7B, layers=40, hidden=5120, heads=40, kv_heads=40, ffn=13824),
        "70b": replace(LLAMA3_8B, layers=80, hidden=8192, heads=64, ffn=28672),
    },
    default_ffn=baichuan.default_ffn,
    names={"hf": HF_NAMES, "mindformers": replace(baichuan.MINDFORMERS_NAMES, tied_copy="lm_head.weight")},
    model_type="llama",
    from_hf=from_hf,
    to_hf=to_hf,
)
