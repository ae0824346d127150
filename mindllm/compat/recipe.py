"""A legacy file on its way to a `Config`, and the rules for what can become of each of its keys.

One table of rules decides behaviour, notices and the page of keys alike.
"""

import difflib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from mindllm import storage
from mindllm.config.document import Document, Key
from mindllm.config.loading import MAX_MISTAKES, fields, raise_all, wrong_value
from mindllm.errors import brief
from mindllm.families import find_family

_RESPELLED = {"CheckpointMointor": "CheckpointMonitor"}  # as MindFormers 1.0 has it
_UNUSED = "the file's other settings leave them unused"
_ALWAYS = ("layers", "hidden", "heads", "ffn", "vocab")


@dataclass(frozen=True)
class KeyRule:
    keys: str
    """Dotted keys with spaces between them. `block.{a b}` stands for `block.a block.b`."""
    text: str
    type: Any = None
    """Of the value. A key without one is never read, and whatever is nested in it goes with it."""
    default: Any = None
    to: str | None = None
    """The native key that takes the value as it is."""
    accepted: tuple[Any, ...] | None = None
    """The values that ask for nothing. Any other is refused."""

    @property
    def names(self) -> list[str]:
        groups = re.findall(r"([^\s{]+)(?:\{([^}]*)\})?", self.keys)
        return [prefix + name for prefix, names in groups for name in names.split() or [""]]

    @property
    def is_ignored(self) -> bool:
        return self.type is None


def copied(keys: str, type: Any, to: str, default: Any = None) -> KeyRule:
    return KeyRule(keys, f"`{to}`", type, default, to=to)


def read(keys: str, type: Any, text: str, default: Any = None) -> KeyRule:
    """For keys that the translation combines. One that it has no occasion to read is listed as having no effect."""
    return KeyRule(keys, text, type, default)


def ignored(keys: str, reason: str) -> KeyRule:
    return KeyRule(keys, reason)


def refused(keys: str, reason: str, unless: tuple[Any, ...] = ()) -> KeyRule:
    return KeyRule(keys, reason, type(unless[0]) if unless else object, accepted=unless)


