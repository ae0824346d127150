"""Whether Python, NumPy, MindSpore, CANN and the driver fit together. Nothing is imported, so a broken one is named."""

import os
import platform
import re
from collections.abc import Iterator
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from packaging.requirements import Requirement

from mindllm.host import SUPPORTED_MINDSPORE, fits, installed, rehearsal_notes, why_no_partitioner, why_no_rehearsal
from mindllm.result import Finding

REQUIRED = {"python": ">=3.10,<3.13", "numpy": "<2", "mindspore": SUPPORTED_MINDSPORE}
_DRIVER_INFO = Path("/usr/local/Ascend/driver/version.info")


def check_versions(cards: int) -> Iterator[Finding]:
    for name, required in REQUIRED.items():
        found = platform.python_version() if name == "python" else installed(name)
        detail = f"found {found or 'none'}; mindllm requires {required}"
        yield Finding.judged(name, found is not None and fits(found, required), detail, found=found)
    if mindspore := installed("mindspore"):
        if reason := why_no_partitioner():  # no failure, which would also stop the trial of one card
            yield Finding("partitioner", "warning", reason)
        elif reason := why_no_rehearsal():
            yield Finding("rehearsal", "note", reason)
        yield from (Finding("mindspore", "note", note) for note in rehearsal_notes())
        yield _cann(mindspore, cards)
        yield from _mindformers(mindspore)
    if cards:
        yield Finding("driver", "note", f"found {_version_in(_DRIVER_INFO) or f'no version in {_DRIVER_INFO}'}")
        yield from _cann_packages()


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


def _cann_packages() -> Iterator[Finding]:
    """Looked for on the path, as CANN's set_env.sh may put them there without pip."""
    wheels = Path(os.environ.get("ASCEND_HOME_PATH") or "$ASCEND_HOME_PATH", "lib64")
    hccl = PathFinder.find_spec("hccl")
    # MindSpore imports this module of it, which a stray folder called hccl would lack.
    if hccl and any(next(Path(folder).glob("sys_version*"), None) for folder in hccl.submodule_search_locations or ()):
        yield Finding("hccl", "ok", "found")
    else:
        cause = "not found, and MindSpore cannot connect cards without it"
        yield Finding("hccl", "FAILED", f"{cause}; pip install {wheels}/hccl-*.whl")
    for name, source in (("te", f"{wheels}/te-*.whl"), ("sympy", "sympy")):
        if (spec := PathFinder.find_spec(name)) and spec.origin:
            yield Finding(name, "ok", "found")
        else:
            cause = "not found, and CANN may need it to compile operators"
            yield Finding(name, "warning", f"{cause}; pip install {source}")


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
