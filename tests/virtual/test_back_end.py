"""What `compile` reports of the back end, against the trace of a step that really ran."""

import json
from dataclasses import replace

import numpy as np
import pytest

from mindllm.api.job import Job
from mindllm.planning.chips import find_chip
from mindllm.planning.search import Planner
from mindllm.rehearsal.back_end import run_rank
from mindllm.rehearsal.costs import compile_report
from mindllm.virtual import trace
from tests.jobs import DEEPSEEK, GLM4_MOE, QWEN3_MOE, RECIPES, toy
from tests.rehearsal import matrix
from tests.virtual.kit import MINDLLM, last_step, trace_of

FIELDS = ("launches", "kernel_bytes", "host_syncs", "allocator_peak_bytes", "exposed_share")
MODELS = {
    "gpt2": "model.family=gpt2",
    "bloom": "model.family=bloom",
    "gpt_moe": "model.family=gpt_moe parallel.ep=2",
    "normalized-head": "model.z_loss=0.01 model.mtp_depth=1 parallel.recompute=selective",
    "biases-tied": "model.family=qwen2 model.head=tied model.mtp_depth=1 parallel.loss_chunks=2",
    "plain-norms": "model.family=qwen3 ascend.fused.rms_norm=false train.freeze=[layers.0.mlp_norm.*]",
    "lora": "model.family=llama lora.targets=all lora.modules_to_save=[embedding,head]",
    "gathered-keys": "model.family=qwen3 model.kv_heads=2 parallel.cp=2 parallel.recompute=full",
    "one-micro-batch": "model.family=qwen3 model.head=tied parallel.dp=1 train.global_batch=2",
    "qwen3_moe": f"{QWEN3_MOE} parallel.ep=2 parallel.recompute=full",
    "glm4_moe": f"{GLM4_MOE} parallel.ep=4",
    "deepseek_v3": f"{DEEPSEEK} parallel.ep=2 model.mtp_depth=1",
}


@pytest.mark.ci
def test_the_counts_are_those_of_a_real_step(cli, virtual, tiny_recipe, tmp_path):
    job = ["--config", tiny_recipe, "device=auto", "train.precision=bf16", "data.eval=[]", "train.micro_batch=8"]
    (rank,) = cli("compile", *job, "--out", tmp_path / "graphs", "--json").json["ranks"]
    virtual(*MINDLLM, "train", *job, flags=["--trace=trace"])
    step = last_step(trace_of(tmp_path / "trace"))
    counted = len(trace.launches(step)), trace.kernel_bytes(step), trace.host_syncs(step)
    assert (rank["launches"], rank["kernel_bytes"], rank["host_syncs"]) == counted
    state = rank["memory_bytes"]["weights"] + rank["memory_bytes"]["optimizer"]
    assert state < rank["allocator_peak_bytes"] < 2 * rank["memory_bytes"]["peak"]


@pytest.mark.ci
def test_at_jit_level_o1_they_are_left_out_by_name(cli, tiny_recipe, tmp_path):
    report = cli("compile", "--config", tiny_recipe, "ascend.jit_level=O1", "--out", tmp_path, "--json").json
    assert [report["ranks"][0][name] for name in FIELDS] == [None] * 5 and report["ranks"][0]["matmul_flops"]
    assert "are left out: jit level O1" in json.dumps(report["notes"])


@pytest.mark.ci
@pytest.mark.parametrize(
    "layout",
    [
        "parallel.dp=2 parallel.mp=2 parallel.pp=2 parallel.sequence=true parallel.shard_optimizer=true",
        "model.family=gpt2 parallel.dp=2 parallel.pp=2 parallel.shard_optimizer=true",
        f"{QWEN3_MOE} model.layers=1 parallel.dp=4 parallel.ep=2",
    ],
)
def test_a_rank_alone_multiplies_and_sends_what_its_graph_says(monkeypatch, tmp_path, layout):
    steps = []
    monkeypatch.setattr("mindllm.rehearsal.costs.run_rank", lambda *job: steps.append(run_rank(*job)) or steps[-1])
    job = toy(layout, "train.precision=bf16 data.seq_length=256")
    report = compile_report(*job, tmp_path)
    assert len(steps) == len(report.ranks), report.notes
    for rank, (_, step) in zip(report.ranks, steps, strict=True):
        assert trace.matmul_flops(step.calls) == pytest.approx(rank.counts.matmul_flops, rel=1e-3)
        assert trace.sent_bytes(step.calls) == pytest.approx(rank.counts.sent_bytes.total(), rel=1e-3)
        assert 0 < rank.as_json()["exposed_share"] < 1
        assert f"exposed  {rank.back_end.exposed_share:.0%}" in rank.summary()
    if "ep=" in layout:  # The back end rewrites all-to-alls, but not in the graph that is counted.
        assert compile_report(*job, tmp_path, back_end=False).ranks == [replace(report.ranks[0], back_end=None)]


