import json
import os
import random
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mindllm import runtime, virtual
from mindllm.checkpoint import Saver, history
from mindllm.config import Config
from mindllm.data import Report, collate
from mindllm.data.dataset import StoredDataset
from mindllm.data.types import IGNORE, Origin, PackedSequence
from mindllm.doctor.trial import on_devices
from mindllm.inference.engine import InferenceEngine
from mindllm.planning.chips import find_chip
from mindllm.training.state import TrainState
from tests.api.results import assert_as_promised
from tests.checkpoint.test_references import logits_of
from tests.checkpoint.toys import RandomState, open_toy, rank_slices
from tests.inference.test_prompts import Bytes
from tests.jobs import label_logprobs

TOKENIZER = SimpleNamespace(encode=lambda text: [14 + int(text[-1])])  # options on both halves of the vocabulary
BLANKS = 11


@cache
def task(zero_shot):
    """Packed rows of unequal samples, and their scores from each sample's own logits.

    The first seven blanks are given the answer that the model prefers, and the others another one.
    """
    generator, candidates = np.random.default_rng(0), 3 if zero_shot else 1
    ids = generator.integers(37, size=(BLANKS, candidates, 8), dtype=np.int32)
    lengths = generator.integers(2, 8, size=(BLANKS, candidates))
    logits = logits_of(open_toy("llama_tied"), ids.reshape(-1, 8)).reshape(*ids.shape, -1)
    losses = np.log(np.exp(logits).sum(-1, keepdims=True)) - logits
    samples, target_losses = [], []
    for blank in range(BLANKS):
        if zero_shot:
            each = [losses[blank, k, range(n), ids[blank, k, 1 : n + 1]] for k, n in enumerate(lengths[blank])]
            answer = (np.argmin([one.mean() for one in each]) + (blank >= 7)) % 3
            target_losses += np.concatenate(each).tolist()
            for k, n in enumerate(lengths[blank]):
                samples.append((ids[blank, k, :n], ids[blank, k, 1 : n + 1], Origin(0, 1, blank, k, answer)))
        else:
            n = lengths[blank, 0]
            answer = (logits[blank, 0, n - 1, 14:24].argmax() + (blank >= 7)) % 10
            target_losses.append(losses[blank, 0, n - 1, 14 + answer])
            samples.append((ids[blank, 0, :n], [*[IGNORE] * (n - 1), 14 + answer], Origin(0, 1, blank, -1, answer)))
    random.Random(0).shuffle(samples)
    rows = []
    for start in range(0, len(samples), 2):
        tokens, labels, origins = zip(*samples[start : start + 2], strict=True)
        rows.append(
            PackedSequence(np.concatenate(tokens), np.concatenate(labels), np.array(list(map(len, tokens))), origins)
        )
    report = Report(rows=len(rows), targets=len(target_losses))
    stored = StoredDataset(rows.__getitem__, np.array([row.counts() for row in rows]), report, "", ["dev.json"], 0)
    return stored, {"loss": np.mean(target_losses), "accuracy": 7 / BLANKS, "blanks": BLANKS}


def test_every_blank_counts_once_and_every_target_has_its_log_probability():
    config = Config(device="cpu", data={"seq_length": 16}, train={"micro_batch": 4})
    scores, logprobs = scores_on(task(False)[0], task(True)[0], config, runtime.start(config))
    assert scores == [pytest.approx(task(zero_shot)[1], rel=1e-5) for zero_shot in (False, True)]
    np.testing.assert_allclose(logprobs, expected_logprobs(), atol=1e-5)


def scores_on(tuning, zero_shot, config, world):
    """Both forms of ChID, and the log-probabilities of the zero-shot rows."""
    weights = open_toy("llama_tied")
    engine = InferenceEngine(config, weights.architecture, world, weights)
    logprobs = label_logprobs(engine, collate(list(zero_shot), config.data, pad_id=0, divisor=1))
    return [engine.score(rows, TOKENIZER) for rows in (tuning, zero_shot)], logprobs


def expected_logprobs():
    """From the logits of each sample alone."""
    rows, weights = list(task(True)[0]), open_toy("llama_tied")
    samples = [part for row in rows for part in np.split(row.tokens, row.lengths.cumsum()[:-1])]
    logits = logits_of(weights, np.stack([np.pad(ids, (0, 8 - len(ids))) for ids in samples]))
    logprobs = iter(logits - np.log(np.exp(logits).sum(-1, keepdims=True)))
    joined = [np.concatenate([next(logprobs)[:length] for length in row.lengths]) for row in rows]
    picked = [each[range(len(each)), row.labels] for each, row in zip(joined, rows, strict=True)]
    return np.stack([np.pad(each, (0, 16 - len(each))) for each in picked])


