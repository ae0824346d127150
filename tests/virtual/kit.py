"""What the tests on virtual cards share."""

import json
import os
import sys
from pathlib import Path

import pytest

MINDLLM = [sys.executable, "-m", "mindllm"]
RUN = Path(__file__).parents[2] / "run"
SMALL_HOST = {"MS_DEV_RUNTIME_CONF": "input_optimize:false"}  # how the runtime works on a host of few cores

# Relative, on the loss and on the gradient norm. A frozen learning rate exceeds both, as test_put_back.py shows.
BOUNDS = {"fp32": (1e-5, 1e-5), "fp16": (5e-4, 5e-3), "bf16": (2e-3, 2e-2)}
WARM_UP = ["optimizer.warmup_steps=6", "train.eval_every=3"]
FROZEN_RATE = ["controls that reach the card only once"]


def environment(**variables):
    return os.environ | variables


def differences(ours, theirs):
    """The largest in the losses, the held-out ones included, and in the gradient norms of the steps that were kept."""
    assert [(line["step"], line["skipped"]) for line in ours] == [(line["step"], line["skipped"]) for line in theirs]

    def largest(*keys):
        pairs = [
            (a[key], b[key]) for a, b in zip(ours, theirs, strict=True) for key in keys if key in b and not b["skipped"]
        ]
        return max(abs(found / expected - 1) for found, expected in pairs)

    return largest("loss", "eval_loss"), largest("grad_norm")


def assert_follows(ours, theirs, precision):
    found = differences(ours, theirs)
    print(f"\n{precision}: the loss differs by {found[0]:.1e}, and the gradient norm by {found[1]:.1e}")
    assert found == (pytest.approx(0, abs=BOUNDS[precision][0]), pytest.approx(0, abs=BOUNDS[precision][1]))


def trace_of(folder, rank=0):
    return [json.loads(line) for line in Path(folder, f"rank_{rank}.jsonl").read_text().splitlines()]


def last_step(calls):
    """From one read of the data queue to the next."""
    *_, first, last = (index for index, call in enumerate(calls) if call["call"] == "aclopGetNext")
    return calls[first:last]
