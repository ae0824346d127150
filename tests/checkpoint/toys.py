"""Toy models and helpers that the checkpoint tests share."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from mindllm.checkpoint import InitialState, open_start, open_weights, write_manifest, write_part
from mindllm.config import Config
from mindllm.config.cluster import ParallelConfig
from mindllm.config.model import ModelConfig
from mindllm.families import resolve_architecture
from mindllm.mesh import Mesh
from mindllm.spec.decoder import decoder_spec, logical_tensors
from mindllm.spec.params import STATE_KINDS, WEIGHTS
from mindllm.spec.placement import shards

REFERENCES = Path(__file__).parents[1] / "references"
MODELS = ["gpt2", "cpm", "baichuan_rope", "baichuan_alibi", "baichuan2_rope", "baichuan2_alibi"]
MODELS += ["llama_tied", "llama_biased", "qwen2", "qwen3", "bloom"]
OPTIONS = sorted(folder.name for folder in (REFERENCES / "options").iterdir())  # see make_options.py


def tiered(names):
    """A family's first toy is in the quick tier."""
    return [pytest.param(name, marks=[pytest.mark.ci] * ("-" in name)) for name in names]


def toy_folder(name):
    return REFERENCES / ("options" if name in OPTIONS else "models") / name


def model_block(name, **keys):
    """A toy's vocabulary cannot tell the two Baichuans apart."""
    return ModelConfig(**({"family": name.split("_")[0]} if "_" in name and name in MODELS else {}) | keys)


def open_toy(name, folder=None, **keys):
    return open_weights(str(folder or toy_folder(name)), model_block(name, **keys))


def copy_toy(name, tmp_path, kind=None):
    return shutil.copytree(REFERENCES / kind / name if kind else toy_folder(name), tmp_path / name)


def contents(source, kinds=(WEIGHTS,)):
    specs = logical_tensors(source.architecture)
    return {(kind, name): source.read(kind, name, spec.whole) for kind in kinds for name, spec in specs.items()}


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        assert (actual[key].shape, actual[key].tobytes()) == (values.shape, values.tobytes()), key


class RandomState:
    """A TensorSource with moments."""

    def __init__(self, architecture, seed=0):
        rng, specs = np.random.default_rng(seed), logical_tensors(architecture)
        self.architecture = architecture
        self.values = {(k, n): rng.standard_normal(s.shape, np.float32) for k in STATE_KINDS for n, s in specs.items()}

    def read(self, kind, name, region):
        return self.values[kind, name][region]


def rank_slices(source, parallel=None, rank=0):
    held = shards(decoder_spec(source.architecture), Mesh.of(parallel or ParallelConfig()), rank)
    held = [shard for shard in held if shard.is_first_replica and (shard.param.trained or shard.param.is_buffer)]
    return [tensor for shard in held for kind in STATE_KINDS for tensor in shard.slices(kind, shard.read(source, kind))]


def save(folder, source, step=1, base=None, **layout):
    parallel = ParallelConfig(**layout)
    ranks = parallel.dp * parallel.mp * parallel.pp
    for rank in range(ranks):
        write_part(folder, rank, rank_slices(source, parallel, rank))
    write_manifest(folder, ranks, source.architecture, {"step": step}, step=step, base=base)
    return folder


def toy_config(name, lora=None, **keys):
    return Config(model=model_block(name, **{"weights": str(toy_folder(name))} | keys), lora=lora)


def started(config):
    """The tensors that a new run of this config loads, with the architecture that it builds."""
    weights = open_start(config)
    arch = resolve_architecture(config.model, stored=weights and weights.architecture, lora=config.lora)
    start = InitialState(weights, arch, config.seed)
    start.architecture = arch
    return start


def save_adapter(folder, config, **layout):
    """The checkpoint of a run with this config, in which training has made the adapter random."""
    start = started(config)
    return save(folder, RandomState(start.architecture), base=start.base, **layout)


def flip_byte(path, position=-100):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)
