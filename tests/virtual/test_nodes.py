"""Two launchers with a virtual card and a disk each, against a real S3 server."""

import os
from contextlib import ExitStack

import pytest

from mindllm import virtual
from mindllm.planning.chips import find_chip
from tests.launch.test_restarts import Launcher
from tests.storage.buckets import LOOPBACK, relay
from tests.storage.conftest import bucket, confined, server
from tests.virtual.kit import MINDLLM, assert_follows

__all__ = ["bucket", "confined", "server"]
pytestmark = pytest.mark.prove

MODEL = ["model.layers=2", "model.hidden=256", "model.heads=4", "model.ffn=512", "data.eval=[]", "optimizer.lr=1e-3"]


@pytest.mark.parametrize(
    ("layout", "saver"), [("pp=2", "a CPU"), ("mp=2", "the same"), ("dp=2 shard_optimizer=true", "the same")]
)
def test_each_node_downloads_half_of_the_checkpoint(
    cli, bucket, tiny_recipe, tmp_path, monkeypatch, free_port, read_metrics, layout, saver
):
    def on_two_nodes(steps):
        """Gives each node's line to the server."""
        command = [*MINDLLM, "launch", *job, "device=ascend", f"train.steps={steps}", "--nodes=2"]
        command += [
            f"--master-addr={LOOPBACK}",
            f"--master-port={free_port}",
            *(f"parallel.{key}" for key in layout.split()),
        ]
        machine, lines, nodes = virtual.environment(find_chip("910B2"), 2), [], []
        with ExitStack() as stack:
            for node in range(2):
                lines.append(stack.enter_context(relay(bucket.port, monkeypatch)))
                variables = os.environ | machine | {"MINDLLM_CACHE": str(tmp_path / f"disk{node}")}
                nodes.append(Launcher([*command, f"--node-rank={node}"], tmp_path / f"node{node}.log", env=variables))
                stack.callback(nodes[-1].kill_whole)
            assert [node.wait(600) for node in nodes] == [0, 0], nodes[0].output + nodes[1].output
        return lines

    job = ["--config", tiny_recipe, *MODEL]
    cli("train", *job, f"output_dir={tmp_path}/cpu", "train.steps=4")
    job.append(f"output_dir={bucket.url}/run")
    cli("train", *job, "train.steps=2") if saver == "a CPU" else on_two_nodes(2)
    saved = "run/checkpoints/step_000002/"
    size = sum(len(bucket.read(saved + name)) for name in bucket.names(saved) if name.endswith(".safetensors"))
    lines = on_two_nodes(4)

    shares = [
        sum(count for request, count in line.answered if request.startswith("GET") and ".safetensors" in request) / size
        for line in lines
    ]
    print(f"\n{layout}: of {size:,} bytes, the nodes downloaded {shares[0]:.1%} and {shares[1]:.1%}")
    assert shares == [pytest.approx(0.5, abs=0.06)] * 2
    assert not list(tmp_path.glob("disk*/**/*.safetensors"))
    assert_follows(read_metrics(bucket.get_folder("run", tmp_path / "run")), read_metrics(tmp_path / "cpu"), "fp32")
