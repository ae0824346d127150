"""The ways in which a command fails, and what keeps their messages short."""

from collections.abc import Sequence

_MOST_LISTED = 12


class UserError(Exception):
    """A mistake in what the user gave. The message names the file, the place, the cause and the remedy."""


class RunError(Exception):
    """A run or a check that failed although its input was valid."""


class Unrecoverable(RunError):
    """A failure that a restart would only repeat."""


def brief(text: object, most: int = 200) -> str:
    """Something from a file, on one line and with nothing that a terminal would obey."""
    text = str(text)
    shown = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text[:most])
    return shown + "..." * (len(text) > most)


def listed(items: Sequence[object]) -> str:
    rest = len(items) - _MOST_LISTED
    return ", ".join(map(brief, items[:_MOST_LISTED])) + (f" and {rest} more" if rest > 0 else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")
