"""ALiBi as flash attention takes it, where fp16 is too narrow for the bias of far keys."""

import numpy as np
import pytest

from mindllm.nn.masks import FlashMasks
from mindllm.nn.positions import BoundedAlibiBias, alibi_slopes
from mindllm.planning.chips import find_chip
from mindllm.planning.kernels import execution, flash_alibi_overflows
from mindllm.runtime import World
from mindllm.runtime.setup import set_mode
from mindllm.spec.decoder import decoder_spec
from tests.jobs import toy
from tests.nn.kit import ids, toy_model

ALIBI = "model.position_scheme=alibi train.precision=fp16"
# Heads so wide that short rows overflow. Their slopes are 1/4, 1/16, 1/64, 1/256 and 1/2.
HEADS, SIZE = 5, 512


def softmax(scores):
    odds = np.exp(scores - scores.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


@pytest.mark.parametrize("length", [5790, 5793])
def test_the_bias_is_finite_and_gives_the_attention_of_the_formula(length):
    sizes = f"model.layers=1 model.heads={HEADS} model.hidden={HEADS * SIZE} data.seq_length={length}"
    config, arch = toy(ALIBI, sizes, "data.packing=false train.mode=pynative")
    set_mode(config)
    masks = FlashMasks(
        decoder_spec(arch).blocks[0].attention, World(chip=find_chip("910B2")).build_context(config, arch)
    )
    assert isinstance(masks.alibi, BoundedAlibiBias) == (length == 5793)
    bias = masks(ids([0]))[1].asnumpy()[0]
    assert np.isfinite(bias).all()

    bias, distance = bias[:, -4:], np.arange(length) - np.arange(length)[-4:, None]
    exact, seen = alibi_slopes(HEADS)[:, None, None] * distance, distance <= 0
    with np.errstate(over="ignore"):
        unbounded = (
            distance.astype(np.float32) * (alibi_slopes(HEADS) * SIZE**0.5).astype(np.float32)[:, None, None]
        ).astype(np.float16)
    was_finite = np.isfinite(unbounded) & seen
    assert (was_finite == seen).all() == (length == 5790)
    assert np.array_equal(bias[was_finite], unbounded[was_finite])
    ours, formula = (softmax(np.where(seen, it, -np.inf)) for it in (bias.astype(float) / SIZE**0.5, exact))
    np.testing.assert_allclose(ours, formula, atol=2e-4)


def test_later_keys_are_finite_too():
    spec, ctx = toy_model(ALIBI)
    bias = BoundedAlibiBias(spec.blocks[0].attention, ctx, 1e6)(ids([0])).asnumpy()
    assert np.abs(bias).max() == np.finfo(np.float16).max


@pytest.mark.parametrize("heads", [1, 2, 6, 32, 40, 112])
def test_the_bound_starts_where_the_steepest_slope_needs_it(heads):
    longest = int(65504 / (alibi_slopes(heads).max() * 128**0.5)) + 1
    sizes = f"model.heads={heads} model.hidden={128 * heads}"

    def overflows(job):
        return flash_alibi_overflows(execution(*job, None), job[1])

    assert not overflows(toy(ALIBI, sizes, f"data.seq_length={longest}"))
    assert overflows(toy(ALIBI, sizes, f"data.seq_length={longest + 1}"))
    assert not overflows(toy(ALIBI, sizes, f"data.seq_length={longest + 1} train.precision=bf16"))
