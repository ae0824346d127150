"""What is public is a promise. Add to promised.txt and to the list in docs/extending.md, and change nothing in them."""

import argparse
import inspect
import json
import os
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

import mindllm
from mindllm.cli import arguments, modelarts, scripts
from mindllm.config.loading import blocks, fields

ROOT = Path(__file__).parents[2]

IMPORT = """
import logging, os, sys, warnings

def logging_state():
    root = logging.root
    loggers = [each for each in (root, *root.manager.loggerDict.values()) if isinstance(each, logging.Logger)]
    changed = [(each.name, each.level, each.propagate, each.disabled, list(each.handlers)) for each in loggers
               if each.handlers or each.level or each.disabled or not each.propagate]
    return changed, root.manager.disable, logging.getLoggerClass(), warnings.showwarning

def record_writes(event, arguments):
    if event in ("os.mkdir", "subprocess.Popen") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        writes.append(arguments[0])

before, writes = logging_state(), []
sys.addaudithook(record_writes)
from mindllm import *
assert (writes, logging_state()) == ([], before), (writes, logging_state())
assert "mindspore" not in sys.modules
"""


def signature(name, function):
    """Annotations are spelt differently in each version of Python, so they are left out."""
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature(bare)}".replace("<class 'dict'>", "dict").replace("<factory>", "{}")


def promised():
    for name in mindllm.__all__:
        value = getattr(mindllm, name)
        if inspect.isfunction(value) or value is mindllm.DerivedFamily:
            yield signature(name, value)
        elif value is mindllm.Callback:
            methods = inspect.getmembers(value, inspect.isfunction)
            yield from (signature(f"{name}.{method}", function) for method, function in methods)
        else:
            yield name


def test_the_manual_lists_every_public_name_with_its_signature():
    listed = re.search(r"```text\n(.*?)\n```", (ROOT / "docs/extending.md").read_text("utf-8"), re.DOTALL)[1]
    assert sorted(filter(None, listed.splitlines())) == sorted(promised())


def flags(command, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, sub in action.choices.items():
                yield from flags(f"{command} {name}", sub)
        elif action.dest != "help":
            choices = f" {'|'.join(action.choices)}" if action.choices else ""
            for flag in action.option_strings or [action.metavar]:
                yield f"{command} {flag}{choices}{' (required)' * action.required}"


def choices(annotation):
    parts = get_args(annotation)
    return list(parts) if get_origin(annotation) is Literal else [name for part in parts for name in choices(part)]


def keys():
    for key, info in fields():
        is_set = not (blocks(info.annotation) or info.is_required() or info.default in (None, ()))
        yield f"{key} {'|'.join(choices(info.annotation))}".strip() + (
            f" = {json.dumps(info.default)}" if is_set else ""
        )


def surface():
    yield from flags("mindllm", arguments._parser())
    for script in scripts.SCRIPTS:
        yield from flags(script, scripts._parser(script))
    yield from (f"run_modelarts.py --{name}" for name in modelarts._FLAGS)
    yield from keys()


def test_every_command_flag_key_choice_and_default_is_as_promised():
    assert set(surface()) == set(Path(__file__).with_name("promised.txt").read_text().splitlines())


def test_importing_writes_no_file_and_changes_no_logging(cli, tmp_path):
    done = cli(program=["-B", "-c", IMPORT], cwd=tmp_path, env=os.environ | {"HOME": str(tmp_path)})
    assert done.stdout + done.stderr == "" and list(tmp_path.iterdir()) == []
