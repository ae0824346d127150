"""A Hugging Face folder: its config.json and its weights."""

import json
import logging
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from mindllm import storage
from mindllm.config.model import ModelConfig
from mindllm.errors import UserError, brief, listed
from mindllm.families import FAMILIES, family_names, find_family
from mindllm.families.family import Family, HfConfig, fp8_block
from mindllm.families.naming import Naming
from mindllm.families.shapes import check_shape
from mindllm.formats.arrays import Array, DamagedFile
from mindllm.formats.fp8 import dequantized
from mindllm.formats.safetensors import open_safetensors
from mindllm.formats.torch import open_torch
from mindllm.formats.weights import Weights, logical_arrays, naming_for
from mindllm.spec.architecture import NOT_EXPORTED, Architecture
from mindllm.storage.parsing import wrap_errors

logger = logging.getLogger(__name__)


CONFIG = "config.json"


# Published configs name neither the head nor the position scheme, so an export records them under this key.
RECORD = "mindllm"
_RECORD_VERSION = 1
_RECORDED = ("family", "head", "position_scheme")
FETCHED = ("*.json", "*.model", "merges.txt", "*.py", "*.jinja")  # from a hub or a bucket, besides the tensors
SAFETENSORS = "model.safetensors"
INDEX_SUFFIX = ".index.json"
_CONTAINERS: dict[str, Callable[[Path], dict[str, Array]]] = {
    SAFETENSORS: open_safetensors,
    "pytorch_model.bin": open_torch,
}


def read_description(path: Path, model: ModelConfig) -> Architecture:
    """`model` settles the family where the file leaves it open."""
    config = storage.read_json(path)
    with wrap_errors(path, "Compare it with the config.json that was published with these weights."):
        record = config.get(RECORD, {})
        if record and record["version"] != _RECORD_VERSION:
            raise UserError(f"{path}: its `{RECORD}` entry is not of version {_RECORD_VERSION}, so upgrade mindllm.")
        family = _family(path, config, record.get("family") or model.family)
        try:
            fields = family.from_hf(config) | {key: record[key] for key in _RECORDED if record}
        except UserError as error:
            raise UserError(f"{path}: {error}") from error
        return parse_architecture(replace(family.smallest, **fields).as_json())


def describe(arch: Architecture) -> dict[str, Any]:
    """The config.json of an architecture, unless the family's readers would build another model from it."""
    family = find_family(arch.family)
    config = {"model_type": family.model_type, **family.to_hf(arch)}
    understood = vars(replace(family.smallest, **family.from_hf(config)))
    lost = [
        f"{key} = {value}" for key, value in vars(arch).items() if value != understood[key] and key not in NOT_EXPORTED
    ]
    if understood["head"] == "normalized" and arch.head == "plain":
        lost.remove("head = plain")
        logger.warning("The head is plain, and config.json records that, but %s's own code normalises it.", arch.family)
    if lost:
        remedy = " Add model.head=plain to fold the normalisation in." if "head = normalized" in lost else ""
        raise UserError(f"Other tools cannot build a {arch.family} model with {', '.join(lost)}.{remedy}")
    return config | {RECORD: {"version": _RECORD_VERSION, **{key: getattr(arch, key) for key in _RECORDED}}}


def parse_architecture(fields: dict[str, Any]) -> Architecture:
    """Raises ValueError for fields from a file that make no architecture."""
    arch = TypeAdapter(Architecture).validate_json(json.dumps(fields))
    # A file is held to the ranges of the blocks that could have made it.
    block = {key: value for key, value in vars(arch).items() if key in ModelConfig.model_fields}
    absent = ("experts", "expert_ffn", "kv_lora_rank", "rope_head_dim", "v_head_dim")
    ModelConfig.model_validate(block | {key: block[key] or None for key in absent})
    if arch.family not in FAMILIES and arch.family not in family_names():
        raise ValueError(f"there is no family {arch.family!r}; if a package adds it, install that")
    try:
        check_shape(arch)
    except UserError as error:
        cause, *_remedy_for_a_config = str(error).replace("model.", "").split(". ")
        raise ValueError(cause) from error
    return arch


