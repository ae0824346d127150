"""What transformers is no reference for, against NumPy: the balance loss and bias, and DeepSeek's further token."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax

from mindllm import runtime
from mindllm.checkpoint import InitialState
from mindllm.config.section import changed
from mindllm.data import Batch
from mindllm.spec.params import WEIGHTS
from mindllm.training.engine import TrainEngine
from mindllm.training.step_io import StepArgs
from tests.checkpoint.test_references import batch_of, config_for
from tests.checkpoint.toys import deepseek_with_module, open_toy

LAYERS, EXPERTS, GROUPS, TOP_K, RATE = 2, 9, 3, 4, 0.01
BIASES = {"model.layers.1.": "layers.1.mlp.router.balancing_bias", "model.layers.2.": "mtp.0.mlp.router.balancing_bias"}


class DeepSeek:
    """The paper's formulas, one row at a time, from the tensors as DeepSeek names them."""

    def __init__(self, tensors):
        self.w, self.routes = {name: values.astype(float) for name, values in tensors.items()}, {}

    def norm(self, x, name, eps=1e-3):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + eps) * self.w[f"{name}.weight"]

    def linear(self, x, name):
        return x @ self.w[f"{name}.weight"].T

    def swiglu(self, x, name):
        gate = self.linear(x, f"{name}.gate_proj")
        return self.linear(gate * expit(gate) * self.linear(x, f"{name}.up_proj"), f"{name}.down_proj")

    def attention(self, x, name):
        turns = np.exp(1j * np.arange(len(x))[:, None] * 1e4 ** (-np.arange(3) / 3))
        q = self.norm(self.linear(x, f"{name}.q_a_proj"), f"{name}.q_a_layernorm", 1e-6)
        q, latent = self.linear(q, f"{name}.q_b_proj").reshape(-1, 3, 11), self.linear(x, f"{name}.kv_a_proj_with_mqa")
        kv = self.norm(latent[:, :5], f"{name}.kv_a_layernorm", 1e-6)
        kv = self.linear(kv, f"{name}.kv_b_proj").reshape(-1, 3, 8)
        q_turned, k_turned = (
            q[..., 5:].copy().view(complex) * turns[:, None],
            latent[:, 5:].copy().view(complex) * turns,
        )
        scores = np.einsum("qhd,khd->hqk", q[..., :5], kv[..., :5])
        scores += np.einsum("qhd,kd->hqk", q_turned, k_turned.conj()).real
        weights = softmax(np.where(np.tri(len(x)), scores / np.sqrt(11), -np.inf), -1)
        return self.linear(np.einsum("hqk,khd->qhd", weights, kv[..., 5:]).reshape(len(x), -1), f"{name}.o_proj")

    def experts(self, x, layer):
        scores, y = expit(self.linear(x, f"{layer}mlp.gate")), self.swiglu(x, f"{layer}mlp.shared_experts")
        counts = np.zeros(EXPERTS)
        for token, biased in enumerate(scores + self.w[f"{layer}mlp.gate.e_score_correction_bias"]):
            by_group = biased.reshape(GROUPS, -1)
            by_group[np.sort(by_group)[:, -2:].sum(1).argmin()] = -np.inf
            chosen = np.argsort(biased)[-TOP_K:]
            counts[chosen] += 1
            for expert in chosen:
                gate = 2.5 * scores[token, expert] / scores[token, chosen].sum()
                y[token] += gate * self.swiglu(x[token], f"{layer}mlp.experts.{expert}")
        shares = (scores / scores.sum(1, keepdims=True)).mean(0)
        self.routes[layer] = counts, EXPERTS / (TOP_K * len(x)) * counts @ shares
        return y

    def block(self, x, index):
        layer = f"model.layers.{index}."
        x = x + self.attention(self.norm(x, f"{layer}input_layernorm"), f"{layer}self_attn")
        normed = self.norm(x, f"{layer}post_attention_layernorm")
        return x + (self.experts(normed, layer) if index else self.swiglu(normed, f"{layer}mlp"))

    def losses(self, ids):
        """Of the next tokens, and of those after them. The last token, with no next one, is given id 0."""
        table, module = self.w["model.embed_tokens.weight"], f"model.layers.{LAYERS}"
        first = self.norm(self.block(self.block(table[ids], 0), 1), "model.norm")
        both = np.hstack([self.norm(table[[*ids[1:], 0]], f"{module}.enorm"), self.norm(first, f"{module}.hnorm")])
        second = self.norm(self.block(self.linear(both, f"{module}.eh_proj"), LAYERS), f"{module}.shared_head.norm")
        logprobs = [log_softmax(self.linear(x, "lm_head"), -1) for x in (first, second)]
        return [-it[np.arange(len(ids) - far), ids[far:]].mean() for far, it in enumerate(logprobs, 1)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    return DeepSeek(deepseek_with_module(folder, rope_parameters=None)), open_toy("deepseek_v3", folder)


def engine_for(weights, config, **fields):
    arch = replace(weights.architecture, bias_update_rate=RATE, **fields)
    engine = TrainEngine(config, arch, runtime.start(config))
    engine.compile()
    engine.load(InitialState(weights, arch, 0))
    return engine


def stepped(engine, batch, **args):
    """The result, and each balancing bias after the step."""
    result = engine.step(next(engine.prefetch([(1, batch)])), StepArgs(1, 0.0, 1.0, 0, **args))
    state = {tensor.name: tensor.values for tensor in engine.state_dict() if tensor.kind == WEIGHTS}
    return result, {layer: state[name] for layer, name in BIASES.items()}


def test_the_further_token_the_loads_and_the_bias_over_micro_batches_with_padding(model):
    reference, weights = model
    ids = np.random.default_rng(0).integers(37, size=(3, 9))
    expected = [(reference.losses(row), dict(reference.routes)) for row in ids]
    batch = batch_of(ids)
    padded = Batch(*(np.pad(column, ((0, 0), (0, 4))) for column in batch[:5]))
    engine = engine_for(weights, changed(config_for(padded.input_ids), train={"micro_batch": 1}))
    before = {layer: reference.w[f"{layer}mlp.gate.e_score_correction_bias"] for layer in BIASES}

    skipped, unmoved = stepped(engine, padded, grad_norm_limit=0.0)
    assert skipped.skipped and all(np.array_equal(unmoved[layer], before[layer]) for layer in BIASES)

    result, after = stepped(engine, padded)
    losses = np.mean([losses for losses, _ in expected], 0)
    np.testing.assert_allclose([result.loss, *result.metrics["mtp_losses"]], losses, rtol=1e-5)
    balance = np.mean([routes[layer][1] for _, routes in expected for layer in BIASES])
    assert result.metrics["balance_loss"] == pytest.approx(balance, rel=1e-5)
    for layer, load in zip(BIASES, result.metrics["expert_load"], strict=True):
        counts = sum(routes[layer][0] for _, routes in expected)
        np.testing.assert_allclose(load, counts / counts.sum(), atol=1e-6)
        np.testing.assert_allclose(after[layer] - before[layer], RATE * np.sign(counts.mean() - counts), atol=1e-7)


@pytest.mark.ci
def test_a_frozen_bias_stays(model):
    reference, weights = model
    ids = np.arange(18).reshape(2, 9)
    engine = engine_for(weights, changed(config_for(ids), train={"freeze": ("mtp.*.balancing_bias",)}))
    after = stepped(engine, batch_of(ids))[1]
    stayed = [np.array_equal(after[layer], reference.w[f"{layer}mlp.gate.e_score_correction_bias"]) for layer in BIASES]
    assert stayed == [False, True]
