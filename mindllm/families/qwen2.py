"""Qwen2 and Qwen2.5: Llama with biases on query, key and value."""

from dataclasses import replace
from typing import Any

from mindllm.families import llama
from mindllm.families.family import HfConfig, flag, require, whole_number
from mindllm.spec.architecture import Architecture

_LARGE = replace(
    llama.LLAMA2_7B, family="qwen2", vocab=152064, positions=32768, norm_eps=1e-6, rope_theta=1e6, qkv_bias=True
)
_SMALL = replace(_LARGE, vocab=151936, kv_heads=2, head="tied")
_HF_DEFAULTS = llama.HF_DEFAULTS | {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}
_HF_DEFAULTS |= {"sliding_window": 4096, "max_window_layers": 28}


def from_hf(config: HfConfig) -> dict[str, Any]:
    require(config, "use_mrope", False)
    require(config, "dual_chunk_attention_config", None)
    config = {**_HF_DEFAULTS, **config}
    shape = llama.shape_from_hf(config)
    window = whole_number(config, "sliding_window") if flag(config, "use_sliding_window") else 0
    kinds = config.get("layer_types")
    full = kinds.count("full_attention") if kinds else whole_number(config, "max_window_layers") if window else 0
    if kinds and kinds[full:] != ["sliding_attention"] * (len(kinds) - full) * bool(window):
        raise ValueError(
            "`layer_types` must have 'full_attention' first, and any 'sliding_attention' needs `use_sliding_window`"
        )
    return shape | {"sliding_window": window, "full_attention_layers": full}


def to_hf(arch: Architecture) -> dict[str, Any]:
    config = {"architectures": ["Qwen2ForCausalLM"], **llama.shape_to_hf(arch)}
    window = {"sliding_window": arch.sliding_window, "max_window_layers": arch.full_attention_layers}
    return config | {"use_sliding_window": arch.sliding_window > 0} | (window if arch.sliding_window else {})


QWEN2 = replace(
    llama.LLAMA,
    presets={
        "0.5b": replace(_SMALL, layers=24, hidden=896, heads=14, ffn=4864),
        "1.5b": replace(_SMALL, layers=28, hidden=1536, heads=12, ffn=8960),
        "3b": replace(_SMALL, layers=36, hidden=2048, heads=16, ffn=11008),
        "7b": replace(_LARGE, layers=28, hidden=3584, heads=28, kv_heads=4, ffn=18944),
        "14b": replace(_LARGE, layers=48, hidden=5120, heads=40, kv_heads=8, ffn=13824),
        "32b": replace(_LARGE, layers=64, hidden=5120, heads=40, kv_heads=8, ffn=27648),
        "72b": replace(_LARGE, layers=80, hidden=8192, heads=64, kv_heads=8, ffn=29568),
    },
    model_type="qwen2",
    from_hf=from_hf,
    to_hf=to_hf,
)
