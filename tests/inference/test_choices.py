"""Multiple choice through `eval` and `train`, and lm-evaluation-harness through our adapter."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml

import mindllm
from mindllm.config import Config, dump_config
from mindllm.errors import UserError
from tests.api.results import assert_as_promised
from tests.data.kit import write_lines
from tests.data.test_questions import write_csv

SUBJECTS = {"sums": 9, "small_products": 14}
HEADING = "The following are multiple choice questions (with answers) about {}.\n\n"
COLUMNS = ["question", *"ABCD", "answer"]


def questions(subject, split):
    random = np.random.default_rng(list(f"{subject}{split}".encode()))
    count = 2 if split == "dev" else SUBJECTS[subject]
    numbers = random.integers(10 ** random.integers(1, 6, (count, 5))).astype(str).tolist()
    return [[f"What is {first}?", *options, str(random.choice(list("ABCD")))] for first, *options in numbers]


@pytest.fixture(scope="module")
def job(chat_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("choices")
    for subject in SUBJECTS:
        for split in ("dev", "test"):
            write_csv(folder / split / f"{subject}_{split}.csv", questions(subject, split))
        rows = [[10 + number, *row[:5]] for number, row in enumerate(questions(subject, "test"))]
        write_csv(folder / "val" / f"{subject}_val.csv", [["id", *COLUMNS[:5]], *rows])
    sources = {"eval": [str(folder / "test"), str(folder / "val")], "seq_length": 320}
    return Config(device="cpu", output_dir=str(folder / "run"), model={"weights": str(chat_model)}, data=sources)


@pytest.fixture(scope="module")
def result(job):
    return mindllm.evaluate(job, shots=2)


def test_accuracy_is_by_subject_and_in_all_and_unanswered_questions_get_a_file_to_submit(result):
    assert_as_promised("eval on questions", result)
    with open(result["answers_file"], "rb") as file:
        answers = json.load(file)
    right = {
        subject: [
            answers[subject][str(10 + number)] == row[-1] for number, row in enumerate(questions(subject, "test"))
        ]
        for subject in SUBJECTS
    }
    subjects = next(iter(result["sources"].values()))["subjects"]
    assert subjects == {name: {"accuracy": np.mean(own), "questions": len(own)} for name, own in right.items()}
    assert result["accuracy"] == pytest.approx(sum(map(sum, right.values())) / 23) and result["accuracy"] > 0
    assert len({letter for own in answers.values() for letter in own.values()}) > 1
    assert f"  sums: accuracy {np.mean(right['sums']):.2%} on 9 questions" in str(result)


def test_training_scores_the_questions_as_eval_does(job, result, read_metrics, tmp_path):
    text = write_lines(tmp_path / "text.jsonl", [{"text": "Answer: C"}])
    settings = [f"data.train={text}", f"output_dir={tmp_path}", "train.steps=1", "train.global_batch=2"]
    with pytest.raises(UserError, match="val has no answers"):
        mindllm.train(job, settings)
    mindllm.train(job, [*settings, f"data.eval={job.data.eval[0].path}", "data.eval_shots=2", "data.packing=false"])
    [line] = read_metrics(tmp_path)
    assert line["initial_eval_accuracy"] == pytest.approx(result["accuracy"]) and "eval_accuracy" in line
    assert line["initial_eval_loss"] == pytest.approx(result["loss"], abs=1e-5)
    with pytest.raises(UserError, match="--shots is for multiple-choice questions"):
        mindllm.evaluate(job, [f"data.eval={text}"], shots=1)


def test_questions_have_no_replies_to_generate_and_no_answer_takes_the_place_of_another(job, tmp_path):
    with pytest.raises(UserError, match="--generate is for replies"):
        mindllm.evaluate(job, generate=True)
    again = shutil.copytree(job.data.eval[1].path, tmp_path / "val")
    with pytest.raises(UserError, match="has a question 10 already"):
        mindllm.evaluate(job, [f"data.eval=[{job.data.eval[1].path}, {again}]"])


def test_it_warns_where_packing_moves_a_questions_score(job, caplog):
    dynamic = [
        "model.rope_scaling={kind: dynamic, factor: 8}",
        "model.positions=64",
        f"data.eval={job.data.eval[0].path}",
    ]
    losses = []
    for packing in (False, True):
        losses.append(mindllm.evaluate(job, [*dynamic, f"data.packing={packing}"])["loss"])
        assert ("set data.packing=false" in caplog.text) == packing
    assert losses[0] != pytest.approx(losses[1], abs=1e-5)


def write_tasks(folder, greedy):
    """MMLU's task for each subject, and one of each other kind. `greedy` is a prompt and its likeliest next text."""

    def task(name, splits, **fields):
        files = {split: str(write_lines(folder / f"{name}_{split}.jsonl", own)) for split, own in splits.items()}
        source = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": files}, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(source | fields))
        return name

    names = [
        task(
            subject,
            {it: [dict(zip(COLUMNS, row, strict=True)) for row in questions(subject, it)] for it in ("dev", "test")},
            output_type="multiple_choice",
            description=HEADING.format(subject.replace("_", " ")),
            doc_to_text="{{question}}\nA. {{A}}\nB. {{B}}\nC. {{C}}\nD. {{D}}\nAnswer:",
            doc_to_choice=list("ABCD"),
            doc_to_target="answer",
            num_fewshot=2,
            fewshot_split="dev",
            fewshot_config={"sampler": "first_n"},
        )
        for subject in SUBJECTS
    ]
    texts = [greedy, ("", "From nothing"), ("很长的" * 37, "。"), ("a<|im_start|>b", " c d")]
    pairs = {"test": [{"before": before, "after": after} for before, after in texts]}
    fields = {"doc_to_text": "before", "doc_to_target": "after", "target_delimiter": ""}
    names.append(task("next", pairs, output_type="loglikelihood", **fields))
    names.append(
        task("rolling", pairs, output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="{{before}}.")
    )
    until = {"until": ["a", "e", "o"], "max_gen_toks": 24, "do_sample": False}
    prompts = {"test": pairs["test"][:1] + pairs["test"][2:]}
    return [*names, task("free", prompts, output_type="generate_until", generation_kwargs=until, **fields)]


