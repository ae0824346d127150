"""A run with LoRA through the commands."""

from dataclasses import replace

import mindspore as ms
import numpy as np
import pytest

import mindllm
from mindllm.api.exporting import check_merge
from mindllm.checkpoint import for_inference, open_checkpoint, open_start
from mindllm.config import Config
from mindllm.errors import RunError
from tests.api.results import assert_as_promised
from tests.checkpoint.test_references import logits_of
from tests.checkpoint.toys import assert_identical, contents, save_adapter, toy_config


def test_train_resume_evaluate_and_export(tiny_recipe, read_metrics, tmp_path):
    settings = [f"output_dir={tmp_path}/run", "lora.rank=2", "train.global_batch=2", "checkpoint.every=3"]
    mindllm.train(tiny_recipe, settings)
    mindllm.train(tiny_recipe, [*settings, "checkpoint.resume=3"])
    weights, unbroken = (
        open_start(Config(), open_checkpoint(path)) for path in sorted(tmp_path.glob("run/*/step_*6*"))
    )
    assert_identical(contents(weights), contents(unbroken))

    trained_loss = read_metrics(tmp_path / "run")[-1]["eval_loss"]
    assert mindllm.evaluate(tiny_recipe, settings)["loss"] == pytest.approx(trained_loss, abs=1e-5)
    result, ids = (
        mindllm.export(tiny_recipe, settings, to="mindir", out=tmp_path / "graph"),
        np.arange(32, dtype=np.int32)[None],
    )
    assert 0 < result["max_logit_difference"] < 1e-5 and f"{result['max_logit_difference']:.1e}" in str(result)
    assert_as_promised("export --to mindir with LoRA", result)
    graph = ms.nn.GraphCell(ms.load(result["graph"]))(ms.Tensor(ids)).asnumpy()
    np.testing.assert_allclose(graph, logits_of(weights, ids), rtol=0, atol=1e-5)


@pytest.mark.ci
def test_a_merge_with_the_wrong_scale_is_caught(tmp_path):
    weights = open_start(Config(), open_checkpoint(save_adapter(tmp_path, toy_config("qwen2", {"alpha": 0.1}))))
    arch = replace(weights.architecture, lora=weights.architecture.lora.model_copy(update={"alpha": 0.11}))
    with pytest.raises(RunError, match="logits differ from those of base and adapter"):
        check_merge(weights, merged := for_inference(replace(weights, architecture=arch)), merged)
