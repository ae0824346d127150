"""A job's hold on its output folder: no other job writes there, and all its own ranks see it."""

import errno
import fcntl
import logging
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from mindllm import storage
from mindllm.checkpoint.tables import listed
from mindllm.errors import RunError, UserError
from mindllm.parallel.world import World

logger = logging.getLogger(__name__)

LOCK_SECONDS = 3.0  # a job that was just killed may take a moment to go
VISIBLE_SECONDS = 90.0  # NFS may cache a file's absence for a minute


class OutputFolder:
    def __init__(self, output_dir: str | Path, world: World) -> None:
        self.path, self.world = Path(output_dir), world
        self._notes, self._owner_file = self.path / ".job" / "notes", self.path / ".job" / "owner.json"
        self._owner = {"host": socket.gethostname(), "pid": os.getpid(), "token": uuid.uuid4().hex}
        self._exchanges = 0

    @contextmanager
    def held(self) -> Iterator["OutputFolder"]:
        """All ranks enter this together, before anything else is written."""
        with ExitStack() as stack:
            try:
                if self.world.rank == 0:
                    stack.enter_context(self._locked())
                self.world.barrier()
                self.exchange({})  # the proof that the folder is shared
            except OSError as error:
                raise UserError(f"Cannot write to output_dir {self.path}: {error.strerror}.") from error
            try:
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
        self.world.barrier()
        deadline = time.monotonic() + VISIBLE_SECONDS
        while unseen := [rank for rank, path in enumerate(paths) if not path.exists()]:
            if time.monotonic() > deadline:
                raise UserError(
                    f"Rank {self.world.rank} on {self._owner['host']} does not see what rank {listed(unseen)} wrote in "
                    f"{self.path}, so no checkpoint could be completed. Put output_dir on a disk that all nodes share."
                )
            time.sleep(0.05)
        return [storage.read_json(path) for path in paths]

    def check_still_held(self) -> None:
        """Some network disks do not carry locks between nodes. There, the earlier of two jobs gives way."""
        if self.world.rank == 0 and not self._is_owner():
            raise RunError(f"{self.path} was deleted or taken over by another job{self._holder()}, so this one stops.")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """A POSIX lock ends with its process, and no forked child inherits it, so a dead job never holds one."""
        self._owner_file.parent.mkdir(parents=True, exist_ok=True)
        with self._owner_file.with_name("lock").open("ab") as file:
            deadline = time.monotonic() + LOCK_SECONDS
            while not _try_lock(file.fileno()):
                if time.monotonic() > deadline:
                    raise UserError(
                        f"Another job{self._holder()} is training in {self.path}. Stop it, or change output_dir."
                    )
                time.sleep(0.05)
            storage.write_json(self._owner_file, self._owner)
            storage.remove(self._notes)
            yield

    def _is_owner(self) -> bool:
        try:
            return storage.read_json(self._owner_file) == self._owner
        except UserError as error:  # a hiccup of a network disk must not end the run
            return not isinstance(error.__cause__, FileNotFoundError)

    def _holder(self) -> str:
        with suppress(UserError, KeyError):
            return " (process {pid} on {host})".format(**storage.read_json(self._owner_file))
        return ""


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        logger.warning("This disk offers no locks, so a second job in the same folder would displace this one.")
    return True
