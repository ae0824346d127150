"""The cells know nothing of the partitioner: with explicit collectives, on two virtual cards, they match the CPU."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

from mindllm.rehearsal.comparison import for_comparison, one_device
from mindllm.spec.decoder import logical_tensors
from tests.jobs import toy
from tests.virtual.kit import environment

LAYOUT = "model.positions=16 parallel.mp=2 parallel.sequence=true train.global_batch=2"
ADAPTERS = "lora.rank=2 lora.dropout=0.1 lora.targets=[query,output,gate,down]"
MODELS = [
    pytest.param(
        "model.position_scheme=alibi model.z_loss=1e-2 model.dropout=0.1 model.layers=1", marks=pytest.mark.ci
    ),
    pytest.param(f"model.family=llama model.kv_heads=2 {ADAPTERS} parallel.recompute=full", marks=pytest.mark.prove),
    pytest.param("model.family=gpt_moe model.top_k=2 model.mtp_depth=1", marks=pytest.mark.prove),
]


@pytest.mark.parametrize("model", MODELS, ids=["baichuan2", "gqa_and_lora", "experts"])
def test_mp_with_sequence_matches_the_cpu(virtual, tmp_path, free_port, model):
    msrun = [Path(sys.executable).with_name("msrun"), "--worker_num=2", "--local_worker_num=2", "--join=True"]
    program = ["--master_addr=127.0.0.1", f"--master_port={free_port}", Path(__file__).with_name("explicit.py")]
    virtual(*msrun, *program, model, LAYOUT, env=environment(PYTHONPATH=str(Path(__file__).parents[2])))
    ranks = [pickle.loads((tmp_path / f"rank_{rank}.pickle").read_bytes()) for rank in range(2)]

    config, arch = toy(model, LAYOUT)
    tensors = logical_tensors(arch)
    for expected, *outcomes in zip(one_device(for_comparison(config), arch).steps, *ranks, strict=True):
        whole = {(it.kind, it.name): np.full(tensors[it.name].shape, np.nan) for it in expected.slices}
        for outcome in outcomes:
            found = (outcome.result.loss, outcome.result.grad_norm)
            assert found == pytest.approx((expected.result.loss, expected.result.grad_norm), rel=1e-5)
            for it in outcome.slices:
                whole[it.kind, it.name][it.region] = it.values
        for it in expected.slices:
            np.testing.assert_allclose(whole[it.kind, it.name][it.region], it.values, atol=1e-5, err_msg=it.name)
