"""A rank that continues three prompts in two slots, and saves the logits. It takes the CPU's tokens, if any."""

import sys
from pathlib import Path

import numpy as np

from mindllm.checkpoint import InitialWeights
from mindllm.runtime.setup import start
from tests.jobs import toy

if __name__ == "__main__":
    config, arch = toy(*sys.argv[1:], "generation.max_new_tokens=4")
    world = start(config)
    from mindllm.inference.engine import InferenceEngine

    generator = InferenceEngine(config, arch, world, InitialWeights(arch, config.seed)).generator(2, 56)
    predict, seen = generator._predict, []
    expected = np.load("cpu_0.npy") if Path("cpu_0.npy").exists() else None

    def recorded(tokens):
        prediction = predict(tokens)
        np.testing.assert_array_equal(prediction.likeliest, prediction.logits().argmax(1))
        likeliest = prediction.likeliest.copy()
        for row in np.flatnonzero(tokens.lengths > 1):
            if expected is not None:  # or a near tie would lead the replies apart
                likeliest[row] = expected[len(seen)].argmax()
            seen.append(prediction.logits()[row])
        return prediction._replace(likeliest=likeliest)

    generator._predict = recorded
    generator.replies([np.random.default_rng(size).integers(61, size=size).tolist() for size in (50, 2, 20)], ())
    np.save(f"{world.device}_{world.rank}.npy", seen)
