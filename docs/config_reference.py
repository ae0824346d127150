"""Rewrite the tables of keys at the end of config.md from the schema: `make docs`."""

import ast
import inspect
import itertools
import json
import types
import typing
from pathlib import Path

from mindllm.config import Config
from mindllm.config.loading import blocks
from mindllm.config.section import Section

PAGE = Path(__file__).with_name("config.md")
MARKER = "<!-- `make docs` writes the rest of this page from the schema. -->\n"
NAMES = {bool: "true or false", int: "integer", float: "number", str: "text"}


def kind(annotation) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return kind(arguments[0])
    if origin is typing.Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(kind(argument) for argument in arguments if argument is not type(None))
    if origin is tuple:
        return f"[{', '.join('...' if argument is ... else kind(argument) for argument in arguments)}]"
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return "keys"
    return NAMES.get(annotation) or annotation.__name__.lower()


def meanings(section: type[Section]) -> dict[str, str]:
    """The docstring under each field. Pydantic could read them, but then every command would wait for that."""
    bases = [base for base in section.__mro__ if issubclass(base, Section)]
    statements = [line for base in bases for line in ast.parse(inspect.getsource(base)).body[0].body]
    return {
        field.target.id: below.value.value
        for field, below in itertools.pairwise(statements)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def rows(section: type[Section], prefix: str, seen: set[type[Section]]) -> list[str]:
    """A list's kind of item is described once, under the first key that holds it."""
    lines, written = [], meanings(section)
    for name, info in section.model_fields.items():
        meaning = " ".join(written.get(name, "").split()).replace("|", "\\|")
        if isinstance(info.default, Section):
            lines += [
                f"| `{prefix}{name}` | block | | {meaning} |",
                *rows(type(info.default), f"{prefix}{name}.", seen),
            ]
            continue
        default = "required" if info.is_required() else "" if info.default in (None, ()) else shown(info.default)
        lines.append(f"| `{prefix}{name}` | {kind(info.annotation)} | {default} | {meaning} |")
        for item in set(blocks(info.annotation)) - seen:
            seen.add(item)
            lines += rows(item, f"{prefix}{name}{'[]' if typing.get_origin(info.annotation) is tuple else ''}.", seen)
    return lines


def shown(default) -> str:
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def reference() -> str:
    header = "\n\n| Key | Type | Default | Meaning |\n|---|---|---|---|\n"
    text = f"\n### Top level{header}"
    for line in rows(Config, "", set()):
        key, kind_of_value = (cell.strip(" `") for cell in line.split("|")[1:3])
        text += f"\n### `{key}`{header}" if kind_of_value == "block" and "." not in key else line + "\n"
    return text


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").split(MARKER)[0] + MARKER + reference(), encoding="utf-8")
