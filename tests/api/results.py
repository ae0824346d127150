"""The fields of each `--json` result are a promise. Add to promised_results.txt, and change nothing in it."""

from pathlib import Path

PROMISED = [line.split(": ") for line in Path(__file__).with_name("promised_results.txt").read_text().splitlines()]
# The keys of these depend on the job: they are its sources, its mesh axes, the causes of dropped records, and so on.
MAPPINGS = {"bytes_sent_by_group", "cuts", "eval", "examples", "reasons", "recipes", "sources", "subjects"}
# These are promised as a whole. A config's keys are in promised.txt, and a finding's figures are named for a reader.
OPAQUE = {"answers", "config", "parallel", "figures"}


def fields(value, path=""):
    """The path to each field. `[]` stands for any item of a list, and `*` for any key of a mapping."""
    name = path.rpartition(".")[2]
    if isinstance(value, list | tuple):
        inner = [fields(item, f"{path}[]") for item in value if isinstance(item, dict)]
    elif isinstance(value, dict) and name in MAPPINGS:
        inner = [fields(item, f"{path}.*") for item in value.values() if isinstance(item, dict)]
    elif isinstance(value, dict) and name not in OPAQUE:
        inner = [fields(item, f"{path}.{key}".lstrip(".")) for key, item in value.items()]
    else:
        inner = []
    return set().union(*inner) or {path}


def assert_as_promised(command, result):
    assert fields(result) == {field for name, field in PROMISED if name == command}
