import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from mindllm import storage
from mindllm.checkpoint import (
    DamagedFile,
    history,
    latest_checkpoint,
    native,
    open_checkpoint,
    open_weights,
    write_manifest,
    write_part,
)
from mindllm.config.cluster import ParallelConfig
from mindllm.config.model import ModelConfig
from mindllm.errors import RunError, UserError
from mindllm.families import FAMILIES
from mindllm.spec.decoder import parameter_count
from mindllm.spec.params import FIRST_MOMENT, STATE_KINDS, WEIGHTS
from tests.checkpoint.toys import REFERENCES, RandomState, assert_identical, contents, flip_byte, rank_slices, save

SHAPE = {"layers": 2, "hidden": 16, "heads": 4, "kv_heads": 4, "ffn": 24, "vocab": 37, "positions": 8}
STATE = RandomState(replace(FAMILIES["baichuan2"].smallest, **SHAPE))
FULL_LAYOUT = {"dp": 2, "mp": 2, "pp": 2, "shard_optimizer": True}
SLICES = "weights-00000.safetensors"


@pytest.mark.parametrize("family", ["cpm", "baichuan2"])
def test_any_layout_loads_any_other_bit_for_bit(tmp_path, monkeypatch, family):
    monkeypatch.setattr(native, "_BLOCK_BYTES", 200)  # several checksums a slice
    source = original = RandomState(replace(FAMILIES[family].smallest, **SHAPE))
    for step, layout in enumerate([FULL_LAYOUT, {"mp": 4}, {}, {"dp": 2}, FULL_LAYOUT]):
        source = open_checkpoint(save(tmp_path / str(step), source, **layout))
        assert_identical(contents(source, STATE_KINDS), original.values)
        stored = sum(array.size for path in source.folder.glob("*.safetensors") for array in load_file(path).values())
        assert stored == 3 * parameter_count(source.architecture), "replicas and padding are not stored"


def test_a_rank_reads_only_its_own_files(tmp_path):
    checkpoint = open_checkpoint(save(tmp_path, STATE, pp=2))
    for path in tmp_path.glob("*-00000.safetensors"):
        path.unlink()
    assert rank_slices(checkpoint, ParallelConfig(pp=2), rank=1)
    with pytest.raises(DamagedFile, match="-00000"):
        rank_slices(checkpoint, ParallelConfig(pp=2), rank=0)


def test_version_1_still_loads():
    checkpoint = open_checkpoint(REFERENCES / "checkpoint_v1")
    assert (checkpoint.step, checkpoint.architecture.family) == (7, "baichuan2")
    assert_identical(contents(checkpoint, STATE_KINDS), RandomState(checkpoint.architecture).values)


def test_a_later_version_is_refused_and_not_passed_over(tmp_path):
    manifest = save(history.step_folder(tmp_path, 1), STATE) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 4}))
    with pytest.raises(UserError, match=r"^\S+ has format version 4.*Upgrade"):
        latest_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda slices: slices[1:], "missing or overlap in the weights of embedding.tokens"),
        (lambda slices: slices + slices[1:2], "missing or overlap in the first_moment of embedding.tokens"),
    ],
)
def test_parts_that_do_not_add_up_get_no_manifest(tmp_path, change, message):
    write_part(tmp_path, 0, change(rank_slices(STATE)))
    with pytest.raises(RunError, match="lacks the part of rank 1"):
        write_manifest(tmp_path, 2, STATE.architecture, {}, step=1)
    with pytest.raises(RunError, match=message):
        write_manifest(tmp_path, 1, STATE.architecture, {}, step=1)
    assert not history.is_complete(tmp_path)


def edit_manifest(folder):
    path = folder / "manifest.json"
    path.write_text(path.read_text().replace('"step": 1000', '"step": 1001'))


DAMAGE = {
    "has no manifest.json": lambda folder: (folder / "manifest.json").unlink(),
    "manifest.json is not valid JSON": lambda folder: (folder / "manifest.json").write_text('{"ver'),
    "manifest.json does not match its checksum": edit_manifest,
    "weights-00001.safetensors is missing": lambda folder: (folder / "weights-00001.safetensors").unlink(),
    f"{SLICES} is cut short": lambda folder: (folder / SLICES).write_bytes((folder / SLICES).read_bytes()[:-1]),
    f"{SLICES} is damaged: head.weight": lambda folder: flip_byte(folder / SLICES),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_falls_back_with_one_warning(tmp_path, caplog, message):
    save(history.step_folder(tmp_path, 900), STATE, 900)
    newest = save(history.step_folder(tmp_path, 1000), RandomState(STATE.architecture, 1), 1000, mp=2)
    assert latest_checkpoint(tmp_path).step == 1000
    DAMAGE[message](newest)
    checkpoint = latest_checkpoint(tmp_path)
    assert checkpoint.state == {"step": 900}
    assert_identical(contents(checkpoint, STATE_KINDS), STATE.values)
    assert [message in warning for warning in caplog.messages] == [True]


def test_a_run_whose_only_checkpoint_is_damaged_does_not_start_over(tmp_path):
    write_part(history.step_folder(tmp_path, 1), 0, rank_slices(STATE))
    assert latest_checkpoint(tmp_path) is None, "a first save that was cut off"
    flip_byte(save(history.step_folder(tmp_path, 1), STATE) / SLICES)
    with pytest.raises(DamagedFile, match=r"No checkpoint .* is sound"):
        latest_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "name", ["", "checkpoints", "checkpoints/step_000001", "checkpoints/step_000001/manifest.json"]
)
def test_a_checkpoint_as_weights_has_a_fresh_optimizer(tmp_path, name):
    save(history.step_folder(tmp_path, 1), STATE)
    values = contents(open_weights(str(tmp_path / name), ModelConfig()), (WEIGHTS, FIRST_MOMENT))
    assert np.array_equal(values[WEIGHTS, "head.weight"], STATE.values[WEIGHTS, "head.weight"])
    assert not values[FIRST_MOMENT, "head.weight"].any()


def test_only_unfinished_saves_are_ever_deleted(tmp_path):
    folders = [history.step_folder(tmp_path, step) for step in range(6)]
    for step in (1, 2, 3):
        (save(folders[step], STATE, step) / "config.yaml").touch()
    shutil.copytree(folders[1], tmp_path / "checkpoints" / "step_000002.abandoned-1")
    (folders[3] / "manifest.json").unlink()
    write_part(folders[4], 0, rank_slices(STATE))
    storage.write_text(folders[5] / "another_tools.pt", "")
    history.delete_unfinished(tmp_path)
    history.set_aside_after(tmp_path, 1)
    left = sorted(path.name.removeprefix("step_00000") for path in (tmp_path / "checkpoints").iterdir())
    assert left == ["1", "2.abandoned-1", "2.abandoned-2", "3.abandoned-1", "5.abandoned-1"]
    assert open_checkpoint(tmp_path / "checkpoints" / "step_000002.abandoned-2").step == 2


def test_a_region_outside_the_tensor_is_refused(tmp_path):
    with pytest.raises(RunError, match="asks for more"):
        open_checkpoint(save(tmp_path, STATE)).read(WEIGHTS, "head.weight", (slice(0, 38), slice(0, 16)))
