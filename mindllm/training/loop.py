"""The training loop: fetch, step, log, evaluate, save."""

import logging
import math
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mindllm import console, storage
from mindllm.checkpoint import Checkpoint, Saver, history
from mindllm.config import Config, dump_config
from mindllm.data import PreparedData
from mindllm.errors import RunError
from mindllm.parallel import World
from mindllm.training.engine import Controls, Engine, StepResult
from mindllm.training.loss_scale import LossScale, stuck_message
from mindllm.training.metrics import MetricsLog, Record, status_line
from mindllm.training.schedule import Schedule

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunState:
    """What a run knows besides its tensors. It is the same on every rank, and is saved with them."""

    scale: LossScale
    step: int = 0
    updates: int = 0  # steps that were not skipped
    loss: float | None = None

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "RunState":
        return cls(**saved | {"scale": LossScale(**saved["scale"])})

    def after(self, result: StepResult, config: Config) -> "RunState":
        scale = self.scale.after(result.overflow, config.train)
        loss = result.loss if math.isfinite(result.loss) else None
        return replace(self, scale=scale, step=self.step + 1, updates=self.updates + (not result.skipped), loss=loss)


def run(
    config: Config, world: World, engine: Engine, data: PreparedData, saver: Saver, resumed: Checkpoint | None
) -> RunState:
    """Train a loaded engine to the last step, from the start or from the checkpoint that it was loaded from."""
    schedule = Schedule(config, len(data.train))
    state = RunState.restore(resumed.state) if resumed else RunState(LossScale.initial(config.train))
    log = _open_output(config, state.step) if world.rank == 0 else None
    world.barrier()
    _evaluate(engine, data, state.step)
    batches = engine.batches(data.train, state.step + 1)
    try:
        with console.progress("Step", schedule.steps, done=state.step) as advance:
            while state.step < schedule.steps:
                step, started = state.step + 1, time.perf_counter()
                controls = Controls(step, schedule.learning_rate(step), state.scale.value, state.updates)
                result = engine.step(next(batches), controls)
                record = _record(controls, result, time.perf_counter() - started)
                state = state.after(result, config)
                advance(1, status_line(record, world.size, world.peak_memory()))
                if schedule.is_due(step, config.train.eval_every):
                    record |= _evaluate(engine, data, step)
                if log:
                    log.append(record)
                if state.scale.is_stuck:
                    raise RunError(stuck_message(step, state.scale, result.bad_tensor, config.train))
                if any(schedule.is_due(step, n) for n in (config.checkpoint.every, config.checkpoint.keep_every)):
                    saver.save(step, engine.pieces(), asdict(state))
                saver.check()
    finally:
        with console.phase("Saving"):
            saver.wait()
    world.barrier()
    return state


def _open_output(config: Config, step: int) -> MetricsLog:
    folder = Path(config.output_dir)
    history.clear_after(folder, step)
    storage.write_text(folder / "config.yaml", dump_config(config))
    return MetricsLog(folder / "metrics.jsonl", step)


def _record(controls: Controls, result: StepResult, seconds: float) -> Record:
    return {
        "step": controls.step,
        "loss": result.loss,
        "lr": controls.lr,
        "grad_norm": result.grad_norm,
        "loss_scale": controls.loss_scale,
        "overflow": result.overflow,
        "tokens": result.tokens,
        "tokens_per_second": result.tokens / seconds,
    }


def _evaluate(engine: Engine, data: PreparedData, step: int) -> Record:
    if not data.eval:
        return {}
    with console.phase("Evaluating", announce=False):
        losses = {name: engine.evaluate(rows) for name, rows in data.eval.items()}
    for name, loss in losses.items():
        logger.info("Held-out loss after step %d: %.4f on %s", step, loss, name)
    record = {"eval_loss": sum(losses.values()) / len(losses)}
    return record | {"eval_losses": losses} if len(losses) > 1 else record
