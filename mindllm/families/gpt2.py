"""GPT-2: learned positions, LayerNorm, GELU, biases and a tied head."""

from typing import Any

from mindllm.families.family import Family, HfConfig, require
from mindllm.families.naming import QKV, Naming, linear, norm, tensor
from mindllm.spec.architecture import Architecture


def preset(layers: int, hidden: int, heads: int) -> Architecture:
    return Architecture(
        family="gpt2",
        vocab=50257,
        hidden=hidden,
        layers=layers,
        heads=heads,
        kv_heads=heads,
        ffn=4 * hidden,
        positions=1024,
        position_scheme="learned",
        norm="layer",
        norm_eps=1e-5,
        activation="gelu",
        bias=True,
        head="tied",
    )


def from_hf(config: HfConfig) -> dict[str, Any]:
    require(config, "activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    require(config, "scale_attn_weights", True)
    require(config, "scale_attn_by_inverse_layer_idx", False)
    require(config, "add_cross_attention", False)
    config = {"vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024, **config}
    return {
        "vocab": config["vocab_size"],
        "hidden": config["n_embd"],
        "layers": config["n_layer"],
        "heads": config["n_head"],
        "kv_heads": config["n_head"],
        "ffn": config.get("n_inner") or 4 * config["n_embd"],
        "positions": config["n_positions"],
        "norm_eps": config.get("layer_norm_epsilon", 1e-5),
        "head": "tied" if config.get("tie_word_embeddings", True) else "plain",
    }


def to_hf(arch: Architecture) -> dict[str, Any]:
    return {
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": arch.vocab,
        "n_embd": arch.hidden,
        "n_layer": arch.layers,
        "n_head": arch.heads,
        "n_inner": arch.ffn,
        "n_positions": arch.positions,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": arch.norm_eps,
        "tie_word_embeddings": arch.head == "tied",
        "embd_pdrop": arch.dropout,
        "attn_pdrop": arch.dropout,
        "resid_pdrop": arch.dropout,
    }


HF_NAMES = Naming(
    [
        *tensor("transformer.wte.weight", "embedding.tokens"),
        *tensor("transformer.wpe.weight", "embedding.positions"),
        *norm("transformer.h.{i}.ln_1", "layers.{i}.attention_norm"),
        *linear("transformer.h.{i}.attn.c_attn", *QKV, transposed=True),
        *linear("transformer.h.{i}.attn.c_proj", "layers.{i}.attention.output", transposed=True),
        *norm("transformer.h.{i}.ln_2", "layers.{i}.mlp_norm"),
        *linear("transformer.h.{i}.mlp.c_fc", "layers.{i}.mlp.up", transposed=True),
        *linear("transformer.h.{i}.mlp.c_proj", "layers.{i}.mlp.down", transposed=True),
        *norm("transformer.ln_f", "final_norm"),
        *tensor("lm_head.weight", "head.weight"),
    ],
    optional_prefix="transformer.",
    buffers=("*.attn.bias", "*.attn.masked_bias"),
    tied_copy="lm_head.weight",
)

GPT2 = Family(
    presets={
        "distil": preset(6, 768, 12),
        "small": preset(12, 768, 12),
        "medium": preset(24, 1024, 16),
        "large": preset(36, 1280, 20),
        "xl": preset(48, 1600, 25),
    },
    default_ffn=lambda hidden: 4 * hidden,
    names={"hf": HF_NAMES},
    model_type="gpt2",
    from_hf=from_hf,
    to_hf=to_hf,
)
