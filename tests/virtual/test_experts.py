"""Dropless experts and latent attention on virtual cards, against one CPU device."""

import numpy as np
import pytest

from mindllm import checkpoint
from mindllm.rehearsal import launches
from mindllm.spec.params import WEIGHTS
from tests.jobs import DEEPSEEK, QWEN3_MOE, toy
from tests.virtual.kit import RUN, assert_follows
from tests.virtual.test_jobs import assert_same_state, launch, on_cpu, tensors  # noqa: F401

SHARDED, SEQUENCE, BF16 = (
    "parallel.shard_optimizer=true",
    "parallel.mp=2 parallel.sequence=true",
    "train.precision=bf16",
)
CASES = {
    "qwen3_moe-dp": f"{QWEN3_MOE} parallel.dp=4 parallel.ep=2 {SHARDED} train.global_batch=16 parallel.recompute=full",
    "qwen3_moe-pp-bf16": f"{QWEN3_MOE} {SEQUENCE} parallel.pp=2 parallel.ep=2 {BF16}",
    "deepseek-pp": f"{DEEPSEEK} parallel.mp=2 parallel.pp=2 parallel.ep=2 model.mtp_depth=1",
    "deepseek-dp-bf16": f"{DEEPSEEK} parallel.dp=2 {SEQUENCE} parallel.ep=4 {SHARDED} parallel.recompute=full {BF16}",
}


class Skewed(checkpoint.InitialWeights):
    """Every token has a large first feature, for which the routers shun the second half of their experts."""

    def read(self, kind, name, region):
        values = super().read(kind, name, self._specs[name].whole)
        if kind == WEIGHTS and name == "embedding.tokens":
            values[:, 0] = 0.1
        if kind == WEIGHTS and name.endswith("router.weight"):
            values[len(values) // 2 :, 0] = -1
        return values[region]


@pytest.mark.prove
@pytest.mark.parametrize("settings", CASES.values(), ids=CASES)
def test_a_skewed_router_that_leaves_experts_and_ranks_without_a_token(settings, monkeypatch):
    loads, read = [], launches._metrics
    monkeypatch.setattr(checkpoint, "InitialWeights", Skewed)
    monkeypatch.setattr(launches, "_metrics", lambda run: loads.append(read(run)[0]["expert_load"][0]) or read(run))
    result = launches.launch_and_compare(*toy(settings))
    print(f"\n{result.largest}")
    assert result.failure is None
    assert min(loads[0][:4]) > 0 and loads[0][4:] == [0] * 4


@pytest.mark.prove
def test_a_checkpoint_from_ep_2_resumes_on_ep_4_with_its_balancing_bias(launch, on_cpu, tmp_path):  # noqa: F811
    job = [*DEEPSEEK.split(), "model.layers=2", "model.bias_update_rate=0.01", "checkpoint.allow_changes=true"]
    launch(*job, "train.steps=3", "parallel.dp=2", "parallel.ep=2")
    first = tensors(tmp_path / "cards", WEIGHTS)["layers.1.mlp.router.balancing_bias"]
    assert np.abs(first).max() > 0.005
    assert_follows(launch(*job, "parallel.dp=2", "parallel.mp=2", "parallel.ep=4"), on_cpu(*job), "fp32")
    assert "Resuming from" in (tmp_path / "cards/logs/worker_0.log").read_text()
    assert_same_state(tmp_path)


@pytest.mark.prove
def test_generation_from_the_compressed_cache_under_mp_and_ep(cli, virtual, tiny_recipe, tmp_path, free_port):
    job = ["--config", tiny_recipe, *DEEPSEEK.split(), "model.layers=2", "model.sliding_window=9", "output_dir=run"]
    cli("train", *job, "train.steps=30", cwd=tmp_path)
    predict = [*job, "--prompt", "The class of an object " * 4, "--max-new-tokens=8"]
    expected = cli("predict", *predict, cwd=tmp_path).stdout
    msrun = ["msrun", "--worker_num=2", "--local_worker_num=2", "--master_addr=127.0.0.1", "--join=True"]
    cards = [*predict, "device=ascend", "parallel.mp=2", "parallel.ep=2"]
    virtual(*msrun, f"--master_port={free_port}", "--log_dir=logs", RUN / "run_predict.py", *cards)
    assert expected.strip() and expected.strip() in (tmp_path / "logs/worker_0.log").read_text()
