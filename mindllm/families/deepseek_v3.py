"""DeepSeek-V3 and R1: latent attention, sigmoid routing with a balancing bias, and multi-token prediction."""

from dataclasses import replace
from typing import Any

from mindllm.config.model import RopeScaling
from mindllm.families import llama, qwen3_moe
from mindllm.families.family import HfConfig, flag, positive, require, whole_number
from mindllm.families.naming import Naming, Rule, linear, norm, swiglu, tensor
from mindllm.spec.architecture import MAX_LAYERS, Architecture

_YARN = RopeScaling(
    kind="yarn", factor=40, original_positions=4096, beta_fast=32, beta_slow=1, mscale=1, mscale_all_dim=1
)
_671B = replace(
    llama.LLAMA2_7B,
    family="deepseek_v3",
    vocab=129280,
    layers=61,
    hidden=7168,
    heads=128,
    kv_heads=128,
    head_dim=128,
    q_lora_rank=1536,
    kv_lora_rank=512,
    rope_head_dim=64,
    v_head_dim=128,
    rope_interleave=True,
    rope_scaling=_YARN,
    positions=163840,
    norm_eps=1e-6,
    ffn=18432,
    experts=256,
    top_k=8,
    expert_ffn=2048,
    shared_experts=1,
    dense_layers=(0, 1, 2),
    router_score="sigmoid",
    router_scale=2.5,
    expert_groups=8,
    top_groups=4,
    router_bias=True,
    balance_loss=1e-4,
)
# Names in config.json, and in Architecture. transformers' defaults are the published model's, but for its context.
_ATTENTION_KEYS = {
    "kv_lora_rank": "kv_lora_rank",
    "qk_nope_head_dim": "head_dim",
    "qk_rope_head_dim": "rope_head_dim",
    "v_head_dim": "v_head_dim",
}
_EXPERT_KEYS = {
    "n_routed_experts": "experts",
    "num_experts_per_tok": "top_k",
    "moe_intermediate_size": "expert_ffn",
    "n_shared_experts": "shared_experts",
    "n_group": "expert_groups",
    "topk_group": "top_groups",
}


def experts_from_hf(config: HfConfig) -> dict[str, Any]:
    """With the modules of multi-token prediction. GLM's config has the same keys."""
    require(config, "attention_dropout", 0)
    require(config, "scoring_func", "sigmoid")
    require(config, "topk_method", "noaux_tc")
    require(config, "moe_layer_freq", 1)
    positive(config, "moe_intermediate_size")
    return {field: whole_number(config, key) for key, field in _EXPERT_KEYS.items()} | {
        "dense_layers": range(min(whole_number(config, "first_k_dense_replace"), MAX_LAYERS)),
        "normalize_top_k": flag(config, "norm_topk_prob"),
        "router_scale": config["routed_scaling_factor"],
        "mtp_depth": config.get("num_mtp_layers", config["num_nextn_predict_layers"]),
    }


def experts_to_hf(arch: Architecture) -> dict[str, Any]:
    return {key: getattr(arch, field) for key, field in _EXPERT_KEYS.items()} | {
        "first_k_dense_replace": len(arch.dense_layers),
        "norm_topk_prob": arch.normalize_top_k,
        "routed_scaling_factor": arch.router_scale,
        "num_nextn_predict_layers": arch.mtp_depth,
    }


def from_hf(config: HfConfig) -> dict[str, Any]:
    config = to_hf(replace(_671B, positions=4096, rope_scaling=None, mtp_depth=1)) | dict(config)
    require(config, "num_key_value_heads", config["num_attention_heads"], None)
    attention = {field: positive(config, key) for key, field in _ATTENTION_KEYS.items()}
    attention["q_lora_rank"] = whole_number(config, "q_lora_rank")
    attention["rope_interleave"] = flag(config, "rope_interleave")
    attention |= dict.fromkeys(("qkv_bias", "output_bias"), config["attention_bias"])
    balance = {"balance_loss": config["aux_loss_alpha"]} if "aux_loss_alpha" in config else {}
    return llama.shape_from_hf(config) | attention | experts_from_hf(config) | balance


def to_hf(arch: Architecture) -> dict[str, Any]:
    config = {"architectures": ["DeepseekV3ForCausalLM"], **llama.shape_to_hf(arch), **experts_to_hf(arch)}
    config |= {key: getattr(arch, field) for key, field in _ATTENTION_KEYS.items()}
    config |= {"q_lora_rank": arch.q_lora_rank or None}
    config |= {"qk_nope_head_dim": arch.head_size, "head_dim": arch.rope_head_dim}  # transformers sizes RoPE by it
    config |= {"rope_interleave": arch.rope_interleave, "attention_bias": arch.qkv_bias}
    return config | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}


_LAYER, _OURS = "model.layers.{i}", "layers.{i}"
_THEIR, _OUR = f"{_LAYER}.self_attn", f"{_OURS}.attention"
_QUERIES = (f"{_OUR}.query.weight", f"{_OUR}.query_rope.weight")


def with_experts(rules: list[Rule]) -> Naming:
    """Adds the names of the experts and of multi-token prediction, which GLM's files share."""
    added = [
        *qwen3_moe.EXPERT_RULES,
        *swiglu(f"{_LAYER}.mlp.shared_experts", f"{_OURS}.mlp.shared"),
        *tensor(f"{_LAYER}.mlp.gate.e_score_correction_bias", f"{_OURS}.mlp.router.balancing_bias"),
        *norm(f"{_LAYER}.enorm", f"{_OURS}.token_norm"),
        *norm(f"{_LAYER}.hnorm", f"{_OURS}.stream_norm"),
        *linear(f"{_LAYER}.eh_proj", f"{_OURS}.merge"),
        *norm(f"{_LAYER}.shared_head.norm", f"{_OURS}.final_norm"),
    ]
    copies = {
        f"{_LAYER}.embed_tokens.weight": "model.embed_tokens.weight",
        f"{_LAYER}.shared_head.head.weight": "lm_head.weight",
    }
    return replace(llama.HF_NAMES, rules=rules + added, mtp_copies=copies)


_HF_NAMES = with_experts(
    [
        *(rule for rule in llama.HF_NAMES.rules if not any(f".{x}_proj" in rule.stored for x in "qkv")),
        Rule(f"{_THEIR}.q_proj.weight", _QUERIES, per_head=True, applies=lambda arch: not arch.q_lora_rank),
        *linear(f"{_THEIR}.q_a_proj", f"{_OUR}.query_down"),
        *norm(f"{_THEIR}.q_a_layernorm", f"{_OUR}.query_norm"),
        Rule(f"{_THEIR}.q_b_proj.weight", _QUERIES, per_head=True, applies=lambda arch: arch.q_lora_rank > 0),
        *linear(f"{_THEIR}.kv_a_proj_with_mqa", f"{_OUR}.kv_down", f"{_OUR}.key_rope"),
        *norm(f"{_THEIR}.kv_a_layernorm", f"{_OUR}.kv_norm"),
        *linear(f"{_THEIR}.kv_b_proj", f"{_OUR}.key", f"{_OUR}.value", per_head=True),
    ]
)

DEEPSEEK_V3 = replace(
    llama.LLAMA,
    presets={"671b": _671B},
    names={"hf": _HF_NAMES},
    model_type="deepseek_v3",
    from_hf=from_hf,
    to_hf=to_hf,
)
