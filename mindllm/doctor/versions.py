"""Whether Python, NumPy, MindSpore, CANN and the driver fit together. Nothing is imported, so a broken one is named."""

import os
import platform
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from mindllm.doctor.finding import Finding

REQUIRED = {"python": ">=3.10,<3.13", "numpy": "<2", "mindspore": ">=2.7"}
TESTED_MINDSPORE = "==2.10.*"
DRIVER_INFO = Path("/usr/local/Ascend/driver/version.info")


def check_versions(cards: int) -> Iterator[Finding]:
    for name, required in REQUIRED.items():
        found = platform.python_version() if name == "python" else _installed(name)
        yield _compare(name, found, required, "mindllm")
    if mindspore := _installed("mindspore"):
        if not _fits(mindspore, TESTED_MINDSPORE):
            yield Finding("mindspore", "note", f"mindllm is tested with {TESTED_MINDSPORE}, which `rehearse` needs")
        yield _cann(mindspore, cards)
        yield from _mindformers(mindspore)
    if cards:
        yield Finding("driver", "note", f"found {_version_in(DRIVER_INFO) or f'no version in {DRIVER_INFO}'}")


def _compare(subject: str, found: str | None, required: str, by: str) -> Finding:
    detail = f"found {found or 'none'}; {by} requires {required}"
    return Finding.judged(subject, found is not None and _fits(found, required), detail, found=found)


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
    if version := _installed("mindformers"):
        for requirement in map(Requirement, metadata.requires("mindformers") or []):
            if requirement.name == "mindspore" and not _fits(mindspore, str(requirement.specifier)):
                yield Finding("mindformers", "note", f"{version} requires {requirement}; found {mindspore}")


def _fits(version: str, required: str) -> bool:
    return SpecifierSet(required).contains(version.rstrip("+"), prereleases=True)


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _version_in(path: Path) -> str | None:
    line = re.search(r"^Version=(\S+)", _text(path), re.MULTILINE)
    return line[1] if line else None


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
