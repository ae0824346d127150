"""The head and its loss, on worked examples and against a NumPy formula."""

from dataclasses import replace

import numpy as np
import pytest
from mindspore import Tensor, grad, ops

from mindllm.data import collate
from mindllm.data.types import PackedSequence
from mindllm.nn.loss import LinearCrossEntropy, TokenLosses, WeightedSum
from mindllm.runtime.parameters import assign
from tests.jobs import toy
from tests.nn.kit import floats, ids, toy_model


def loss_of(vocab, *settings):
    """From logits, labels and weights. The head is the identity."""
    spec, ctx = toy_model(f"model.family=llama model.head=plain model.vocab={vocab}", *settings)
    assign(ctx.parameters, [("head.weight", np.eye(vocab, 64, dtype=np.float32))])
    losses, total = TokenLosses(spec.output.head, ctx), WeightedSum(ctx)
    return lambda logits, labels, weights: total(losses(ops.pad(logits, (0, 64 - vocab)), labels), weights)


def test_the_step_loss_weighs_every_target_alike():
    """One target with loss 4 and nine with loss 1 make 1.3, not the mean of the two means."""
    rows = [PackedSequence(np.zeros(n, np.int32), np.zeros(n, np.int32), np.array([n])) for n in (1, 9)]
    batch = collate(rows, toy("data.seq_length=9")[0].data, pad_id=0, divisor=10)
    total = 0
    for row, loss in enumerate((4.0, 1.0)):
        logits = floats([[0, np.log(np.exp(loss) - 1)]] * 9)
        total += float(loss_of(2)(logits, Tensor(batch.labels[row]), Tensor(batch.loss_weights[row])))
    assert total == pytest.approx(1.3)


def test_max_z_loss_and_its_gradient():
    logits, targets = floats([[1, 5, 2], [9, 0, 0]]), (ids([0, -100]), floats([1, 0]))
    plain, with_z = loss_of(3), loss_of(3, "model.z_loss=2e-4")
    assert float(with_z(logits, *targets) - plain(logits, *targets)) == pytest.approx(0.005, abs=1e-6)
    extra = grad(with_z)(logits, *targets) - grad(plain)(logits, *targets)
    np.testing.assert_allclose(extra.asnumpy(), [[0, 0.002, 0], [0, 0, 0]], atol=1e-7)


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize(("vocab", "chunks"), [(7, 1), (7, 3), (7, 8), (401, 1), (401, 2)])
def test_every_form_gives_the_formula(vocab, chunks, one_hot):
    """A large vocabulary weighs the hidden states, not the logits. Some targets' odds underflow in fp32."""
    spec, ctx = toy_model(f"model.family=llama model.vocab={vocab} model.z_loss=0.01 parallel.loss_chunks={chunks}")
    cell = LinearCrossEntropy(spec.output.head, replace(ctx, kernels=replace(ctx.kernels, one_hot=one_hot)), 0)
    assert cell.scales_hidden_states == (vocab > 7) and len(cell.sizes) == min(chunks, vocab)
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(12, 64)) * np.logspace(-2, 1, 12)[:, None], random.normal(size=(vocab, 64))
    labels, dy = random.integers(vocab, size=(12, 1)), random.uniform(size=(12, 1))

    logits = x @ weight.T
    largest = logits.max(1, keepdims=True)
    log_probs = logits - largest - np.log(np.exp(logits - largest).sum(1, keepdims=True))
    expected = 0.01 * largest**2 - np.take_along_axis(log_probs, labels, 1)
    d_logits = dy * (np.exp(log_probs) - (labels == np.arange(vocab)) + 0.02 * largest * (logits == largest))

    inputs = floats(x), floats(weight), ids(labels)
    out = cell.construct(*inputs)
    d_x, d_weight, _ = cell.bprop(*inputs, out, (floats(dy),))
    assert np.take_along_axis(log_probs, labels, 1).min() < -100
    for found, wanted in ((out[0], expected), (d_x, d_logits @ weight), (d_weight, d_logits.T @ x)):
        np.testing.assert_allclose(found.asnumpy(), wanted, rtol=1e-4, atol=2e-4)
