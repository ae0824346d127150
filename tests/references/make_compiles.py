"""Write compiles.jsonl: what `mindllm compile` counts for each recipe for cards. Run it from the checkout.

    pytest -m prove tests/rehearsal/test_costs.py --basetemp=/tmp/compiles
    python -m tests.references.make_compiles /tmp/compiles

Compiling takes long, so this reads the reports that those tests leave, whether or not they match the record.
A recipe with no report keeps its line.
The record shows that a change moved no count. Make it again only for a change that is meant to move one.
"""

import json
import sys
from pathlib import Path

from tests.jobs import RECIPES

COMPILES = Path(__file__).with_name("compiles.jsonl")


def counts(report):
    """Seconds are left out: they follow from the counts and from a chip's fitted speeds."""
    ranks = [{key: value for key, value in rank.items() if key != "seconds"} for rank in report["ranks"]]
    return {"recipe": report["recipe"], "ranks": ranks}


if __name__ == "__main__":
    reports = [json.loads(path.read_text()) for path in Path(sys.argv[1]).rglob("report.json")]
    found = {record["recipe"]: record for record in map(json.loads, COMPILES.read_text().splitlines())}
    found |= {report["recipe"]: counts(report) for report in reports}
    COMPILES.write_text("".join(json.dumps(found[recipe]) + "\n" for recipe in RECIPES if recipe in found))
