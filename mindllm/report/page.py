"""From runs and costs to the text of the page, where runs stand side by side."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from mindllm.report.charts import Axis, LineChart, line_chart, number
from mindllm.report.costs import Costs
from mindllm.report.runs import Run

MAX_RUNS = 10  # the colours that can be told apart
SIGNATURE = b'<meta name="generator" content="mindllm report">'

_FOLDER = Path(__file__).parent
_TITLES = {
    "loss": "Training loss",
    "eval_loss": "Held-out loss",
    "eval_losses": "Held-out loss on {}",
    "eval_accuracy": "Held-out accuracy",
    "reward_accuracy": "Share of pairs ranked right",
    "reward_margin": "Reward margin",
    "chosen_reward": "Reward of chosen replies",
    "rejected_reward": "Reward of rejected replies",
    "sft_loss": "Cross-entropy of chosen replies",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "loss_scale": "Loss scale",
    "tokens_per_second": "Tokens a second",
    "mtp_losses": "Loss of further token {}",
    "balance_loss": "Balance loss",
    "dropped_share": "Share of expert choices dropped",
    "expert_load": "Load of the {} expert (1 is even)",
}
_LOG_BASES = {"loss": 10, "eval_loss": 10, "eval_losses": 10, "mtp_losses": 10, "grad_norm": 10, "loss_scale": 2}
_MARKS = {"loss": "rollback", "loss_scale": "overflow"}
Table = dict[str, list[str]]  # for each heading, a cell a run


def render(title: str, runs: Sequence[Run], costs: Sequence[Costs]) -> bytes:
    """Every value is escaped, and the page's own policy lets no other script run and nothing be fetched."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = (_FOLDER / "page.js").read_text("utf-8")
    page = templates.get_template("page.html").render(
        title=title,
        signature=SIGNATURE.decode(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        runs=compare(runs) if runs else None,
        costs=costs,
        colours=MAX_RUNS,
    )
    return page.encode(errors="backslashreplace")  # A file's name need not be Unicode.


class RunsCompared(NamedTuple):
    names: list[str]
    figures: Table
    findings: list[str]
    charts: list[LineChart]
    differing: Table
    shared: dict[str, str]


def compare(runs: Sequence[Run]) -> RunsCompared:
    figures = [_figures(run) for run in runs]
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    values = {key: {run.settings.get(key) for run in runs if run.settings} for key in keys}
    differing = [key for key in sorted(keys) if len(values[key]) > 1 and key != "output_dir"]
    return RunsCompared(
        [run.name for run in runs],
        {heading: [own[heading] for own in figures] for heading in figures[0]},
        [f"{run.name}: {finding}." for run in runs for finding in _findings(run)],
        list(_charts(runs)),
        {key: [run.settings.get(key, "–" if run.settings else "?") for run in runs] for key in differing},
        {key: str(*values[key]) for key in keys if len(values[key]) == 1},
    )


def _figures(run: Run) -> dict[str, str]:
    losses, held_out, rates = map(run.values, ("loss", "eval_loss", "tokens_per_second"))
    best = "–"
    if len(held_out):
        best = f"{number(held_out.min())} at step {run.curves['eval_loss'].steps[held_out.argmin()]:,.0f}"
    ends_finite = len(losses) and run.curves["loss"].steps[-1] == run.last_step
    return {
        "Steps": f"{run.last_step:,}",
        "Tokens": f"{run.values('tokens').sum():,.0f}",
        "Last loss": number(losses[-1]) if ends_finite else "not finite",
        "Best held-out loss": best,
        "Median tokens a second": number(float(np.median(rates))) if len(rates) else "–",
        "Overflows": f"{len(run.steps_with('overflow')):,}",
        "Skipped steps": f"{len(run.steps_with('skipped')):,}",
        "Restarts": f"{run.goodput.restarts:,}" if run.goodput else "–",
        "Lost steps": f"{run.goodput.lost_steps:,}" if run.goodput else "–",
        "Goodput": f"{run.goodput.share:.1%}" if run.goodput else "–",
    }


def _findings(run: Run) -> Iterator[str]:
    for rollback in np.unique(run.values("rollback")):
        steps = run.curves["rollback"].steps[run.values("rollback") == rollback]
        yield f"rollback {rollback:.0f} passed over steps {steps[0]:,.0f} to {steps[-1]:,.0f}"
    if run.goodput and run.goodput.slow_rank:
        yield run.goodput.slow_rank


def _charts(runs: Sequence[Run]) -> Iterator[LineChart]:
    x = Axis(0, max(1, *(run.last_step for run in runs)), whole=True)
    names = dict.fromkeys(name for run in runs for name in run.curves)
    for field, title in _TITLES.items():
        for name in (name for name in names if name.partition("/")[0] == field):
            curves = {index: run.curves[name] for index, run in enumerate(runs) if name in run.curves}
            flag = _MARKS.get(field, "")
            marks = {index: steps for index, run in enumerate(runs) if len(steps := run.steps_with(flag))}
            chart = line_chart(title.format(name.partition("/")[2]), curves, x, _LOG_BASES.get(field), marks)
            yield chart._replace(marked=flag)
