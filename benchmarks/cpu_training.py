"""Speed and peak memory of fp32 training on CPU, beside transformers with fused AdamW, on the same weights and tokens.

python benchmarks/cpu_training.py
python benchmarks/cpu_training.py --model 10m --no-torch-compile
python benchmarks/cpu_training.py --model 10m --profile
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import SMOLLM2, median_seconds, ours, print_profile, print_table, take_turns, transformers, verdict

from mindllm import checkpoint
from mindllm.config.model import ModelConfig
from mindllm.spec.decoder import logical_tensors

LENGTH = 256
LEVELS = ("O0", "O1")
OPTIMIZER = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.01, "clip_norm": 1.0}
LLAMA_10M = {
    "num_hidden_layers": 4,
    "hidden_size": 384,
    "num_attention_heads": 6,
    "intermediate_size": 1024,
    "vocab_size": 4096,
}
PRODUCTS = {"size": 2048, "times": 3}  # the square products that give the machine's limit


class Case(NamedTuple):
    weights: str | None  # None is a new LLAMA_10M
    rows: int
    steps: int
    most_gib: float | None = None  # our target for peak resident memory


CASES = {"10m": Case(None, rows=8, steps=22), "135m": Case(SMOLLM2, rows=4, steps=4, most_gib=8)}


def flops_a_token(arch):
    """In matrix products, forward and backward, with the masked half of attention."""
    matrices = sum(t.size for t in logical_tensors(arch).values() if t.role == "matrix" and "vocab" not in t.axes)
    return 6 * (matrices + arch.vocab * arch.hidden + 2 * arch.layers * LENGTH * arch.hidden)


def run(name, level, arguments, folder):
    case = CASES[name]
    weights = case.weights or str(folder / "weights")
    if case.weights is None:
        take_turns({"transformers": transformers("create", folder=weights, **LLAMA_10M)}, 1)
    arch = checkpoint.open_weights(weights, ModelConfig()).architecture
    tokens = np.random.default_rng(0).integers(arch.vocab, size=(case.steps, case.rows, LENGTH + 1), dtype=np.int32)
    np.save(folder / "tokens.npy", tokens)
    request = {"weights": weights, "tokens": str(folder / "tokens.npy"), **OPTIMIZER}
    if arguments.profile:
        return print_profile(ours("train", jit_level=level, **request))

    sides = {f"mindllm, {level}": ours("train", jit_level=level, **request)}
    sides["transformers"] = transformers("train", compiled=False, **request)
    if arguments.torch_compile and level == "O1":
        sides["torch.compile"] = transformers("train", compiled=True, **request)
    turns = take_turns(sides | {"limit": transformers("multiply", **PRODUCTS)}, case.steps)
    limit = 2 * PRODUCTS["times"] * PRODUCTS["size"] ** 3 / median_seconds(turns["limit"])
    speeds = {side: case.rows * LENGTH / median_seconds(turns[side]) for side in sides}
    speeds[f"matmuls alone, at {limit / 1e9:.0f} GFLOP/s"] = limit / flops_a_token(arch)
    losses, peaks = ({side: turns[side][-1].result[key] for side in sides} for key in ("loss", "peak_gib"))

    rows = []
    for side, speed in speeds.items():
        ratio, is_ours = speed / speeds["transformers"], side.startswith("mindllm")
        peak, loss = (f"{peaks[side]:.2f}", f"{losses[side]:.4f}") if side in sides else ("", "")
        speed_target = verdict(ratio, at_least=1) if is_ours else ""
        peak_target = verdict(peaks[side], at_most=case.most_gib) if is_ours else ""
        rows.append((side, f"{speed:.0f}", f"{ratio:.2f}", speed_target, peak, peak_target, loss))
    columns = ("tokens/s", "ratio", "target", "peak resident GiB", "target", "last loss")
    print_table((f"{name}, {case.rows} x {LENGTH}", *columns), rows)
    if not np.allclose(list(losses.values()), losses["transformers"], rtol=1e-3):
        sys.exit("The losses differ, so the sides did not do the same work.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=CASES, nargs="+", default=CASES)
    parser.add_argument("--jit-level", choices=LEVELS, nargs="+", default=LEVELS)
    parser.add_argument("--no-torch-compile", dest="torch_compile", action="store_false", help="it takes minutes")
    parser.add_argument("--profile", action="store_true", help="list the time of one of our steps by operator instead")
    arguments = parser.parse_args()
    for name, level in itertools.product(arguments.model, arguments.jit_level):  # one at a time, to spare memory
        with tempfile.TemporaryDirectory() as scratch:
            run(name, level, arguments, Path(scratch))


if __name__ == "__main__":
    main()
