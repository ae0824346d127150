"""DPO's reference, which is the run's starting weights. They score each pair once, so no second model takes memory."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mindllm import console, storage
from mindllm.checkpoint import OpenModel
from mindllm.config.schema import Config
from mindllm.data import Dataset
from mindllm.data.reference import WithReference, read_logps, sample_starts, write_logps
from mindllm.errors import RunError, UserError
from mindllm.formats.weights import fingerprint
from mindllm.inference.tasks import ScoredRow
from mindllm.runtime.world import World
from mindllm.spec.architecture import NOT_EXPORTED

logger = logging.getLogger(__name__)

_WORK_BETWEEN_SAVES = 20  # times as long as the last save took

ScoreRows = Callable[[Dataset, int], Iterator[ScoredRow]]  # from that row on


class Reference:
    """Rank 0 keeps the log-probabilities beside the prepared data, as it goes. All ranks make the same calls."""

    def __init__(
        self, config: Config, world: World, run: Mapping[str, Any], open_start: Callable[[], OpenModel], *, keeps: bool
    ) -> None:
        """`run` is what a checkpoint has recorded, if there is one. The weights are opened only if they are needed."""
        self._config, self._world, self._open_start, self._keeps = config, world, open_start, keeps
        self.fingerprint: str = run.get("reference") or self._own_fingerprint

    def attach(self, rows: Dataset, load: Callable[[], ScoreRows]) -> Dataset:
        """Rows of pairs gain their log-probabilities. If any are missing, it calls `load` for the `start` weights."""
        if not rows[0].has_pairs:
            return rows
        path, starts, is_keeper = self._path(rows), sample_starts(rows), self._world.rank == 0
        logps = np.full(starts[-1], 1 if is_keeper else 0, np.float32)  # No log-probability is positive.
        if is_keeper:
            kept = read_logps(path, starts)
            logps[: len(kept)] = np.minimum(kept, 0)
        logps = np.array(self._world.sum_array(logps))
        if (first := int(starts.searchsorted(np.count_nonzero(logps <= 0)))) == len(rows):
            return WithReference(rows, logps)
        self._check_start()
        if first:
            logger.info("The reference has already scored %d of %d rows.", first, len(rows))
        scored, next_save = load()(rows, first), 0.0
        with console.progress("Scoring the reference, rows", len(rows), done=first) as advance:
            for done, (_, sums) in enumerate(scored, first + 1):
                if not np.isfinite(sums).all():
                    raise RunError("The reference's loss is not finite. Check the weights, or widen train.precision.")
                logps[starts[done - 1] : starts[done]] = np.minimum(-sums[:, 0], 0)
                if is_keeper and self._keeps and ((now := time.monotonic()) >= next_save or done == len(rows)):
                    write_logps(path, logps[: starts[done]])
                    next_save = now + _WORK_BETWEEN_SAVES * (time.monotonic() - now)
                advance(1)
        return WithReference(rows, logps)

    def _path(self, rows: Dataset) -> Path:
        """Named after all that decides the values, but for the layout, which changes only their rounding."""
        model = self._config.model.model_dump(mode="json", exclude_defaults=True, exclude={"weights", "strategy"})
        key = _digest([self.fingerprint, rows.fingerprint, self._config.train.precision, sorted(model.items())])
        return storage.local_path(self._config.output_dir) / "data" / f"reference-{key}.npz"

    def _check_start(self) -> None:
        if self._own_fingerprint != self.fingerprint:
            raise UserError(
                f"The run in {self._config.output_dir} began with other weights than the config now names, and DPO "
                "needs those to score new pairs. Name them again in model.weights, and lora.weights if it had any."
            )

    @cached_property
    def start(self) -> OpenModel:
        return self._open_start()

    @cached_property
    def _own_fingerprint(self) -> str:
        """With the choices that a `config.json` can change while the tensors stay, such as RoPE's base."""
        arch = self.start.architecture
        defaults = {it.name: it.default for it in fields(arch) if it.name not in NOT_EXPORTED}
        choices = [
            (name, value) for name in sorted(defaults) if (value := getattr(arch.bare(), name)) != defaults[name]
        ]
        return _digest([fingerprint(self.start.weights, arch, with_adapter=True), choices])


def _digest(parts: list[object]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
