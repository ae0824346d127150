"""Decides, from what every node reports, when a job has ended, whose fault that is, and whether it starts again."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from pydantic import Field

from mindllm.errors import listed
from mindllm.heartbeat import LEAST_TIMEOUT, Heartbeat
from mindllm.launch.cluster import Cluster
from mindllm.storage.parsing import Fields

SCHEDULER = "scheduler"
SUSPENDED_SECONDS = 20.0  # sooner than MindSpore's scheduler gives a silent rank up, which would hide the cause
_MISTAKE = 2  # the exit code of a UserError


class Outcome(Fields):
    """Of one node's workers, or of the whole job."""

    kind: Literal["finished", "stopped", "interrupted", "failed"]  # The last two end the other nodes at once.
    exit_code: int = 1
    cause: str = ""
    evidence: str = ""  # the end of a log
    is_unrecoverable: bool = False


class NodeReport(Fields):
    node: int
    may_restart: bool
    heartbeats: dict[int, Heartbeat] = Field(default_factory=dict)
    suspended: list[str] = Field(default_factory=list)  # the processes that a signal has stopped
    outcome: Outcome | None = None

    @property
    def timeout(self) -> float:
        return max((beat.timeout for beat in self.heartbeats.values()), default=LEAST_TIMEOUT)


class Verdict(Fields):
    outcome: Outcome
    restarts: bool
    has_trained: bool  # This attempt came as far as a step.


class Monitor:
    """For one attempt. `has_trained` says that an earlier one came as far as a step."""

    def __init__(
        self, cluster: Cluster, has_trained: bool, join_seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._cluster, self._had_trained, self._join_seconds, self._clock = cluster, has_trained, join_seconds, clock
        self.reports: dict[int, NodeReport] = {}
        self._failure: Outcome | None = None
        self._has_trained, self._looked, self._age, self._moved = False, clock(), 0.0, 0.0
        self._suspended_since: dict[str, float] = {}
        self._heard: dict[int, float] = {}

    def hear(self, report: NodeReport) -> None:
        if report.node not in self.reports or report.heartbeats != self.reports[report.node].heartbeats:
            self._moved = self._age
        self.reports[report.node], self._heard[report.node] = report, self._age
        self._has_trained |= any(beat.step for beat in report.heartbeats.values())
        if report.outcome and report.outcome.kind in ("interrupted", "failed"):
            self._failure = self._failure or report.outcome

    def lose(self, node: int, how: str) -> None:
        self._failure = self._failure or lost(self._cluster, node, how)

    def verdict(self) -> Verdict | None:
        # A batch system may suspend a whole job, this process with it. That time does not count.
        before, self._looked = self._looked, self._clock()
        self._age += min(self._looked - before, 1.0)
        if not (outcome := self._failure or self._ending() or self._absence() or self._suspension() or self._hang()):
            return None
        if outcome.kind == "failed":
            outcome = outcome.model_copy(update={"cause": outcome.cause + standings(self._heartbeats)})
        # The config is as it was, so what is refused only now is a passing matter, such as a full disk.
        is_mistake = outcome.exit_code == _MISTAKE and (self._has_trained or not self._had_trained)
        is_lasting = outcome.is_unrecoverable or any(beat.is_unrecoverable for beat in self._heartbeats.values())
        may_pass = outcome.kind != "finished" and not (is_lasting or is_mistake)
        restarts = may_pass and all(report.may_restart for report in self.reports.values())
        return Verdict(outcome=outcome, restarts=restarts, has_trained=self._has_trained)

    @property
    def _heartbeats(self) -> dict[int, Heartbeat]:
        return {rank: beat for report in self.reports.values() for rank, beat in report.heartbeats.items()}

    @property
    def _timeout(self) -> float:
        return max((report.timeout for report in self.reports.values()), default=LEAST_TIMEOUT)

    def _ending(self) -> Outcome | None:
        outcomes = [report.outcome for report in self.reports.values() if report.outcome]
        return max(outcomes, key=lambda each: each.exit_code) if len(outcomes) == self._cluster.nodes else None

    def _absence(self) -> Outcome | None:
        absent = [node for node in range(self._cluster.nodes) if node not in self.reports]
        if not absent or self._age <= self._join_seconds:
            return None
        cause = f"node {listed(absent)} did not join within {self._join_seconds:.0f} s. Start the same command there."
        return Outcome(kind="failed", cause=cause, is_unrecoverable=True)

    def _suspension(self) -> Outcome | None:
        names = (name for report in self.reports.values() for name in report.suspended)
        self._suspended_since = {name: self._suspended_since.get(name, self._age) for name in names}
        for name, since in self._suspended_since.items():
            if (seconds := self._age - since) > min(SUSPENDED_SECONDS, self._timeout):
                return Outcome(kind="failed", cause=f"{who(name)} has been stopped by a signal for {seconds:.0f} s.")
        return None

    def _hang(self) -> Outcome | None:
        """The others wait for those that are furthest behind. So a rank that may take long excuses the ones ahead."""
        beats = self._heartbeats
        if self._age - self._moved <= self._timeout or len(beats) < self._cluster.workers:
            return None
        if self._suspended_since or self._age - min(self._heard.values()) > self._timeout / 2:  # a likelier cause
            return None
        least = min(beat.progress for beat in beats.values())
        behind = [rank for rank, beat in beats.items() if beat.progress == least]
        if not all(beats[rank].is_timed for rank in behind):
            return None
        culprit = (
            "No rank is behind the others" if len(behind) == len(beats) else f"The others wait for {_ranks(behind)}"
        )
        cause = f"the job has hung: no rank has moved for {self._timeout:.0f} s (see train.hang_timeout). {culprit}."
        return Outcome(kind="failed", cause=cause)


def who(name: str) -> str:
    return "the scheduler" if name == SCHEDULER else f"rank {name}"


def lost(cluster: Cluster, node: int, how: str) -> Outcome:
    return Outcome(kind="failed", cause=f"node {node}, with {_ranks(cluster.ranks_of(node))}, was lost first: {how}.")


def standings(heartbeats: Mapping[int, Heartbeat]) -> str:
    places = defaultdict(list)
    for rank, beat in sorted(heartbeats.items(), key=lambda item: (item[1].progress, item[0])):
        places[str(beat)].append(rank)
    told = "; ".join(f"{_ranks(ranks)} {place}" for place, ranks in places.items())
    return told and f" Where each stood: {told}."


def _ranks(ranks: Iterable[int]) -> str:
    """Such as `ranks 0-6, 9`."""
    ordered = sorted(ranks)
    runs = ([rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda at: at[1] - at[0]))
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"rank{'s' * (len(ordered) > 1)} {listed(spans)}"
