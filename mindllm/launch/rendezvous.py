"""How the launchers of a job's nodes meet and keep in touch: a line of JSON each way, twice a second.

Node 0 listens on the master port, and decides for all. It gives each attempt's scheduler a new port, so that no worker
of an earlier attempt can join a later one.
"""

import math
import select
import socket
import threading
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

import tenacity

from mindllm import console
from mindllm.errors import RunError, UserError
from mindllm.heartbeat import LEAST_TIMEOUT
from mindllm.launch.cluster import Cluster
from mindllm.launch.monitor import Monitor, NodeReport, Outcome, Verdict, lost, standings
from mindllm.storage.parsing import Fields

_REPORT_SECONDS, _FAREWELL_SECONDS, _ANSWER_SECONDS = 0.5, 5.0, 10.0
_MAX_LINE_BYTES = 1 << 20
_NO_VERDICT = b"\n"


class Plan(Fields):
    """What node 0 says of an attempt."""

    workers: int
    nodes: int
    scheduler_port: int


class Master:
    """Node 0's side of one attempt. Alone, it opens no port."""

    def __init__(self, cluster: Cluster, has_trained: bool, join_seconds: float) -> None:
        self._monitor, self._changed = Monitor(cluster, has_trained, join_seconds), threading.Condition()
        self._verdict: Verdict | None = None
        self._connected: set[int] = set()
        self._server, port = None, cluster.master_port
        if cluster.nodes > 1:
            self._server = self._listen(cluster)
            with socket.create_server((cluster.master_addr, 0), family=self._server.address_family) as free:
                port = free.getsockname()[1]
        self.plan = Plan(workers=cluster.workers, nodes=cluster.nodes, scheduler_port=port)
        if self._server:
            threading.Thread(target=self._server.serve_forever, args=(0.05,), name="master", daemon=True).start()

    def exchange(self, report: NodeReport) -> Verdict | None:
        with self._changed:
            self._monitor.hear(report)
            self._verdict = self._verdict or self._monitor.verdict()
            return self._verdict

    def close(self) -> None:
        """Once the other nodes have the verdict."""
        interrupted = Outcome(kind="failed", cause="the launcher of node 0 was interrupted.")
        with self._changed:
            self._verdict = self._verdict or Verdict(outcome=interrupted, restarts=False, has_trained=False)
            self._changed.wait_for(lambda: not self._connected, _FAREWELL_SECONDS)
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def _listen(self, cluster: Cluster) -> ThreadingTCPServer:
        serve = self._serve

        class Handler(StreamRequestHandler):
            timeout = LEAST_TIMEOUT

            def handle(self) -> None:
                serve(self)

        class Server(ThreadingTCPServer):
            address_family = cluster.master_family
            allow_reuse_address, daemon_threads, request_queue_size = True, True, socket.SOMAXCONN

        try:
            return Server((cluster.master_addr, cluster.master_port), Handler)
        except OSError as error:
            raise RunError(
                f"Cannot listen on {cluster.master_addr}:{cluster.master_port}: {error.strerror}."
            ) from error

    def _serve(self, line: StreamRequestHandler) -> None:
        """A launcher that comes too late for this attempt, or whose place is taken, is turned away and tries again."""
        node = None
        try:
            report = NodeReport.model_validate_json(line.rfile.readline(_MAX_LINE_BYTES))
            with self._changed:
                if self._verdict or report.node in {0, *self._monitor.reports, *self._connected}:
                    return
                self._connected.add(node := report.node)
            line.wfile.write(_encoded(self.plan))
            while True:
                _await_line(line.connection, report.timeout)
                report = NodeReport.model_validate_json(line.rfile.readline(_MAX_LINE_BYTES))
                with self._changed:
                    self._monitor.hear(report)
                    verdict = self._verdict
                line.wfile.write(_encoded(verdict) if verdict else _NO_VERDICT)
                if verdict:
                    return
        except (OSError, ValueError) as error:
            with self._changed:
                if node is not None and node in self._monitor.reports:
                    self._monitor.lose(node, _how_lost(error))
        finally:
            with self._changed:
                self._connected -= {node}
                self._changed.notify_all()


class Member:
    """Another node's side of one attempt. A thread reports for it, as starting the workers takes a while."""

    def __init__(self, cluster: Cluster, report: NodeReport, join_seconds: float) -> None:
        self._cluster, self._report = cluster, report
        self._verdict: Verdict | None = None
        self._has_news = threading.Event()
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type((OSError, ValueError)),
            wait=tenacity.wait_fixed(_REPORT_SECONDS),
            stop=tenacity.stop_after_delay(join_seconds),
        )
        place = f"{cluster.master_addr}:{cluster.master_port}"
        try:
            with console.phase(f"Waiting for node 0 at {place}"):
                self.plan = retrying(self._join)
        except tenacity.RetryError:
            raise RunError(
                f"Node 0 at {place} did not take this node in within {join_seconds:.0f} s. See its output, and check "
                "that no other node has this --node-rank."
            ) from None
        if (self.plan.workers, self.plan.nodes) != (cluster.workers, cluster.nodes):
            self.close()
            raise UserError(
                f"Node 0 at {place} runs {self.plan.workers} workers on {self.plan.nodes} nodes, and this node "
                f"{cluster.workers} on {cluster.nodes}. Give every node the same config and --nodes."
            )
        threading.Thread(target=self._keep_reporting, name="member", daemon=True).start()

    def exchange(self, report: NodeReport) -> Verdict | None:
        is_news, self._report = report.outcome and not self._report.outcome, report
        if is_news:
            self._has_news.set()
        return self._verdict

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _join(self) -> Plan:
        self._socket = socket.create_connection((self._cluster.master_addr, self._cluster.master_port), _ANSWER_SECONDS)
        self._answers = self._socket.makefile("rb")
        try:
            return Plan.model_validate_json(self._ask())
        except (OSError, ValueError):
            self.close()
            raise

    def _ask(self) -> bytes:
        self._socket.sendall(_encoded(self._report))
        _await_line(self._socket, self._report.timeout)
        return self._answers.readline(_MAX_LINE_BYTES)

    def _keep_reporting(self) -> None:
        try:
            while (answer := self._ask()) == _NO_VERDICT:
                self._has_news.wait(_REPORT_SECONDS)
                self._has_news.clear()
            self._verdict = Verdict.model_validate_json(answer)
        except (OSError, ValueError) as error:
            report, outcome = self._report, lost(self._cluster, 0, _how_lost(error))
            self._verdict = Verdict(
                outcome=outcome.model_copy(update={"cause": outcome.cause + standings(report.heartbeats)}),
                restarts=report.may_restart,
                has_trained=any(beat.step for beat in report.heartbeats.values()),
            )


def _encoded(message: Fields) -> bytes:
    return message.model_dump_json().encode() + b"\n"


def _await_line(line: socket.socket, seconds: float) -> None:
    """A second at a time, so that it does not count if a batch system suspends the whole job."""
    (poll := select.poll()).register(line, select.POLLIN)
    count = math.ceil(max(seconds, _ANSWER_SECONDS))
    if not any(poll.poll(1000) for _ in range(count)):
        raise TimeoutError(f"it has been silent for {count} s")


def _how_lost(error: Exception) -> str:
    return str(error) if isinstance(error, TimeoutError) else "its launcher has gone"
