"""Checkpoints pass between the graphs that MindSpore's Ascend partitioner compiles for different layouts."""

import numpy as np
import pytest

from mindllm import runtime
from mindllm.checkpoint import InitialWeights, open_checkpoint, write_manifest, write_part
from mindllm.config import Config
from mindllm.data import synthetic_batch
from mindllm.families import resolve_architecture
from mindllm.rehearsal.replay import ReplayedRanks
from mindllm.spec.params import SECOND_MOMENT, STATE_KINDS
from mindllm.training.engine import TrainEngine
from mindllm.training.step_io import StepArgs
from tests.checkpoint.toys import assert_identical, contents


def config_for(**layout):
    return Config(
        device="cpu",
        model={"family": "baichuan2", "layers": 2, "hidden": 64, "heads": 4, "ffn": 32, "vocab": 37},
        data={"seq_length": 16},
        train={"global_batch": 8, "micro_batch": 2},
        optimizer={"eps": 1e-3},
        parallel=layout,
    )


ARCH = resolve_architecture(config_for().model)


class Job:
    """A replayed cluster or the real engine on one device, behind one face."""

    def __init__(self, **layout):
        self.config = config_for(**layout)
        self.is_cluster = bool(layout)
        self.ranks = (
            ReplayedRanks(self.config, ARCH) if layout else TrainEngine(self.config, ARCH, runtime.start(self.config))
        )
        if not layout:
            self.ranks.compile()

    def train(self, steps):
        results = []
        for step in steps:
            controls, replicas = StepArgs(step, 1e-2, 1.0, step - 1), range(self.config.parallel.dp)
            batches = [synthetic_batch(self.config, ARCH.vocab, step=step, dp_rank=rank) for rank in replicas]
            if self.is_cluster:
                results.append(self.ranks.step(batches, controls)[0])
            else:
                results.append(self.ranks.step(next(self.ranks.prefetch([(step, batches[0])])), controls))
        return [(result.loss, result.grad_norm) for result in results]

    def save(self, folder):
        for rank in range(self.config.parallel.cards):
            write_part(folder, rank, self.ranks.state_dict(rank) if self.is_cluster else self.ranks.state_dict())
        write_manifest(folder, self.config.parallel.cards, ARCH, {}, step=0)
        return open_checkpoint(folder)


@pytest.mark.prove
def test_a_checkpoint_goes_round_the_layouts_and_trains_on(tmp_path):
    first = Job(dp=2, mp=2, pp=2, shard_optimizer=True)
    first.ranks.load(InitialWeights(ARCH, 0))
    first.train([1, 2, 3])
    checkpoint = first.save(tmp_path / "start")
    saved = contents(checkpoint, STATE_KINDS)
    assert all(values.any() for (kind, _), values in saved.items() if kind == SECOND_MOMENT)
    unbroken, end = first.train([4, 5, 6]), contents(first.save(tmp_path / "end"), STATE_KINDS)

    for name, job in (("mp4", Job(mp=4)), ("one", Job()), ("again", first)):
        job.ranks.load(checkpoint)
        checkpoint = job.save(tmp_path / name)
        assert_identical(contents(checkpoint, STATE_KINDS), saved)
        np.testing.assert_allclose(job.train([4, 5, 6]), unbroken, rtol=1e-5)
        trained = contents(job.save(tmp_path / f"{name}-trained"), STATE_KINDS)
        for key, values in end.items():
            np.testing.assert_allclose(trained[key], values, rtol=0, atol=1e-5, err_msg=f"{name}: {key}")
    assert_identical(trained, end)
