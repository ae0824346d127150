"""Qwen2 and Qwen2.5: Llama with biases on query, key and value."""

from dataclasses import replace
from typing import Any

from mindllm.families import llama
from mindllm.families.family import HfConfig, require
from mindllm.spec.architecture import Architecture

_LARGE = replace(
    llama.LLAMA2_7B, family="qwen2", vocab=152064, positions=32768, norm_eps=1e-6, rope_theta=1e6, qkv_bias=True
)
_SMALL = replace(_LARGE, vocab=151936, kv_heads=2, head="tied")
_HF_DEFAULTS = llama.HF_DEFAULTS | {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}


def from_hf(config: HfConfig) -> dict[str, Any]:
    require(config, "use_sliding_window", False)
    require(config, "use_mrope", False)
    require(config, "dual_chunk_attention_config", None)
    for kind in config.get("layer_types") or ():
        require({"layer_types": kind}, "layer_types", "full_attention")
    return llama.shape_from_hf({**_HF_DEFAULTS, **config})


def to_hf(arch: Architecture) -> dict[str, Any]:
    return {"architectures": ["Qwen2ForCausalLM"], **llama.shape_to_hf(arch), "use_sliding_window": False}


QWEN2 = replace(
    llama.LLAMA,
    presets={
        "0.5b": replace(_SMALL, layers=24, hidden=896, heads=14, ffn=4864),
        "1.5b": replace(_SMALL, layers=28, hidden=1536, heads=12, ffn=8960),
        "7b": replace(_LARGE, layers=28, hidden=3584, heads=28, kv_heads=4, ffn=18944),
        "72b": replace(_LARGE, layers=80, hidden=8192, heads=64, kv_heads=8, ffn=29568),
    },
    model_type="qwen2",
    from_hf=from_hf,
    to_hf=to_hf,
)