@pytest.mark.ci
def test_gathers_of_weights_and_the_backward_pass_s_collectives_can_overlap():
    """Without MindSpore's switches, nearly every byte of this layout is exposed."""
    layout = "parallel.dp=2 parallel.mp=4 parallel.sequence=true parallel.shard_optimizer=true train.global_batch=4"
    _, step = run_rank(*toy(layout, "train.precision=bf16 train.micro_batch=1 model.layers=3 model.head=plain"), 0)
    for name, size in (("HcclAllGather", 2), ("HcclReduceScatter", 2), ("HcclReduceScatter", 4)):
        every, exposed = (
            trace.sent_bytes([call for call in some if (call["call"], call["size"]) == (name, size)])
            for some in (trace.collectives(step.calls), trace.exposed(step.calls))
        )
        assert exposed < 0.7 * every, (name, size)


@pytest.mark.ci
def test_layers_of_packed_rows_are_recomputed_one_at_a_time():
    layout = "parallel.cp=2 parallel.recompute=full train.global_batch=2 train.precision=bf16 data.mask=segments"
    calls = [call["call"] for call in run_rank(*toy(layout), 0)[1].calls if "FlashAttention" in call["call"]]
    assert [name.endswith("Grad") for name in calls] == [False, False, False, True, False, True]


@pytest.mark.ci
@pytest.mark.parametrize(
    "layout",
    [
        "model.family=bloom train.global_batch=4 parallel.recompute=full",
        "model.family=llama parallel.shard_accumulators=true model.hidden=1024 model.ffn=4096",
    ],
    ids=["one-micro-batch", "sharded-accumulators"],
)
def test_gradients_that_are_summed_in_the_backward_pass_do_not_pile_up(layout, tmp_path):
    sizes = "model.layers=3 model.hidden=512 model.ffn=2048 model.heads=8 data.seq_length=1024 data.packing=false"
    config, arch = toy(
        sizes, "data.mask=segments train.precision=bf16 parallel.dp=2 parallel.shard_optimizer=true", layout
    )
    report = compile_report(config, arch, tmp_path)
    estimate = Planner(config, arch, find_chip(config.chip)).estimate(config).memory.peak
    assert report.ranks[0].back_end, report.notes
    assert report.ranks[0].back_end.allocator_peak_bytes == pytest.approx(estimate, rel=0.15)


def assert_passes(folder, *settings):
    report = compile_report(*toy(*settings), folder)
    assert all(rank.back_end for rank in report.ranks), report.notes


@pytest.mark.prove
@pytest.mark.parametrize("job", matrix.JOBS.values(), ids=matrix.JOBS)
def test_every_pair_of_options_passes_the_back_end(job, tmp_path):
    assert_passes(tmp_path, *matrix.overrides(job))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.ci if name == "gpt2" else pytest.mark.prove) for name in MODELS]
)
def test_overlap_makes_no_cycle_of_any_kind_of_layer(name, tmp_path):
    """Only the back end orders the sums of gradients, and only under flash attention does it move the products."""
    layout = "parallel.dp=2 parallel.mp=2 parallel.sequence=true parallel.shard_optimizer=true train.precision=bf16"
    assert_passes(tmp_path, layout, "data.mask=segments", MODELS[name])


@pytest.mark.prove
def test_the_allocators_peak_grows_in_proportion_to_a_cards_tokens():
    """The 128K recipe's width and layout. With a small vocabulary, the peak is in the layers at every length."""

    def peak(length):
        settings = ["model.weights=null", "model.layers=4", "model.vocab=1024", "parallel.recompute=none"]
        job = Job.load(RECIPES["qwen3/finetune_8b_128k"], [*settings, f"data.seq_length={length}"])
        return run_rank(job.config, job.architecture(), 0)[1].peak

    lengths = np.array([8192, 32768, 65536, 131072])
    peaks = np.array([peak(length) for length in lengths])
    growth = np.diff(peaks) / np.diff(lengths)
    print(f"peaks of {(peaks / 2**30).round(2)} GiB, and {growth.round()} bytes for each further token of a row")
    assert 0 < growth.max() < 1.1 * growth.min()
