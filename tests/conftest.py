import json
import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from hypothesis import settings

from tests.chat_model import write_chat_model
from tests.ports import free_ports

os.environ.setdefault("GLOG_v", "3")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# What `.ci/run` cannot install: other projects' files, a browser without root, and an S3 server without micromamba.
ALLOWED_SKIPS = ("MINDLLM_SAMPLES is not set", "chromium is not on the PATH", "moto checks no keys")


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail a test that is skipped for an unlisted reason")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--strict-skips") and not report.longrepr[2].endswith(ALLOWED_SKIPS):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]}, which is not among ALLOWED_SKIPS"
    return report


def from_environment(name):
    return os.environ.get(name) or pytest.skip(f"{name} is not set")


@pytest.fixture(scope="session")
def samples():
    """A folder of sample files that are not ours to ship."""
    return Path(from_environment("MINDLLM_SAMPLES"))


@pytest.fixture(scope="session")
def torch_python():
    """An interpreter that has torch and transformers."""
    return from_environment("MINDLLM_TORCH_PYTHON")


@pytest.fixture(scope="session")
def mindformers_python():
    """An interpreter that has MindFormers."""
    return from_environment("MINDLLM_MINDFORMERS_PYTHON")


@pytest.fixture
def free_port():
    return free_ports(1)[0]


@pytest.fixture(scope="session")
def cli():
    """Run `mindllm` in a process of its own and check its exit code. With `--json`, `.json` is what it printed."""

    def run(*arguments, code=0, program=("-m", "mindllm"), timeout=900, **options):
        command = [sys.executable, *map(str, (*program, *arguments))]
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
        assert done.returncode == code, done.stdout + done.stderr
        done.json = json.loads(done.stdout) if "--json" in arguments and done.stdout else None
        return done

    return run


@pytest.fixture(scope="session")
def tiny_recipe(tmp_path_factory):
    """A one-layer Baichuan2 on real text. Give each run an `output_dir` of its own."""
    folder = tmp_path_factory.mktemp("tiny")
    paragraphs = [" ".join(part.split()) for part in topics["specialnames"].split("\n\n") if len(part) > 80]
    for name, texts in (("train", paragraphs[20:]), ("held_out", paragraphs[:20])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (folder / "run.yaml").write_text(
        "device: cpu\n"
        "model: {family: baichuan2, layers: 1, hidden: 32, heads: 2, ffn: 64}\n"
        "tokenizer: {train_vocab: 400}\n"
        f"data: {{train: {folder}/train.jsonl, eval: {folder}/held_out.jsonl, seq_length: 32}}\n"
        "train: {steps: 6, global_batch: 8, micro_batch: 2}\n"
        "optimizer: {lr: 1e-2, eps: 1e-3}\n"
    )
    return folder / "run.yaml"


@pytest.fixture(scope="session")
def read_metrics():
    return lambda folder: [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat") / "model")
