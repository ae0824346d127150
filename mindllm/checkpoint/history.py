"""The checkpoints of one output folder: finding the newest sound one, and pruning."""

import itertools
import logging
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from mindllm import storage
from mindllm.checkpoint.native import MANIFEST, TENSOR_FILES, Checkpoint, open_checkpoint
from mindllm.config.training import CheckpointConfig
from mindllm.errors import RunError, UserError
from mindllm.formats.arrays import DamagedFile, row_blocks
from mindllm.spec.params import STATE_KINDS

logger = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"
METRICS = "metrics.jsonl"
_READ_ATTEMPTS = 5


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


def open_saved(folder: Path, *, shared: bool = False) -> Checkpoint:
    """From a bucket, slices come as they are read. No run on this disk prunes a `shared` one while it is in use."""
    if storage.url_of(folder):
        folder.mkdir(parents=True, exist_ok=True)
    lock = storage.SharedLock(folder) if shared else None
    storage.pull(folder if is_complete(folder) else folder / MANIFEST, sparse=TENSOR_FILES)
    return open_checkpoint(folder, lock)


def drop_copies(output_dir: str | Path, but: Collection[Path] = ()) -> None:
    """Free this node's disk of what it has downloaded of a run's checkpoints, unless another process is reading it."""
    home = storage.local_path(output_dir) / CHECKPOINTS
    for copy in set(home.glob("step_*")).difference(but) if storage.url_of(home) else ():
        with storage.unshared(copy) as is_free:
            if is_free:
                storage.remove(copy)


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
    output_dir: str | Path, verify: Callable[[Checkpoint], None] = verify_weights, before: float = math.inf
) -> Checkpoint | None:
    """The newest checkpoint that opens and that `verify` finds no damage in, with a warning for each newer one."""
    return _newest_sound(output_dir, lambda folder: _verified(open_saved(folder), verify), before)


def share_latest(output_dir: str | Path, verify: Callable[[Checkpoint], None] = verify_weights) -> Checkpoint | None:
    """As `latest_checkpoint`, for a reader of a run that may be pruning. In a bucket, `verify` has to download it."""

    def newest() -> int:
        return max(complete_folders(output_dir), default=0)

    def attempt(folder: Path) -> Checkpoint:
        try:
            return _verified(open_saved(folder, shared=True), verify)
        except UserError as error:
            if newest() > seen:
                raise _Overtaken from error
            raise

    for _ in range(_READ_ATTEMPTS):
        seen = newest()
        with suppress(_Overtaken):
            return _newest_sound(output_dir, attempt)
    raise RunError(
        f"{_READ_ATTEMPTS} checkpoints of {output_dir} in a row were pruned before they had been downloaded. "
        "Name one that checkpoint.keep_every keeps in model.weights."
    )


class _Overtaken(Exception):
    """The run has saved again since the reader chose a checkpoint."""


def _verified(checkpoint: Checkpoint, verify: Callable[[Checkpoint], None]) -> Checkpoint:
    verify(checkpoint)
    return checkpoint


def _newest_sound(
    output_dir: str | Path, open_sound: Callable[[Path], Checkpoint], before: float = math.inf
) -> Checkpoint | None:
    folders, damage = step_folders(output_dir), None
    drop_copies(output_dir, but=folders.values())
    for folder in (folders[step] for step in reversed(folders) if step < before):
        try:
            return open_sound(folder)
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


def prune(
    folders: Mapping[int, Path], policy: CheckpointConfig, best_step: int | None, doubtful: Iterable[int]
) -> dict[int, Path]:
    """Gives those that are left, among them the last before each `doubtful` step. One that is being read goes later."""
    left = dict(folders)
    good = {max((step for step in folders if step < doubt), default=None) for doubt in doubtful}
    for step in folders.keys() - survivors(list(folders), policy) - good - {best_step}:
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
