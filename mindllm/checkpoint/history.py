"""The checkpoints of one output folder: finding the newest sound one, and pruning."""

import itertools
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from mindllm import storage
from mindllm.checkpoint.arrays import DamagedFile, row_blocks
from mindllm.checkpoint.native import MANIFEST, Checkpoint, is_unfinished, open_checkpoint
from mindllm.config.checkpoint import CheckpointConfig

log = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"


def step_folder(output_dir: str | Path, step: int) -> Path:
    return Path(output_dir) / CHECKPOINTS / f"step_{step:06d}"


def step_folders(output_dir: str | Path) -> dict[int, Path]:
    """Finished or not, oldest first."""
    folders = (Path(output_dir) / CHECKPOINTS).glob("step_*/")
    return dict(sorted((int(f.name[5:]), f) for f in folders if re.fullmatch(r"step_\d+", f.name) and f.is_dir()))


def is_complete(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def complete_folders(output_dir: str | Path) -> dict[int, Path]:
    return {step: folder for step, folder in step_folders(output_dir).items() if is_complete(folder)}


def verify_weights(checkpoint: Checkpoint) -> None:
    for array in checkpoint.tensors.values():
        for region in row_blocks(array.shape):
            array.read(region)


def latest_checkpoint(
    output_dir: str | Path, verify: Callable[[Checkpoint], None] = verify_weights
) -> Checkpoint | None:
    """The newest checkpoint that opens and that `verify` finds no damage in, with a warning for each newer one."""
    damage = None
    for folder in reversed(step_folders(output_dir).values()):
        try:
            checkpoint = open_checkpoint(folder)
            verify(checkpoint)
            return checkpoint
        except DamagedFile as error:
            log.warning("Passing over checkpoint %s: %s", folder.name, error)
            damage = damage if is_unfinished(folder) else error
    if damage:
        raise DamagedFile(
            f"No checkpoint in {output_dir} is sound. {damage} Restore a copy, or train afresh with "
            "checkpoint.resume=never."
        )
    return None


def survivors(steps: Sequence[int], policy: CheckpointConfig) -> set[int]:
    """Of these saves, oldest first, the ones that pruning leaves."""
    return {*steps[-policy.keep :], *(step for step in steps if policy.keep_every and step % policy.keep_every == 0)}


def prune(output_dir: str | Path, policy: CheckpointConfig, best_step: int | None) -> None:
    folders = complete_folders(output_dir)
    for step in folders.keys() - survivors(list(folders), policy) - {best_step}:
        storage.remove(folders[step] / MANIFEST)  # first, so that a half-deleted checkpoint is never listed
        storage.remove(folders[step])


def delete_unfinished(output_dir: str | Path) -> None:
    for folder in step_folders(output_dir).values():
        if is_unfinished(folder):
            storage.remove(folder)


def set_aside_after(output_dir: str | Path, step: int) -> None:
    """Make way for a run that continues from `step`."""
    for saved, folder in step_folders(output_dir).items():
        if saved > step:
            names = (folder.with_name(f"{folder.name}.abandoned-{n}") for n in itertools.count(1))
            aside = folder.rename(next(name for name in names if not name.exists()))
            if (metrics := Path(output_dir) / "metrics.jsonl").is_file():  # it is about to lose these steps
                storage.copy_file(metrics, aside / metrics.name)
            log.warning("Moved %s to %s. Delete it when you no longer need it.", folder.name, aside)
