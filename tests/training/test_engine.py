"""The compiled step on CPU."""

import math
import os

import numpy as np
import psutil
import pytest

from mindllm.checkpoint import InitialWeights
from mindllm.data import synthetic_batch
from mindllm.rehearsal.comparison import Comparison, StepSnapshot
from mindllm.runtime import World
from mindllm.runtime.compilation import cpu_fusion
from mindllm.runtime.parameters import read
from mindllm.runtime.setup import set_mode
from mindllm.spec.params import FIRST_MOMENT, WEIGHTS
from mindllm.training.engine import TrainEngine
from mindllm.training.step_io import StepArgs
from tests.jobs import toy


class Run:
    def __init__(self, *settings):
        self.config, self.arch = toy("model.layers=1", *settings)
        set_mode(self.config)
        self.engine = TrainEngine(self.config, self.arch, World())
        self.engine.compile()
        self.restart()

    def restart(self):
        self.engine.load(InitialWeights(self.arch, 0))
        return self

    def batch(self, step):
        return synthetic_batch(self.config, self.arch.vocab, step=step, dp_rank=0)

    def step(self, step, batch=None, scale=1.0, **controls):
        feed = next(self.engine.prefetch([(step, batch or self.batch(step))]))
        result = self.engine.step(feed, StepArgs(step, 1e-3 * step, scale, step - 1, **controls))
        return StepSnapshot(result, list(self.engine.state_dict()))

    def three_steps(self):
        return [self.step(step) for step in (1, 2, 3)]


def tensors(slices, kind):
    return {tensor.name: tensor.values for tensor in slices if tensor.kind == kind}


def assert_same_bits(slices, expected):
    assert all(np.array_equal(a.values, b.values) for a, b in zip(slices, expected, strict=True))


@pytest.fixture(scope="module")
def whole_batch():
    return Run("train.micro_batch=8").three_steps()


@pytest.mark.parametrize(
    "settings",
    [
        "train.micro_batch=4 parallel.loss_chunks=3",
        "train.micro_batch=1 data.mask=segments parallel.recompute=full",
        "train.micro_batch=4 train.mode=pynative",
    ],
)
def test_micro_batches_masks_and_modes_all_match(whole_batch, settings):
    run = Run(settings)
    assert len(set(np.count_nonzero(run.batch(1).loss_weights, axis=1))) > 2
    comparison = Comparison(run.config.optimizer)
    for outcome, expected in zip(run.three_steps(), whole_batch, strict=True):
        assert expected.result.grad_norm > 1  # so clipping acts
        assert comparison.differences([outcome], expected) == []


@pytest.mark.ci
@pytest.mark.parametrize("model", ["train.micro_batch=8", "model.family=gpt_moe model.layers=2 model.dropout=0.1"])
def test_fused_operators_match_and_see_an_overflow(model, tmp_path, monkeypatch):
    def fused_kernels():
        return {each.path for each in psutil.Process().memory_maps() if "Fused_" in each.path}

    monkeypatch.chdir(tmp_path)
    before = fused_kernels()
    expected = Run(model).three_steps()
    assert fused_kernels() == before
    run = Run(model, "ascend.jit_level=O1")
    assert fused_kernels() > before and not any(tmp_path.iterdir())
    comparison = Comparison(run.config.optimizer, tolerance=2e-6)  # AKG's own exponential would miss this
    for outcome, wanted in zip(run.three_steps(), expected, strict=True):
        assert comparison.differences([outcome], wanted) == []
    for bad in (np.inf, np.nan):
        batch = run.batch(4)
        batch.loss_weights[5, 0] = bad
        assert run.step(4, batch).result.overflow


def test_fp16_is_not_fused_and_says_so(caplog):
    with cpu_fusion(toy("train.precision=fp16 ascend.jit_level=O1")[0], World()):
        assert "MS_DEV_GRAPH_KERNEL_FLAGS" not in os.environ
    assert "O1 needs fp32" in caplog.text


@pytest.mark.parametrize("bias_correction", [True, False])
def test_the_update_is_adamw_on_clipped_gradients(bias_correction):
    settings = f"optimizer.bias_correction={bias_correction} optimizer.weight_decay=0.5 optimizer.clip_norm=0.5"
    run = Run("model.family=cpm train.micro_batch=8 optimizer.betas=[0.8,0.9]", settings)
    weights = tensors(run.engine.state_dict(), WEIGHTS)
    firsts, seconds = (dict.fromkeys(weights, 0) for _ in range(2))
    for step, outcome in enumerate(run.three_steps(), 1):
        moments = tensors(outcome.slices, FIRST_MOMENT)
        gradients = {name: (moments[name] - 0.8 * firsts[name]) / 0.2 for name in weights}
        assert math.hypot(*map(np.linalg.norm, gradients.values())) == pytest.approx(0.5, rel=1e-4)
        firsts = moments
        for name, actual in tensors(outcome.slices, WEIGHTS).items():
            seconds[name] = 0.9 * seconds[name] + 0.1 * gradients[name] ** 2
            first, second = (1 - beta**step if bias_correction else 1 for beta in (0.8, 0.9))
            decay = 0 if name.endswith((".gain", ".bias")) else 0.5
            direction = firsts[name] / first / (np.sqrt(seconds[name] / second) + 1e-3) + decay * weights[name]
            weights[name] = weights[name] - 1e-3 * step * direction
            np.testing.assert_allclose(actual, weights[name], atol=1e-6, err_msg=name)


