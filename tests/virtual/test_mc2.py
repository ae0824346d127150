"""Products fused with their collectives, on real ranks, against the CPU."""

from functools import partial

import pytest

from mindllm import virtual
from mindllm.planning.checks import check_chip
from mindllm.planning.chips import find_chip
from mindllm.rehearsal.launches import launch_and_compare
from mindllm.virtual import mc2
from tests.jobs import toy
from tests.virtual.kit import BOUNDS, trace_of

WIDE = "model.hidden=512 model.ffn=512 model.layers=1"  # MindSpore fuses no product whose inner axis is under 256.


@pytest.mark.prove
@pytest.mark.parametrize(
    ("sequence", "kernels"),
    [(True, {"aclnnAllGatherMatmul", "aclnnMatmulReduceScatter"}), (False, {"aclnnMatmulAllReduce"})],
)
def test_a_job_with_fused_collectives_follows_the_cpu(monkeypatch, tmp_path, sequence, kernels):
    monkeypatch.setattr(virtual, "environment", partial(virtual.environment, trace=tmp_path))
    job = toy(WIDE, f"parallel.mp=2 parallel.sequence={sequence} train.precision=bf16 ascend.mc2=true")
    result = launch_and_compare(*job)
    print(f"\n{result.largest}")
    assert result.failure is None
    assert result.largest["gradient norm"] < BOUNDS["bf16"][1]  # A rehearsal's own bound lets a sum be 5% off.
    assert {call["call"] for call in trace_of(tmp_path)} & mc2.KERNELS.keys() == kernels


@pytest.mark.parametrize(("chip", "mp", "refused"), [("910B2", 8, False), ("910B2", 16, True), ("910C", 2, True)])
def test_it_is_refused_where_cann_lacks_a_kernel(chip, mp, refused):
    config, _ = toy(f"parallel.mp={mp} train.precision=bf16 ascend.mc2=true")
    assert [key for key, _ in check_chip(config, find_chip(chip))] == ["ascend.mc2"] * refused
