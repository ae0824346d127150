"""The schema's complaints in plain words, with the nearest valid key."""

import difflib
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from mindllm.config.document import Key
from mindllm.config.schema import Config
from mindllm.config.section import Section
from mindllm.errors import brief

# What other toolkits call our keys.
_SYNONYMS = {
    "batch_size": "train.global_batch",
    "context_length": "data.seq_length",
    "data_parallel": "parallel.dp",
    "gradient_accumulation_steps": "train.micro_batch",
    "hidden_size": "model.hidden",
    "intermediate_size": "model.ffn",
    "learning_rate": "optimizer.lr",
    "max_grad_norm": "optimizer.clip_norm",
    "max_steps": "train.steps",
    "model_name_or_path": "model.weights",
    "model_parallel": "parallel.mp",
    "num_heads": "model.heads",
    "num_layers": "model.layers",
    "pipeline_stage": "parallel.pp",
    "save_steps": "checkpoint.every",
    "tp": "parallel.mp",
    "vocab_size": "model.vocab",
    "warmup_ratio": "optimizer.warmup_fraction",
}
_EXPECTED = {
    "bool": "true or false",
    "dict": "a block of keys",
    "float": "a number",
    "int": "a whole number",
    "model": "a block of keys",
    "list": "a list",
    "string": "text",
    "tuple": "a list",
}
_RELATIONS = {"gt": "above", "ge": "of at least", "lt": "below", "le": "of at most"}


def fields(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every key of the schema by its dotted name, each block before its keys."""
    for name, info in section.model_fields.items():
        yield prefix + name, info
        for block in blocks(info.annotation):
            yield from fields(block, f"{prefix}{name}.")


def blocks(annotation: Any) -> list[type[Section]]:
    """The kinds of block that a key of this type can hold."""
    if arguments := get_args(annotation):
        return [block for argument in arguments for block in blocks(argument)]
    return [annotation] if isinstance(annotation, type) and issubclass(annotation, Section) else []


def explain(error: ValidationError, values: dict[str, Any], schema: type[Section]) -> Iterator[tuple[Key, str]]:
    """One message for each wrong key. A key that takes several types fails once for each, and these are joined."""
    by_key: dict[Key, list[ErrorDetails]] = {}
    for detail in error.errors():
        by_key.setdefault(_key(detail, values), []).append(detail)
    parents = {key[:size] for key in by_key for size in range(len(key))}
    return ((key, _message(key, details, schema)) for key, details in by_key.items() if key not in parents)


def _key(detail: ErrorDetails, values: Any) -> Key:
    """The place of an error among the user's values, without the type names that pydantic adds."""
    key: list[str | int] = []
    for part in detail["loc"]:
        in_list = isinstance(values, list) and isinstance(part, int) and part < len(values)
        if in_list or (isinstance(values, dict) and part in values):
            key.append(part)
            values = values[part]
    if detail["type"] == "missing" and isinstance(values, dict):
        key.append(detail["loc"][-1])
    return tuple(key)


def _message(key: Key, details: list[ErrorDetails], schema: type[Section]) -> str:
    for detail in details:
        if detail["type"] == "extra_forbidden":
            return f"unknown key. {_suggestion(key, schema)}"
        if detail["type"] == "missing":
            return "an item of this list is missing." if isinstance(detail["loc"][-1], int) else "this key is required."
    return wrong_value(details)


def wrong_value(details: list[ErrorDetails]) -> str:
    for detail in details:
        if detail["type"] == "value_error":
            return f"{str(detail['ctx']['error']).rstrip('.')}."
    expected = " or ".join(dict.fromkeys(_expectation(detail) for detail in details))
    return f"expected {expected}, found {_shown(details[0]['input'])}."


def _expectation(detail: ErrorDetails) -> str:
    kind, _, fault = detail["type"].partition("_")
    if kind in _EXPECTED and fault in ("type", "parsing", "parsing_size", "from_float"):
        return _EXPECTED[kind]
    if kind in ("greater", "less"):
        ((relation, limit),) = detail["ctx"].items()
        return f"a number {_RELATIONS[relation]} {limit:{',' if isinstance(limit, int) else 'g'}}"
    if detail["type"] in ("too_short", "string_too_short"):
        return "a value"
    return detail["msg"].removeprefix("Input should be ").replace("Tuple should have", "a list of").split(" after")[0]


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a block of keys" if isinstance(value, dict) else f"a list of {len(value)}"
    return "nothing" if value in (None, "") else f"`{brief(value, 60)}`"


def _suggestion(key: Key, schema: type[Section]) -> str:
    *parents, name = (part for part in key if isinstance(part, str))
    known, block = [path for path, _ in fields(schema)], schema
    if "." in name and ".".join([*parents, name]) in known:
        return "In a file, write nested blocks; dotted keys are for the command line."
    for part in parents:
        if part in block.model_fields:  # or else a name that the user chose, such as a chip's
            block = blocks(block.model_fields[part].annotation)[0]
    siblings = {sibling: ".".join([*parents, sibling]) for sibling in block.model_fields}
    elsewhere = {path.rpartition(".")[2]: path for path in reversed(known)}
    anywhere = elsewhere | {other: path for other, path in _SYNONYMS.items() if path in known} | siblings
    for names, cutoff in ((siblings, 0.85), (anywhere, 0.8), (siblings, 0.6)):
        if nearest := difflib.get_close_matches(name[:60].lower(), names, n=1, cutoff=cutoff):
            return f"Did you mean `{names[nearest[0]]}`?"
    return f"The keys here are {', '.join(siblings)}."
