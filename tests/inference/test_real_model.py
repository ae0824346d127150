"""SmolLM2-135M-Instruct, loaded by name, against transformers."""

import json
import math
import re
import shutil
import subprocess
from pydoc_data.topics import topics

import numpy as np
import pytest

import mindllm
from tests.data.kit import write_lines
from tests.inference.toys import run_transformers
from tests.virtual.kit import MINDLLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Tell me a story.",
    "I have a small garden with little sun, heavy clay soil and plenty of rain. What should I plant there, and when?",
    "Explain what 你好 means, and how it's used.",
]
PARAGRAPHS = [" ".join(part.split()) for part in topics["specialnames"].split("\n\n") if 200 < len(part) < 400]


@pytest.fixture
def transformers(torch_python):
    return lambda task, **request: run_transformers(torch_python, task, MODEL, **request)


@pytest.fixture
def recipe(tmp_path):
    for name, texts in (("held_out", PARAGRAPHS[:16]), ("train", PARAGRAPHS[16:])):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (tmp_path / "run.yaml").write_text(f"output_dir: {tmp_path}/run\nmodel: {{weights: {MODEL}}}\n")
    return tmp_path / "run.yaml"


@pytest.mark.parametrize("batch", [pytest.param(5, marks=pytest.mark.ci), pytest.param(1, marks=pytest.mark.prove)])
def test_greedy_chat_replies(cli, recipe, transformers, batch):
    flags = ["--chat", "--max-new-tokens", 32, "--json", "--prompt", *PROMPTS]
    outputs = cli("predict", f"generation.batch={batch}", "--config", recipe, *flags).json["outputs"]
    assert [output["token_ids"] for output in outputs] == transformers("replies", prompts=PROMPTS, max_new_tokens=32)


@pytest.mark.ci
def test_perplexity(cli, recipe, transformers):
    settings = [f"data.eval={recipe.parent}/held_out.jsonl", "data.seq_length=256", "train.micro_batch=1"]
    ours = cli("eval", "--config", recipe, *settings, "--json").json
    theirs = transformers("loss", texts=PARAGRAPHS[:16])
    print(f"perplexity {ours['perplexity']:.5f} and {math.exp(theirs['loss']):.5f}, on {theirs['tokens']} tokens")
    assert ours["tokens"] == theirs["tokens"]
    assert ours["perplexity"] == pytest.approx(math.exp(theirs["loss"]), rel=1e-3)


@pytest.mark.prove
def test_greedy_chat_replies_on_a_virtual_card(cli, recipe, transformers):
    flags = ["--chat", "--max-new-tokens", 32, "--json", "--prompt", *PROMPTS]
    outputs = cli("virtual", "--", *MINDLLM, "predict", "device=ascend", "--config", recipe, *flags).json["outputs"]
    assert [output["token_ids"] for output in outputs] == transformers("replies", prompts=PROMPTS, max_new_tokens=32)


@pytest.mark.prove
def test_the_loss_in_bf16_on_two_virtual_stages(cli, recipe, transformers, read_metrics, free_port):
    """The first step, at a rate of 0, has all of the text that is then evaluated."""
    settings = [f"data.{part}={recipe.parent}/held_out.jsonl" for part in ("train", "eval")]
    settings += ["data.seq_length=128", "data.packing=false", "train={steps: 1, global_batch: 16, micro_batch: 4}"]
    settings += ["train.precision=bf16", "optimizer.warmup_steps=1", "parallel.pp=2", "device=ascend"]
    cli("virtual", "--", *MINDLLM, "launch", "--config", recipe, f"--master-port={free_port}", *settings)
    (ours,), theirs = read_metrics(recipe.parent / "run"), transformers("loss", texts=PARAGRAPHS[:16])["loss"]
    print(f"\nthe step's loss is {ours['loss']:.5f}, the held-out {ours['eval_loss']:.5f}, transformers' {theirs:.5f}")
    assert [ours["loss"], ours["eval_loss"]] == pytest.approx([theirs] * 2, rel=2**-8)


@pytest.mark.prove
def test_twenty_steps_of_full_fine_tuning(cli, recipe, transformers, read_metrics):
    settings = [f"data.train={recipe.parent}/train.jsonl", "data.seq_length=32", "data.packing=false"]
    settings += ["train.steps=20", "train.global_batch=2", "optimizer.lr=5e-5", "optimizer.weight_decay=0.1"]
    cli("train", "--config", recipe, *settings)
    ours = [line["loss"] for line in read_metrics(recipe.parent / "run")]
    batches = [mindllm.show(recipe, settings, step=step)["rows"] for step in range(1, 21)]
    for row in (row for rows in batches for row in rows):
        row |= {key: (row[key] + [pad] * 32)[:32] for key, pad in (("input_ids", 0), ("labels", -100))}
    optimizer = mindllm.load_config(recipe, settings).optimizer
    options = optimizer.model_dump(include={"lr", "betas", "eps", "weight_decay", "clip_norm"})
    theirs = transformers("tuning", batches=batches, **options)
    print(f"largest difference {np.abs(np.subtract(ours, theirs)).max():.1e}")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)


CALLING = """
import importlib.util, json, pathlib, sys, transformers
if len(sys.argv) == 1:
    templates = pathlib.Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    sys.exit(print((templates / "qwen2_5.jinja").read_text(), end=""))
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
prompt = tokenizer.apply_chat_template(**json.load(sys.stdin), add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=80)[0, prompt["input_ids"].shape[1] :]), end="")
"""


@pytest.mark.prove
def test_tuned_on_tool_calls_it_calls_a_tool_in_transformers_and_stops(cli, recipe, torch_python):
    from huggingface_hub import snapshot_download

    folder, schema = recipe.parent, {"type": "object", "properties": {"city": {"type": "string"}}}
    shutil.copytree(
        snapshot_download(MODEL, allow_patterns=["tokenizer*"]),
        folder / "tokenizer",
        ignore=shutil.ignore_patterns("*.safetensors"),
    )
    (folder / "tokenizer/chat_template.jinja").write_bytes(subprocess.check_output([torch_python, "-c", CALLING]))
    tools = [{"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": schema}}]

    def messages(city):
        call = {"type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        return [
            {"role": "user", "content": f"Will it rain in {city}?"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "dry"},
            {"role": "assistant", "content": f"No, {city} stays dry."},
        ]

    cities = ["Paris", "Cairo", "Lima", "Oslo", "Xi'an", "New York", "Delhi", "Rome", "Perth", "Seoul"]
    write_lines(folder / "calls.jsonl", [{"messages": messages(city), "tools": tools} for city in cities])
    job = ["--config", recipe, f"tokenizer.path={folder}/tokenizer", f"data.train={folder}/calls.jsonl"]
    tuning = ["data.seq_length=288", "train.steps=12", "train.global_batch=1", "optimizer.lr=1e-4"]
    assert "warning" not in cli("train", *job, *tuning).stderr
    cli("export", *job, "--to", "hf", "--out", folder / "export")
    request = json.dumps({"conversation": messages("Lisbon")[:1], "tools": tools})
    reply = subprocess.check_output([torch_python, "-c", CALLING, folder / "export"], input=request, text=True)
    print(reply)
    call = json.loads(re.fullmatch(r"<tool_call>\n(.*)\n</tool_call><\|im_end\|>", reply)[1])
    assert (call["name"], list(call["arguments"])) == ("weather", ["city"])  # Twelve steps do not teach it which.