class Table(dict[str, KeyRule]):
    """The rule of each key of one kind of file. `lists` are the keys that hold a list of blocks, each with a `type`."""

    def __init__(self, kind: str, rules: Iterable[KeyRule], lists: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.kind, self.rules, self.lists = kind, tuple(rules), lists
        for rule in self.rules:
            for name in rule.names:
                assert name not in self, name
                self[name] = rule
        self.blocks = {name[: dot.start()] for name in self for dot in re.finditer(r"\.", name)}


def grouped(keys: list[str]) -> str:
    """Keys that share a block are written as `block.{a, b}`."""
    parts = []
    for block, group in itertools.groupby(keys, lambda key: key.rpartition(".")[0]):
        names = [key.rpartition(".")[2] for key in group]
        joined = ", ".join(names)
        parts.append(joined if not block else f"{block}.{joined}" if len(names) == 1 else f"{block}.{{{joined}}}")
    return ", ".join(parts)


class Recipe:
    """Every key ends up read, listed as having no effect, or refused."""

    def __init__(
        self, name: str, table: Table, file: Document, overrides: list[Document], screen: "Screen | None" = None
    ) -> None:
        self.name, self.table = name, table
        self.translated = Document()
        self.native: list[Document] = []
        """The native keys among the legacy ones, which apply after the translation."""
        self.warnings: list[str] = []
        self._values: dict[str, Any] = {}
        self._places: dict[str, str] = {}
        self._read: set[str] = set()
        self._mistakes: list[str] = []
        self._overridden: set[str] = set()
        self._assumed: dict[str, Any] = {}
        self._unknown: list[tuple[str, str]] = []
        for document in (file, *overrides):
            self.native.append(Document())
            for key, value, place in self._leaves(document, document.values, (), ""):
                self._values[key], self._places[key] = value, place
                if document is not file:
                    self._overridden.add(key)
        self._values = {key: value for key, value in self._values.items() if value not in (None, "")}
        if screen:
            screen(self)
            self.raise_mistakes()
        for key, place in self._unknown:
            self._note(f"{place}: {key}: unknown key. {self._suggestion(key)}")
        self._values = {key: self._typed(key, value) for key, value in self._values.items()}
        self.raise_mistakes()

    def __getitem__(self, key: str) -> Any:
        """The value of a key, else its default."""
        self._read.add(key)
        return self._values.get(key, self._assumed.get(key, self.table[key].default))

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        """The keys that are given, in the file's order."""
        return iter(self._values)

    def spelling(self, *keys: str) -> str:
        """Of several names for one thing, one that is overridden, else the first that is given, else the first."""
        return min(keys, key=lambda key: (key not in self, not self.is_overridden(key) and key in self))

    def assume(self, key: str, value: Any, place: str | None = None) -> None:
        """Another default for a key. `place` is the file that it comes from."""
        if key not in self and value is not None:
            self._places |= {key: place} if place else {}
            self._assumed[key] = self._typed(key, value)

    def peek(self, key: str) -> Any:
        """The value of a key, which does not count as read."""
        return self._values.get(key)

    def checked(self, key: str) -> Any:
        """For a screen: the value of a key, else its default. One of the wrong type is refused at once."""
        value = self._typed(key, self._values[key]) if key in self else self.table[key].default
        self.raise_mistakes()
        return value

    def existing_path(self, key: str) -> str | None:
        """The value of a key if it is a URL or a path that exists. Otherwise the key does not count as read."""
        path = self.peek(key)
        return self[key] if isinstance(path, str) and storage.may_exist(path) else None

    def is_overridden(self, key: str) -> bool:
        return key in self._overridden

    def set(self, native: str, value: Any, source: str | None = None) -> None:
        """Give a native key its value. A mistake in it is reported at the legacy key `source`."""
        key = tuple(native.split("."))
        _put(self.translated.values, key, value)
        if source in self._places:
            self.translated.places[key] = f"{self._places[source]} ({source})"

    def copy(self, native: str, source: str) -> None:
        if self[source] is not None:
            self.set(native, self[source], source)

    def mark_read(self, key: str) -> None:
        self._read.add(key)

    def warn(self, key: str, text: str) -> None:
        self._read.add(key)
        self.warnings.append(self._about(key, text))

    def refuse(self, key: str, text: str) -> None:
        self._note(self._about(key, text))

    def raise_mistakes(self) -> None:
        raise_all(self._mistakes)

    def without_effect(self) -> dict[str, list[str]]:
        """The keys that were given and not read, by the reason. A block of which none was read stands for them all."""
        given = [key for key in self.table if key in self._values]
        wanted = {_top(key) for key in given if not self.table[key].is_ignored}
        idle = wanted - {_top(key) for key in given if key in self._read}
        reasons: dict[str, list[str]] = {}
        for key in given:
            if key not in self._read and _top(key) not in idle:
                reasons.setdefault(self.table[key].text if self.table[key].is_ignored else _UNUSED, []).append(key)
        unused = [*dict.fromkeys(_top(key) for key in given if _top(key) in idle), *reasons.pop(_UNUSED, [])]
        return reasons | ({_UNUSED: unused} if unused else {})

    def _note(self, mistake: str) -> None:
        self._mistakes.append(mistake)
        if len(self._mistakes) > MAX_MISTAKES:
            self.raise_mistakes()

    def _about(self, key: str, text: str) -> str:
        nearby = (place for other, place in self._places.items() if _top(other) == _top(key))
        return f"{self._places.get(key) or next(nearby, self.name)}: {key}: {text}"

    def _leaves(self, document: Document, values: Any, path: Key, prefix: str) -> Iterator[tuple[str, Any, str]]:
        for part, name, value in _entries(values):
            key, inner = prefix + name, (*path, part)
            place = _place(document, inner)
            is_block = isinstance(value, dict) or (key in self.table.lists and _is_list_of_blocks(value))
            if is_block and key in self.table.blocks:
                yield from self._leaves(document, value, inner, f"{key}.")
            elif key in self.table:
                yield key, value, place
            elif key in self.table.blocks:
                if value not in (None, []):
                    self._note(f"{place}: {key}: expected a block of keys.")
            elif key in _native_keys():
                _put(self.native[-1].values, inner, value)
                self.native[-1].places |= {k: v for k, v in document.places.items() if k[: len(inner)] == inner}
            else:
                self._unknown.append((brief(key), place))

    def _suggestion(self, key: str) -> str:
        block, _, name = key.rpartition(".")
        known = (other.rpartition(".") for other in (*self.table, *sorted(self.table.blocks), *_native_keys()))
        if nearest := difflib.get_close_matches(name, [last for first, _, last in known if first == block], 1, 0.75):
            return f"Did you mean `{nearest[0]}`?"
        return f"docs/migration.md lists the keys of {self.table.kind}. Remove it if the run can do without it."

    def _typed(self, key: str, value: Any) -> Any:
        rule = self.table[key]
        if rule.is_ignored:
            return value
        try:
            value = _adapter(rule.type).validate_python(value)
        except ValidationError as error:
            self.refuse(key, wrong_value(error.errors()))
            return None
        if rule.accepted is not None:
            self._read.add(key)
            if value not in rule.accepted:
                remedy = f"Set it to {' or '.join(map(str, rule.accepted))}" if rule.accepted else "Remove it"
                self.refuse(key, f"{rule.text}. {remedy}.")
        return value


Screen = Callable[[Recipe], None]
"""Refuses a file as a whole, before its keys are judged one by one. The values that it sees may be of any type."""


def _top(key: str) -> str:
    return key.partition(".")[0]


def _entries(values: Any) -> Iterator[tuple[str | int, str, Any]]:
    """The place, name and value of what a block holds. In a list of blocks, the name is the `type`."""
    if isinstance(values, dict):
        yield from ((name, name, value) for name, value in values.items())
    else:
        yield from ((i, _RESPELLED.get(item["type"], item["type"]), item) for i, item in enumerate(values))


def _is_list_of_blocks(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(v, dict) and isinstance(v.get("type"), str) for v in value)


def _place(document: Document, key: Key) -> str:
    """An override records the place of its last key alone."""
    return document.places.get(key) or next(iter(document.places.values()))


def _put(values: dict[Any, Any], key: Key, value: Any) -> None:
    for part in key[:-1]:
        values = values.setdefault(part, {})
    values[key[-1]] = value


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False))


@functools.cache
def _native_keys() -> list[str]:
    return [key for key, _ in fields()]


def set_shape(recipe: Recipe, family: str, shape: dict[str, Any], sources: dict[str, str]) -> None:
    """`shape` holds the fields of `Architecture` that the file decides, and `sources` the keys that they come from."""
    presets, smallest = find_family(family).presets, find_family(family).smallest
    wanted = replace(smallest, **shape)
    size = next((size for size, arch in presets.items() if arch == replace(wanted, positions=arch.positions)), None)
    recipe.set("model.family", family, sources["family"])
    recipe.set("model.size", size, sources["hidden"])
    implied = presets[size] if size else replace(smallest, kv_heads=wanted.heads)
    for key, value in shape.items():
        differs = value > implied.positions if key == "positions" else value != getattr(implied, key)
        if differs or (size is None and key in _ALWAYS):
            recipe.set(f"model.{key}", vars(value) if key == "rope_scaling" else value, sources.get(key))
