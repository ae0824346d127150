"""A rehearsal must fail, and say why, for each fault that we plant in the source or in a compiled graph."""

import copy
from dataclasses import replace

import numpy as np
import pytest

from mindllm.rehearsal.comparison import for_comparison, one_device
from mindllm.rehearsal.compiler import compile_ranks
from mindllm.rehearsal.graph import Function
from mindllm.rehearsal.proof import replay
from tests.jobs import TOY, toy
from tests.planted import with_faults

FLASH_ALIBI = "model.position_scheme=alibi train.precision=bf16"
LOSS, NORM, GRADIENT = "the loss is", "the gradient norm is", "the first gradient that differs"
SOURCE_FAULTS = {
    "gradients_mean": ("parallel.dp=2", [NORM, f"{GRADIENT} is that of head.weight"]),
    "replicas counted twice in the norm": ("parallel.mp=2", [NORM]),
    "the loss's gradient not made up for its split": ("parallel.mp=2", [NORM, f"{GRADIENT} is that of head.weight"]),
    "slopes not split with the heads": ("parallel.mp=2 model.position_scheme=alibi", [LOSS, GRADIENT]),
    "ALiBi not rescaled for flash attention": (FLASH_ALIBI, [LOSS, GRADIENT]),
    "flash attention's mask not inverted": (
        FLASH_ALIBI,
        ["FlashAttentionScore in stage 0 block 0 attention", "1 must mean discard"],
    ),
    "a causal mask that only the compiler accepts": (
        "train.precision=bf16 data.packing=false",
        ["needs a one-byte mask of shape (2048, 2048)"],
    ),
    "samples' ends that fall a token short": ("train.precision=bf16 data.mask=segments", [LOSS, GRADIENT]),
    "a chunk of the vocabulary taken for all of it": ("parallel.loss_chunks=2", [NORM, GRADIENT]),
    "an overflow seen by one stage only": (
        "parallel.pp=2 model.layers=2 chip=910 train.precision=fp16",
        ["overflowed on rank 0, but ranks [1] did not skip"],
    ),
}


@pytest.mark.ci
@pytest.mark.parametrize("fault", SOURCE_FAULTS)
def test_a_fault_in_the_source(cli, tmp_path, fault):
    settings, messages = SOURCE_FAULTS[fault]
    (tmp_path / "run.yaml").write_text("seed: 0\n")
    overrides = f"{TOY} model.layers=1 train.global_batch=4 {settings}".split()
    options = {"cwd": tmp_path, "env": with_faults(tmp_path, fault)}
    report = cli("rehearse", "--config", "run.yaml", "--as-is", "--json", *overrides, code=1, **options).json
    assert report["passed"] is False
    for message in messages:
        assert message in report["failure"]


@pytest.fixture(scope="module")
def failure():
    """Replays mp 2 x pp 2 with the last node that `matches` changed on some ranks, and gives the failure."""
    config, arch = toy("parallel.mp=2 parallel.pp=2 train.global_batch=4")
    config = for_comparison(config)
    compiled, reference = compile_ranks(config, arch, range(4), evaluation=True), one_device(config, arch)
    assert replay(config, arch, compiled, reference, []).passed

    def run(ranks, matches, change):
        broken = copy.deepcopy(compiled)
        for graph in (broken[rank].step for rank in ranks):
            target = [node for node in graph.nodes() if matches(node)][-1]
            changed = replace(target, **change(graph, target))

            def edited(function, target=target, changed=changed):
                nodes = (changed if node is target else node for node in function.nodes)
                return replace(function, nodes=tuple(nodes))

            graph.main = edited(graph.main)
            graph.constants |= {name: edited(f) for name, f in graph.constants.items() if isinstance(f, Function)}
        return replay(config, arch, broken, reference, []).failure

    return run


def dropped(*_):
    return {"operator": "TensorMove"}


def is_attention_all_reduce(node):
    return node.operator == "AllReduce" and node.scope.startswith("Default") and "output-Linear" in node.scope


def test_an_all_reduce_dropped_on_every_rank_changes_the_loss(failure):
    assert "the loss is" in failure([0, 1], is_attention_all_reduce, dropped)


def test_an_all_reduce_dropped_on_one_rank_is_placed_by_rank_and_layer(failure):
    message = failure([1], is_attention_all_reduce, dropped)
    assert message.startswith(("deadlock", "mismatched communication"))
    assert "rank 0 is at AllReduce of float32[32, 64] over ranks (0, 1), in stage 0 block 0" in message


def test_a_send_with_no_receive(failure):
    def from_nothing(graph, node):
        shape, dtype = graph.types[node.name]
        graph.constants["zeros"] = np.zeros(shape, dtype)
        return {"operator": "TensorMove", "inputs": ("zeros",)}

    message = failure([0], lambda node: node.operator == "Receive", from_nothing)
    assert "rank 2 is at Send" in message
    assert "which rank 0 never receives" in message


def test_a_receive_with_no_send_is_a_deadlock(failure):
    message = failure([2], lambda node: node.operator == "Send", dropped)
    assert message.startswith("deadlock")
    assert "rank 0 is at Receive of float32[32, 64] with rank 2" in message


def test_an_unknown_operator_is_an_error(failure):
    message = failure(
        [3], lambda node: node.operator == "Softmax" and "attention" in node.scope, lambda *_: {"operator": "SoftmaxV9"}
    )
    assert "rank 3: the replay does not know the operator SoftmaxV9, in stage 1 block 0 attention" in message
