"""Experts and multi-token prediction, on worked examples and against tests/references/make_experts.py."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from mindllm.checkpoint import InitialWeights
from mindllm.config import Config
from mindllm.config.section import changed
from mindllm.data import collate
from mindllm.data.types import PackedSequence
from mindllm.families import resolve_architecture
from mindllm.inference.engine import DecodeGraphs
from mindllm.inference.generation import Tokens
from mindllm.nn.moe import MoE, Router, capacities
from mindllm.objectives.language_model import LanguageModel, mtp_inputs
from mindllm.rehearsal.compiler import on_simulated_ranks
from mindllm.rehearsal.graph import from_mindir
from mindllm.rehearsal.replay import run_together
from mindllm.runtime import World
from mindllm.runtime._mindspore import compiled_graph
from mindllm.runtime.parameters import assign
from mindllm.runtime.setup import set_mode
from mindllm.spec.decoder import decoder_spec
from mindllm.spec.params import FIRST_MOMENT, WEIGHTS
from mindllm.training.engine import TrainEngine
from mindllm.training.step_io import StepArgs
from tests.checkpoint.test_references import logits_of
from tests.inference.toys import loaded_interpreter
from tests.jobs import toy
from tests.nn.kit import floats, toy_model

REFERENCES = Path(__file__).parents[1] / "references" / "experts"


def packed(*samples):
    """A row of samples, each with its last target."""
    tokens, labels = (np.concatenate([ids[cut] for ids in samples]) for cut in (slice(-1), slice(1, None)))
    return PackedSequence(tokens, labels, np.array([len(ids) - 1 for ids in samples]))


def routed(probs, length, *settings):
    """What a router makes of one row whose tokens have these probs, padded to `length`."""
    experts = len(probs[0])
    spec, ctx = toy_model(f"model.family=gpt_moe model.experts={experts} data.seq_length={length}", *settings)
    router = Router(spec.blocks[1].mlp, ctx, "layers.1.mlp.router.")
    router.weight = floats(np.eye(experts))
    scores = np.pad(np.log(probs), ((0, length - len(probs)), (0, 0)))
    token_mask = (np.arange(length) < len(probs)).reshape(1, -1, 1, 1)
    return [result.asnumpy().squeeze() for result in router(floats(scores), floats(token_mask))]


@pytest.mark.parametrize(("name", "micro_batch"), [("top_1", 3), ("top_2_looking_ahead", 1)])
def test_metrics_and_gradients_are_the_references(name, micro_batch):
    path = REFERENCES / f"{name}.safetensors"
    expected, notes = load_file(path), safe_open(path, "np").metadata()
    config = Config(
        model={"family": "gpt_moe", **json.loads(notes["model"])},
        data={"seq_length": 12},
        train={"global_batch": 3, "micro_batch": micro_batch},
        optimizer={"betas": (0, 0.95), "clip_norm": None},  # so that the first moments are the gradients
    )
    rows = [packed(*samples) for samples in json.loads(notes["rows"])]
    batch = collate(rows, config.data, pad_id=0, divisor=sum(len(row.tokens) for row in rows))
    set_mode(config)
    engine = TrainEngine(config, resolve_architecture(config.model), World())
    engine.compile()
    engine.load(SimpleNamespace(read=lambda kind, name, region: expected[name][region] * (kind == WEIGHTS)))
    result = engine.step(next(engine.prefetch([(1, batch)])), StepArgs(1, 1e-3, 1.0, 0))

    metrics, stats = result.metrics, expected["tallies"]
    np.testing.assert_allclose([result.loss, *metrics.get("mtp_losses", ())], expected["losses"], atol=1e-5)
    np.testing.assert_allclose([metrics["balance_loss"], metrics["dropped_share"]], stats[:, :2].mean(0), atol=1e-5)
    np.testing.assert_allclose(metrics["expert_load"], stats[:, 2:], atol=1e-5)
    assert metrics["dropped_share"] > 0.1
    gradients = {
        f"gradient/{tensor.name}": tensor.values for tensor in engine.state_dict() if tensor.kind == FIRST_MOMENT
    }
    assert gradients.keys() == {name for name in expected if name.startswith("gradient/")}
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, expected[name], atol=1e-5, err_msg=name)


def test_an_expert_serves_the_earliest_tokens_up_to_its_capacity():
    sources, slots, gates, stats = routed([[0.7, 0.3], [0.6, 0.4], [0.9, 0.1], [0.2, 0.8]], 4)
    np.testing.assert_allclose(gates, [0.7, 0.6, 0, 0.8], atol=1e-6)
    assert sources[slots[gates > 0]].tolist() == [0, 1, 3]
    np.testing.assert_allclose(stats, [1.1, 0.25, 0.75, 0.25], atol=1e-6)


@pytest.mark.parametrize("top_k", [1, 2])
def test_padding_takes_no_capacity_and_enters_no_metric(top_k):
    probs = np.random.default_rng(0).dirichlet([4, 1, 1, 1], 6)
    (*_, short_gates, short), (*_, long_gates, long) = (routed(probs, n, f"model.top_k={top_k}") for n in (8, 64))
    np.testing.assert_allclose(short, long, atol=1e-6)
    np.testing.assert_allclose(short_gates[:6], long_gates[:6])
    assert not long_gates[6:].any()
    counts = np.bincount(np.argsort(-probs)[:, :top_k].ravel(), minlength=4)
    np.testing.assert_allclose(long[2:] * 6 * top_k, counts, atol=1e-5)
    assert long[1] > 0  # with the capacity of 64 tokens, none would be dropped


def test_a_row_of_padding_alone_has_statistics_of_zeros():
    spec, ctx = toy_model("model.family=gpt_moe data.seq_length=4")
    moe = MoE(spec.blocks[1].mlp, ctx, "layers.1.mlp.")
    output, (stats,) = moe(floats(np.ones((4, 64))), None, floats(np.zeros((1, 4, 1, 1))))
    assert not output.asnumpy().any()
    assert not stats.asnumpy().any()


def test_capacity_is_exact_and_generation_has_room_for_every_token():
    spec, ctx = toy_model("model.family=gpt_moe model.experts=11 model.capacity_factor=1.1 data.seq_length=20")
    assert capacities(spec.blocks[1].mlp, ctx)[[0, 1, 10, 11, 20]].tolist() == [0, 1, 1, 2, 2]
    assert capacities(spec.blocks[1].mlp, ctx.for_inference("decode")).tolist() == list(range(21))


def test_each_depth_looks_one_token_further():
    batch = collate([packed(range(1, 7))], toy("data.seq_length=5")[0].data, pad_id=0, divisor=5)
    ids, positions, labels, weights = (column[0].tolist() for column in mtp_inputs(batch, 1).values())
    assert (ids, positions, labels) == ([2, 3, 4, 5, 0], [1, 2, 3, 4, 0], [3, 4, 5, 6, 0])
    assert weights == pytest.approx([0.25] * 4 + [0])
    ids, _, labels, weights = (column[0].tolist() for column in mtp_inputs(batch, 2).values())
    assert (ids, labels) == ([3, 4, 5, 0, 0], [4, 5, 6, 0, 0])
    assert weights == pytest.approx([1 / 3] * 3 + [0, 0])
    assert LanguageModel(toy("model.mtp_depth=2")[1]).metric_weights()[0] @ [2, 3, 4] == pytest.approx(2.35)


@pytest.mark.parametrize("boundaries", ["", "data.reset_attention_mask=false", "data.reset_position_ids=false"])
def test_looking_ahead_stops_at_the_end_of_a_packed_sample(boundaries):
    data = toy("data.seq_length=7", boundaries)[0].data
    ids, _, _, weights = mtp_inputs(collate([packed([1, 2, 3, 4], [5, 6, 7])], data, pad_id=0, divisor=5), 1).values()
    assert ids[0].tolist() == [2, 3, 0, 6, 0, 0, 0]
    assert weights[0].tolist() == pytest.approx([1 / 3, 1 / 3, 0, 1 / 3, 0, 0, 0])


@pytest.mark.ci
def test_generation_drops_no_token_alone_or_under_mp():
    config, arch = toy("model.family=gpt_moe model.top_k=2 model.capacity_factor=0.1 model.positions=16")
    source, prompts = InitialWeights(arch, 0), np.random.default_rng(0).integers(61, size=(2, 16), dtype=np.int32)
    positions = np.tile(np.arange(16, dtype=np.int32), (1, 2))
    last, slots, lengths = np.array([[15, 31], [0, 1], [16, 16]], np.int32)
    tokens = Tokens(prompts.reshape(1, -1), positions, last, np.full_like(positions, 15), slots, lengths)
    roomy = SimpleNamespace(architecture=replace(arch, capacity_factor=2), read=source.read)
    expected = logits_of(roomy, prompts)[:, -1]
    assert np.abs(logits_of(source, prompts)[:, -1] - expected).max() > 1e-3

    set_mode(config)
    ctx = World().build_context(config, arch)
    graphs = DecodeGraphs(decoder_spec(arch), ctx, 2, 16)
    graphs.start()
    assign(ctx.parameters, ctx.weights(decoder_spec(arch), source))
    np.testing.assert_allclose(graphs(tokens).logits(), expected, atol=1e-5)

    split = changed(config, parallel={"mp": 2})
    runs = []
    for world, graph in on_simulated_ranks(split, range(2), partial(compile_prefill, split, arch)):
        interpreter = loaded_interpreter(split, source, world)
        caches = {name: graph.types[value].shape for value, name in graph.parameters.items() if "cached" in name}
        interpreter.parameters |= {name: np.zeros(shape, np.float32) for name, shape in caches.items()}
        runs.append(interpreter.run(graph, graphs.inputs(tokens)))
    np.testing.assert_allclose(run_together(runs)[0][2][:, :61], expected, atol=1e-5)


def compile_prefill(config, arch, world):
    return world, from_mindir(
        compiled_graph(DecodeGraphs(decoder_spec(arch), world.build_context(config, arch), 2, 16).cell(2, 16))
    )
