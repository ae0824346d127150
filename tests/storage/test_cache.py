"""The download cache and the uploads, over a stand-in for moxing."""

import glob
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from mindllm import storage
from mindllm.checkpoint import history
from mindllm.checkpoint.resolve import fetch_weights
from mindllm.errors import RunError, UserError
from mindllm.storage import cache, uploads
from mindllm.storage.clients.moxing import find_moxing
from tests.storage.toy_saves import assert_newest_is, save

RANK = """
import os, sys, time, types
from pathlib import Path
import filelock
from mindllm import storage
from tests.storage.disk_moxing import DiskFile

root = Path(sys.argv[1])

class Slow(DiskFile):
    def copy(self, source, target):
        Path(target).write_text("half")
        (root / f"copier.{os.getpid()}").touch()
        while not (root / "go").exists():
            time.sleep(0.01)
        super().copy(source, target)

def acquire(lock, timeout=None, acquire=filelock.FileLock.acquire):
    if timeout is None:
        (root / f"waiter.{os.getpid()}").touch()
    return acquire(lock, timeout)

filelock.FileLock.acquire = acquire
sys.modules["moxing"] = types.SimpleNamespace(file=Slow(root))
print(storage.fetch("obs://b/corpus.txt").read_text())
"""


def put(moxing, *keys, text="whole"):
    for key in keys:
        storage.write_text(moxing.root / "b" / key, text)


def cache_path(key=""):
    return storage.local_path(f"obs://b/{key}")


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def start_ranks(moxing, tmp_path):
    """Four ranks a node, returned once one of each four is in mid-download and the others wait."""
    ranks = {}

    def start(nodes):
        put(moxing, "corpus.txt")
        for node in range(nodes):
            environment = os.environ | {"MINDLLM_CACHE": str(tmp_path / f"node{node}")}
            for _ in range(4):
                options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "cwd": Path(__file__).parents[2]}
                rank = subprocess.Popen([sys.executable, "-c", RANK, moxing.root], env=environment, **options)
                ranks[rank.pid] = rank
        wait_until(lambda: len([*moxing.root.glob("copier.*"), *moxing.root.glob("waiter.*")]) == len(ranks))
        return ranks

    yield start
    for rank in ranks.values():
        rank.kill()
        rank.wait()


def test_two_nodes_of_four_ranks_download_once_each_and_read_no_part(moxing, start_ranks, tmp_path):
    ranks = start_ranks(nodes=2)
    assert list(tmp_path.glob("node*/obs/b/*")) == []
    (moxing.root / "go").touch()
    assert [rank.communicate(timeout=60)[0] for rank in ranks.values()] == [b"whole\n"] * 8
    assert sorted(Path(target).relative_to(tmp_path).parts[0] for _, target in moxing.copies()) == ["node0", "node1"]
    assert files(moxing.root / "b") == ["corpus.txt"]


def test_waiters_fail_when_the_copier_dies_and_the_next_job_recovers(moxing, start_ranks, tmp_path, monkeypatch):
    ranks = start_ranks(nodes=1)
    copier = int(next(moxing.root.glob("copier.*")).suffix[1:])
    ranks[copier].send_signal(signal.SIGKILL)
    for pid in ranks.keys() - {copier}:
        assert b"corpus.txt for this node failed or died" in ranks[pid].communicate(timeout=60)[0]
        assert ranks[pid].returncode == 1
    monkeypatch.setenv("MINDLLM_CACHE", str(tmp_path / "node0"))
    assert storage.fetch("obs://b/corpus.txt").read_text() == "whole"
    assert [name for name in files(tmp_path / "node0") if not name.endswith(".lock")] == ["obs/b/corpus.txt"]


def test_the_cache_follows_the_bucket_and_trusts_nothing_left_by_other_data(moxing):
    put(moxing, "data/same", "data/changed", "data/gone", "data2/other")
    storage.write_text(cache_path("data/same"), "stale")
    storage.pull(cache_path("data"))
    put(moxing, "data/changed", text="newer")
    os.utime(moxing.root / "b/data/changed", (1, 1))
    moxing.remove("obs://b/data/gone")
    storage.pull(cache_path("data"))
    assert {name: cache_path(name).read_text() for name in files(cache_path())} == {
        "data/changed": "newer",
        "data/same": "whole",
    }
    assert len(moxing.copies()) == 4


@pytest.mark.parametrize("pattern", ["*.txt", "d/*.txt", "**/*.txt", "d/**/c.*", "*/e", "d/[ab].t?t", "d*", "", "语*"])
def test_a_pattern_takes_what_glob_takes(moxing, pattern):
    put(moxing, "a.txt", "d/a.txt", "d/b.txt", "d/.hidden.txt", "d/e/c.txt", "d/e/c.bin", "dd/x", "语料 1.txt")
    storage.pull(cache_path(pattern))
    root = moxing.root / "b"
    found = glob.glob(f"{root}/{pattern or '*'}", recursive=True)
    found += [name for match in found for name in glob.glob(f"{match}/**/*", recursive=True)]
    assert files(cache_path()) == sorted({os.path.relpath(name, root) for name in found if os.path.isfile(name)}) != []


