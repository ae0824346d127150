"""With no card: proving and costing the Ascend graphs, and running any command on virtual cards."""

import logging
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from mindllm import storage, virtual
from mindllm.api.job import ConfigSource, Job
from mindllm.errors import UserError, counted
from mindllm.planning.chips import find_chip
from mindllm.result import Result

logger = logging.getLogger(__name__)

_MOST_CARDS = 64


def rehearse(config: ConfigSource, overrides: Sequence[str] = (), *, as_is: bool = False) -> Result:
    """Replay every rank and launch on virtual cards, on a shrunken model unless `as_is`, against one device."""
    job = Job.load(config, overrides)
    arch = job.architecture()
    job.check_chip()
    from mindllm import rehearsal

    report = rehearsal.rehearse(job.config, arch, as_is=as_is)
    return Result(report.summary(), **report.as_json())


def compile_graphs(config: ConfigSource, overrides: Sequence[str] = (), *, out: str | os.PathLike[str]) -> Result:
    """Compile the full-size graphs for Ascend, save one rank's for each stage in `out`, and report their costs."""
    job = Job.load(config, overrides)
    arch = job.architecture()
    job.check_chip()
    from mindllm import rehearsal

    folder = storage.local_path(out)
    with storage.Uploader(folder):
        report = rehearsal.compile_report(job.config, arch, folder)
    return Result(report.summary(), **report.as_json())


def run_virtual(
    command: Sequence[str], *, chip: str = "910B2", cards: int = 8, trace: str | os.PathLike[str] | None = None
) -> Result:
    """Run a program and its arguments on a machine of virtual cards. `trace` receives each rank's calls."""
    status = subprocess.call(command, env=virtual_environment(command, chip, cards, trace))
    code = status if status >= 0 else 128 - status
    return Result(f"The command exited with code {code}.", passed=not code, exit_code=code, chip=chip, cards=cards)


def virtual_environment(
    command: Sequence[str], chip: str, cards: int, trace: str | os.PathLike[str] | None
) -> dict[str, str]:
    """The whole environment to run `command` in."""
    if isinstance(command, str) or not command:
        raise UserError("Give the program and each of its arguments, as in: mindllm virtual -- mindllm quickstart")
    if not 1 <= cards <= _MOST_CARDS:
        raise UserError(f"--cards: a virtual machine has 1 to {_MOST_CARDS} cards, not {cards}")
    found, folder = find_chip(chip), None if trace is None else Path(trace)
    variables = os.environ | virtual.environment(found, cards, trace=folder)
    variables.pop("ASCEND_RT_VISIBLE_DEVICES", None)  # It names real cards.
    if not shutil.which(command[0], path=variables["PATH"]):
        raise UserError(f"{command[0]}: there is no such program, or it is not executable. For a script, name python")
    if folder:
        _make_trace_folder(folder)
    logger.warning(
        "%s, on host memory: MindSpore's side is real, CANN's is a model, and no speed here is a card's.",
        counted(cards, f"virtual {found.name} card"),
    )
    if reason := virtual.why_untried():
        logger.warning("%s.", reason)
    return variables


def _make_trace_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{folder}: cannot make this folder ({error.strerror}); choose another with --trace") from error
    if any(folder.glob("rank_*.jsonl")):
        raise UserError(f"{folder} holds an earlier trace. Remove it, or choose another folder with --trace")
