"""Saves checkpoints in the background while training goes on, once the disk is known to hold them."""

import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindllm import storage
from mindllm.checkpoint import history, staging
from mindllm.checkpoint.native import failure_marker, part_marker, saved_tensors, write_manifest, write_part
from mindllm.config import Config, dump_config
from mindllm.errors import RunError, Unrecoverable, UserError, listed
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
_MAX_PENDING = 8  # saves and prunings by which a bucket may lag before training waits for it
_RANKS_A_NODE = 16  # at most


class Saver:
    """One on each rank. `source` is the folder of the weights that the run started from, if any.

    One thread writes a part to this node's disk. Another completes the checkpoint, and only that one ever waits for a
    bucket. It first calls `before`, which may forbid the save by raising RunError. `job` names the staging folder.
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
        job: str = "job",
    ) -> None:
        self._config, self._arch, self._base = config, arch, base
        self._rank, self._ranks, self._before = rank, ranks, before
        # Read now, as the source may be a checkpoint that this run will prune.
        carried = source_files(source, tokenizer) if source and rank == 0 else {}
        self._extras = {f"{SOURCE}/{name}": content for name, content in carried.items()}
        self._extras |= {**tokenizer.files, "config.yaml": dump_config(config).encode()}
        output = storage.local_path(config.output_dir)
        self._staging = staging.rank_folder(output, job, rank) if storage.url_of(output) else None
        self._hold = self._staging and staging.hold(self._staging)
        self._writer, self._completer = ThreadPoolExecutor(1, "checkpoint"), ThreadPoolExecutor(1, "manifest")
        self._written: Future[None] | None = None
        self._pending: deque[Future[None]] = deque()
        self._saved: dict[int, Path] = {}

    def save(
        self, step: int, slices: Iterable[TensorSlice], state: dict[str, Any], doubtful: Collection[int] = ()
    ) -> Path:
        """Start a save, and return its folder. The slices must be copies. Then it prunes, as `prune` does."""
        if not self._staging:
            self.wait()
        elif self._written:
            wait([self._written])  # The host has memory for one copy.
        folder, copies = history.step_folder(self._config.output_dir, step), list(slices)
        room = min(self._ranks, _RANKS_A_NODE) * sum(each.values.nbytes for each in copies)
        self._wait_while(lambda: storage.free_bytes(folder) < room)
        self._written = self._writer.submit(self._write, folder, step, copies, state)
        self._pending.append(self._completer.submit(self._complete, self._written, folder, step, state, doubtful))
        self._wait_while(lambda: len(self._pending) > _MAX_PENDING)
        return folder

    def prune(self, best_step: int | None, doubtful: Collection[int]) -> None:
        """After the saves under way. The last checkpoint before each `doubtful` step stays."""
        if self._rank == 0:
            self._pending.append(self._completer.submit(self._prune, best_step, doubtful))

    def check(self) -> None:
        """Raise RunError if a save has failed. Never blocks."""
        self._wait_while(lambda: self._pending[0].done())

    def wait(self) -> None:
        """Block until the saves under way have ended, and raise RunError if one failed."""
        self._wait_while(lambda: True)

    def close(self) -> None:
        self._hold = None

    def _wait_while(self, condition: Callable[[], bool]) -> None:
        while self._pending and condition():
            self._pending.popleft().result()

    def _local(self, folder: Path) -> Path:
        return self._staging / folder.name if self._staging else folder

    def _write(self, folder: Path, step: int, slices: list[TensorSlice], state: dict[str, Any]) -> None:
        local = self._local(folder)
        if not self._staging:
            _refuse_if_complete(folder)
        try:
            if self._rank == 0 and self._staging:
                head = staging.Head(
                    ranks=self._ranks,
                    step=step,
                    architecture=self._arch.as_json(),
                    state=state,
                    extras=list(self._extras),
                    base=self._base,
                )
                storage.write_files(local, self._extras | {staging.HEAD: head.model_dump_json().encode()})
            write_part(local, self._rank, slices)
        except (OSError, RunError, UserError) as error:
            self._abandon(folder, _cause(error))
            raise
        finally:
            slices.clear()

    def _complete(
        self, written: Future[None], folder: Path, step: int, state: dict[str, Any], doubtful: Collection[int]
    ) -> None:
        try:
            written.result()
            self._before()
            if self._staging:  # If this fails, the next start on this disk finishes it.
                self._upload(self._local(folder), folder)
            elif self._rank == 0:
                self._write_manifest(folder, step, state)
        except (OSError, RunError, UserError) as error:
            raise (Unrecoverable if isinstance(error, Unrecoverable) else RunError)(
                f"Saving {storage.address(folder)} failed: {_cause(error)}. Earlier checkpoints are untouched; "
                "mend the cause and run the same command to continue from the newest."
            ) from error
        if self._rank == 0:
            self._saved = self._saved and self._saved | {step: folder}
            self._prune(state.get("best_step"), doubtful)

    def _upload(self, local: Path, folder: Path) -> None:
        _refuse_if_complete(folder)
        staging.upload_part(local, folder)
        if self._rank == 0:
            self._await_parts(folder)
            staging.upload_manifest(local, folder)
        storage.remove(local)

    def _write_manifest(self, folder: Path, step: int, state: dict[str, Any]) -> None:
        try:
            self._await_parts(folder)
            storage.write_files(folder, self._extras)
            write_manifest(folder, self._ranks, self._arch, state, step=step, extras=self._extras, base=self._base)
        except (OSError, RunError, UserError) as error:
            self._abandon(folder, _cause(error))
            raise

    def _prune(self, best_step: int | None, doubtful: Collection[int]) -> None:
        """The folders are listed only once, or each save would cost a bucket more requests than the last."""
        try:
            saved, self._saved = self._saved or history.complete_folders(self._config.output_dir), {}
            self._saved = history.prune(saved, self._config.checkpoint, best_step, doubtful)
        except (OSError, RunError, UserError) as error:
            logger.warning("Could not delete an old checkpoint: %s", error)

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
                storage.remove(self._local(folder))
            else:
                for path in self._local(folder).glob(f"*-{self._rank:05d}.*"):
                    storage.remove(path)
                storage.write_text(failure_marker(folder, self._rank), f"{cause} on rank {self._rank}")
                storage.upload_and_delete(failure_marker(folder, self._rank))


def _refuse_if_complete(folder: Path) -> None:
    if history.is_complete(folder):
        raise RunError("it already holds a checkpoint")


def _cause(error: Exception) -> str:
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error).rstrip(".")


def checkpoint_bytes(arch: Architecture, frozen: Sequence[str]) -> int:
    saved = saved_tensors(arch)
    return sum(
        4 * tensor.size * (len(STATE_KINDS) if param.trained else 1)
        for param in placed_params(decoder_spec(arch, tuple(frozen)), Mesh()).values()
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
        layout = config.parallel
        shards = layout.cards if layout.shard_optimizer else layout.mp * layout.pp
        if free < (share := size * min(_RANKS_A_NODE, shards) // shards):
            raise UserError(
                f"{folder} has {_gb(free)} free, but {_gb(share)} of a checkpoint passes through it on its way to or "
                "from the bucket. To use another disk, set MINDLLM_CACHE."
            )
        return
    unfinished = filter(history.is_unfinished, history.step_folders(config.output_dir).values())
    free += sum(path.stat().st_size for each in unfinished for path in each.rglob("*"))  # They are about to go.
    present = [step for step in history.complete_folders(config.output_dir) if step <= done]
    kept = history.survivors([*present, *sorted(saves)[:-1]], config.checkpoint)
    best = keeps_best and len(kept) < len(present) + len(saves) - 1  # It may be one that pruning would take.
    has_spare = len(history.survivors(present, config.checkpoint)) + best < len(present)  # It goes after one step.
    count = max(len(kept) + best + 1 - len(present), 0 if has_spare else 1)
    if free < count * size:
        raise UserError(
            f"{config.output_dir} has {_gb(free)} free, but the run needs {_gb(count * size)} at its peak: {count} "
            f"checkpoints of {_gb(size)}, as an old one goes only when the new one is complete. Free some space, "
            "choose another output_dir, or keep fewer checkpoints."
        )
    if free < (count + 1) * size and len(saves) > 1:
        logger.warning("%s has no room for the one more checkpoint that a loss spike would keep.", config.output_dir)


def _gb(count: int) -> str:
    return f"{count / 1e9:.3g} GB" if count < 1e12 else f"{count / 1e9:,.0f} GB"
