"""The commands and their flags. Each flag is a keyword argument of the command's function in `mindllm`."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from mindllm import __version__

_DESCRIPTION = "Train and fine-tune language models with MindSpore."
_START = "Start with `mindllm quickstart`, or with `mindllm init` for a run of your own."


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    if not argv:
        parser.exit(2, parser.format_help())
    arguments, rest = parser.parse_known_args(argv)
    if "overrides" not in arguments:
        return parser.parse_args(argv)
    for word in rest:
        if word.startswith("-"):
            parser.error(f"{arguments.subcommand} has no flag {word}. To change a setting, write key.path=value.")
    arguments.overrides += rest  # those that a flag parts from the first
    return arguments


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        remedy = ". Name the run's file, as in --config run.yaml" if "required: --config" in message else ""
        super().error(message + remedy)


class _Command(argparse.Action):
    def __call__(self, _parser: object, namespace: argparse.Namespace, words: Any, _flag: object = None) -> None:
        namespace.command = words[1:] if words[:1] == ["--"] else words


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="mindllm", description=_DESCRIPTION, epilog=_START)
    parser.add_argument("--version", action="version", version=f"mindllm {__version__}")
    commands = parser.add_subparsers(title="commands", dest="subcommand", required=True, metavar="<subcommand>")

    def bare_command(name: str, operation: str, text: str, overrides: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", help="print the result as one JSON object")
        sub.set_defaults(operation=operation)
        if overrides:
            setting = "overrides a key of the file, as in optimizer.lr=1e-5"
            sub.add_argument("overrides", nargs="*", default=[], metavar="key.path=value", help=setting)
        return sub

    def command(name: str, operation: str, text: str, needs_config: bool = True) -> argparse.ArgumentParser:
        sub = bare_command(name, operation, text, overrides=True)
        sub.add_argument("--config", required=needs_config, metavar="FILE", help="the YAML file of the run")
        return sub

    bare_command("quickstart", "quickstart", "Train, sample and rehearse a small model, in ./output.", overrides=True)
    init = bare_command("init", "init", "List the recipes, or write one out to edit.")
    init.add_argument("recipe", nargs="?", metavar="NAME", help="such as baichuan2/finetune_7b_64gb")
    init.add_argument("--out", metavar="FILE", help="default: the recipe's own file name, in this folder")

    command("check", "check", "Validate the config, the layout and the data's headers, without MindSpore.")
    command("prepare", "prepare", "Turn raw files into MindRecord. `train` does this itself when needed.")

    show = command("show", "show", "Print rows of the training data, with the trained tokens marked.")
    show.add_argument("--rows", type=_positive, metavar="N", help="how many rows (default: 3, or all of a step)")
    show.add_argument("--step", type=_positive, metavar="N", help="show the rows of this step, with their sources")

    command("train", "train", "Train. Run again, it resumes.")
    evaluate = command("eval", "evaluate", "Measure loss, perplexity and accuracy on the held-out data.")
    evaluate.add_argument("--shots", type=int, metavar="N", help="answered examples before a multiple-choice question")
    evaluate.add_argument("--generate", action="store_true", help="also generate each reply, for ROUGE and BLEU")

    predict = command("predict", "predict", "Continue each prompt, greedily unless the `generation` block samples.")
    prompts = "takes every word up to the next flag, so put overrides before it"
    predict.add_argument(
        "--prompt", dest="prompts", action="extend", nargs="+", required=True, metavar="TEXT", help=prompts
    )
    predict.add_argument("--chat", action="store_true", help="put each prompt in the chat format, as a user's turn")
    predict.add_argument("--stream", action="store_const", const=_show, help="show the text as it comes")

    chat = command("chat", "chat", "Talk with the model, a line a message, until the input ends.")
    chat.set_defaults(messages=_typed_lines(), stream=_show)
    for generating in (predict, chat):
        generating.add_argument("--system", metavar="TEXT", help="a system prompt, in the chat format")
        generating.add_argument("--max-new-tokens", type=_positive, metavar="N", help="default: the config's")

    serve = command("serve", "serve", "Answer OpenAI's completions and chat requests, until Ctrl-C.")
    serve.add_argument("--host", default="127.0.0.1", metavar="HOST", help="default: 127.0.0.1")
    serve.add_argument("--port", type=int, default=8000, metavar="PORT", help="default: 8000")

    export = command("export", "export", "Convert the weights to another format, and check the result.")
    export.add_argument(
        "--to", required=True, choices=["hf", "mindformers", "llama", "mindir", "peft"], help="the format"
    )
    export.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")

    rehearse = command("rehearse", "rehearse", "Replay every rank, launch on virtual cards, and compare with a CPU.")
    rehearse.add_argument("--as-is", action="store_true", help="do not shrink the model")

    compile_ = command("compile", "compile_graphs", "Compile at full size for Ascend, and report the costs.")
    compile_.add_argument("--out", required=True, metavar="DIR", help="receives rank_N.mindir for one rank a stage")

    plan = command("plan", "plan", "Rank the layouts that fit, with estimates of memory and speed.", False)
    plan.add_argument("--cards", type=_positive, metavar="N", help="default: the config's dp x mp x pp")
    plan.add_argument("--chip", metavar="NAME", help="default: the config's")
    plan.add_argument("--out", metavar="FILE", help="receives the config with the best layout")

    launch = command("launch", "launch_training", "Train under msrun, on one node or several.")
    launch.add_argument("--workers", type=_positive, metavar="N", help="over all nodes (default: dp x mp x pp)")
    launch.add_argument("--nodes", type=_positive, default=1, metavar="N", help="default: 1")
    launch.add_argument("--node-rank", type=int, metavar="N", help="this node's number; node 0 is the master")
    launch.add_argument("--master-addr", metavar="HOST", help="default: MASTER_ADDR, else 127.0.0.1 on one node")
    launch.add_argument("--master-port", type=int, metavar="PORT", help="default: MASTER_PORT, else 8118")
    launch.add_argument("--rank-table", metavar="FILE", help="HCCL's rank table (default: RANK_TABLE_FILE)")
    restarts = "after a fault, start again from the newest checkpoint, up to N times (default: 0)"
    launch.add_argument("--max-restarts", type=int, default=0, metavar="N", help=restarts)

    report = bare_command("report", "write_report", "Draw runs, or the costs from `compile` and `plan`, on one page.")
    report.add_argument("paths", nargs="+", metavar="PATH", help="a run's output_dir, or a file of `--json` output")
    report.add_argument("--out", default="report.html", metavar="FILE", help="default: report.html")

    migrate = command("migrate", "migrate", "Turn a MindFormers or Model Zoo file into a short one of ours.")
    migrate.add_argument("--out", metavar="FILE", help="the file to write (default: standard output)")

    virtual = bare_command("virtual", "run_virtual", "Run any command on virtual Ascend cards, and exit as it does.")
    virtual.add_argument("--chip", default="910B2", metavar="NAME", help="default: 910B2")
    virtual.add_argument("--cards", type=_positive, default=8, metavar="N", help="default: 8")
    virtual.add_argument("--trace", metavar="DIR", help="receives each rank's calls to its card, as rank_N.jsonl")
    virtual.add_argument("command", nargs=argparse.REMAINDER, action=_Command, metavar="-- COMMAND", help="what to run")

    command("doctor", "diagnose", "Check versions and devices. With a config, run a short real trial.", False)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, found {text!r}")
    return int(text)


def _show(text: str) -> None:
    """Standard output is kept for the result."""
    print(text, end="", file=sys.stderr, flush=True)


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            _show("> ")
        if not (line := sys.stdin.buffer.readline()):
            return
        yield line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
