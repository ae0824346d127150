"""A model that has learned three replies by heart, through the commands."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import mindllm
from mindllm.cli import main
from mindllm.config import Config
from mindllm.errors import UserError
from tests.api.results import assert_as_promised

ROOT = Path(__file__).parents[2]
REPLIES = {"Where is it?": "在北京的东边。", "Who wrote it?": "Nobody knows who did.", "Thanks": "不客气"}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("by_heart")
    records = [{"instruction": prompt, "output": reply} for prompt, reply in REPLIES.items()]
    records.append({"instruction": "Thanks", "output": "Glad to help.", "history": [list(REPLIES.items())[1]]})
    (folder / "talk.json").write_text(json.dumps(records))
    (folder / "run.yaml").write_text(
        f"output_dir: {folder}/run\ndevice: cpu\n"
        "model: {family: qwen2, layers: 1, hidden: 64, heads: 4, kv_heads: 2, positions: 256}\n"
        "tokenizer: {train_vocab: 310}\n"
        f"data: {{train: {folder}/talk.json, eval: {folder}/talk.json, seq_length: 128, packing: false}}\n"
        "train: {steps: 120, global_batch: 4}\noptimizer: {lr: 5e-3}\ngeneration: {batch: 3}\n"
    )
    mindllm.train(folder / "run.yaml")
    return folder / "run.yaml"


def test_eval_generates_against_the_references(recipe):
    scores = mindllm.evaluate(recipe, generate=True)
    assert_as_promised("eval --generate", scores)
    lines = [json.loads(line) for line in Path(scores["predictions"]).read_text(encoding="utf-8").splitlines()]
    assert [(line["preds"], line["tgts"]) for line in lines] == [(x, x) for x in [*REPLIES.values(), "Glad to help."]]
    assert (scores["rougeL"], scores["bleu"], scores["replies"]) == pytest.approx((100, 100, 4))
    assert "BLEU 100.00 on 4 replies" in str(scores)


def test_chat_streams_each_reply_and_remembers_the_conversation(cli, recipe):
    done = cli("chat", "--config", recipe, "--json", input="Who wrote it?\r\n\nThanks")
    assert_as_promised("chat", done.json)
    assert [output["text"] for output in done.json["outputs"]] == ["Nobody knows who did.", "Glad to help."]
    assert "Nobody knows who did.\nGlad to help.\n" in done.stderr


def test_the_flag_for_a_system_prompt_reaches_the_prompt(recipe, capfd):
    assert main(["predict", "--config", str(recipe), "--system", "Be brief. " * 200, "--prompt", "Thanks"]) == 2
    assert "Prompt 1" in capfd.readouterr().err  # It is too long only with the system prompt.


@pytest.mark.parametrize("role", ["MS_WORKER", "MS_SCHED"])
def test_chat_is_refused_under_msrun(monkeypatch, role):
    monkeypatch.setenv("MS_ROLE", role)
    with pytest.raises(UserError, match="cannot run under msrun"):
        mindllm.chat(Config(), messages=["Thanks"])


@pytest.fixture
def msrun(recipe, free_port, tmp_path):
    """Run a script of run/ on two workers. Gives the exit code, and the logs of both workers and of the scheduler."""

    def run(script, *arguments):
        programs = Path(sys.executable).parent
        flags = ["--worker_num=2", "--local_worker_num=2", "--master_addr=127.0.0.1", f"--master_port={free_port}"]
        command = [programs / "msrun", *flags, "--join=True", ROOT / "run" / script, "--config", recipe, *arguments]
        environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        done = subprocess.run(command, cwd=tmp_path, env=environment, timeout=100, capture_output=True)
        return done.returncode, [
            (tmp_path / f"{name}.log").read_text() for name in ("worker_0", "worker_1", "scheduler")
        ]

    return run


@pytest.mark.ci
def test_two_workers_under_msrun_score_as_one(recipe, msrun):
    code, logs = msrun("run_eval.py", "parallel.dp=2", "train.micro_batch=1", "--json")
    assert code == 0, logs
    alone = mindllm.evaluate(recipe)
    for log in logs[:2]:
        [scores] = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
        assert (scores["loss"], scores["tokens"]) == pytest.approx((alone["loss"], alone["tokens"]), rel=1e-4)


@pytest.mark.ci
def test_msrun_ends_on_a_layout_that_cannot_generate(msrun):
    code, logs = msrun("run_predict.py", "parallel.dp=2", "--prompt", "Thanks")
    assert code != 0 and any("generation splits a model by mp alone" in log for log in logs)


@pytest.mark.parametrize(("prompt", "message"), [("", "Prompt 2 is empty"), ("北 " * 300, "leave room for 192")])
def test_a_bad_prompt_is_refused_before_mindspore_starts(cli, recipe, prompt, message):
    done = cli("predict", "--config", recipe, "--prompt", "Thanks", prompt, code=2)
    assert message in done.stderr and "MindSpore" not in done.stderr
