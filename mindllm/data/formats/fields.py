"""The fields of a record. What reads them is watched, so that none that is filled goes unused without a word."""

import ast
import json
import re
from collections.abc import Callable
from typing import Any

from mindllm.errors import brief

Note = Callable[[str, str], None]  # takes what is to be said of a source, and the item that it is said of, or ""

UNUSED = "these fields are filled, and are not used"
_MAX_LITERAL = 1 << 22  # characters; Python's parser takes a hundred times as many bytes
_BOOLEANS = {"true": True, "false": False, "yes": True, "no": False}


def ignore(cause: str, item: str) -> None:
    """A Note that goes nowhere."""


class BadRecord(ValueError):
    """One record cannot be used, and those after it can still be read. A sound one comes with a `remedy`."""

    def __init__(self, cause: str, remedy: str = "Mend the record, or set data.skip_bad_records: true") -> None:
        super().__init__(cause)
        self.remedy = remedy

    def __reduce__(self) -> tuple[Any, ...]:
        return BadRecord, (str(self), self.remedy)


class RecordFields:
    """Names are read in any letter case, and a null is an empty field. `within` is what holds these fields."""

    def __init__(self, value: Any, note: Note, within: str = "") -> None:
        if not isinstance(value, dict):
            raise BadRecord(f"expected an object with named fields, not {describe(value)}")
        self.values = {str(name).strip().lower(): field for name, field in value.items()}
        self.note, self.within = note, within
        self._read: set[str] = set()
        if len(self.values) < len(value):
            raise BadRecord("two of its fields have the same name, but for letter case or spaces")

    def filled(self, *names: str) -> str | None:
        """The first of these names whose field is filled."""
        for name in names:
            if name in self.values and is_filled(self.values[name]):
                return name
        return None

    def required(self, *names: str) -> str:
        """The first of some alternative names that is filled, else the first that is there."""
        if name := self.filled(*names) or next((name for name in names if name in self.values), None):
            return name
        raise BadRecord(f"the field {' or '.join(f'`{name}`' for name in names)} is missing")

    def take(self, name: str | None) -> Any:
        if name is None:
            return None
        self._read.add(name)
        return self.values.get(name)

    def text(self, name: str | None) -> str:
        return as_text(self.take(name), name) if name else ""

    def items(self, name: str | None) -> list[Any]:
        value = structured(self.take(name))
        if is_filled(value) and not isinstance(value, list):
            raise BadRecord(f"`{name}` must be a list, or the JSON of one, not {describe(value)}")
        return value if isinstance(value, list) else []

    def inner(self, value: Any, name: str) -> "RecordFields":
        return RecordFields(value, self.note, f"{self.within}{name}.")

    def close(self) -> None:
        if not self._read.issuperset(self.values):
            for name, value in self.values.items():
                if name not in self._read and is_filled(value):
                    self.note(UNUSED, f"`{brief(self.within + name, 60)}`" if name else "a column with no name")


def is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value) and not value.isspace() and value != "[]"
    return value is not None and value == value and value not in ([], {})  # pandas writes an empty cell as NaN.


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        try:
            value.isascii() or value.encode()
        except UnicodeEncodeError:
            raise BadRecord(f"`{name}` holds half of a surrogate pair, which is no character") from None
        return value
    if value is None or value != value:
        return ""
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    raise BadRecord(f"`{name}` must be text, not {describe(value)}")


def as_flag(value: Any) -> bool | None:
    """True or false, however a table spells it. None for anything else."""
    return _BOOLEANS.get(value.strip().lower()) if isinstance(value, str) else value if type(value) is bool else None


def structured(value: Any) -> Any:
    """The list or object that a text spells, as JSON or as pandas and NumPy print it. Any other value as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        if len(value) > _MAX_LITERAL:
            return value
    try:  # NumPy parts the items of an array by line ends, which no printed string holds.
        tree = ast.parse(re.sub(r"(?<=[})'\"\]])\n\s*(?=[{a'\"[])", ", ", value.strip()), mode="eval")
        return json.loads(json.dumps(ast.literal_eval(_Arrays().visit(tree))))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value


class _Arrays(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node


def describe(value: Any) -> str:
    return {"dict": "an object", "list": "a list", "str": "text"}.get(type(value).__name__) or brief(repr(value), 40)
