"""Generation, with the fused kernels over the cache and without."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.virtual.kit import environment, trace_of

MODEL = "model.family=llama model.kv_heads=2"
FUSED = {"aclnnIncreFlashAttentionV4", "aclnnPromptFlashAttentionV3"}


@pytest.mark.parametrize(
    ("chip", "cards", "precision", "kernels"),
    [
        pytest.param("910B2", 1, "bf16", FUSED, marks=pytest.mark.ci),
        pytest.param("910B2", 2, "fp16", FUSED, marks=pytest.mark.prove),
        pytest.param("910A", 2, "fp16", set(), marks=pytest.mark.prove),
    ],
)
def test_every_rank_follows_the_cpus_logits(virtual, tmp_path, free_port, chip, cards, precision, kernels):
    program, env = Path(__file__).with_name("decoding.py"), environment(PYTHONPATH=str(Path(__file__).parents[2]))
    subprocess.run([sys.executable, program, MODEL, "device=cpu"], cwd=tmp_path, env=env, check=True)
    msrun = [Path(sys.executable).with_name("msrun"), f"--worker_num={cards}", f"--local_worker_num={cards}"]
    msrun += ["--join=True", "--master_addr=127.0.0.1", f"--master_port={free_port}"]
    layout = f"device=ascend chip={chip} parallel.mp={cards} train.precision={precision}"
    flags = [f"--cards={cards}", f"--chip={chip}", "--trace=trace"]
    virtual(*(msrun if cards > 1 else [sys.executable]), program, MODEL, layout, flags=flags, env=env)
    expected = np.load(tmp_path / "cpu_0.npy")
    for rank in range(cards):
        error = np.abs(np.load(tmp_path / f"ascend_{rank}.npy") - expected).max() / np.abs(expected).max()
        print(f"\n{precision}: the logits differ by {error:.1e} of the largest")
        assert error < {"bf16": 3e-2, "fp16": 4e-3}[precision]
    assert {call["call"] for call in trace_of(tmp_path / "trace") if "Flash" in call["call"]} == kernels
