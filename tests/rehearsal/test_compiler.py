"""The parameters of a real, partitioned engine take and give back a rank's state."""

from functools import partial

import numpy as np
import pytest

from mindllm.checkpoint import InitialWeights
from mindllm.errors import RunError
from mindllm.rehearsal.compiler import on_simulated_ranks
from mindllm.rehearsal.processes import run_apart
from tests.jobs import toy


def load_and_save(config, arch, world):
    from mindllm.training.engine import Engine

    engine = Engine(config, arch, world)
    engine.compile_step()
    engine.load(InitialWeights(arch, 0))
    return list(engine.pieces()), [name for name, parameter in engine.parameters.items() if not parameter.has_init]


@pytest.mark.ci
def test_a_partitioned_engine_holds_its_own_slices_and_nothing_else():
    layout = "parallel.dp=2 parallel.mp=2 parallel.pp=2 parallel.shard_optimizer=true train.precision=bf16"
    config, arch = toy(layout)
    ((pieces, allocated),) = on_simulated_ranks(config, [7], partial(load_and_save, config, arch))
    assert "accu_grads.head.weight" in allocated
    assert not [name for name in allocated if "layers.0" in name or "embedding" in name]
    assert {piece.name for piece in pieces} >= {"head.weight", "layers.1.mlp.up.weight"}
    for piece in pieces:
        assert np.array_equal(piece.values, InitialWeights(arch, 0).read(piece.kind, piece.name, piece.region))


def test_a_failure_in_another_process_is_reported_with_its_task():
    with pytest.raises(RunError, match=r"(?s)the second failed.*ValueError.*invalid literal"):
        run_apart({"the first": partial(int, "1"), "the second": partial(int, "x")})
