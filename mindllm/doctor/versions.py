"""Whether Python, NumPy, MindSpore, CANN and the driver fit together. Nothing is imported, so a broken one is named."""

import os
import platform
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from mindllm.doctor.finding import Finding
from mindllm.host import SUPPORTED_MINDSPORE, fits, installed, why_no_rehearsal

REQUIRED = {"python": ">=3.10,<3.13", "numpy": "<2", "mindspore": SUPPORTED_MINDSPORE}
_DRIVER_INFO = Path("/usr/local/Ascend/driver/version.info")


def check_versions(cards: int) -> Iterator[Finding]:
    for name, required in REQUIRED.items():
        found = platform.python_version() if name == "python" else installed(name)
        detail = f"found {found or 'none'}; mindllm requires {required}"
        yield Finding.judged(name, found is not None and fits(found, required), detail, found=found)
    if mindspore := installed("mindspore"):
        if reason := why_no_rehearsal():
            yield Finding("rehearsal", "note", reason)
        yield _cann(mindspore, cards)
        yield from _mindformers(mindspore)
    if cards:
        yield Finding("driver", "note", f"found {_version_in(_DRIVER_INFO) or f'no version in {_DRIVER_INFO}'}")


def _cann(mindspore: str, cards: int) -> Finding:
    home = os.environ.get("ASCEND_HOME_PATH")
    if not home and cards:
        return Finding("CANN", "FAILED", "this machine has cards, but ASCEND_HOME_PATH is not set; source set_env.sh")
    if not home:
        return Finding("CANN", "skipped", "not set up, and only a card needs it")
    info = Path(home, "compiler", "version.info")
    found, accepted = _version_in(info), accepted_cann()
    if not found or not accepted:
        return Finding("CANN", "skipped", f"found {found}; MindSpore names no version" if found else f"{info} has none")
    detail = f"found {found}; MindSpore {mindspore} requires {' or '.join(accepted)}"
    return Finding.judged("CANN", ".".join(found.split(".")[:2]) in accepted, detail, found=found)


def accepted_cann() -> list[str]:
    """The CANN releases that the installed MindSpore lists for itself, where it would only warn about another."""
    source = _text(Path(str(metadata.distribution("mindspore").locate_file("mindspore/run_check/_check_version.py"))))
    listed = re.search(r"class AscendEnvChecker.*?self\.version = \[(.*?)\]", source, re.DOTALL)
    return re.findall(r"\d+\.\d+", listed[1]) if listed else []


def _mindformers(mindspore: str) -> Iterator[Finding]:
    """Each MindFormers release is made for one MindSpore. Training does not use it, so a mismatch is a note."""
    if version := installed("mindformers"):
        for requirement in map(Requirement, metadata.requires("mindformers") or []):
            if requirement.name == "mindspore" and not fits(mindspore, str(requirement.specifier)):
                yield Finding("mindformers", "note", f"{version} requires {requirement}; found {mindspore}")


def _version_in(path: Path) -> str | None:
    line = re.search(r"^Version=(\S+)", _text(path), re.MULTILINE)
    return line[1] if line else None


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
