"""Damaged configs, overrides and chip figures are refused by name, or else checked and planned."""

import random
from pathlib import Path

import pytest

import mindllm
from mindllm.cli.modelarts import read_overrides
from mindllm.planning import chips
from tests.config.kit import CONSTRUCTS, KEYS, any_value, as_override, check_and_plan, yaml_mutator
from tests.fuzzing import budgets, fuzz, mutants, mutate_bytes

BASE = """\
model: {family: gpt_moe, layers: 2, hidden: 256, heads: 2, vocab: 1000, experts: 2}
data:
  train: [&first {path: a.jsonl, weight: 2}, {<<: *first, path: b.txt}]
  seq_length: 128
train: {steps: 10, global_batch: 8, micro_batch: 2, precision: fp16, skip_steps: [3-4]}
parallel: {dp: 2, ep: 2}
"""
CHILD = """\
base_config: [base.yaml]
optimizer: {lr: 1e-3, schedule: cosine, betas: [0.9, 0.99]}
parallel: {mp: 2, shard_optimizer: true}
"""
TUNING = """\
model:
  family: llama
  layers: 4
  hidden: 256
  heads: 4
  vocab: 1000
  rope_scaling: {kind: llama3, factor: 8}
lora: {rank: 4, targets: [query, up]}
data: {train: a.jsonl, split: "9,1", encoding: gb18030}
parallel: {pp: 2, stage_layers: [3, 1], recompute: full}
"""
PLACED = r"run\.yaml|base\.yaml|override|No layout"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    Path("base.yaml").write_text(BASE)
    for text in (CHILD, TUNING, BASE):
        Path("run.yaml").write_text(text)
        check_and_plan("run.yaml")
    return folder


@budgets(150, 4000)
def test_files(folder, cases):
    contents = mutants([text.encode() for text in (BASE, CHILD, TUNING)], cases, yaml_mutator([*KEYS, "base_config"]))
    assert fuzz(lambda: check_and_plan("run.yaml"), folder / "run.yaml", contents, PLACED)["accepted"]


def override(rng):
    text = f"{rng.choice(KEYS)}={rng.choice(CONSTRUCTS) if rng.random() < 0.1 else as_override(any_value(rng))}"
    if rng.random() < 0.15:
        text = mutate_bytes(text.encode(errors="replace"), rng).decode(errors="surrogateescape")
    return rng.choice([text, f"--{text}"])


@budgets(150, 4000)
def test_overrides_as_a_shell_and_modelarts_pass_them(cases):
    rng = random.Random(0)
    lines = ([override(rng) for _ in range(rng.choice([1, 1, 2]))] for _ in range(cases))
    assert fuzz(lambda words: check_and_plan("run.yaml", read_overrides(words)), None, lines, PLACED)["accepted"]


FIGURES = """\
version: 1
chips:
  910B2: {tflops: {value: 300, source: measured}, pool_gb: 50, linked_cards: 8}
  mine: {memory_gb: 8, pool_gb: 7, tflops: 9, fp32_tflops: 2, memory_gbps: 9, linked_cards: 2, link_gbps: 1,
    network_gbps: 1, first_generation: true}
"""


@budgets(60, 2000)
def test_chip_figures(folder, monkeypatch, cases):
    def plan():
        chips._read.cache_clear()
        mindllm.plan("run.yaml")

    monkeypatch.setenv(chips.CHIPS_VARIABLE, str(folder / "chips.yaml"))
    contents = mutants(
        [FIGURES.encode()], cases, yaml_mutator([f"chips.910B2.{key}" for key in chips._Figures.model_fields])
    )
    assert fuzz(plan, folder / "chips.yaml", contents, r"chips\.yaml|run\.yaml|No layout")["accepted"]