def test_a_micro_batch_with_no_target_adds_nothing():
    run = Run("train.global_batch=4")
    batch = run.batch(1)
    batch.labels[2:], batch.loss_weights[2:] = -100, 0
    twice = type(batch)(*(np.concatenate([column[:2]] * 2) for column in batch[:6]))
    expected = run.step(1, twice._replace(loss_weights=twice.loss_weights / 2))
    assert Comparison(run.config.optimizer).differences([run.restart().step(1, batch)], expected) == []


@pytest.fixture(scope="module")
def fp16():
    return Run("train.precision=fp16 model.dropout=0.1")


def test_a_run_with_dropout_repeats_exactly_and_evaluating_leaves_no_trace(fp16):
    set_mode(fp16.config)
    expected = fp16.restart().three_steps()[-1]
    fp16.restart().step(1)
    rows = fp16.batch(0).take(slice(2))
    assert math.isfinite(float(fp16.engine.evaluator.run(rows)))
    fp16.step(2)
    assert_same_bits(fp16.step(3).slices, expected.slices)


def test_each_step_draws_new_dropout_masks(fp16):
    losses = {fp16.restart().step(step, fp16.batch(1)).result.loss for step in (1, 2)}
    assert len(losses) == 2


@pytest.mark.parametrize("cause", ["scale", "one micro-batch", "norm limit"])
def test_a_skipped_step_leaves_nothing_behind(fp16, cause):
    first, second, _ = fp16.restart().three_steps()
    fp16.restart().step(1)
    batch = fp16.batch(9)
    if cause == "one micro-batch":
        batch.loss_weights[5, 0] = np.inf
    skipped = fp16.step(2, batch, 2.0**32 if cause == "scale" else 1, grad_norm_limit=0.1 if "limit" in cause else 1e9)
    assert skipped.result.skipped
    assert skipped.result.overflow == (skipped.result.bad_tensor == "head.weight") == (cause != "norm limit")
    assert_same_bits(skipped.slices, first.slices)
    assert_same_bits(fp16.step(2).slices, second.slices)


def test_fp16_keeps_fp32_masters_and_unscales(fp16):
    low, high = (fp16.restart().step(1, scale=scale) for scale in (64.0, 1024.0))
    assert low.result.grad_norm == pytest.approx(high.result.grad_norm, rel=1e-2)
    assert all(np.any(weight != weight.astype(np.float16)) for weight in tensors(high.slices, WEIGHTS).values())


@pytest.mark.ci
def test_the_profiler_writes_a_trace_of_its_steps(cli, tiny_recipe, tmp_path):
    cli("train", "--config", tiny_recipe, f"output_dir={tmp_path}", "ascend.profile_steps=[2,3]")
    assert any(
        "MatMul" in path.read_text(errors="ignore") for path in (tmp_path / "profile").rglob("*") if path.is_file()
    )


def test_under_lora_only_the_adapters_have_optimizer_state_change_and_are_saved():
    run = Run("lora.rank=2 lora.targets=[query,down] train.precision=fp16 train.micro_batch=8")
    before = {name: read(parameter) for name, parameter in run.engine.parameters.items()}
    saved = run.three_steps()[-1].slices
    adapters = {f"layers.0.{layer}.lora_{half}" for layer in ("attention.query", "mlp.down") for half in "ab"}
    assert {tensor.name for tensor in saved} == adapters
    moved = {name for name, values in before.items() if not np.array_equal(values, read(run.engine.parameters[name]))}
    state = {f"{kind}.{name}" for kind in ("master", "first_moment", "second_moment") for name in adapters}
    assert {name for name in moved if not name.startswith("control.")} == adapters | state
    assert {name for name in before if name.startswith(("master", "first_moment", "second_moment"))} == state


def test_part_of_what_is_fused_can_be_frozen_alone():
    frozen = {"layers.0.attention.key.weight", "layers.0.mlp_norm.gain"}
    run = Run(f"train.freeze=[{','.join(sorted(frozen))}] train.micro_batch=8")
    before = tensors(run.engine.state_dict(), WEIGHTS)
    after = tensors(run.step(1).slices, WEIGHTS)
    assert {name for name in before if np.array_equal(before[name], after[name])} == frozen
