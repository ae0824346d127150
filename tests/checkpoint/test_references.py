"""Imported weights in the real decoder, against what PyTorch computed from the same files."""

import json
import subprocess
from dataclasses import replace

import mindspore as ms
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import log_softmax

import mindllm
from mindllm import runtime
from mindllm.checkpoint import open_weights
from mindllm.config import Config
from mindllm.config.model import ModelConfig
from mindllm.data import Batch
from mindllm.families import resolve_architecture
from mindllm.formats.weights import naming_for
from mindllm.inference.engine import InferenceEngine
from mindllm.nn.decoder import CausalLM
from mindllm.runtime.parameters import assign
from mindllm.spec.decoder import decoder_spec
from mindllm.spec.params import FIRST_MOMENT
from mindllm.tokenizers import load_tokenizer
from mindllm.training.engine import TrainEngine
from mindllm.training.step_io import StepArgs
from tests.checkpoint.toys import (
    MODELS,
    OPTIONS,
    REFERENCES,
    assert_identical,
    contents,
    model_block,
    open_toy,
    tiered,
    toy_folder,
)
from tests.inference.toys import generator_on, graphs_of
from tests.jobs import label_logprobs
from tests.tokenizers.test_tokenizers import write_pieces

CPM_WORDS = "我们 喜欢 ▂ 北京 ▃"
TEXT = "The quick brown fox doesn't jump over 12 lazy dogs.\n    def naïve(x): return x"


def config_for(ids, mode="graph"):
    """Without momentum or clipping, the first moments after a step are its gradients."""
    return Config(
        device="cpu",
        data={"seq_length": ids.shape[1], "mask": "segments"},
        train={"global_batch": len(ids), "mode": mode},
        optimizer={"betas": (0, 0.95), "clip_norm": None},
    )


def batch_of(ids):
    ids, labels = ids.astype(np.int32), np.roll(ids, -1, axis=1).astype(np.int32)
    labels[:, -1] = -100
    weights = ((labels >= 0) / (labels >= 0).sum()).astype(np.float32)
    return Batch(ids, np.indices(ids.shape, np.int32)[1], np.ones_like(ids), labels, weights)


def logits_of(weights, ids):
    config = config_for(ids, "pynative")
    world = runtime.start(config)
    ctx = world.build_context(config, weights.architecture).for_inference()
    model, batch = CausalLM(decoder_spec(weights.architecture), ctx), batch_of(ids)
    assign(ctx.parameters, ctx.weights(decoder_spec(weights.architecture), weights))
    inputs = (ms.Tensor(column.reshape(1, -1)) for column in (batch.input_ids, batch.position_ids, batch.segment_ids))
    return model.logits(model.hidden_states(*inputs)).asnumpy().reshape(*ids.shape, -1)


def assert_transformers_agrees(torch_python, name, weights, tmp_path):
    subprocess.run([torch_python, REFERENCES / "transformers_logits.py", name, TEXT, tmp_path / "out.npz"], check=True)
    expected = np.load(tmp_path / "out.npz")
    assert load_tokenizer(weights.folder).encode(TEXT) == expected["input_ids"][0].tolist()
    logits = logits_of(weights, expected["input_ids"])
    print(f"largest difference {np.abs(logits - expected['logits']).max():.1e}")
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=1e-3)
    return logits


@pytest.mark.parametrize("name", MODELS + tiered(OPTIONS))
def test_logits_loss_and_gradients(name):
    weights, folder = open_toy(name), toy_folder(name)
    expected = load_file(folder / "expected.safetensors")
    ids, z_loss = expected["input_ids"], json.loads((folder / "config.json").read_text()).get("z_loss_weight", 0)
    np.testing.assert_allclose(logits_of(weights, ids), expected["logits"], rtol=0, atol=1e-4)

    config, arch = config_for(ids), resolve_architecture(model_block(name, z_loss=z_loss), stored=weights.architecture)
    arch = replace(arch, balance_loss=0.0)
    engine = TrainEngine(config, arch, runtime.start(config))
    engine.compile()
    engine.load(weights)
    result = engine.step(next(engine.prefetch([(1, batch_of(ids))])), StepArgs(1, 1e-3, 1.0, 0))
    assert result.loss == pytest.approx(expected["loss"][0], rel=0, abs=1e-4)
    gradients = {tensor.name: tensor.values for tensor in engine.state_dict() if tensor.kind == FIRST_MOMENT}
    for key, stored in naming_for(arch, "hf").stored_tensors(arch).items():
        if stored.parts[0].role == "buffer":
            continue
        gradient = stored.join([gradients[part.name] for part in stored.parts])
        np.testing.assert_allclose(gradient, expected[f"gradient/{key}"], rtol=0, atol=1e-4, err_msg=key)


