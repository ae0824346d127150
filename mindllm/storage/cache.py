"""The local cache of a bucket. The bucket is the truth. For an ordinary path, nothing is transferred."""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

from mindllm import console
from mindllm.errors import RunError, UserError
from mindllm.storage.clients import store_of
from mindllm.storage.clients.base import Version
from mindllm.storage.local import free_bytes, remove, write_files
from mindllm.storage.locations import Location, address, cache_folder, local_path, url_of

_THREADS = 8
_QUIET_BYTES = 1 << 20  # smaller downloads are not announced

_T = TypeVar("_T")


def listing(*patterns: Path) -> dict[Path, int]:
    """The cache paths that match, with the sizes of their objects."""
    return {local_path(url): version.size for url, version in _objects(patterns).items()}


def children(folder: Path) -> set[Path]:
    """The files and folders directly in a folder. For a cache path, these are the bucket's."""
    if not url_of(folder):
        return set(folder.glob("*"))
    return {folder / url.removeprefix(f"{address(folder)}/").partition("/")[0] for url in _beneath(folder)}


def files(folder: Path, pattern: str) -> set[Path]:
    """Those that match within a folder. A bucket is listed once."""
    if not url_of(folder):
        return set(filter(Path.is_file, folder.glob(pattern)))
    names = (url.removeprefix(f"{address(folder)}/") for url in _beneath(folder))
    return {folder / name for name in names if matches(name.split("/"), pattern.split("/"))}


def is_file(path: Path) -> bool:
    url = url_of(path)
    return url in store_of(url).list(url, url.__eq__) if url and url.count("/") > 2 else path.is_file()


def stored_bytes(path: Path) -> bytes | None:
    """What the bucket holds for a cache path, which is left as it is."""
    if not ((url := url_of(path)) and is_file(path)):
        return None
    with scratch_folder() as scratch:
        download({url: scratch / "copy"})
        return (scratch / "copy").read_bytes()


def fetch(location: Location) -> Path:
    """The path of one file, downloaded if it is in a bucket."""
    path = local_path(location)
    if url_of(path) and (is_file(path) or path.is_file()):
        pull(path)
    return path


def fetch_copy(location: Location) -> Path:
    """As `fetch`, but to another place than the cache path, where a run on this node may be writing a newer file."""
    path = local_path(location)
    if not url_of(path):
        return path
    copy = cache_folder() / "copies" / path.relative_to(cache_folder())
    if (content := stored_bytes(path)) is not None:
        write_files(copy.parent, {copy.name: content})
    elif copy.is_file():
        copy.unlink()
    return copy


def pull(*patterns: Path, last: str | None = None, sparse: str = "") -> None:
    """Download what is new, and drop what the bucket has lost. One process of a node copies while the others wait.

    A file appears only when it is whole, and bears its object's size and time, so there is no marker to go stale.
    One whose name matches `sparse` gets the size alone, and `pull_ranges` fills it in.
    """
    if not url_of(patterns[0]):
        return
    prefix = _prefix(patterns)
    with _downloading(prefix), _copier(prefix) as staging:
        objects, present = _objects(patterns), on_disk(patterns)
        for path in present.keys() - set(map(local_path, objects)):
            path.unlink(missing_ok=True)
        due = {url: version for url, version in objects.items() if present.get(local_path(url)) != version}
        for url in [url for url in due if fnmatchcase(url.rpartition("/")[2], sparse)]:
            (path := local_path(url)).parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.truncate(due.pop(url).size)
        _download(prefix, due, staging, last)


def pull_ranges(path: Path, missing: Callable[[], Iterable[tuple[int, int]]]) -> None:
    """Fill in a sparse file. `missing` gives starts and sizes, once no other process of this node is downloading."""
    from filelock import FileLock

    def fill(extent: tuple[int, int]) -> None:
        with path.open("r+b") as file:
            file.seek(extent[0])
            file.write(store_of(url).read(url, *extent))

    with _downloading(url := address(path)), FileLock(path.with_name(f".{path.name}.lock")):
        _each(fill, missing())


@contextmanager
def _downloading(prefix: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot download {prefix} to {error.filename or cache_folder()}: {error.strerror}. "
            "To use another disk, set MINDLLM_CACHE."
        ) from error


def push(*files: Path) -> None:
    """Upload files that are finished."""
    upload({url: file for file in files if (url := url_of(file))})


def upload_and_delete(*files: Path) -> None:
    """Each file moves out of the cache before its upload, so that a concurrent download to its path is not deleted."""
    if cached := {url: file for file in files if (url := url_of(file))}:
        with scratch_folder() as scratch:
            upload({url: file.rename(scratch / str(number)) for number, (url, file) in enumerate(cached.items())})


def download(files: dict[str, Path]) -> None:
    _each(lambda url: store_of(url).download(url, files[url]), files)


def upload(files: dict[str, Path]) -> None:
    _each(lambda url: store_of(url).upload(files[url], url), files)


def discard(path: Path) -> None:
    """Delete a file or a folder, in the bucket too."""
    if url := url_of(path):
        _delete([url] if is_file(path) else _beneath(path))
    remove(path)


def delete_remote(*files: Path) -> None:
    """Delete the objects of these cache paths, and nothing on the disk."""
    _delete(filter(None, map(url_of, files)))


