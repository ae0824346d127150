"""From a file, its bases and the overrides to a validated `Config`."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from mindllm import storage
from mindllm.config.document import Document, Key, dotted, read_file, read_override
from mindllm.config.issues import explain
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
