"""Mistral: Llama with a sliding window, which only its first model uses."""

from dataclasses import replace
from typing import Any

from mindllm.families import llama
from mindllm.families.family import HfConfig, require, whole_number
from mindllm.spec.architecture import Architecture

_7B = replace(llama.LLAMA2_7B, family="mistral", vocab=32768, kv_heads=8, ffn=14336, positions=32768, rope_theta=1e6)
_NEMO = replace(_7B, vocab=131072, layers=40, hidden=5120, head_dim=128)
_HF_DEFAULTS = llama.HF_DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def from_hf(config: HfConfig) -> dict[str, Any]:
    require(config, "attention_dropout", 0)
    require(config, "layer_types", None)  # Ministral's, whose layers alternate
    config = {**_HF_DEFAULTS, **config}
    return llama.shape_from_hf(config) | {"sliding_window": whole_number(config, "sliding_window")}


def to_hf(arch: Architecture) -> dict[str, Any]:
    window = {"sliding_window": arch.sliding_window or None}
    return {"architectures": ["MistralForCausalLM"], **llama.shape_to_hf(arch), **window}


MISTRAL = replace(
    llama.LLAMA,
    presets={
        "7b": _7B,  # v0.3
        "7b-v0.1": replace(_7B, vocab=32000, rope_theta=1e4, sliding_window=4096),
        "12b": replace(_NEMO, positions=131072),
        "22b": replace(_7B, layers=56, hidden=6144, heads=48, ffn=16384),
        "24b": replace(_NEMO, ffn=32768, rope_theta=1e8),
        "123b": replace(_7B, layers=88, hidden=12288, heads=96, ffn=28672, positions=131072),
    },
    names={"hf": llama.HF_NAMES},
    model_type="mistral",
    from_hf=from_hf,
    to_hf=to_hf,
)
