"""The environment in which a process finds virtual cards where it looks for CANN."""

import os
import platform
import secrets
import sys
from pathlib import Path

from mindllm import host
from mindllm.planning.chips import Chip
from mindllm.virtual.libraries import ALONE, PRELOAD, PYTHON_PACKAGES, cann_folder

_TRIED_MINDSPORE = ">=2.7,<2.11"
_LARGEST_COUNTED = 2**20  # bytes: enough for a step's counters, conditions and samples' ends


def why_untried() -> str | None:
    """What would make a failure on virtual cards say nothing of the job, if anything would."""
    if platform.machine() != "x86_64":
        return f"virtual cards are untried on {platform.machine()}"
    if not host.has_mindspore(_TRIED_MINDSPORE):
        return f"virtual cards are untried with MindSpore {host.installed('mindspore')}"
    return None


def environment(
    chip: Chip,
    cards: int,
    *,
    trace: Path | None = None,
    computes: bool = True,
    alone: bool = False,
    checks: bool = True,
) -> dict[str, str]:
    """The variables to add. All processes that inherit them share one machine.

    Each rank's calls are appended to `trace`/rank_N.jsonl. Cards that do not compute take the same launches and
    allocations, and leave their memory untouched, so that a model of any size fits this host. With no `checks`, they
    also take kernels that they have no model of. A card that is `alone` stands in for the peers of its one rank.
    """
    cann = cann_folder()
    own = {
        "SOC": chip.soc_name,
        "FIRST_GENERATION": "1" * chip.first_generation,
        "MIB": chip.runtime_mib,
        "CARDS": cards,
        "TRACE": trace.absolute() if trace else "",
        "LARGEST": "" if computes else _LARGEST_COUNTED,
        "ALONE": "1" * alone,
        "CHECKS": "1" * checks,
        "SOCKET": f"mindllm-virtual-{secrets.token_hex(16)}",
        "PYTHON": sys.executable,
        "ROOT": Path(__file__).absolute().parents[2],
    }
    first = {
        "PATH": Path(sys.executable).parent,  # The libraries are built for this Python's MindSpore.
        "LD_LIBRARY_PATH": cann / "lib64",
        # By name, as this variable takes no path with a space.
        "LD_PRELOAD": f"{PRELOAD}:{ALONE}" if alone else PRELOAD,
        "PYTHONPATH": cann / PYTHON_PACKAGES,
    }
    variables = {f"MINDLLM_VIRTUAL_{name}": str(value) for name, value in own.items()}
    variables |= {name: os.pathsep.join(filter(None, [str(path), os.getenv(name)])) for name, path in first.items()}
    # Before 2.8, MindSpore looks for a second folder by editing this path. The root satisfies it.
    operators = os.sep if host.has_mindspore("<2.8") else str(cann / "opp")
    return variables | {"ASCEND_HOME_PATH": str(cann), "ASCEND_OPP_PATH": operators}
