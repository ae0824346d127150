"""Files that claim too much, point outside their folder, or are made to keep a reader busy."""

import json
import os
import pickle
import shutil
import struct
import zipfile

import pytest

from mindllm.checkpoint import DamagedFile, open_checkpoint, open_start, open_weights
from mindllm.errors import UserError
from mindllm.formats.arrays import tile_exactly
from mindllm.formats.companions import source_files
from mindllm.formats.torch import open_torch
from mindllm.storage import local
from tests.checkpoint.test_fuzz import TINY, ckpt_tree, protobuf, signed, strategy_tree, write_ranks
from tests.checkpoint.toys import REFERENCES, contents, copy_toy, open_toy, toy_config
from tests.fuzzing import LONGEST_MESSAGE, capped


def refused(read, message, kind=UserError):
    with capped(), pytest.raises(kind, match=message) as raised:
        read()
    assert len(str(raised.value)) < LONGEST_MESSAGE


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_header(path, change):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    change(header := json.loads(content[8:end]))
    path.write_bytes(struct.pack("<Q", len(text := json.dumps(header).encode())) + text + content[end:])


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("slices", 0, "file"), "../outside", "outside the checkpoint's files"),
        (("slices", 0, "offset"), 2**64, "outside the checkpoint's files"),
        (("slices", 0, "offset"), "1", "slices.0.offset is '1'"),
        (("slices", 0, "block_rows"), 0, "slices.0.block_rows is 0"),
        (("slices", 0, "region"), [[0, 2**20], [0, 2**20]], "outside the checkpoint's files"),
        (("slices", 0, "region"), [[0, 1], [0, 15]], "missing or overlap"),
        (("slices", 0, "name"), "layers.1.attention.value.lora_a", "missing or overlap"),
        (("files", "../outside"), {"bytes": 0}, "outside its folder"),
        (("files", "x" * 5000), {"bytes": 0}, "is missing"),
        (("files",), [], r"files is \[\]"),
        (("step",), "1", "step is '1'"),
        (("architecture",), 3, "architecture is 3"),
        (("architecture", "mtp_depth"), 10**9, "mtp_depth is 1000000000"),
        (("architecture", "family"), "other", "no family 'other'"),
        (("architecture", "lora", "rank"), 0, "rank is 0"),
        (("architecture", "ffn"), 24, "does not describe its base"),
        (("base",), None, "does not know its base"),
        (("base", "weights"), None, "neither weights nor a seed"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_manifest_with_a_true_checksum_is_still_checked(tmp_path, place, value, message):
    folder = shutil.copytree(REFERENCES / "checkpoint_v2", tmp_path / "checkpoint")
    shutil.copy(folder / "weights-00000.safetensors", tmp_path / "outside")
    holder = manifest = json.loads((folder / "manifest.json").read_text())
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    (folder / "manifest.json").write_bytes(signed(manifest))
    refused(lambda: open_start(toy_config("gpt2"), open_checkpoint(folder)), f"checkpoint.*{message}", DamagedFile)


def test_the_slices_of_many_ranks_are_checked_in_little_memory():
    with capped(memory=100 << 20):
        assert tile_exactly([(slice(row, row + 1), slice(0, 8)) for row in range(16_384)], (16_384, 8))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"dtype": "F32", "shape": [2], "data_offsets": [4, 12]}, "overlap"),
        ({"dtype": "F32", "shape": [2**20, 2**20], "data_offsets": [0, 2**42]}, "cut short"),
        ({"dtype": "F32", "shape": [2**62] * 100_000, "data_offsets": [0, 0]}, "at most 8"),
        ({"dtype": "F32", "shape": [0.5], "data_offsets": [0, 0]}, "shape.0 is 0.5"),
    ],
    ids=["overlap", "terabytes", "axes", "fraction"],
)
def test_safetensors_entries(tmp_path, entry, message):
    edit_header(path := copy_toy("gpt2", tmp_path) / "model.safetensors", lambda header: header.update(x=entry))
    refused(lambda: open_toy("gpt2", path), f"model.safetensors.*{message}")