def move(folder: Path, target: Path) -> None:
    """Rename a folder. In a bucket, nothing is deleted before all is copied."""
    if source := url_of(folder):
        _each(lambda url: store_of(url).copy(url, address(target) + url.removeprefix(source)), _beneath(folder))
        discard(folder)
    else:
        folder.rename(target)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """On the cache's disk."""
    (home := cache_folder() / "scratch").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home) as folder:
        yield Path(folder)


@contextmanager
def _copier(prefix: str) -> Iterator[Path]:
    """This process's turn to download, and a folder for it. That folder outlives a copier that fails or dies."""
    from filelock import FileLock, Timeout

    staging = cache_folder() / "downloads" / hashlib.sha256(prefix.encode()).hexdigest()[:16]
    staging.parent.mkdir(parents=True, exist_ok=True)
    lock, waited = FileLock(staging.with_suffix(".lock")), False
    try:
        lock.acquire(timeout=0)
    except Timeout:
        waited = True
        with console.phase(f"Waiting for another process to download {prefix}", announce=False):
            lock.acquire()
    try:
        if waited and staging.exists():
            raise RunError(f"The process that was downloading {prefix} for this node failed or died. See its log.")
        remove(staging)
        staging.mkdir()
        yield staging
        remove(staging)
    finally:
        lock.release()


def _download(prefix: str, due: dict[str, Version], staging: Path, last: str | None) -> None:
    def fetch_whole(url: str) -> None:
        partial, path, version = staging / hashlib.sha256(url.encode()).hexdigest(), local_path(url), due[url]
        store_of(url).download(url, partial)
        if (found := partial.stat().st_size) != version.size:
            raise RunError(f"{url} arrived with {found:,} bytes instead of {version.size:,}. Is it being replaced?")
        with partial.open("r+b") as file:  # Windows syncs only a file that is open for writing.
            os.fsync(file.fileno())
        os.utime(partial, ns=(version.mtime_ns, version.mtime_ns))
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.replace(path)

    size = sum(version.size for version in due.values())
    if size > (free := free_bytes(staging)):
        raise UserError(
            f"{prefix} needs {size / 1e9:.3g} GB, and {cache_folder()} has {free / 1e9:.3g} GB free. "
            "To use another disk, set MINDLLM_CACHE."
        )
    final = [url for url in due if url.rpartition("/")[2] == last]
    if due:
        with console.phase(f"Downloading {prefix}, {size / 1e6:,.0f} MB", announce=size > _QUIET_BYTES):
            _each(fetch_whole, due.keys() - final)
            _each(fetch_whole, final)


def _delete(urls: Iterable[str]) -> None:
    _each(lambda url: store_of(url).delete(url), urls)


def _objects(patterns: Sequence[Path]) -> dict[str, Version]:
    wanted, prefix = [address(pattern).split("/") for pattern in patterns], _prefix(patterns)
    found = store_of(prefix).list(prefix, lambda url: any(matches(url.split("/"), pattern) for pattern in wanted))
    # Some tools mark a folder with an empty object of the same name.
    folders = {url[: slash.start()] for url in found for slash in re.finditer("/", url)}
    return {url: version for url, version in found.items() if version.size or url not in folders}


def _beneath(folder: Path) -> Sequence[str]:
    """No character is a wildcard here, so that nothing else is ever deleted."""
    url = url_of(folder)
    return store_of(url).beneath(url) if url else ()


def _prefix(patterns: Sequence[Path]) -> str:
    start = literal_start([address(pattern) for pattern in patterns])
    return start if start.count("/") > 2 else f"{start}/"


def _each(action: Callable[[_T], None], items: Iterable[_T]) -> None:
    """In parallel, until the first error."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_THREADS, "transfer") as pool:
        list(pool.map(action, items))


def literal_start(patterns: list[str]) -> str:
    return re.split(r"[*?[]", os.path.commonprefix(patterns))[0]  # noqa: RUF071  # A key's prefix may end anywhere.


def matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """With `*`, `?`, `[]` and `**`, alike in a bucket and on a disk. A folder that matches is taken whole.

    As in a shell, a hidden name matches only where it is spelt out.
    """
    if not pattern or not parts:
        return not pattern and not any(part.startswith(".") for part in parts)
    is_visible = not parts[0].startswith(".")
    if pattern[0] == "**":
        return matches(parts, pattern[1:]) or (is_visible and matches(parts[1:], pattern))
    fits = parts[0] == pattern[0] or (is_visible and fnmatchcase(parts[0], pattern[0]))
    return fits and matches(parts[1:], pattern[1:])


def on_disk(patterns: Sequence[Path]) -> dict[Path, Version]:
    """The files that match on this node."""
    wanted = [Path(os.path.abspath(pattern)).parts for pattern in patterns]
    folder, start = os.path.split(literal_start([os.path.join(*parts) for parts in wanted]))
    found = {}
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if parent != folder or name.startswith(start)]
        for path in (Path(parent, name) for name in names):
            if any(matches(path.parts, pattern) for pattern in wanted):
                try:
                    found[path] = Version((status := path.stat()).st_size, status.st_mtime_ns)
                except FileNotFoundError:  # another process has just moved it
                    continue
    return found
