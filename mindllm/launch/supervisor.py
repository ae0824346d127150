"""Starts this node's workers through msrun, and watches them to the end.

msrun's own `--join` loses exit codes, cannot tell which rank failed first, kills the workers outright on Ctrl-C and
can wait hours for its scheduler. So msrun only starts the processes, and this one adopts them when it exits.
"""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from mindllm import console, host
from mindllm.errors import RunError, UserError
from mindllm.launch.cluster import Cluster
from mindllm.training.signals import SAVED

logger = logging.getLogger(__name__)

CLUSTER_TIMEOUT = 7200
_HERE = Path(__file__).resolve().parent
_START_SECONDS = 60
_LOCK_SECONDS = 3.0  # a launcher that was just killed may take a moment to go
_POLL_SECONDS = 0.05
_TAIL_LINES = 40
_PR_SET_CHILD_SUBREAPER = 36
_SCHEDULER = "scheduler"
_NOISE = "Event base dispatch success"  # MindSpore logs this at exit, whatever its log level.
_STOPPED = (128 + signal.SIGINT, 128 + signal.SIGTERM)  # Ranks that stop on request do so together, after saving.
_SENDERS = {
    -signal.SIGTERM: " MindSpore sends that signal to a rank that has lost a peer or the scheduler.",
    -9: " The kernel sends that signal when the host runs out of memory.",  # Windows has no name for SIGKILL.
}


class WorkersStopped(RunError):
    def __init__(self, exit_code: int) -> None:
        super().__init__("the workers were stopped by a signal. Run the same command to continue.")
        self.exit_code = exit_code


class WorkerFailed(RunError):
    def __init__(self, name: str, status: int, log: Path) -> None:
        self.exit_code = status if status > 0 else 128 - status
        who = "the scheduler" if name == _SCHEDULER else f"rank {name}"
        how = f"exit code {status}" if status > 0 else f"signal {-status} ({signal.strsignal(-status)})"
        hint = _SENDERS.get(status, "")
        super().__init__(f"{who} ended first, with {how}.{hint} The end of {log}:\n{_last_words(log)}")


def check_host() -> None:
    if not host.is_linux():
        raise UserError("Launching workers needs Linux, as msrun does. Here, `mindllm train` runs in one process.")
    host.require_mindspore()


def run_workers(cluster: Cluster, arguments: Sequence[str], log_dir: Path) -> None:
    """Run `python ARGUMENTS` as each of this node's ranks. When this returns or raises, none of them is left."""
    check_host()
    log_dir.mkdir(parents=True, exist_ok=True)
    running: dict[str, int] = {}  # process ids, by rank
    with (
        _owning(log_dir, cluster.node_rank),
        _adopting_orphans(),
        tempfile.TemporaryDirectory(prefix="mindllm-") as roll,
    ):
        try:
            with console.phase(f"Starting {len(cluster.local_ranks)} workers, with logs in {log_dir}"):
                _run_msrun(cluster, arguments, log_dir, roll)
                _call_roll(cluster, Path(roll), log_dir, running)
            with _forwarding_signals(running) as asked_to_stop:
                _watch(cluster, running, log_dir, asked_to_stop)
        finally:
            _kill(list(running.values()))


def run_alone(arguments: Sequence[str], log_dir: Path) -> None:
    """As `run_workers`, for a job of one rank, which needs no msrun."""
    log_dir.mkdir(parents=True, exist_ok=True)
    with _log(log_dir, "0").open("wb") as file:
        status = subprocess.call([sys.executable, *arguments], stdout=file, stderr=file, env=_environment())
    if status:
        raise WorkerFailed("0", status, _log(log_dir, "0"))


def _environment() -> dict[str, str]:
    """For a child that is to find this interpreter and this mindllm, installed or not."""
    return os.environ | {
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]),
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_HERE.parents[1])])),
        "PYTHONUNBUFFERED": "1",
    }


def _run_msrun(cluster: Cluster, arguments: Sequence[str], log_dir: Path, roll: str) -> None:
    msrun = [sys.executable, "-c", "from mindspore.parallel.cluster.run import main; main()", *cluster.msrun_flags()]
    msrun += [f"--log_dir={log_dir}", f"--cluster_time_out={CLUSTER_TIMEOUT}"]
    worker = ["python3", "-I", str(_HERE / "worker.py"), str(os.getpid()), roll]
    log = log_dir / f"msrun_{cluster.node_rank}.log"
    with log.open("wb") as file:
        status = subprocess.call(
            [*msrun, *worker, sys.executable, *arguments],
            env=_environment(),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,  # Ctrl-C must not reach the scheduler while the workers save.
        )
    if status:
        raise RunError(f"msrun could not start the workers. The end of {log}:\n{_last_words(log)}")


