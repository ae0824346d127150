"""DeepSeek's files: FP8, and the module of multi-token prediction."""

import json
import logging
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mindllm
from mindllm.errors import UserError
from mindllm.formats.safetensors import write_safetensors
from mindllm.spec.params import WEIGHTS
from tests.checkpoint.test_export import convert
from tests.checkpoint.toys import assert_identical, deepseek_with_module, edit_config, open_toy, toy_folder
from tests.references.make_curves import JOB

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MLP, UP, WIDE = "model.layers.0.mlp", "model.layers.0.mlp.up_proj.weight", 300


def depth_in(folder):
    return json.loads((folder / "config.json").read_text())["num_nextn_predict_layers"]


def test_the_module_comes_back_bit_for_bit(tmp_path):
    tensors = deepseek_with_module(tmp_path / "in")
    out = convert(tmp_path, tmp_path / "in", "hf")
    assert_identical(load_file(out / "model.safetensors"), tensors)
    assert depth_in(out) == 1


def test_a_module_that_the_weights_lack_is_left_out_with_a_notice(tmp_path, caplog):
    caplog.set_level(logging.INFO, "mindllm")
    assert depth_in(toy_folder("deepseek_v3")) == 1
    assert depth_in(convert(tmp_path, toy_folder("deepseek_v3"), "hf")) == 0
    assert "declares it, but its weights lack it" in caplog.text


def test_half_a_module_is_refused_and_a_table_of_its_own_is_named(tmp_path, caplog):
    tensors = deepseek_with_module(tmp_path)
    tensors["model.layers.2.embed_tokens.weight"] = tensors["model.embed_tokens.weight"] + 1
    save_file(tensors, tmp_path / "model.safetensors")
    open_toy("deepseek_v3", tmp_path)
    assert "model.layers.2.embed_tokens.weight" in caplog.text
    del tensors["model.layers.2.hnorm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"missing: model\.layers\.2\.hnorm\.weight"):
        open_toy("deepseek_v3", tmp_path)


@pytest.mark.ci
@pytest.mark.parametrize(
    "settings", ["", "model.mtp_depth=1", "lora.targets=all", "lora.targets=all model.mtp_depth=1"]
)
def test_a_run_exports_the_module_whether_it_trained_it_or_not(tmp_path, settings, caplog):
    before = deepseek_with_module(tmp_path / "in")
    job = [f"model.weights={tmp_path}/in", f"output_dir={tmp_path}/run", *settings.split(), "train.steps=2"]
    mindllm.train(mindllm.Config(**JOB), [*job, "optimizer.warmup_steps=0"])
    mindllm.export(mindllm.Config(**JOB), job, to="hf", out=tmp_path / "out")
    after = load_file(tmp_path / "out/model.safetensors")
    moved = {name for name in before if not np.array_equal(before[name], after[name])}
    assert "model.layers.1.self_attn.kv_b_proj.weight" in moved
    assert ("model.layers.2.self_attn.kv_b_proj.weight" in moved) == ("mtp_depth" in settings)
    assert ("model.layers.1.mlp.gate.e_score_correction_bias" in moved) == ("lora" not in settings)
    assert np.array_equal(after["model.layers.2.shared_head.head.weight"], after["lm_head.weight"])

    (tmp_path / "in").rename(tmp_path / "moved")
    if not settings:
        assert depth_in(convert(tmp_path, tmp_path / "run", "hf", "without")) == 0
        assert "The export lacks the module" in caplog.text
        assert depth_in(convert(tmp_path, tmp_path / "moved", "hf", "with")) == 1
    if "lora" in settings and "mtp_depth" in settings:
        with pytest.raises(UserError, match="was trained with a module of multi-token prediction"):
            other = [*job, f"model.weights={toy_folder('deepseek_v3')}"]
            mindllm.export(mindllm.Config(**JOB), other, to="hf", out=tmp_path / "other")


@pytest.fixture
def fp8(tmp_path):
    """A folder whose dense layer is in FP8, in blocks of which the last is partial; and its tensors."""
    folder, random = shutil.copytree(toy_folder("deepseek_v3"), tmp_path / "fp8"), np.random.default_rng(0)
    tensors = load_file(folder / "model.safetensors")
    for part, shape in {"gate": (WIDE, 14), "up": (WIDE, 14), "down": (14, WIDE)}.items():
        tensors[f"{MLP}.{part}_proj.weight"] = random.normal(0, 100, shape).astype(ml_dtypes.float8_e4m3fn)
        tensors[f"{MLP}.{part}_proj.weight_scale_inv"] = random.random([-(-n // 128) for n in shape], np.float32)
    edit_config(folder, intermediate_size=WIDE, quantization_config=FP8)
    return folder, tensors


def write(folder, tensors):
    layout = {name: (x.shape, x.dtype) for name, x in tensors.items()}
    write_safetensors(folder / "model.safetensors", layout, tensors.values())


def test_each_block_of_fp8_is_multiplied_by_its_scale(fp8, tmp_path):
    folder, tensors = fp8
    write(folder, tensors)
    out = convert(tmp_path, folder, "hf")
    exported = load_file(out / "model.safetensors")
    for name in (UP, f"{MLP}.down_proj.weight"):
        scales = np.kron(tensors[f"{name}_scale_inv"], np.ones((128, 128), np.float32))
        expected = tensors[name].astype(np.float32) * scales[: len(tensors[name]), : tensors[name].shape[1]]
        np.testing.assert_array_equal(exported[name], expected)
    part = open_toy("deepseek_v3", folder).read(WEIGHTS, "layers.0.mlp.up.weight", (slice(100, 270), slice(3, 9)))
    np.testing.assert_array_equal(part, exported[UP][100:270, 3:9])
    assert "quantization_config" not in (out / "config.json").read_text()


@pytest.mark.parametrize(
    ("scales", "settings", "message"),
    [
        (None, FP8, r"floats of shape \[3, 1\] in .*up_proj.weight_scale_inv"),
        (np.ones((2, 1), np.float32), FP8, r"floats of shape \[3, 1\]"),
        (np.ones((3, 1), np.float32), None, "config.json has no `quantization_config`"),
        (np.ones((3, 1), np.float32), FP8 | {"fmt": "e5m2"}, "`fmt` is 'e5m2'"),
        (np.ones((3, 1), np.float32), FP8 | {"quant_method": "awq"}, "only `quant_method` 'fp8'"),
    ],
)
def test_fp8_without_its_scales_is_refused(fp8, scales, settings, message):
    folder, tensors = fp8
    write(folder, {name: x for name, x in (tensors | {f"{UP}_scale_inv": scales}).items() if x is not None})
    edit_config(folder, quantization_config=settings)
    with pytest.raises(UserError, match=message):
        open_toy("deepseek_v3", folder)