def test_many_extra_tensors_are_listed_at_once(tmp_path):
    extra = {f"x{n}": {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]} for n in range(20_000)}
    edit_header(path := copy_toy("gpt2", tmp_path) / "model.safetensors", lambda header: header.update(extra))
    refused(lambda: open_toy("gpt2", path), "extra: x0, .* and 19988 more")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_norm_epsilon": float("inf")}, "norm_eps is inf"),
        ({"vocab_size": 10**12}, "vocab"),
        ({"n_layer": "x" * 10**6}, "layers is 'xxx"),
        ({"name": "\ud800"}, "not valid JSON"),
        ({"n_layer": json.loads("[" * 600 + "]" * 600)}, "recursion limit"),
    ],
    ids=["infinite", "terabytes", "long", "half a character", "deep"],
)
def test_config_json(tmp_path, changes, message):
    edit((folder := copy_toy("gpt2", tmp_path)) / "config.json", **changes)
    refused(lambda: open_toy("gpt2", folder), f"config.json.*{message}")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_pipe_is_not_waited_for(tmp_path, name):
    (path := copy_toy("gpt2", tmp_path) / name).unlink()
    os.mkfifo(path)
    refused(lambda: open_toy("gpt2", path.parent), name)


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path, absolute):
    folder = copy_toy("gpt2", tmp_path)
    outside = (folder / "model.safetensors").rename(tmp_path / "outside")
    index = {"weight_map": {"wte.weight": str(outside) if absolute else "../outside"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(lambda: open_toy("gpt2", folder), "in the same folder")


def test_links_open_as_in_the_hubs_cache_but_carry_no_other_file_along(tmp_path, caplog, monkeypatch):
    blobs, folder = copy_toy("gpt2", tmp_path).rename(tmp_path / "blobs"), tmp_path / "snapshots/main"
    folder.mkdir(parents=True)
    (blobs / "modeling.py").write_text("code")
    for number, file in enumerate(sorted(blobs.iterdir())):
        (folder / file.name).symlink_to(file.rename(blobs / str(number)))
    (tmp_path / "diary").write_text("private")
    (folder / "helpers.py").symlink_to("../../diary")
    (folder / "weights.model").write_bytes(bytes(2000))
    monkeypatch.setattr(local, "MAX_SMALL_BYTES", 1999)
    assert contents(open_toy("gpt2", folder))
    assert source_files(folder, None).keys() == {"config.json", "modeling.py"}
    assert "helpers.py, a link to" in caplog.text
    assert "weights.model, which is larger" in caplog.text


def write_torch(path, index, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("archive/data.pkl", index)
        archive.writestr("archive/data/0", bytes(4))
    return path


def one_tensor(offset=b"K\0", shape=b"K\1\x85"):
    storage = b"(U\7storagectorch\nFloatStorage\nU\1" + b"0U\3cpuK\1tQ"
    return b"}U\1actorch._utils\n_rebuild_tensor_v2\n(" + storage + offset + shape + b"K\1\x85tRs."


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (b"Nr\xff\xff\xff\x7f.", "holds no dictionary"),  # a memo of 2**31 entries
        (b"\x8e" + struct.pack("<Q", 2**40), "expected 1099511627776 bytes"),
        (b"})" + b"q\0h\0\x86" * 60 + b"Ns.", "a tuple stands where a name belongs"),  # 2**60 leaves to hash
        (b"})" + b"\x85" * 300_000 + b"Ns.", "a tuple stands where a name belongs"),  # hashing overflows the stack
        (one_tensor(shape=b"U\1aJ\xff\xff\xff\x7f\x86"), "whole numbers"),  # a shape that multiplies to text
        (one_tensor(offset=b"J\xff\xff\xff\x7f"), "outside its storage"),
        (b"\x82\1.", "holds EXT1"),
        (b"(ibuiltins\nlen\n.", "holds INST"),
        (b"U\x08builtinsU\3len\x93.", "asks for builtins.len"),
        (b"N" * 8_000_001, "limit of 8 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pickles(tmp_path, index, message):
    assert open_torch(write_torch(tmp_path / "a.bin", one_tensor()))["a"].shape == (1,)
    refused(lambda: open_torch(write_torch(tmp_path / "a.bin", index)), f"a.bin.*{message}")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_training_state_is_refused_by_its_keys(tmp_path, protocol):
    index = pickle.dumps({"epoch": 3, "optimizer": {0: [0.5, None, True]}}, protocol)
    refused(lambda: open_torch(write_torch(tmp_path / "a.bin", index)), "more than named tensors: epoch, optimizer")


def test_a_compressed_index_is_never_unpacked(tmp_path):
    path = write_torch(tmp_path / "a.bin", pickle.dumps({}), zipfile.ZIP_BZIP2)
    refused(lambda: open_torch(path), "compressed after PyTorch wrote it")


def test_a_ckpt_with_endless_dimensions(tmp_path):
    tree = ckpt_tree()
    tree[1][0][2][1] = [2**62] * 60_000
    (path := tmp_path / "a.ckpt").write_bytes(protobuf(tree))
    refused(lambda: open_weights(str(path), TINY), "a.ckpt.*at most 8")


@pytest.mark.parametrize("devices", [[-1, -2], [1] * 40 + [2], [2**40, 2]], ids=["negative", "axes", "ranks"])
def test_device_matrices(tmp_path, devices):
    write_ranks(tmp_path)
    tree = strategy_tree()
    tree[3][0][2][1][1] = devices
    (tmp_path / "strategy.ckpt").write_bytes(protobuf(tree))
    refused(lambda: open_weights(str(tmp_path), TINY), "strategy.ckpt.*device matrix")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rank_pattern": {"(.*.*)*!": 2}}, "too intricate"),
        ({"alpha_pattern": {".*" * 20 + "!": 2}}, "too intricate"),
        ({"alpha_pattern": {"[": 2}}, "is broken"),
        ({"lora_alpha": 1e300}, "beyond the limit"),
    ],
    ids=["nested", "long", "broken", "infinite"],
)
def test_adapter_config_json(tmp_path, changes, message):
    edit((folder := copy_toy("gpt2", tmp_path, "adapters")) / "adapter_config.json", **changes)
    refused(lambda: open_start(toy_config("gpt2", {"weights": str(folder)})), f"adapter_config.json.*{message}")
