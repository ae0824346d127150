import json

import pytest

from mindllm.config.model import ModelConfig, RopeScaling
from mindllm.errors import UserError
from mindllm.families import FAMILIES
from mindllm.formats.huggingface import describe, read_description
from tests.checkpoint.toys import REFERENCES


@pytest.fixture
def read(tmp_path):
    def read(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_description(tmp_path / "config.json", ModelConfig())

    return read


def toy_config(name, *without):
    config = json.loads((REFERENCES / "models" / name / "config.json").read_text())
    return {key: value for key, value in config.items() if key not in without}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama_tied", {"hidden_act": "gelu"}, "`hidden_act` is 'gelu'"),
        ("llama_tied", {"head_dim": 0}, "`head_dim` is 0"),
        ("llama_tied", {"attention_bias": True}, "`attention_bias` and `mlp_bias` differ"),
        ("llama_tied", {"partial_rotary_factor": 0.5}, "`partial_rotary_factor` is 0.5"),
        ("llama_tied", {"rope_interleaved": True}, "`rope_interleaved`"),
        ("llama_tied", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' yet. Remove `rope_scaling`"),
        ("llama_tied", {"rope_scaling": {"type": "linear", "factor": 0}}, "`factor` is 0, and must be"),
        ("llama_tied", {"hidden_size": "32"}, "`hidden_size` is '32', and must be"),
        ("llama_tied", {"rope_scaling": {"type": "linear"}}, "lacks the key 'factor'"),
        ("llama_tied", {"quantization_config": {"bits": 4}}, "`quantization_config`"),
        ("qwen2", {"rope_parameters": {"rope_type": "longrope"}}, "'longrope' yet. Remove `rope_parameters`"),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4, "mscale": 1}}, "`mscale` is not supported"),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4, "truncate": False}}, "`truncate` is not supported"),
        ("qwen3", {"attention_bias": True}, "`attention_bias` is True"),
        ("qwen2", {"rope_parameters": {"mrope_section": [2, 1, 1]}}, "`mrope_section` is not supported"),
        ("qwen2", {"use_sliding_window": True}, "`use_sliding_window` is True"),
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}, "`layer_types` is 'sliding_attention'"),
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


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "bloom"])
def test_every_preset_comes_back_from_its_config(read, family):
    for arch in FAMILIES[family].presets.values():
        assert read(describe(arch)) == arch
