"""Progress on standard error. All of it is silent until the command line calls `enable`."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Protocol

PHASE_SECONDS = 20.0
LINE_SECONDS = 10.0

# MindSpore's compiler holds the GIL for minutes, so a thread would fall silent. This process ends with its input.
_TICKER = """
import signal, sys, threading, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
name, interval, start = sys.argv[1], float(sys.argv[2]), time.monotonic()
ended = threading.Event()
threading.Thread(target=lambda: (sys.stdin.read(), ended.set())).start()
while not ended.wait(interval):
    print(f"{name}: {time.monotonic() - start:.0f} s so far", file=sys.stderr, flush=True)
"""

_enabled = False


class Advance(Protocol):
    def __call__(self, n: int = 1, status: str = "") -> None:
        """Count `n` more units as done, and show `status` beside the count."""


def enable(on: bool = True) -> None:
    global _enabled
    _enabled = on


def write(line: str) -> None:
    """Show one line, above the progress bar if there is one."""
    if _enabled:
        with suppress(OSError):  # A launcher has to outlive a full disk.
            sys.stderr.write(line + "\n")  # rich swaps this stream while a bar is up.
            sys.stderr.flush()


@contextmanager
def phase(name: str, announce: bool = True) -> Iterator[None]:
    """Name a stretch of work that cannot report progress, and repeat its name and age until it ends."""
    if not _enabled:
        yield
        return
    if announce:
        write(f"{name} ...")
    start = time.monotonic()
    command = [sys.executable, "-I", "-S", "-c", _TICKER, name, str(PHASE_SECONDS)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as ticker:
        try:
            yield
        finally:
            ticker.kill()  # A forked child may still hold the pipe open.
    if (seconds := time.monotonic() - start) >= PHASE_SECONDS:
        write(f"{name}: done in {seconds:.0f} s")


@contextmanager
def progress(description: str, total: int, done: int = 0) -> Iterator[Advance]:
    """`done` units were finished earlier.

    A log gets no bar, but a line every `LINE_SECONDS`. Work that gives a status also shows its first and last.
    """
    from rich import progress as rich
    from rich.console import Console, Group
    from rich.live import Live
    from rich.text import Text

    columns = rich.BarColumn(), rich.TaskProgressColumn(), rich.MofNCompleteColumn()
    left = rich.TimeRemainingColumn(elapsed_when_finished=True)
    bar = rich.Progress(rich.TextColumn("{task.description}", markup=False), *columns, left, speed_estimate_period=600)
    bar.add_task(description, total=total, completed=done)
    (task,) = bar.tasks
    live = Live(bar, console=Console(stderr=True), redirect_stdout=False) if _enabled and sys.stderr.isatty() else None
    shown = time.monotonic()

    def advance(n: int = 1, status: str = "") -> None:
        nonlocal shown
        bar.advance(task.id, n)
        if live:
            live.update(Group(bar, Text(status)) if status else bar)
        elif time.monotonic() - shown >= LINE_SECONDS or (status and task.completed in (done + n, total)):
            shown, seconds = time.monotonic(), task.time_remaining
            remaining = "" if seconds is None else f"{timedelta(seconds=round(seconds))} left"
            write("  ".join(filter(None, [f"{description} {task.completed:,}/{total:,}", status, remaining])))

    with live or nullcontext():
        yield advance
