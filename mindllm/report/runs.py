"""Reading a run's folder, even while it trains."""

import logging
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import AfterValidator, Field

from mindllm import storage
from mindllm.config.document import Key, dotted, read_file
from mindllm.data.formats.fields import BadRecord
from mindllm.data.formats.records import read_records
from mindllm.errors import UserError
from mindllm.report.goodput import GOODPUT, Goodput, read_goodput
from mindllm.storage.parsing import Fields, wrap_errors

logger = logging.getLogger(__name__)

MAX_STEPS = 10_000_000
MAX_CURVES = 256
INITIAL = "initial_"
_LARGEST = float(np.finfo(np.float32).max)

Figure = Annotated[float, AfterValidator(lambda value: value if abs(value) <= _LARGEST else None)] | None


class _Line(Fields):
    step: int = Field(ge=0, le=2**53)
    loss: Figure
    lr: Figure = None
    grad_norm: Figure = None
    loss_scale: Figure = None
    overflow: bool = False
    skipped: bool = False
    tokens: Figure = None
    tokens_per_second: Figure = None
    eval_loss: Figure = None
    eval_losses: dict[str, Figure] = Field(default_factory=dict)
    eval_accuracy: Figure = None
    initial_eval_loss: Figure = None
    initial_eval_losses: dict[str, Figure] = Field(default_factory=dict)
    initial_eval_accuracy: Figure = None
    rollback: int | None = Field(None, ge=1, le=2**53)
    chosen_reward: Figure = None
    rejected_reward: Figure = None
    reward_margin: Figure = None
    reward_accuracy: Figure = None
    sft_loss: Figure = None
    mtp_losses: list[Figure] = Field(default_factory=list)
    balance_loss: Figure = None
    dropped_share: Figure = None
    expert_load: list[list[Figure]] = Field(default_factory=list)


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Run:
    name: str
    curves: dict[str, Curve]
    settings: dict[str, str]
    goodput: Goodput | None = None

    def values(self, name: str) -> np.ndarray:
        return self.curves[name].values if name in self.curves else np.empty(0)

    def steps_with(self, flag: str) -> np.ndarray:
        steps, values = self.curves.get(flag) or np.empty((2, 0))
        return steps[values > 0]

    @property
    def last_step(self) -> int:
        return int(self.curves["overflow"].steps[-1])


def read_run(name: str, metrics: Path) -> Run:
    found: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for line in _lines(storage.fetch_copy(metrics)):
        for step, values in points(vars(line)).items():
            for curve, value in values.items():
                found[curve].extend((step, value))
        if len(found) > MAX_CURVES:
            cause = f"step {line.step} passes the limit of {MAX_CURVES} curves"
            raise UserError(f"{storage.address(metrics)}: {cause}. See this run in TensorBoard.")
    if not found:
        raise UserError(f"{storage.address(metrics)} holds no step yet. Let the run take one first.")
    curves = {curve: Curve(*np.reshape(pairs, (-1, 2)).T) for curve, pairs in found.items()}
    config = storage.fetch_copy(metrics.with_name("config.yaml"))
    if not config.is_file():
        logger.warning(
            "%s is missing, so the page lacks the settings of %s.",
            storage.address(metrics.with_name(config.name)),
            name,
        )
    settings = dict(_settings(read_file(config).values, ())) if config.is_file() else {}
    return Run(name, curves, settings, read_goodput(metrics.with_name(GOODPUT)))


def _lines(path: Path) -> Iterator[_Line]:
    last, torn = -1, None
    for count, record in enumerate(read_records(path, "auto", "utf-8"), 1):
        place = record.place(path)
        if torn:
            raise UserError(f"{torn}. Mend or delete that line.")
        if count > MAX_STEPS:
            raise UserError(f"{place}: a page draws at most {MAX_STEPS:,} steps. Give a file with fewer of the lines.")
        if isinstance(record.value, BadRecord):
            torn = f"{place}: {record.value}"
            continue
        with wrap_errors(place, "Is this the metrics.jsonl of `mindllm train`?"):
            line = _Line.model_validate(record.value)
        if line.step <= last:
            raise UserError(f"{place}: step {line.step} comes after step {last}. Give each run a file of its own.")
        last = line.step
        yield line
    if torn:
        logger.warning("%s. It is the last line, which may still be being written, and is left out.", torn)


def _settings(value: Any, key: Key) -> Iterator[tuple[str, str]]:
    """As text, and not through the schema: the run may be of another version, or use an extension that is not here."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _settings(item, (*key, name))
    elif isinstance(value, list) and not all(isinstance(item, str) for item in value):
        for index, item in enumerate(value):
            yield from _settings(item, (*key, index))
    elif value:
        yield dotted(key), value if isinstance(value, str) else ", ".join(value)


def points(record: Mapping[str, Any]) -> dict[int, dict[str, float]]:
    """A line's figures by step. The first line also holds the evaluation at step 0."""
    values = scalars(record)
    initial = {name.removeprefix(INITIAL): values.pop(name) for name in list(values) if name.startswith(INITIAL)}
    return ({0: initial} if initial else {}) | {record["step"]: values}


def scalars(record: Mapping[str, Any]) -> dict[str, float]:
    """A line of `metrics.jsonl` as single numbers, which TensorBoard and the report both draw.

    Thousands of experts would each be a curve, so their loads become two: 1 is an even share.
    """
    found: dict[str, Any] = {}
    for name, value in record.items():
        if name == "expert_load":
            loads = [share * len(layer) for layer in value for share in layer if share is not None]
            value = {"busiest": max(loads), "idlest": min(loads)} if loads else {}
        if isinstance(value, list):
            value = dict(enumerate(value, 1))
        found |= {f"{name}/{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return {name: float(value) for name, value in found.items() if name != "step" and value is not None}
