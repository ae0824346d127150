"""Saves checkpoints in the background while training goes on, once the disk is known to hold them."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindllm import storage
from mindllm.checkpoint import history
from mindllm.checkpoint.native import MANIFEST, failure_marker, part_marker, saved_tensors, write_manifest, write_part
from mindllm.config import Config, dump_config
from mindllm.errors import RunError, UserError, listed
from mindllm.formats.companions import SOURCE, source_files
from mindllm.formats.weights import Base
from mindllm.mesh import Mesh
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import decoder_spec
from mindllm.spec.params import STATE_KINDS, TensorSlice
from mindllm.spec.placement import placed_params
from mindllm.tokenizers import Tokenizer

logger = logging.getLogger(__name__)


PART_TIMEOUT = 3600.0  # seconds that rank 0 waits for the other ranks' parts; a collective's timeout must be longer


class Saver:
    """One on each rank. `source` is the folder of the weights that the run started from, if any.

    `before` is called in the background at the start of each save, and may forbid it by raising RunError.
    """

    def __init__(
        self,
        config: Config,
        arch: Architecture,
        tokenizer: Tokenizer,
        *,
        rank: int = 0,
        ranks: int = 1,
        source: Path | None = None,
        base: Base | None = None,
        before: Callable[[], None] = lambda: None,
    ) -> None:
        self._config, self._arch, self._base = config, arch, base
        self._rank, self._ranks, self._before = rank, ranks, before
        # Read now, as the source may be a checkpoint that this run will prune.
        carried = source_files(source, tokenizer) if source and rank == 0 else {}
        self._extras = {f"{SOURCE}/{name}": content for name, content in carried.items()}
        self._extras |= {**tokenizer.files, "config.yaml": dump_config(config).encode()}
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._saved: dict[int, Path] = {}

    def save(self, step: int, slices: Iterable[TensorSlice], state: dict[str, Any]) -> Path:
        """Start a save once the last has ended, and return its folder. The slices must be copies."""
        self.wait()
        folder = history.step_folder(self._config.output_dir, step)
        self._pending = self._writer.submit(self._write, folder, step, list(slices), state)
        return folder

    def check(self) -> None:
        """Raise RunError if a save has failed. Never blocks."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Block until the save under way has ended, and raise RunError if it failed."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _write(self, folder: Path, step: int, slices: list[TensorSlice], state: dict[str, Any]) -> None:
        try:
            self._before()
            if history.is_complete(folder):
                raise RunError("it already holds a checkpoint")
        except (OSError, RunError, UserError) as error:
            raise _failure(folder, error) from error
        try:
            self._write_part(folder, slices)
            if self._rank == 0:
                self._complete(folder, step, state)
        except (OSError, RunError, UserError) as error:
            self._abandon(folder, _cause(error))
            raise _failure(folder, error) from error
        if self._rank == 0:
            try:
                storage.delete_remote(*(part_marker(folder, rank) for rank in range(self._ranks)))
                self._prune(step, folder, state.get("best_step"))
            except (OSError, RunError, UserError) as error:
                logger.warning("Could not delete an old checkpoint: %s", error)

    def _prune(self, step: int, folder: Path, best_step: int | None) -> None:
        """The folders are listed only once, or each save would cost a bucket more requests than the last."""
        saved, self._saved = self._saved or history.complete_folders(self._config.output_dir), {}
        self._saved = history.prune(saved | {step: folder}, self._config.checkpoint, best_step)

    def _write_part(self, folder: Path, slices: list[TensorSlice]) -> None:
        write_part(folder, self._rank, slices)
        slices.clear()
        if storage.url_of(folder):
            marker = part_marker(folder, self._rank)
            storage.upload_and_delete(*(folder / name for name in storage.read_json(marker)["files"]))
            storage.upload_and_delete(marker)

    def _complete(self, folder: Path, step: int, state: dict[str, Any]) -> None:
        self._await_parts(folder)
        storage.pull(folder / "part-*.json")
        storage.write_files(folder, self._extras)
        write_manifest(folder, self._ranks, self._arch, state, step=step, extras=self._extras, base=self._base)
        storage.upload_and_delete(*(folder / name for name in self._extras))
        storage.upload_and_delete(folder / MANIFEST)

    def _await_parts(self, folder: Path) -> None:
        started = time.monotonic()
        while True:
            present = storage.children(folder)
            if not (late := [rank for rank in range(self._ranks) if part_marker(folder, rank) not in present]):
                return
            if failures := present & {failure_marker(folder, rank) for rank in late}:
                raise RunError(storage.fetch(min(failures)).read_text(encoding="utf-8"))
            if (waited := time.monotonic() - started) > PART_TIMEOUT:
                raise RunError(f"rank {listed(late)} wrote no part within {PART_TIMEOUT:.0f} s")
            time.sleep(min(0.05 + waited / 10, 2))

    def _abandon(self, folder: Path, cause: str) -> None:
        """Give the disk's space back, and spare rank 0 its wait. The next start clears what reached a bucket."""
        with suppress(OSError, RunError, UserError):
            if self._rank == 0:
                storage.remove(folder)
            else:
                for path in folder.glob(f"*-{self._rank:05d}.*"):
                    storage.remove(path)
                storage.write_text(failure_marker(folder, self._rank), f"{cause} on rank {self._rank}")
                storage.upload_and_delete(failure_marker(folder, self._rank))


def _cause(error: Exception) -> str:
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error).rstrip(".")


def _failure(folder: Path, error: Exception) -> RunError:
    return RunError(
        f"Saving {storage.address(folder)} failed: {_cause(error)}. Earlier checkpoints are untouched; "
        "mend the cause and run the same command to continue from the newest."
    )


def checkpoint_bytes(arch: Architecture, frozen: Sequence[str]) -> int:
    saved = saved_tensors(arch)
    return sum(
        4 * tensor.size * (len(STATE_KINDS) if param.trained else 1)
        for param in placed_params(decoder_spec(arch), Mesh(), frozen).values()
        for tensor in param.stored_as
        if tensor.name in saved
    )


def check_space(
    config: Config, arch: Architecture, done: int, saves: Collection[int], keeps_best: bool = False
) -> None:
    """`saves` are the last ones after `done`. The peak comes with the very last, before the oldest is pruned."""
    if not saves:
        return
    folder, size = storage.local_path(config.output_dir), checkpoint_bytes(arch, config.train.freeze)
    free = storage.free_bytes(folder)
    if storage.url_of(folder):
        if free < size:
            raise UserError(
                f"{folder} has {_gb(free)} free, but a checkpoint of {_gb(size)} passes through it on its way to or "
                "from the bucket. To use another disk, set MINDLLM_CACHE."
            )
        return
    present = [step for step in history.complete_folders(config.output_dir) if step <= done]
    kept = history.survivors([*present, *sorted(saves)[:-1]], config.checkpoint)
    best = keeps_best and len(kept) < len(present) + len(saves) - 1  # It may be one that pruning would take.
    count = max(len(kept) + best + 1 - len(present), 1)
    if free < count * size:
        raise UserError(
            f"{config.output_dir} has {_gb(free)} free, but the run needs {_gb(count * size)} at its peak: {count} "
            f"checkpoints of {_gb(size)}, as an old one goes only when the new one is complete. Free some space, "
            "choose another output_dir, or keep fewer checkpoints."
        )


def _gb(count: int) -> str:
    return f"{count / 1e9:.3g} GB" if count < 1e12 else f"{count / 1e9:,.0f} GB"
