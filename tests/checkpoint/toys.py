"""Toy models and helpers that the checkpoint tests share."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mindllm.checkpoint import InitialState, open_start, open_weights, write_manifest, write_part
from mindllm.checkpoint.native import saved_tensors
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


def edit_config(folder, **keys):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))


def deepseek_with_module(folder, **keys):
    """The toy, with a module of multi-token prediction as DeepSeek stores its own. Gives all its tensors."""
    tensors, random = load_file(toy_folder("deepseek_v3") / "model.safetensors"), np.random.default_rng(0)
    shapes = {name.removeprefix("model.layers.1."): x.shape for name, x in tensors.items() if ".layers.1." in name}
    shapes |= {f"{norm}.weight": (14,) for norm in ("enorm", "hnorm", "shared_head.norm")} | {
        "eh_proj.weight": (14, 28)
    }
    module = {name: random.normal("norm" in name, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    module |= {"embed_tokens.weight": tensors["model.embed_tokens.weight"]}
    module |= {"shared_head.head.weight": tensors["lm_head.weight"]}
    tensors |= {f"model.layers.2.{name}": values for name, values in module.items()}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    shutil.copy(toy_folder("deepseek_v3") / "config.json", folder)
    edit_config(folder, **keys)
    return tensors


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
    saved = saved_tensors(source.architecture)
    held = [shard for shard in held if shard.is_first_replica and shard.param.stored_as[0].name in saved]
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
