"""The JSON of `compile` and `plan`, as bars."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from mindllm import storage
from mindllm.config.cluster import ParallelConfig
from mindllm.report.charts import BarChart, bar_chart
from mindllm.spec.architecture import MAX_LAYERS
from mindllm.storage.parsing import Fields, wrap_errors

_LAYOUTS_SHOWN = 10
_GIB = 2**30
_NOT_KINDS = ("peak", "limit", "total")

Amount = Annotated[float, Field(ge=0, lt=1e30, allow_inf_nan=False)]
Amounts = Annotated[dict[str, Amount], Field(max_length=32)]


class _Collective(Fields):
    group: str
    bytes: Amount


class _Stage(Fields):
    memory_bytes: Amounts
    seconds: Amounts


class _Rank(_Stage):
    matmul_flops: Amount
    attention_flops: Amount
    collectives: list[_Collective]


class _Compiled(Fields):
    ranks: list[_Rank] = Field(min_length=1, max_length=MAX_LAYERS)
    notes: list[str] = Field(default_factory=list)


class _Layout(_Stage):
    parallel: ParallelConfig
    micro_batch: int
    loss_chunks: int = 1
    stages: list[_Stage] = Field(min_length=1, max_length=MAX_LAYERS)

    @property
    def label(self) -> str:
        own = self.parallel
        mesh = " × ".join(f"{axis} {size}" for axis in ("dp", "cp", "mp", "pp") if (size := getattr(own, axis)) > 1)
        options = {
            f"ep {own.ep}": own.ep > 1,
            f"interleave {own.interleave}": own.interleave > 1,
            f"micro-batch {self.micro_batch}": True,
            "sequence": own.sequence,
            f"{own.recompute} recompute": own.recompute != "none",
            "optimizer shards": own.shard_optimizer,
            "accumulator shards": own.shard_accumulators,
            "chunked loss": self.loss_chunks > 1,
        }
        return ", ".join([mesh or "one card", *(option for option, is_on in options.items() if is_on)])


class _Plan(Fields):
    layouts: list[_Layout] = Field(min_length=1)
    configured: _Layout | None = None
    notes: list[str] = Field(default_factory=list)


class Costs(NamedTuple):
    title: str
    charts: list[BarChart]
    notes: list[str]


def read_costs(name: str, path: Path) -> Costs:
    value = storage.read_json(path)
    with wrap_errors(storage.address(path), "Give what `mindllm compile --json` or `mindllm plan --json` printed."):
        costs = _Plan.model_validate(value) if "layouts" in value else _Compiled.model_validate(value)
    if isinstance(costs, _Compiled):
        return Costs(f"{name}: one compiled step", list(_compiled(costs.ranks)), costs.notes)
    shown = f"the best {min(len(costs.layouts), _LAYOUTS_SHOWN)} of {len(costs.layouts)} layouts"
    return Costs(f"{name}: {shown}", list(_planned(costs)), costs.notes)


def _planned(plan: _Plan) -> Iterator[BarChart]:
    limit = plan.layouts[0].memory_bytes.get("limit")
    layouts = [(layout.label, layout) for layout in plan.layouts[:_LAYOUTS_SHOWN]]
    if plan.configured:
        layouts.append((f"As configured: {plan.configured.label}", plan.configured))
    yield from _memory_and_time("by layout", layouts, limit)
    if piped := next((layout for layout in plan.layouts if len(layout.stages) > 1), None):
        yield from _memory_and_time(f"by stage of the best pipeline: {piped.label}", _numbered(piped.stages), limit)


def _compiled(ranks: list[_Rank]) -> Iterator[BarChart]:
    yield from _memory_and_time("by stage", _numbered(ranks), ranks[0].memory_bytes.get("limit"))
    flops, sent = [], []
    for stage, rank in enumerate(ranks):
        by_group: Counter[str] = Counter()
        for collective in rank.collectives:
            by_group.update({f"over {collective.group}": round(collective.bytes)})
        flops.append((f"Stage {stage}", {"matmul": rank.matmul_flops, "flash attention": rank.attention_flops}))
        sent.append((f"Stage {stage}", by_group))
    yield bar_chart("TFLOP by stage", flops, 1e12)
    yield bar_chart("GB sent by stage", sent, 1e9)


def _numbered(stages: Sequence[_Stage]) -> list[tuple[str, _Stage]]:
    return [(f"Stage {index}", stage) for index, stage in enumerate(stages)]


def _memory_and_time(by: str, rows: Sequence[tuple[str, _Stage]], limit: float | None) -> Iterator[BarChart]:
    yield bar_chart(f"GiB on a card, {by}", [(label, _kinds(row.memory_bytes)) for label, row in rows], _GIB, limit)
    yield bar_chart(f"Estimated seconds a step, {by}", [(label, _kinds(row.seconds)) for label, row in rows], 1)


def _kinds(amounts: dict[str, float]) -> dict[str, float]:
    return {kind: amount for kind, amount in amounts.items() if kind not in _NOT_KINDS}
