"""Generation as the Ascend partitioner compiles it, replayed and held to one CPU device."""

from functools import partial

import numpy as np
import pytest

from mindllm import runtime
from mindllm.config import Config
from mindllm.inference.engine import DecodeGraphs
from mindllm.inference.generation import Prediction
from mindllm.rehearsal.compiler import on_simulated_ranks
from mindllm.rehearsal.graph import from_mindir
from mindllm.rehearsal.replay import run_together
from mindllm.runtime._mindspore import compiled_graph
from mindllm.spec.decoder import decoder_spec
from tests.checkpoint.toys import open_toy
from tests.inference.toys import ROWS, generator_on, graphs_of, loaded_interpreter


def compile_generation(config, arch, world):
    graphs = DecodeGraphs(decoder_spec(arch), world.build_context(config, arch), ROWS, 48)
    return world, {width: from_mindir(compiled_graph(graphs.cell(rows, width))) for rows, width in ((ROWS, 1), (1, 32))}


@pytest.mark.parametrize(
    ("name", "precision"), [("llama_tied", "bf16"), pytest.param("bloom", "fp16", marks=pytest.mark.ci)]
)
def test_generation_under_mp_gives_one_devices_logits_and_tokens(name, precision):
    weights = open_toy(name)
    config = Config(parallel={"mp": 2, "sequence": True}, train={"precision": precision})
    ranks = on_simulated_ranks(config, range(2), partial(compile_generation, config, weights.architecture))
    interpreters = [loaded_interpreter(config, weights, world) for world, _ in ranks]
    graph = ranks[0][1][1]
    caches = {name: graph.types[value].shape for value, name in graph.parameters.items() if "cached" in name}
    assert set(caches.values()) == {(ROWS, weights.architecture.kv_heads // 2, 48, weights.architecture.head_size)}
    for interpreter in interpreters:  # what a slot holds before it is written must not matter
        interpreter.parameters |= {name: np.full(shape, 99, np.float32) for name, shape in caches.items()}
    runtime.start(Config(device="cpu"))

    def replayed(tokens):
        inputs = (*tokens[:-1], np.arange(48, dtype=np.float32).reshape(1, 1, 1, -1))
        runs = [each.run(graphs[tokens.width], inputs) for each, (_, graphs) in zip(interpreters, ranks, strict=True)]
        (likeliest, sums, logits), second = run_together(runs)
        np.testing.assert_array_equal(logits, second[2])
        logits, expected = logits[:, : weights.architecture.vocab], graphs_of(name)(tokens)
        active = tokens.lengths > 1  # An idle row sees what it likes.
        np.testing.assert_allclose(logits[active], expected.logits()[active], rtol=0, atol=1e-4)
        np.testing.assert_array_equal(likeliest[active], expected.likeliest[active])
        return Prediction(likeliest, np.isfinite(sums), lambda: logits)

    prompts = [list(range(36)), [5, 6, 7], [9] * 7]
    replies = generator_on(replayed, 48, top_k=5).replies(prompts, ())
    assert replies == generator_on(graphs_of(name), 48, top_k=5).replies(prompts, ())


def test_a_tied_table_is_not_copied_for_each_token():
    graph = from_mindir(compiled_graph(graphs_of("llama_tied").cell(ROWS, 1)))
    assert "TensorMove" not in {node.operator for node in graph.nodes()}
