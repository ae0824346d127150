import json
from dataclasses import replace

import pytest

from mindllm.checkpoint import InitialWeights
from mindllm.config import Config
from mindllm.doctor import devices
from mindllm.doctor.devices import compare
from mindllm.doctor.trial import run_trial
from mindllm.families import resolve_architecture
from mindllm.rehearsal.comparison import for_comparison, one_device
from mindllm.spec.params import FIRST_MOMENT
from tests.api.results import assert_as_promised

MODEL = {"family": "baichuan2", "layers": 1, "hidden": 32, "heads": 2, "ffn": 48, "vocab": 50, "dropout": 0.1}
CONFIG = for_comparison(Config(device="cpu", model=MODEL, data={"seq_length": 16}, train={"precision": "fp16"}))
ARCH = resolve_architecture(CONFIG.model)
NAME = "layers.0.mlp.down.weight"


@pytest.fixture(scope="module")
def rank(tmp_path_factory):
    return run_trial(CONFIG, ARCH, tmp_path_factory.mktemp("trial"))[0]


@pytest.fixture(scope="module")
def judge():
    reference = one_device(CONFIG, ARCH).steps
    return lambda rank: compare("trial", [rank], reference, InitialWeights(ARCH, CONFIG.seed), "fp16")


def with_last_step(rank, **changes):
    return replace(rank, steps=[*rank.steps[:-1], replace(rank.steps[-1], **changes)])


def test_fp16_with_dropout_agrees_with_fp32_and_skips_the_forced_overflow(rank, judge):
    assert judge(rank).verdict == "ok"
    assert rank.skipped_overflow and not any(step.result.overflow for step in rank.steps)


@pytest.mark.parametrize("factor", [1.05, float("nan")])
def test_one_wrong_gradient_fails_by_name(rank, judge, factor):
    slices = rank.steps[-1].slices
    faulty = [replace(p, values=p.values * factor) if (p.kind, p.name) == (FIRST_MOMENT, NAME) else p for p in slices]
    finding = judge(with_last_step(rank, slices=faulty))
    assert finding.verdict == "FAILED" and f"gradient of {NAME} differs most" in finding.detail


def test_a_tensor_that_no_rank_holds_fails(rank, judge):
    assert judge(with_last_step(rank, slices=[p for p in rank.steps[-1].slices if p.name != NAME])).verdict == "FAILED"


def test_a_wrong_loss_fails(rank, judge):
    result = rank.steps[-1].result
    assert judge(with_last_step(rank, result=replace(result, loss=result.loss * 1.01))).verdict == "FAILED"


@pytest.mark.ci
def test_other_dropout_masks_fail(judge, tmp_path):
    assert judge(run_trial(CONFIG, replace(ARCH, dropout=0.11), tmp_path)[0]).verdict == "FAILED"


@pytest.mark.prove
def test_two_cpu_workers_stand_in_for_a_larger_layout(cli, tiny_recipe, tmp_path):
    layout = ["parallel={dp: 2, mp: 2}", "train.precision=bf16", f"output_dir={tmp_path}"]
    done = cli("doctor", "--config", tiny_recipe, *layout, "--json")
    report = json.loads((tmp_path / "doctor/report.json").read_text())
    assert report["passed"] and report["findings"] == done.json["findings"]
    assert_as_promised("doctor", done.json)
    findings = {finding["subject"]: finding for finding in report["findings"]}
    assert findings["dp 2 x mp 1 x pp 1 in fp16, with dropout, against one CPU device"]["verdict"] == "ok"
    assert (findings["forced overflow"]["verdict"], findings["kernels"]["verdict"]) == ("ok", "skipped")
    assert min(findings["memory of stage 0, shrunken"]["figures"].values()) > 0


def test_where_nothing_can_be_compiled_the_memory_is_only_measured(rank, tmp_path, monkeypatch):
    monkeypatch.setattr(devices.host, "installed", lambda _: "2.12.0")
    monkeypatch.setattr(devices, "run_trial", lambda *_, **__: [rank])
    (finding,) = devices.Examination(CONFIG, ARCH, cards=1, folder=tmp_path).memory()
    assert (finding.verdict, finding.figures) == ("note", {"measured_bytes": rank.peak_bytes})


def test_an_output_dir_that_cannot_be_written_is_named(cli, tiny_recipe):
    assert (
        "Choose another output_dir"
        in cli("doctor", "--config", tiny_recipe, f"output_dir={tiny_recipe}", code=2).stderr
    )


def test_a_failure_is_exit_code_1_and_no_trial_runs(cli, tiny_recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "")
    done = cli("doctor", "--config", tiny_recipe, "device=ascend", f"output_dir={tmp_path}", code=1)
    assert "no card is visible" in done.stdout
    assert [path.name for path in (tmp_path / "doctor").iterdir()] == ["report.json"]
