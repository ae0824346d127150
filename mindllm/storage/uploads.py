"""Sending a job's results to the bucket: folders that must arrive whole, and files that are still growing."""

import logging
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mindllm import console
from mindllm.errors import RunError, UserError
from mindllm.storage import cache
from mindllm.storage.cache import on_disk
from mindllm.storage.local import atomic_write
from mindllm.storage.locations import Location, address, local_path, url_of

logger = logging.getLogger(__name__)

UPLOAD_SECONDS = 60.0


@contextmanager
def new_folder(location: Location, last: str) -> Iterator[Path]:
    """A folder to fill. For a URL, which must be unused, it is uploaded if the block succeeds, with `last` last."""
    folder = local_path(location)
    if not url_of(folder):
        yield folder
        return
    if cache.listing(folder):
        raise UserError(f"{location} is not empty, and nothing is overwritten. Choose another --out.")
    with cache.scratch_folder() as scratch:
        yield scratch
        _upload_whole(scratch, folder, last)


def publish(folder: Path, last: str) -> None:
    """Upload a finished folder, unless the bucket has it. The file `last` identifies it, and says that it is whole."""
    if url_of(folder) and cache.stored_bytes(folder / last) != (folder / last).read_bytes():
        cache.delete_remote(folder / last)
        _upload_whole(folder, folder, last)


def _upload_whole(source: Path, target: Path, last: str) -> None:
    files = {address(target / path.relative_to(source)): path for path in source.rglob("*") if path.is_file()}
    with console.phase(f"Uploading {address(target)}"):
        for is_last in (False, True):
            cache.upload({url: path for url, path in files.items() if (path == source / last) == is_last})


class Uploader:
    """Uploads the files that change while its block runs: every minute, and at the end, even after an error.

    `permit` is called before each round, and may forbid it by raising RunError.
    """

    def __init__(self, *patterns: Path, permit: Callable[[], None] = lambda: None) -> None:
        self._patterns, self._permit = [pattern for pattern in patterns if url_of(pattern)], permit
        self._turn, self._ended = threading.Lock(), threading.Event()

    def __enter__(self) -> "Uploader":
        if self._patterns:
            self._sent = on_disk(self._patterns)
            threading.Thread(target=self._repeat, name="uploader", daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._ended.set()
        if not self._patterns:
            return
        if kind is None:
            self.flush()
        else:
            self._try_flush()

    def flush(self) -> None:
        self._permit()
        if not self._patterns:
            return
        with self._turn, cache.scratch_folder() as scratch:
            now, copies = on_disk(self._patterns), {}
            for number, (path, version) in enumerate(now.items()):
                if self._sent.get(path) != version:
                    with suppress(FileNotFoundError):  # The profiler clears up after itself.
                        copies[address(path)] = shutil.copyfile(path, scratch / str(number))
            cache.upload(copies)  # A client may stumble over a file that grows under it.
            self._sent = now

    def _repeat(self) -> None:
        while not self._ended.wait(UPLOAD_SECONDS):
            self._try_flush()

    def _try_flush(self) -> None:
        try:
            self.flush()
        except (OSError, RunError, UserError) as error:
            logger.warning("The logs were not uploaded: %s", error)


def write_new(name: Location, text: str) -> None:
    """A file for the user to keep, which replaces none."""
    path = cache.fetch(name)
    if os.path.lexists(path):
        raise UserError(f"{name} already exists. Choose another --out, or remove it.")
    try:
        with replacing(path) as file:
            file.write(text.encode())
    except OSError as error:
        raise UserError(f"Cannot write {name}: {error.strerror}. Choose another --out.") from None


@contextmanager
def replacing(location: Location) -> Iterator[BinaryIO]:
    """A file that takes the place of `location`, on a disk or in a bucket, once the block has ended."""
    with atomic_write(path := local_path(location)) as file:
        yield file
    cache.push(path)