def test_discarding_takes_no_neighbour(moxing):
    put(moxing, "run[1]/a", "run[1]/.b", "run1/a", "run[1]x")
    storage.discard(cache_path("run[1]"))
    assert files(moxing.root / "b") == ["run1/a", "run[1]x"]


def test_checkpoints_are_saved_pruned_and_found(moxing):
    for step in (1, 2):
        save("obs://b/run", step, ranks=2)
    assert list(history.step_folders("obs://b/run")) == [2]
    assert_newest_is("obs://b/run", 2)


def test_rank_folders_come_with_the_strategy_beside_them(moxing):
    needed = ["out/checkpoint/rank_0/a.ckpt", "out/checkpoint/rank_1/a.ckpt", "out/strategy/s.ckpt"]
    put(moxing, *needed, "out/checkpoint_network/rank_0/a.ckpt", "out/log/info.log")
    assert fetch_weights("obs://b/out/checkpoint") == cache_path("out/checkpoint")
    assert files(cache_path()) == needed


def test_a_download_that_cannot_fit_is_refused(moxing, monkeypatch):
    put(moxing, "a")
    monkeypatch.setattr(cache, "free_bytes", lambda _: 4)
    with pytest.raises(UserError, match="set MINDLLM_CACHE"):
        storage.fetch("obs://b/a")


def test_a_copy_that_silently_loses_bytes_is_noticed(moxing, monkeypatch):
    put(moxing, "a")
    monkeypatch.setattr(moxing, "copy", lambda _, target: moxing.path(target).write_text("wh"))
    with pytest.raises(RunError, match="arrived with 2 bytes instead of 5"):
        storage.fetch("obs://b/a")
    storage.write_text(cache_path("b"), "whole")
    with pytest.raises(RunError, match="only a part of the file arrived"):
        storage.push(cache_path("b"))
    assert files(cache_path()) == ["b"]


def test_moxings_refusal_is_not_quoted(moxing, monkeypatch):
    class RespError(Exception):
        resp = SimpleNamespace(status=403)

    def refuse(_):
        raise RespError("AK: secret")

    monkeypatch.setattr(moxing, "is_directory", refuse)
    with pytest.raises(
        UserError, match=r"^Cannot list obs://b/a: the store answers 403. Check the access key"
    ) as error:
        storage.fetch("obs://b/a")
    assert error.value.__context__ is None


@pytest.mark.parametrize("skips", [False, True])
def test_moxing_lists_files_alone_with_or_without_skip_dir(moxing, monkeypatch, skips):
    put(moxing, "d/a", "d/e/f")
    (moxing.root / "b/d/empty").mkdir()
    if skips:
        monkeypatch.setattr(moxing, "list_directory", lambda url, recursive, skip_dir: ["a", "e/f"])
    assert sorted(find_moxing().beneath("obs://b/d")) == ["obs://b/d/a", "obs://b/d/e/f"]


@pytest.mark.parametrize("lacks", ["an argument", "a function"])
def test_a_moxing_with_other_calls_is_not_taken_for_a_network_fault(moxing, monkeypatch, caplog, lacks):
    put(moxing, "a")
    if lacks == "an argument":
        monkeypatch.setattr(moxing, "copy", lambda: None)
    else:
        monkeypatch.delattr(type(moxing), "copy")
    with pytest.raises(UserError, match=r"^Cannot download obs://b/a: this moxing does not take .* Upgrade moxing"):
        storage.fetch("obs://b/a")
    assert "Trying again" not in caplog.text


def test_the_unrelated_moxing_is_passed_over(monkeypatch):
    monkeypatch.setitem(sys.modules, "moxing", SimpleNamespace())
    assert find_moxing() is None


def test_a_new_folder_arrives_only_on_success_and_its_last_file_last(moxing):
    with pytest.raises(KeyError), storage.new_folder("obs://b/out", last="a") as folder:
        storage.write_text(folder / "a", "")
        raise KeyError
    with storage.new_folder("obs://b/out", last="a") as folder:
        storage.write_files(folder, dict.fromkeys("abc", b""))
    assert [target for _, target in moxing.copies()][2:] == ["obs://b/out/a"] and not folder.exists()
    with pytest.raises(UserError, match="not empty"), storage.new_folder("obs://b/out", last="a"):
        pass


def test_logs_go_up_as_they_grow_and_after_a_crash(moxing, monkeypatch):
    monkeypatch.setattr(uploads, "UPLOAD_SECONDS", 0.01)
    storage.write_text(cache_path("logs/of_an_earlier_job"), "")
    with pytest.raises(KeyError), storage.Uploader(cache_path("logs")) as uploader:
        storage.write_text(cache_path("logs/rank"), "step 1")
        wait_until(lambda: moxing.exists("obs://b/logs/rank"))
        uploader._ended.set()
        storage.write_text(cache_path("logs/rank"), "step 1, traceback")
        raise KeyError
    assert files(moxing.root / "b") == ["logs/rank"]
    assert (moxing.root / "b/logs/rank").read_text() == "step 1, traceback"


@pytest.mark.parametrize("url", ["obs://", "obs:///key", "s3://b/../c", "s3://../c", "s3://*/c", "s3://host:9000/b"])
def test_a_url_cannot_leave_its_bucket(url):
    with pytest.raises(UserError):
        storage.local_path(url)
