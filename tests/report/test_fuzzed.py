"""Damaged files of a run, of `plan` and of `compile` are refused by name, or else drawn."""

import json
import re

import pytest

import mindllm
from tests.config.kit import KEYS, yaml_mutator
from tests.fuzzing import budgets, fuzz, mutants, mutate_json, mutate_json_lines
from tests.report.kit import line, write_run

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MORE = {"eval_loss": 3.0, "eval_losses": {"a.txt": 3.0}, "mtp_losses": [4.0], "expert_load": [[0.25, 0.75]]}
RANK = {
    "memory_bytes": {"weights": 9, "peak": 9, "limit": 12},
    "seconds": {"matmul": 0.5, "total": 0.5},
    "matmul_flops": 1e9,
    "attention_flops": 0,
    "collectives": [{"operator": "AllReduce", "group": "dp", "bytes": 64}],
}


def plan():
    keys = "model={family: gpt2, layers: 2, hidden: 64, heads: 1, vocab: 500}"
    return mindllm.plan(overrides=[keys], cards=2)


@budgets(30, 600)
@pytest.mark.parametrize("name", ["metrics.jsonl", "config.yaml", "plan.json", "compile.json"])
def test_files(name, tmp_path, cases):
    def draw():
        mindllm.write_report([path if path.suffix == ".json" else run], out=page)
        assert not re.search(r"\b(nan|inf)%|[\"M, ]-?(nan|inf)[,\"]", page.read_text("utf-8").partition("<details")[0])

    run = write_run(
        tmp_path / "run", [line(1), line(2, overflow=True, **MORE)], "seed: 0\ndata: {train: [{path: a}]}\n"
    )
    (run / "plan.json").write_text(json.dumps(plan()))
    (run / "compile.json").write_text(json.dumps({"ranks": [RANK, RANK], "notes": ["A note."]}))
    path, page = run / name, tmp_path / "report.html"
    draw()
    mutate = {".jsonl": mutate_json_lines, ".json": mutate_json, ".yaml": yaml_mutator(KEYS)}[path.suffix]
    assert fuzz(draw, path, mutants([path.read_bytes()], cases, mutate))["accepted"]
