"""Whether a run that resumes is still the run that saved its checkpoint."""

import logging
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from mindllm import storage
from mindllm.checkpoint import Checkpoint
from mindllm.config import Config
from mindllm.errors import UserError
from mindllm.training.schedule import Schedule

logger = logging.getLogger(__name__)

# Every other key alters the run, so a key that is added later is guarded until it is listed here.
_FREE = (
    *("output_dir", "device", "chip", "parallel.*", "ascend.*", "checkpoint.*", "generation.*"),
    *("train.micro_batch", "train.mode", "train.eval_every", "train.callbacks", "data.eval*", "data.mask"),
    *("train.steps", "train.epochs"),  # judged by what they do to the schedule
    *("tokenizer.path", "data.train.*.path"),  # files may move; the rows that they give are compared
    *("model.strategy", "lora.weights", "data.mindrecord.answer*"),
)
_RECOVERY = ("train.skip_steps", "train.grad_norm_limit")


def identity(config: Config, schedule: Schedule, fingerprint: str) -> dict[str, Any]:
    """What a checkpoint records about its run."""
    return {"settings": _settings(config), "steps": schedule.steps, "warmup": schedule.warmup, "data": fingerprint}


def check_settings(config: Config, checkpoint: Checkpoint) -> None:
    changes = changed_settings(config, checkpoint)
    _permit(config, checkpoint, [change for key, change in changes.items() if key not in _RECOVERY])
    if (config.model.vocab or 0) > checkpoint.architecture.vocab:
        raise UserError(f"A run cannot grow its vocabulary. Name {checkpoint.folder} in a new run's model.weights.")
    for key in changes.keys() & _RECOVERY:
        logger.info("From step %d on, %s.", checkpoint.step + 1, changes[key])
    if "train.skip_steps" in changes and any(span.start <= checkpoint.step for span in config.train.skipped_ranges):
        logger.warning(
            "train.skip_steps cannot undo steps up to %d. To go back further, set checkpoint.resume.", checkpoint.step
        )


def check_data_and_length(config: Config, checkpoint: Checkpoint, now: Mapping[str, Any]) -> None:
    """`now` is the `identity` of this run, which is known only once its data is prepared."""
    then, changes = checkpoint.state["run"], []
    if now["data"] != then["data"]:
        changes.append("the training rows differ, because data.train's files or the tokenizer changed")
    if now["steps"] != then["steps"] and (config.optimizer.schedule != "constant" or now["warmup"] != then["warmup"]):
        change = f"the run now lasts {now['steps']} steps instead of {then['steps']}, which reshapes the schedule"
        if now["steps"] > then["steps"]:
            logger.warning("From step %d on, the learning rate differs: %s.", checkpoint.step + 1, change)
        else:
            changes.append(change)
    _permit(config, checkpoint, changes)


def _permit(config: Config, checkpoint: Checkpoint, changes: list[str]) -> None:
    if not changes:
        return
    summary = "\n  ".join([f"This run differs from the one that saved {storage.address(checkpoint.folder)}:", *changes])
    if not config.checkpoint.allow_changes:
        raise UserError(
            f"{summary}\nUndo the change, or add checkpoint.allow_changes=true to continue with it. "
            "To start a new run, choose another output_dir or add checkpoint.resume=never."
        )
    logger.warning(summary)


def changed_settings(config: Config, checkpoint: Checkpoint) -> dict[str, str]:
    if "run" not in checkpoint.state:
        raise UserError(f"{checkpoint.folder} was not saved by training. Name it in model.weights to start from it.")
    now, then = _settings(config), _settings(Config()) | checkpoint.state["run"]["settings"]
    if checkpoint.base or config.model.weights is None:  # An adapter knows its base by a fingerprint.
        now["model.weights"] = then["model.weights"]
    return {
        key: f"{key} is {now.get(key)} instead of {then.get(key)}"
        for key in now | then
        if now.get(key) != then.get(key) and not any(fnmatchcase(key, pattern) for pattern in _FREE)
    }


def _settings(config: Config) -> dict[str, Any]:
    def leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, list) and key in ("data.train", "data.eval"):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            for name, item in value.items():
                yield from leaves(f"{key}.{name}" if key else name, item)
        else:
            yield key, value

    return dict(leaves("", config.model_dump(mode="json")))
