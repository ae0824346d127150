"""Layouts that MindSpore's Ascend partitioner compiled, replayed against one CPU device."""

import itertools

import pytest

from mindllm.errors import UserError
from mindllm.planning import check_layout
from mindllm.rehearsal.proof import compile_and_replay
from tests.jobs import DEEPSEEK, DPO, GLM4_MOE, INTERLEAVED, QWEN3_MOE, toy
from tests.rehearsal import matrix

JOBS = matrix.JOBS.values()
MODELS = matrix.OPTIONS["model"]
EIGHT_CARDS = "parallel.dp=2 parallel.mp=2 parallel.pp=2 parallel.shard_optimizer=true"
EVERYTHING = (
    f"{EIGHT_CARDS} parallel.shard_accumulators=true parallel.sequence=true parallel.recompute=selective "
    "model.layers=3 train.global_batch=12 train.precision=bf16 data.mask=segments"
)
EXPERTS, SEQUENCE = "model.family=gpt_moe", "parallel.sequence=true train.precision=bf16"
PACKED = "train.precision=bf16 data.mask=segments"  # flash attention takes the samples' ends
GATHERED = f"model.family=qwen3 model.head_dim=16 model.kv_heads=2 {PACKED}"  # by more than 2, cp must gather the keys
ADAPTERS = "lora.rank=2 lora.dropout=0.1"
EXTRAS = {
    "experts-everything": f"{EXPERTS} model.layers=4 model.mtp_depth=1 {EIGHT_CARDS} parallel.ep=2 {SEQUENCE}",
    "experts-ep-4": f"{EXPERTS} parallel.dp=4 parallel.ep=4 train.global_batch=16 chip=910 train.precision=fp16",
    "experts-two-copies": f"{EXPERTS} model.top_k=2 parallel.dp=4 parallel.ep=2 parallel.mp=2 train.global_batch=16 "
    "parallel.shard_optimizer=true parallel.recompute=full",
    "experts-on-one-stage": f"{EXPERTS} model.layers=3 parallel.pp=2 parallel.dp=2 model.dropout=0.1",
    "lora-everything": f"{ADAPTERS} lora.targets=[query,output,gate,down] {EIGHT_CARDS} {SEQUENCE}",
    "lora-tied": f"model.family=bloom {ADAPTERS} lora.targets=[value,up,down] {EIGHT_CARDS} parallel.recompute=full",
    "lora-experts": f"{EXPERTS} {ADAPTERS} parallel.dp=2 parallel.ep=2 parallel.shard_optimizer=true "
    "parallel.shard_accumulators=true",
    "fp32-reduce": "parallel.dp=2 parallel.fp32_reduce=true train.micro_batch=4 parallel.shard_optimizer=true "
    f"{EXPERTS} parallel.ep=2 parallel.mp=2 {SEQUENCE}",
    "dropless-copies": f"{QWEN3_MOE} parallel.dp=2 parallel.mp=2 parallel.ep=2 parallel.shard_optimizer=true "
    "parallel.shard_accumulators=true model.shared_experts=1",
    "dropless-partial-rope": f"{GLM4_MOE} parallel.mp=2 parallel.pp=2 parallel.ep=2 {SEQUENCE} model.mtp_depth=1",
    "dropless-selective": f"{DEEPSEEK} parallel.dp=2 parallel.ep=2 parallel.recompute=selective train.precision=bf16 "
    "model.mtp_depth=1",
    "latent-lora": f"{DEEPSEEK} {ADAPTERS} lora.targets=all parallel.mp=2 parallel.ep=2 {SEQUENCE} model.q_lora_rank=0",
    "window-band": "model.family=mistral model.sliding_window=5 model.rope_scaling.kind=dynamic model.positions=8 "
    f"model.rope_scaling.factor=4 parallel.mp=2 parallel.dp=2 {SEQUENCE} data.mask=segments data.packing=false",
    "window-packed": "model.family=mistral model.sliding_window=5 parallel.pp=2 train.precision=bf16",
    "packed-window": f"model.family=mistral model.sliding_window=5 {PACKED} parallel.dp=2 parallel.recompute=full",
    "gathered-keys": f"{GATHERED} parallel.cp=4 parallel.shard_optimizer=true parallel.recompute=full",
    "gathered-keys-eight": f"{GATHERED} parallel.dp=2 parallel.cp=2 parallel.mp=2 parallel.sequence=true",
    "gathered-causal": f"{GATHERED} model.kv_heads=1 parallel.cp=2 data.packing=false parallel.pp=2",
    "gathered-window": f"{GATHERED} model.kv_heads=1 model.family=mistral model.sliding_window=5 parallel.cp=2 "
    "data.packing=false",
    "cp-dynamic-rope": "model.family=llama model.rope_scaling.kind=dynamic model.positions=8 "
    f"model.rope_scaling.factor=4 parallel.cp=2 {ADAPTERS} lora.targets=all",
    "cp-latent-dropless": f"{DEEPSEEK} {PACKED} parallel.cp=2 parallel.mp=2 parallel.ep=4 parallel.sequence=true "
    "model.mtp_depth=1",
    "chunked-tied": "model.family=gpt2 parallel.pp=2 parallel.loss_chunks=3 model.mtp_depth=1",
    "large-vocabulary": f"model.vocab=601 model.z_loss=0.01 parallel.mp=2 {SEQUENCE}",
    "mtp-untied": f"model.mtp_depth=2 {EIGHT_CARDS} train.precision=bf16",
    "mtp-plain-head": "model.family=llama model.mtp_depth=2 parallel.pp=2 train.global_batch=4",
    "dpo-everything": f"{DPO} model.z_loss=0.01 {EVERYTHING}",
    "dpo-cp": f"{DPO} parallel.dp=2 parallel.cp=2 train.micro_batch=1 {PACKED} parallel.loss_chunks=2 {ADAPTERS}",
    "dpo-experts": f"{DPO} {QWEN3_MOE} parallel.dp=2 parallel.ep=2 parallel.shard_optimizer=true "
    "parallel.shard_accumulators=true data.packing=false",
    "dpo-interleaved": f"{DPO} {INTERLEAVED} chip=910 train.precision=fp16",
    "frozen-beside-sharded": "train.freeze=[embedding.*,layers.*.mlp.*] parallel.dp=2 parallel.shard_optimizer=true",
}
INTERLEAVINGS = {
    "tied": "model.family=gpt2",
    "sharded": "model.family=llama model.layers=5 parallel.dp=2 parallel.shard_optimizer=true parallel.recompute=full "
    "train.precision=bf16 train.global_batch=16",
    "dropless": f"{QWEN3_MOE} model.mtp_depth=1 parallel.mp=2 parallel.ep=2 {SEQUENCE}",
    "experts": f"{EXPERTS} model.mtp_depth=1",
    "accumulators": f"{QWEN3_MOE} model.layers=6 parallel.dp=2 parallel.shard_optimizer=true "
    "parallel.shard_accumulators=true train.precision=bf16",
    "four-stages": "model.family=llama model.layers=8 parallel.pp=4 train.global_batch=16 "
    "train.freeze=[layers.1.*,layers.6.*]",
}


