import json

import pytest

from mindllm.config.model import ModelConfig, RopeScaling
from mindllm.errors import UserError
from mindllm.families import FAMILIES
from mindllm.formats.huggingface import describe, read_description
from tests.checkpoint.toys import toy_folder


@pytest.fixture
def read(tmp_path):
    def read(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_description(tmp_path / "config.json", ModelConfig())

    return read


def toy_config(name, *without):
    config = json.loads((toy_folder(name) / "config.json").read_text())
    return {key: value for key, value in config.items() if key not in without}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama_tied", {"hidden_act": "gelu"}, "`hidden_act` is 'gelu'"),
        ("llama_tied", {"head_dim": 0}, "`head_dim` is 0"),
        ("llama_tied", {"attention_bias": True}, "`attention_bias` and `mlp_bias` differ"),
        ("llama_tied", {"partial_rotary_factor": 0.5}, "`partial_rotary_factor` is 0.5"),
        ("llama_tied", {"rope_interleaved": True}, "`rope_interleaved`"),
        ("llama_tied", {"rope_scaling": {"type": "linear", "factor": 0}}, "`factor` is 0, and must be"),
        ("llama_tied", {"hidden_size": "32"}, "`hidden_size` is '32', and must be"),
        ("llama_tied", {"rope_scaling": {"type": "linear"}}, "lacks the key 'factor'"),
        ("llama_tied", {"quantization_config": {"bits": 4}}, "`quantization_config`"),
        ("qwen2", {"rope_parameters": {"rope_type": "longrope"}}, "'longrope' yet. Remove `rope_parameters`"),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4, "truncate": False}}, "`truncate` is not supported"),
        ("qwen2", {"rope_parameters": {"mrope_section": [2, 1, 1]}}, "`mrope_section` is not supported"),
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}, "needs `use_sliding_window`"),
        ("qwen3-window", {"layer_types": ["sliding_attention", "full_attention"]}, "must have 'full_attention' first"),
        ("qwen3", {"attention_dropout": 0.1}, "`attention_dropout` is 0.1"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "`decoder_sparse_step` is 0"),
        ("qwen3_moe", {"num_experts_per_tok": 6}, "more than the 5 experts"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "`scoring_func` is 'softmax'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "`topk_method` is 'greedy'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "`moe_layer_freq` is 2"),
        ("deepseek_v3", {"num_key_value_heads": 1}, "`num_key_value_heads` is 1"),
        ("deepseek_v3", {"n_group": 2}, "must divide the 9 experts"),
        ("deepseek_v3", {"n_routed_experts": None}, "must divide the 0 experts"),
        ("deepseek_v3", {"qk_rope_head_dim": 5}, "even head size"),
        ("glm4_moe", {"rope_parameters": {"partial_rotary_factor": 2}}, "cannot turn 2 of a head"),
        ("mistral", {"sliding_window": -1}, "`sliding_window` is -1"),
        ("mistral", {"layer_types": ["sliding_attention", "full_attention"]}, "`layer_types`"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "`apply_residual_connection_post_layernorm`"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(read, name, options, message):
    with pytest.raises(UserError, match=message):
        read(toy_config(name) | options)


def test_older_spellings_read_the_same(read):
    rope = {"rope_theta": 10000, "rope_scaling": {"type": "linear", "factor": 2}}
    arch = read(toy_config("llama_biased", "rope_parameters", "head_dim") | rope)
    assert arch == read(toy_config("llama_biased")) and arch.rope_scaling == RopeScaling(kind="linear", factor=2)
    sizes = {"n_embed": 18, "num_attention_heads": 6}
    assert read(toy_config("bloom", "hidden_size", "n_head") | sizes) == read(toy_config("bloom"))


@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "qwen3", "mistral", "bloom", "qwen3_moe", "deepseek_v3", "glm4_moe"]
)
def test_every_preset_comes_back_from_its_config(read, family):
    for arch in FAMILIES[family].presets.values():
        assert read(describe(arch)) == arch
