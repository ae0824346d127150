"""One job at a time trains in an output folder."""

import logging
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from mindllm import storage
from mindllm.errors import Unrecoverable, UserError

logger = logging.getLogger(__name__)


class RunLock:
    """Rank 0's hold on the folder. Some network disks carry no locks between nodes, so a file also names the owner."""

    def __init__(self, folder: Path) -> None:
        self._address, self._owner_file = storage.address(folder), folder / ".job" / "owner.json"
        self.owner = {"host": socket.gethostname(), "pid": os.getpid(), "token": uuid.uuid4().hex}

    @contextmanager
    def held(self) -> Iterator[None]:
        def refusal() -> str:
            return f"Another job{self._holder()} is training in {self._address}. Stop it, or change output_dir."

        with storage.exclusive_lock(self._owner_file.with_name("lock"), refusal) as is_locked:
            if not is_locked:
                logger.warning("This disk offers no locks, so a second job in the same folder would displace this one.")
            yield

    def claim(self) -> None:
        """Only once nothing can refuse this job any more, as it ends an earlier one that no lock protects."""
        storage.write_json(self._owner_file, self.owner)
        storage.push(self._owner_file)

    def last_token(self) -> str:
        """That of the job that last claimed the folder, if one has."""
        path = storage.fetch(self._owner_file)
        with suppress(UserError, KeyError):
            return str(storage.read_json(path)["token"])
        return "none"

    def check_remote(self) -> None:
        """A bucket has no locks either, and a job that was given up for dead may still be running."""
        if storage.url_of(self._owner_file):
            storage.pull(self._owner_file)
            self.check()

    def check(self) -> None:
        """Of two jobs that both got the lock, the earlier gives way."""
        if not self._is_owner():
            raise Unrecoverable(
                f"{self._address} was deleted or taken over by another job{self._holder()}, so this one stops."
            )

    def _is_owner(self) -> bool:
        try:
            return storage.read_json(self._owner_file) == self.owner
        except UserError as error:  # a hiccup of a network disk must not end the run
            return not isinstance(error.__cause__, FileNotFoundError)

    def _holder(self) -> str:
        with suppress(UserError, KeyError):
            owner = storage.read_json(self._owner_file)
            if owner["host"] != socket.gethostname() or psutil.pid_exists(owner["pid"]):  # Else it is still starting.
                return " (process {pid} on {host})".format(**owner)
        return ""
