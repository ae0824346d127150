"""DPO from a file of pairs to a checkpoint, on CPU."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

import mindllm
from mindllm import checkpoint
from mindllm.config import Config, dump_config
from mindllm.errors import UserError
from mindllm.inference.evaluation import Evaluator
from mindllm.spec.params import FIRST_MOMENT
from tests.api.results import assert_as_promised
from tests.chat_model import write_chat_model, write_pairs
from tests.checkpoint.toys import REFERENCES, assert_identical, contents

FIGURES = ("loss", "grad_norm", "chosen_reward", "rejected_reward", "reward_margin", "sft_loss")
SMOOTHING, SFT_WEIGHT = 0.1, 0.3


@pytest.fixture(scope="module")
def job(chat_model, tmp_path_factory):
    """Each step takes all eight pairs, one to a row."""
    folder = tmp_path_factory.mktemp("dpo")
    pairs = str(write_pairs(folder / "pairs.jsonl"))
    config = Config(
        device="cpu",
        output_dir=str(folder / "run"),
        model={"weights": str(chat_model)},
        dpo={"beta": 0.2, "label_smoothing": SMOOTHING, "sft_weight": SFT_WEIGHT},
        data={"train": pairs, "eval": pairs, "seq_length": 80, "packing": False},
        train={"steps": 3, "global_batch": 8, "eval_every": 1},
        optimizer={"lr": 2e-3, "eps": 1e-3, "weight_decay": 0, "clip_norm": None},
        checkpoint={"every": 1, "keep": 3},
    )
    mindllm.train(config)
    return config


def saved(output, step):
    return checkpoint.open_checkpoint(checkpoint.history.step_folder(output, step))


def copied(job, tmp_path):
    return [f"output_dir={shutil.copytree(job.output_dir, tmp_path / 'run')}"]


def test_the_first_loss_is_ln_2_and_the_chosen_replies_then_gain(job, read_metrics):
    first, *_, last = read_metrics(job.output_dir)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert first["initial_eval_loss"] == math.log(2) and first["initial_eval_accuracy"] == 0
    assert last["reward_accuracy"] == last["eval_accuracy"] == 1 and last["reward_margin"] > 0.1


def test_the_held_out_scores_of_a_step_are_what_the_next_trains_on(job, read_metrics):
    _, second, third = read_metrics(job.output_dir)
    assert second["eval_loss"] == pytest.approx(third["loss"], abs=1e-5)


@pytest.mark.ci
def test_losses_rewards_and_gradients_are_those_of_trl(job, read_metrics, torch_python, tmp_path):
    # TRL smooths labels only in its `robust` loss, which at 0.25 is the plain one less half the margin.
    losses = {
        "loss_type": ["sigmoid", "robust", "sft"],
        "loss_weights": [1 + 2 * SMOOTHING, -2 * SMOOTHING, SFT_WEIGHT],
    }
    adamw = {"learning_rate": 2e-3, "adam_beta2": 0.95, "adam_epsilon": 1e-3, "max_steps": 3}
    settings = json.dumps(losses | adamw | {"beta": 0.2, "label_smoothing": 0.25})
    command = [torch_python, REFERENCES / "trl_dpo.py", job.model.weights, job.data.train[0].path, settings]
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}, text=True)
    moments, worst = {}, {"figures": 0, "gradients": 0}
    for ours, theirs in zip(read_metrics(job.output_dir), json.loads(printed.splitlines()[-1]), strict=True):
        found = [ours["loss"] + SFT_WEIGHT * ours["sft_loss"], *(ours[name] for name in FIGURES[2:5])]
        expected = [theirs[name] for name in ("loss", "rewards/chosen", "rewards/rejected", "rewards/margins")]
        worst["figures"] = max(worst["figures"], np.abs(np.subtract(found, expected)).max())
        assert ours["step"] == 1 or ours["reward_accuracy"] == theirs["rewards/accuracies"]
        gradients = as_our_tensors(job, tmp_path, ours["step"])
        for (_, name), moment in contents(saved(job.output_dir, ours["step"]), [FIRST_MOMENT]).items():
            gradient, moments[name] = (moment - 0.9 * moments.get(name, 0)) / 0.1, moment
            worst["gradients"] = max(worst["gradients"], np.abs(gradient - gradients["weights", name]).max())
    print(f"\nThe largest differences from TRL: {worst}")
    assert max(worst.values()) < 1e-4


def as_our_tensors(job, folder, step):
    model = shutil.copytree(job.model.weights, folder / f"as_model_{step}")
    save_file(dict(np.load(folder / f"gradients_{step}.npz")), model / "model.safetensors")
    return contents(checkpoint.open_weights(str(model), job.model))


@pytest.mark.parametrize(
    "settings",
    [
        "data.packing=true data.seq_length=256 train.global_batch=2 train.micro_batch=1 data.mask=segments",
        pytest.param("train.micro_batch=2", marks=pytest.mark.ci),
    ],
)
def test_packing_and_micro_batches_change_nothing(job, read_metrics, tmp_path, settings):
    mindllm.train(job, [f"output_dir={tmp_path}", "data.eval=[]", *settings.split()])
    for ours, expected in zip(read_metrics(tmp_path), read_metrics(job.output_dir), strict=True):
        assert ours["tokens"] == expected["tokens"]
        assert [ours[name] for name in FIGURES] == pytest.approx([expected[name] for name in FIGURES], 1e-5, 1e-5)


def test_eval_takes_the_kept_reference_or_else_computes_it_from_the_starting_weights(job, read_metrics, tmp_path):
    gone = [*copied(job, tmp_path), f"model.weights={tmp_path / 'gone'}"]
    result = mindllm.evaluate(job, gone)
    assert_as_promised("eval on pairs", result)
    assert result["loss"] == pytest.approx(read_metrics(job.output_dir)[-1]["eval_loss"], abs=1e-6)
    assert "accuracy 100.00% on 8 pairs" in str(result)
    [file] = (tmp_path / "run/data").glob("reference-*.npz")
    file.unlink()
    assert mindllm.evaluate(job, gone[:1])["loss"] == pytest.approx(result["loss"], abs=1e-6)
    assert not file.exists()
    with pytest.raises(UserError, match="began with other weights"):
        mindllm.evaluate(job, [gone[0], f"model.weights={write_chat_model(tmp_path / 'other', seed=1)}"])
    settings = shutil.copytree(job.model.weights, tmp_path / "stretched") / "config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"rope_theta": 77.0}))
    with pytest.raises(UserError, match="began with other weights"):
        mindllm.evaluate(job, [gone[0], f"model.weights={settings.parent}"])


def test_a_resumed_run_scores_only_what_is_missing_and_with_the_starting_weights(job, tmp_path, monkeypatch):
    overrides, firsts, row_scores = copied(job, tmp_path), [], Evaluator.row_scores
    [file] = (tmp_path / "run/data").glob("reference-*.npz")
    whole = np.load(file)["logps"]
    np.savez(file, version=1, logps=whole[:6])
    monkeypatch.setattr(Evaluator, "row_scores", lambda *given: firsts.append(given[2]) or row_scores(*given))
    mindllm.train(job, [*overrides, "checkpoint.resume=1"])
    assert firsts[0] == 3
    np.testing.assert_array_equal(np.load(file)["logps"], whole)
    assert_identical(contents(saved(tmp_path / "run", 3)), contents(saved(job.output_dir, 3)))


@pytest.mark.ci
def test_with_lora_the_reference_is_the_starting_adapter(job, read_metrics, tmp_path):
    lora = ["lora.rank=2", "optimizer.lr=0.02", "data.eval=[]"]
    first = mindllm.train(job, [*lora, f"output_dir={tmp_path / 'first'}"])
    mindllm.train(job, [*lora, f"output_dir={tmp_path / 'second'}", f"lora.weights={first['checkpoint']}"])
    for run in ("first", "second"):
        losses = [line["loss"] for line in read_metrics(tmp_path / run)]
        assert losses[0] == pytest.approx(math.log(2), abs=1e-6) and losses[-1] != pytest.approx(losses[0], abs=1e-3)
    assert len({file.name for file in tmp_path.glob("*/data/reference-*")}) == 2


@pytest.mark.prove
@pytest.mark.parametrize("place", ["cpu", "parallel.dp=2 parallel.mp=2", "parallel.pp=2"])
def test_a_run_that_is_killed_in_each_phase_ends_as_one_that_never_was(job, read_metrics, tmp_path, free_port, place):
    settings = [f"data.train={write_pairs(tmp_path / 'pairs.jsonl', 400 if place == 'cpu' else 64)}", "data.eval=[]"]
    settings += ["train.steps=20", "train.micro_batch=1", "train.global_batch=4", "checkpoint.every=2"]
    (tmp_path / "job.yaml").write_text(dump_config(job))
    command = [sys.executable, "-m", "mindllm", "train"]
    if place != "cpu":
        master = ["--master-addr=127.0.0.1", f"--master-port={free_port}"]
        command = [*command[:3], "virtual", "--", *command[:3], "launch", *master, "device=ascend", *place.split()]

    def run(output, until=None):
        arguments = [*command, "--config=job.yaml", *settings, f"output_dir={output}"]
        with subprocess.Popen(arguments, cwd=tmp_path) as process:
            while until and not any((tmp_path / output).glob(until)):
                assert process.poll() is None
                time.sleep(0.01)
            for each in [*psutil.Process(process.pid).children(recursive=True), process] if until else ():
                with suppress(psutil.NoSuchProcess):
                    each.send_signal(signal.SIGKILL)
        assert process.returncode == (-signal.SIGKILL if until else 0)

    def reference(output):
        return np.load(*(tmp_path / output).glob("data/reference-*.npz"))["logps"]

    run("whole")
    run("killed", until="data/reference-*.npz")
    assert 0 < len(reference("killed")) < len(reference("whole"))
    run("killed", until="checkpoints/step_000004/manifest.json")
    assert len(read_metrics(tmp_path / "killed")) < 20
    run("killed")
    np.testing.assert_array_equal(reference("killed"), reference("whole"))
    assert_identical(contents(saved(tmp_path / "killed", 20)), contents(saved(tmp_path / "whole", 20)))


@pytest.mark.prove
def test_smollm2_comes_to_prefer_the_chosen_replies(samples, tmp_path):
    """Rows are short, for a CPU's sake, so most replies are cut."""
    records = json.loads((samples / "conversations/dpo_en.json").read_text("utf-8"))
    files = {"train": [it for at, it in enumerate(records) if at % 4], "held_out": records[::4]}
    for name, own in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(own))
    config = Config(
        device="cpu",
        output_dir=str(tmp_path / "run"),
        model={"weights": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        lora={},
        dpo={},
        data={"train": str(tmp_path / "train.json"), "seq_length": 512},
        train={"epochs": 2, "global_batch": 1},
        optimizer={"lr": 3e-4},
    )
    mindllm.train(config)
    result = mindllm.evaluate(config, [f"data.eval=[{tmp_path}/train.json, {tmp_path}/held_out.json]"])
    print(f"\nOf {len(records)} pairs:\n{result}")
    assert result["sources"][str(tmp_path / "train.json")]["accuracy"] > 0.9
