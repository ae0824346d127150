"""Transfers and checkpoints against a real S3 server."""

import logging
import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mindllm
from mindllm import storage
from mindllm.checkpoint import history, latest_checkpoint, native, staging
from mindllm.errors import RunError, UserError
from mindllm.runtime.world import World
from mindllm.spec.params import STATE_KINDS, WEIGHTS
from mindllm.storage.clients import base, s3
from mindllm.training.run_dir import RunDir
from tests.checkpoint.test_saver import make_savers, start
from tests.checkpoint.test_saver import save as save_with
from tests.checkpoint.toys import assert_identical, contents
from tests.launch.test_supervisor import wait_until
from tests.storage.buckets import KEY, SECRET, WEED
from tests.storage.toy_saves import STATE, assert_newest_is, save
from tests.training.test_divergence import ruin_the_weights_at
from tests.training.test_resume import untimed

pytestmark = pytest.mark.ci


def test_a_folder_of_over_a_thousand_objects(bucket, line):
    names = [f"{number:04d} 片+%.txt" for number in range(1010)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: bucket.write(f"data/{name}", name.encode()), names))
    bucket.write("data/empty/", b"")
    folder = storage.local_path(f"{bucket.url}/data")
    storage.pull(folder)
    assert {path.name: path.read_text() for path in folder.iterdir()} == dict(zip(names, names, strict=True))
    line.requests.clear()
    storage.pull(folder)
    assert len(line.requests) == 2 and "marker=" in line.requests[1]


def test_a_change_that_keeps_the_size_is_seen_at_once(bucket):
    for content in (b"one", b"two", b"six"):
        bucket.write("a", content)
        assert storage.fetch(f"s3://{bucket.name}/a").read_bytes() == content


@pytest.mark.parametrize("failures", [0, 2])
def test_a_multipart_upload_outlasts_a_short_outage(bucket, line, monkeypatch, failures):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    content, path = os.urandom(11 << 20), storage.fetch(f"{bucket.url}/large")
    storage.write_files(path.parent, {path.name: content})

    def second_parts():
        return sum("partNumber=2" in request for request in line.requests)

    line.watch = lambda request: "partNumber=2" in request and second_parts() <= failures
    storage.upload_and_delete(path)
    assert second_parts() == failures + 1 and not path.exists()
    assert bucket.s3.head_object(Bucket=bucket.name, Key="large")["ETag"].endswith('-3"')
    assert bucket.read("large") == content == storage.fetch(path).read_bytes()
    assert not bucket.s3.list_multipart_uploads(Bucket=bucket.name).get("Uploads")


def test_the_manifest_goes_last_and_only_then_does_anything_old_go(bucket, line, tmp_path):
    save(bucket.url, 1, ranks=2)
    line.requests.clear()
    save(bucket.url, 2, ranks=2)
    changes = [request.replace(f"/{bucket.name}/checkpoints/", "") for request in line.requests]
    changes = [change for change in changes if change.startswith(("PUT", "DELETE"))]
    commit = changes.index("PUT step_000002/manifest.json")
    assert {change[:3] for change in changes[:commit]} == {"PUT"}
    assert {change[:6] for change in changes[commit + 1 :]} == {"DELETE"}
    assert next(change for change in changes if "step_000001" in change) == "DELETE step_000001/manifest.json"
    assert list((tmp_path / "cache").rglob("*.safetensors")) == []
    tensors = [f"{kind}-{rank:05d}.safetensors" for kind in STATE_KINDS for rank in range(2)]
    names = [*tensors, "config.yaml", "manifest.json", "tokenizer.json"]
    assert bucket.names("checkpoints/") == sorted(f"step_000002/{name}" for name in names)
    assert_newest_is(bucket.get_folder("checkpoints", tmp_path / "copy/checkpoints").parent, 2)


@pytest.mark.parametrize("victim", ["second_moment", "manifest.json"])
def test_a_long_outage_in_mid_upload_fails_the_save_and_keeps_the_last(bucket, line, victim):
    save(bucket.url, 1)
    line.requests.clear()
    line.watch = lambda _: any(request.startswith("PUT") and victim in request for request in line.requests)
    with pytest.raises(RunError, match=r"Saving obs://.*step_000002 failed: Cannot upload.*Earlier checkpoints"):
        save(bucket.url, 2)
    line.watch = lambda _: False
    assert_newest_is(bucket.url, 1)
    history.delete_unfinished(bucket.url)
    assert bucket.names("checkpoints/step_000002") == []
    save(bucket.url, 2)
    assert_newest_is(bucket.url, 2)


