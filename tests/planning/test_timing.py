import runpy
import statistics
from dataclasses import replace
from pathlib import Path

import pytest

from mindllm.mesh import Mesh
from mindllm.planning.chips import find_chip
from mindllm.planning.estimate import StageEstimate
from mindllm.planning.timing import FITTED, Efficiency, link_rates, step_seconds, timer
from mindllm.spec.cost import OpCounts, ring
from mindllm.spec.execution import Execution

CHIP = find_chip("910B2")
PEAK = Efficiency(1, 1, 1)


def stage(micro_batches, each=0.0, once=0.0):
    """One that computes for `each` seconds a micro-batch, and updates for `once`."""
    work = OpCounts(matmul=each * CHIP.tflops * 1e12), OpCounts(traffic=once * CHIP.memory_gbps * 1e9)
    return StageEstimate(*work, micro_batches, None, 0, 0)


def run(micro_batches, **mesh):
    return Execution(mesh=Mesh(**mesh), precision="bf16", seq_length=16, micro_batches=micro_batches)


@pytest.mark.parametrize(("interleave", "bubble"), [(1, 3), (2, 1.5)])
def test_an_even_pipeline_idles_for_one_chunk_of_each_other_stage(interleave, bubble):
    seconds = step_seconds(run(8, pp=4, interleave=interleave), [stage(8, each=1, once=0.5)] * 4, CHIP, PEAK)
    assert (seconds.matmul, seconds.operators, seconds.bubble) == pytest.approx((8, 0.5, bubble))


def test_the_slowest_stage_sets_the_pace():
    assert step_seconds(run(8, pp=2), [stage(8, each=1), stage(8, each=3)], CHIP, PEAK).total == pytest.approx(25)


@pytest.mark.parametrize(
    ("axis", "when", "overlaps", "exposed"),
    [
        ("dp", "once", False, 5),
        ("dp", "once", True, 5 - 3),  # behind one micro-batch, however many there are
        ("dp", "each", True, 4 * (5 - 3)),
        ("mp", "each", True, 4 * (5 - 1)),  # behind the weights' gradients alone
    ],
)
def test_only_exposed_communication_is_charged(axis, when, overlaps, exposed):
    layout, quiet = run(4, **{axis: 2}), stage(4, each=3)
    sent = OpCounts.sending(axis, 5 * CHIP.link_gbps * 1e9, overlaps)
    sending = replace(quiet, **{when: getattr(quiet, when) + sent})
    assert step_seconds(layout, [sending], CHIP, PEAK).communication == pytest.approx(exposed)


def test_launches_and_the_last_queries_of_gathered_keys_are_charged():
    work = OpCounts(attention=CHIP.tflops * 1e12, launches=1000)
    busy = timer(run(1, cp=8, cp_ulysses=2), CHIP, PEAK._replace(launch_us=5))(work, work)
    assert busy == pytest.approx((7 / 4, 0.005, 0))


def test_pairwise_links_give_the_measured_growth_of_a_collective_with_its_group():
    """The GB/s of a tensor all-gathered on 910B cards, from https://github.com/gameofdimension/limulidae."""
    measured = {2: 38, 4: 64, 8: 149}
    shares = [rate * ring(mp) / link_rates(Mesh(mp=mp), CHIP)["mp"] for mp, rate in measured.items()]
    assert min(shares) > 0.5 and max(shares) < 1.25 * min(shares)


def test_a_group_that_leaves_the_server_waits_for_the_network():
    across = link_rates(Mesh(dp=4, mp=8, pp=2, ep=4), CHIP)
    assert across["mp"] == pytest.approx(7 * CHIP.link_gbps)
    assert [across[axis] for axis in ("dp", "ep", "pp")] == pytest.approx([CHIP.network_gbps] * 3)
    # Eight neighbours each take an eighth of the tensor to the other server.
    assert ring(16) / link_rates(Mesh(dp=16), CHIP)["dp"] == pytest.approx(1 / 8 / 28 + 1 / 16 / 25)


def test_the_constants_are_the_fit_and_predict_the_published_speeds_left_out_of_it():
    script = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "planner_fit.py")
    fitted = list(script["fit"](script["PUBLISHED"]))
    assert fitted == pytest.approx(list(FITTED), rel=0.03), "run benchmarks/planner_fit.py"
    assert statistics.median(map(abs, script["left_out_errors"](lambda row: row.model))) < 0.2
