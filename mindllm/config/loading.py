"""From a file, its bases and the overrides to a validated `Config`, or to its mistakes in plain words."""

import difflib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from mindllm import storage
from mindllm.config.document import Document, Key, dotted, read_file, read_override
from mindllm.config.schema import Config
from mindllm.config.section import Section
from mindllm.errors import UserError, brief

Schema = TypeVar("Schema", bound=Section)

MAX_FILES = 64
MAX_MISTAKES = 20  # that are listed

# Two ways to say one thing. Setting either replaces the other where that was inherited.
_ALTERNATIVES = (
    ("train", "steps", "epochs"),
    ("optimizer", "warmup_steps", "warmup_fraction"),
    ("tokenizer", "path", "train_vocab"),
)
# What other toolkits call our keys.
_SYNONYMS = {
    "batch_size": "train.global_batch",
    "chunk_loss_num": "parallel.loss_chunks",
    "context_length": "data.seq_length",
    "context_parallel": "parallel.cp",
    "context_parallel_size": "parallel.cp",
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
    "pipeline_interleave": "parallel.interleave",
    "pipeline_stage": "parallel.pp",
    "pp_interleave_num": "parallel.interleave",
    "save_steps": "checkpoint.every",
    "tp": "parallel.mp",
    "virtual_pipeline": "parallel.interleave",
    "virtual_pipeline_model_parallel_size": "parallel.interleave",
    "virtual_stages": "parallel.interleave",
    "vocab_size": "model.vocab",
    "vpp": "parallel.interleave",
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


@dataclass(frozen=True)
class Origins:
    """Where each key was written, so that any later check can name the file and the line."""

    file: str = "config"
    places: dict[Key, str] = field(default_factory=dict)

    def place(self, key: Key) -> str:
        """A key that the user left out is placed at its block."""
        inside = (place for other, place in self.places.items() if other[: len(key)] == key)
        around = (self.places[key[:size]] for size in range(len(key), 0, -1) if key[:size] in self.places)
        return next(inside, None) or next(around, self.file)

    def describe(self, key: Key | str, message: str) -> str:
        path = tuple(key.split(".")) if isinstance(key, str) else key
        return f"{self.place(path)}: {brief(dotted(path)) or 'config'}: {message}"

    def refuse(self, mistakes: Iterable[tuple[Key | str, str]]) -> None:
        """Raise one error that lists the mistakes, if there are any."""
        raise_all(self.describe(key, message) for key, message in mistakes)

    @contextmanager
    def placing(self, block: str) -> Iterator[None]:
        """Give file and line to an error: those of the key with which its message starts, else those of `block`."""
        try:
            yield
        except UserError as error:
            key = re.split("[: ]", str(error))[0].split(".")
            is_named = key[0] in Config.model_fields
            message = f"{self.place(tuple(key))}: {error}" if is_named else self.describe(block, str(error))
            raise UserError(message) from None


def read_with_bases(path: str | os.PathLike[str]) -> list[Document]:
    """The files that `path` inherits from, in order, and then `path` itself."""
    return list(_with_bases(storage.fetch(path), (), []))


def with_overrides(config: Config, overrides: Sequence[str]) -> tuple[Config, Origins]:
    return validate(Config, "config", [Document(config.model_dump(mode="json")), *map(read_override, overrides)])


def dump_config(config: Config) -> str:
    """The resolved configuration, as YAML that `load_config` reads back unchanged."""
    return dump_values(config.model_dump(mode="json"))


def chosen_values(config: Config) -> dict[str, Any]:
    """The fewest keys that mean the same, as a person would write them."""
    values = config.model_dump(mode="json", exclude_defaults=True)
    for part in ("train", "eval"):
        if sources := values.get("data", {}).get(part):
            values["data"][part] = [source if len(source) > 1 else source["path"] for source in sources]
    return values


def dump_values(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "'" if value == "None" else style)

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, not any(isinstance(item, dict) for item in sequence))


def validate(schema: type[Schema], file: str, layers: Sequence[Document]) -> tuple[Schema, Origins]:
    values: dict[str, Any] = {}
    places: dict[Key, str] = {}
    for layer in layers:
        _drop_replaced(values, layer.values)
        values = merged(values, layer.values)
        places |= layer.places
    origins = Origins(file, places)
    messages: Iterable[str] = (message for layer in layers for message in layer.duplicates)
    try:
        config = schema.model_validate(values)
    except ValidationError as error:
        messages = itertools.chain(messages, itertools.starmap(origins.describe, explain(error, values, schema)))
    raise_all(messages)
    return config, origins


def _with_bases(path: Path, children: tuple[Path, ...], visited: list[Path]) -> Iterator[Document]:
    document = read_file(path)
    visited.append(path)
    bases = document.values.pop("base_config", None) or []
    place = document.places.get(("base_config",))
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, str):
            raise UserError(f"{place}: base_config: expected a file name, or a list of them.")
        beside = storage.fetch(path.parent / storage.local_path(base))
        candidates = [beside, Path(base)]
        found = next((candidate for candidate in candidates if os.path.isfile(candidate)), None)
        if found is None:
            cause = f"{brief(base)} is neither beside this file nor in the working directory"
            raise UserError(f"{place}: base_config: {cause}. Correct its name.")
        if found.resolve() in (lineage := (*children, path.resolve())):
            raise UserError(f"{place}: base_config: {base} inherits from this file in turn. Break the circle.")
        if len(visited) >= MAX_FILES:
            raise UserError(f"{place}: base_config: a config may be made of at most {MAX_FILES} files.")
        yield from _with_bases(found, lineage, visited)
    yield document


def merged(base: Any, layer: Any) -> Any:
    """Blocks merge key by key. Anything else, lists included, is replaced whole."""
    if not (isinstance(base, dict) and isinstance(layer, dict)):
        return layer
    return base | {name: merged(base.get(name), value) for name, value in layer.items()}


def _drop_replaced(inherited: dict[str, Any], layer: dict[str, Any]) -> None:
    for block, first, second in _ALTERNATIVES:
        old, new = inherited.get(block), layer.get(block)
        if isinstance(old, dict) and isinstance(new, dict):
            for given, replaced in ((first, second), (second, first)):
                if new.get(given) is not None:
                    old.pop(replaced, None)


def raise_all(messages: Iterable[str]) -> None:
    first = list(itertools.islice(messages, MAX_MISTAKES + 1))
    if len(first) == 1:
        raise UserError(first[0])
    if first:
        count = len(first) if len(first) <= MAX_MISTAKES else f"over {MAX_MISTAKES}"
        raise UserError("\n  ".join([f"the config has {count} mistakes:", *first[:MAX_MISTAKES]]))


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
