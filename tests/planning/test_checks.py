import pytest

from mindllm.config.cluster import FusedConfig
from mindllm.planning import check_layout
from mindllm.planning.chips import chip_of_soc, find_chip
from mindllm.planning.kernels import execution
from tests.jobs import DEEPSEEK, INTERLEAVED, QWEN3_MOE, toy


@pytest.mark.parametrize(
    ("settings", "key", "remedy"),
    [
        ("model.heads=40 model.hidden=640 model.ffn=64 parallel.mp=3", "parallel.mp", "40 heads; choose 1, 2, 4 or 8"),
        ("model.kv_heads=2 parallel.mp=4", "parallel.mp", "choose 1 or 2"),
        ("parallel.mp=2 parallel.sequence=true data.seq_length=15", "parallel.sequence", "a multiple of 2"),
        ("parallel.pp=4", "parallel.pp", "choose from 1 to 2"),
        ("parallel.pp=2 parallel.stage_layers=[2,1]", "parallel.stage_layers", "add up to 2 layers"),
        ("parallel.pp=2 train.micro_batch=8", "train.global_batch", "at least 16"),
        ("parallel.interleave=2", "parallel.interleave", "set it to 1, or raise parallel.pp"),
        (f"{INTERLEAVED} parallel.interleave=3", "parallel.interleave", "choose at most 2"),
        (f"{INTERLEAVED} parallel.stage_layers=[2,2]", "parallel.stage_layers", "give 4 counts, one a chunk"),
        (f"{INTERLEAVED} train.global_batch=10", "train.global_batch", "not 5; make it a multiple of 4"),
        ("parallel.dp=3", "train.global_batch", "1, 2, 4 or 8"),
        ("train.micro_batch=3", "train.micro_batch", "choose 1, 2, 4 or 8"),
        ("parallel.dp=3 parallel.mp=2 train.global_batch=6", "parallel", "1, 2, 4 or a multiple of 8"),
        ("parallel.shard_accumulators=true", "parallel.shard_accumulators", "shard_optimizer"),
        ("chip=910A train.precision=bf16", "train.precision", "choose fp16"),
        ("parallel.dp=2 parallel.ep=2", "parallel.ep", "baichuan2 has no experts"),
        ("model.family=gpt_moe model.experts=6 parallel.dp=4 parallel.ep=4", "parallel.ep", "choose 1 or 2"),
        ("model.family=cpm lora.targets=[gate]", "lora.targets", "no gate"),
        (f"{QWEN3_MOE} lora.targets=[up,down]", "lora.targets", "routed experts take no adapter"),
        (
            f"{QWEN3_MOE} parallel.mp=2 parallel.ep=4",
            "parallel.ep",
            "dp x cp x mp (2) and the 8 experts; choose 1 or 2",
        ),
        (f"{DEEPSEEK} model.experts=24 parallel.dp=6 parallel.mp=4 parallel.ep=6", "parallel.ep", "sequence: true"),
        (f"{QWEN3_MOE} chip=910A train.precision=fp16", "chip", "choose a 910B"),
        ("model.family=gpt_moe model.experts=4 parallel.cp=2", "parallel.cp", "take their tokens from whole rows"),
        ("model.kv_heads=2 parallel.cp=4", "parallel.cp", "needs flash attention"),
        ("chip=H100", "chip", "910B2"),
        ("model.family=cpm data.seq_length=2048", "data.seq_length", "1024 learned positions"),
        ("parallel.pp=2 train.freeze=[embedding.*,layers.0.*]", "train.freeze", "stage 0"),
        (f"{INTERLEAVED} train.freeze=[embedding.*,layers.0.*]", "train.freeze", "starts at layer 0"),
        (f"{INTERLEAVED} train.freeze=[layers.2.*]", "train.freeze", "starts at layer 2"),
    ],
)
def test_an_impossible_job_is_refused_with_its_remedy(settings, key, remedy):
    assert remedy in dict(check_layout(*toy(settings)))[key]


@pytest.mark.parametrize(
    ("settings", "chip", "plain", "reason"),
    [
        ("train.precision=bf16", "910B2", [], None),
        ("train.precision=bf16 ascend.fused.rope=false", "910B2", ["rope"], None),
        ("train.precision=fp32", "910B2", ["flash_attention"], "fp16 or bf16"),
        ("train.precision=fp16 model.hidden=80", "910B2", ["flash_attention"], "a multiple of 16"),
        ("train.precision=fp16 model.dropout=0.1", "910B2", ["flash_attention"], "model.dropout"),
        ("train.precision=fp16", "910", ["flash_attention", "rms_norm", "rope", "swiglu", "adamw"], "a 910B"),
    ],
)
def test_a_kernel_gives_way_outside_its_limits_and_says_so(settings, chip, plain, reason):
    kernels = execution(*toy(settings, "data.mask=segments"), find_chip(chip)).kernels
    off = [name for name in FusedConfig.model_fields if not getattr(kernels, name)]
    assert [name for name in off if name != "varlen_attention"] == plain
    assert kernels.varlen_attention == kernels.flash_attention
    assert len(kernels.notices) == (len(plain) if reason else 0)
    assert all(reason in notice for notice in kernels.notices)


def test_the_910b_without_a_digit_is_a_first_generation_chip():
    assert chip_of_soc("Ascend910B").first_generation
    assert not chip_of_soc("Ascend910B3").first_generation
    assert chip_of_soc("Ascend310P3") is None
