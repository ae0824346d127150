"""How long the ranks of a job on cards wait for one another."""

import os
from unittest import mock

import pytest

import mindllm
from mindllm import launch, runtime
from mindllm.api.job import Job
from mindllm.checkpoint.saver import PART_TIMEOUT
from mindllm.config import Config
from mindllm.errors import UserError

NAMES = ("MS_NODE_TIMEOUT", "HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT")


@pytest.fixture(autouse=True)
def environment():
    with mock.patch.dict(os.environ):
        for name in NAMES:
            os.environ.pop(name, None)
        yield


def in_force():
    return [int(os.environ[name]) for name in NAMES if name in os.environ]


def timeouts(device="ascend", **block):
    runtime.prepare_environment(Config(device=device, ascend=block))
    return in_force()


def test_the_defaults_outlast_a_late_rank_and_a_slow_save():
    assert timeouts("cpu") == []
    node, connect, collective = timeouts()
    assert (node, connect) == (1800, 7200)
    assert 1.5 * PART_TIMEOUT < collective <= 17_340  # the most that every chip takes


def test_a_key_wins_over_the_environment_which_wins_over_the_defaults():
    os.environ.update(dict.fromkeys(NAMES, "300"))
    assert timeouts() == [300, 300, 300]
    assert timeouts(connect_timeout=4000, collective_timeout=9000) == [4000, 4000, 9000]


def test_the_launcher_starts_msrun_with_them(monkeypatch, tiny_recipe, tmp_path, free_port):
    seen = []
    monkeypatch.setattr(launch, "run_workers", lambda *_: seen.extend(in_force()))
    monkeypatch.setattr(Job, "prepare", lambda *_: None)
    settings = [f"output_dir={tmp_path}", "device=ascend", "parallel.dp=2"]
    mindllm.launch_training(tiny_recipe, settings, master_port=free_port)
    assert seen == [1800, 7200, 7200]


@pytest.mark.parametrize(("taken", "refused"), [(120, 119), (7200, 7201)])
def test_check_refuses_a_connect_timeout_that_hccl_would(tiny_recipe, taken, refused):
    assert mindllm.check(tiny_recipe, [f"ascend.connect_timeout={taken}"]).passed
    with pytest.raises(UserError, match=r"connect_timeout.*120 to 7,200 seconds\. Choose"):
        mindllm.check(tiny_recipe, [f"ascend.connect_timeout={refused}"])


def test_check_refuses_a_collective_timeout_that_the_chip_would(tiny_recipe):
    settings = ["device=ascend", "train.precision=fp16", "ascend.collective_timeout=17341"]
    assert mindllm.check(tiny_recipe, [*settings, "chip=910B2"]).passed
    with pytest.raises(UserError, match=r"collective_timeout.*at most 17,340"):
        mindllm.check(tiny_recipe, [*settings, "chip=910A"])
