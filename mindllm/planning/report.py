"""Layouts as a table, as JSON and as overrides."""

import json
from dataclasses import asdict
from typing import Any

from mindllm.config.schema import Config
from mindllm.planning.estimate import GIB, StageEstimate, pool_bytes
from mindllm.planning.search import Layout
from mindllm.planning.timing import stage_seconds

_SETTINGS = ("dp", "cp", "mp", "pp", "ep", "rows", "sequence", "recompute", "shards", "loss")
_MEMORY = ("weights", "optim.", "accum.", "transient", "peak")
_SECONDS = ("matmul", "other", "comm.", "bubble")


def overrides(old: Config, new: Config) -> str:
    """What to type to get from one layout to the other."""
    before, after = _settings(old), _settings(new)
    changed = {key: _typed(value) for key, value in after.items() if value != before[key]}
    return " ".join(f"{key}={value}" for key, value in changed.items())


def _typed(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _settings(config: Config) -> dict[str, Any]:
    parallel = {f"parallel.{key}": value for key, value in config.parallel.model_dump(mode="json").items()}
    return {"device": config.device, "chip": config.chip, **parallel, "train.micro_batch": config.train.micro_batch}


def as_json(layout: Layout) -> dict[str, Any]:
    config, memory, seconds = layout.config, layout.memory, layout.seconds
    busy = [whole._asdict() for _, whole in stage_seconds(layout.run, layout.stages, layout.chip)]
    return {
        "parallel": config.parallel.model_dump(mode="json"),
        "micro_batch": config.micro_batch,
        "loss_chunks": layout.run.loss_chunks,
        "fits": layout.fits,
        "memory_bytes": {**asdict(memory), "peak": memory.peak, "limit": pool_bytes(config, layout.chip)},
        "seconds": {**asdict(seconds), "total": seconds.total},
        "tokens_per_second": layout.tokens_per_second,
        "stages": [_stage_as_json(stage) | {"seconds": own} for stage, own in zip(layout.stages, busy, strict=True)],
    }


def _stage_as_json(stage: StageEstimate) -> dict[str, Any]:
    """With the names that `mindllm compile` gives a rank's counts."""
    work = stage.counts
    sent = sum(work.sent.values())
    return {
        "matmul_flops": round(work.matmul),
        "attention_flops": round(work.attention),
        "bytes_sent": round(sent),
        "bytes_sent_by_group": {axis: round(size) for axis, size in work.sent.items()},
        "traffic_bytes": round(work.traffic),
        "launches": round(work.launches),
        "exposed_share": 1 - sum(map(work.overlapping, work.sent)) / sent if sent else None,
        "memory_bytes": {**asdict(stage.memory), "peak": stage.memory.peak},
    }


def table(layouts: list[Layout], own: Layout | None = None) -> str:
    """`own` is the config's layout, which comes last."""
    rows = [(*_SETTINGS, *_MEMORY, *_SECONDS, "a card"), *map(_row, [*layouts, *filter(None, [own])])]
    widths = [max(map(len, column)) + 1 for column in zip(*rows, strict=True)]
    groups = {"": len(_SETTINGS), "Memory, GiB": len(_MEMORY), "Seconds a step": len(_SECONDS), "Tokens/s": 1}
    start, titles = 0, ""
    for title, count in groups.items():
        widths[start] += 2 * bool(start)
        titles += title.rjust(sum(widths[start : start + count]))
        start += count
    lines = [titles, *("".join(map(str.rjust, row, widths)) for row in rows)]
    if own:
        lines.insert(-1, f"As configured{'' if own.fits else ', which does not fit'}:")
    stages = "".join(row[_SETTINGS.index("pp")] for row in rows)
    if "x" in stages:
        lines.append("x Interleaved: each stage has so many chunks of layers.")
    if "*" in stages:
        lines.append("* Uneven stages, to make room for the head; --json gives parallel.stage_layers.")
    return "\n".join(lines)


def _row(layout: Layout) -> tuple[str, ...]:
    parallel, memory = layout.config.parallel, layout.memory
    return (
        str(parallel.dp),
        str(parallel.cp),
        str(parallel.mp),
        str(parallel.pp) + f"x{parallel.interleave}" * (parallel.interleave > 1) + "*" * bool(parallel.stage_layers),
        str(parallel.ep),
        str(layout.config.micro_batch),
        "yes" if parallel.sequence else "no",
        parallel.recompute,
        "both" if parallel.shard_accumulators else "optim." if parallel.shard_optimizer else "none",
        "whole" if layout.run.loss_chunks == 1 else f"1/{layout.run.loss_chunks}",
        *(f"{size / GIB:.1f}" for size in (*asdict(memory).values(), memory.peak)),
        *(f"{seconds:.2f}" for seconds in asdict(layout.seconds).values()),
        f"{layout.tokens_per_second / parallel.cards:,.0f}",
    )
