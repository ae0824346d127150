"""A stand-in for `moxing.file`, written from its manual, that keeps its buckets in a folder and logs each copy."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace


class DiskFile:
    def __init__(self, root):
        self.root = Path(root)

    def path(self, url):
        return self.root / url.partition("://")[2] if "://" in url else Path(url)

    def exists(self, url):
        return self.path(url).exists()

    def is_directory(self, url):
        return self.path(url).is_dir()

    def list_directory(self, url, recursive=False):
        folder = self.path(url)
        paths = folder.glob("**/*" if recursive else "*")
        return [str(path.relative_to(folder)) for path in paths]

    def stat(self, url):
        status = self.path(url).stat()
        return SimpleNamespace(
            length=status.st_size, mtime_nsec=status.st_mtime_ns, is_directory=self.is_directory(url)
        )

    def copy(self, source, target):
        with (self.root / "copies.log").open("a") as log:
            log.write(f"{source} {target}\n")
        partial = self.root / os.urandom(8).hex()
        shutil.copyfile(self.path(source), partial)
        self.path(target).parent.mkdir(parents=True, exist_ok=True)
        partial.replace(self.path(target))

    def File(self, url, mode):
        return self.path(url).open(mode)

    def remove(self, url, recursive=False):
        self.path(url).unlink()

    def copies(self):
        return [line.split() for line in (self.root / "copies.log").read_text().splitlines()]
