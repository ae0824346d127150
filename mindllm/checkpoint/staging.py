"""Checkpoints on their way to a bucket. A part waits on its node's disk, and so outlasts an outage and its own job."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from mindllm import console, storage
from mindllm.checkpoint import history
from mindllm.checkpoint.native import MANIFEST, TENSOR_FILES, part_marker, write_manifest
from mindllm.errors import UserError
from mindllm.formats.huggingface import parse_architecture
from mindllm.formats.weights import Base
from mindllm.storage.parsing import Fields

logger = logging.getLogger(__name__)

HEAD = ".head.json"
_HOME = ".job/staged"
_MARKERS = "part-*.json"


class Head(Fields):
    """What a manifest needs besides the parts. It waits with rank 0's."""

    ranks: int
    step: int
    architecture: dict[str, Any]
    state: dict[str, Any]
    extras: list[str]
    base: Base | None


def rank_folder(output: Path, job: str, rank: int) -> Path:
    """By job, so that the parts of two attempts at a step are never joined."""
    return output / _HOME / job / str(rank)


def hold(rank_folder: Path) -> storage.SharedLock:
    """Shows a second job on this node that the first is alive."""
    rank_folder.mkdir(parents=True, exist_ok=True)
    return storage.SharedLock(rank_folder.parent)


def upload_part(local: Path, folder: Path) -> None:
    """The marker goes last."""
    for pattern in (TENSOR_FILES, _MARKERS):
        storage.upload({storage.address(folder / path.name): path for path in local.glob(pattern)})


def upload_manifest(local: Path, folder: Path) -> None:
    """Once the bucket has every part."""
    head = _head(local)
    markers = [part_marker(folder, rank) for rank in range(head.ranks)]
    with storage.scratch_folder() as scratch:
        storage.download({storage.address(marker): scratch / marker.name for marker in markers})
        storage.write_files(scratch, {name: (local / name).read_bytes() for name in head.extras})
        arch = parse_architecture(head.architecture)
        write_manifest(scratch, head.ranks, arch, head.state, step=head.step, extras=head.extras, base=head.base)
        for names in (head.extras, [MANIFEST]):
            storage.upload({storage.address(folder / name): scratch / name for name in names})
    storage.delete_remote(*markers)


def finish_uploads(output: Path, job: str, rank: int, barrier: Callable[[], None]) -> None:
    """Completes the checkpoints that the run's last job left on the nodes' disks. All ranks call this together."""
    home = output / _HOME
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / ".lock"):  # A node's first rank to come uploads for all, as ranks may have moved.
        with storage.unshared(home / job) as has_ended:
            if not has_ended:
                raise UserError(f"Another job is training in {storage.address(output)}. Stop it, or change output_dir.")
        for marker in sorted((home / job).glob(f"*/step_*/{_MARKERS}")):
            if not history.is_complete(folder := _target(output, marker.parent)):
                with console.phase(f"Uploading what the last job left of {storage.address(folder)}"):
                    upload_part(marker.parent, folder)
            marker.unlink()
    barrier()
    for path in sorted(rank_folder(output, job, 0).glob(f"step_*/{HEAD}")) if rank == 0 else ():
        present = storage.children(folder := _target(output, path.parent))
        if folder / MANIFEST in present:
            continue
        if present >= {part_marker(folder, each) for each in range(_head(path.parent).ranks)}:
            upload_manifest(path.parent, folder)
        else:
            logger.warning("%s cannot be completed, as some part of it is on none of the nodes.", folder.name)
    barrier()
    with FileLock(home / ".lock"):
        for left in home.glob("[!.]*"):
            storage.remove(left)


def _head(local: Path) -> Head:
    return Head.model_validate_json((local / HEAD).read_bytes())


def _target(output: Path, local: Path) -> Path:
    return output / history.CHECKPOINTS / local.name
