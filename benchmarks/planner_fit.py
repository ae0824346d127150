"""Fits the planner's four constants to published Ascend speeds, and gives its errors on rows left out of the fit.

Each row is costed as mindllm would run the publisher's layout, though another toolkit made the speed.
"""

import statistics
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from mindllm.config import Config
from mindllm.config.loading import with_overrides
from mindllm.families import resolve_architecture
from mindllm.planning.chips import find_chip
from mindllm.planning.search import Planner
from mindllm.planning.timing import FITTED, Efficiency, step_seconds

# Publishers name the server and not the chip's variant, so these are assumptions.
ATLAS_800, ATLAS_800T_A2, ATLAS_900_A2 = "910", "910B3", "910B2"


class Row(NamedTuple):
    source: str  # docs/parallelism.md has the links
    model: str
    chip: str
    length: int
    mesh: tuple[int, int, int]  # dp, mp, pp
    micro_batch: int
    global_batch: int
    options: str
    speed: int  # tokens a second a card


FULL, SEQUENCE = "parallel.recompute=full", "parallel.sequence=true"
PIPELINED = f"{SEQUENCE} parallel.recompute=selective"
LORA = f"{FULL} lora.rank=8 lora.dropout=0.05 lora.targets=[query,value]"
PUBLISHED = [
    Row("MindFormers 1.3", "llama 7b", ATLAS_800T_A2, 4096, (8, 1, 1), 1, 64, "", 4160),
    Row("MindFormers 1.3", "llama 7b", ATLAS_800T_A2, 4096, (8, 1, 1), 1, 8, "", 3484),
    Row("MindFormers 1.3", "llama 13b", ATLAS_800T_A2, 4096, (8, 1, 1), 4, 32, FULL, 1691),
    Row("MindFormers 1.3", "llama 13b", ATLAS_900_A2, 4096, (8, 1, 1), 4, 32, FULL, 1945),
    Row("MindFormers 1.3", "llama 13b", ATLAS_800T_A2, 4096, (8, 1, 1), 4, 32, LORA, 2193),
    Row("MindFormers 1.3", "llama 70b", ATLAS_800T_A2, 4096, (1, 4, 8), 1, 256, f"{PIPELINED} model.vocab=32000", 337),
    Row("MindFormers 1.3", "llama 70b", ATLAS_900_A2, 8192, (1, 8, 8), 1, 256, PIPELINED, 337),
    Row("MindFormers 1.3", "llama 8b", ATLAS_900_A2, 8192, (8, 1, 1), 1, 8, FULL, 2703),
    Row("MindFormers 1.3", "baichuan2 7b", ATLAS_800T_A2, 4096, (8, 1, 1), 1, 8, "", 3164),
    Row("MindFormers 1.3", "baichuan2 13b", ATLAS_800T_A2, 4096, (8, 1, 1), 1, 8, FULL, 1465),
    Row("MindFormers 1.3", "baichuan2 13b", ATLAS_900_A2, 4096, (8, 1, 1), 1, 8, FULL, 1640),
    Row("MindFormers 1.0", "baichuan2 7b", ATLAS_800T_A2, 4096, (8, 1, 1), 1, 8, "", 2576),
    Row("ModelLink", "llama 7b", ATLAS_900_A2, 4096, (1, 8, 1), 4, 16, SEQUENCE, 4200),
    Row("ModelLink", "llama 13b", ATLAS_900_A2, 4096, (1, 8, 1), 2, 256, SEQUENCE, 1990),
    Row("ModelLink", "baichuan2 7b", ATLAS_900_A2, 4096, (1, 8, 1), 4, 128, SEQUENCE, 2664),
    Row("ModelLink", "baichuan2 13b", ATLAS_900_A2, 4096, (1, 8, 1), 2, 256, SEQUENCE, 1668),
    Row("ModelLink", "bloom 7b1", ATLAS_900_A2, 2048, (1, 8, 1), 4, 16, f"{SEQUENCE} model.dropout=0.1", 2034),
    Row("MindFormers 1.0", "llama 7b", ATLAS_800, 2048, (2, 1, 4), 4, 128, FULL, 1229),
    Row("MindFormers 1.0", "bloom 7b1", ATLAS_800, 2048, (1, 4, 2), 4, 64, f"{FULL} model.dropout=0.1", 1063),
    Row("MindFormers 1.0", "baichuan2 7b", ATLAS_800, 512, (2, 4, 2), 2, 32, FULL, 550),
    Row("MindFormers 1.0", "baichuan2 13b", ATLAS_800, 512, (1, 8, 2), 2, 32, FULL, 379),
]


class Record(NamedTuple):
    """One of MindSpeed-LLM's, none of which is in the fit. With no layout to go by, the planner's best stands in."""

    model: str
    chip: str
    cards: int
    length: int
    global_batch: int  # assumed
    speed: float  # tokens a second a card


