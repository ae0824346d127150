"""Qwen3-MoE: Qwen3's attention, with dropless experts that a softmax chooses."""

from dataclasses import replace
from typing import Any

from mindllm.families import qwen3
from mindllm.families.family import HfConfig, positive
from mindllm.families.naming import linear, swiglu
from mindllm.spec.architecture import MAX_LAYERS, Architecture

_30B = replace(
    qwen3.QWEN3.presets["8b"],
    family="qwen3_moe",
    layers=48,
    hidden=2048,
    head_dim=128,
    kv_heads=4,
    ffn=6144,
    experts=128,
    top_k=8,
    expert_ffn=768,
    balance_loss=0.001,
)
_235B = replace(_30B, layers=94, hidden=4096, heads=64, ffn=12288, expert_ffn=1536)
_480B = replace(_30B, layers=62, hidden=6144, heads=96, kv_heads=8, ffn=8192, experts=160, expert_ffn=2560)
_HF_DEFAULTS = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "head_dim": None,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "decoder_sparse_step": 1,
}

EXPERT_RULES = [
    *linear("model.layers.{i}.mlp.gate", "layers.{i}.mlp.router"),
    *swiglu("model.layers.{i}.mlp.experts.{e}", "layers.{i}.mlp.experts.{e}"),
]


def from_hf(config: HfConfig) -> dict[str, Any]:
    config = {**_HF_DEFAULTS, **config}
    shape = qwen3.from_hf({**config, "max_window_layers": 0, "layer_types": None})  # a window is for all layers
    step, dense = positive(config, "decoder_sparse_step"), config.get("mlp_only_layers") or ()
    return shape | {
        "experts": config.get("num_experts", config.get("num_local_experts", 128)),
        "top_k": config["num_experts_per_tok"],
        "expert_ffn": positive(config, "moe_intermediate_size"),
        "dense_layers": [i for i in range(min(shape["layers"], MAX_LAYERS)) if i in dense or (i + 1) % step],
        "normalize_top_k": config.get("norm_topk_prob", False),
        "balance_loss": config.get("router_aux_loss_coef", 0.001),
    }


def to_hf(arch: Architecture) -> dict[str, Any]:
    return qwen3.to_hf(arch) | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_experts": arch.experts,
        "num_experts_per_tok": arch.top_k,
        "moe_intermediate_size": arch.expert_ffn,
        "decoder_sparse_step": 1,
        "mlp_only_layers": list(arch.dense_layers),
        "norm_topk_prob": arch.normalize_top_k,
        "router_aux_loss_coef": arch.balance_loss,
    }


QWEN3_MOE = replace(
    qwen3.QWEN3,
    presets={
        "30b-a3b": _30B,
        "235b-a22b": _235B,
        "480b-a35b": replace(_480B, positions=262144, rope_theta=1e7),  # Qwen3-Coder
    },
    names={"hf": replace(qwen3.HF_NAMES, rules=[*qwen3.HF_NAMES.rules, *EXPERT_RULES])},
    model_type="qwen3_moe",
    from_hf=from_hf,
    to_hf=to_hf,
)