def assert_matches(*settings, as_is=True):
    config, arch = toy(*settings)
    assert not check_layout(config, arch)
    report = compile_and_replay(config, arch, as_is=as_is)
    assert report.passed, report.summary()
    assert 0 < max(report.largest.values()) <= 1e-5
    return report


def test_a_padded_vocabulary_alibi_and_max_z_loss_split_over_mp():
    assert_matches(MODELS["alibi"], "parallel.mp=2 model.z_loss=0.01 model.layers=1 train.global_batch=2")


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(f"{MODELS['alibi']} {EVERYTHING}", id="alibi-everything", marks=pytest.mark.ci),
        pytest.param(
            f"{MODELS['cpm']} {EIGHT_CARDS} chip=910 train.precision=fp16 model.dropout=0.2 parallel.recompute=full",
            id="cpm-on-910",
            marks=pytest.mark.prove,
        ),
    ],
)
def test_eight_cards(settings):
    assert_matches(settings)


@pytest.mark.ci
def test_grouped_keys_and_adapters_split_over_mp():
    model = f"model.family=llama model.kv_heads=2 model.layers=1 {ADAPTERS} lora.targets=[query,value,output,down]"
    assert_matches(model, SEQUENCE, "parallel.mp=2 train.global_batch=2")


@pytest.mark.ci
def test_packed_rows_split_over_cp_with_gathered_keys_and_a_chunked_loss():
    layout = "parallel.cp=2 parallel.shard_optimizer=true parallel.loss_chunks=2 train.global_batch=4"
    assert_matches(GATHERED, "model.kv_heads=1 model.layers=1", layout)


