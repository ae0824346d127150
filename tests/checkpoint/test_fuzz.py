"""Every reader of weights, on damaged copies of valid files. What opens must also read to its end."""

import io
import json
import pickletools
import shutil
import struct
import zipfile

import numpy as np
import pytest

from mindllm.checkpoint import for_inference, native, open_checkpoint, open_start, open_weights
from mindllm.checkpoint.export import export_adapter
from mindllm.config.model import ModelConfig
from mindllm.families import resolve_architecture
from mindllm.formats.ckpt import bytes_field, integer_field
from mindllm.formats.huggingface import describe
from mindllm.formats.weights import naming_for
from mindllm.spec.params import STATE_KINDS
from tests.checkpoint.toys import REFERENCES, contents, copy_toy, open_toy, toy_config
from tests.fuzzing import NUMBERS, budgets, fuzz, mutants, mutate_bytes, mutate_json, mutate_tree

TINY = ModelConfig(family="baichuan2", layers=1, hidden=4, heads=2, ffn=4, vocab=4)


def fuzz_file(read, path, cases, structured=None, originals=None):
    """A fault that shows between two files may be blamed on their folder."""
    read()
    fuzz(read, path, mutants(originals or [path.read_bytes()], cases, structured), names=path.parent.name)


def mutate_safetensors(content, rng):
    end = 8 + int.from_bytes(content[:8], "little")
    header = mutate_json(content[8:end], rng)
    return struct.pack("<Q", len(header)) + header + content[end:]


def mutate_pickle(content, rng):
    """Move, drop or repeat whole instructions, or put other numbers in. The legacy format's third pickle is left."""
    file = io.BytesIO(content)
    for _ in range(3 * (b"little_endian" in content)):
        list(pickletools.genops(file))
    starts = [position for _, _, position in pickletools.genops(file)]
    at, other = (rng.randrange(len(starts) - 1) for _ in range(2))
    number = rng.choice(NUMBERS[:-1])
    choices = [
        b"",
        content[starts[other] : starts[other + 1]],
        b"\x8a\x10" + number.to_bytes(16, "little", signed=True),
    ]
    choices += [rng.choice([b"r", b"j", b"X", b"B"]) + struct.pack("<I", number % 2**32)]
    choices += [rng.choice(pickletools.opcodes).code.encode("latin-1")]
    return content[: starts[at]] + rng.choice(choices) + content[starts[at + rng.randrange(2)] :]


def mutate_torch_zip(content, rng):
    out, mutate = io.BytesIO(), rng.choice([mutate_pickle, mutate_pickle, mutate_bytes])
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(out, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, mutate(source.read(name), rng) if name.endswith(".pkl") else source.read(name))
    return out.getvalue()


def protobuf(value, number=None):
    """A dict is a message, by field number, and a list is a repeated field."""
    if isinstance(value, list):
        return b"".join(protobuf(item, number) for item in value)
    if isinstance(value, dict):
        value = b"".join(protobuf(item, key if isinstance(key, int) else 9) for key, item in value.items())
    if number is None:
        return value if isinstance(value, bytes) else b""
    return integer_field(number, value % 2**64) if isinstance(value, int) else bytes_field(number, value)


def protobuf_mutator(tree):
    return lambda _, rng: protobuf(mutate_tree(tree, rng, [*NUMBERS, b"", b"\xff", b"str", b"Int8", [], [1] * 40, {}]))