@pytest.mark.parametrize("name", tiered(OPTIONS))
def test_greedy_tokens_from_the_cache(name):
    expected = load_file(toy_folder(name) / "expected.safetensors")
    generator = generator_on(graphs_of(name), 48, max_new_tokens=len(expected["reply"]))
    assert generator.replies([expected["input_ids"][0].tolist(), [3, 4]], ())[0] == expected["reply"].tolist()


@pytest.fixture(scope="module")
def trained_cpm(tmp_path_factory):
    """A toy CPM with a vocabulary of CPM's kind, after two steps, and its export in each format."""
    folder = tmp_path_factory.mktemp("cpm")
    (folder / "a.txt").write_text("我们喜欢 北京\n" * 9, encoding="utf-8")
    vocabulary = write_pieces(
        folder / "vocab.model", [CPM_WORDS] * 9, user_defined_symbols=["<eod>", "<pad>", "<sep>", "<cls>"]
    )
    config = Config(
        output_dir=str(folder / "run"),
        device="cpu",
        model={"family": "cpm", "layers": 1, "hidden": 8, "heads": 2, "positions": 16},
        tokenizer={"path": str(vocabulary)},
        data={"train": str(folder / "a.txt"), "seq_length": 16},
        train={"steps": 2, "global_batch": 2, "mode": "pynative"},
    )
    weights = open_weights(mindllm.train(config)["checkpoint"], ModelConfig())
    for to in ("hf", "mindformers"):
        mindllm.export(config, to=to, out=folder / to)
    return weights, folder


@pytest.mark.parametrize("to", ["hf", "mindformers"])
def test_a_trained_cpm_comes_back_from_its_export(trained_cpm, to):
    weights, folder = trained_cpm
    copy, tokenizer = open_weights(str(folder / to), ModelConfig()), load_tokenizer(folder / to)
    assert copy.architecture == weights.architecture
    assert_identical(contents(copy), contents(weights))
    assert tokenizer.fingerprint == load_tokenizer(folder / "vocab.model", "cpm").fingerprint


@pytest.mark.ci
def test_transformers_loads_a_trained_cpm(torch_python, trained_cpm):
    """Its CpmTokenizer leaves the cutting into words to its caller."""
    weights, folder = trained_cpm
    script = REFERENCES / "transformers_logits.py"
    subprocess.run([torch_python, script, folder / "hf", CPM_WORDS, folder / "expected.npz"], check=True)
    expected, ids = np.load(folder / "expected.npz"), load_tokenizer(folder / "hf").encode("我们喜欢 北京\n")
    assert expected["input_ids"][0, :-2].tolist() == ids  # It appends <sep> and <cls>.
    np.testing.assert_allclose(logits_of(weights, np.array([ids])), expected["logits"][:, :-2], rtol=0, atol=1e-4)


@pytest.mark.ci
def test_distilgpt2_before_and_after_tuning_and_export(torch_python, cli, tiny_recipe, tmp_path):
    name, recipe = "distilbert/distilgpt2", tmp_path / "run.yaml"
    before = assert_transformers_agrees(torch_python, name, open_weights(name, ModelConfig()), tmp_path)
    recipe.write_text(
        f"output_dir: {tmp_path}/run\nmodel: {{weights: {name}}}\ntrain: {{steps: 2, global_batch: 2}}\n"
        f"data: {{train: {tiny_recipe.parent}/train.jsonl, seq_length: 32}}\n"
    )
    tuned = open_weights(cli("train", "--config", recipe, "--json").json["checkpoint"], ModelConfig())
    cli("export", "--config", recipe, "--to", "hf", "--out", tmp_path / "hf")
    after = assert_transformers_agrees(torch_python, tmp_path / "hf", tuned, tmp_path)
    assert np.abs(after - before).max() > 0.1


@pytest.mark.ci
def test_dynamic_rope_counts_neither_padding_nor_the_slots_last_prompt():
    weights, ids = open_toy("qwen3-dynamic"), np.arange(3, 14)[None]
    batch = Batch(*(np.pad(column, ((0, 0), (0, 20))) for column in batch_of(ids)[:5]))
    batch = batch._replace(position_ids=np.arange(31, dtype=np.int32)[None])
    config = config_for(batch.input_ids)
    logits = logits_of(weights, ids)[0]
    engine = InferenceEngine(config, weights.architecture, runtime.start(config), weights)
    expected = log_softmax(logits, -1)[np.arange(10), ids[0, 1:]]
    np.testing.assert_allclose(label_logprobs(engine, batch)[0, :10], expected, rtol=0, atol=1e-5)

    generator, seen = engine.generator(1, 32), []
    generator.replies([list(range(3, 28))], {*range(37)})
    predict = generator._predict
    generator._predict = lambda tokens: seen.append(predict(tokens)) or seen[-1]
    generator.replies([ids[0].tolist()], {*range(37)})
    np.testing.assert_allclose(seen[-1].logits()[0], logits[-1], rtol=0, atol=1e-4)
