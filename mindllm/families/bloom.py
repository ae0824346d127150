"""BLOOM: GPT-2's blocks with ALiBi, a norm after the embedding, and query, key and value stored head by head."""

from dataclasses import replace
from typing import Any

from mindllm.families import gpt2
from mindllm.families.family import Family, HfConfig, require
from mindllm.families.naming import QKV, Naming, linear, norm, tensor
from mindllm.spec.architecture import Architecture

TRAINED_LENGTH = 2048


def preset(layers: int, hidden: int, heads: int) -> Architecture:
    return replace(
        gpt2.preset(layers, hidden, heads),
        family="bloom",
        vocab=250880,
        positions=TRAINED_LENGTH,
        position_scheme="alibi",
        embedding_norm=True,
    )


def from_hf(config: HfConfig) -> dict[str, Any]:
    require(config, "apply_residual_connection_post_layernorm", False)
    require(config, "quantization_config", None)
    config = {"vocab_size": 250880, "hidden_size": 64, "n_layer": 2, "n_head": 8, **config}
    hidden, heads = (
        config.get("n_embed") or config["hidden_size"],
        config.get("num_attention_heads") or config["n_head"],
    )
    require(config, "n_inner", None, 4 * hidden)
    return {
        "vocab": config["vocab_size"],
        "hidden": hidden,
        "layers": config.get("num_hidden_layers") or config["n_layer"],
        "heads": heads,
        "kv_heads": heads,
        "ffn": 4 * hidden,
        "positions": config.get("seq_length", TRAINED_LENGTH),
        "norm_eps": config.get("layer_norm_epsilon", 1e-5),
        "head": "tied" if config.get("tie_word_embeddings", True) else "plain",
    }


def to_hf(arch: Architecture) -> dict[str, Any]:
    return {
        "architectures": ["BloomForCausalLM"],
        "vocab_size": arch.vocab,
        "hidden_size": arch.hidden,
        "n_layer": arch.layers,
        "n_head": arch.heads,
        "seq_length": arch.positions,
        "layer_norm_epsilon": arch.norm_eps,
        "tie_word_embeddings": arch.head == "tied",
        "hidden_dropout": arch.dropout,
        "attention_dropout": arch.dropout,
    }


HF_NAMES = Naming(
    [
        *tensor("transformer.word_embeddings.weight", "embedding.tokens"),
        *norm("transformer.word_embeddings_layernorm", "embedding.norm"),
        *norm("transformer.h.{i}.input_layernorm", "layers.{i}.attention_norm"),
        *linear("transformer.h.{i}.self_attention.query_key_value", *QKV, per_head=True),
        *linear("transformer.h.{i}.self_attention.dense", "layers.{i}.attention.output"),
        *norm("transformer.h.{i}.post_attention_layernorm", "layers.{i}.mlp_norm"),
        *linear("transformer.h.{i}.mlp.dense_h_to_4h", "layers.{i}.mlp.up"),
        *linear("transformer.h.{i}.mlp.dense_4h_to_h", "layers.{i}.mlp.down"),
        *norm("transformer.ln_f", "final_norm"),
        *tensor("lm_head.weight", "head.weight"),
    ],
    optional_prefix="transformer.",
    tied_copy="lm_head.weight",
)

MINDFORMERS_NAMES = Naming(
    [
        *tensor("transformer.embedding.word_embedding.embedding_table", "embedding.tokens"),
        *norm("transformer.embedding.norm", "embedding.norm", "gamma", "beta"),
        *norm("transformer.blocks.{i}.layernorm1", "layers.{i}.attention_norm", "gamma", "beta"),
        *linear("transformer.blocks.{i}.attention.dense1", "layers.{i}.attention.query"),
        *linear("transformer.blocks.{i}.attention.dense2", "layers.{i}.attention.key"),
        *linear("transformer.blocks.{i}.attention.dense3", "layers.{i}.attention.value"),
        *linear("transformer.blocks.{i}.attention.projection", "layers.{i}.attention.output", transposed=True),
        *norm("transformer.blocks.{i}.layernorm2", "layers.{i}.mlp_norm", "gamma", "beta"),
        *linear("transformer.blocks.{i}.output.mapping", "layers.{i}.mlp.up", transposed=True),
        *linear("transformer.blocks.{i}.output.projection", "layers.{i}.mlp.down", transposed=True),
        *norm("transformer.ln_f", "final_norm", "gamma", "beta"),
    ],
    optional_prefix="transformer.",
    buffers=("*.key_past", "*.value_past"),
)

BLOOM = Family(
    presets={
        "560m": preset(24, 1024, 16),
        "1b1": preset(24, 1536, 16),
        "1b7": preset(24, 2048, 16),
        "3b": preset(30, 2560, 32),
        "7b1": preset(30, 4096, 32),
        "176b": preset(70, 14336, 112),
    },
    default_ffn=lambda hidden: 4 * hidden,
    names={"hf": HF_NAMES, "mindformers": MINDFORMERS_NAMES},
    model_type="bloom",
    from_hf=from_hf,
    to_hf=to_hf,
)
