"""The commands of the README and the tutorial, taken from the pages and run as written, by bash."""

import math
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from mindllm.checkpoint import for_inference, open_checkpoint, open_start
from mindllm.checkpoint.transforms import in_stored_dtype
from mindllm.config import Config
from tests.markdown import blocks
from tests.test_installation import Environment

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
INTRODUCTION, *SECTIONS = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8").split("\n## ")
PARTS = dict(section.split("\n", 1) for section in SECTIONS)
PRETRAIN, FINE_TUNE, PREPARE, LAUNCH = PARTS  # A new part needs a test.


def follow(text, folder, programs, **variables):
    """Run the `sh` blocks in one shell, with `programs` first on the path. The `text` blocks must be in its output."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    environment["PATH"] = f"{programs}{os.pathsep}{environment['PATH']}"
    script = "PS4='+ $SECONDS s: '\nset -eux\n" + "".join(blocks(text, "sh"))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(["bash", "-c", script], cwd=folder, env=environment, **options) as shell:
        try:
            output = shell.communicate(timeout=1800)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)  # whatever it left in the background
    print(output)
    assert shell.returncode == 0 and "Traceback" not in output
    assert [shown for shown in blocks(text, "text") if shown not in output] == []
    return output


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The programs of an installed copy, which cannot reach the checkout."""
    environment = Environment(tmp_path_factory.mktemp("installed"))
    environment.create_with_only(f"git+{ROOT.as_uri()}")
    return environment.interpreter.parent


def test_no_command_lies_outside_the_parts_and_the_readme_names_none_that_they_lack():
    assert not blocks(INTRODUCTION, "sh")
    named = re.findall(r"^\|.*?\| `(\w+)` \|", README, re.MULTILINE)
    assert named and set(named) <= set(re.findall(r"^mindllm (\w+)", "".join(SECTIONS), re.MULTILINE))


@pytest.mark.prove
def test_the_readme(tmp_path):
    """`make test` is held to one file, since the rest of that tier has a run of its own."""
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path], check=True)
    try:
        output = follow(README, tmp_path, Path(sys.base_prefix, "bin"), PYTEST_ADDOPTS="tests/test_console.py")
    finally:
        subprocess.run(["rm", "-rf", tmp_path / ".venv"], check=True)  # MindSpore takes 3 GB
    assert "Rehearsal passed on dp 2 x mp 2" in output and re.search(r"= \d+ passed", output)


@pytest.mark.prove
def test_pretraining_is_killed_resumed_and_exported(installed, tmp_path, read_metrics):
    follow(PARTS[PRETRAIN], tmp_path, installed)
    metrics = read_metrics(tmp_path / "output/quickstart")
    assert [line["step"] for line in metrics] == list(range(1, 301)) and metrics[-1]["eval_loss"] < 4
    assert "LlamaForCausalLM" in (tmp_path / "exported/config.json").read_text()


@pytest.mark.prove
def test_the_fine_tuned_model_is_the_same_in_transformers(installed, tmp_path, read_metrics, torch_python):
    from tests.checkpoint.test_references import assert_transformers_agrees

    assert '"model": "output/smollm2_dpo"' in follow(PARTS[FINE_TUNE], tmp_path, installed)
    run = tmp_path / "output/smollm2_lora"
    assert read_metrics(run)[-1]["eval_loss"] < 0.1
    tuned = read_metrics(tmp_path / "output/smollm2_dpo")
    assert tuned[0]["loss"] == pytest.approx(math.log(2), abs=1e-4) and tuned[-1]["eval_accuracy"] > 0.7
    unmerged = open_start(Config(), open_checkpoint(run / "checkpoints/step_000040"))
    rounded = in_stored_dtype(for_inference(unmerged), unmerged)
    assert_transformers_agrees(torch_python, tmp_path / "merged", rounded, tmp_path)


@pytest.mark.prove
def test_a_13b_job_is_planned_rehearsed_and_compiled_offline(installed, tmp_path):
    follow(PARTS[PREPARE], tmp_path, installed, HF_HUB_OFFLINE="1")
    assert (tmp_path / "graphs/rank_0.mindir").is_file() and (tmp_path / "report.html").is_file()


@pytest.mark.prove
def test_two_workers_are_examined_and_launched(installed, tmp_path, read_metrics, free_port):
    follow(PARTS[LAUNCH], tmp_path, installed, MASTER_PORT=str(free_port))
    assert len(read_metrics(tmp_path / "output/quickstart")) == 40
    assert (tmp_path / "output/quickstart/logs/worker_1.log").is_file()
