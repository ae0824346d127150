"""A side's end of `harness.take_turns`."""

import json
import socket
import sys
import time
from pathlib import Path


def peak_gib():
    """The most that this process has had resident. `getrusage` would count its parent's memory at the fork too."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20


def serve(*tasks):
    """Sets up the task that the first argument asks for. Then, whenever the harness says so, times one of its turns.

    A task is a generator: it yields once when it is ready, and then the result of each turn.
    """
    line = socket.socket(fileno=sys.stdin.fileno())
    request = json.loads(sys.argv[1])
    turns = {task.__name__: task for task in tasks}[request.pop("task")](**request)
    next(turns)
    while line.recv(1):
        started = time.perf_counter()
        result = next(turns)
        line.sendall(json.dumps([result, time.perf_counter() - started]).encode() + b"\n")
