"""Checkpoint speed beside plain safetensors, and the memory that a conversion takes.

python benchmarks/checkpoints.py speed [--folder DIR]
python benchmarks/checkpoints.py memory [--folder DIR]
python benchmarks/checkpoints.py growth [--folder DIR]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from mindllm import storage
from mindllm.checkpoint import open_checkpoint, write_manifest, write_part
from mindllm.families import FAMILIES
from mindllm.formats.arrays import BFLOAT16
from mindllm.formats.huggingface import describe
from mindllm.formats.safetensors import write_safetensors
from mindllm.spec.decoder import logical_tensors
from mindllm.spec.params import STATE_KINDS, TensorSlice

REPEATS = 5
SEVEN_B = FAMILIES["baichuan2"].presets["7b"]


def seconds(action):
    started = time.perf_counter()
    result = action()  # held until the clock is read, so that freeing it is not timed
    elapsed = time.perf_counter() - started
    del result
    return elapsed


def evict(folder):
    """Drop the files from the page cache, so that they are read from the disk."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def speed(folder):
    arch = replace(SEVEN_B, vocab=16000, hidden=1024, ffn=2752, layers=4)
    rng, specs = np.random.default_rng(0), logical_tensors(arch).values()
    slices = [TensorSlice(k, s.name, s.whole, rng.random(s.shape, np.float32)) for k in STATE_KINDS for s in specs]
    ours, theirs = folder / "mindllm", folder / "plain"

    def save():
        write_part(ours, 0, slices)
        write_manifest(ours, 1, arch, {}, step=1)

    def load():
        checkpoint = open_checkpoint(ours)
        return [checkpoint.read(tensor.kind, tensor.name, tensor.region) for tensor in slices]

    def save_plain():
        theirs.mkdir()
        save_file({f"{tensor.kind}/{tensor.name}": tensor.values for tensor in slices}, theirs / "all.safetensors")

    def sync_plain():
        with (theirs / "all.safetensors").open("rb") as file:
            os.fsync(file.fileno())

    def load_plain():
        return load_file(theirs / "all.safetensors")

    rounds = []
    for _ in range(REPEATS):
        storage.remove(ours)
        storage.remove(theirs)
        os.sync()
        saved, unsynced, synced = seconds(save), seconds(save_plain), seconds(sync_plain)
        warm = seconds(load), seconds(load_plain)
        evict(ours)
        evict(theirs)
        rounds.append(
            {
                "save, both flushed to the disk": (saved, unsynced + synced),
                "save, safetensors left in the page cache": (saved, unsynced),
                "load from the page cache": warm,
                "load from the disk": (seconds(load), seconds(load_plain)),
            }
        )
    size = sum(tensor.values.nbytes for tensor in slices) / 1e9
    print(f"{size:.2f} GB, median of {REPEATS}")
    for name in rounds[0]:
        own, peer = (statistics.median(each[name][side] for each in rounds) for side in (0, 1))
        print(
            f"{name:42} mindllm {size / own:5.2f} GB/s   safetensors {size / peer:5.2f} GB/s   ratio {peer / own:.2f}"
        )


def write_source(folder, arch):
    """Random bf16 weights as a Hugging Face folder. Gives the GB of each tensor."""
    layout = {name: (t.shape, BFLOAT16) for name, t in FAMILIES[arch.family].names["hf"].stored_tensors(arch).items()}
    if os.fork() == 0:  # a child's peak starts from its parent's, so the parent stays small
        rng = np.random.default_rng(0)
        values = (rng.integers(0x3C00, 0x3F00, shape, np.uint16).view(BFLOAT16) for shape, _ in layout.values())
        write_safetensors(folder / "source/model.safetensors", layout, values)
        os._exit(0)
    os.wait()
    storage.write_json(folder / "source/config.json", describe(arch))
    return [2 * np.prod(shape) / 1e9 for shape, _ in layout.values()]


def convert(folder, source, to):
    """By the real command. The source is then removed."""
    (folder / "run.yaml").write_text(f"output_dir: {folder / 'none'}\nmodel: {{weights: {folder / source}}}\n")
    command = ["-m", "mindllm", "export", "--config", folder / "run.yaml", "--to", to, "--out", folder / to]
    started, process = time.perf_counter(), subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The export failed.")
    print(f"to {to}: peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {time.perf_counter() - started:.0f} s")
    storage.remove(folder / source)


def memory(folder):
    """Baichuan2-7B cut to six layers, from Hugging Face to .ckpt and back."""
    sizes = write_source(folder, replace(SEVEN_B, layers=6))
    print(f"model {sum(sizes):.2f} GB, largest tensor {max(sizes):.2f} GB, bound {2 * max(sizes) + 1:.2f} GB")
    convert(folder, "source", "mindformers")
    convert(folder, "mindformers", "hf")


def growth(folder):
    """Qwen3-30B-A3B cut to 2 GB and to 20 GB. It needs 41 GB of disk."""
    for layers in (1, 16):
        sizes = write_source(folder, replace(FAMILIES["qwen3_moe"].smallest, layers=layers, vocab=90_000))
        print(f"model {sum(sizes):.1f} GB in {len(sizes):,} tensors, the largest of {max(sizes):.2f} GB")
        convert(folder, "source", "hf")
        storage.remove(folder / "hf")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "memory", "growth"])
    parser.add_argument("--folder", help="a folder on the disk to measure (default: the temporary one)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        {"speed": speed, "memory": memory, "growth": growth}[arguments.measure](Path(scratch))
