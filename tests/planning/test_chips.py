import os
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from mindllm.api.checking import plan
from mindllm.errors import UserError
from mindllm.mesh import Mesh
from mindllm.planning import check_layout
from mindllm.planning.chips import CHIPS_VARIABLE, chip_of_soc, find_chip, known_chips
from mindllm.planning.timing import link_rates, timer
from mindllm.spec.cost import OpCounts
from mindllm.spec.execution import Execution
from tests.jobs import toy

FIGURES = ["memory_gb", "pool_gb", "tflops", "fp32_tflops", "memory_gbps", "linked_cards", "link_gbps", "network_gbps"]


@pytest.fixture
def correct(tmp_path, monkeypatch):
    def write(text, encoding="utf-8"):
        (tmp_path / "chips.yaml").write_text(text, encoding)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv(CHIPS_VARIABLE, "chips.yaml")

    return write


def test_every_figure_of_every_chip_has_a_source():
    for chip in known_chips().values():
        sources = dict(chip.sources)
        assert set(sources) == {*FIGURES, "runtime_mib"} - ({"fp32_tflops"} if chip.first_generation else set())
        assert not any(source.endswith("chips.yaml") for source in sources.values())


def test_every_pool_leaves_room_for_five_hccl_groups():
    for chip in known_chips().values():
        assert chip.pool_gb * 1024 + 5 * 400 <= chip.runtime_mib <= chip.memory_gb * 1024, chip.name


@pytest.fixture(scope="module")
def socs():
    """The names of the 910 series in MindSpore's Ascend back end."""
    libraries = list(Path(find_spec("mindspore").origin).parent.glob("lib/plugin/libmindspore_ascend.so*"))
    if not libraries:
        pytest.skip("this MindSpore has no Ascend back end")
    found = re.findall(rb"(Ascend910[\w-]{1,8})\0", libraries[0].read_bytes())
    return set(map(bytes.decode, found))


def test_mindspore_and_mindllm_know_each_others_chips(socs, correct):
    assert len(socs) > 10
    for soc in socs:
        assert find_chip(soc) == chip_of_soc(soc)
        assert find_chip(soc).first_generation == (not re.search(r"910(B\d|_)", soc))
    correct("chips:\n  mine: {" + ", ".join(f"{figure}: 16" for figure in FIGURES) + "}\n")
    assert {chip.soc_name for chip in known_chips().values()} <= socs


@pytest.mark.parametrize("name", ["Ascend910_9392", "910_9362", "Ascend910B4-1", "910C"])
def test_a_plan_takes_canns_names(name):
    chip = plan(overrides=["model.family=llama", "model.size=1b", "train.precision=bf16", f"chip={name}"], cards=1)[
        "chip"
    ]
    assert (chip["name"], chip["pool_gb"]) == (name.removeprefix("Ascend"), 58)


def test_a_bare_910b_is_not_taken_for_the_first_generation():
    with pytest.raises(UserError, match="910B1"):
        find_chip("910B")


def test_the_first_generation_has_no_rate_in_fp32_and_is_still_timed():
    config, chip = toy("train.precision=fp32")[0], find_chip("910A")
    assert chip.fp32_tflops is None
    work = OpCounts(matmul=1e12)
    assert timer(Execution(precision=config.train.precision, seq_length=16), chip)(work, work).matmul > 0


def test_sixteen_dies_share_a_server_and_its_switches():
    def rate(chip, **mesh):
        return link_rates(Mesh(**mesh), find_chip(chip))["mp"]

    assert rate("910C", mp=2) == pytest.approx(196) == rate("910C", mp=16)
    assert rate("910C", mp=32) < 196
    assert (rate("910B2", mp=2), rate("910B2", mp=8)) == pytest.approx((28, 196))
    assert rate("910B2", mp=16) < 196
    assert link_rates(Mesh(dp=16, ep=16), find_chip("910C"))["ep"] == pytest.approx(196)


def test_what_the_runtime_offers_follows_a_corrected_memory(correct):
    correct("chips:\n  Ascend910B4: {memory_gb: 64, pool_gb: 58}\n  910B2: {pool_gb: 50}\n")
    assert (find_chip("910B4").runtime_mib, find_chip("910B2C").runtime_mib) == (65536, 62432)
    assert find_chip("Ascend910B2C").pool_gb == 50


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_correction_changes_only_what_it_names(correct, tmp_path, encoding):
    before = dict(known_chips())
    correct("version: 1\nchips:\n  910B4: {memory_gb: 64, pool_gb: {value: 58, source: 机房}}\n", encoding)
    chip = find_chip("910B4")
    assert (chip.memory_gb, chip.pool_gb, chip.tflops) == (64, 58, before["910B4"].tflops)
    assert dict(chip.sources)["pool_gb"] == "机房"
    assert dict(chip.sources)["memory_gb"] == os.environ[CHIPS_VARIABLE] == str(tmp_path / "chips.yaml")
    assert find_chip("910B2") == before["910B2"]


def test_a_new_chip_is_known_everywhere(correct):
    correct("chips:\n  910B2C: {" + ", ".join(f"{figure}: 16" for figure in FIGURES) + "}\n")
    assert check_layout(*toy("chip=910B2C")) == []
    assert chip_of_soc("Ascend910B2C").linked_cards == 16


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("chips:\n  910B2:\n    tflop: 300", r"yaml:3: chips.910B2.tflop: unknown key.*tflops"),
        ("chips:\n  910B2:\n    tflops: fast", r"yaml:3: chips.910B2.tflops: expected a number.*`fast`"),
        ("chips:\n  910B2:\n    link_gbps: 0", r"yaml:3: chips.910B2.link_gbps: expected a number of at least"),
        ("chips:\n  910B2:\n    tflops: nan", r"yaml:3: chips.910B2.tflops: expected"),
        ("chips:\n  910B2:\n    tflops: {source: me}", r"yaml:3: chips.910B2.tflops: expected a number"),
        ("chips:\n  910B4: {pool_gb: 58}", r"yaml:2: chips.910B4: pool_gb \(58\) is more than memory_gb \(32\)"),
        ("chips:\n  910B4: {runtime_mib: 29}", r"yaml:2: chips.910B4.runtime_mib: .* 27648 to 32768"),
        ("chips:\n  910B4: {fp32_tflops: {source: me}}", r"yaml:2: chips.910B4: it needs fp32_tflops"),
        ("chips:\n  910b2: {tflops: 300}", r"yaml:2: chips.910b2: .*910B2.* needs memory_gb"),
        ("chips:\n  910B2: {tflops: 1}\n  910B2: {tflops: 2}", r"yaml:3: chips.910B2: already set"),
        ("910B2: {tflops: 300}", r"yaml:1: 910B2: unknown key.* version, chips"),
        ("chips: [910B2]", r"yaml:1: chips: expected a block"),
        ("version: 2\nchips: {}", r"yaml:1: version: this mindllm reads version 1"),
    ],
)
def test_a_mistake_in_the_corrections_is_placed(correct, text, message):
    correct(text)
    with pytest.raises(UserError, match=message):
        known_chips()


def test_a_missing_file_of_corrections_is_not_passed_over(monkeypatch, tmp_path):
    monkeypatch.setenv(CHIPS_VARIABLE, str(tmp_path / "absent.yaml"))
    with pytest.raises(UserError, match=CHIPS_VARIABLE):
        known_chips()
