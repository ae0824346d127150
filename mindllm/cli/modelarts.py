"""The boot file of a ModelArts job: the platform's arguments in, `launch` or `train` out."""

import argparse
import logging
import os
import re
from collections.abc import Sequence

from mindllm.api.modelarts import boot
from mindllm.cli import execute
from mindllm.config import Config
from mindllm.errors import UserError, brief
from mindllm.result import Result

logger = logging.getLogger(__name__)

_FLAGS = {
    "config": "the YAML file of the run; a relative path may also start at the code folder",
    "data_url": "the training data, or the folder that holds the files that the config names",
    "train_url": "output_dir",
    "checkpoint_url": "model.weights",
    "max_restarts": "how often the workers may start again after a fault",
}
_OVERRIDE = re.compile(r"\w+(\.\w+)+=")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="run_modelarts.py",
        description="Train as a ModelArts job. A place is a path or a URL. Each value may come from the environment.",
        epilog="key.path=value and --key.path value override the file. Other flags are the platform's, and ignored.",
        allow_abbrev=False,
    )
    for name, text in _FLAGS.items():
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(*spellings, nargs="?", default=os.getenv(name) or os.getenv(name.upper()), help=text)
    flags, rest = parser.parse_known_args(argv)

    def run() -> Result:
        if not flags.config:
            raise UserError("There is no config. Add a hyper-parameter `config` that names the run's YAML file.")
        return boot(overrides=read_overrides(rest), **vars(flags))

    return execute(run)


def read_overrides(arguments: Sequence[str]) -> list[str]:
    """The console passes a hyper-parameter as `--name=value` or `--name value`."""
    overrides, words = [], list(arguments)
    while words:
        if not (word := words.pop(0)).startswith("-"):
            overrides.append(word)
            continue
        name, equals, value = word.lstrip("-").partition("=")
        if not equals and words and not (words[0].startswith("--") or _OVERRIDE.match(words[0])):
            value = words.pop(0)
        if "." in name or name in Config.model_fields:
            overrides.append(f"{name}={value}")
        else:  # The value is not shown, as it may be a secret.
            logger.warning("Ignoring --%s. A setting has a name such as --optimizer.lr.", brief(name))
    return overrides
