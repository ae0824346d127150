"""Rank 0 keeps count of a run's restarts and lost steps, and of the time that went into steps that were kept."""

import time
from pathlib import Path
from typing import Any

from mindllm import storage
from mindllm.heartbeat import Attempt
from mindllm.report.goodput import Goodput, read_goodput

_WRITE_SECONDS = 10.0


class GoodputMeter:
    def __init__(self, path: Path, started: float, is_new_run: bool) -> None:
        """The time since the last job counts only as far as one launcher was in charge: a run may rest for a week."""
        self._path, attempt = path, Attempt.here()
        self.figures = earlier = (None if is_new_run else read_goodput(path)) or Goodput()
        launched, restarts = (attempt.launched, attempt.restarts) if attempt else (started, 0)
        counted = earlier.launcher_restarts if launched == earlier.launched else -(not earlier.is_finished)
        self._update(
            restarts=earlier.restarts + restarts - counted,
            updated=max(earlier.updated, launched),
            launched=launched,
            launcher_restarts=restarts,
        )

    def go_back(self, lost_steps: int, kept_seconds: float, rollbacks: int) -> None:
        """To a checkpoint, or to the start."""
        self._update(
            lost_steps=self.figures.lost_steps + lost_steps,
            kept_seconds=kept_seconds,
            seconds=max(self.figures.seconds, kept_seconds),  # The checkpoint may have been copied here alone.
            rollbacks=rollbacks,
        )
        self.write()

    def add_step(self, seconds: float, slow_rank: str | None) -> None:
        self._update(kept_seconds=self.figures.kept_seconds + seconds, slow_rank=slow_rank)
        if time.time() - self.figures.updated > _WRITE_SECONDS:
            self.write()

    def write(self, is_finished: bool = False) -> None:
        now = time.time()
        seconds = self.figures.seconds + max(now - self.figures.updated, 0)
        self._update(seconds=seconds, updated=now, is_finished=is_finished)
        storage.write_json(self._path, self.figures.model_dump())

    def _update(self, **changes: Any) -> None:
        self.figures = self.figures.model_copy(update=changes)
