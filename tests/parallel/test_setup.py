"""No card is here, so these record the calls that would set one up, and hold each to MindSpore's own signature."""

import logging
import os
from unittest import mock

import mindspore as ms
import pytest

from mindllm import _mindspore
from mindllm.errors import RunError, UserError
from mindllm.parallel import partitioner, setup
from tests.jobs import toy

CALLS = (
    "set_device",
    "set_context",
    "set_deterministic",
    "runtime.set_memory",
    "runtime.set_cpu_affinity",
    "device_context.ascend.op_precision.precision_mode",
    "device_context.ascend.op_debug.execute_timeout",
    "communication.init",
)


@pytest.fixture
def npu(monkeypatch, tmp_path):
    (tmp_path / "davinci0").touch()
    monkeypatch.setattr(setup, "_DEVICE_FILES", tmp_path)
    with mock.patch.dict(os.environ):
        os.environ.pop("HCCL_CONNECT_TIMEOUT", None)  # importing MindSpore has set it
        yield


@pytest.fixture
def card(npu, monkeypatch):
    recorder = mock.Mock()
    for path in CALLS:
        owner, name = ms, path.split(".")[-1]
        for part in path.split(".")[:-1]:
            owner = getattr(owner, part)
        recorder.attach_mock(mock.create_autospec(getattr(owner, name)), name)
        monkeypatch.setattr(owner, name, getattr(recorder, name))
    monkeypatch.setattr(ms.communication, "get_rank", lambda: 1)
    monkeypatch.setattr(partitioner, "configure_partitioner", recorder.configure_partitioner)
    monkeypatch.setattr(_mindspore, "soc_name", lambda: "Ascend910B3")
    return recorder


def test_settings_come_before_communication_and_are_logged(card, caplog):
    os.environ["MS_WORKER_NUM"] = "2"
    with caplog.at_level(logging.INFO):
        world = setup.start(toy("parallel.dp=2 ascend.deterministic=true ascend.device_id=5")[0])
    order = [call[0] for call in card.mock_calls]
    assert order[-2:] == ["init", "configure_partitioner"]
    assert order.index("set_device") < order.index("set_memory") < order.index("set_deterministic")
    card.set_device.assert_called_once_with("Ascend", None)
    card.set_memory.assert_called_once_with(max_size="58GB")
    assert (world.rank, world.dp_rank, world.chip.name, world.saturates) == (1, 1, "910B3", False)
    assert "HCCL_CONNECT_TIMEOUT=7200" in caplog.text
    assert "device_id has no effect" in caplog.text


def test_the_block_wins_over_the_environment_which_wins_over_our_defaults(card):
    os.environ.update(HCCL_CONNECT_TIMEOUT="99", HCCL_EXEC_TIMEOUT="1", MS_ASCEND_CHECK_OVERFLOW_MODE="SATURATION_MODE")
    block = "collective_timeout=3000 operator_timeout=60 max_memory_gb=40.5 device_id=3 jit_level=O1 save_graphs=true"
    assert setup.start(toy(*(f"ascend.{setting}" for setting in block.split()))[0]).saturates
    assert (os.environ["HCCL_CONNECT_TIMEOUT"], os.environ["HCCL_EXEC_TIMEOUT"]) == ("99", "3000")
    assert os.environ["MS_DEV_SAVE_GRAPHS_PATH"].endswith("graphs")
    card.set_device.assert_called_once_with("Ascend", 3)
    card.set_memory.assert_called_once_with(max_size="40.5GB")
    card.execute_timeout.assert_called_once_with(60)
    card.set_context.assert_any_call(jit_config={"jit_level": "O1"})


def test_bf16_is_refused_on_a_first_generation_card(card, monkeypatch):
    monkeypatch.setattr(_mindspore, "soc_name", lambda: "Ascend910ProB")
    with pytest.raises(UserError, match="no bf16"):
        setup.start(toy("train.precision=bf16")[0])


def test_auto_never_falls_back_to_the_cpu_beside_an_npu(card):
    card.set_device.side_effect = RuntimeError("Unsupported device target Ascend")
    with pytest.raises(RunError, match="device=cpu"):
        setup.start(toy()[0])
    card.set_device.assert_called_once()


def test_a_real_mindspore_without_cann_is_an_error_too(cli, tiny_recipe, tmp_path):
    done = cli("train", "--config", tiny_recipe, "device=ascend", f"output_dir={tmp_path}", code=1)
    assert "MindSpore cannot use the NPU" in done.stderr
    assert "Traceback" not in done.stderr
