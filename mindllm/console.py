"""Progress on standard error. All of it is silent until the command line calls `enable`."""

import functools
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from rich.console import Console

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
def progress(description: str, total: int | None, done: int = 0) -> Iterator[Advance]:
    """A bar on a terminal, and plain lines in a log. `done` units were finished earlier."""
    if not _enabled:
        yield lambda n=1, status="": None
    elif sys.stderr.isatty():
        with _bar(description, total, done) as advance:
            yield advance
    else:
        yield _Lines(description, total, done)


@functools.cache
def _terminal() -> "Console":
    from rich.console import Console

    return Console(stderr=True)


@contextmanager
def _bar(description: str, total: int | None, done: int) -> Iterator[Advance]:
    from rich import progress as columns
    from rich.console import Group
    from rich.live import Live
    from rich.text import Text

    bar = columns.Progress(
        columns.TextColumn("{task.description}", markup=False),
        columns.BarColumn(),
        columns.TaskProgressColumn(),
        columns.MofNCompleteColumn(),
        columns.TimeRemainingColumn(elapsed_when_finished=True),
        console=_terminal(),
        speed_estimate_period=600,
    )
    task = bar.add_task(description, total=total, completed=done)
    with Live(bar, console=_terminal(), redirect_stdout=False) as live:

        def advance(n: int = 1, status: str = "") -> None:
            bar.advance(task, n)
            if status:
                live.update(Group(bar, Text(status)))

        yield advance


class _Lines:
    """At most a line every `LINE_SECONDS`. Work that gives a status also shows its first and last."""

    def __init__(self, description: str, total: int | None, done: int) -> None:
        self.description, self.total = description, total
        self.first = self.done = done
        self.started = self.shown = time.monotonic()

    def __call__(self, n: int = 1, status: str = "") -> None:
        at_an_end = self.done == self.first or self.done + n == self.total
        self.done += n
        now = time.monotonic()
        if now - self.shown < LINE_SECONDS and not (status and at_an_end):
            return
        self.shown = now
        count, left = f"{self.done:,}", ""
        if self.total and self.done > self.first:
            seconds = (now - self.started) * max(self.total - self.done, 0) / (self.done - self.first)
            count, left = f"{count}/{self.total:,}", f"{timedelta(seconds=round(seconds))} left"
        write("  ".join(part for part in (f"{self.description} {count}", status, left) if part))
