"""The formulas against worked examples and the placements. `test_against_compile.py` has the graphs."""

import math

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mindllm.mesh import Mesh
from mindllm.planning import check_layout
from mindllm.planning.chips import find_chip
from mindllm.planning.estimate import in_flight
from mindllm.planning.search import Planner
from mindllm.spec.cost import Cost
from mindllm.spec.decoder import decoder_spec
from mindllm.spec.placement import shards
from tests.jobs import toy

LLAMA = "model.family=llama model.head=plain model.vocab=64 model.layers=4 train.precision=bf16"
BLOCK, HEAD, TOKENS = 4 * 64 * 64 + 3 * 64 * 96, 64 * 64, 8 * 16


def stages(*settings):
    config, arch = toy(LLAMA, *settings)
    return Planner(config, arch, find_chip(config.chip)).estimate(config).stages


@pytest.mark.parametrize(
    ("settings", "products"),
    [
        ("", 3 * (4 * BLOCK + HEAD)),
        ("parallel.recompute=full", 3 * (4 * BLOCK + HEAD) + 4 * (BLOCK - 64 * 96)),  # nothing reads `down`'s result
        ("train.freeze=[layers.*,head.*]", 2 * (4 * BLOCK + HEAD)),
        ("train.freeze=[embedding.*,layers.*,final_norm.*]", 4 * BLOCK + 2 * HEAD),
        ("parallel.loss_chunks=4", 3 * (4 * BLOCK + HEAD) + HEAD),
        ("model.mtp_depth=1", 3 * (5 * BLOCK + 2 * HEAD + 2 * 64 * 64)),
    ],
)
def test_a_weight_costs_two_flops_a_token_for_each_product_that_is_needed(settings, products):
    assert stages(settings)[0].counts.matmul == 2 * TOKENS * products


def test_a_stage_keeps_one_micro_batch_for_itself_and_each_later_stage():
    _, second, third, _ = stages("parallel.pp=4 train.micro_batch=1 data.seq_length=4096 data.mask=segments")
    flash = 64 * 4 + 2 * 4 * 64  # statistics, and q, k, v and the output
    kept = 4096 * (flash + 2 * (4 * 64 + 3 * 96))  # each norm's two sides; gate, up and their product
    assert second.memory.transient - third.memory.transient == pytest.approx(kept, rel=0.01)


@pytest.mark.parametrize(
    ("stage", "micro_batches", "held"), [(0, 8, [7, 4]), (1, 8, [5, 4]), (3, 8, [4, 1]), (0, 4, [4, 4])]
)
def test_an_interleaved_stage_holds_the_chunks_of_its_warm_up(stage, micro_batches, held):
    assert in_flight(Mesh(pp=4, interleave=2), stage, micro_batches) == held


@settings(max_examples=60)
@given(
    family=st.sampled_from(["cpm", "baichuan2", "bloom", "qwen2", "gpt_moe"]),
    mesh=st.sampled_from([(1, 1, 1), (4, 1, 1), (2, 2, 2), (1, 2, 4), (4, 2, 3)]),
    options=st.sets(
        st.sampled_from(
            [
                "parallel.shard_optimizer=true",
                "parallel.ep=2",
                "model.mtp_depth=2",
                "lora.targets=[query,up]",
                "train.freeze=[embedding.tokens,layers.3.attention.*,layers.*.mlp_norm.*]",
            ]
        )
    ),
)
def test_the_state_is_that_of_the_shards_which_each_rank_loads(family, mesh, options):
    dp, mp, pp = mesh
    layout = f"parallel.dp={dp} parallel.mp={mp} parallel.pp={pp} train.global_batch=16 train.micro_batch=1"
    options = sorted(option for option in options if family == "gpt_moe" or ".ep=" not in option)
    config, arch = toy(f"model.family={family} model.layers=7 train.precision=fp16", layout, *options)
    assume(not check_layout(config, arch))
    for index, stage in enumerate(Planner(config, arch, find_chip("910B2")).estimate(config).stages):
        held = shards(decoder_spec(arch, config.train.freeze), Mesh.of(config.parallel), index * dp * mp)
        assert stage.memory.weights == 2 * sum(math.prod(shard.shape) for shard in held)
        assert stage.memory.optimizer == 12 * sum(math.prod(shard.shape) for shard in held if shard.param.trained)


@given(st.lists(st.tuples(*[st.integers(0, 9)] * 3), min_size=1, max_size=5), st.integers(1, 3))
def test_costs_add_up_to_the_peak_of_a_walk_forward_and_back(operators, times):
    alive, peak = sum(kept for kept, _, _ in operators * times), 0
    for kept, scratch, left in reversed(operators * times):
        peak = max(peak, alive + scratch)
        alive += left - kept
    peak = max(peak, alive)
    cost = (
        sum((Cost(saved_bytes=kept, peak_bytes=kept + more, grad_bytes=left) for kept, more, left in operators), Cost())
        * times
    )
    assert (cost.peak_bytes, cost.grad_bytes) == (peak, alive)
