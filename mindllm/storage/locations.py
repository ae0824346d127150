"""Every URL has a cache path on this node's disk: `obs://bucket/key` is `CACHE/obs/bucket/key`.

The rest of mindllm reads and writes paths alone. A cache path says which object it stands for.
"""

import os
import re
from pathlib import Path

from mindllm.errors import UserError

Location = str | os.PathLike[str]

_SCHEMES = ("obs", "s3")
_MODELARTS_DISK = Path("/cache")


def is_url(location: Location) -> bool:
    return isinstance(location, str) and location.lower().startswith(tuple(f"{scheme}://" for scheme in _SCHEMES))


def modelscope_id(location: str) -> str | None:
    """The `owner/name` in `modelscope://owner/name`. None for any other kind of location."""
    if not location.lower().startswith("modelscope://"):
        return None
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name := location.partition("://")[2], re.ASCII):
        raise UserError("Write a ModelScope id as modelscope://owner/name, such as modelscope://Qwen/Qwen3-8B.")
    return name


def cache_folder() -> Path:
    if chosen := os.environ.get("MINDLLM_CACHE"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    if "MA_JOB_DIR" in os.environ and os.access(_MODELARTS_DISK, os.W_OK):
        return _MODELARTS_DISK / "mindllm"
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "mindllm").absolute()


def local_path(location: Location) -> Path:
    """A path as it is, or the cache path of a URL. Nothing is downloaded."""
    if not is_url(location):
        return Path(os.path.expanduser(location))
    scheme, _, rest = str(location).partition("://")
    bucket, *parts = rest.split("/")
    if not re.fullmatch(r"\w[\w.-]*", bucket, re.ASCII):  # The URL is not quoted, as it may hold a secret.
        raise UserError(f"Write a URL as {scheme}://bucket/key. Credentials and the endpoint go in the environment.")
    if ".." in parts:
        raise UserError(f"{location}: a bucket has no `..`. Write the whole key.")
    return cache_folder().joinpath(scheme.lower(), bucket, *parts)


def url_of(path: Path) -> str | None:
    """The URL whose cache path `path` is, if it is one."""
    path, root = Path(os.path.abspath(path)), cache_folder()
    parts = path.relative_to(root).parts if path.is_relative_to(root) else ()
    return f"{parts[0]}://{'/'.join(parts[1:])}" if len(parts) > 1 and parts[0] in _SCHEMES else None


def address(path: Path) -> str:
    """What the user calls `path`."""
    return url_of(path) or str(path)


def may_exist(location: str) -> bool:
    """Without asking a bucket, which this machine may be unable to reach."""
    return is_url(location) or local_path(location).exists()
