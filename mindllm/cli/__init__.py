"""The `mindllm` command: it runs one operation, and turns its result or its error into output and an exit code."""

import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

import mindllm
from mindllm import console, heartbeat
from mindllm.cli.arguments import parse
from mindllm.errors import RunError, UserError
from mindllm.result import Result, finite
from mindllm.training.signals import Stopped, relay_ctrl_c

relay_ctrl_c()  # Here, because every entry point imports this package before anything that starts a thread.


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(parse(sys.argv[1:] if argv is None else argv))
    operation, as_json = getattr(mindllm, options.pop("operation")), options.pop("json")
    if options.pop("subcommand") == "virtual" and not as_json:
        return _become(**options)
    return execute(lambda: operation(**options), as_json)


def _become(command: list[str], chip: str, cards: int, trace: str | None) -> int:
    """The command takes this process's place, so that its output, its signals and its exit are its own."""
    from mindllm.api.rehearsal import virtual_environment

    try:
        with _display():
            variables = virtual_environment(command, chip, cards, trace)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which a program would inherit.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], command, variables)
    except (UserError, RunError) as error:
        return _fail(error, 2 if isinstance(error, UserError) else 1)
    except OSError as error:
        return _fail(f"{command[0]}: {error.strerror}. For a script, name its interpreter", 2)


def execute(operation: Callable[[], Result], as_json: bool = False) -> int:
    try:
        code, is_alone = _run(operation, as_json), True
    except Stopped as stop:
        # All ranks stop together. One that left at once might not answer a peer's last collective, and so fail it.
        code, is_alone = _fail(stop, stop.exit_code), False
    heartbeat.beat(is_timed=True, timeout=heartbeat.LEAST_TIMEOUT)  # Exiting can hang too.
    if code and is_alone and "MS_ROLE" in os.environ:
        # At a normal exit MindSpore waits for its peers, which are waiting for this rank.
        sys.stdout.flush()
        os._exit(code)
    return code


def _run(operation: Callable[[], Result], as_json: bool) -> int:
    try:
        with _display(), _stdout_to_stderr():
            result = operation()
        _print(json.dumps(finite(result)) if as_json else str(result))
    except UserError as error:
        return _fail(error, 2)
    except Stopped:
        raise
    except RunError as error:
        return _fail(error, getattr(error, "exit_code", 1))
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return result.get("exit_code", 0 if result.passed else 1)


def _print(text: str) -> None:
    """A terminal that lacks some character must not cost the result."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _fail(error: object, code: int) -> int:
    print(f"error: {error}", file=sys.stderr, flush=True)
    return code


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.write(("warning: " if record.levelno >= logging.WARNING else "") + self.format(record))


@contextmanager
def _display() -> Iterator[None]:
    os.environ.setdefault("GLOG_v", "3")  # MindSpore's errors, without its warnings
    logger, handler = logging.getLogger("mindllm"), _Notices()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    console.enable()
    try:
        yield
    finally:
        console.enable(False)
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep standard output for the result, even from native libraries and child processes."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
