"""The verdict on a job of two nodes of two ranks, on a clock of the test's own."""

from dataclasses import replace

import pytest

from mindllm.heartbeat import Heartbeat
from mindllm.launch import Cluster
from mindllm.launch.monitor import Monitor, NodeReport, Outcome

STEPPING = Heartbeat(count=1, step=7, phase="computing", is_timed=True, timeout=300)


class Job:
    def __init__(self, has_trained=False):
        self.now = 0
        self.monitor = Monitor(Cluster(4, nodes=2), has_trained, 600, lambda: self.now)

    def report(self, node, beats=(STEPPING, STEPPING), **fields):
        heartbeats = dict(enumerate(beats, 2 * node))
        self.monitor.hear(NodeReport(node=node, heartbeats=heartbeats, **{"may_restart": True} | fields))
        return self

    def wait(self, seconds, are_heard=True):
        for _ in range(seconds):
            self.now += 1
            for report in self.monitor.reports.values() if are_heard else ():
                self.monitor.hear(report)
            if verdict := self.monitor.verdict():
                return verdict


def test_a_hang_names_the_rank_that_is_behind_and_where_each_stood():
    job = Job().report(0).report(1, [replace(STEPPING, phase="reading data"), STEPPING])
    assert job.wait(200) is None
    job.report(0, [replace(STEPPING, count=2), STEPPING])
    assert job.wait(300) is None and (verdict := job.wait(1)).restarts
    assert verdict.outcome.cause.endswith(
        "The others wait for rank 2. Where each stood: rank 2 reading data at step 7; ranks 0-1, 3 computing at step 7."
    )


def test_a_rank_that_may_take_long_excuses_only_those_ahead_of_it():
    saving = replace(STEPPING, step=6, phase="saving", is_timed=False)
    job = Job().report(0, [saving, STEPPING]).report(1)
    assert job.wait(5000) is None
    assert "wait for rank 3" in job.report(1, [STEPPING, replace(STEPPING, step=6)]).wait(301).outcome.cause


def test_a_job_that_was_suspended_whole_has_not_hung():
    job = Job().report(0).report(1)
    job.now += 5000
    assert job.wait(10) is None


def test_the_ranks_of_a_silent_node_are_not_blamed():
    job = Job().report(0).report(1)
    assert job.wait(400, are_heard=False) is None
    job.monitor.lose(1, "it is silent")
    assert job.wait(1).outcome.cause.startswith("node 1, with ranks 2-3, was lost first: it is silent.")


def test_a_stopped_rank_is_named_unless_it_goes_on():
    job = Job().report(0).report(1, suspended=["3"])
    assert job.wait(15) is None and job.report(1).wait(15) is None
    assert job.report(1, suspended=["3"]).wait(22).outcome.cause.startswith("rank 3 has been stopped by a signal")


def test_the_first_failure_is_the_cause():
    job = Job().report(1, outcome=Outcome(kind="failed", cause="rank 3"))
    job.report(0, outcome=Outcome(kind="failed", cause="rank 0")).monitor.lose(1, "gone")
    assert job.wait(1).outcome.cause.startswith("rank 3")


def test_a_node_that_never_joins_ends_the_job():
    verdict = Job().report(0, []).wait(601)
    assert verdict.outcome.cause.startswith("node 1 did not join within 600 s") and not verdict.restarts


@pytest.mark.parametrize(
    ("has_trained", "beats", "fields", "restarts"),
    [
        (False, [], {"outcome": {"exit_code": 137}}, True),
        (False, [], {"outcome": {"exit_code": 2}}, False),
        (True, [STEPPING], {"outcome": {"exit_code": 2}}, False),
        (True, [], {"outcome": {"exit_code": 2}}, True),
        (True, [replace(STEPPING, is_unrecoverable=True)], {"outcome": {}}, False),
        (True, [STEPPING], {"outcome": {}, "may_restart": False}, False),
    ],
    ids=["a kill", "a mistake", "a bad record", "a start that passed before", "divergence", "no restart left"],
)
def test_what_is_tried_again(has_trained, beats, fields, restarts):
    fields = fields | {"outcome": Outcome(kind="failed", **fields["outcome"])}
    assert Job(has_trained).report(0, []).report(1, beats, **fields).wait(1).restarts == restarts