def _family(path: Path, config: HfConfig, named: str | None) -> Family:
    families = list(map(find_family, family_names()))
    candidates = [family for family in families if family.model_type == config["model_type"]]
    if not candidates:
        known = ", ".join(dict.fromkeys(family.model_type for family in families))
        raise UserError(f"{path}: model_type {brief(repr(config['model_type']))} is not supported. These are: {known}.")
    recognised = next((family for family in candidates if family.recognises(config)), None)
    family = recognised if named is None else next((family for family in candidates if family.name == named), None)
    if family is None:
        heads = " or ".join(f"{family.name} (a {family.smallest.head} head)" for family in candidates)
        cause = "nothing says which family this is" if named is None else f"this is no {brief(named)} model"
        raise UserError(f"{path}: {cause}. Set model.family to {heads}.")
    if recognised and recognised.smallest.head != family.smallest.head and RECORD not in config:
        logger.warning("These weights look like %s's, whose head differs from %s's.", recognised.name, family.name)
    return family


def is_weights_file(path: Path) -> bool:
    return any(path.match(_with_shards(name)) or path.name == name + INDEX_SUFFIX for name in _CONTAINERS)


def holds_weights(folder: Path) -> bool:
    return any(map(is_weights_file, folder.iterdir()))


def open_folder(folder: Path, model: ModelConfig) -> Weights:
    arch = read_description(folder / CONFIG, model)
    arrays = dequantized(_stored_arrays(folder), fp8_block(storage.read_json(folder / CONFIG)), folder)
    naming = naming_for(arch, "hf")
    arch = _with_stored_modules(arch, naming, arrays, folder)
    return Weights(architecture=arch, folder=folder, tensors=logical_arrays(arrays, naming, arch, folder))


def _with_stored_modules(arch: Architecture, naming: Naming, names: Collection[str], folder: Path) -> Architecture:
    """transformers drops the modules of multi-token prediction when it saves, and still declares them."""
    if not arch.mtp_depth:
        return arch
    fewer = replace(arch, mtp_depth=arch.mtp_depth - 1)
    last_module = naming.stored_tensors(arch).keys() - naming.stored_tensors(fewer).keys()
    if set(map(naming.bare, names)).intersection(map(naming.bare, last_module)):
        return arch
    logger.info("Leaving out a module of multi-token prediction: %s declares it, but its weights lack it.", folder)
    return _with_stored_modules(fewer, naming, names, folder)


def tensor_patterns() -> list[str]:
    """One for each form of the weights, the preferred one first."""
    return list(map(_with_shards, _CONTAINERS))


def holds_every_shard(folder: Path) -> bool:
    """Of the form that would be opened. Shards with no index cannot be counted."""
    with suppress(UserError):
        for container in _CONTAINERS:
            if any((folder / name).is_file() for name in (container, container + INDEX_SUFFIX)):
                return bool(_shards(folder, container))
    return False


def _with_shards(container: str) -> str:
    return container.replace(".", "*.")


def _stored_arrays(folder: Path) -> dict[str, Array]:
    for container, open_file in _CONTAINERS.items():
        arrays: dict[str, Array] = {}
        for shard in (shards := _shards(folder, container)):
            found = open_file(shard)
            if repeated := [name for name in found if name in arrays]:
                raise UserError(f"{shard} repeats tensors of another file: {listed(repeated)}. Remove the stale one.")
            arrays |= found
        if shards:
            return arrays
    names = " and no ".join(map(_with_shards, _CONTAINERS))
    raise UserError(f"{folder} holds no weights: there is no {names}. Copy or download them again.")


def _shards(folder: Path, container: str) -> list[Path]:
    index = folder / (container + INDEX_SUFFIX)
    if os.path.lexists(folder / container):
        names = {container}
    elif index.is_file():
        names = _indexed(index)
    else:
        names = {path.name for path in folder.glob(container.replace(".", "-*."))}
    if missing := sorted(name for name in names if not os.path.isfile(folder / name)):
        raise DamagedFile(f"{folder} lacks these files of its weights: {listed(missing)}. Copy or download them again.")
    return [folder / name for name in sorted(names)]


def _indexed(index: Path) -> set[str]:
    files = storage.read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(f, str) and Path(f).name == f for f in files.values()):
        raise UserError(f"{index}: `weight_map` must give, for each tensor, the name of a file in the same folder.")
    return set(files.values())
