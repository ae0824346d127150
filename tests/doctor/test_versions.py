import re
from importlib import metadata
from pathlib import Path

import pytest

from mindllm.doctor import versions


def failures(cards=0):
    return [str(finding) for finding in versions.check_versions(cards) if finding.verdict == "FAILED"]


@pytest.fixture(autouse=True)
def no_cann(monkeypatch):
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)


def test_this_environment_passes_without_cann():
    assert failures() == []


@pytest.mark.parametrize(("name", "found", "required"), [("mindspore", "2.3.1", ">=2.7"), ("numpy", "2.1.0", "<2")])
def test_an_unsupported_package_is_one_line_with_found_and_required(monkeypatch, name, found, required):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda package: found if package == name else real(package))
    assert failures() == [f"FAILED  {name}: found {found}; mindllm requires {required}"]


def test_cann_is_held_to_the_releases_that_mindspore_lists(tmp_path, monkeypatch):
    info = tmp_path / "compiler" / "version.info"
    info.parent.mkdir()
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    info.write_text(f"Version={versions.accepted_cann()[-1]}.0\n")
    assert failures(cards=8) == []
    info.write_text("Version=7.5.0.1.129\nversion_dir=8.0.RC3\n")
    (line,) = failures(cards=8)
    assert "CANN: found 7.5.0.1.129; MindSpore 2." in line and " or ".join(versions.accepted_cann()) in line


def test_cards_without_cann_fail():
    assert "set_env.sh" in failures(cards=8)[0]


def test_the_requirements_are_those_of_the_package():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert f'requires-python = "{versions.REQUIRED["python"]}"' in project
    assert re.search(f'"numpy.*,{versions.REQUIRED["numpy"]}"', project)
