"""mindllm's own commands on one virtual card, against the CPU."""

import json
import math
import sys
from pathlib import Path

import pytest

from tests.virtual.kit import MINDLLM, assert_follows, last_step, trace_of

ONE_PROCESS = Path(__file__).with_name("one_process.py")


@pytest.fixture(scope="module")
def runs(cli, tiny_recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_process")
    cli(tiny_recipe, "cpu", "cpu", program=[ONE_PROCESS], cwd=folder)
    cli("virtual", "--trace=trace", "--", sys.executable, ONE_PROCESS, tiny_recipe, "card", "auto", cwd=folder)
    return folder


def found(run):
    return json.loads((run / "found.json").read_text())


@pytest.mark.ci
def test_one_process_trains_evaluates_predicts_and_chats(runs, read_metrics):
    assert_follows(read_metrics(runs / "card"), read_metrics(runs / "cpu"), "fp32")
    card, cpu = found(runs / "card"), found(runs / "cpu")
    assert (card["loss"], card["tokens"]) == (pytest.approx(cpu["loss"], rel=1e-5), cpu["tokens"])


@pytest.mark.ci
def test_other_settings_for_the_same_card_are_refused_in_words(runs):
    pool, device = found(runs / "card")["refusals"]
    assert pool.startswith("ascend.max_memory_gb: this process set its card up with the default")
    assert "MindSpore cannot leave it" in device


@pytest.mark.ci
def test_a_step_moves_only_its_controls_and_results_between_host_and_card(runs):
    calls = trace_of(runs / "trace")
    assert 0 < sum(call["bytes"] for call in last_step(calls) if call.get("way") in ("H2D", "D2H")) < 256
    assert max(call["queued"] for call in calls if call["call"] == "acltdtSendTensor") <= 4


@pytest.mark.ci
def test_only_attention_and_the_new_tokens_touch_the_cache(runs):
    calls = trace_of(runs / "trace")
    writes = [index for index, call in enumerate(calls) if call["call"] == "aclopScatterNdUpdate"]
    cache, token = calls[writes[-1]]["inputs"][0], calls[writes[-3] : writes[-1]]
    operands = [(call["call"], word) for call in token for word in call.get("words", call.get("inputs", ()))]
    users = {name for name, word in operands if isinstance(word, dict) and word.get("at") == cache["at"]}
    assert users == {"aclopScatterNdUpdate", "aclnnMatmul"}
    assert 4 * math.prod(cache["shape"]) not in [call["bytes"] for call in token if "way" in call]


@pytest.mark.ci
def test_a_bad_record_stops_the_loop_and_not_just_the_queues_sender(script):
    source = """
    import numpy as np
    import mindllm
    from mindllm import runtime
    from mindllm.training.engine import DataQueue, StepInputs

    config = mindllm.Config(data={"seq_length": 8})
    runtime.start(config)
    blank = (np.zeros((1, 8), np.int32),)
    queue = DataQueue("test", blank)
    queue.open()

    def steps():
        yield StepInputs(blank, 1)
        raise mindllm.UserError("record 7 is broken")

    list(queue.prefetch(steps()))
    """
    assert "UserError: record 7 is broken" in script(source, code=1).stderr


@pytest.mark.ci
def test_the_card_decides_the_chip_and_takes_the_ascend_block(virtual, tiny_recipe):
    train = [*MINDLLM, "train", "--config", tiny_recipe, "device=auto"]
    refusal = virtual(*train, flags=["--chip=910A"], code=2).stderr
    assert "train.precision: the 910A cannot multiply matrices in fp32; choose fp16" in refusal
    block = "ascend={max_memory_gb: 40.5, device_id: 3, operator_timeout: 60, deterministic: true, save_graphs: true}"
    log = virtual(*train, block, "train.steps=1", "data.eval=[]", flags=["--chip=910C"]).stderr
    assert "Ascend 910_9382: memory pool 40.5GB" in log and "operator timeout 60, deterministic True" in log
