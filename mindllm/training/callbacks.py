"""What records a run: `metrics.jsonl`, the screen, TensorBoard, and the callbacks that `train.callbacks` names."""

import json
import logging
import mmap
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, BinaryIO

from mindllm import extensions, storage
from mindllm.config import Config
from mindllm.report.runs import points
from mindllm.result import finite

logger = logging.getLogger(__name__)

Record = dict[str, Any]
EVENTS = "tensorboard"


class MetricsLog:
    def __init__(self, path: Path, last_step: int) -> None:
        """Open the log after `last_step`. Later lines are from steps that will be run again, and are cut off."""
        self.path = path
        with path.open("a+b") as file:
            file.seek(end := _last_line(file, last_step)[1])
            self.lost_steps = sum(1 for _ in file)
            file.truncate(end)

    def amend(self, step: int, fields: Record) -> None:
        """Adds to the last line, if it is that step's."""
        with self.path.open("a+b") as file:
            start, end = _last_line(file, step)
            file.seek(start)
            if start < end and (record := json.loads(file.read(end - start)))["step"] == step:
                file.truncate(start)
                file.write(json.dumps(finite(record | fields)).encode() + b"\n")

    def append(self, record: Record) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite(record)) + "\n")

    def sync(self) -> None:
        """Before a save, so that no checkpoint outlives the lines of its steps in a power cut."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())


def _last_line(file: BinaryIO, last_step: int) -> tuple[int, int]:
    """Where the last whole line up to that step starts and ends. Only the lines after it are read."""
    if end := file.seek(0, os.SEEK_END):
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            while end:
                start = content.rfind(b"\n", 0, end - 1) + 1
                if _is_kept(content[start:end], last_step):
                    return start, end
                end = start
    return 0, 0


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


class Callback:
    """Watches a run, on rank 0 alone."""

    def on_start(self, config: Config, step: int) -> None:
        """`step` steps are done: 0, or the checkpoint's. Any later steps of an earlier attempt will be run again.

        A rollback ends each callback, and starts a new one.
        """

    def on_step(self, metrics: dict[str, Any]) -> None:
        """After each step and its evaluation, with the fields of its line in `metrics.jsonl`."""

    def on_end(self) -> None:
        """However the run ends, unless the process is killed."""


class TensorBoard(Callback):
    """Each start opens a file. Each step is written at once, as a queue would lose checkpointed steps in a kill."""

    def on_start(self, config: Config, step: int) -> None:
        from tensorboardX import RecordWriter

        folder = storage.local_path(config.output_dir) / EVENTS
        folder.mkdir(parents=True, exist_ok=True)
        self._file = RecordWriter(str(folder.absolute() / f"events.out.tfevents.{time.time():.6f}"))
        self._write(file_version="brain.Event:2")
        self._write(
            step=step and step + 1, session_log={"status": "START"}
        )  # Readers forget the steps from this one on.

    def on_step(self, metrics: dict[str, Any]) -> None:
        for step, values in points(metrics).items():
            summary = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
            self._write(step=step, summary={"value": summary})

    def on_end(self) -> None:
        self._file.close()

    def _write(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._file.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._file.flush()


@contextmanager
def watching(config: Config, step: int, rank: int) -> Iterator[Callable[[Record], None]]:
    """What to call after each step. A callback that cannot start ends the run; one that fails later does not."""
    started: dict[str, Callback] = {}
    failed: set[str] = set()

    def call(name: str, method: Callable[..., None], *arguments: Any) -> None:
        try:
            method(*arguments)
        except Exception:
            failed.add(name)
            logger.warning("The callback %s failed, and gets no more steps.", name, exc_info=True)

    def notify(record: Record) -> None:
        for name, callback in started.items():
            if name not in failed:
                call(name, callback.on_step, deepcopy(record))

    try:
        if rank == 0:
            started["for TensorBoard"] = _started(TensorBoard, config, step)
            for name in dict.fromkeys(config.train.callbacks):
                kind = extensions.load("callbacks", name)
                with extensions.blamed("callbacks", name):
                    started[name] = _started(kind, config, step)
        yield notify
    finally:
        for name, callback in started.items():
            call(name, callback.on_end)


def _started(kind: type[Callback], config: Config, step: int) -> Callback:
    if not (isinstance(kind, type) and issubclass(kind, Callback)):
        raise TypeError("it is no subclass of mindllm.Callback")
    callback = kind()
    callback.on_start(config, step)
    return callback
