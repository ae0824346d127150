"""Qwen3: Qwen2 without biases, with a norm on each head of the queries and the keys, and heads of 128."""

from dataclasses import replace
from typing import Any

from mindllm.families import llama, qwen2
from mindllm.families.family import HfConfig, require
from mindllm.families.naming import norm
from mindllm.spec.architecture import Architecture

_8B = replace(
    llama.LLAMA2_7B,
    family="qwen3",
    vocab=151936,
    layers=36,
    kv_heads=8,
    ffn=12288,
    positions=40960,
    norm_eps=1e-6,
    rope_theta=1e6,
    qk_norm=True,
)
_HF_DEFAULTS = {"head_dim": 128, "num_key_value_heads": 32}
HF_NAMES = replace(
    llama.HF_NAMES,
    rules=[
        *llama.HF_NAMES.rules,
        *norm("model.layers.{i}.self_attn.q_norm", "layers.{i}.attention.query_norm"),
        *norm("model.layers.{i}.self_attn.k_norm", "layers.{i}.attention.key_norm"),
    ],
)


def from_hf(config: HfConfig) -> dict[str, Any]:
    require(config, "attention_dropout", 0)
    bias = config.get("attention_bias", False)
    return qwen2.from_hf({**_HF_DEFAULTS, **config}) | {"qkv_bias": bias, "output_bias": bias}


def to_hf(arch: Architecture) -> dict[str, Any]:
    return qwen2.to_hf(arch) | {"architectures": ["Qwen3ForCausalLM"], "attention_bias": arch.qkv_bias}


QWEN3 = replace(
    llama.LLAMA,
    presets={
        "0.6b": replace(_8B, layers=28, hidden=1024, heads=16, head_dim=128, ffn=3072, head="tied"),
        "1.7b": replace(_8B, layers=28, hidden=2048, heads=16, ffn=6144, head="tied"),
        "4b": replace(_8B, hidden=2560, head_dim=128, ffn=9728, head="tied"),
        "8b": _8B,
        "14b": replace(_8B, layers=40, hidden=5120, heads=40, ffn=17408),
        "32b": replace(_8B, layers=64, hidden=5120, heads=64, head_dim=128, ffn=25600),
    },
    names={"hf": HF_NAMES},
    model_type="qwen3",
    from_hf=from_hf,
    to_hf=to_hf,
)
