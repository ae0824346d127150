"""How far a run has come, and its loss scale: the device reports an overflow, and the host decides the next scale."""

import math
from dataclasses import dataclass, field, replace

from mindllm.checkpoint import Checkpoint
from mindllm.config import Config
from mindllm.config.training import TrainConfig
from mindllm.training.divergence import PATIENCE, Divergence
from mindllm.training.step_io import StepResult

_HIGHEST = 2.0**64  # Far inside fp32, even if gradients vanish and nothing ever overflows.
_MOST_SKIPPED = 100  # by one rollback, which may come late if a resumed run first allows it
SKIPPED = StepResult(math.nan, math.nan, overflow=False, skipped=True, stop=False, tokens=0, bad_tensor=None)
"""The result of a step that `train.skip_steps` names, or that a rollback passes over."""


@dataclass(frozen=True)
class LossScale:
    value: float
    clean_steps: int = 0
    """Steps since the last overflow or growth."""
    futile_steps: int = 0
    """Overflows in a row that no lower scale could answer."""

    @classmethod
    def initial(cls, train: TrainConfig) -> "LossScale":
        return cls(train.loss_scale.initial if train.precision == "fp16" else 1.0)

    @property
    def is_stuck(self) -> bool:
        return self.futile_steps >= PATIENCE

    def after(self, overflow: bool, train: TrainConfig) -> "LossScale":
        factor = train.loss_scale.factor if train.precision == "fp16" else 1.0
        if overflow:
            lower = max(self.value / factor, 1.0)
            return LossScale(lower, futile_steps=self.futile_steps + 1 if lower == self.value else 0)
        if self.clean_steps + 1 >= train.loss_scale.window:
            return LossScale(min(self.value * factor, _HIGHEST))
        return LossScale(self.value, self.clean_steps + 1)


def stuck_message(step: int, scale: LossScale, bad_tensor: str | None, train: TrainConfig) -> str:
    where = f" The first gradient that is not finite is that of {bad_tensor}." if bad_tensor else ""
    if train.precision != "fp16":
        cause = "The run has diverged, or its weights are damaged. Go back to a checkpoint with a lower optimizer.lr."
    elif scale.value > 1:
        cause = "train.loss_scale.factor is 1, so the scale cannot fall. Raise it, or lower train.loss_scale.initial."
    else:
        cause = (
            "No scale can cure this: the model's own values leave fp16's range, as is common with weights that were "
            "trained in bf16. Lower optimizer.lr if the loss was rising, or set train.precision to bf16 or fp32, which "
            "takes a 910B or later."
        )
    return f"stopped at step {step}: {PATIENCE} steps in a row overflowed at loss scale {scale.value:g}.{where} {cause}"


