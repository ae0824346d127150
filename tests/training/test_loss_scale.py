import pytest

from mindllm.config.training import TrainConfig
from mindllm.training.state import PATIENCE, LossScale


def history(overflows, precision="fp16", **loss_scale):
    train = TrainConfig(precision=precision, loss_scale=loss_scale)
    scales = [LossScale.initial(train)]
    for overflow in overflows:
        scales.append(scales[-1].after(bool(overflow), train))
    return scales[1:]


def test_an_overflow_halves_the_scale_and_restarts_the_window():
    scales = history([0, 0, 1, 0, 0, 0, 0, 0, 0], initial=256, window=3)
    assert [scale.value for scale in scales] == [256, 256, 128, 128, 128, 256, 256, 256, 512]


def test_backing_off_from_a_high_scale_is_not_being_stuck():
    scales = history([1] * (32 + PATIENCE), initial=2**32)
    assert scales[-1].value == 1
    assert [scale.is_stuck for scale in scales] == [False] * (31 + PATIENCE) + [True]


def test_one_clean_step_at_the_floor_renews_patience():
    assert not any(scale.is_stuck for scale in history(([1] * (PATIENCE - 1) + [0]) * 3, initial=1))


@pytest.mark.parametrize(("settings", "value"), [({"precision": "bf16"}, 1), ({"factor": 1, "initial": 8}, 8)])
def test_a_fixed_scale_never_moves_and_can_get_stuck(settings, value):
    scales = history([0, 0] + [1] * PATIENCE, window=1, **settings)
    assert {scale.value for scale in scales} == {value}
    assert scales[-1].is_stuck
