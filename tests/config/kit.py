"""Mutations of YAML files, and a trial of a config that never looks outside the working directory."""

import os
import re
from pathlib import Path

import yaml

import mindllm
from mindllm.config.loading import fields
from tests.fuzzing import FLOATS, NUMBERS, VALUES, mutate_tree

KEYS = [key for key, _ in fields()]
WORDS = ["epoch", "gpt_moe", "cpm", "llama", "alibi", "learned", "bf16", "910A", "full", "1-9", "1e9", "run.yaml"]
CONSTRUCTS = [
    *("&a [*a]", "&a {<<: *a}", "*nowhere", "{<<: 1}", "{<<: [{a: 1}, 2]}", "{[a]: 1}", "{? {a: 1}}", "{a: 1, a: 2}"),
    *("!!binary AAAA", "!!python/name:os.getpid", "!!int x", "! a", "!%ff a", "!!map a", "!!str {a: 1}", "|\n", ">9"),
    *(r'"\0"', r'"\ud800"', r'"\UFFFFFFFF"', r'"\U00110000"', "'", ".inf", ".nan", "0x10", "1_0", "[" * 2000, "\n---"),
]


def any_value(rng):
    return rng.choice(rng.choice([NUMBERS, NUMBERS, FLOATS, WORDS, VALUES]))


def yaml_mutator(keys):
    """It changes values, sets some of `keys`, or puts one of YAML's rarer constructs in a value's place."""

    def mutate(content, rng):
        choice = rng.random()
        if choice < 0.1:
            start, end = rng.choice([found.span() for found in re.finditer(rb"(?<=: )[^\n,{}]+", content)])
            return content[:start] + rng.choice(CONSTRUCTS).encode() + content[end:]
        tree = yaml.load(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        if choice < 0.55:
            return yaml.dump(mutate_tree(tree, rng, [*VALUES, *WORDS])).encode()
        for key in rng.sample(keys, rng.choice([1, 1, 2])):
            *parents, name = key.split(".")
            block = tree
            for parent in parents:
                if not isinstance(block.get(parent), dict):
                    block[parent] = {}
                block = block[parent]
            block[name] = any_value(rng)
        return yaml.dump(tree).encode()

    return mutate


def as_override(value):
    return yaml.dump(value, default_flow_style=True).strip() if isinstance(value, list | dict) else str(value)


def check_and_plan(path, overrides=()):
    config = mindllm.load_config(path, overrides)
    data, model = config.data, config.model
    named = [source.path for source in data.train + data.eval] + [model.weights, model.strategy, config.tokenizer.path]
    named += [data.mindrecord.answers, config.lora and config.lora.weights]
    if all(map(is_inside, filter(None, named))):
        mindllm.check(path, overrides)
        mindllm.plan(path, overrides)


def is_inside(name):
    return "://" not in name and Path.cwd() in Path(os.path.abspath(os.path.expanduser(name))).parents
