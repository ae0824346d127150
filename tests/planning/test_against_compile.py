"""The planner's formulas against the graphs that `mindllm compile` counts. The recipes' test has the full depths."""

import pytest

from mindllm import Config
from mindllm.api.job import Job
from mindllm.config.loading import with_overrides
from mindllm.planning.chips import find_chip
from mindllm.planning.report import as_json
from mindllm.planning.search import Planner
from mindllm.rehearsal import compile_report
from tests.planning.kit import assert_formulas_hold

# At full width, but four layers deep: the time to compile grows with the depth alone.
BASE = "model.layers=4 data.seq_length=4096 data.mask=segments train.precision=bf16 train.micro_batch=1"
SHARDED, SEQUENCE = "parallel.shard_optimizer=true", "parallel.sequence=true"
SELECTIVE, FULL = "parallel.recompute=selective", "parallel.recompute=full"
CHUNKED_SHARDS = "parallel.loss_chunks=8 parallel.shard_accumulators=true"
ONE_DENSE = "model.layers=3 model.dense_layers=[0]"
FIRST_GENERATION = "chip=910A train.precision=fp16 data.seq_length=1024"
# By name: the model; dp, mp and pp; the global batch; and other settings.
LAYOUTS = {
    "dp": ("baichuan2 7b", (8, 1, 1), 8, f"{SHARDED} data.packing=false model.z_loss=2e-4"),
    "sequence": ("llama 8b", (2, 4, 1), 4, f"{SHARDED} {SEQUENCE} {SELECTIVE}"),
    "mp": ("qwen2 7b", (1, 4, 1), 2, "train.micro_batch=2"),
    "qk_norm": ("qwen3 32b", (2, 4, 1), 4, f"{SHARDED} {SEQUENCE} {SELECTIVE}"),
    "recomputed": ("llama 13b", (4, 1, 1), 8, f"{FULL} train.micro_batch=2"),
    "alibi": ("baichuan2 13b", (2, 8, 1), 4, f"{SHARDED} {SEQUENCE} {FULL} data.mask=tril"),
    "pipeline": ("bloom 7b1", (2, 2, 2), 6, f"{SHARDED} parallel.stage_layers=[3,1] data.packing=false"),
    "four_stages": ("llama 3b", (1, 1, 4), 5, SELECTIVE),
    "accumulators": ("llama 7b", (4, 2, 1), 8, f"{SHARDED} {SEQUENCE} parallel.shard_accumulators=true"),
    "dropout": ("cpm 2.6b", (4, 2, 1), 32, f"{FIRST_GENERATION} model.dropout=0.1 train.micro_batch=4 data.mask=tril"),
    "plain_kernels": ("baichuan2 13b", (2, 4, 1), 8, f"{FIRST_GENERATION} {SHARDED} {SELECTIVE} train.micro_batch=4"),
    "fp32": ("llama 1.1b", (2, 1, 1), 2, "train.precision=fp32 data.seq_length=2048"),
    "one_card": ("qwen2 1.5b", (1, 1, 1), 3, "train.freeze=[embedding.*,layers.0.*]"),
    "lora": ("baichuan2 7b", (8, 1, 1), 16, "lora.rank=16"),
    "lora_split": ("llama 7b", (2, 2, 1), 2, f"{SEQUENCE} {FULL} lora.dropout=0.1 lora.targets=[query,value,up,down]"),
    "experts": ("gpt_moe 1.3b-32", (8, 1, 1), 32, f"{SHARDED} parallel.ep=4 data.seq_length=2048 train.micro_batch=2"),
    "experts_split": ("gpt_moe 0.35b-64", (2, 2, 1), 2, f"{SEQUENCE} parallel.ep=2 model.top_k=2 data.seq_length=2048"),
    "dropless": ("qwen3_moe 30b-a3b", (4, 2, 1), 8, f"{SHARDED} {SEQUENCE} parallel.ep=4 model.layers=2"),
    "dropless_whole": ("qwen3_moe 30b-a3b", (2, 1, 1), 2, f"{FULL} model.layers=2"),
    "latent": ("deepseek_v3 671b", (4, 4, 2), 8, f"{SHARDED} {SEQUENCE} parallel.ep=16 model.dense_layers=[0,1]"),
    "latent_recomputed": ("deepseek_v3 671b", (8, 2, 1), 16, f"{SHARDED} {SEQUENCE} {FULL} parallel.ep=8 {ONE_DENSE}"),
    "latent_lora": ("deepseek_v3 671b", (8, 2, 1), 16, f"{SEQUENCE} parallel.ep=16 {ONE_DENSE} lora.targets=all"),
    "partial_rope": ("glm4_moe 106b-a12b", (2, 4, 1), 2, f"{SELECTIVE} parallel.ep=8 {ONE_DENSE} model.mtp_depth=1"),
    "window": ("mistral 7b-v0.1", (2, 2, 1), 2, "data.seq_length=8192 model.layers=2"),
    "further_tokens": ("llama 8b", (2, 1, 2), 4, f"{SHARDED} model.mtp_depth=1"),
    "ulysses": ("qwen3 8b", (1, 2, 1), 1, f"{SHARDED} {SEQUENCE} parallel.cp=4 data.seq_length=16384 model.layers=2"),
    "gathered_keys": ("qwen2 7b", (1, 1, 1), 2, f"{SHARDED} {FULL} parallel.cp=8 data.seq_length=32768 model.layers=2"),
    "interleaved": ("llama 1.1b", (2, 1, 2), 8, f"{SHARDED} parallel.interleave=2"),
    "chunked_loss": ("qwen3 8b", (8, 1, 1), 8, f"{SHARDED} parallel.loss_chunks=8 data.seq_length=8192 model.layers=2"),
    "chunked_shards": ("qwen3 8b", (8, 1, 1), 24, f"{SHARDED} {CHUNKED_SHARDS} model.layers=1"),
    "packed": ("llama 1.1b", (2, 1, 1), 4, "train.micro_batch=2 data.seq_length=32768 model.layers=1"),
    "staged_shards": ("llama 7b", (2, 1, 2), 4, f"{SHARDED} parallel.shard_accumulators=true model.layers=2"),
}


