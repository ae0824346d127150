"""Rewrite the tables of flags and keys at the end of migration.md from the rules that translate them: `make docs`."""

import re
from pathlib import Path

from mindllm.compat import flags
from mindllm.compat.mindformers_keys import HANDLER, MINDFORMERS, PET, SAVING, M
from mindllm.compat.model_zoo import BLOCKS, MODEL_ZOO
from mindllm.compat.recipe import KeyRule, Table, grouped

PAGE = Path(__file__).with_name("migration.md")
MARKER = "<!-- `make docs` writes the rest of this page from the rules of the translation. -->\n"
SHORT = {PET: "pet_config.", M: "model_config.", SAVING: "CheckpointMonitor.", HANDLER: "handler."}


def short(key: str) -> str:
    for prefix, abbreviation in SHORT.items():
        key = key.replace(prefix, abbreviation)
    return re.sub(rf"^({'|'.join(BLOCKS)})\.", "BLOCK.", key)


def keys(rule: KeyRule) -> str:
    return f"`{grouped(list(dict.fromkeys(map(short, rule.names))))}`"


def table(title: str, columns: str, rows: list[str]) -> str:
    return f"\n### {title}\n\n| {columns} |\n|---|---|\n" + "".join(f"| {row} |\n" for row in rows)


def sentence(text: str) -> str:
    return text if text.startswith("mindllm") else text[0].upper() + text[1:]


def key_tables(title: str, rules: Table) -> str:
    honoured, ignored, refused = [], [], []
    for rule in rules.rules:
        if rule.accepted is None:
            (ignored if rule.is_ignored else honoured).append(f"{keys(rule)} | {sentence(rule.text)}")
        else:
            unless = f", unless {' or '.join(map(str, rule.accepted))}" if rule.accepted else ""
            refused.append(f"{keys(rule)}{unless} | {sentence(rule.text)}")
    return (
        table(f"{title}: honoured", "Key | Becomes", honoured)
        + table(f"{title}: no effect", "Key | Because", ignored)
        + table(f"{title}: refused", "Key | Because", refused)
    )


def flag_table(script: str, known: tuple[flags.Flag, ...]) -> str:
    same = ", ".join(f"`--{flag.name}`" for flag in known if flag.name == flag.key)
    rows = [f"`--{flag.name}` | `{short(flag.key)}`" for flag in known if flag.name != flag.key]
    return table(f"Flags of `{script}`", "Flag | Sets", [f"{same} | The key of that name", *rows])


def reference() -> str:
    scripts = {"run_baichuan2.py": flags.BAICHUAN2, "run_mindformer.py": flags.MINDFORMER, "run_cpm.py": flags.CPM}
    text = "".join(flag_table(script, known) for script, known in scripts.items())
    return text + key_tables("MindFormers' keys", MINDFORMERS) + key_tables("The Model Zoo's keys", MODEL_ZOO)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").split(MARKER)[0] + MARKER + reference(), encoding="utf-8")
