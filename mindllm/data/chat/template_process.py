"""Renders chat templates in a process of its own, which runs this file as a script.

Jinja's sandbox keeps a template from reaching Python, but not from looping for ever or from filling the memory.
Only the operating system can stop all of that.
"""

import atexit
import functools
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

MAX_SECONDS = 5.0  # of processor time, for one text
MAX_BYTES = 1 << 30
_OWN_CHARACTERS, _GROWTH = 100_000, 8  # what a template may write, besides and for each character that it is given
_TODAY = datetime(2025, 1, 1)  # Rows must not depend on the day they were prepared.

_BROKEN = re.compile("[\ud801-\udfff]")  # The first surrogate marks an escaped special token.

_turn = threading.Lock()


class Unusable(Exception):
    """The template is broken, or went past a limit."""


class Declined(Exception):
    """The template raised an error for these variables."""


def render(source: str, variables: dict[str, Any], cuts: Sequence[tuple[int, bool]]) -> list[str]:
    """The template's text for each cut: so many of the messages, and whether to open a reply."""
    with _turn:
        process, answer = _process(os.getpid()), None
        try:
            with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
                _send((source, pickle.dumps(variables), cuts, MAX_SECONDS), process.stdin)
                answer = pickle.load(process.stdout)
        finally:
            if not answer:  # It died, or Ctrl-C came, and its answer would be taken for that of the next request.
                _process.cache_clear()
                _stop(process)
    if not answer:
        is_late = sys.platform != "win32" and process.returncode == -signal.SIGPROF
        raise Unusable(f"ran past its limit of {MAX_SECONDS:g} s" if is_late else f"crashed ({process.returncode})")
    outcome, value = answer
    if outcome != "text":
        raise (Declined if outcome == "declined" else Unusable)(value)
    return value


@functools.cache
def _process(owner: int) -> Any:
    """One for each `owner`, since a fork must not share the pipes. It ends with its input."""
    process = subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(_stop, process)
    return process


def _stop(process: Any) -> None:
    process.kill()
    with suppress(BrokenPipeError), process:
        pass


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    with suppress(ImportError, ValueError):  # Windows has no such limit, and macOS refuses it.
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    with suppress(EOFError):
        while True:
            _send(_answer(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)


def _send(value: object, pipe: Any) -> None:
    pipe.write(pickle.dumps(value))
    pipe.flush()


def _answer(source: str, pickled: bytes, cuts: Sequence[tuple[int, bool]], seconds: float) -> tuple[str, object]:
    template, variables, texts = None, pickle.loads(pickled), []
    most = _OWN_CHARACTERS + _GROWTH * (len(source) + len(pickled))
    for count, opens in cuts:
        if sys.platform != "win32":
            signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal has no handler, and so ends the process.
        try:
            template = template or _compile(source)
            text = template.render(variables, messages=variables["messages"][:count], add_generation_prompt=opens)
        except MemoryError:
            return "unusable", f"needs more than its limit of {MAX_BYTES >> 30} GiB of memory"
        except Exception as error:  # A template can call any method of a string or a list.
            if template:
                return "declined", str(error)[:1000]
            return "unusable", f"is broken at line {getattr(error, 'lineno', 1)}: {str(error)[:1000].rstrip('.')}"
        if len(text) > most:
            return "unusable", f"wrote {len(text):,} characters, past its limit of {most:,} for this conversation"
        if not text.isascii() and _BROKEN.search(text):
            return "declined", "it would write half of a surrogate pair, which is no character"
        texts.append(text)
    return "text", texts


@functools.lru_cache(maxsize=4)
def _compile(source: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals.update(raise_exception=_decline, strftime_now=_TODAY.strftime)
    # transformers' own tag marks the replies, which are found here without it.
    template = environment.from_string(re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", source))
    template.globals = dict(template.globals)  # Copying Jinja's ChainMap takes longer than a short template.
    return template


def _decline(message: str) -> NoReturn:
    raise Declined(message)


if __name__ == "__main__":
    _serve()
