"""Baichuan: RMSNorm, SwiGLU, no biases and a packed QKV; RoPE at 7B and ALiBi at 13B.

Baichuan2 has a larger vocabulary, and a head whose rows have unit length.
"""

from dataclasses import replace
from typing import Any

from mindllm.families.family import Family, HfConfig, require
from mindllm.families.naming import QKV, Naming, linear, norm, tensor
from mindllm.spec.architecture import Architecture

SEVEN_B = Architecture(
    family="baichuan",
    vocab=64000,
    hidden=4096,
    layers=32,
    heads=32,
    kv_heads=32,
    ffn=11008,
    positions=4096,
    position_scheme="rope",
    norm="rms",
    norm_eps=1e-6,
    activation="swiglu",
    bias=False,
    head="plain",
)
THIRTEEN_B = replace(SEVEN_B, hidden=5120, layers=40, heads=40, kv_heads=40, ffn=13696, position_scheme="alibi")


def default_ffn(hidden: int) -> int:
    """8/3 of the width, rounded up to a multiple of 64 so that any usual mp divides it."""
    return -(-8 * hidden // (3 * 64)) * 64


def from_hf(config: HfConfig) -> dict[str, Any]:
    require(config, "hidden_act", "silu")
    require(config, "tie_word_embeddings", False)
    rope = "max_position_embeddings" in config  # no published key names the scheme, but only 7B has this one
    return {
        "vocab": config["vocab_size"],
        "hidden": config["hidden_size"],
        "layers": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "kv_heads": config["num_attention_heads"],
        "ffn": config["intermediate_size"],
        "positions": config["max_position_embeddings" if rope else "model_max_length"],
        "position_scheme": "rope" if rope else "alibi",
        "norm_eps": config.get("rms_norm_eps", 1e-6),
    }


def to_hf(arch: Architecture) -> dict[str, Any]:
    return {
        "architectures": ["BaichuanForCausalLM"],
        "vocab_size": arch.vocab,
        "hidden_size": arch.hidden,
        "num_hidden_layers": arch.layers,
        "num_attention_heads": arch.heads,
        "intermediate_size": arch.ffn,
        "max_position_embeddings" if arch.position_scheme == "rope" else "model_max_length": arch.positions,
        "hidden_act": "silu",
        "rms_norm_eps": arch.norm_eps,
        "tie_word_embeddings": False,
        "z_loss_weight": arch.z_loss,
    }


HF_NAMES = Naming(
    [
        *tensor("model.embed_tokens.weight", "embedding.tokens"),
        *norm("model.layers.{i}.input_layernorm", "layers.{i}.attention_norm"),
        *linear("model.layers.{i}.self_attn.W_pack", *QKV),
        *linear("model.layers.{i}.self_attn.o_proj", "layers.{i}.attention.output"),
        *norm("model.layers.{i}.post_attention_layernorm", "layers.{i}.mlp_norm"),
        *linear("model.layers.{i}.mlp.gate_proj", "layers.{i}.mlp.gate"),
        *linear("model.layers.{i}.mlp.up_proj", "layers.{i}.mlp.up"),
        *linear("model.layers.{i}.mlp.down_proj", "layers.{i}.mlp.down"),
        *norm("model.norm", "final_norm"),
        *tensor("lm_head.weight", "head.weight"),
    ],
    buffers=("*.rotary_emb.inv_freq",),
)

MINDFORMERS_NAMES = Naming(
    [
        *tensor("model.tok_embeddings.embedding_weight", "embedding.tokens"),
        *norm("model.layers.{i}.attention_norm", "layers.{i}.attention_norm"),
        *linear("model.layers.{i}.attention.wq", "layers.{i}.attention.query"),
        *linear("model.layers.{i}.attention.wk", "layers.{i}.attention.key"),
        *linear("model.layers.{i}.attention.wv", "layers.{i}.attention.value"),
        *linear("model.layers.{i}.attention.wo", "layers.{i}.attention.output"),
        *norm("model.layers.{i}.ffn_norm", "layers.{i}.mlp_norm"),
        *linear("model.layers.{i}.feed_forward.w1", "layers.{i}.mlp.gate"),
        *linear("model.layers.{i}.feed_forward.w3", "layers.{i}.mlp.up"),
        *linear("model.layers.{i}.feed_forward.w2", "layers.{i}.mlp.down"),
        *norm("model.norm_out", "final_norm"),
        *tensor("lm_head.weight", "head.weight"),
    ],
    buffers=("*.key_past", "*.value_past"),
)

BAICHUAN = Family(
    presets={"7b": SEVEN_B, "13b": THIRTEEN_B},
    default_ffn=default_ffn,
    names={"hf": HF_NAMES, "mindformers": MINDFORMERS_NAMES},
    model_type="baichuan",
    recognises=lambda config: config.get("vocab_size") == SEVEN_B.vocab,
    from_hf=from_hf,
    to_hf=to_hf,
)


VOCAB = 125696

BAICHUAN2 = replace(
    BAICHUAN,
    presets={
        size: replace(arch, family="baichuan2", vocab=VOCAB, head="normalized")
        for size, arch in BAICHUAN.presets.items()
    },
    recognises=lambda config: config.get("vocab_size") == VOCAB,
)
