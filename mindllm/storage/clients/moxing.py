"""OBS through `moxing`, which ModelArts images bring, already signed in."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from mindllm.storage.clients.base import Fault, Version


class _CutShort(Exception):
    pass


class MoxingClient:
    def __init__(self, file: Any) -> None:
        self._file = file

    def list(self, prefix: str, wanted: Callable[[str], bool]) -> dict[str, Version]:
        """moxing lists folders and not prefixes, and gives names alone."""
        folder, _, start = prefix.rpartition("/")
        if start:
            names = self._file.list_directory(folder) if self._file.is_directory(folder) else ()
            urls = [f"{folder}/{name.rstrip('/')}" for name in names if name.startswith(start)]
            urls += [inner for url in urls for inner in self.beneath(url)]
        else:
            urls = [*self.beneath(folder)]
        urls = [url for url in urls if wanted(url)]
        with ThreadPool(16) as pool:
            found = zip(urls, pool.map(self._file.stat, urls), strict=True)
        return {url: Version(stat.length, stat.mtime_nsec) for url, stat in found if not stat.is_directory}

    def beneath(self, folder: str) -> Sequence[str]:
        if not self._file.is_directory(folder):
            return ()
        # moxing's manual has no `skip_dir`, but where it exists, it saves a request for each name.
        with suppress(TypeError):
            return [f"{folder}/{name}" for name in self._file.list_directory(folder, recursive=True, skip_dir=True)]
        urls = [f"{folder}/{name}" for name in self._file.list_directory(folder, recursive=True)]
        with ThreadPool(16) as pool:
            found = zip(urls, pool.map(self._file.is_directory, urls), strict=True)
        return [url for url, is_directory in found if not is_directory]

    def download(self, url: str, path: Path) -> None:
        self._file.copy(url, str(path))

    def read(self, url: str, start: int, size: int) -> bytes:
        with self._file.File(url, "rb") as file:
            file.seek(start)
            if len(content := file.read(size)) != size:
                raise _CutShort
        return content

    def upload(self, path: Path, url: str) -> None:
        self._file.copy(str(path), url)
        if self._file.stat(url).length != path.stat().st_size:
            raise _CutShort

    def copy(self, url: str, target: str) -> None:
        self._file.copy(url, target)

    def delete(self, url: str) -> None:
        if self._file.exists(url):
            self._file.remove(url, recursive=False)

    def fault(self, error: Exception) -> Fault | None:
        if isinstance(error, OSError) and error.errno and type(error) in (OSError, PermissionError, FileNotFoundError):
            return None  # the local disk's
        if isinstance(error, _CutShort):
            return Fault("only a part of the file arrived")
        if isinstance(error, TypeError) or (isinstance(error, AttributeError) and error.obj is self._file):
            cause = f"this moxing does not take the calls of its manual ({type(error).__name__})"
            return Fault(cause, remedy="Upgrade moxing, or choose another image.")
        status = getattr(getattr(error, "resp", None), "status", None)
        if isinstance(status, int) and status >= 300:
            return Fault(f"the store answers {status}", status)
        return Fault(f"moxing reports {type(error).__name__}")


def find_moxing() -> MoxingClient | None:
    """An unrelated package has the same name, and no `file` module."""
    try:
        import moxing
    except ImportError:
        return None
    file = getattr(moxing, "file", None)
    return MoxingClient(file) if hasattr(file, "list_directory") else None
