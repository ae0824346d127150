import errno
import fcntl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from mindllm.checkpoint import history
from mindllm.config import Config
from mindllm.errors import RunError, UserError
from mindllm.runtime.world import World
from mindllm.training import resume, run_dir
from mindllm.training.run_dir import RunDir
from tests.checkpoint.toys import RandomState, flip_byte, open_toy, save


def on_ranks(paths, action):
    """Each rank is a thread with its own path for the folder. Returns their futures."""
    barrier = threading.Barrier(len(paths), timeout=20)

    def rank(number):
        world = SimpleNamespace(rank=number, size=len(paths), barrier=barrier.wait)
        with RunDir(paths[number], world).held() as folder:
            return action(folder)

    with ThreadPoolExecutor(len(paths)) as pool:
        return [pool.submit(rank, number) for number in range(len(paths))]


def test_ranks_exchange_notes_and_never_read_an_earlier_jobs(tmp_path):
    for job in range(2):
        ranks = on_ranks([tmp_path] * 3, lambda folder, job=job: folder.exchange({job: folder.world.rank}))
        assert [rank.result() for rank in ranks] == [[{str(job): 0}, {str(job): 1}, {str(job): 2}]] * 3


def test_a_node_with_a_disk_of_its_own_stops_the_job(tmp_path, monkeypatch):
    monkeypatch.setattr(run_dir, "VISIBLE_SECONDS", 0)
    ranks = on_ranks([tmp_path / "a", tmp_path / "a", tmp_path / "b"], lambda folder: None)
    for rank, unseen in zip(ranks, ["2", "2", "0, 1"], strict=True):
        with pytest.raises(UserError, match=f"does not see what rank {unseen} wrote.*all nodes share"):
            rank.result()


def test_ranks_that_prepared_different_rows_do_not_train(tmp_path):
    for rank in on_ranks([tmp_path] * 3, lambda folder: resume.check_same_rows(folder, "aab"[folder.world.rank])):
        with pytest.raises(UserError, match="Rank 2 has other training rows"):
            rank.result()


def test_damage_that_one_rank_finds_sends_all_back(tmp_path, monkeypatch):
    monkeypatch.setattr(resume, "check_settings", lambda *_: None)
    for step in (100, 200):
        newest = save(history.step_folder(tmp_path, step), RandomState(open_toy("cpm").architecture), step, pp=2)
    flip_byte(newest / "first_moment-00001.safetensors")
    config = Config(output_dir=str(tmp_path), parallel={"pp": 2})
    ranks = on_ranks([tmp_path] * 2, lambda folder: resume.agree_on_start(config, folder).step)
    assert [rank.result() for rank in ranks] == [100, 100]


def test_the_forked_child_of_a_dead_job_holds_no_lock(tmp_path):
    script = f"""
import os, pathlib, sys
from mindllm.training.run_lock import RunLock
with RunLock(pathlib.Path({str(tmp_path)!r})).held():
    if os.fork() == 0:
        sys.stdin.read()
    os._exit(0)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as job:
        assert job.wait(60) == 0
        with RunDir(tmp_path, World()).held() as folder:
            folder.claim()
            folder.check_still_held()


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_without_locks_the_earlier_job_gives_way(tmp_path, monkeypatch, caplog, code):
    def flock(*_):
        raise OSError(code, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with RunDir(tmp_path, World()).held() as first:
        first.claim()
        with RunDir(tmp_path, World()).held() as second:
            first.check_still_held()  # The second may yet be refused.
            second.claim()
            with pytest.raises(RunError, match="taken over by another job"):
                first.check_still_held()
    assert "offers no locks" in caplog.text


def test_an_output_dir_that_is_a_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write to output_dir"), RunDir(tmp_path / "file", World()).held():
        pass


def test_a_disk_that_fills_under_the_log_is_explained(tmp_path):
    with pytest.raises(RunError, match=r"No space left.*same command"), RunDir(tmp_path, World()).held():
        raise OSError(errno.ENOSPC, "No space left on device")
