"""YAML as plain data that remembers where each key was written.

Every scalar but null stays text, and the schema decides its type. So `1e-5` is a number where a number is
expected, and `no` or `910` is a name where a name is.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from mindllm import storage
from mindllm.errors import UserError, brief

Key = tuple[str | int, ...]

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_NODES = 100_000  # keys and values

_TOO_DEEP = f"values nest more than {MAX_DEPTH} levels deep. Look for unclosed brackets, or an alias inside its anchor."
_TOO_LARGE = f"this holds more than {MAX_NODES:,} keys and values, or {MAX_BYTES:,} characters. Is it a data file?"
_NULLS = {"", "~", "null", "Null", "NULL", "None"}
_SUSPECTS = {
    "\t": "Indent with spaces, not tabs.",
    "\u00a0": "Replace the no-break space near here with a plain one.",
    "\u3000": "Replace the full-width space near here with a plain one.",
    "：": "Replace the full-width colon near here with a plain colon and a space.",
    "\\": "Put text that has a backslash in single quotes.",
}
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}


def dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).removeprefix(".")


@dataclass
class Document:
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, str] = field(default_factory=dict)
    duplicates: list[str] = field(default_factory=list)
    """One message for each key that is written twice."""


def read_file(path: Path) -> Document:
    name = storage.address(path)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        remedy = " Outside a checkout, `mindllm init` writes the recipes." if name.startswith("configs/") else ""
        raise UserError(f"{name}: cannot read the config file: {error.strerror}.{remedy}") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{name}: a config file may hold at most {MAX_BYTES:,} bytes. Is this a data file?")
    reader = _Reader(name, numbered=True)
    values = reader.read(content, ())
    if not isinstance(values, dict):
        found = "is empty" if values is None else "is not made of `key: value` lines"
        raise UserError(f"{name}: the file {found}. `mindllm init` writes an example.")
    return Document(values, reader.places, reader.duplicates)


def read_override(override: str) -> Document:
    """Read one `key.path=value` argument. A value in brackets, braces or quotes is YAML, and any other is literal."""
    head, slashes, _ = override.partition("://")  # The rest of a URL may hold a secret.
    shown = brief(head + ("://..." if slashes else ""))
    reader = _Reader(f"override `{shown}`", numbered=False)
    name, equals, text = _plain(override, reader.source).partition("=")
    key, text = tuple(name.strip().split(".")), text.strip()
    if not equals or not all(key) or len(key) > MAX_DEPTH:
        raise UserError(f"`{shown}` is not an override. Write key.path=value, such as optimizer.lr=1e-5.")
    value: Any = None if text in _NULLS else text
    if text.startswith(("[", "{", '"', "'")):
        value = reader.read(text, key)
    reader.places[key] = reader.source
    for part in reversed(key):
        value = {part: value}
    return Document(value, reader.places, reader.duplicates)


def _plain(text: str, place: str) -> str:
    """Text that a file's name can hold. JSON spells a rare character as two halves, which are joined."""
    with suppress(UnicodeError):
        if "\0" not in text:
            return text.encode("utf-16", "surrogatepass").decode("utf-16")
    raise UserError(f"{place}: `{brief(text.partition('://')[0])}` is not plain Unicode text. Write it in UTF-8.")


class _PastLimit(yaml.MarkedYAMLError):
    pass


class _Loader(yaml.BaseLoader):
    """Stops at the limits as it reads, because PyYAML is slow, and its time grows with the square of the depth."""

    nodes = 0

    def fetch_more_tokens(self) -> None:
        if self.flow_level + len(self.indents) > MAX_DEPTH:
            raise _PastLimit(problem=_TOO_DEEP, problem_mark=self.get_mark())
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):
            raise yaml.MarkedYAMLError(problem="found a number out of range", problem_mark=self.get_mark()) from None

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.nodes += 1
        if self.nodes > MAX_NODES:
            raise _PastLimit(problem=_TOO_LARGE, problem_mark=self.get_mark())
        return super().compose_node(parent, index)


