"""What the benchmarks share: sides that take turns, each in its own process, and tables of figures and targets."""

import csv
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
SETTLING_SECONDS = 0.3  # after its turn, a side's threads spin for a while before they sleep


class Side(NamedTuple):
    python: str
    script: str  # in sides/
    request: dict
    environment: dict | None = None


class Turn(NamedTuple):
    result: Any
    seconds: float


def interpreter(variable):
    if not os.environ.get(variable):
        sys.exit(f"{variable} must name the peer's Python. `source .ci/references` installs it and sets this.")
    return os.environ[variable]


def ours(task, **request):
    return Side(sys.executable, "mindllm_cpu.py", {"task": task, **request})


def transformers(task, **request):
    return Side(interpreter("MINDLLM_TORCH_PYTHON"), "transformers_cpu.py", {"task": task, **request})


def take_turns(sides, rounds):
    """Each side's turns, by its name. The sides alternate, so that a change in the machine's speed meets them all."""
    turns = {name: [] for name in sides}
    with ExitStack() as stack:
        players = {name: stack.enter_context(_started(side)) for name, side in sides.items()}
        for _ in range(rounds):
            for name, play in players.items():
                turns[name].append(play())
                time.sleep(SETTLING_SECONDS)
    return turns


@contextmanager
def _started(side):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOG_v": "3"} | (side.environment or {})
    line, other_end = socket.socketpair()  # the libraries print what they like, so answers need a line of their own
    with line, tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("wb") as log:
        command = [side.python, ROOT / "benchmarks" / "sides" / side.script, json.dumps(side.request)]
        with other_end:
            # In a scratch folder, since MindFormers writes logs where it runs.
            process = subprocess.Popen(command, cwd=scratch, env=environment, stdin=other_end, stdout=log, stderr=log)
        answers = line.makefile()

        def play():
            with suppress(ConnectionError):
                line.sendall(b"\n")
                if answer := answers.readline():
                    return Turn(*json.loads(answer))
            last_words = Path(log.name).read_text(errors="replace")[-3000:]
            sys.exit(f"{side.script} ended with status {process.wait()}:\n{last_words}")

        try:
            yield play
        finally:
            process.kill()
            process.wait()


def median_seconds(turns):
    """The first turn compiles or warms up, and is not counted."""
    return statistics.median(turn.seconds for turn in turns[1:])


def verdict(value, *, at_least=None, at_most=None):
    if at_least is not None:
        return f"at least {at_least:g}: {'met' if value >= at_least else 'MISSED'}"
    return "" if at_most is None else f"at most {at_most:g}: {'met' if value <= at_most else 'MISSED'}"


def print_table(header, rows):
    """In Markdown, as the docs hold it."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, ["-" * width for width in widths], *rows):
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)), "|")
    print(flush=True)


def print_profile(side):
    """The time of one turn of our side, by operator, and by operator and place."""
    with tempfile.TemporaryDirectory() as folder:
        request = side.request | {"task": "profile", "of": side.request["task"], "folder": folder}
        take_turns({"mindllm": side._replace(request=request)}, 1)
        records = list(csv.DictReader(next(Path(folder).rglob("cpu_op_detail_info_0.csv")).read_text().splitlines()))
    for by_place in (False, True):
        times, calls = Counter(), Counter()
        for record in records:
            key = record["op_type"], place(record["full_op_name"]) if by_place else ""
            times[key] += float(record["op_total_time(ms)"])
            calls[key] += int(record["op_occurrences"])
        top = [(key, ms) for key, ms in times.most_common() if ms > times.total() / 250]
        rows = [(*key, str(calls[key]), f"{ms:.1f}", f"{ms / times.total():.1%}") for key, ms in top]
        print_table(("operator", "place", "calls", "ms", f"of {times.total():.0f} ms"), rows)


def place(scope):
    """An operator's pass and innermost cell. A backward operator can carry the name of a cell that has its like."""
    cells = re.findall(r"-_?([A-Z]\w*)/", scope)
    return ("backward " if scope.startswith("Gradients") else "") + (cells[-1] if cells else "")
