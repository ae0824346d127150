"""This node's processes in one attempt at a job: starting them through msrun, looking at them, and ending them.

msrun's own `--join` loses exit codes, cannot tell which rank failed first, kills the workers outright on Ctrl-C and
can wait hours for its scheduler. So msrun only starts the processes, and this one adopts them when it exits.
"""

import ctypes
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from mindllm import console
from mindllm.errors import RunError
from mindllm.heartbeat import Attempt, Heartbeat
from mindllm.launch.cluster import Cluster
from mindllm.launch.monitor import SCHEDULER, NodeReport, Outcome, who
from mindllm.training.signals import SAVED, STOP_SIGNALS, handling_stops

logger = logging.getLogger(__name__)

CLUSTER_TIMEOUT = 7200
POLL_SECONDS = 0.05
_HERE = Path(__file__).resolve().parent
_START_SECONDS = 60
_TAIL_LINES = 40
_PR_SET_CHILD_SUBREAPER = 36
_NOISE = "Event base dispatch success"  # MindSpore logs this at exit, whatever its log level.
_STOPPED = (128 + signal.SIGINT, 128 + signal.SIGTERM)  # Ranks that stop on request do so together, after saving.
_WERE_STOPPED = "the workers were stopped by a signal."
_INTERRUPTED = Outcome(kind="interrupted", exit_code=128 + signal.SIGTERM, cause=_WERE_STOPPED)
_SENDERS = {
    -signal.SIGTERM: " MindSpore sends that signal to a rank that has lost a peer or the scheduler.",
    -9: " The kernel sends that signal when the host runs out of memory.",  # Windows has no name for SIGKILL.
}


