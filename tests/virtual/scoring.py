"""A rank that only evaluates, as under `mindllm eval`. It saves each token's log-probability."""

import sys

import numpy as np

from mindllm.checkpoint import InitialWeights
from mindllm.rehearsal.comparison import trial_batches
from mindllm.runtime.setup import start
from tests.jobs import label_logprobs, toy

if __name__ == "__main__":
    config, arch = toy(*sys.argv[1:])
    world = start(config)
    from mindllm.inference.engine import InferenceEngine

    engine = InferenceEngine(config, arch, world, InitialWeights(arch, config.seed))
    (batch,) = trial_batches(*toy(sys.argv[1]), step=1)
    np.save(f"{world.device}_{world.rank}.npy", label_logprobs(engine, batch))
