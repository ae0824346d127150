"""Finds work in a trace that shares memory with a collective, though no stream, event or wait orders the two.

Such a race shows in the results only now and then, but in the trace always.
"""

import bisect
import itertools
from collections import defaultdict

from mindllm.virtual import trace
from mindllm.virtual.card import DTYPES
from tests.virtual.kit import trace_of


def assert_no_races(folder):
    files = list(folder.glob("rank_*.jsonl"))
    assert files
    for rank in range(len(files)):
        race = next(races(trace_of(folder, rank)), None)
        assert race is None, f"rank {rank}: {race}"


def races(calls):
    """Pairs of a collective and another call, one of which writes bytes that the other uses."""
    streams = defaultdict(list)
    for call, clock in trace._ordered(calls):
        streams[call["stream"]].append((call, clock))
    for own, work in streams.items():
        for call, clock in (each for each in work if each[0]["call"].startswith("Hccl")):
            for stream in streams.keys() - {own}:
                end = bisect.bisect_left(streams[stream], clock[own], key=lambda each: each[1][own])
                for other, _ in streams[stream][clock[stream] : end]:
                    if _overwrites(call, other) or _overwrites(other, call):
                        yield call, other


def _written(call):
    """A trace does not mark an aclnn kernel's outputs. One is its last operand, or its first if it works in place."""
    if "words" not in call:
        return trace.operands({key: call.get(key) for key in ("outputs", "received")})
    return trace.operands(call)[:1] if "Inplace" in call["call"] else trace.operands(call)[-1:]


def _overwrites(writer, user):
    written, used = map(_span, _written(writer)), map(_span, trace.operands(user))
    return any(max(a.start, b.start) < min(a.stop, b.stop) for a, b in itertools.product(written, used))


def _span(tensor):
    start = tensor["at"] + tensor.get("offset", 0) * DTYPES[tensor["dtype"]].itemsize
    return range(start, start + trace.tensor_bytes(tensor))
