"""Runs this node's workers to the end of their job, and starts them again after a fault."""

import itertools
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from pathlib import Path

from mindllm import host, storage
from mindllm.errors import RunError, UserError
from mindllm.heartbeat import Attempt
from mindllm.launch.cluster import Cluster
from mindllm.launch.monitor import NodeReport, Outcome, Verdict
from mindllm.launch.processes import CLUSTER_TIMEOUT, POLL_SECONDS, Workers, environment, failure, log_of, names
from mindllm.launch.rendezvous import Master, Member

logger = logging.getLogger(__name__)

REJOIN_SECONDS = 600.0  # for a lost node to come back
_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 5.0, 60.0  # after starts that failed before a step, doubling


class WorkerFailed(RunError):
    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.cause + outcome.evidence)
        self.exit_code = outcome.exit_code


class WorkersStopped(RunError):
    def __init__(self, outcome: Outcome) -> None:
        super().__init__(f"{outcome.cause} Run the same command to continue.")
        self.exit_code = outcome.exit_code


def check_host() -> None:
    if not host.is_linux():
        raise UserError("Launching workers needs Linux, as msrun does. Here, `mindllm train` runs in one process.")
    host.require_mindspore()


def _owning(log_dir: Path, node_rank: int) -> AbstractContextManager[bool]:
    """msrun empties the logs before any worker could find that another job has the folder."""
    refusal = f"Another job is running with its logs in {log_dir}. Stop it, or choose another folder."
    return storage.exclusive_lock(log_dir / f".launcher_{node_rank}.lock", lambda: refusal)


def run_workers(cluster: Cluster, arguments: Sequence[str], log_dir: Path, max_restarts: int = 0) -> None:
    """Run `python ARGUMENTS` as each of this node's ranks. When this returns or raises, none of them is left."""
    check_host()
    launched, has_trained, false_starts = time.time(), False, 0
    with _owning(log_dir, cluster.node_rank), tempfile.TemporaryDirectory(prefix="mindllm-") as folder:
        for restarts in itertools.count():
            attempt = Attempt(f"{folder}/{restarts}", launched, restarts, has_trained)
            verdict = _run_once(cluster, arguments, log_dir, attempt, may_restart=restarts < max_restarts)
            if (outcome := verdict.outcome).kind == "finished":
                return
            if not verdict.restarts:
                raise WorkerFailed(outcome) if outcome.kind == "failed" else WorkersStopped(outcome)
            has_trained |= verdict.has_trained
            logger.warning("%s%s\nRestart %d of %d.", outcome.cause, outcome.evidence, restarts + 1, max_restarts)
            _keep_logs(cluster, log_dir, restarts + 1)
            if false_starts := 0 if verdict.has_trained else false_starts + 1:
                time.sleep(min(_PAUSE_SECONDS * 2 ** min(false_starts - 1, 10), _MAX_PAUSE_SECONDS))


def run_alone(arguments: Sequence[str], log_dir: Path) -> None:
    """As `run_workers`, for a job of one rank, which needs no msrun."""
    log_dir.mkdir(parents=True, exist_ok=True)
    with (log := log_of(log_dir, "0")).open("wb") as file:
        status = subprocess.call([sys.executable, *arguments], stdout=file, stderr=file, env=environment())
    if status:
        raise WorkerFailed(failure("0", status, log))


def _run_once(
    cluster: Cluster, arguments: Sequence[str], log_dir: Path, attempt: Attempt, may_restart: bool
) -> Verdict:
    patience = REJOIN_SECONDS if attempt.restarts else CLUSTER_TIMEOUT
    report = NodeReport(node=cluster.node_rank, may_restart=may_restart)
    peers = Member(cluster, report, patience) if cluster.node_rank else Master(cluster, attempt.has_trained, patience)
    with closing(peers), Workers(replace(cluster, master_port=peers.plan.scheduler_port), attempt, log_dir) as workers:
        workers.start(arguments)
        while not (verdict := peers.exchange(workers.report(may_restart))):
            time.sleep(POLL_SECONDS)
    return verdict.model_copy(update={"restarts": False}) if workers.asked_to_stop.is_set() else verdict


def _keep_logs(cluster: Cluster, log_dir: Path, number: int) -> None:
    for log in (log_of(log_dir, name) for name in names(cluster)):
        with suppress(OSError):
            log.replace(log.with_suffix(f".attempt_{number}.log"))
