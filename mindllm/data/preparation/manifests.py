"""What `prepared.json` says about each kind of prepared folder."""

import json
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, NonNegativeInt, PositiveInt

from mindllm.data.report import Report
from mindllm.errors import UserError, brief
from mindllm.storage.parsing import Fields, wrap_errors

VERSION = 1


class Manifest(Fields):
    stamp: str  # of the files that the folder was made from


class Trained(Manifest):
    """A tokenizer."""

    train_vocab: int


class _DataSettings(Fields):
    seq_length: int
    packing: bool
    eod_mask_loss: bool
    tokenizer: str


def _adds_up(report: Report) -> Report:
    is_ordered = report.rows >= 0 and 0 <= report.targets <= report.tokens <= report.positions
    if not is_ordered or report.examples.keys() != {*report.reasons, *report.cuts}:
        raise ValueError("it does not add up")
    return report


class Tallied(Manifest):
    """The counts of rows that lie elsewhere."""

    fingerprint: str
    report: Annotated[Report, AfterValidator(_adds_up)]


class Written(Tallied):
    """Rows with their counts."""

    settings: _DataSettings
    files: list[str]
    shard_rows: PositiveInt
    largest_id: NonNegativeInt
    checksums: dict[str, str] | None = None  # of the shards and their indexes, by name


Kind = TypeVar("Kind", bound=Manifest)


def parse_manifest(fields: dict[str, Any], kind: type[Kind], folder: Path) -> Kind:
    if fields.get("version") != VERSION:
        raise UserError(
            f"{folder} has format version {brief(fields.get('version'))}, and this mindllm reads version {VERSION}. "
            "Delete it, and prepare the data again."
        )
    if kind is Written and "columns" not in fields:
        raise UserError(f"{folder} holds no rows of its own. Name the files that it was made from.")
    with wrap_errors(f"The manifest of {folder} is damaged", remedy(folder)):
        return kind.model_validate_json(json.dumps(fields))


def remedy(folder: Path) -> str:
    return f"Copy {folder} again, or delete it and prepare the data again."