def _call_roll(cluster: Cluster, roll: Path, log_dir: Path, running: dict[str, int]) -> None:
    expected = [*map(str, cluster.local_ranks), *([_SCHEDULER] if cluster.node_rank == 0 else [])]
    deadline = time.monotonic() + _START_SECONDS
    while missing := [name for name in expected if name not in running]:
        if time.monotonic() > deadline:
            raise RunError(f"A process did not start within {_START_SECONDS} s. See {_log(log_dir, missing[0])}.")
        time.sleep(_POLL_SECONDS)
        running.update({entry.stem: int(entry.suffix[1:]) for entry in roll.iterdir()})


def _watch(cluster: Cluster, running: dict[str, int], log_dir: Path, asked_to_stop: threading.Event) -> None:
    """Show the first local rank's log until every worker has ended, or one has failed."""
    stopped = 0
    unsaved: list[WorkerFailed] = []
    with _log(log_dir, str(cluster.local_ranks[0])).open(encoding="utf-8", errors="replace") as shown:
        while running.keys() - {_SCHEDULER}:
            time.sleep(_POLL_SECONDS)
            for name, pid in list(running.items()):
                if (status := _exit_status(pid)) is None:
                    continue
                if status == -signal.SIGTERM and asked_to_stop.is_set():  # before its first step, with nothing to save
                    raise WorkersStopped(128 - status)
                if status in _STOPPED and SAVED in _last_words(_log(log_dir, name)):
                    stopped = status  # The request may have gone to a rank, or to another node's launcher.
                elif status in _STOPPED and asked_to_stop.is_set():  # The others may still be saving.
                    unsaved.append(WorkerFailed(name, status, _log(log_dir, name)))
                elif status and (name != _SCHEDULER or cluster.node_rank == 0):
                    # A second node on the master's machine is given a scheduler too, which cannot take the port.
                    raise WorkerFailed(name, status, _log(log_dir, name))
                _kill([running.pop(name)])
            for line in shown:
                if _NOISE not in line:
                    console.write(line.rstrip("\n"))
    if unsaved:
        raise unsaved[0]
    if stopped:
        raise WorkersStopped(stopped)


def _exit_status(pid: int) -> int | None:
    """Negative for a signal. The process is not reaped, so its id cannot pass to another before `_kill`."""
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _kill(pids: Sequence[int]) -> None:
    """Each worker leads a process group, which holds its data loaders and compilers too."""
    for pid in pids:
        for kill in (os.killpg, os.kill):
            with suppress(ProcessLookupError):
                kill(pid, signal.SIGKILL)
    psutil.wait_procs([psutil.Process(pid) for pid in pids], timeout=20)


@contextmanager
def _owning(log_dir: Path, node_rank: int) -> Iterator[None]:
    """msrun empties the logs before any worker could find that another job has the folder."""
    lock = FileLock(log_dir / f".launcher_{node_rank}.lock", fallback_to_soft=False)
    try:
        lock.acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise UserError(
            f"Another job is running with its logs in {log_dir}. Stop it, or choose another folder."
        ) from None
    except OSError:  # This disk offers no locks, as rank 0 will say.
        pass
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


@contextmanager
def _forwarding_signals(running: dict[str, int]) -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM asks the workers to save and stop. A second ends them at once."""
    asked = threading.Event()

    def ask_to_stop(*_: object) -> None:
        asked.set()
        logger.warning("Asking the workers to stop after this step. Interrupt again to kill them.")
        for number in previous:
            signal.signal(number, signal.default_int_handler)
        for name, pid in running.items():
            if name != _SCHEDULER:
                os.kill(pid, signal.SIGTERM)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, ask_to_stop) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _log(log_dir: Path, name: str) -> Path:
    return log_dir / ("scheduler.log" if name == _SCHEDULER else f"worker_{name}.log")


def _last_words(log: Path) -> str:
    """The last traceback of a log, whole, or else its last lines."""
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - 65536, 0))
        lines = file.read().decode(errors="replace").splitlines()
    starts = [index for index, line in enumerate(lines) if line.startswith("Traceback")]
    return "\n".join(lines[starts[-1] :] if starts else lines[-_TAIL_LINES:])
