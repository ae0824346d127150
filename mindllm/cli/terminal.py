"""The terminal's side of streaming and chat. Standard output is kept for the result."""

import sys
from collections.abc import Iterator


def show(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)


def typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            show("> ")
        if not (line := sys.stdin.buffer.readline()):
            return
        yield line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
