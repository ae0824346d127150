import json

import pytest

from mindllm import doctor
from mindllm.config import Config
from mindllm.doctor import devices
from mindllm.doctor.report import chip_file, without_secrets
from mindllm.families import FAMILIES
from mindllm.planning.chips import find_chip
from mindllm.result import Finding

SECRET = "s3cr3t/with+signs"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:pw@proxy:8080/a", "https://[hidden]@proxy:8080/a"),
        ("GET 'https://obs/k?AccessKeyId=A&Signature=b%3D' failed", "GET 'https://obs/k?[hidden]&[hidden]' failed"),
        ("set ascend.fused.rope=false, or ask me@example.org", "set ascend.fused.rope=false, or ask me@example.org"),
    ],
)
def test_what_a_url_may_hold_is_hidden(text, shown):
    assert without_secrets(text) == shown


@pytest.mark.parametrize("name", ["OBS_SECRET_ACCESS_KEY", "HF_TOKEN", "MINDLLM_API_KEY", "MS_SK"])
def test_no_credential_reaches_the_report_or_the_screen(tmp_path, monkeypatch, name):
    monkeypatch.setenv(name, SECRET)
    monkeypatch.setenv("HCCL_IF_BASE_PORT", "61000")
    crash = [Finding("layout", "FAILED", f"The end of its log:\nKeyError: {SECRET}")]
    monkeypatch.setattr(devices.Examination, "findings", lambda _: crash)
    result = doctor.examine(Config(device="cpu", output_dir=str(tmp_path)), FAMILIES["gpt2"].smallest)
    report = (tmp_path / "doctor/report.json").read_text()
    assert "KeyError: [hidden]" in str(result) and SECRET not in f"{result} {report}"
    assert json.loads(report)["environment"]["HCCL_IF_BASE_PORT"] == "61000"
    assert not (tmp_path / "doctor/chips.yaml").exists()


def test_a_chip_file_corrects_only_what_was_measured_and_only_when_it_is_named(tmp_path, monkeypatch):
    chip = find_chip("910B4")
    figures = [{"tflops": 231.2345}, {"runtime_mib": 62432}, {"sent_gbps": 3.0}]
    (tmp_path / "chips.yaml").write_text(chip_file(chip, [Finding("", "note", "", each) for each in figures]))
    monkeypatch.chdir(tmp_path)
    assert find_chip("910B4") == chip
    monkeypatch.setenv("MINDLLM_CHIPS", "chips.yaml")
    found = find_chip("910B4")
    assert (found.tflops, found.runtime_mib, found.memory_gb, found.link_gbps) == (231.2, 62432, 61, chip.link_gbps)
    assert dict(found.sources)["tflops"].startswith("measured by mindllm doctor")
