"""The checkpoints of one output folder: finding the newest sound one, and pruning."""

import itertools
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from mindllm import storage
from mindllm.checkpoint.native import MANIFEST, Checkpoint, open_checkpoint
from mindllm.config.training import CheckpointConfig
from mindllm.formats.arrays import DamagedFile, row_blocks
from mindllm.spec.params import STATE_KINDS

logger = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"
METRICS = "metrics.jsonl"


def step_folder(output_dir: str | Path, step: int) -> Path:
    return storage.local_path(output_dir) / CHECKPOINTS / f"step_{step:06d}"


def step_folders(output_dir: str | Path) -> dict[int, Path]:
    """Finished or not, oldest first."""
    return _by_step(storage.children(storage.local_path(output_dir) / CHECKPOINTS))


def is_complete(folder: Path) -> bool:
    return storage.is_file(folder / MANIFEST)


def is_unfinished(folder: Path) -> bool:
    """Plainly a save that was cut off, and not a checkpoint that lost its manifest or another tool's folder."""
    names = [path.name for path in storage.children(folder)]
    early = rf"\.?({'|'.join(STATE_KINDS)}|part|failed)-\d{{5}}\."
    has_parts = any(re.match(r"part-\d{5}\.json", name) for name in names)
    return MANIFEST not in names and (has_parts or all(re.match(early, name) for name in names))


def open_saved(folder: Path) -> Checkpoint:
    """From a bucket, a checkpoint is downloaded only if it is complete."""
    storage.pull(folder if is_complete(folder) else folder / MANIFEST)
    return open_checkpoint(folder)


def complete_folders(output_dir: str | Path) -> dict[int, Path]:
    return _by_step(
        file.parent for file in storage.files(storage.local_path(output_dir) / CHECKPOINTS, f"*/{MANIFEST}")
    )


def _by_step(folders: Iterable[Path]) -> dict[int, Path]:
    return dict(sorted((int(f.name[5:]), f) for f in folders if re.fullmatch(r"step_\d+", f.name) and not f.is_file()))


def verify_weights(checkpoint: Checkpoint) -> None:
    for array in checkpoint.tensors.values():
        for region in row_blocks(array.shape):
            array.read(region)


def latest_checkpoint(
    output_dir: str | Path, verify: Callable[[Checkpoint], None] = verify_weights, reader: object = None
) -> Checkpoint | None:
    """The newest checkpoint that opens and that `verify` finds no damage in, with a warning for each newer one.

    No run on this disk prunes it while `reader` lives.
    """
    damage = None
    for folder in reversed(step_folders(output_dir).values()):
        if reader is not None:
            storage.share(folder, reader)
            if folder not in storage.children(folder.parent):  # It was pruned just now, so there is a newer one.
                return latest_checkpoint(output_dir, verify, reader)
        try:
            checkpoint = open_saved(folder)
            verify(checkpoint)
            return checkpoint
        except DamagedFile as error:
            logger.warning("Passing over checkpoint %s: %s", folder.name, error)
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


def prune(folders: Mapping[int, Path], policy: CheckpointConfig, best_step: int | None) -> dict[int, Path]:
    """Gives those that are left. One that is being read goes at a later save."""
    left = dict(folders)
    for step in folders.keys() - survivors(list(folders), policy) - {best_step}:
        with storage.unshared(folders[step]) as is_free:
            if is_free:
                storage.discard(folders[step] / MANIFEST)  # first, so that a half-deleted checkpoint is never listed
                storage.discard(left.pop(step))
    return left


def delete_unfinished(output_dir: str | Path) -> None:
    for folder in step_folders(output_dir).values():
        if is_unfinished(folder):
            storage.discard(folder)


def set_aside_after(output_dir: str | Path, step: int) -> None:
    """Make way for a run that continues from `step`. The metrics are about to lose the later steps."""
    metrics, aside = storage.local_path(output_dir) / METRICS, None
    taken = storage.children(metrics.with_name(CHECKPOINTS))
    for folder in (folder for saved, folder in _by_step(taken).items() if saved > step):
        names = (folder.with_name(f"{folder.name}.abandoned-{n}") for n in itertools.count(1))
        storage.move(folder, aside := next(name for name in names if name not in taken))
        logger.warning("Moved %s to %s. Delete it when you no longer need it.", folder.name, storage.address(aside))
    if aside and storage.fetch(metrics).is_file():
        storage.copy_file(metrics, aside / METRICS)
        storage.upload_and_delete(aside / METRICS)
