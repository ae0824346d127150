"""The parameters of a real, partitioned engine take and give back a rank's state."""

from functools import partial

import numpy as np
import pytest

from mindllm import virtual
from mindllm.checkpoint import InitialWeights
from mindllm.errors import RunError
from mindllm.planning.chips import find_chip
from mindllm.rehearsal.compiler import compile_ranks
from mindllm.rehearsal.operators import broken_limits
from mindllm.rehearsal.processes import run_in_subprocesses
from mindllm.runtime.setup import start_simulated
from tests.jobs import toy


def load_and_save(config, arch, rank):
    from mindllm.training.engine import TrainEngine

    engine = TrainEngine(config, arch, start_simulated(config, rank))
    engine.compile()
    engine.load(InitialWeights(arch, 0))
    return list(engine.state_dict()), [name for name, parameter in engine.parameters.items() if not parameter.has_init]


@pytest.mark.ci
def test_a_partitioned_engine_holds_its_own_slices_and_nothing_else():
    layout = "parallel.dp=2 parallel.mp=2 parallel.pp=2 parallel.shard_optimizer=true train.precision=bf16"
    config, arch = toy(layout)
    card = virtual.environment(find_chip(config.chip), 1, alone=True)
    ((slices, allocated),) = run_in_subprocesses({"rank 7": partial(load_and_save, config, arch, 7)}, card)
    assert "accu_grads.head.weight" in allocated
    assert not [name for name in allocated if "layers.0" in name or "embedding" in name]
    assert {tensor.name for tensor in slices} >= {"head.weight", "layers.1.mlp.up.weight"}
    for tensor in slices:
        assert np.array_equal(tensor.values, InitialWeights(arch, 0).read(tensor.kind, tensor.name, tensor.region))


@pytest.mark.ci
def test_a_stage_that_uses_nothing_of_its_batch_still_reads_its_queue():
    stages = "model.family=gpt2 model.layers=4 parallel.pp=4 data.packing=false train.precision=bf16"
    (middle,) = compile_ranks(*toy(stages), [1])
    assert [node.operator for node in middle.step.nodes()].count("GetNext") == 1


@pytest.mark.ci
def test_a_910a_is_given_no_product_in_fp32_and_no_scatter():
    (rank,) = compile_ranks(*toy("model.family=gpt_moe chip=910A train.precision=fp16"), [0])
    assert not list(broken_limits(rank.step, first_generation=True))
    (later,) = compile_ranks(*toy("model.family=gpt_moe train.precision=fp16 ascend.fused.adamw=false"), [0])
    assert {"MatMul", "InplaceScatterAdd"} <= {
        node.operator for node, _ in broken_limits(later.step, first_generation=True)
    }


def test_a_failure_in_another_process_is_reported_with_its_task():
    with pytest.raises(RunError, match=r"(?s)the second failed.*ValueError.*invalid literal"):
        run_in_subprocesses({"the first": partial(int, "1"), "the second": partial(int, "x")})
