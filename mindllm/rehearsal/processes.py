"""Work that needs a MindSpore of its own: one process imports it, and forks for each task.

MindSpore's device, rank and partitioner can be set once in a process, and a crash in it must not take the caller down.
"""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from mindllm import host
from mindllm.errors import RunError, UserError

Key = TypeVar("Key")

_JOB_VARIABLES = re.compile(r"RANK_|DEVICE_ID|ASCEND_RT_VISIBLE_DEVICES|MS_(ROLE|SCHED|WORKER|NODE|SIMULATION)")
_LOG_LINES, _MESSAGE_LINES = 30, 12


def run_in_subprocesses(
    tasks: Mapping[str, Callable[[], Key]], environment: Mapping[str, str] = {}, at_once: int | None = None
) -> list[Key]:
    """The result of each task, by its description. Tasks and results are pickled, in a folder of our own."""
    variables = child_environment(environment)
    at_once = at_once or min(os.cpu_count() or 1, 8)
    with tempfile.TemporaryDirectory(prefix="mindllm-") as scratch:
        folder = Path(scratch)
        (folder / "tasks").write_bytes(pickle.dumps((list(tasks.values()), at_once)))
        with (folder / "server.log").open("wb") as log:
            subprocess.run([sys.executable, "-m", __name__], cwd=folder, env=variables, stdout=log, stderr=log)
        return [_result(folder, index, description) for index, description in enumerate(tasks)]


def child_environment(additions: Mapping[str, str]) -> dict[str, str]:
    """For a process that is to find this mindllm, and to take no part in a job that we are part of."""
    inherited = {name: value for name, value in os.environ.items() if not _JOB_VARIABLES.match(name)}
    variables = {"GLOG_v": "3", **inherited, **additions}
    paths = [str(Path(__file__).parents[2]), variables.get("PYTHONPATH")]
    return variables | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def _result(folder: Path, index: int, description: str) -> Any:
    if not (folder / f"{index}.result").exists():
        logs = [path for path in (folder / f"{index}.log", folder / "server.log") if path.exists()]
        lines = logs[0].read_text(errors="replace").splitlines()[-_LOG_LINES:]
        raise RunError("\n".join([f"{description} failed:", *(lines or ["MindSpore crashed, or ran out of memory"])]))
    result = pickle.loads((folder / f"{index}.result").read_bytes())
    if isinstance(result, (UserError, RunError)):
        raise result
    return result


def _work(index: int, task: Callable[[], object]) -> None:
    with open(f"{index}.log", "wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        result = task()
    except (UserError, RunError) as error:
        result = error
    except Exception as error:
        traceback.print_tb(error.__traceback__, limit=-2)
        # MindSpore follows its message with pages of call stacks.
        sys.stderr.write("\n".join([f"{type(error).__name__}:", *str(error).splitlines()[:_MESSAGE_LINES]]))
        sys.exit(1)
    Path(f"{index}.part").write_bytes(pickle.dumps(result))
    Path(f"{index}.part").rename(f"{index}.result")


def _serve() -> None:
    import mindspore  # noqa: F401  (once, for all the forks)

    tasks, at_once = pickle.loads(Path("tasks").read_bytes())
    context: Any = multiprocessing.get_context("fork" if host.is_linux() else "spawn")
    waiting = [context.Process(target=_work, args=task) for task in enumerate(tasks)]
    running: list[Any] = []
    while waiting or running:
        while waiting and len(running) < at_once:
            running.append(waiting.pop(0))
            running[-1].start()
        multiprocessing.connection.wait([process.sentinel for process in running])
        if any(process.exitcode for process in running):
            waiting.clear()  # the caller reports the first failure
        running = [process for process in running if process.exitcode is None]
    os._exit(0)  # MindSpore's exit handlers want a device


if __name__ == "__main__":
    _serve()
