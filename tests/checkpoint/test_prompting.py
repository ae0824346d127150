"""An export is prompted, stops and is typed as the model is here."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import mindllm
from mindllm.checkpoint import InitialWeights, for_inference, open_checkpoint, open_start
from mindllm.checkpoint.export import export_weights
from mindllm.config import Config
from mindllm.errors import RunError, UserError
from mindllm.families import resolve_architecture
from mindllm.formats import companions
from mindllm.formats.arrays import BFLOAT16, InMemory, whole
from mindllm.tokenizers import train_tokenizer
from tests.checkpoint.test_hostile import edit
from tests.checkpoint.toys import REFERENCES, save_adapter
from tests.data.kit import write_lines
from tests.data.test_chat import CHATML

START, END = 300, 301
GENERATE = """
import json, sys, peft, transformers
folder, base = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
model = transformers.AutoModelForCausalLM.from_pretrained(base)
options = {}
if folder != base:
    model, options = peft.PeftModel.from_pretrained(model, folder), {"eos_token_id": [2, 301]}
messages = [{"role": "user", "content": "Hi"}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
ids = model.generate(**prompt, max_new_tokens=30, do_sample=False, **options)
print(ids[0, prompt["input_ids"].shape[1] :].tolist())
"""


@pytest.fixture
def base(tmp_path):
    """A bf16 Llama laid out as a base model is: a ChatML template, whose markers were never trained and do not stop."""
    model = {"family": "llama", "layers": 1, "hidden": 32, "heads": 2, "vocab": 304}
    weights = InitialWeights(resolve_architecture(Config(model=model).model), 0).as_weights(tmp_path / "nowhere")
    for name, array in weights.tensors.items():
        values = array.read(whole(array.shape)) * (20 if name == "head.weight" else 1)
        if len(values) == 304:
            values[START:] = values[START]
        weights.tensors[name] = InMemory(values.astype(BFLOAT16))
    (folder := tmp_path / "base").mkdir()
    export_weights(weights, None, "hf", folder)
    train_tokenizer(["Hi Hello. user assistant User Assistant"] * 3, 300).save(folder)
    added = {str(id_): {"content": f"<|im_{name}|>", "special": True} for id_, name in ((START, "start"), (END, "end"))}
    settings = {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": added, "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 0], "top_k": 5}')
    return folder


def job(base, **blocks):
    file = write_lines(base.parent / "chats.jsonl", [{"prompt": "Hi", "response": "Hello."}] * 2)
    data = {"train": str(file), "seq_length": 48, "packing": False} | blocks.pop("data", {})
    model = {"weights": str(base)} | blocks.pop("model", {})
    settings = {"train": {"steps": 60, "global_batch": 2}, "optimizer": {"lr": 2e-2}, "device": "cpu"}
    return Config(output_dir=str(base.parent / "run"), model=model, data=data, **settings | blocks)


def exported(config, to="hf"):
    out = config.output_dir + f"-{to}"
    return mindllm.export(config, to=to, out=out), Path(out)


def read(folder, name):
    return json.loads((folder / name).read_text())


def test_an_export_stops_at_every_token_that_the_source_the_format_or_the_config_lists(base):
    _, out = exported(job(base, generation={"stop_ids": [7]}))
    assert read(out, "generation_config.json") == {"eos_token_id": [2, 0, END, 7], "top_k": 5}
    assert read(out, "config.json")["eos_token_id"] == [2, 0, END, 7]


def test_another_tokenizer_keeps_the_settings_and_the_end_tokens_that_it_has_too(base, tmp_path):
    train_tokenizer(["other text"], 300).save(tmp_path / "other")
    edit(base / "generation_config.json", eos_token_id=[2, 0, 99])
    _, out = exported(job(base, tokenizer={"path": str(tmp_path / "other")}))
    assert read(out, "generation_config.json").items() >= {"eos_token_id": [2, 0], "top_k": 5}.items()


@pytest.mark.parametrize("name", ["plain", "none"])
def test_an_export_carries_the_chat_format_and_checks_that_it_does(base, monkeypatch, name):
    config = job(base, data={"chat_format": name})
    with monkeypatch.context() as patch, pytest.raises(RunError, match="prompted in another format"):
        patch.setattr(companions, "tokenizer_files", lambda prompting: dict(prompting.tokenizer.files))
        exported(config)
    _, out = exported(config)
    assert read(out, "tokenizer_config.json")["chat_template"] == (out / "chat_template.jinja").read_text() != CHATML


def test_the_model_block_applies_with_no_checkpoint_and_no_key_of_the_source_outlives_it(base):
    edit(
        base / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 10000.0}, max_sequence_length=2048
    )
    _, out = exported(job(base, model={"rope_theta": 5e5, "positions": 9000}))
    config = read(out, "config.json")
    assert "rope_parameters" not in config
    assert [config[key] for key in ("rope_theta", "max_position_embeddings", "max_sequence_length")] == [
        5e5,
        9000,
        9000,
    ]


def test_an_adapter_that_was_never_trained_is_not_exported(base):
    with pytest.raises(UserError, match="holds no checkpoint, so there is no adapter"):
        exported(job(base, lora={}))


def test_a_merged_export_has_the_type_of_its_base(base):
    config = job(base, lora={"modules_to_save": "head"})
    step = save_adapter(base.parent / "run" / "checkpoints" / "step_000001", config)
    result, out = exported(config)
    with safe_open(out / "model.safetensors", "np") as file:
        assert {file.get_slice(name).get_dtype() for name in file.keys()} == {"BF16"}  # noqa: SIM118
    assert read(out, "config.json")["dtype"] == "bfloat16"
    assert result["max_rounding_difference"] > result["max_logit_difference"]
    merged = for_inference(open_start(config, open_checkpoint(step)))
    name, rows = "layers.0.attention.query.weight", (slice(0, 32), slice(0, 32))
    again = open_start(Config(model={"weights": str(out)}))
    assert np.array_equal(again.tensors[name].read(rows), merged.tensors[name].read(rows).astype(BFLOAT16))


def test_a_target_that_a_frozen_head_cannot_learn_is_named_before_the_first_step(base, cli):
    (base.parent / "run.yaml").write_text(mindllm.config.dump_config(job(base, lora={}, train={"steps": 1})))
    said = cli("train", "--config", base.parent / "run.yaml").stderr
    assert f"as untrained rows are: <|im_end|> ({END}). Set lora.modules_to_save" in said.partition("Compiling")[0]


@pytest.mark.ci
@pytest.mark.parametrize(
    ("blocks", "to", "end"),
    [
        ({"data": {"chat_format": "plain"}}, "hf", 2),
        ({"lora": {"targets": "all", "modules_to_save": ["embedding", "head"]}}, "hf peft", END),
    ],
)
def test_transformers_replies_and_stops_as_predict_does(base, cli, torch_python, blocks, to, end):
    (file := base.parent / "run.yaml").write_text(mindllm.config.dump_config(job(base, **blocks)))
    assert "cannot be learned" not in cli("train", "--config", file).stderr
    forgetful = ["--config", file, "data.chat_format=auto"]  # The checkpoint knows its format.
    [reply] = cli("predict", *forgetful, "--json", "--chat", "--prompt", "Hi").json["outputs"]
    assert (reply["text"], reply["token_ids"][-1]) == ("Hello.", end)
    for format_ in to.split():
        cli("export", *forgetful, "--to", format_, "--out", out := base.parent / format_)
        command = [torch_python, "-c", GENERATE, out, base if format_ == "peft" else out]
        assert json.loads(subprocess.check_output(command)) == reply["token_ids"]


def test_a_tokenizer_that_transformers_would_misread_gets_a_warning(base, caplog):
    model = {"weights": str(REFERENCES / "models/qwen2"), "vocab": 302}
    exported(job(base, model=model, tokenizer={"path": str(base)}))
    assert "Load this one with LlamaTokenizer" in caplog.text


def test_eval_prepares_only_what_it_scores(base, cli):
    held_out = write_lines(base.parent / "held_out.jsonl", [{"text": "Hi Hello."}])
    (file := base.parent / "run.yaml").write_text(mindllm.config.dump_config(job(base, data={"eval": str(held_out)})))
    assert re.findall(r"Prepared (\S+)", cli("eval", "--config", file).stderr) == [str(held_out)]
    assert not (base.parent / "run").exists()
