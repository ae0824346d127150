"""The `train`, `dpo`, `optimizer` and `checkpoint` blocks."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from mindllm import extensions
from mindllm.config.section import (
    BelowOne,
    Count,
    Factor,
    Fraction,
    NonNegative,
    Positive,
    Rows,
    Section,
    Whole,
    refuse_both,
)
from mindllm.errors import brief

Precision = Literal["fp32", "fp16", "bf16"]


def _step_range(text: str) -> range:
    found = re.fullmatch(r"([1-9]\d{0,9})(?:\s*-\s*(\d{1,10}))?", text)
    if not found or not (steps := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise ValueError(f"expected a step or a range of steps such as 1200-1260, found `{brief(text)}`")
    return steps


def _checked_range(value: object) -> str:
    _step_range(str(value))
    return str(value)


class LossScaleConfig(Section):
    initial: Factor = 65536.0
    """The scale of the first step."""
    factor: Factor = 2.0
    """An overflow divides the scale by this, and a clean window multiplies it."""
    window: Count = 1000
    """Clean steps in a row after which the scale grows."""


class TrainConfig(Section):
    steps: Count | None = None
    """Optimizer steps. Give this or `epochs`; with neither, a run lasts one epoch."""
    epochs: Positive | None = None
    """Passes over the training data."""
    drop_remainder: bool = False
    """An epoch lasts its whole steps alone, as in MindFormers. The rows that are left over open the next epoch."""
    global_batch: Rows = 8
    """Rows in one optimizer step, over all cards."""
    micro_batch: Rows | None = None
    """Rows that a data-parallel rank computes at once. Default: all its rows, or one under a pipeline."""
    precision: Precision = "fp32"
    """The type of working weights and activations. Masters, moments and accumulators are always fp32."""
    loss_scale: LossScaleConfig = LossScaleConfig()
    """Dynamic loss scaling, which fp16 uses."""
    freeze: tuple[str, ...] = ()
    """Patterns, with `*` as a wildcard, of the tensors that are not trained."""
    mode: Literal["graph", "pynative"] = "graph"
    """`pynative` runs operator by operator on one device, for debugging."""
    eval_every: Count | Literal["epoch"] | None = None
    """Steps between evaluations on the held-out data, which is always evaluated at the start and the end."""
    skip_steps: tuple[Annotated[str, BeforeValidator(_checked_range)], ...] = ()
    """Steps whose data is passed over, such as `[1200-1260, 1300]`. They keep their numbers."""
    grad_norm_limit: Positive | None = None
    """A step whose gradient norm, before clipping, is above this changes nothing."""
    max_rollbacks: Whole = 0
    """How often the run may go back by itself after a [loss spike](training.md#divergence), and pass over its steps."""
    hang_timeout: Positive | None = None
    """Seconds without progress after which `launch` [ends the job](launch.md#dead-and-hung-ranks). Default: ten steps'
    time, and at least 120."""
    callbacks: tuple[Annotated[str, AfterValidator(lambda name: extensions.known("callbacks", name))], ...] = ()
    """The names of [callbacks](extending.md#a-callback) that installed packages add."""

    @property
    def skipped_ranges(self) -> list[range]:
        return [_step_range(text) for text in self.skip_steps]

    @model_validator(mode="after")
    def _has_one_length(self) -> "TrainConfig":
        refuse_both(self, "steps", "epochs")
        return self


class DpoConfig(Section):
    beta: Positive = 0.1
    """Scales the rewards. A larger one keeps the model nearer to its reference."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The share of pairs that are taken to be labelled the wrong way round (conservative DPO)."""
    sft_weight: NonNegative = 0.0
    """Adds this much of the chosen replies' cross-entropy to what is minimized."""


class OptimizerConfig(Section):
    lr: Positive = 1e-4
    """The peak learning rate."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    """AdamW's decay rates for the two moments."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.01
    """Decoupled weight decay. Norms and biases have none."""
    bias_correction: bool = True
    """Off gives MindSpore's `AdamWeightDecay`, with which CPM was tuned."""
    clip_norm: Positive | None = 1.0
    """The largest global gradient norm; `null` turns clipping off."""
    schedule: Literal["constant", "linear", "cosine", "wsd", "cpm"] = "constant"
    """How the learning rate moves after warm-up. `wsd` is warmup-stable-decay."""
    warmup_steps: Whole | None = None
    """Steps of linear warm-up."""
    warmup_fraction: Fraction | None = None
    """Warm-up as a share of the schedule's steps, in place of `warmup_steps`."""
    initial_lr: NonNegative = 0.0
    """The rate at which warm-up starts."""
    schedule_steps: Count | None = None
    """The steps that the schedule spans, after which the rate stays where it ended. Default: those of the run."""
    power: Positive = 1.0
    """Raises the decay of `linear` and `wsd` to this power, which makes it polynomial."""
    final_lr: NonNegative = 0.0
    """The rate at which the `linear`, `cosine` and `wsd` schedules end."""
    decay_fraction: float = Field(0.1, gt=0, le=1)
    """The last share of all steps, over which `wsd` decays."""

    @model_validator(mode="after")
    def _has_one_schedule(self) -> "OptimizerConfig":
        refuse_both(self, "warmup_steps", "warmup_fraction")
        if self.final_lr > self.lr and self.schedule in ("linear", "cosine", "wsd"):
            raise ValueError(f"`final_lr` ({self.final_lr:g}) is above `lr` ({self.lr:g}); lower it")
        return self


class CheckpointConfig(Section):
    every: Count | Literal["epoch"] | None = None
    """Steps between checkpoints, or `epoch`. The last step is always saved."""
    keep: Count = 2
    """How many of the newest checkpoints to keep."""
    keep_every: Count | None = None
    """A checkpoint is also saved at each multiple of this step, and kept for good."""
    resume: Literal["latest", "never"] | Count = "latest"
    """Where `train` continues: at the newest sound checkpoint, nowhere, or at this step. Later ones are moved aside."""
    allow_changes: bool = False
    """Resume although settings or data differ from the checkpoint's."""