@dataclass(frozen=True)
class TrainState:
    """What a run knows besides its tensors. It is the same on every rank, and is saved with them."""

    scale: LossScale
    step: int = 0
    rows: int = 0  # consumed so far
    updates: int = 0  # steps that were not skipped
    loss: float | None = None
    best_step: int | None = None  # of the highest accuracy on the first held-out source that has one
    best_accuracy: float = 0.0
    former_bests: tuple[int, ...] = ()  # that a rollback would make the best again
    owes_evaluation: bool = False  # A signal cannot wait for one, so the run that resumes makes it.
    divergence: Divergence = field(default_factory=Divergence)
    rollbacks: tuple[tuple[int, int], ...] = ()  # the first and the last step that each passes over

    @classmethod
    def at(cls, checkpoint: Checkpoint | None, config: Config) -> "TrainState":
        if checkpoint is None:
            return cls(LossScale.initial(config.train))
        saved = checkpoint.state
        same_precision = saved["run"]["settings"]["train.precision"] == config.train.precision
        scale = LossScale(**saved["scale"]) if same_precision else LossScale.initial(config.train)
        later = {key: saved[key] for key in ("best_step", "best_accuracy", "owes_evaluation") if key in saved}
        state = cls(scale, checkpoint.step, saved["rows"], saved["updates"], saved["loss"], **later)
        divergence = saved.get("divergence") or {"losses": (), "last_update": state.step if state.updates else 0}
        return replace(
            state,
            divergence=Divergence(**divergence | {"losses": tuple(divergence["losses"])}),
            former_bests=tuple(saved.get("former_bests", ())),
            rollbacks=tuple((first, last) for first, last in saved.get("rollbacks", ())),
        )

    def with_other_data(self) -> "TrainState":
        """Its losses are no spike for being higher."""
        return replace(self, divergence=replace(self.divergence, losses=()))

    def must_roll_back(self, train: TrainConfig, last_step: int) -> bool:
        ends_badly = self.step >= last_step and (self.divergence.has_spike or self.scale.futile_steps > 1)
        is_due = self.divergence.spike_is_settled or self.scale.is_stuck or ends_badly
        return is_due and self.divergence.first > 0 and len(self.rollbacks) < train.max_rollbacks

    def with_rollback(self, diverged: "TrainState") -> "TrainState":
        """This earlier state, which is to pass over the offending steps of that one."""
        first, last = diverged.divergence.first, diverged.step
        rollbacks = (*diverged.rollbacks, (first, min(last, first + _MOST_SKIPPED - 1)))
        # Its own step has been vouched for, and the checkpoint before it may be gone.
        return replace(self, rollbacks=rollbacks, divergence=replace(self.divergence, last_update=self.step + 1))

    def rollback_of(self, step: int) -> int | None:
        """The number of the rollback that passes over a step."""
        return next((n for n, (first, last) in enumerate(self.rollbacks, 1) if first <= step <= last), None)

    def scored(self, accuracy: float | None) -> "TrainState":
        state = replace(self, owes_evaluation=False)
        if accuracy is None or accuracy <= self.best_accuracy:
            return state
        former = tuple(sorted(self._bests_before(self.divergence.doubtful)))
        return replace(state, best_step=self.step, best_accuracy=accuracy, former_bests=former)

    def doubtful(self, train: TrainConfig) -> set[int]:
        """The steps before which a checkpoint is to be kept. To roll back to one takes the best of its time too."""
        steps = self.divergence.doubtful
        may_roll_back = len(self.rollbacks) < train.max_rollbacks
        return steps | {best + 1 for best in self._bests_before(steps) if may_roll_back}

    def _bests_before(self, steps: set[int]) -> set[int]:
        bests = (*self.former_bests, self.best_step or 0)
        return {max((best for best in bests if best < step), default=0) for step in steps} - {0}

    def failure(self) -> str | None:
        """Why a run that ends here is no success."""
        if not self.updates:
            return (
                f"none of the run's {self.step} steps changed the weights: each overflowed or was skipped. Check the "
                "weights, train.grad_norm_limit, train.skip_steps and train.loss_scale.initial."
            )
        if self.scale.futile_steps > 1:
            return (
                f"the run has diverged: its last {self.scale.futile_steps} steps overflowed, which no lower loss scale "
                "answers. Go back with checkpoint.resume and a lower optimizer.lr."
            )
        return None

    def after(self, result: StepResult, config: Config) -> "TrainState":
        moved = replace(self, step=self.step + 1, rows=self.rows + config.train.global_batch)
        if rollback := self.rollback_of(moved.step):  # What came before it is not blamed a second time.
            return replace(moved, divergence=replace(self.divergence, last_update=self.rollbacks[rollback - 1][0]))
        if result is SKIPPED:
            return moved
        scale = self.scale.after(result.overflow, config.train)
        loss = result.loss if math.isfinite(result.loss) else None
        moved = replace(moved, scale=scale, divergence=self.divergence.after(moved.step, result))
        return replace(moved, updates=self.updates + (not result.skipped), loss=loss)