@pytest.mark.ci
def test_the_harness_gets_what_it_gets_from_transformers_and_eval_agrees(job, result, torch_python, tmp_path):
    prompts = [f"Count {number}" for number in range(8)]
    replies = zip(prompts, mindllm.predict(job, prompts=prompts, max_new_tokens=1)["outputs"], strict=True)
    greedy = next((prompt, it["text"]) for prompt, it in replies if it["text"].isascii() and it["text"].isalnum())
    tasks = write_tasks(tmp_path, greedy)
    (tmp_path / "job.config").write_text(dump_config(job))
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}

    def harness(python, module, model, arguments):
        command = [python, "-m", module, "--model", model, "--model_args", arguments, "--device", "cpu"]
        command += ["--include_path", ".", "--tasks", ",".join(tasks), "--log_samples", "--output_path", model]
        cache = {"HF_DATASETS_CACHE": str(tmp_path / f"{model}_cache")}
        subprocess.run(command, cwd=tmp_path, env=os.environ | offline | cache, check=True)
        scores = json.loads(next((tmp_path / model).rglob("results_*.json")).read_bytes())["results"]
        lines = {task: next((tmp_path / model).rglob(f"samples_{task}_*")).read_bytes().splitlines() for task in tasks}
        return scores, {task: [json.loads(line)["filtered_resps"] for line in own] for task, own in lines.items()}

    scores, ours = harness(sys.executable, "mindllm.harness", "mindllm", "config=job.config")
    expected, theirs = harness(
        torch_python, "lm_eval", "hf", f"pretrained={job.model.weights},dtype=float32,max_length=320"
    )
    assert ours.pop("free") == theirs.pop("free")
    assert scores["next"]["acc,none"] == expected["next"]["acc,none"] == 0.25
    for task in ours:
        found, wanted = (np.array(side[task]).reshape(-1, 1 if task == "rolling" else 2) for side in (ours, theirs))
        difference = np.abs(found[:, 0].astype(float) - wanted[:, 0].astype(float)).max()
        print(f"\n{task}: the log-likelihoods differ by {difference:.1e}")
        assert difference < 1e-3 and found[:, 1:].tolist() == wanted[:, 1:].tolist()
    for subject, own in next(iter(result["sources"].values()))["subjects"].items():
        assert own["accuracy"] == scores[subject]["acc,none"] == expected[subject]["acc,none"]
    answers = next(it["answers"] for it in result["sources"].values() if "answers" in it)
    for subject, own in answers.items():
        assert list(own.values()) == ["ABCD"[np.array(it)[:, 0].astype(float).argmax()] for it in theirs[subject]]
