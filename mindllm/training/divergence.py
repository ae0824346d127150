"""Tells a loss spike or a streak of overflows from a run's ordinary noise, and remembers where it began."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean

from mindllm.training.step_io import StepResult

PATIENCE = 10
"""Steps in a row that settle a matter: that a run has no hope, that a spike will last, or that it is over."""
_STREAK = 3  # One or two overflows are how a loss scale finds its height, and a spike may pause for as long.
_WINDOW, _LEVEL_WINDOW, _LEAST_LOSSES = 32, 8, 4  # steps that give the noise, the level, and a first estimate
_DEVIATIONS, _LEAST_RISE = 6, 0.5


@dataclass(frozen=True)
class Divergence:
    """A step's loss shows what the update before it did. So trouble begins with the last update that looked sound."""

    losses: tuple[float, ...] = ()  # of the latest sound steps
    last_update: int = 0  # of these
    streak: int = 0  # spikes and overflows in a row
    first: int = 0  # the offending steps of the latest divergence, if there has been one
    last: int = 0
    has_spike: bool = False  # that is not settled yet
    spike_is_settled: bool = False  # It has just ended, or has shown that it will last.

    @property
    def doubtful(self) -> set[int]:
        """The steps before which a checkpoint is to be kept."""
        return {self.last_update, self.first} - {0}

    def is_ongoing(self, step: int) -> bool:
        return self.first > 0 and step - self.last <= PATIENCE

    def is_spike(self, result: StepResult) -> bool:
        if len(self.losses) < _LEAST_LOSSES:
            return False
        # From one step to the next, so that the fall of an early loss does not count as noise.
        deviation = math.sqrt(fmean((a - b) ** 2 for a, b in pairwise(self.losses)) / 2)
        return result.loss > fmean(self.losses[-_LEVEL_WINDOW:]) + max(_DEVIATIONS * deviation, _LEAST_RISE)

    def after(self, step: int, result: StepResult) -> "Divergence":
        if (is_spike := self.is_spike(result)) or result.overflow:
            now = replace(self, streak=self.streak + 1, has_spike=self.has_spike or is_spike)
            if now.has_spike or now.streak >= _STREAK:
                now = replace(now, first=self.first if self.is_ongoing(step) else self.last_update, last=step)
        else:
            losses = (*self.losses, result.loss)[-_WINDOW:] if math.isfinite(result.loss) else self.losses
            now = replace(self, losses=losses, last_update=self.last_update if result.skipped else step, streak=0)
        is_settled = now.has_spike and (step - now.last >= _STREAK or step - now.first >= PATIENCE)
        return replace(now, has_spike=now.has_spike and not is_settled, spike_is_settled=is_settled)