def ckpt_tree(ranks=1):
    """One rank's share of TINY, with every tensor split along its first axis."""
    arch = resolve_architecture(TINY)
    records = []
    for name, stored in naming_for(arch, "mindformers").stored_tensors(arch).items():
        values = np.ones((stored.shape[0] // ranks, *stored.shape[1:]), np.float32)
        records.append({1: name.encode(), 2: {1: list(values.shape), 2: b"Float32", 3: values.tobytes()}})
    return {1: records}


def strategy_tree():
    def layout(record):
        return {1: {1: [1, 2]}, 2: {1: [0, -1][: len(record[2][1])]}, 5: 0, 6: 1, 7: -1}

    return {2: {1: b"matmul", 2: {1: 0}}, 3: [{1: record[1], 2: layout(record)} for record in ckpt_tree()[1]]}


def write_ranks(folder):
    for rank in range(2):
        (folder / f"rank_{rank}").mkdir()
        (folder / f"rank_{rank}/a.ckpt").write_bytes(protobuf(ckpt_tree(2)))
    (folder / "strategy.ckpt").write_bytes(protobuf(strategy_tree()))


def signed(manifest):
    """With the checksum that a tool which edits manifests would give it."""
    if isinstance(manifest, dict):
        body = {key: value for key, value in manifest.items() if key not in ("version", "checksum")}
        manifest = manifest | {"checksum": native._digest(body)}
    return json.dumps(manifest).encode()


def mutate_manifest(content, rng):
    manifest = json.loads(content)
    key = rng.choice(["architecture", "slices", None])  # else nearly all changes would fall among the slices
    keys = [key] if key else manifest.keys() - {"architecture", "slices"}
    part = mutate_tree({key: manifest.pop(key) for key in sorted(keys)}, rng)
    return signed(manifest | part if isinstance(part, dict) else part)


@budgets(60, 4000)
def test_safetensors(tmp_path, cases):
    folder = copy_toy("gpt2", tmp_path)
    fuzz_file(lambda: contents(open_toy("gpt2", folder)), folder / "model.safetensors", cases, mutate_safetensors)


@budgets(100, 6000)
def test_config_json(tmp_path, cases):
    folder = copy_toy("llama_tied", tmp_path)
    experts = resolve_architecture(ModelConfig(family="gpt_moe", layers=2, hidden=4, heads=2, vocab=4))
    originals = [path.read_bytes() for path in sorted(REFERENCES.glob("models/*/config.json"))]
    originals += [json.dumps(describe(arch)).encode() for arch in (experts, open_toy("llama_tied").architecture)]

    def read():
        contents(open_weights(str(folder), ModelConfig()))

    fuzz_file(read, folder / "config.json", cases, mutate_json, originals)


@budgets(40, 1500)
def test_index_of_shards(tmp_path, cases):
    folder = copy_toy("baichuan2_rope", tmp_path, "torch_files")
    index = folder / "pytorch_model.bin.index.json"
    fuzz_file(lambda: contents(open_toy("baichuan2_rope", folder)), index, cases, mutate_json)


@budgets(60, 4000)
@pytest.mark.parametrize(("name", "mutate"), [("cpm", mutate_pickle), ("baichuan2_rope", mutate_torch_zip)])
def test_torch_files(tmp_path, cases, name, mutate):
    folder = copy_toy(name, tmp_path, "torch_files")
    fuzz_file(lambda: contents(open_toy(name, folder)), max(folder.glob("*.bin")), cases, mutate)


@budgets(80, 4000)
def test_ckpt(tmp_path, cases):
    (path := tmp_path / "a.ckpt").write_bytes(protobuf(ckpt_tree()))
    fuzz_file(lambda: contents(open_weights(str(path), TINY)), path, cases, protobuf_mutator(ckpt_tree()))


@budgets(80, 4000)
def test_strategy_file(tmp_path, cases):
    write_ranks(tmp_path)
    mutate = protobuf_mutator(strategy_tree())
    fuzz_file(lambda: contents(open_weights(str(tmp_path), TINY)), tmp_path / "strategy.ckpt", cases, mutate)


@budgets(60, 3000)
@pytest.mark.parametrize("name", ["checkpoint_v1", "checkpoint_v2", "checkpoint_v3"])
def test_manifest(tmp_path, cases, name):
    folder = shutil.copytree(REFERENCES / name, tmp_path / name)

    def read():
        weights = open_start(toy_config("gpt2"), open_checkpoint(folder))
        assert weights.step >= 0 and isinstance(weights.state, dict)
        contents(weights, STATE_KINDS)
        contents(for_inference(weights))

    fuzz_file(read, folder / "manifest.json", cases, mutate_manifest)


@budgets(30, 1000)
def test_no_damage_to_a_slice_is_read_as_weights(tmp_path, cases):
    folder = shutil.copytree(REFERENCES / "checkpoint_v1", tmp_path / "checkpoint")
    expected = {key: values.tobytes() for key, values in contents(open_checkpoint(folder)).items()}

    def read():
        assert {key: values.tobytes() for key, values in contents(open_checkpoint(folder)).items()} == expected

    fuzz_file(read, folder / "weights-00001.safetensors", cases)


@budgets(40, 2000)
@pytest.mark.parametrize(
    ("file", "mutate"),
    [
        ("adapter_config.json", mutate_json),
        ("mindllm.json", mutate_json),
        ("adapter_model.safetensors", mutate_safetensors),
    ],
)
def test_peft_folder(tmp_path, cases, file, mutate):
    theirs = toy_config("gpt2", {"weights": str(REFERENCES / "adapters/gpt2")})
    export_adapter(open_start(theirs), None, folder := tmp_path / "adapter")
    config = toy_config("gpt2", {"weights": str(folder)})
    with np.errstate(all="ignore"):
        fuzz_file(lambda: contents(for_inference(open_start(config))), folder / file, cases, mutate)