class _Reader:
    def __init__(self, source: str, numbered: bool) -> None:
        self.source, self.numbered = source, numbered
        self.places: dict[Key, str] = {}
        self.duplicates: list[str] = []
        self._nodes = self._characters = 0

    def read(self, content: bytes | str, key: Key) -> Any:
        try:
            node = yaml.compose(content, _Loader)
        except _PastLimit as error:
            raise UserError(f"{self._place(error.problem_mark)}: {error.problem}") from None
        except yaml.MarkedYAMLError as error:
            raise UserError(self._syntax_message(error)) from None
        except yaml.reader.ReaderError as error:
            place, cause = self.source, f"the character at position {error.position} is a control character"
            if isinstance(content, bytes) and error.encoding != "unicode":
                place, cause = f"{place}:{len(content[: error.position + 1].splitlines())}", "this line is not Unicode"
            raise UserError(f"{place}: {cause}. Save the file as UTF-8 text.") from None
        return None if node is None else self._value(node, key, len(key))

    def _syntax_message(self, error: yaml.MarkedYAMLError) -> str:
        context = error.context or ""
        if error.context_mark and self.numbered:
            context += f" from line {error.context_mark.line + 1}"
        cause = ", ".join(brief(part) for part in (context, error.problem) if part)
        remedy = "Check indentation, colons and brackets."
        if mark := error.problem_mark:
            nearby = str(mark.buffer).splitlines()[max(mark.line - 2, 0) : mark.line + 1]
            text = "".join(line.partition("#")[0] for line in nearby)
            remedy = next((advice for character, advice in _SUSPECTS.items() if character in text), remedy)
        return f"{self._place(error.problem_mark)}: this is not valid YAML: {cause}. {remedy}"

    def _place(self, mark: Any) -> str:
        return f"{self.source}:{mark.line + 1}" if self.numbered and mark else self.source

    def _value(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self._admit(node, depth)
        if isinstance(node, yaml.ScalarNode):
            is_null = node.style is None and node.value in _NULLS
            return None if is_null else _plain(node.value, self._place(node.start_mark))
        if isinstance(node, yaml.MappingNode):
            return self._inherited(node, key, depth) | self._own(node, key, depth)
        self.places.update({(*key, index): self._place(item.start_mark) for index, item in enumerate(node.value)})
        return [self._value(item, (*key, index), depth + 1) for index, item in enumerate(node.value)]

    def _admit(self, node: yaml.Node, depth: int) -> None:
        """The limits once more, now that each alias counts as all that it stands for."""
        place = self._place(node.start_mark)
        self._nodes += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if depth > MAX_DEPTH:
            raise UserError(f"{place}: {_TOO_DEEP}")
        if self._nodes > MAX_NODES or self._characters > MAX_BYTES:
            raise UserError(f"{place}: with its aliases expanded, {_TOO_LARGE}")
        if node.tag not in _TAGS:
            raise UserError(f"{place}: the tag {brief(node.tag)} is not supported. Write a plain value.")

    def _inherited(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        """What `<<` brings in. Of several blocks, the first wins."""
        values: dict[str, Any] = {}
        for name_node, merge in reversed(node.value):
            if name_node.value == "<<":
                for other in reversed(merge.value) if isinstance(merge, yaml.SequenceNode) else [merge]:
                    if not isinstance(other, yaml.MappingNode):
                        place = self._place(name_node.start_mark)
                        raise UserError(f"{place}: `<<` takes a block of keys, or a list of blocks.")
                    values |= self._value(other, key, depth + 1)
        return values

    def _own(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name_node, value_node in node.value:
            self._admit(name_node, depth)
            place = self._place(name_node.start_mark)
            if not isinstance(name_node, yaml.ScalarNode):
                raise UserError(f"{place}: a key must be a plain name.")
            if (name := _plain(name_node.value, place)) == "<<":
                continue
            child = (*key, name)
            if name in values:
                cause = f"already set at {self.places[child]}. Keep one."
                self.duplicates.append(f"{place}: {brief(dotted(child))}: {cause}")
            self.places[child] = place
            values[name] = self._value(value_node, child, depth + 1)
        return values
