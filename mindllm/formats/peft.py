"""The adapter folders of Hugging Face's PEFT."""

import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mindllm import storage
from mindllm.config.model import Lora
from mindllm.errors import UserError, brief
from mindllm.families.family import positive, require
from mindllm.families.naming import Naming
from mindllm.formats.adapters import (
    TABLES,
    Adapter,
    Factors,
    adaptable_layers,
    logical_adapter,
    read_factors,
    stored_factors,
)
from mindllm.formats.arrays import FLOATS, Array, row_blocks, whole
from mindllm.formats.safetensors import open_safetensors, write_safetensors
from mindllm.formats.torch import open_torch
from mindllm.formats.weights import Base, Weights, naming_for
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import decoder_spec
from mindllm.storage.parsing import layer_pattern, wrap_errors

CONFIG = "adapter_config.json"
SAFETENSORS = "adapter_model.safetensors"
RECORD = "mindllm.json"  # apart, since PEFT warns of keys that it does not know
_RECORD_VERSION = 1
MAX_SCALE = 1e6

_CONTAINERS = {SAFETENSORS: open_safetensors, "adapter_model.bin": open_torch}
_PREFIX, _SUFFIXES = "base_model.model.", (".lora_A.weight", ".lora_B.weight")

# Every other option must be off, so one that PEFT adds later is refused and not ignored.
_READ = {"peft_type", "task_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias"}
_READ |= {"init_lora_weights", "base_model_name_or_path", "modules_to_save", "ensure_weight_tying"}
_TOLD_BY_THE_TENSORS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"}
_WITHOUT_EFFECT = {"lora_dropout", "inference_mode", "auto_mapping", "peft_version", "revision", "eva_config"}
_WITHOUT_EFFECT |= {"megatron_core", "qalora_group_size", "runtime_config"}


def holds_adapter(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (CONFIG, *_CONTAINERS))


def recorded_base(folder: Path) -> Base | None:
    """Only our own exports have one."""
    if not (folder / RECORD).is_file():
        return None
    record = storage.read_json(folder / RECORD)
    with wrap_errors(folder / RECORD, "Delete that file to use the adapter without a check of its base."):
        if record["version"] != _RECORD_VERSION:
            raise ValueError(f"it has version {record['version']!r}, so upgrade mindllm")
        return Base.model_validate(record["base"])


def named_base(folder: Path) -> str:
    """For messages."""
    config = storage.read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    return brief(config.get("base_model_name_or_path") or "a model that it does not name")


def read_adapter(folder: Path, arch: Architecture) -> Adapter:
    naming = naming_for(arch.bare(), "hf")
    config = storage.read_json(folder / CONFIG)
    with wrap_errors(folder / CONFIG, "Mend it, or merge the adapter in PEFT and name the result in model.weights."):
        _check_options(config)
        arrays = {naming.bare(name): array for name, array in _stored_arrays(folder).items()}
        tables = _take_tables(arrays, config, naming, arch)
        factors = read_factors(arrays, _SUFFIXES, naming, arch, folder)
        rank_of, alpha_of = _setting(config, "r", "rank_pattern"), _setting(config, "lora_alpha", "alpha_pattern")
        scale = _scale(config, config["lora_alpha"], config["r"])
        for layer, (a, b) in factors.items():
            if rank_of(layer) != len(a):
                raise ValueError(f"it gives {layer} the rank {rank_of(layer)}, but its tensors have {len(a)}")
            b *= _scale(config, alpha_of(layer), len(a)) / scale
    lora, tensors = logical_adapter(factors, scale, naming, arch)
    saved = {TABLES[module]: array for module, array in tables.items()}
    return Adapter(lora.model_copy(update={"modules_to_save": tuple(tables)}), {**tensors, **saved})