@pytest.mark.parametrize(
    ("settings", "bound"),
    [
        pytest.param(
            {"parallel": {"mp": 2}, "chip": "910A", "train": {"precision": "fp16"}}, 3e-2, marks=pytest.mark.ci
        ),
        pytest.param({"parallel": {"dp": 2}, "device": "cpu"}, 1e-5, marks=pytest.mark.prove),
        pytest.param({"parallel": {"dp": 2, "shard_optimizer": True}}, 1e-5, marks=pytest.mark.prove),
        pytest.param(
            {"parallel": {"dp": 2, "mp": 2, "pp": 2, "sequence": True, "shard_optimizer": True}},
            1e-5,
            marks=pytest.mark.prove,
        ),
    ],
    ids=["mp on a 910A", "dp on CPU", "dp", "dp, mp and pp"],
)
def test_every_rank_of_a_layout_gets_the_same_scores(settings, bound, tmp_path, monkeypatch):
    config = Config(data={"seq_length": 16}, **settings | {"train": {"micro_batch": 2, **settings.get("train", {})}})
    expected = expected_logprobs()
    for name, value in virtual.environment(find_chip(config.chip), 8).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    for scores, logprobs in on_devices(config, partial(scores_on, task(False)[0], task(True)[0]), tmp_path):
        assert scores == [pytest.approx(task(zero_shot)[1], rel=bound) for zero_shot in (False, True)]
        np.testing.assert_allclose(logprobs, expected, atol=bound)
    print(f"\nthe log-probabilities differ by {np.abs(logprobs - expected).max():.1e}")


def test_the_first_step_of_the_highest_accuracy_is_the_best_and_is_never_pruned(tmp_path):
    config = Config(output_dir=str(tmp_path), checkpoint={"keep": 1})
    state, weights = TrainState.at(None, config), RandomState(open_toy("gpt2").architecture)
    saver = Saver(config, weights.architecture, Bytes())
    for step, accuracy in enumerate([0.2, 0.5, 0.5, None, 0.4], 1):
        state = replace(state, step=step).scored(accuracy)
        saver.save(step, rank_slices(weights), asdict(state))
    saver.wait()
    assert list(history.complete_folders(tmp_path)) == [2, 5]


# Each idiom, with the words that call for it.
IDIOMS = {
    "一心一意": "专注",
    "三心二意": "分心",
    "四面八方": "各地",
    "五颜六色": "鲜艳",
    "七上八下": "紧张",
    "九牛一毛": "很少",
    "十全十美": "完美",
    "百发百中": "准确",
    "千方百计": "办法",
    "半途而废": "放弃",
}
PEOPLE = ["老师", "学生", "医生", "工人", "司机", "朋友", "记者", "农民"]
TIMES = ["昨天", "今天", "去年", "早上", "晚上"]


def write_chid(path, openings):
    records, answers = [], {}
    for opening in openings:
        passages = []
        for answer, cue in enumerate(IDIOMS.values()):
            blank = f"#idiom{len(answers):06d}#"
            answers[blank] = answer
            passages.append(f"{opening}说，{cue}，真是{blank}。")
        records.append(json.dumps({"content": passages, "candidates": list(IDIOMS)}, ensure_ascii=False))
    path.write_text("\n".join(records), encoding="utf-8")
    path.with_name(f"{path.stem}_answer.json").write_text(json.dumps(answers))


@pytest.mark.prove
def test_a_small_cpm_learns_chid_and_keeps_its_best_checkpoint(cli, samples, tmp_path, read_metrics):
    openings = [time + person for time in TIMES for person in PEOPLE]
    random.Random(0).shuffle(openings)
    for name, part in (("train", openings[10:]), ("dev", openings[:4]), ("test", openings[4:10])):
        write_chid(tmp_path / f"{name}.json", part)
    recipe = tmp_path / "run.yaml"
    recipe.write_text(
        f"output_dir: {tmp_path}/run\n"
        "model: {family: cpm, layers: 1, hidden: 64, heads: 4, positions: 128}\n"
        f"tokenizer: {{path: {samples}/cpm/chinese_vocab.model}}\n"
        f"data: {{train: {tmp_path}/train.json, eval: {tmp_path}/dev.json, seq_length: 112, packing: false}}\n"
        "train: {steps: 200, global_batch: 8, eval_every: 25}\n"
        "optimizer: {lr: 5e-3}\n"
        "checkpoint: {keep: 1}\n"
    )
    trained = cli("train", "--config", recipe, "--json").json
    dev = {line["step"]: line["eval_accuracy"] for line in read_metrics(tmp_path / "run") if "eval_accuracy" in line}
    best = Path(trained["best_checkpoint"])
    assert best.name == f"step_{max(dev, key=dev.get):06d}" and trained["best_accuracy"] == max(dev.values())
    assert set(best.parent.iterdir()) == {best, Path(trained["checkpoint"])}
    settings = [f"model.weights={best}", f"output_dir={tmp_path}/test", f"data.eval={tmp_path}/test.json"]
    scores = cli("eval", "--config", recipe, *settings, "--json").json
    print(f"dev accuracy {dev}; test accuracy {scores['accuracy']}")
    assert scores["blanks"] == 60 and scores["accuracy"] > 0.6
    assert_as_promised("train on ChID", trained)
    assert_as_promised("eval on ChID", scores)
