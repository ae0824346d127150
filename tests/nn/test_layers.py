"""Single layers, on worked examples."""

from dataclasses import replace

import numpy as np
import pytest
from mindspore import Tensor, grad

from mindllm.data import collate, synthetic_batch
from mindllm.data.types import PackedSequence
from mindllm.mesh import Mesh
from mindllm.nn.decoder import CausalLM
from mindllm.nn.dropout import hidden_dropout
from mindllm.nn.embedding import Head, NormHead
from mindllm.nn.masks import AttentionMask
from mindllm.nn.mlp import MLP
from mindllm.nn.positions import alibi_slopes
from mindllm.objectives import LanguageModel
from mindllm.runtime.context import BuildContext
from mindllm.runtime.parameters import assign
from mindllm.runtime.partitioner import PartitionerContext
from mindllm.training.step_io import dropout_seeds
from tests.jobs import toy
from tests.nn.kit import floats, toy_model


@pytest.mark.parametrize("sharded", [False, True])
def test_micro_batches_are_summed_with_the_whole_objective(sharded, monkeypatch):
    config, arch = toy("model.layers=1 model.z_loss=0.5 train.global_batch=2")
    spec, alone = toy_model("model.layers=1 model.z_loss=0.5")
    ctx = PartitionerContext(**vars(replace(alone, micro_batches=2, shard_accumulators=sharded)))
    objective = LanguageModel(arch)
    monkeypatch.setattr(PartitionerContext, "local_map", BuildContext.local_map)  # a `Morph` runs only in a graph
    inputs = objective.encode(synthetic_batch(config, arch.vocab, step=0, dp_rank=0), ctx)
    each = [float(objective.model(spec, alone)(*(Tensor(column[[i]]) for column in inputs))) for i in range(2)]
    together = ctx.over_micro_batches(objective.model(spec, ctx))(*map(Tensor, inputs))
    assert min(each) > 1 and float(together) == pytest.approx(sum(each))


@pytest.mark.parametrize("mask", ["tril", "segments"])
@pytest.mark.parametrize("scheme", ["learned", "rope", "alibi"])
def test_a_packed_sample_has_the_logits_that_it_has_alone(scheme, mask):
    settings = f"model.position_scheme={scheme} data.mask={mask} data.seq_length=8 model.layers=1"
    model = CausalLM(*toy_model(settings))

    def logits(*samples):
        tokens = np.concatenate(samples).astype(np.int32)
        row = PackedSequence(tokens, tokens, np.array([len(sample) for sample in samples]))
        batch = collate([row], toy(settings)[0].data, pad_id=0, divisor=1)
        inputs = (batch.input_ids, batch.position_ids, batch.attention_mask if mask == "tril" else batch.segment_ids)
        return model.logits(model.hidden_states(*map(Tensor, inputs))).asnumpy()

    second = [4, 5, 6, 7, 8]
    packed, edited = logits([1, 2, 3], second), logits([9, 9, 9], second)
    assert np.array_equal(packed[3:], edited[3:])
    assert not np.allclose(packed[:3], edited[:3])
    np.testing.assert_allclose(packed[3:], logits(second)[:5], atol=1e-5)


def test_the_mask_derived_on_the_device_is_the_collates():
    config, arch = toy("train.global_batch=4")
    batch = synthetic_batch(config, arch.vocab, step=0, dp_rank=0)
    spec, ctx = toy_model("data.mask=segments train.global_batch=4 train.micro_batch=4")
    discard = AttentionMask(spec.blocks[0].attention, ctx)
    assert np.array_equal(~discard(Tensor(batch.segment_ids)).asnumpy()[:, 0], batch.attention_mask)


def test_norm_head_scales_rows_to_unit_length_and_keeps_a_zero_row_finite():
    spec, ctx = toy_model()
    weight, norm_head = floats([[3, 4], [0, 2], [0, 0]]), NormHead(spec.output.head, ctx)
    np.testing.assert_allclose(norm_head(None, weight)[1].asnumpy() @ [1, 1], [1.4, 1.0, 0], rtol=1e-6)
    unused_row = floats([[1], [1], [0]])
    assert np.isfinite(grad(lambda w: norm_head(None, w)[1] * unused_row)(weight).asnumpy()).all()


def test_alibi_slopes_for_head_counts_that_are_no_power_of_two():
    assert alibi_slopes(6).tolist() == [0.25, 0.0625, 0.015625, 0.00390625, 0.5, 0.125]
    expected = [2 ** (-k / 4) for k in range(1, 33)] + [2 ** (-k / 8) for k in range(1, 16, 2)]
    np.testing.assert_allclose(alibi_slopes(40), expected)
    assert alibi_slopes(40)[20] == pytest.approx(0.0263, abs=1e-4)


def test_rows_that_pad_the_vocabulary_get_no_probability():
    spec, ctx = toy_model("model.vocab=5")
    head = Head(spec.output.head, replace(ctx, mesh=Mesh(mp=4), parameters={"head.weight": floats(np.zeros((8, 64)))}))
    logits = head(floats(np.ones((1, 64))))
    assert logits.shape == (1, 8)
    np.testing.assert_array_equal(np.exp(logits.asnumpy()), [[1] * 5 + [0] * 3])


def test_dropout_masks_depend_on_seed_step_and_place_alone():
    _, ctx = toy_model("data.seq_length=64")

    def mask(site="a", seed=0, step=1, row=0):
        seeds = Tensor(dropout_seeds(seed, step, range(row, row + 1), 64))
        return hidden_dropout(ctx, site, 0.25, 256)(floats(np.ones((64, 256))), seeds).asnumpy()

    kept = mask() > 0
    assert np.array_equal(mask(), mask())
    np.testing.assert_allclose(np.unique(mask()), [0, 1 / 0.75])
    assert kept.mean() == pytest.approx(0.75, abs=0.015)
    # Independent masks agree on 0.75² + 0.25² of their entries.
    others = [mask(site="b") > 0, mask(seed=1) > 0, mask(step=2) > 0, mask(row=1) > 0]
    for other in [*others, np.roll(kept, 1, 0), np.roll(kept, 1, 1)]:
        assert (kept == other).mean() == pytest.approx(0.625, abs=0.02)


@pytest.mark.parametrize("target", ["gate", "down"])
def test_an_adapter_acts_as_its_product_added_to_the_weight(target):
    tuned_spec, tuned = toy_model(f"lora.rank=2 lora.alpha=6 lora.targets=[{target}]")
    plain_spec, plain = toy_model()
    with_adapter, without = (
        MLP(tuned_spec.blocks[0].mlp, tuned, "layers.0.mlp."),
        MLP(plain_spec.blocks[0].mlp, plain, "layers.0.mlp."),
    )
    random, name = np.random.default_rng(0), f"layers.0.mlp.{target}"
    a, b = (random.normal(size=tuned.parameters[f"{name}.lora_{half}"].shape) / 8 for half in "ab")
    assign(tuned.parameters, [(f"{name}.lora_a", a), (f"{name}.lora_b", b)])
    holder = plain.parameters[name.replace("gate", "up") + ".weight"]  # the gate's rows come first
    merged = holder.asnumpy().copy()
    merged[: len(b)] += 3 * b @ a
    x = floats(random.normal(size=(16, 64)))
    before = without(x, None, None)[0].asnumpy()
    assign(plain.parameters, [(holder.name, merged)])
    adapted, expected = (mlp(x, None, None)[0].asnumpy() for mlp in (with_adapter, without))
    np.testing.assert_allclose(adapted, expected, atol=1e-6)
    assert np.abs(adapted - before).max() > 1e-2
