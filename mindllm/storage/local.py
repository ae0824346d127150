"""Atomic, durable writes on a local or shared disk.

A file is put whole and never appended to, which is also all that an object store offers.
"""

import errno
import json
import logging
import os
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from mindllm.errors import RunError, UserError

logger = logging.getLogger(__name__)

MAX_JSON_BYTES = 1 << 30
MAX_SMALL_BYTES = 256 << 20
RETRY_SECONDS, _ATTEMPTS = 2.0, 6  # The pauses double: half a minute in all.
LOCK_SECONDS = 3.0  # a job that was just killed may take a moment to go
_PASSING = (errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.ENOTCONN, errno.EMFILE)

_T = TypeVar("_T")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has ended and its bytes are on the disk."""
    _make_folder(path.parent)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        with atomic_write(folder / name) as file:
            file.write(content)


def write_text(path: Path, text: str) -> None:
    write_files(path.parent, {path.name: text.encode()})


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False) + "\n")


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as original, atomic_write(target) as copy:
        shutil.copyfileobj(original, copy)


def read_json(path: Path) -> dict[str, Any]:
    """The object that a JSON file holds."""
    try:
        if retried(path, path.stat).st_size > MAX_JSON_BYTES or not path.is_file():
            raise UserError(f"{path} is no regular file, or is larger than the limit of 1 GiB for JSON.")
        return parse_json(retried(path, path.read_bytes))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Mend it, or copy it again.") from error


def parse_json(content: bytes) -> dict[str, Any]:
    """Raises ValueError. Unlike `json`, this parser stops at 200 levels, and at text that could not be saved again."""
    from pydantic_core import from_json

    value = from_json(content.decode(json.detect_encoding(content)), cache_strings="keys")
    if not isinstance(value, dict):
        raise ValueError("it must hold one JSON object")
    return value


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def retried(path: Path, access: Callable[[], _T]) -> _T:
    """A network disk can fail for a moment. That says nothing about the file, so it never passes for damage."""
    try:
        return access()  # Nearly always, and a large checkpoint takes millions of reads.
    except OSError as error:
        if not _may_pass(error):
            raise
    import tenacity

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=tenacity.wait_exponential(RETRY_SECONDS),
        stop=tenacity.stop_after_attempt(_ATTEMPTS - 1),
        before_sleep=lambda _: logger.warning("Reading %s failed. Trying again.", path),
    )
    try:
        return retrying(access)
    except tenacity.RetryError as error:
        cause = error.last_attempt.exception()
        raise RunError(
            f"Cannot read {path}, in {_ATTEMPTS} attempts: {cause}. Check the disk, and run this again."
        ) from cause


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _PASSING


@contextmanager
def exclusive_lock(path: Path, refusal: Callable[[], str]) -> Iterator[bool]:
    """Gives whether this disk has locks. One ends with its process, and forked children drop it."""
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=LOCK_SECONDS)
    except Timeout:
        raise UserError(refusal()) from None
    except OSError:  # If the folder is read-only instead, the next write says so.
        pass
    try:
        yield lock.is_locked
    finally:
        lock.release()


class SharedLock:
    """On a folder, for as long as this object lives, where the system and the disk have such locks."""

    def __init__(self, folder: Path) -> None:
        with suppress(OSError, ImportError):
            import fcntl

            weakref.finalize(self, os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_SH)


@contextmanager
def unshared(folder: Path) -> Iterator[bool]:
    """Whether nobody shares the folder. If so, nobody can before the block ends."""
    with ExitStack() as stack:
        is_free = True
        try:
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (OSError, ImportError) as error:
            is_free = not isinstance(error, BlockingIOError)
        yield is_free


def free_bytes(path: Path) -> int:
    """The space left on the disk where `path` is or will be."""
    path = path.absolute()
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    """A new name survives a power cut only once its folder is synced, which some network disks do not offer."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_small_files(folder: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    """By name. A downloaded folder must not be able to have the user's other files copied into an export."""
    files = {}
    for path in (path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()):
        if _leads_elsewhere(path):
            logger.warning("Leaving out %s, a link to %s. If it belongs here, copy it here.", path, path.resolve())
        elif path.stat().st_size > MAX_SMALL_BYTES:
            logger.warning("Leaving out %s, which is larger than the limit of %d MiB.", path, MAX_SMALL_BYTES >> 20)
        else:
            files[path.name] = path.read_bytes()
    return files


def _leads_elsewhere(path: Path) -> bool:
    """`ln -s model/* .` keeps the names, and the Hugging Face cache links each file to one of its blobs."""
    target = path.resolve()
    return not (target.name == path.name or "blobs" in target.parts or target.is_relative_to(path.parent.resolve()))
