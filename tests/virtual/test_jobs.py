"""Whole jobs under real msrun on virtual cards, on real text, against one CPU device."""

import json
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from mindllm.checkpoint import latest_checkpoint
from mindllm.formats.arrays import whole
from mindllm.spec.params import FIRST_MOMENT, STATE_KINDS
from tests.training.test_divergence import with_noise
from tests.virtual.kit import MINDLLM, RUN, SMALL_HOST, WARM_UP, assert_follows, environment, last_step, trace_of
from tests.virtual.races import assert_no_races

FOUR_CARDS = ["parallel.dp=2", "parallel.mp=2", "parallel.shard_optimizer=true"]
TWELVE_STEPS = ["model.layers=2", "model.hidden=64", "model.heads=4", "train.steps=12", *WARM_UP]
FUSED = ("FlashAttentionScore", "RmsNorm", "RotaryPositionEmbedding", "SwiGlu")


@pytest.fixture
def on_cpu(cli, tiny_recipe, tmp_path, read_metrics):
    def train(*settings):
        cli("train", "--config", tiny_recipe, *settings, "output_dir=cpu", cwd=tmp_path)
        return read_metrics(tmp_path / "cpu")

    return train


@pytest.fixture
def launch(virtual, tiny_recipe, tmp_path, read_metrics, free_port):
    def run(*settings, out="cards", **options):
        job = ["--config", tiny_recipe, f"--master-port={free_port}", "device=auto", f"output_dir={out}", *settings]
        virtual(*MINDLLM, "launch", *job, **options)
        return read_metrics(tmp_path / out)

    return run


def tensors(run, kind):
    saved = latest_checkpoint(run)
    return {name: saved.read(kind, name, whole(array.shape)) for name, array in saved.tensors.items()}


def assert_same_state(folder):
    for kind in STATE_KINDS:
        expected = tensors(folder / "cpu", kind)
        for name, values in tensors(folder / "cards", kind).items():
            np.testing.assert_allclose(values, expected[name], rtol=0, atol=1e-5, err_msg=f"{kind} of {name}")


@pytest.mark.ci
def test_two_cards_with_a_rank_table_match_the_cpu_through_warm_up(launch, on_cpu, tmp_path):
    devices = [{"device_id": str(n), "rank_id": str(n), "device_ip": "127.0.0.1"} for n in range(2)]
    table = {"version": "1.0", "status": "completed", "server_count": "1"}
    table["server_list"] = [{"server_id": "127.0.0.1", "device": devices}]
    (tmp_path / "table.json").write_text(json.dumps(table))
    options = {"flags": ["--trace=trace"], "env": environment(**SMALL_HOST)}
    assert_follows(launch(*WARM_UP, "parallel.dp=2", "--rank-table=table.json", **options), on_cpu(*WARM_UP), "fp32")
    assert_same_state(tmp_path)
    assert_no_races(tmp_path / "trace")
    calls = trace_of(tmp_path / "trace", 1)
    assert any("table" in call for call in calls)
    assert sum(call["bytes"] for call in last_step(calls) if call.get("way") in ("H2D", "D2H")) < 256


@pytest.fixture
def through_the_shell_launcher(virtual, tiny_recipe, tmp_path, read_metrics, free_port):
    def run(name, *settings, flags):
        command = " ".join([f"{RUN / name} --config {tiny_recipe} device=auto output_dir=cards", *settings])
        virtual(RUN / "msrun_launcher.sh", command, 4, free_port, "logs", "True", 7200, flags=flags)
        return read_metrics(tmp_path / "cards")

    return run


@pytest.mark.prove
def test_baichuan2_in_bf16_with_every_fused_kernel(through_the_shell_launcher, on_cpu, tmp_path):
    settings = [*TWELVE_STEPS, *FOUR_CARDS, "train.precision=bf16"]
    ours = through_the_shell_launcher("run_baichuan2.py", *settings, flags=["--cards=4", "--trace=trace"])
    assert_follows(ours, on_cpu(*TWELVE_STEPS), "bf16")
    assert ours[-1]["loss"] < ours[0]["loss"] - 1
    called = {call["call"] for call in last_step(trace_of(tmp_path / "trace", 3))}
    assert called >= {f"aclnn{name}{end}" for name in FUSED for end in ("", "Grad")}
    assert called >= {"aclnnApplyAdamWV2", "aclopAssignAdd", "HcclReduceScatter", "HcclAllGather"}


@pytest.mark.prove
def test_cpm_in_fp16_on_a_910a_backs_off_from_its_loss_scale(through_the_shell_launcher, on_cpu):
    model = [*TWELVE_STEPS, "model.family=cpm", "model.dropout=0.1", "optimizer.lr=2e-3"]
    half = ["chip=910A", "train.precision=fp16", f"train.loss_scale.initial={2**22}"]
    ours = through_the_shell_launcher("run_cpm.py", *model, *FOUR_CARDS, *half, flags=["--chip=910A", "--cards=4"])
    skipped = [line["step"] for line in ours if line["overflow"]]
    print(f"\nskipped steps {skipped}, and ended at a scale of {ours[-1]['loss_scale']:g}")
    assert skipped[0] == 1 and len(skipped) < 7 and ours[-1]["loss_scale"] == 2 ** (22 - len(skipped))
    assert_follows(ours, on_cpu(*model, f"train.skip_steps={skipped}"), "fp16")


