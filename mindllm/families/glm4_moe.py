"""GLM-4.5 and 4.6: DeepSeek's experts and multi-token prediction, with grouped keys and RoPE on half of each head."""

from dataclasses import replace
from typing import Any

from mindllm.families import deepseek_v3, llama, qwen3
from mindllm.families.family import HfConfig
from mindllm.spec.architecture import Architecture

_AIR = replace(
    llama.LLAMA2_7B,
    family="glm4_moe",
    vocab=151552,
    layers=46,
    heads=96,
    kv_heads=8,
    head_dim=128,
    qkv_bias=True,
    rope_theta=1e6,
    rope_fraction=0.5,
    positions=131072,
    ffn=10944,
    experts=128,
    top_k=8,
    expert_ffn=1408,
    shared_experts=1,
    dense_layers=(0,),
    router_score="sigmoid",
    router_bias=True,
    balance_loss=1e-4,
)
_LARGE = replace(_AIR, layers=92, hidden=5120, qk_norm=True, ffn=12288, dense_layers=(0, 1, 2))


def from_hf(config: HfConfig) -> dict[str, Any]:
    defaults = to_hf(replace(_AIR, rope_theta=1e4, qkv_bias=False, mtp_depth=1)) | {"head_dim": None}  # transformers'
    config = defaults | dict(config)
    attention = {"qkv_bias": config["attention_bias"], "qk_norm": config["use_qk_norm"]}
    return llama.shape_from_hf(config, has_partial_rope=True) | attention | deepseek_v3.experts_from_hf(config)


def to_hf(arch: Architecture) -> dict[str, Any]:
    config = {"architectures": ["Glm4MoeForCausalLM"], **llama.shape_to_hf(arch), **deepseek_v3.experts_to_hf(arch)}
    attention = {"attention_bias": arch.qkv_bias, "use_qk_norm": arch.qk_norm}
    return config | attention | {"partial_rotary_factor": arch.rope_fraction}


GLM4_MOE = replace(
    llama.LLAMA,
    presets={"106b-a12b": _AIR, "355b-a32b": replace(_LARGE, experts=160, expert_ffn=1536, router_scale=2.5)},
    names={"hf": deepseek_v3.with_experts(list(qwen3.HF_NAMES.rules))},
    model_type="glm4_moe",
    from_hf=from_hf,
    to_hf=to_hf,
)
