"""A run's output folder: its lock, `metrics.jsonl`, its checkpoints and their uploads.

The folder may be the local cache of a URL. Then each node has its own, and what ranks share goes through the bucket.
"""

import errno
import logging
import os
import socket
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mindllm import storage
from mindllm.checkpoint import OpenModel, Saver, history
from mindllm.checkpoint.saver import check_space
from mindllm.config import Config, dump_config
from mindllm.errors import RunError, UserError, listed
from mindllm.runtime.world import World
from mindllm.spec.params import TensorSlice
from mindllm.training.callbacks import EVENTS, MetricsLog, Record
from mindllm.training.state import TrainState

logger = logging.getLogger(__name__)


VISIBLE_SECONDS = 90.0  # NFS may cache a file's absence for a minute

_REPORTS = (history.METRICS, EVENTS, "config.yaml", "profile", "graphs")
LOCK_SECONDS = 3.0  # a job that was just killed may take a moment to go


class RunDir:
    """One on each rank. Rank 0 writes all but the other ranks' shards."""

    def __init__(self, output_dir: str | Path, world: World) -> None:
        self.path, self.world = storage.local_path(output_dir), world
        self._lock, self._notes, self._exchanges = RunLock(self.path), self.path / ".job" / "notes", 0
        reports = _REPORTS if world.rank == 0 else ()
        self._uploader = storage.Uploader(*(self.path / name for name in reports), permit=self._lock.check_remote)
        self._metrics: MetricsLog | None = None

    def __str__(self) -> str:
        return storage.address(self.path)

    @contextmanager
    def held(self) -> Iterator["RunDir"]:
        """All ranks enter this together, before anything else is written."""
        with ExitStack() as stack:
            try:
                if self.world.rank == 0:
                    stack.enter_context(self._lock.held())
                    storage.discard(self._notes)
                self.world.barrier()
                self._lock.owner = self.exchange(self._lock.owner)[0]  # also the proof that the folder is shared
            except OSError as error:
                raise UserError(f"Cannot write to output_dir {self.path}: {error.strerror}.") from error
            try:
                with self._uploader:
                    yield self
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                remedy = "Free some space, and run the same command to continue from the newest checkpoint."
                raise RunError(f"Cannot write to {error.filename or self.path}: {error.strerror}. {remedy}") from error

    def exchange(self, note: dict[str, Any]) -> list[dict[str, Any]]:
        """Every rank's note, passed through the folder. All ranks call this together."""
        if self.world.size == 1:
            return [note]
        self._exchanges += 1
        paths = [self._notes / f"{self._exchanges}-{rank}.json" for rank in range(self.world.size)]
        storage.write_json(paths[self.world.rank], note)
        storage.upload_and_delete(paths[self.world.rank])
        self.world.barrier()
        storage.pull(self._notes / f"{self._exchanges}-*")
        deadline = time.monotonic() + VISIBLE_SECONDS
        while unseen := [rank for rank, path in enumerate(paths) if not path.exists()]:
            if time.monotonic() > deadline:
                raise UserError(
                    f"Rank {self.world.rank} on {self._lock.owner['host']} does not see what rank {listed(unseen)} "
                    f"wrote in {self}, so no checkpoint could be completed. Put output_dir on a disk that all nodes "
                    "share, or in a bucket: obs://bucket/folder."
                )
            time.sleep(0.05)
        return [storage.read_json(path) for path in paths]

    def begin(
        self,
        config: Config,
        model: OpenModel,
        identity: dict[str, Any],
        step: int,
        saves: Collection[int],
        keeps_best: bool,
    ) -> None:
        """Readies the folder for a run from `step`, which will save after the steps in `saves`. All ranks call it."""
        self._identity = identity
        self._saver = Saver(
            config,
            model.architecture,
            model.tokenizer,
            rank=self.world.rank,
            ranks=self.world.size,
            source=model.folder,
            base=model.base,
            before=self.sync,
        )
        if self.world.rank == 0:
            history.delete_unfinished(self.path)
            check_space(config, model.architecture, step, saves, keeps_best)
            history.set_aside_after(self.path, step)
            self._keep_own_config()
            storage.write_text(self.path / "config.yaml", dump_config(config))
            self._metrics = MetricsLog(storage.fetch(self.path / history.METRICS), step)
        self.world.barrier()

    def check_still_held(self) -> None:
        if self.world.rank == 0:
            self._lock.check()

    def sync(self) -> None:
        """Before a save to a bucket: the folder is still this job's, and no checkpoint outlives its steps' metrics."""
        self._uploader.flush()

    def log(self, record: Record) -> None:
        self.check_still_held()
        if self._metrics:
            self._metrics.append(record)

    def amend_log(self, step: int, fields: Record) -> None:
        if self._metrics:
            self._metrics.amend(step, fields)

    def save(self, state: TrainState, slices: Iterable[TensorSlice]) -> None:
        """Starts a save in the background."""
        if self._metrics:
            self._metrics.sync()
        self._saver.save(state.step, slices, asdict(state) | {"run": self._identity})

    def check_saves(self) -> None:
        self._saver.check()

    def wait(self) -> None:
        self._saver.wait()

    def checkpoint_address(self, step: int) -> str:
        return storage.address(history.step_folder(self.path, step))

    def _keep_own_config(self) -> None:
        """A run writes its resolved config.yaml. One that is there before any run is the user's."""
        own, copy = self.path / "config.yaml", self.path / "config.original.yaml"
        if own.is_file() and not (copy.exists() or storage.is_file(self.path / history.METRICS)):
            with storage.replacing(copy) as file:
                file.write(own.read_bytes())
            logger.warning("The run replaces %s, so yours is kept as %s.", storage.address(own), copy.name)


class RunLock:
    """Rank 0's hold on the folder. Some network disks carry no locks between nodes, so a file also names the owner."""

    def __init__(self, folder: Path) -> None:
        self._address, self._owner_file = storage.address(folder), folder / ".job" / "owner.json"
        self.owner = {"host": socket.gethostname(), "pid": os.getpid(), "token": uuid.uuid4().hex}

    def check_remote(self) -> None:
        """A bucket has no locks either, and a job that was given up for dead may still be running."""
        if storage.url_of(self._owner_file):
            storage.pull(self._owner_file)
            self.check()

    def check(self) -> None:
        """Of two jobs that both got the lock, the earlier gives way."""
        if not self._is_owner():
            raise RunError(
                f"{self._address} was deleted or taken over by another job{self._holder()}, so this one stops."
            )

    @contextmanager
    def held(self) -> Iterator[None]:
        """The lock ends with its process, and forked children drop it, so a dead job never holds one."""
        self._owner_file.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._owner_file.with_name("lock"), fallback_to_soft=False)
        try:
            lock.acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise UserError(
                f"Another job{self._holder()} is training in {self._address}. Stop it, or change output_dir."
            ) from None
        except OSError:  # If the folder is read-only instead, writing the owner says so.
            logger.warning("This disk offers no locks, so a second job in the same folder would displace this one.")
        try:
            storage.write_json(self._owner_file, self.owner)
            storage.push(self._owner_file)
            yield
        finally:
            lock.release()

    def _is_owner(self) -> bool:
        try:
            return storage.read_json(self._owner_file) == self.owner
        except UserError as error:  # a hiccup of a network disk must not end the run
            return not isinstance(error.__cause__, FileNotFoundError)

    def _holder(self) -> str:
        with suppress(UserError, KeyError):
            return " (process {pid} on {host})".format(**storage.read_json(self._owner_file))
        return ""