def test_going_back_moves_later_checkpoints_aside(bucket):
    save(bucket.url, 2)
    bucket.write("metrics.jsonl", b"{}\n")
    names = bucket.names("checkpoints/step_000002/")
    history.set_aside_after(bucket.url, 1)
    assert bucket.names("checkpoints/") == sorted(f"step_000002.abandoned-1/{n}" for n in [*names, "metrics.jsonl"])
    assert latest_checkpoint(bucket.url) is None


def test_a_job_gives_way_to_a_later_one_and_overwrites_nothing(bucket):
    with pytest.raises(RunError, match=r"taken over by another job \(process 7 on other\)"):  # noqa: SIM117
        with RunDir(bucket.url, World()).held() as folder:
            folder.claim()
            folder.sync()
            bucket.write(".job/owner.json", b'{"host": "other", "pid": 7, "token": ""}')
            storage.write_text(folder.path / "metrics.jsonl", "stale")
    assert bucket.names() == [".job/owner.json"]


@pytest.mark.skipif(not WEED, reason="moto checks no keys")
@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_credentials_are_refused_at_once_and_not_shown(bucket, line, cli, tiny_recipe, monkeypatch, variable):
    monkeypatch.setenv(variable, "MISTYPED")
    errors = cli("train", "--config", tiny_recipe, f"output_dir={bucket.url}/out", code=2).stderr
    assert "the store answers 403" in errors and "Check the access key" in errors and len(line.requests) == 1
    assert not any(word in errors for word in ("MISTYPED", KEY, SECRET, "Traceback"))


def test_a_bucket_that_does_not_exist(bucket, tiny_recipe):
    with pytest.raises(UserError, match=r"404 NoSuchBucket\. Check the URL"):
        mindllm.check(tiny_recipe, [f"data.train={bucket.url}x/a.txt"])


def test_a_late_save_makes_as_many_requests_as_an_early_one(bucket, line):
    savers, counts = make_savers(bucket.url, keep_every=1), []
    for step in range(1, 301):
        line.requests.clear()
        save_with(savers, step)
        counts.append(len(line.requests))
    assert counts[299] == counts[2]


def downloaded(line):
    return [request for request in line.requests if request.startswith("GET") and ".safetensors" in request]


def test_a_reader_downloads_each_block_that_it_needs_once_and_no_other(bucket, line, monkeypatch):
    monkeypatch.setattr(native, "_BLOCK_BYTES", 1)  # a block for each row
    save(bucket.url, 1)
    name = next(name for (_, name), values in STATE.values.items() if values.ndim == 2)
    region = (slice(2, 5), slice(0, 3))
    with ThreadPoolExecutor(4) as pool:  # as the replicas on a node do
        readers = [latest_checkpoint(bucket.url, verify=lambda _: None) for _ in range(4)]
        for values in pool.map(lambda reader: reader.read(WEIGHTS, name, region), readers):
            assert np.array_equal(values, STATE.values[WEIGHTS, name][region])
    assert len(downloaded(line)) == 3


def test_damage_in_the_bucket_is_found_and_a_stale_copy_goes(bucket):
    savers = make_savers(bucket.url)
    save_with(savers, 1, 2)
    key = "checkpoints/step_000002/weights-00000.safetensors"
    bucket.write(key, bucket.read(key)[:-1] + b"?")
    assert (copy := latest_checkpoint(bucket.url).folder).name == "step_000001"
    for key in bucket.names("checkpoints/step_000001/"):
        bucket.delete(f"checkpoints/step_000001/{key}")
    with pytest.raises(UserError, match="does not match its checksum"):
        latest_checkpoint(bucket.url)
    assert not copy.exists()


