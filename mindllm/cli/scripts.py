"""The command lines of the legacy scripts in run/. The launcher starts its workers through this module."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from functools import partial

from mindllm.api.legacy import run_script
from mindllm.cli import execute
from mindllm.compat import flags
from mindllm.compat.mindformers_keys import MINDFORMERS
from mindllm.result import Result

_MODES = ("train", "finetune", "eval", "predict", "export")
SCRIPTS = {
    "run_baichuan2.py": (flags.BAICHUAN2, _MODES),
    "run_mindformer.py": (flags.MINDFORMER, _MODES),
    "run_cpm.py": (flags.CPM, ("train", "finetune", "zero_shot", "dev", "test", "export")),
}


def main(script: str, argv: Sequence[str]) -> int:
    return execute(*parse(script, argv))


def parse(script: str, argv: Sequence[str]) -> tuple["partial[Result]", bool]:
    parser = _parser(script)
    arguments, rest = parser.parse_known_args(argv)
    overrides = [*arguments.options, *_overrides(parser, rest)]
    values = {flag: getattr(arguments, flag.name) for flag in SCRIPTS[script][0]}
    # An empty value is how the old scripts say "as in the file", except that it unsets the weights.
    given = {flag: text for flag, text in values.items() if text or (text == "" and flag.name == "load_checkpoint")}
    prompts = list(filter(None, getattr(arguments, "predict_data", ())))
    if script == "run_mindformer.py" and len(prompts) == 1:
        prompts = [prompts[0].replace(r"\n", "\n")]
    return partial(run_script, arguments.config, arguments.run_mode, given, overrides, prompts), arguments.json


def _overrides(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> Iterator[str]:
    """`--a.b v`, `--a.b=v` and `a.b=v` are alike."""
    words = iter(arguments)
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            if "." not in name and not (parser.prog == "run_mindformer.py" and name in MINDFORMERS):
                parser.error(f"there is no flag --{name}. To change a key of the file, write --block.key VALUE.")
            if not equals and (value := next(words, "--")).startswith("--"):
                parser.error(f"--{name} needs a value.")
            word = f"{name}={value}"
        yield word


def _parser(script: str) -> argparse.ArgumentParser:
    table, modes = SCRIPTS[script]
    epilog = "A flag that is left out keeps the file's value. Any other key is set by key.path=value."
    parser = argparse.ArgumentParser(prog=script, epilog=epilog, allow_abbrev=False)
    if script == "run_cpm.py":
        parser.add_argument("--config", "--config_path", default="default_config.yaml", metavar="FILE")
    else:
        parser.add_argument("--config", required=True, metavar="FILE")
    parser.add_argument("--run_mode", choices=modes)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.add_argument("--options", nargs="+", action="extend", default=[], metavar="KEY=VALUE")
    if "predict" in modes:
        parser.add_argument("--predict_data", nargs="+", default=[], metavar="TEXT", help="prompts, or a file of them")
        parser.add_argument("--task", choices=["text_generation"])
    for flag in table:
        parser.add_argument(f"--{flag.name}", metavar="VALUE", help=f"sets {flag.key}")
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