# The speeds for Atlas A3 name no unit of hardware. They are halved, since one die's peak could not give the first.
RECORDS = [
    Record("llama 7b", ATLAS_900_A2, 8, 4096, 64, 4672),
    Record("baichuan2 13b", ATLAS_900_A2, 8, 4096, 64, 1754),
    Record("qwen3 8b", "910C", 16, 4096, 128, 7617 / 2),
    Record("qwen3_moe 30b-a3b", ATLAS_900_A2, 16, 4096, 128, 2318),
    Record("deepseek_v3 671b", "910C", 512, 4096, 4096, 915 / 2),
    Record("qwen3 32b", "910C", 128, 262144, 8, 1436 / 2),
    Record("qwen3_moe 30b-a3b", "910C", 128, 262144, 8, 3775 / 2),
]


def planner_of(row, more):
    family, size = row.model.split()
    settings = (
        f"model.family={family} model.size={size} chip={row.chip} data.seq_length={row.length} data.mask=segments "
        f"train.global_batch={row.global_batch} {more}"
    )
    config, _ = with_overrides(Config(), settings.split())
    return Planner(config, resolve_architecture(config.model, lora=config.lora), find_chip(row.chip))


def layout_of(row):
    dp, mp, pp = row.mesh
    planner = planner_of(
        row,
        f"data.packing=false train.precision=fp16 train.micro_batch={row.micro_batch} parallel.dp={dp} "
        f"parallel.mp={mp} parallel.pp={pp} parallel.shard_optimizer=true parallel.loss_chunks=1 {row.options}",
    )
    return planner.estimate(planner.config)


LAYOUTS = {row: layout_of(row) for row in PUBLISHED}


def speed(row, efficiency):
    layout = LAYOUTS[row]
    seconds = step_seconds(layout.run, layout.stages, layout.chip, efficiency).total
    return row.global_batch * row.length / layout.config.parallel.cards / seconds


def fit(rows):
    """The least squares of the logarithms of the ratios. No rate can pass its peak."""

    def misses(values):
        return [np.log(speed(row, Efficiency(*values)) / row.speed) for row in rows]

    return Efficiency(*least_squares(misses, [0.5, 0.5, 0.5, 10], bounds=(0.01, [1, 1, 1, np.inf]), x_scale="jac").x)


def left_out_errors(group):
    """Each row's relative error, from a fit without any row of its `group`."""
    fits = {key: fit([row for row in PUBLISHED if group(row) != key]) for key in set(map(group, PUBLISHED))}
    return [speed(row, fits[group(row)]) / row.speed - 1 for row in PUBLISHED]


def flat_rate_errors():
    """For comparison: every run gets the same share of the peak, fitted without its model."""
    shares = {row: row.speed / speed(row, Efficiency(1, np.inf, np.inf)) for row in PUBLISHED}
    others = ([share for other, share in shares.items() if other.model != row.model] for row in PUBLISHED)
    return [statistics.geometric_mean(rest) / share - 1 for rest, share in zip(others, shares.values(), strict=True)]


def main():
    errors = left_out_errors(lambda row: row.model)
    print("| Model | Toolkit | Chip | Tokens | dp, mp, pp | Published | Error, its model left out |")
    print("|---|---|---|---|---|---|---|")
    for row, error in zip(PUBLISHED, errors, strict=True):
        model, mesh = row.model + " LoRA" * (row.options == LORA), ", ".join(map(str, row.mesh))
        print(f"| {model} | {row.source} | {row.chip} | {row.length} | {mesh} | {row.speed:,} | {error:+.0%} |")
    print("\nFitted to all rows:", {name: round(float(value), 2) for name, value in fit(PUBLISHED)._asdict().items()})
    print("In use:", FITTED._asdict())
    for name, found in (
        ("One row left out", left_out_errors(lambda row: row)),
        ("One model left out", errors),
        ("One toolkit release left out", left_out_errors(lambda row: row.source)),
        ("A flat share of the peak, one model left out", flat_rate_errors()),
    ):
        print(f"{name}: median {statistics.median(map(abs, found)):.1%}, worst {max(map(abs, found)):.0%}")
    print("\n| Model | Cards | Tokens | Published | Estimate for the best layout | Error |")
    print("|---|---|---|---|---|---|")
    for record in RECORDS:
        best = planner_of(record, "train.precision=bf16").rank(record.cards)[0].tokens_per_second / record.cards
        job = f"{record.model} | {record.cards} x {record.chip} | {record.length}"
        print(f"| {job} | {record.speed:,.0f} | {best:,.0f} | {best / record.speed - 1:+.0%} |")


if __name__ == "__main__":
    main()
