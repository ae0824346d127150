"""A run's output folder: `metrics.jsonl`, `goodput.json`, its checkpoints and their uploads.

The folder may be the local cache of a URL. Then each node has its own, and what ranks share goes through the bucket.
"""

import errno
import logging
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from mindllm import storage
from mindllm.checkpoint import OpenModel, Saver, history, staging
from mindllm.checkpoint.saver import check_space
from mindllm.config import Config, dump_config
from mindllm.errors import RunError, UserError, listed
from mindllm.heartbeat import Attempt
from mindllm.report.goodput import GOODPUT
from mindllm.runtime.world import World
from mindllm.spec.params import TensorSlice
from mindllm.training.callbacks import EVENTS, MetricsLog, Record
from mindllm.training.goodput import GoodputMeter
from mindllm.training.run_lock import RunLock
from mindllm.training.state import TrainState

logger = logging.getLogger(__name__)


VISIBLE_SECONDS = 90.0  # NFS may cache a file's absence for a minute

_REPORTS = (history.METRICS, GOODPUT, EVENTS, "config.yaml", "profile", "graphs")


class RunDir:
    """One on each rank. Rank 0 writes all but the other ranks' shards."""

    def __init__(self, output_dir: str | Path, world: World) -> None:
        self.path, self.world = storage.local_path(output_dir), world
        self._lock, self._notes, self._exchanges = RunLock(self.path), self.path / ".job" / "notes", 0
        reports = _REPORTS if world.rank == 0 else ()
        self._uploader = storage.Uploader(*(self.path / name for name in reports), permit=self._lock.check_remote)
        self._metrics: MetricsLog | None = None
        self._goodput: GoodputMeter | None = None
        self._started, self._until_end = time.time(), ExitStack()
        self._is_claimed = self._is_restart = False

    def __str__(self) -> str:
        return storage.address(self.path)

    @contextmanager
    def held(self) -> Iterator["RunDir"]:
        """All ranks enter this together, before anything else is written."""
        with ExitStack() as stack:
            try:
                if self.world.rank == 0:
                    stack.enter_context(self._lock.held())
                    storage.discard(self._notes)
                self.world.barrier()
                last_job = self._lock.last_token() if self.world.rank == 0 else None
                has_trained = bool((attempt := Attempt.here()) and attempt.has_trained)
                # This is also the proof that the folder is shared.
                notes = self.exchange({"owner": self._lock.owner, "last_job": last_job, "has_trained": has_trained})
                self._lock.owner, self._is_restart = notes[0]["owner"], any(note["has_trained"] for note in notes)
            except OSError as error:
                raise UserError(f"Cannot write to output_dir {self.path}: {error.strerror}.") from error
            try:
                if storage.url_of(self.path):
                    self._finish_uploads(notes[0]["last_job"])
                with self._until_end:
                    yield self
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                remedy = "Free some space, and run the same command to continue from the newest checkpoint."
                raise RunError(f"Cannot write to {error.filename or self.path}: {error.strerror}. {remedy}") from error

    def exchange(self, note: dict[str, Any]) -> list[dict[str, Any]]:
        """Every rank's note, passed through the folder. All ranks call this together."""
        if self.world.size == 1:
            return [note]
        self._exchanges += 1
        paths = [self._notes / f"{self._exchanges}-{rank}.json" for rank in range(self.world.size)]
        storage.write_json(paths[self.world.rank], note)
        storage.upload_and_delete(paths[self.world.rank])
        self.world.barrier()
        storage.pull(self._notes / f"{self._exchanges}-*")
        deadline = time.monotonic() + VISIBLE_SECONDS
        while unseen := [rank for rank, path in enumerate(paths) if not path.exists()]:
            if time.monotonic() > deadline:
                raise UserError(
                    f"Rank {self.world.rank} on {self._lock.owner['host']} does not see what rank {listed(unseen)} "
                    f"wrote in {self}, so no checkpoint could be completed. Put output_dir on a disk that all nodes "
                    "share, or in a bucket: obs://bucket/folder."
                )
            time.sleep(0.05)
        return [storage.read_json(path) for path in paths]

    def resume_point(self, config: Config) -> Literal["latest", "never"] | int:
        """`checkpoint.resume` is for a launch's first start. A restart must not undo what that has trained."""
        return "latest" if self._is_restart else config.checkpoint.resume

    def claim(self) -> None:
        """Until here, a job that is refused has changed nothing. All ranks call it."""
        if self.world.rank == 0:
            self._lock.claim()
        self._is_claimed = True
        self._until_end.enter_context(self._uploader)

    def begin(
        self,
        config: Config,
        model: OpenModel,
        identity: dict[str, Any],
        state: TrainState,
        saves: Collection[int],
        keeps_best: bool,
        kept_seconds: float,
    ) -> None:
        """Readies the folder for a run from `state`, which will save after the steps in `saves`. All ranks call it."""
        self._identity, self._train = identity, config.train
        self._saver = Saver(
            config,
            model.architecture,
            model.tokenizer,
            rank=self.world.rank,
            ranks=self.world.size,
            source=model.folder,
            base=model.base,
            before=self.sync,
            job=str(self._lock.owner["token"]),
        )
        self._until_end.callback(self._saver.close)
        if self._is_claimed:  # A rollback is about to fetch the metrics.
            self.sync()
        else:
            if self.world.rank == 0:
                check_space(config, model.architecture, state.step, saves, keeps_best)
            self.claim()
        if self.world.rank == 0:
            history.delete_unfinished(self.path)
            history.set_aside_after(self.path, state.step)
            self._keep_own_config()
            storage.write_text(self.path / "config.yaml", dump_config(config))
            self._metrics = MetricsLog(storage.fetch(self.path / history.METRICS), state.step)
            if saves:
                is_new = not self._goodput and self.resume_point(config) == "never"
                self._goodput = self._goodput or GoodputMeter(self.path / GOODPUT, self._started, is_new)
                self._goodput.go_back(0 if is_new else self._metrics.lost_steps, kept_seconds, len(state.rollbacks))
        self.world.barrier()

    def check_still_held(self) -> None:
        if self.world.rank == 0:
            self._lock.check()

    def sync(self) -> None:
        """Before a save to a bucket: the folder is still this job's, and no checkpoint outlives its steps' metrics."""
        self._uploader.flush()

    def log(self, record: Record) -> None:
        self.check_still_held()
        if self._metrics:
            self._metrics.append(record)

    def count_step(self, seconds: float, slow_rank: str | None) -> None:
        if self._goodput:
            self._goodput.add_step(seconds, slow_rank)

    def amend_log(self, step: int, fields: Record) -> None:
        if self._metrics:
            self._metrics.amend(step, fields)

    def save(self, state: TrainState, slices: Iterable[TensorSlice]) -> None:
        """Starts a save in the background."""
        fields = asdict(state) | {"run": self._identity}
        if self._metrics and self._goodput:
            self._metrics.sync()
            self._goodput.write()
            fields["kept_seconds"] = self._goodput.figures.kept_seconds
        self._saver.save(state.step, slices, fields, state.doubtful(self._train))

    def prune(self, state: TrainState) -> None:
        """A save is known to be good only once the next step's loss is."""
        self._saver.prune(state.best_step, state.doubtful(self._train))

    def finish(self, state: TrainState) -> None:
        """After the last step, which no other follows to vouch for."""
        divergence = state.divergence
        self._saver.prune(state.best_step, divergence.doubtful if divergence.streak else {divergence.first})
        self.wait()
        if self._goodput:
            self._goodput.write(is_finished=True)

    def drop_downloads(self) -> None:
        """Once every rank has loaded its slices. All ranks call it."""
        if storage.url_of(self.path):
            self.world.barrier()
            history.drop_copies(self.path)

    def check_saves(self) -> None:
        self._saver.check()

    def wait(self) -> None:
        self._saver.wait()

    def checkpoint_address(self, step: int | None) -> str:
        """Or that of the folder of them all."""
        return storage.address(
            self.path / history.CHECKPOINTS if step is None else history.step_folder(self.path, step)
        )

    def good_checkpoint(self, state: TrainState) -> str:
        """A sentence on the last checkpoint from before a divergence that is not over, if there is one."""
        first = state.divergence.first if state.divergence.is_ongoing(state.step) else 0
        if not (first and (steps := [step for step in history.complete_folders(self.path) if step < first])):
            return ""
        return f" To go back to before step {first}, where the run diverged, add checkpoint.resume={steps[-1]}."

    def _finish_uploads(self, job: str) -> None:
        if self.world.rank == 0 and staging.rank_folder(self.path, job, 0).exists():  # It ran here, so these are newer.
            logs = [self.path / history.METRICS, self.path / GOODPUT, *(self.path / EVENTS).glob("*")]
            storage.push(*filter(Path.is_file, logs))
        staging.finish_uploads(self.path, job, self.world.rank, self.world.barrier)

    def _keep_own_config(self) -> None:
        """A run writes its resolved config.yaml. One that is there before any run is the user's."""
        own, copy = self.path / "config.yaml", self.path / "config.original.yaml"
        if own.is_file() and not (copy.exists() or storage.is_file(self.path / history.METRICS)):
            with storage.replacing(copy) as file:
                file.write(own.read_bytes())
            logger.warning("The run replaces %s, so yours is kept as %s.", storage.address(own), copy.name)
