"""Evaluation with no training step beside it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.virtual.kit import environment
from tests.virtual.races import assert_no_races

MODEL = "model.family=llama model.layers=6 train.global_batch=12"


@pytest.mark.prove
def test_every_rank_of_an_interleaved_pipeline_gets_each_tokens_score(virtual, tmp_path, free_port):
    program, env = Path(__file__).with_name("scoring.py"), environment(PYTHONPATH=str(Path(__file__).parents[2]))
    msrun = [Path(sys.executable).with_name("msrun"), "--worker_num=4", "--local_worker_num=4", "--join=True"]
    layout = "device=ascend parallel.dp=2 parallel.pp=2 parallel.interleave=3 train.global_batch=8"
    master = ["--master_addr=127.0.0.1", f"--master_port={free_port}"]
    virtual(*msrun, *master, program, MODEL, layout, flags=["--cards=4", "--trace=trace"], env=env)
    assert_no_races(tmp_path / "trace")
    subprocess.run([sys.executable, program, MODEL, "device=cpu"], cwd=tmp_path, env=env, check=True)
    expected = np.load(tmp_path / "cpu_0.npy")
    assert expected.any()
    for rank in range(4):
        np.testing.assert_allclose(np.load(tmp_path / f"ascend_{rank}.npy"), expected, atol=1e-5)
