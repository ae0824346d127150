"""An architecture to and from the config.json of a Hugging Face folder."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from mindllm import storage
from mindllm.config.model import ModelConfig
from mindllm.errors import UserError, brief
from mindllm.families import FAMILIES, family_names, find_family
from mindllm.families.family import Family, HfConfig
from mindllm.families.registry import check_shape
from mindllm.spec.architecture import NOT_EXPORTED, Architecture
from mindllm.storage.parsing import wrap_errors

logger = logging.getLogger(__name__)

CONFIG = "config.json"


# Published configs name neither the head nor the position scheme, so an export records them under this key.
RECORD = "mindllm"
_RECORD_VERSION = 1
_RECORDED = ("family", "head", "position_scheme")


def read_description(path: Path, model: ModelConfig) -> Architecture:
    """`model` settles the family where the file leaves it open."""
    config = storage.read_json(path)
    with wrap_errors(path, "Compare it with the config.json that was published with these weights."):
        record = config.get(RECORD, {})
        if record and record["version"] != _RECORD_VERSION:
            raise UserError(f"{path}: its `{RECORD}` entry is not of version {_RECORD_VERSION}, so upgrade mindllm.")
        family = _family(path, config, record.get("family") or model.family)
        fields = family.from_hf(config) | {key: record[key] for key in _RECORDED if record}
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
    ModelConfig.model_validate(block | {"experts": arch.experts or None})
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