@pytest.mark.prove
def test_baichuan2_as_a_modelarts_job(virtual, tiny_recipe, on_cpu, tmp_path, read_metrics, free_port):
    node = environment(MA_NUM_HOSTS="1", VC_TASK_INDEX="0", MA_NUM_GPUS="4", MASTER_PORT=str(free_port))
    job = [f"--config={tiny_recipe}", f"--train_url={tmp_path}/cards", "--device=auto", "--train.precision=bf16"]
    virtual(sys.executable, RUN / "run_modelarts.py", *job, *TWELVE_STEPS, *FOUR_CARDS, env=node, flags=["--cards=4"])
    assert_follows(read_metrics(tmp_path / "cards"), on_cpu(*TWELVE_STEPS), "bf16")


@pytest.mark.prove
def test_a_job_killed_on_dp_2_resumes_on_mp_2(launch, on_cpu, tiny_recipe, tmp_path, free_port):
    settings = ["optimizer.warmup_steps=20", "optimizer.lr=2e-3", "checkpoint.every=4"]
    first = ["--config", tiny_recipe, f"--master-port={free_port}", "device=auto", "output_dir=cards", *settings]
    command = [*MINDLLM, "virtual", "--", *MINDLLM, "launch", *first, "parallel.dp=2", "train.steps=100000"]
    with psutil.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as job:
        while not (tmp_path / "cards/checkpoints/step_000004/manifest.json").exists():
            assert job.poll() is None
            time.sleep(0.01)
        ranks = [child for child in job.children() if "--config" in child.cmdline()]
        job.kill()
    assert len(ranks) == 3 and not psutil.wait_procs(ranks, 30)[1]
    settings.append(f"train.steps={latest_checkpoint(tmp_path / 'cards').step + 4}")
    assert_follows(launch(*settings, "parallel.mp=2", "checkpoint.allow_changes=true"), on_cpu(*settings), "fp32")
    assert "Resuming from" in (tmp_path / "cards/logs/worker_0.log").read_text()
    assert_same_state(tmp_path)


@pytest.mark.prove
def test_stages_that_use_nothing_of_their_batch_pass_step_150(launch):
    model = ["model.family=gpt2", "model.layers=4", "data.packing=false", "data.eval=[]", "train.precision=bf16"]
    metrics = launch(*model, "parallel.pp=4", "train.steps=155", "optimizer.lr=2e-3")
    assert len(metrics) == 155 and metrics[-1]["loss"] < metrics[0]["loss"] - 1


@pytest.mark.prove
def test_fp32_reduce_leaves_only_each_ranks_own_rounding(launch, cli, virtual, tiny_recipe, tmp_path):
    """One card that accumulates the same four micro-batches sums them in fp32, so it gives the exact sum."""
    step = ["train.steps=1", "train.precision=bf16", "optimizer.clip_norm=null", "data.eval=[]"]
    virtual(*MINDLLM, "train", "--config", tiny_recipe, "device=auto", "output_dir=exact", *step)
    exact, errors = tensors(tmp_path / "exact", FIRST_MOMENT), {}
    for choice in ("false", "true"):
        launch(*step, "parallel.dp=4", "parallel.shard_optimizer=true", f"parallel.fp32_reduce={choice}", out=choice)
        found = tensors(tmp_path / choice, FIRST_MOMENT)
        matrices = [name for name in exact if name.startswith("layers") and exact[name].ndim == 2]
        errors[choice] = max(np.linalg.norm(found[n] - exact[n]) / np.linalg.norm(exact[n]) for n in matrices)
    print(f"\nrelative error of a matrix's summed gradient over dp 4, by fp32_reduce: {errors}")
    assert errors["true"] < 1e-6 < 1e-3 < errors["false"] < 1e-2


@pytest.mark.prove
@pytest.mark.parametrize("layout", ["parallel.dp=2", "parallel.pp=2"])
def test_a_rollback_empties_the_cards_queues_and_follows_the_cpu(launch, on_cpu, tiny_recipe, tmp_path, layout):
    settings = [*with_noise(tiny_recipe, tmp_path), "model.layers=2", "train.max_rollbacks=1", "optimizer.lr=5e-3"]
    ours, theirs = launch(*settings, layout), on_cpu(*settings)
    assert any("rollback" in line for line in ours)
    assert_follows(ours, theirs, "fp32")


@pytest.mark.prove
@pytest.mark.parametrize(
    "layouts",
    [
        (["parallel.cp=2", "parallel.shard_optimizer=true"], ["parallel.dp=2"]),
        (["parallel.pp=2"], ["parallel.pp=2", "parallel.interleave=2"]),
    ],
    ids=["cp", "interleave"],
)
def test_a_checkpoint_moves_to_another_layout_and_back(launch, on_cpu, tmp_path, layouts):
    job = ["model.layers=4", "train.micro_batch=2", "checkpoint.allow_changes=true", *WARM_UP]
    for steps, layout in zip((2, 4, 6), (*layouts, layouts[0]), strict=True):
        metrics = launch(*job, f"train.steps={steps}", *layout)
    assert "Resuming from" in (tmp_path / "cards/logs/worker_0.log").read_text()
    assert_follows(metrics, on_cpu(*job, "train.steps=6"), "fp32")
    assert_same_state(tmp_path)