class Workers(ExitStack):
    """When its block ends, none of them is left."""

    def __init__(self, cluster: Cluster, attempt: Attempt, log_dir: Path) -> None:
        super().__init__()
        self._cluster, self._attempt, self._log_dir = cluster, attempt, log_dir
        self._pid_dir = Path(attempt.folder, "roll")
        self._running: dict[str, int] = {}  # process ids, by name
        self._ended: dict[str, Outcome] = {}
        self._heartbeats: dict[int, Heartbeat] = {}
        self._outcome: Outcome | None = None
        self._shown: Iterator[str] = iter(())
        self.asked_to_stop = threading.Event()

    def start(self, arguments: Sequence[str]) -> None:
        """Runs `python ARGUMENTS` as each rank. A failure to is reported like any other."""
        self.enter_context(_adopting_orphans())
        self.callback(self._kill_all)
        self.enter_context(_forwarding_signals(self._running, self.asked_to_stop))
        try:
            with console.phase(f"Starting {len(self._cluster.local_ranks)} workers, with logs in {self._log_dir}"):
                self._pid_dir.mkdir(parents=True)
                self._run_msrun(arguments)
                self._wait_for_pids()
            first = log_of(self._log_dir, str(self._cluster.local_ranks[0]))
            self._shown = self.enter_context(first.open(encoding="utf-8", errors="replace"))
        except (OSError, RunError) as error:
            self._outcome = Outcome(kind="failed", cause=str(error))
        if self.asked_to_stop.is_set():
            self._outcome = _INTERRUPTED

    def report(self, may_restart: bool) -> NodeReport:
        """Also shows what the node's first rank has added to its log."""
        statuses = {name: _exit_status(pid) for name, pid in self._running.items()}
        for name, pid in self._running.items():
            if name != SCHEDULER and (heartbeat := self._attempt.heartbeat(pid)):
                self._heartbeats[int(name)] = heartbeat
        ended = {name: status for name, status in statuses.items() if status is not None}
        # Of those that ended since the last look, one that was killed outright did not follow from the others.
        for name, status in sorted(ended.items(), key=lambda item: item[1] >= 0 or item[1] == -signal.SIGTERM):
            self._note(name, status)
            _kill([self._running.pop(name)])
        if not (self._outcome or self._running.keys() - {SCHEDULER}):
            self._outcome = max(self._ended.values(), key=lambda each: (each.kind == "failed", each.exit_code))
        with suppress(OSError):  # A network disk's hiccup must not end the job.
            for line in self._shown:
                if _NOISE not in line:
                    console.write(line.rstrip("\n"))
        return NodeReport(
            node=self._cluster.node_rank,
            may_restart=may_restart and not self.asked_to_stop.is_set(),
            heartbeats=dict(self._heartbeats),
            suspended=[n for n, pid in self._running.items() if psutil.Process(pid).status() == psutil.STATUS_STOPPED],
            outcome=self._outcome,
        )

    def _note(self, name: str, status: int) -> None:
        log, is_asked = log_of(self._log_dir, name), self.asked_to_stop.is_set()
        if not status:
            self._ended[name] = Outcome(kind="finished", exit_code=0)
        elif status in _STOPPED and SAVED in _log_tail(log):  # The request may have gone to a rank, or another node.
            self._ended[name] = Outcome(kind="stopped", exit_code=status, cause=_WERE_STOPPED)
        elif status in _STOPPED and is_asked:  # The others may still be saving.
            self._ended[name] = failure(name, status, log)
        elif status == -signal.SIGTERM and is_asked:  # before its first step, with nothing to save
            self._outcome = self._outcome or _INTERRUPTED
        else:
            self._outcome = self._outcome or failure(name, status, log)

    def _run_msrun(self, arguments: Sequence[str]) -> None:
        msrun = [sys.executable, "-c", "from mindspore.parallel.cluster.run import main; main()"]
        msrun += [*self._cluster.msrun_flags(), f"--log_dir={self._log_dir}", f"--cluster_time_out={CLUSTER_TIMEOUT}"]
        worker = ["python3", "-I", str(_HERE / "worker.py"), str(os.getpid()), str(self._cluster.node_rank)]
        log = self._log_dir / f"msrun_{self._cluster.node_rank}.log"
        with log.open("wb") as file:
            status = subprocess.call(
                [*msrun, *worker, str(self._pid_dir), sys.executable, *arguments],
                env=environment() | self._attempt.environment(),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,  # Ctrl-C must not reach the scheduler while the workers save.
            )
        if status:
            raise RunError(f"msrun could not start the workers. The end of {log}:\n{_log_tail(log)}")

    def _wait_for_pids(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while missing := [name for name in names(self._cluster) if name not in self._running]:
            if time.monotonic() > deadline:
                log = log_of(self._log_dir, missing[0])
                raise RunError(f"A process did not start within {_START_SECONDS} s. See {log}.")
            time.sleep(POLL_SECONDS)
            self._read_pids()

    def _read_pids(self) -> None:
        for entry in list(self._pid_dir.glob("*")):
            self._running[entry.stem] = int(entry.suffix[1:])
            entry.rmdir()

    def _kill_all(self) -> None:
        self._read_pids()  # msrun may have failed halfway.
        _kill(list(self._running.values()))
        shutil.rmtree(self._attempt.folder, ignore_errors=True)


def names(cluster: Cluster) -> list[str]:
    return [*map(str, cluster.local_ranks), *([SCHEDULER] if cluster.node_rank == 0 else [])]


def failure(name: str, status: int, log: Path) -> Outcome:
    how = f"exit code {status}" if status > 0 else f"signal {-status} ({signal.strsignal(-status)})"
    return Outcome(
        kind="failed",
        exit_code=status if status > 0 else 128 - status,
        cause=f"{who(name)} ended first, with {how}.{_SENDERS.get(status, '')}",
        evidence=f" The end of {log}:\n{_log_tail(log)}",
    )


def environment() -> dict[str, str]:
    """For a child that is to find this interpreter and this mindllm, installed or not."""
    return os.environ | {
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]),
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_HERE.parents[1])])),
        "PYTHONUNBUFFERED": "1",
    }


def log_of(log_dir: Path, name: str) -> Path:
    return log_dir / ("scheduler.log" if name == SCHEDULER else f"worker_{name}.log")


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
    for pid in pids:  # Their children have been adopted too.
        with suppress(ChildProcessError):
            while os.waitpid(-pid, os.WNOHANG)[0]:
                pass


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


@contextmanager
def _forwarding_signals(running: dict[str, int], asked: threading.Event) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM asks the workers to save and stop. A second ends them at once."""

    def ask_to_stop(*_: object) -> None:
        asked.set()
        logger.warning("Asking the workers to stop after this step. Interrupt again to kill them.")
        for number in STOP_SIGNALS:
            signal.signal(number, signal.default_int_handler)
        for name, pid in running.items():
            if name != SCHEDULER:
                os.kill(pid, signal.SIGTERM)

    with handling_stops(ask_to_stop):
        yield


def _log_tail(log: Path) -> str:
    """The last traceback of a log, whole, or else its last lines."""
    try:
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - 65536, 0))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError as error:
        return f"It cannot be read: {error.strerror}."
    starts = [index for index, line in enumerate(lines) if line.startswith("Traceback")]
    return "\n".join(lines[starts[-1] :] if starts else lines[-_TAIL_LINES:])
