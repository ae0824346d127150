import errno
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from mindllm import load_config, storage
from mindllm.checkpoint import Saver, history, latest_checkpoint, saver
from mindllm.checkpoint.resolve import open_stored
from mindllm.checkpoint.saver import check_space, checkpoint_bytes
from mindllm.config import Config
from mindllm.config.cluster import ParallelConfig
from mindllm.config.model import ModelConfig
from mindllm.errors import RunError, UserError
from mindllm.spec.params import STATE_KINDS
from tests.checkpoint.toys import RandomState, assert_identical, contents, flip_byte, open_toy, rank_slices

STATE = RandomState(open_toy("cpm").architecture)
TOKENIZER = SimpleNamespace(files={"tokenizer.json": b"{}"})


def make_savers(tmp_path, ranks=1, **policy):
    config = Config(output_dir=str(tmp_path), checkpoint=policy)
    return [Saver(config, STATE.architecture, TOKENIZER, rank=rank, ranks=ranks) for rank in range(ranks)]


def start(savers, step):
    for rank, each in enumerate(savers):
        each.save(step, rank_slices(STATE, ParallelConfig(mp=len(savers)), rank), {})


def save(savers, *steps):
    for step in steps:
        start(savers, step)
        for each in savers:
            each.wait()


def test_a_checkpoint_carries_its_tokenizer_and_config(tmp_path):
    save(make_savers(tmp_path, ranks=2, keep=5), 1, 2)
    checkpoint = latest_checkpoint(tmp_path)
    assert_identical(contents(checkpoint, STATE_KINDS), STATE.values)
    assert load_config(checkpoint.folder / "config.yaml", []).checkpoint.keep == 5
    flip_byte(checkpoint.folder / "tokenizer.json", 0)
    assert latest_checkpoint(tmp_path).step == 1


@pytest.mark.parametrize(("policy", "left"), [({"keep": 1}, [10]), ({"keep": 2, "keep_every": 4}, [4, 8, 9, 10])])
def test_pruning(tmp_path, policy, left):
    save(make_savers(tmp_path, **policy), *range(1, 11))
    assert list(history.step_folders(tmp_path)) == left


def test_saving_is_in_the_background_and_prunes_only_after_the_manifest(tmp_path, monkeypatch):
    savers = make_savers(tmp_path, keep=1)
    save(savers, 1)
    reached, go_on, write_manifest = threading.Event(), threading.Event(), saver.write_manifest
    monkeypatch.setattr(
        saver, "write_manifest", lambda *a, **k: (reached.set(), go_on.wait(20), write_manifest(*a, **k))
    )
    start(savers, 2)
    assert reached.wait(20)
    savers[0].check()
    assert latest_checkpoint(tmp_path).step == 1
    go_on.set()
    savers[0].wait()
    assert list(history.step_folders(tmp_path)) == [2]


@pytest.mark.parametrize(
    ("ranks", "victim"), [(1, "first_moment"), (1, "config.yaml"), (2, "second_moment-00001"), (2, "manifest.json")]
)
def test_a_full_disk_is_reported_and_leaves_the_last_checkpoint_alone(tmp_path, monkeypatch, ranks, victim):
    def fsync(descriptor):
        if victim in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    savers = make_savers(tmp_path, ranks, keep=1)
    save(savers, 1)
    monkeypatch.setattr(os, "fsync", fsync)
    start(savers, 2)
    with pytest.raises(RunError, match=r"step_000002 failed: No space left on device.*Earlier checkpoints"):
        savers[0].wait()
    assert list(history.step_folders(tmp_path)) == [1]
    assert_identical(contents(latest_checkpoint(tmp_path), STATE_KINDS), STATE.values)


def test_a_rank_that_never_writes_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(saver, "PART_TIMEOUT", 0)
    with pytest.raises(RunError, match="rank 1 wrote no part"):
        save(make_savers(tmp_path, ranks=2)[:1], 1)


