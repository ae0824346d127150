"""Seeded mutations of valid files, and a reader's trial on them under a cap on time and memory.

    def test_it(tmp_path, cases):
        path = tmp_path / "manifest.json"
        fuzz(lambda: read_manifest(path), path, mutants([valid_bytes], cases, mutate_json))

A reader passes if it returns, or raises a UserError. Mark the test with `@budgets(short, long)` to get `cases`.
"""

import copy
import json
import random
import re
import resource
import signal
import socket
import traceback
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import psutil
import pytest

from mindllm.errors import UserError

LONGEST_MESSAGE = 20_000
NUMBERS = [0, 1, -1, 2, 3, 7, 255, 2**16, 10**6, 10**9, 2**31, 2**32, 2**63, -(2**63), 2**64, 10**30, 10**400]
FLOATS = [0.0, -0.0, 0.5, -1.5, 1e-320, 1e-30, 1e30, 1e308, float("inf"), float("-inf"), float("nan")]
TEXTS = ["", " ", ".", "..", "../outside", "a/b", "*", "~nobody-here", "\0", "\n", "\ud800", "²", "汉字", "{0}%s"]
TEXTS += ["true", "None", "1e999", "-1", "9" * 5000, "x" * 5000]
VALUES = [*NUMBERS, *FLOATS, *TEXTS, None, True, False, [], {}, [[]], [None], [0], [1, 2, 3], ["x"], {"x": 1}, [{}]]
PREFILL_CHUNKS = [
    *(bytes([byte]) for byte in b"\0\xff\n\r\t \"'\\[]{},:-#&*!|>?"),
    b"\xef\xbb\xbf",
    b"[" * 3000,
    b"9" * 5000,
]


def budgets(short, long):
    """Give a test the argument `cases`: `short` in `make test`, and `long` in `make prove`."""
    return pytest.mark.parametrize("cases", [short, pytest.param(long, marks=pytest.mark.prove)])


def mutants(originals, count, structured=None, seed=0):
    """Damaged copies of some files' bytes. Two in three come from `structured(content, rng)`, if it is given."""
    for number in range(count):
        rng = random.Random(f"{seed}/{number}")
        yield (structured if structured and number % 3 else mutate_bytes)(rng.choice(originals), rng)


def mutate_bytes(content, rng):
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randint(0, rng.choice([len(content), min(len(content), 64)]))  # Headers come first.
        span = content[start : start + rng.choice([1, 1, 4, 8, 64])]
        number = (rng.choice(NUMBERS) % 256 ** len(span)).to_bytes(len(span), rng.choice(["little", "big"]))
        new = rng.choice(
            [b"", span * 2, number, number, rng.randbytes(len(span)), rng.choice(PREFILL_CHUNKS) + span, None]
        )
        content = content[:start] if new is None else content[:start] + new + content[start + len(span) :]
    return content


def mutate_tree(tree, rng, values=VALUES):
    """A copy of nested dicts and lists, with a few entries replaced, removed, nested or swapped for others."""
    root = [copy.deepcopy(tree)]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        slots = list(_slots(root))
        (holder, key), (other, other_key) = rng.choice(slots), rng.choice(slots)
        old, choice = holder[key], rng.random()
        if choice < 0.15 and holder is not root:
            del holder[key]
        elif choice < 0.25:
            holder[key] = rng.choice([[old], {"x": old}, copy.deepcopy(other[other_key])])
        elif choice < 0.6 and type(old) in (int, float):
            holder[key] = rng.choice([old + 1, old - 1, old * 2, -old, *NUMBERS, *FLOATS * (type(old) is float)])
        else:
            holder[key] = copy.deepcopy(rng.choice(values))
    return root[0]


def _slots(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _slots(value)


def mutate_json(content, rng):
    return json.dumps(mutate_tree(json.loads(content), rng)).encode()


def mutate_json_lines(content, rng):
    lines = content.splitlines()
    index = rng.randrange(len(lines))
    lines[index] = mutate_json(lines[index], rng)
    return b"\n".join(lines) + b"\n"


class Overtime(BaseException):
    """Not an Exception, so that no reader takes it for a fault of the file."""


class WentOnline(BaseException):
    pass


def _raises(error):
    def fail(*arguments, **options):
        raise error

    return fail


@contextmanager
def capped(seconds=2.0, memory=1 << 30):
    """Allow this much more processor time and address space, and no network. A wait is cut off after a minute."""
    timers = {signal.SIGPROF: (signal.ITIMER_PROF, seconds), signal.SIGALRM: (signal.ITIMER_REAL, 60 + seconds)}
    handlers = {number: signal.signal(number, _raises(Overtime)) for number in timers}
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + memory, limits[1]))
    offline = _raises(WentOnline)
    try:
        for timer, limit in timers.values():
            signal.setitimer(timer, limit)
        with mock.patch.object(socket.socket, "connect", offline), mock.patch.object(socket, "getaddrinfo", offline):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        for number, (timer, _) in timers.items():
            signal.setitimer(timer, 0)
            signal.signal(number, handlers[number])


def fuzz(read, path, contents, names=None, **caps):
    """Write each of `contents` to `path` and call `read()`. With no path, call `read(content)`.

    A refusal must be of readable length and match the pattern `names`, which by default is the file's name. The test
    fails with one example of each distinct fault; an example that is a file is kept beside `path`. Returns how many
    cases were `accepted` and `refused`.
    """
    names = names or (re.escape(path.name) if path else "")
    outcomes, faults = Counter(), {}
    for number, content in enumerate(contents):
        if path:
            path.write_bytes(content)
        try:
            with capped(**caps):
                read() if path else read(content)
            outcomes["accepted"] += 1
            continue
        except (Exception, Overtime, WentOnline) as error:
            message = str(error)
            if isinstance(error, UserError) and re.search(names, message) and len(message) <= LONGEST_MESSAGE:
                outcomes["refused"] += 1
                continue
            kind = _kind(error)
        if kind not in faults:
            example = path.with_name(f"case-{number}-{path.name}") if path else f"{content!r:.300}"
            if path:
                example.write_bytes(content)
            faults[kind] = f"{kind}: {message!a:.300}\n    {example}"
    assert not faults, "\n".join(faults.values())
    assert outcomes["refused"], "no case was refused, so the reader did not see the damage"
    return outcomes


def _kind(error):
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if "/mindllm/" in frame.filename and "/tests/" not in frame.filename] or frames
    return f"{type(error).__name__} in {ours[-1].filename.rpartition('/mindllm/')[2]}:{ours[-1].lineno}"