def test_a_reader_that_another_node_overtakes_takes_the_next_checkpoint(bucket, line):
    save(bucket.url, 1)
    files = {name: bucket.read(f"checkpoints/step_000001/{name}") for name in bucket.names("checkpoints/step_000001/")}

    def save_again_and_prune(request):
        if ".safetensors" in request and "step_000001" in request:
            for name, content in files.items():
                bucket.write(f"checkpoints/step_000002/{name}", content)
                bucket.delete(f"checkpoints/step_000001/{name}")

    line.watch = save_again_and_prune
    checkpoint = history.share_latest(bucket.url)
    line.watch = lambda _: True
    assert checkpoint.folder.name == "step_000002"
    assert_identical(contents(checkpoint), {key: value for key, value in STATE.values.items() if key[0] == WEIGHTS})
    assert not any("moment" in request for request in downloaded(line))


def test_saves_in_an_outage_reach_the_disk_at_once_and_the_bucket_later(bucket, line, monkeypatch, tmp_path):
    monkeypatch.setattr(base, "ATTEMPTS", 10**6)
    save_with(savers := make_savers(bucket.url, ranks=2), 1)
    line.watch = lambda _: True
    for step in (2, 3, 4):
        start(savers, step)
    wait_until(lambda: len(list(tmp_path.glob("cache/**/staged/**/part-*.json"))) == 6)
    line.watch = lambda _: False
    for saver in savers:
        saver.wait()
    assert list(history.complete_folders(bucket.url)) == [3, 4] and not list(tmp_path.rglob("*.safetensors"))


def test_sigterm_in_an_outage_saves_and_the_next_start_goes_on_from_there(
    bucket, line, tiny_recipe, tmp_path, monkeypatch, read_metrics, caplog
):
    def preempted(self, record, log=RunDir.log):
        log(self, record)
        if record["step"] == 3:
            self.wait()
            line.watch = lambda _: True
            signal.raise_signal(signal.SIGTERM)

    job = ["checkpoint.every=2", "data.eval=[]", "train.micro_batch=8"]
    mindllm.train(tiny_recipe, [*job, f"output_dir={tmp_path}/unbroken"])
    monkeypatch.setattr(RunDir, "log", preempted)
    with pytest.raises(RunError, match=r"Saving obs://.* failed"):
        mindllm.train(tiny_recipe, [*job, f"output_dir={bucket.url}/run"])
    line.watch = lambda _: False
    caplog.set_level(logging.INFO, "mindllm")
    result = mindllm.train(tiny_recipe, [*job, f"output_dir={bucket.url}/run"])
    assert f"Resuming from {bucket.url}/run/checkpoints/step_000004" in caplog.messages
    assert (result["restarts"], result["lost_steps"]) == (1, 0) and not list(tmp_path.glob("cache/**/*.safetensors"))
    ours, theirs = bucket.get_folder("run", tmp_path / "run"), tmp_path / "unbroken"
    assert untimed(read_metrics(ours)) == untimed(read_metrics(theirs))
    assert_identical(*(contents(latest_checkpoint(run), STATE_KINDS) for run in (ours, theirs)))


def test_a_refused_job_does_not_take_a_run_from_its_owner(bucket, tiny_recipe):
    job = [f"output_dir={bucket.url}/run", "train.steps=1", "data.eval=[]", "train.micro_batch=8"]
    mindllm.train(tiny_recipe, job)
    before = {name: bucket.read(name) for name in bucket.names()}
    with pytest.raises(UserError, match="seed is 1 instead of 0"):
        mindllm.train(tiny_recipe, [*job, "seed=1"])
    assert {name: bucket.read(name) for name in bucket.names()} == before


def test_a_rollback_in_a_bucket_counts_every_lost_step(bucket, tiny_recipe, monkeypatch):
    ruin_the_weights_at(monkeypatch, 3)
    job = ["train.steps=9", "train.max_rollbacks=1", "checkpoint.every=2", "data.eval=[]", "train.micro_batch=8"]
    result = mindllm.train(tiny_recipe, [*job, f"output_dir={bucket.url}/run"])
    assert (result["rollbacks"], result["lost_steps"]) == (1, 7) and math.isfinite(result["loss"])


def test_a_second_job_leaves_the_parts_that_a_live_one_has_staged(bucket):
    savers = make_savers(bucket.url)
    with pytest.raises(UserError, match="Another job is training"):
        staging.finish_uploads(storage.local_path(bucket.url), "job", 0, lambda: None)
    save_with(savers, 1)
