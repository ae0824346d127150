"""Where the workers of a job run, from flags and the environment, checked before any of them starts."""

import json
import os
import socket
from dataclasses import dataclass
from pathlib import Path

from mindllm.errors import UserError


def visible_cards() -> list[str] | None:
    """The cards that the user has confined this node's processes to, if so."""
    listed = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    return None if listed is None else listed.replace(",", " ").split()


@dataclass(frozen=True)
class Cluster:
    workers: int
    nodes: int = 1
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int = 8118
    rank_table: str | None = None

    @property
    def local_ranks(self) -> range:
        return self.ranks_of(self.node_rank)

    @property
    def master_family(self) -> socket.AddressFamily:
        return socket.getaddrinfo(self.master_addr, self.master_port, type=socket.SOCK_STREAM)[0][0]

    def ranks_of(self, node: int) -> range:
        count = self.workers // self.nodes
        return range(node * count, (node + 1) * count)

    @classmethod
    def resolve(
        cls,
        workers: int,
        nodes: int = 1,
        node_rank: int | None = None,
        master_addr: str | None = None,
        master_port: int | None = None,
        rank_table: str | None = None,
    ) -> "Cluster":
        """Fill in what was not given from the environment, and refuse a job that could only hang."""
        master_addr = master_addr or os.environ.get("MASTER_ADDR")
        port = str((os.environ.get("MASTER_PORT") or cls.master_port) if master_port is None else master_port)
        if nodes < 1 or workers % nodes:
            raise UserError(f"{workers} workers cannot be shared evenly by {nodes} nodes. Change --nodes.")
        if nodes > 1 and (node_rank is None or not master_addr):
            raise UserError("On several nodes, give --node-rank, and node 0's address in --master-addr or MASTER_ADDR.")
        if not 0 <= (node_rank or 0) < nodes:
            raise UserError(f"--node-rank is {node_rank}, but with --nodes {nodes} it runs from 0 to {nodes - 1}.")
        if not (port.isdecimal() and 1024 <= int(port) <= 65535):
            raise UserError(f"The master port is {port!r}. Set --master-port or MASTER_PORT to 1024 to 65535.")
        table = rank_table or os.environ.get("RANK_TABLE_FILE") or None
        cluster = cls(workers, nodes, node_rank or 0, master_addr or cls.master_addr, int(port), table)
        cluster._check_cards()
        cluster._check_rank_table()
        cluster._check_master()
        return cluster

    def msrun_flags(self) -> list[str]:
        flags = {
            "worker_num": self.workers,
            "local_worker_num": len(self.local_ranks),
            "node_rank": self.node_rank,
            "master_addr": self.master_addr,
            "master_port": self.master_port,
            "rank_table_file": self.rank_table and os.path.abspath(self.rank_table),
        }
        return [f"--{name}={value}" for name, value in flags.items() if value is not None]

    def _check_cards(self) -> None:
        if (cards := visible_cards()) is not None and len(cards) < len(self.local_ranks):
            raise UserError(
                f"This node runs {len(self.local_ranks)} workers, but ASCEND_RT_VISIBLE_DEVICES={','.join(cards)} "
                f"shows {len(cards)} of its cards. List more cards, or choose a smaller layout."
            )

    def _check_rank_table(self) -> None:
        if self.rank_table is None:
            return
        try:
            servers = json.loads(Path(self.rank_table).read_bytes())["server_list"]
            ranks = [sorted(int(device["rank_id"]) for device in server["device"]) for server in servers]
        except OSError as error:
            raise UserError(f"{self.rank_table}: cannot read the rank table: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise UserError(
                f"{self.rank_table}: this is not a rank table ({type(error).__name__}: {error}). It must be JSON with "
                "a `server_list`, each entry of which has a `device` list with a `rank_id` for each card."
            ) from None
        count = len(self.local_ranks)
        if sorted(ranks) != [list(range(first, first + count)) for first in range(0, self.workers, count)]:
            raise UserError(
                f"{self.rank_table}: the rank table has {sum(map(len, ranks))} ranks on {len(ranks)} nodes. This job "
                f"needs ranks 0 to {self.workers - 1} on {self.nodes}, {count} consecutive ones to a node."
            )

    def _check_master(self) -> None:
        try:
            family = self.master_family
        except (socket.gaierror, UnicodeError):
            raise UserError(f"The master address {self.master_addr!r} does not resolve. Check --master-addr.") from None
        if self.node_rank > 0:
            return
        try:
            socket.create_server((self.master_addr, self.master_port), family=family).close()
        except OSError as error:
            raise UserError(
                f"Cannot listen on {self.master_addr}:{self.master_port}: {os.strerror(error.errno or 0)}. The master "
                "address must be node 0's own. If an earlier job holds the port, end it or give another --master-port."
            ) from None