@pytest.mark.parametrize(
    ("policy", "done", "saves", "needed"),
    [
        ({"keep": 2}, [], range(1, 50), 3),
        ({"keep": 2}, [], [7], 1),
        ({"keep": 2}, [1, 2], range(3, 50), 1),
        ({"keep": 1, "keep_every": 10}, [], range(1, 51), 6),
    ],
)
def test_space_is_checked_for_the_peak(tmp_path, monkeypatch, policy, done, saves, needed):
    save(make_savers(tmp_path, **policy), *done)
    config, size = Config(output_dir=str(tmp_path), checkpoint=policy), sum(v.nbytes for v in STATE.values.values())
    monkeypatch.setattr(storage, "free_bytes", lambda _: needed * size)
    check_space(config, STATE.architecture, len(done), saves)
    if needed > 1:
        with pytest.raises(UserError, match=f"at its peak: {needed + 1} checkpoints"):
            check_space(config, STATE.architecture, len(done), saves, keeps_best=True)
    monkeypatch.setattr(storage, "free_bytes", lambda _: (needed - 0.5) * size)
    with pytest.raises(UserError, match=f"at its peak: {needed} checkpoints"):
        check_space(config, STATE.architecture, len(done), saves)


def test_frozen_tensors_need_no_room_for_moments():
    assert 3 * checkpoint_bytes(STATE.architecture, ["*"]) == checkpoint_bytes(STATE.architecture, [])


@pytest.mark.parametrize(
    "read",
    [
        history.share_latest,
        lambda run: open_stored(str(run), ModelConfig()),
        lambda run: open_stored(str(history.step_folder(run, 1)), ModelConfig()),
    ],
    ids=["output_dir", "model.weights names the run", "model.weights names the checkpoint"],
)
def test_a_checkpoint_that_is_being_read_is_pruned_only_afterwards(tmp_path, read):
    save(savers := make_savers(tmp_path, keep=1), 1)
    weights = read(tmp_path)
    save(savers, 2, 3)
    assert_identical(contents(weights, STATE_KINDS), STATE.values)
    del weights
    save(savers, 4)
    assert list(history.step_folders(tmp_path)) == [4]


def test_a_reader_that_comes_too_late_takes_the_next_checkpoint(tmp_path, monkeypatch, caplog):
    savers, share, late = make_savers(tmp_path, keep=1), storage.SharedLock, [2]
    save(savers, 1)
    monkeypatch.setattr(storage, "SharedLock", lambda folder: (late and save(savers, late.pop())) or share(folder))
    assert history.share_latest(tmp_path).step == 2
    assert not caplog.text


@pytest.mark.parametrize("name", ["manifest.json", "weights-00000.safetensors", "tokenizer.json"])
def test_a_disk_that_fails_is_tried_again_and_never_taken_for_damage(tmp_path, monkeypatch, name):
    save(make_savers(tmp_path), 1, 2)
    failures, open_file = [errno.ESTALE, errno.EIO], Path.open

    def flaky(path, *given, **options):
        if path.match(f"step_000002/{name}") and failures:
            raise OSError(failures.pop(), "flaky")
        return open_file(path, *given, **options)

    monkeypatch.setattr(Path, "open", flaky)
    monkeypatch.setattr("mindllm.storage.local.RETRY_SECONDS", 0)
    assert (latest_checkpoint(tmp_path).step, failures) == (2, [])
    failures += [errno.EIO] * 99
    with pytest.raises(RunError, match="in 6 attempts"):
        latest_checkpoint(tmp_path)


def test_going_back_keeps_one_copy_of_the_metrics(tmp_path):
    save(make_savers(tmp_path, keep=5), 1, 2, 3)
    (tmp_path / "metrics.jsonl").write_text("lines")
    history.set_aside_after(tmp_path, 0)
    assert [copy.parent.name for copy in tmp_path.glob("checkpoints/*/metrics.jsonl")] == ["step_000003.abandoned-1"]
