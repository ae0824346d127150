"""The command line of msrun_launcher.sh."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from mindllm import launch
from mindllm.cli import execute, scripts
from mindllm.config.section import MAX_CARDS, MAX_INT
from mindllm.errors import UserError, brief
from mindllm.launch.processes import CLUSTER_TIMEOUT
from mindllm.result import Result

logger = logging.getLogger(__spec__.name)  # under `python -m`, __name__ is __main__

_FORMS = (
    "",
    "WORKER_NUM",
    "WORKER_NUM MASTER_PORT LOG_DIR JOIN CLUSTER_TIME_OUT",
    "WORKER_NUM LOCAL_WORKER MASTER_ADDR MASTER_PORT NODE_RANK LOG_DIR JOIN CLUSTER_TIME_OUT",
)


def main(argv: Sequence[str]) -> int:
    return execute(lambda: _launch(argv))


def _launch(argv: Sequence[str]) -> Result:
    form = next((form.split() for form in _FORMS if len(form.split()) == len(argv) - 1), None)
    if form is None:
        usage = "".join(f'\n  msrun_launcher.sh "COMMAND" {form}'.rstrip() for form in _FORMS)
        raise UserError(f"expected 1, 2, 6 or 9 arguments, found {len(argv)}:{usage}")
    given = dict(zip(form, argv[1:], strict=True))

    def number(name: str, default: int) -> int:
        text = given.get(name, str(default))
        least = 0 if name == "NODE_RANK" else 1
        most = MAX_INT if name == "CLUSTER_TIME_OUT" else MAX_CARDS
        if not (re.fullmatch(r"\d{1,10}", text) and least <= int(text) <= most):
            raise UserError(f"{name}: expected a whole number from {least} to {most:,}, found `{brief(text)}`.")
        return int(text)

    workers = number("WORKER_NUM", 8)
    nodes, left_over = divmod(workers, number("LOCAL_WORKER", workers))
    if left_over:
        raise UserError(f"WORKER_NUM ({workers}) must be a multiple of LOCAL_WORKER ({given['LOCAL_WORKER']}).")
    command, address = _worker_command(argv[0]), given.get("MASTER_ADDR", launch.Cluster.master_addr)
    port = number("MASTER_PORT", launch.Cluster.master_port)
    cluster = launch.Cluster.resolve(workers, nodes, number("NODE_RANK", 0), address, port)
    if given.get("JOIN", "true").lower() != "true":
        logger.warning("JOIN has no effect: the launcher always waits, so that its exit code is the job's.")
    if number("CLUSTER_TIME_OUT", CLUSTER_TIMEOUT) != CLUSTER_TIMEOUT:
        logger.warning("CLUSTER_TIME_OUT has no effect: the workers have %d s to meet.", CLUSTER_TIMEOUT)
    logs = Path(given.get("LOG_DIR", "output/msrun_log"))
    launch.run_workers(cluster, command, logs)
    return Result(f"The workers have finished. Their logs are in {logs}")


def _worker_command(text: str) -> list[str]:
    """A script that has the name of one of ours is ours, in whichever folder the command looks for it."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UserError(f"COMMAND: {error}.") from None
    if words and Path(words[0]).name.startswith("python"):
        del words[0]
    if words and (script := Path(words[0]).name) in scripts.SCRIPTS:
        scripts.parse(script, words[1:])  # A mistake should not wait for the workers to start.
        return ["-m", scripts.__name__, script, *words[1:]]
    if not words or not os.path.isfile(words[0]):
        ours = ", ".join(scripts.SCRIPTS)
        raise UserError(f"COMMAND must start with a Python script that exists, or with one of {ours}.")
    return words


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
