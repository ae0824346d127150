"""What other installed packages add, through entry points.

A config only chooses among the names that installed packages declare. It never names a module.
"""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, Literal

from mindllm.errors import UserError

Group = Literal["families", "formats", "callbacks"]


def names(group: Group) -> list[str]:
    return sorted(entry_points(group=f"mindllm.{group}").names)


def spelled(group: Group, name: str) -> str:
    """A name in any letter case. Ours are in lower case, and an installed one may be in another."""
    return name if name == name.lower() or name in names(group) else name.lower()


def known(group: Group, name: str, built_in: tuple[str, ...] = ()) -> str:
    """For the schema: `name`, or a ValueError that lists the choices. Nothing is imported."""
    if (found := spelled(group, name)) in built_in or found in names(group):
        return found
    choices = ", ".join(dict.fromkeys([*built_in, *names(group)]))
    remedy = f"Choose from {choices}, or install" if choices else "Install"
    raise ValueError(f"`{name:.60}` is not among the {group}. {remedy} the package that adds it")


@functools.cache
def load(group: Group, name: str) -> Any:
    point = _entry_point(group, name)
    with blamed(group, name):
        return point.load()


def module_file(group: Group, name: str) -> Path:
    load(group, name)
    return Path(sys.modules[_entry_point(group, name).module].__file__ or "")


@contextmanager
def blamed(group: Group, name: str) -> Iterator[None]:
    """An error in this block is the extension's, and its message says which package to turn to."""
    try:
        yield
    except Exception as error:
        point = _entry_point(group, name)
        raise UserError(
            f"`{name}` in mindllm.{group} ({point.value}) failed with {type(error).__name__}: "
            f"{str(error).rstrip('.')}. Mend or uninstall the package {_package(point)}."
        ) from error


def _entry_point(group: Group, name: str) -> EntryPoint:
    first, *others = points = list(entry_points(group=f"mindllm.{group}", name=name))
    if others:
        packages = " and ".join(sorted(map(_package, points)))
        raise UserError(f"The packages {packages} each add `{name}` to mindllm.{group}. Keep one.")
    return first


def _package(point: EntryPoint) -> str:
    return point.dist.name if point.dist else point.module
