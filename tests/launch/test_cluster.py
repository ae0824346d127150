import json
import socket

import pytest

from mindllm.errors import UserError
from mindllm.launch import Cluster


@pytest.fixture(autouse=True)
def environment(monkeypatch, free_port):
    for name in ("MASTER_ADDR", "RANK_TABLE_FILE", "ASCEND_RT_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MASTER_PORT", str(free_port))


def test_flags_win_over_the_environment(monkeypatch, free_port):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    cluster = Cluster.resolve(16, nodes=2, node_rank=1)
    assert (cluster.master_addr, cluster.master_port, cluster.local_ranks) == ("127.0.0.1", free_port, range(8, 16))
    assert Cluster.resolve(16, nodes=2, node_rank=1, master_port=9000).master_port == 9000


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"nodes": 3}, "shared evenly"),
        ({"nodes": 2, "node_rank": 0}, "--master-addr"),
        ({"nodes": 2, "master_addr": "127.0.0.1"}, "give --node-rank"),
        ({"node_rank": 1}, "from 0 to 0"),
        ({"master_port": 70000}, "1024 to 65535"),
    ],
)
def test_a_job_that_could_only_hang_is_refused(flags, cause):
    with pytest.raises(UserError, match=cause):
        Cluster.resolve(4, **flags)


def test_a_busy_port_is_reported(free_port):
    with socket.create_server(("127.0.0.1", free_port)), pytest.raises(UserError, match=f"{free_port}: Address alr"):
        Cluster.resolve(2)


def test_too_few_visible_cards_are_reported(monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,5")
    assert Cluster.resolve(2).workers == 2
    with pytest.raises(UserError, match="shows 2 of its cards"):
        Cluster.resolve(4)


def test_a_rank_table_must_describe_this_job(tmp_path):
    path = tmp_path / "hccl.json"
    devices = [{"device_id": str(rank), "rank_id": str(rank)} for rank in range(2)]
    path.write_text(json.dumps({"version": "1.0", "server_list": [{"device": devices}]}), encoding="utf-8-sig")
    assert f"--rank_table_file={path}" in Cluster.resolve(2, rank_table=str(path)).msrun_flags()
    with pytest.raises(UserError, match="has 2 ranks on 1 nodes"):
        Cluster.resolve(4, rank_table=str(path))
    path.write_text('{"status": "initializing"}')
    with pytest.raises(UserError, match="not a rank table"):
        Cluster.resolve(2, rank_table=str(path))
