"""`goodput.json`: what a run's faults have cost it. It is apart from the metrics, which no restart changes."""

import logging
import math
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt

from mindllm import storage
from mindllm.errors import RunError, UserError, brief, counted
from mindllm.storage.parsing import Fields, wrap_errors

logger = logging.getLogger(__name__)

GOODPUT = "goodput.json"


class Goodput(Fields):
    restarts: NonNegativeInt = 0
    rollbacks: NonNegativeInt = 0
    lost_steps: NonNegativeInt = 0
    seconds: NonNegativeFloat = 0.0  # for which a job of this run was up
    kept_seconds: NonNegativeFloat = 0.0  # of the steps that are in the metrics
    slow_rank: str | None = None
    # What the next start needs to go on counting:
    updated: float = 0.0
    is_finished: bool = True
    launched: float | None = None
    launcher_restarts: NonNegativeInt = 0

    @property
    def share(self) -> float:
        return self.kept_seconds / self.seconds if self.seconds else math.nan

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(include={"restarts", "rollbacks", "lost_steps", "slow_rank"}) | {"goodput": self.share}

    def __str__(self) -> str:
        counts = {"restart": self.restarts} | ({"rollback": self.rollbacks} if self.rollbacks else {})
        parts = [counted(count, noun) for noun, count in (counts | {"lost step": self.lost_steps}).items()]
        return f"{', '.join(parts)}, goodput {self.share:.1%}" + (
            f"; {brief(self.slow_rank)}" if self.slow_rank else ""
        )


def read_goodput(path: Path) -> Goodput | None:
    """A run of an earlier release has none. No run or report fails for want of these figures."""
    try:
        with wrap_errors(storage.address(path), "Delete it."):
            return (
                Goodput.model_validate(storage.read_json(copy))
                if (copy := storage.fetch_copy(path)).is_file()
                else None
            )
    except (OSError, RunError, UserError) as error:
        logger.warning("Restarts and goodput are unknown. %s", error)
        return None
