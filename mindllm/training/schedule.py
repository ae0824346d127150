"""How long a run lasts, what is due at each of its steps, and their learning rates."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from mindllm.config import Config


@dataclass(frozen=True)
class Schedule:
    """Steps count from 1, skipped ones included, so that all of this follows from the step alone."""

    config: Config
    rows: int
    """Rows in one epoch. A step may hold the end of one epoch and the start of the next."""

    @property
    def steps(self) -> int:
        train = self.config.train
        return train.steps or math.ceil(_exact(train.epochs or 1) * self._epoch_steps)

    @property
    def span(self) -> int:
        """The steps over which the learning rate moves."""
        return self.config.optimizer.schedule_steps or self.steps

    @property
    def warmup(self) -> int:
        optimizer = self.config.optimizer
        return optimizer.warmup_steps or int(self.span * _exact(optimizer.warmup_fraction or 0))

    @property
    def _epoch_steps(self) -> Fraction:
        steps = Fraction(self.rows, self.config.train.global_batch)
        return Fraction(max(int(steps), 1)) if self.config.train.drop_remainder else steps

    def epoch(self, step: int) -> float:
        """Epochs done after `step`."""
        return float(step / self._epoch_steps)

    def is_due(self, step: int, every: int | Literal["epoch"] | None) -> bool:
        """Whether something that is done `every` so often, and at the end, follows `step`."""
        if step == self.steps:
            return True
        if every == "epoch":
            return int(self.epoch(step)) > int(self.epoch(step - 1))
        return every is not None and step % every == 0

    def saves_after(self, step: int) -> bool:
        policy = self.config.checkpoint
        return self.is_due(step, policy.every) or self.is_due(step, policy.keep_every)

    @property
    def first_save(self) -> int:
        policy = self.config.checkpoint
        every = math.ceil(self._epoch_steps) if policy.every == "epoch" else policy.every
        return min(filter(None, (every, policy.keep_every, self.steps)))

    def last_saves(self, done: int) -> list[int]:
        """The saves after `done` that decide how many are held at once: the last ones, and those kept for good."""
        policy, count, regular = self.config.checkpoint, self.config.checkpoint.keep + 2, list[int]()
        if policy.every == "epoch":
            period = max(self._epoch_steps, Fraction(1))
            regular = [math.ceil(epoch * period) for epoch in range(1, int(self.steps / period) + 1)[-count:]]
        elif policy.every:
            regular = list(range(policy.every, self.steps, policy.every)[-count:])
        kept = range(policy.keep_every, self.steps, policy.keep_every) if policy.keep_every else ()
        return sorted(step for step in {*regular, *kept, self.steps} if step > done)

    def skips(self, step: int) -> bool:
        return any(step in steps for steps in self.config.train.skipped_ranges)

    def learning_rate(self, step: int) -> float:
        optimizer, done, total, warmup = self.config.optimizer, step - 1, self.span, self.warmup
        if done < warmup:
            return optimizer.initial_lr + (optimizer.lr - optimizer.initial_lr) * done / warmup
        if optimizer.schedule == "constant":
            return optimizer.lr
        if optimizer.schedule == "cpm":  # Its slope ignores the warm-up, so it ends above zero.
            return optimizer.lr * (total - (min(done, total) - warmup)) / total
        start = warmup
        if optimizer.schedule == "wsd":
            start = max(warmup, total - math.ceil(total * _exact(optimizer.decay_fraction)))
        if done >= total:
            return optimizer.final_lr
        decayed = max(done - start, 0) / (total - start)
        cosine = optimizer.schedule == "cosine"
        left = (1 + math.cos(math.pi * decayed)) / 2 if cosine else (1 - decayed) ** optimizer.power
        return optimizer.final_lr + (optimizer.lr - optimizer.final_lr) * left


def _exact(number: float) -> Fraction:
    """The decimal that the user wrote: 0.29 of 100 steps is 29, not 28."""
    return Fraction(str(number))