def job(name, more=""):
    model, (dp, mp, pp), rows, others = LAYOUTS[name]
    family, size = model.split()
    mesh = f"parallel.dp={dp} parallel.mp={mp} parallel.pp={pp} train.global_batch={rows}"
    return with_overrides(Config(), f"{BASE} model.family={family} model.size={size} {mesh} {others} {more}".split())[0]


def assert_formulas_hold_for(config, folder):
    arch = Job.load(config).architecture()
    assert_formulas_hold(config, arch, compile_report(config, arch, folder, back_end=False).as_json())


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.prove] * (name != "sequence")) for name in LAYOUTS]
)
def test_four_layers_at_full_width(name, tmp_path):
    config = job(name)
    assert_formulas_hold_for(config, tmp_path)


@pytest.mark.prove
def test_alibi_that_is_bounded_for_fp16(tmp_path):
    config = job("alibi", "train.precision=fp16 data.seq_length=8192")
    assert_formulas_hold_for(config, tmp_path)


@pytest.mark.prove
@pytest.mark.parametrize("name", ["dp", "mp", "sequence", "accumulators", "ulysses"])
def test_launches_and_overlap_are_the_back_ends(name, tmp_path):
    config = job(name, "model.layers=2")
    arch = Job.load(config).architecture()
    (rank,) = compile_report(config, arch, tmp_path).as_json()["ranks"]
    (stage,) = as_json(Planner(config, arch, find_chip(config.chip)).estimate(config))["stages"]
    print(*(f"\n{key} {stage[key]:.3g}, not {rank[key]:.3g}" for key in ("launches", "exposed_share")))
    assert stage["launches"] == pytest.approx(rank["launches"], rel=0.05)
    assert stage["exposed_share"] == pytest.approx(rank["exposed_share"], abs=0.1)