@pytest.mark.ci
def test_one_card_loops_over_its_micro_batches():
    assert_matches("train.precision=bf16 model.layers=1")


@pytest.mark.ci
def test_experts_split_over_two_ranks_with_a_further_head():
    """The head is tied, micro-batches accumulate, and each loss reads a norm's result directly."""
    assert_matches(EXPERTS, "model.top_k=2 model.mtp_depth=1 parallel.dp=2 parallel.ep=2 parallel.recompute=selective")


@pytest.mark.prove
@pytest.mark.parametrize("settings", EXTRAS.values(), ids=EXTRAS)
def test_experts_adapters_and_further_heads(settings):
    assert_matches(settings)


@pytest.mark.prove
@pytest.mark.parametrize("settings", INTERLEAVINGS.values(), ids=INTERLEAVINGS)
def test_interleaved_pipelines(settings):
    assert_matches(INTERLEAVED, settings)


@pytest.mark.prove
@pytest.mark.parametrize("layout", ["parallel.dp=2", "parallel.mp=2", EIGHT_CARDS], ids=["dp", "mp", "eight"])
@pytest.mark.parametrize("model", ["cpm", "rope", "alibi"])
def test_each_model_on_the_basic_layouts(model, layout):
    assert_matches(MODELS[model], layout)


@pytest.mark.prove
@pytest.mark.parametrize("job", JOBS, ids=matrix.JOBS)
def test_every_pair_of_options(job):
    assert_matches(*matrix.overrides(job))


@pytest.mark.prove
@pytest.mark.parametrize(
    "family", ["llama model.kv_heads=2", "qwen2 model.kv_heads=2", "qwen3 model.kv_heads=2 model.head_dim=32", "bloom"]
)
def test_the_other_families_on_eight_cards(family):
    assert_matches(f"model.family={family}", EIGHT_CARDS, "train.precision=bf16")


@pytest.mark.prove
def test_bf16_with_every_fused_kernel_and_everything_on():
    assert not assert_matches(MODELS["rope"], EVERYTHING).notes


@pytest.mark.prove
def test_sizes_that_are_not_powers_of_two():
    sizes = "model.heads=12 model.hidden=192 model.ffn=120 model.layers=3 data.seq_length=20 train.global_batch=18"
    layout = "parallel.dp=3 parallel.mp=4 parallel.pp=2 parallel.shard_optimizer=true parallel.sequence=true"
    assert_matches("model.position_scheme=alibi train.precision=bf16", sizes, layout)


@pytest.mark.prove
def test_four_stages_with_a_tied_table_and_frozen_layers():
    assert_matches("model.family=gpt2 model.layers=5 parallel.pp=4 train.global_batch=10 train.freeze=[layers.*.mlp.*]")


@pytest.mark.prove
def test_alibi_in_its_compressed_form_for_long_causal_rows():
    long_rows = "data.seq_length=4096 data.packing=false data.mask=segments train.global_batch=1 train.micro_batch=1"
    report = assert_matches(MODELS["alibi"], long_rows, "train.precision=bf16 parallel.mp=2", as_is=False)
    assert "of 1040 tokens" in report.summary()


def test_a_model_too_large_to_replay_is_refused_at_once():
    with pytest.raises(UserError, match="Leave out --as-is"):
        compile_and_replay(*toy("model.layers=500 model.hidden=8192"), as_is=True)


def test_the_matrix_has_every_pair_that_is_possible():
    """Each rule of `is_possible` names two options, so any job near a covered one shows whether a pair is."""
    covered = set().union(*map(matrix.pairs, JOBS))
    choices = [(name, choice) for name, option in matrix.OPTIONS.items() for choice in option]
    for first, second in itertools.combinations(choices, 2):
        if first[0] != second[0] and any(matrix.is_possible(job | dict([first, second])) for job in JOBS):
            assert (first, second) in covered
