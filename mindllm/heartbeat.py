"""What a rank and its launcher tell each other: which attempt this is, and where the rank stands.

A rank overwrites one short record in a file on its node, with no lock and no sync.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

Phase = Literal["starting", "failing", "reading data", "computing", "evaluating", "logging", "saving", "ending"]

LEAST_TIMEOUT = 120.0  # A network disk takes a minute and a half to fail over.
_VARIABLE = "MINDLLM_ATTEMPT"
_RECORD_BYTES = 256

_T = TypeVar("_T")


@dataclass(frozen=True)
class Attempt:
    """One start of a launcher's workers."""

    folder: str  # for the heartbeats
    launched: float  # when the launcher started, in seconds since the epoch
    restarts: int
    has_trained: bool  # An earlier attempt came as far as a step.

    def environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def here(cls) -> "Attempt | None":
        return cls(**json.loads(text)) if (text := os.environ.get(_VARIABLE)) else None

    def heartbeat(self, pid: int) -> "Heartbeat | None":
        """None before the first, and in the instant that one is being written."""
        with suppress(OSError, ValueError, TypeError):
            return Heartbeat(**json.loads(Path(self.folder, str(pid)).read_bytes()))
        return None


@dataclass(frozen=True)
class Heartbeat:
    count: int = 0
    step: int = 0
    phase: Phase = "starting"
    is_timed: bool = False  # The next beat is due within `timeout`. Compiling, or waiting for a bucket, has no limit.
    timeout: float = LEAST_TIMEOUT
    is_unrecoverable: bool = False

    @property
    def progress(self) -> tuple[int, int]:
        return self.step, get_args(Phase).index(self.phase)

    def __str__(self) -> str:
        return f"{self.phase} at step {self.step}" if self.step else self.phase


_last = Heartbeat()


def beat(**changes: Any) -> None:
    """This rank has moved on, with these changes to its `Heartbeat`. Without a launcher, nothing happens."""
    global _last
    if attempt := Attempt.here():
        _last = replace(_last, count=_last.count + 1, **changes)
        with (
            suppress(OSError),
            open(os.open(Path(attempt.folder, str(os.getpid())), os.O_RDWR | os.O_CREAT), "wb") as file,
        ):
            file.write(json.dumps(asdict(_last)).ljust(_RECORD_BYTES).encode())  # in place, so even on a full disk


@contextmanager
def untimed() -> Iterator[None]:
    was_timed = _last.is_timed
    beat(is_timed=False)
    try:
        yield
    finally:
        beat(is_timed=was_timed)


def beating(items: Iterable[_T]) -> Iterator[_T]:
    for item in items:
        beat()
        yield item
