"""What mindllm asks of the machine: its MindSpore, and the few calls that differ between operating systems."""

import os
import socket
import sys
from contextlib import suppress

from mindllm.errors import UserError

# A CANN release dictates its MindSpore. So pyproject.toml sets no bound, which pip would meet by replacing it.
SUPPORTED_MINDSPORE = ">=2.7"
REHEARSAL_MINDSPORE = ">=2.7,<2.12"  # A rehearsal stands in for the CANN libraries that each of these loads.
PARTITIONER_MINDSPORE = "<2.12"  # 2.11's release notes retire static-graph parallelism after it.


def installed(package: str) -> str | None:
    """Its version. The package is not imported, which is slow and may fail."""
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def fits(version: str, required: str) -> bool:
    from packaging.specifiers import SpecifierSet

    return SpecifierSet(required).contains(version.rstrip("+"), prereleases=True)


def has_mindspore(required: str) -> bool:
    return (found := installed("mindspore")) is not None and fits(found, required)


def suit_protobuf_to_mindspore() -> None:
    """Call this before importing protobuf, which chooses its implementation once.

    Before 2.10, MindSpore's messages load only in the pure Python one, and importing MindSpore fails with any other.
    """
    if has_mindspore("<2.10"):
        os.environ.setdefault("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", "python")


def require_mindspore() -> None:
    """A build that pip does not know of has no version to go by, and is let through."""
    if (found := installed("mindspore")) and not fits(found, SUPPORTED_MINDSPORE):
        raise UserError(
            f"This environment has MindSpore {found}, and mindllm needs {SUPPORTED_MINDSPORE}. Each MindSpore is made "
            "for its own CANN releases: on a machine with cards, upgrade both, or choose a newer image. "
            "Without cards: pip install --upgrade mindspore"
        )


def why_no_partitioner() -> str | None:
    """A build that pip does not know of is let through here too."""
    if (found := installed("mindspore")) and not fits(found, PARTITIONER_MINDSPORE):
        return (
            f"This environment has MindSpore {found}, but 2.11 is the last release with the semi-auto partitioner, "
            "which rehearse, compile and any job on several cards need. Choose an image with MindSpore 2.10, or: "
            'pip install "mindspore==2.10.*". One card and the CPU need no partitioner.'
        )
    return None


def require_partitioner() -> None:
    if reason := why_no_partitioner():
        raise UserError(reason)


def is_linux() -> bool:
    return sys.platform == "linux"


def why_no_rehearsal() -> str | None:
    """What keeps MindSpore's Ascend compiler from running here with no card, if anything does."""
    if not is_linux():
        return "rehearse and compile need Linux, where MindSpore includes its Ascend compiler."
    if reason := why_no_partitioner():
        return reason
    if not has_mindspore(REHEARSAL_MINDSPORE):
        found = installed("mindspore") or "none"
        return (
            f"rehearse and compile need MindSpore {REHEARSAL_MINDSPORE}, and this environment has {found}. "
            "They need no card and no CANN, so they can run in a second environment, or on any Linux machine."
        )
    return None


def rehearsal_notes() -> list[str]:
    """What the reader of a rehearsal or a compile should know about this MindSpore."""
    if has_mindspore("==2.11.*"):
        return [f"mindllm is untried with MindSpore {installed('mindspore')}; if a result looks wrong, try 2.10."]
    return []


def peak_memory() -> int:
    """The most bytes that this process has held."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def allow_open_files() -> None:
    """Raise the limit on open files, often 1,024, as far as the system lets us."""
    if sys.platform != "win32":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def free_port() -> int:
    """On the loopback address."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
