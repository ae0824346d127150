"""Published files, unchanged. They are not ours to ship, so these tests need MINDLLM_SAMPLES."""

import json

import pytest

import mindllm

FOLDERS = ("cpm", "mindformers-1.0", "mindformers-1.3")
# The published size, the layout, and the rows of a step by MindFormers' formula.
TRAINING = {
    "cpm/default_config.yaml": (2_597_073_920, (4, 2, 1), 64),
    "mindformers-1.0/run_baichuan_7b.yaml": (7_000_559_616, (2, 1, 4), 128),
    "mindformers-1.0/run_baichuan2_7b.yaml": (7_505_973_248, (2, 4, 2), 32),
    "mindformers-1.0/run_baichuan2_13b.yaml": (13_896_668_160, (1, 8, 2), 32),
    "mindformers-1.0/run_baichuan2_7b_lora_910b.yaml": (7_505_973_248 + 32 * 3 * 2 * 4096, (8, 1, 1), 16),
    "mindformers-1.0/run_bloom_7.1b.yaml": (7_069_016_064, (1, 4, 2), 64),
    "mindformers-1.3/finetune_baichuan2_7b.yaml": (7_505_973_248, (8, 1, 1), 8),
    "mindformers-1.3/finetune_baichuan2_13b.yaml": (13_896_668_160, (8, 1, 1), 8),
}

_QWEN3 = {"model_type": "qwen3", "num_key_value_heads": 8, "rope_theta": 1e6, "max_position_embeddings": 40960}
_8B = _QWEN3 | {"num_hidden_layers": 36, "intermediate_size": 12288}
_32B = _QWEN3 | {"num_hidden_layers": 64, "hidden_size": 5120, "num_attention_heads": 64, "intermediate_size": 25600}
_MOE = {"model_type": "qwen3_moe", "num_hidden_layers": 8, "head_dim": 128}
# The config.json of `pretrained_model_dir`, and then as above, with ep in the layout.
CURRENT = {
    "finetune_qwen2_5_7b_8k.yaml": (None, 7_615_616_512, (4, 1, 2, 1), 64),
    "finetune_qwen25_14b_128k.yaml": (None, 14_770_033_664, (1, 2, 2, 1), 64),
    "finetune_qwen3.yaml": (_32B, 32_762_123_264, (1, 4, 4, 1), 4),
    "llm_finetune_dense_template.yaml": (_8B, 8_190_735_360, (2, 2, 2, 1), 4),
    "llm_pretrain_moe_template.yaml": (_MOE, 8 * 623_120_640 + 622_331_904, (2, 2, 2, 1), 4),
    "pretrain_qwen3_30b_a3b_4k.yaml": (None, 30_532_122_624, (1, 4, 4, 4), 16),
}


def test_every_sample_passes_check_and_migrates_to_the_same_config(samples, tmp_path):
    found = [path for folder in FOLDERS for path in sorted((samples / folder).glob("*.yaml"))]
    assert {str(path.relative_to(samples)) for path in found} > TRAINING.keys()
    for path in found:
        result = mindllm.check(path)
        mindllm.migrate(path, out=(out := tmp_path / path.name))
        assert mindllm.load_config(out) == mindllm.load_config(path)
        if expected := TRAINING.get(str(path.relative_to(samples))):
            layout = tuple(result["config"]["parallel"][name] for name in ("dp", "mp", "pp"))
            assert (result["parameters"], layout, result["config"]["train"]["global_batch"]) == expected, path


@pytest.mark.parametrize("name", CURRENT)
def test_the_current_samples_pass_check_and_migrate(name, samples, tmp_path):
    path, (described, *expected), overrides = samples / "mindformers-1.8" / name, CURRENT[name], []
    if described:
        assert "not on this machine" in str(mindllm.check(path))
        (tmp_path / "config.json").write_text(json.dumps(described))
        overrides = [f"pretrained_model_dir={tmp_path}"]
    result = mindllm.check(path, overrides)
    layout = tuple(result["config"]["parallel"][name] for name in ("dp", "mp", "pp", "ep"))
    assert [result["parameters"], layout, result["config"]["train"]["global_batch"]] == expected
    mindllm.migrate(path, overrides, out=(out := tmp_path / "ours.yaml"))
    assert mindllm.load_config(out) == mindllm.load_config(path, overrides)


@pytest.mark.prove
@pytest.mark.parametrize("name", TRAINING)
def test_the_training_samples_rehearse_with_their_own_layouts(name, samples, cli, tmp_path):
    dp, mp, pp = TRAINING[name][1]
    report = cli("rehearse", "--config", samples / name, "--json", cwd=tmp_path).json
    print(name, report["ranks"], report["max_loss_difference"])
    assert report["passed"] and report["ranks"] == dp * mp * pp