def write_adapter(weights: Weights, lora: Lora, base: Base, out: Path) -> None:
    naming = naming_for(weights.architecture.bare(), "hf")
    layers, factors = adaptable_layers(naming, weights.architecture), stored_factors(weights, naming)
    tensors = {
        f"{_PREFIX}{layer}{suffix}": values
        for layer, both in factors.items()
        for suffix, values in zip(_SUFFIXES, both, strict=True)
    }
    saved = decoder_spec(weights.architecture).modules_to_save
    is_tied = weights.architecture.head == "tied"  # PEFT then needs the one table under both names.
    tables = {stored: TABLES["embedding" if is_tied else module] for module, stored in _table_names(naming).items()}
    tables = {stored: name for stored, name in tables.items() if name in saved}
    for stored, name in tables.items():
        tensors[_PREFIX + stored] = weights.tensors[name].read(whole(weights.tensors[name].shape))
    write_safetensors(out / SAFETENSORS, {name: (x.shape, x.dtype) for name, x in tensors.items()}, tensors.values())
    storage.write_json(out / RECORD, {"version": _RECORD_VERSION, "base": base.model_dump()})
    modules = [name.removesuffix(".weight") for name in naming.stored_tensors(weights.architecture.bare())]
    ranks = {_module(layer, modules, factors): len(a) for layer, (a, _) in factors.items()}
    fused = {module: rank for module, rank in ranks.items() if rank != lora.rank}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.weights,
        "inference_mode": True,
        "r": lora.rank,
        "lora_alpha": _tidy(lora.alpha),
        "lora_dropout": lora.dropout,
        "target_modules": list(ranks),
        "rank_pattern": fused,
        "alpha_pattern": {module: _tidy(lora.alpha * (rank // lora.rank)) for module, rank in fused.items()},
        "fan_in_fan_out": any(layers[layer].transposed for layer in factors),
        "bias": "none",
        "modules_to_save": [stored.split(".")[-2] for stored in tables] or None,
    }
    storage.write_json(out / CONFIG, config)


def _check_options(config: Mapping[str, Any]) -> None:
    require(config, "peft_type", "LORA")
    require(config, "task_type", "CAUSAL_LM", None)
    require(config, "bias", "none")
    require(config, "use_rslora", False, True)
    require(config, "init_lora_weights", True, False, "gaussian", "eva", "orthogonal")  # others change the base
    for key in sorted(config.keys() - _READ - _TOLD_BY_THE_TENSORS - _WITHOUT_EFFECT):
        if config[key]:
            raise ValueError(f"`{key}` is not supported")


def _table_names(naming: Naming) -> dict[str, str]:
    return {"embedding": naming.token_table, "head": "lm_head.weight"}


def _take_tables(
    arrays: dict[str, Array], config: Mapping[str, Any], naming: Naming, arch: Architecture
) -> dict[str, Array]:
    """The embedding and head. PEFT stores them as `modules_to_save`, and unasked where the vocabulary was resized."""
    names = {module: naming.bare(name) for module, name in _table_names(naming).items()}
    tables = {module: arrays.pop(name) for module, name in names.items() if name in arrays}
    stored = [f".{names[module].removesuffix('.weight')}" for module in tables]
    for listed in config.get("modules_to_save") or ():
        if not any(name.endswith(f".{naming.bare(listed)}") for name in stored) and not (
            config.get("ensure_weight_tying") and tables
        ):
            raise ValueError(f"`modules_to_save` names {brief(listed)}, which is no embedding or head that it holds")
    for module, array in tables.items():
        if array.shape[1:] != (arch.hidden,) or not array.shape[0] or array.dtype not in FLOATS:
            raise ValueError(
                f"its {names[module]} is {array.dtype} {list(array.shape)}, and the model's width is {arch.hidden}"
            )
    sizes = {array.shape[0] for array in tables.values()}
    if len(sizes) > 1 or (len(tables) == 1 and arch.head != "tied" and min(sizes) < arch.vocab):
        raise ValueError("its embedding and head would differ in their rows")
    if arch.head != "tied" or not tables:
        return tables
    if len(tables) == 2:
        embedding, head = tables.values()
        is_tied = all(np.array_equal(embedding.read(block), head.read(block)) for block in row_blocks(head.shape))
        return {"embedding": embedding} if is_tied else tables
    if config.get("ensure_weight_tying") or not config.get("modules_to_save"):
        return {"embedding": next(iter(tables.values()))}
    if "embedding" in tables or min(sizes) < arch.vocab:
        raise ValueError("it replaces only one half of a tied embedding and head")
    return tables


def _stored_arrays(folder: Path) -> dict[str, Array]:
    for container, open_file in _CONTAINERS.items():
        if (folder / container).is_file():
            return {name.removeprefix(_PREFIX): array for name, array in open_file(folder / container).items()}
    raise UserError(f"{folder} holds no {' and no '.join(_CONTAINERS)}. Copy the adapter again.")


def _setting(config: Mapping[str, Any], key: str, exceptions: str) -> Callable[[str], Any]:
    """A layer's value. The first pattern that matches the end of its name overrides the key."""
    default, patterns = positive(config, key), config.get(exceptions) or {}
    if not isinstance(patterns, dict):
        raise ValueError(f"`{exceptions}` must map patterns to numbers")
    values = [(layer_pattern(pattern, r"(?:^|\.)(?:{})$"), positive(patterns, pattern)) for pattern in patterns]
    return lambda layer: next((value for pattern, value in values if pattern.search(layer)), default)


def _scale(config: Mapping[str, Any], alpha: float, rank: int) -> float:
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    if not 1 / MAX_SCALE <= scale <= MAX_SCALE:
        raise ValueError(f"an alpha of {alpha} and a rank of {rank} make a scale beyond the limit of {MAX_SCALE:g}")
    return scale


def _module(layer: str, layers: Collection[str], factors: Mapping[str, Factors]) -> str:
    """The shortest ending that selects no layer without an adapter. GPT-2 has two `c_proj`, and experts have none."""
    parent, name = layer.split(".")[-2:]
    return name if all(other in factors for other in layers if other.endswith(f".{name}")) else f"{parent}.{name}"


def _tidy(number: float) -> float:
    """Some readers want a whole alpha as an integer."""
    return int(number) if float(number).is_integer() else number
