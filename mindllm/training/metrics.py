"""`metrics.jsonl`, one line for each optimizer step, and the same figures for the screen."""

import json
import os
from pathlib import Path
from typing import Any

from mindllm.result import finite

Record = dict[str, Any]


class MetricsLog:
    def __init__(self, path: Path, last_step: int) -> None:
        """Open the log after `last_step`. Later lines are from steps that will be run again, and are cut off."""
        self.path = path
        with path.open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in file if _is_kept(line, last_step)))

    def append(self, record: Record) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite(record)) + "\n")

    def sync(self) -> None:
        """Before a save, so that no checkpoint outlives the lines of its steps in a power cut."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())


def _is_kept(line: bytes, last_step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= last_step
    except ValueError:  # The run died in mid-line.
        return False


def status_line(record: Record, cards: int, peak_bytes: int) -> str:
    parts = [
        f"loss {record['loss']:.4f}",
        f"lr {record['lr']:.2e}",
        "overflow" if record["overflow"] else f"norm {record['grad_norm']:.2f}",
        *[f"scale {record['loss_scale']:g}"] * (record["loss_scale"] != 1),
        f"{record['tokens_per_second'] / cards:,.0f} tokens/s" + "/card" * (cards > 1),
        f"{peak_bytes / 2**30:.1f} GiB",
    ]
    return "  ".join(parts)
