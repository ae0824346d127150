"""Tokens a second from `mindllm serve` over HTTP, beside transformers' batched `generate`: SmolLM2-135M in fp32.

python benchmarks/cpu_serving.py
python benchmarks/cpu_serving.py mixed --rounds 1
python benchmarks/cpu_serving.py mixed --profile
"""

import argparse
import json
import operator
import statistics
import sys
import tempfile
from contextlib import contextmanager

import numpy as np
from harness import SMOLLM2, ours, print_profile, print_table, take_turns, transformers, verdict

CLIENTS = 16
# The requests of each client, the ranges of their prompts' and replies' tokens, and the target.
LOADS = {"mixed": (2, (16, 256), (8, 128), 1.5), "long": (1, (1024, 1024), (32, 32), 1)}
_WARM_UP = (1, (16, 16), (2, 2))


def requests(random, each, prompts, replies):
    """For each turn of the clients, each one's prompt and the most tokens of its reply."""

    def request():
        length, limit = (int(random.integers(*bounds, endpoint=True)) for bounds in (prompts, replies))
        return random.integers(100, 10_000, length).tolist(), limit

    return [[request() for _ in range(CLIENTS)] for _ in range(each)]


@contextmanager
def workload(name, rounds):
    load, random = LOADS[name][:-1], np.random.default_rng(0)
    with tempfile.NamedTemporaryFile("w") as file:  # too long for a command line
        json.dump([requests(random, *it) for it in [_WARM_UP, *[load] * rounds]], file)
        file.flush()
        yield {"weights": SMOLLM2, "rounds": file.name}


def compare(name, rounds):
    target = LOADS[name][-1]
    with workload(name, rounds) as work:
        turns = take_turns({"ours": ours("answer", **work), "peer": transformers("answer", **work)}, 1 + rounds)
    own, peer = ([text for turn in side for text, _ in turn.result] for side in turns.values())
    if (differing := sum(map(operator.ne, own, peer))) > len(own) / 20:  # Rounding may break a tie the other way.
        sys.exit(f"{differing} of {len(own)} replies differ, so the sides did not do the same work.")
    own, peer = (
        statistics.median(sum(count for _, count in turn.result) / turn.seconds for turn in side[1:])
        for side in turns.values()
    )
    return name, f"{own:.1f}", f"{peer:.1f}", f"{own / peer:.2f}", str(differing), verdict(own / peer, at_least=target)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("load", nargs="?", choices=LOADS, help="default: both")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--profile", action="store_true", help="list our time in one round by operator instead")
    arguments = parser.parse_args()
    names = [arguments.load] if arguments.load else LOADS
    if arguments.profile:
        for name in names:
            with workload(name, 1) as work:
                print_profile(ours("answer", **work))
    else:
        rows = [compare(name, arguments.rounds) for name in names]
        print_table(("load", "mindllm, tokens/s", "transformers", "ratio", "replies that differ", "target"), rows)


if __name__ == "__main__":
    main()
