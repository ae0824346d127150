"""One rank's run: its checks, compiling and loading, and then the loop: fetch, step, evaluate, record, save."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from mindllm import console
from mindllm.checkpoint import Checkpoint, OpenModel
from mindllm.config import Config
from mindllm.data import Batch, PreparedData, train_batches
from mindllm.errors import RunError
from mindllm.inference.cloze import is_cloze
from mindllm.tokenizers import Tokenizer
from mindllm.training.callbacks import Record, status_line, watching
from mindllm.training.engine import TrainEngine
from mindllm.training.frozen_head import warn_of_unlearnable_targets
from mindllm.training.resume import check_data_and_length, check_same_rows, identity
from mindllm.training.run_dir import RunDir
from mindllm.training.schedule import Schedule
from mindllm.training.signals import Stopped, StopRequest, stop_requests
from mindllm.training.state import SKIPPED, TrainState, stuck_message
from mindllm.training.step_io import StepArgs, StepResult

logger = logging.getLogger(__name__)

BatchSource = Callable[[TrainState], Iterator[Batch]]  # this rank's share of each batch after that state


def run_training(
    config: Config, run_dir: RunDir, model: OpenModel, data: PreparedData, resumed: Checkpoint | None
) -> TrainState:
    """From the start or from a checkpoint, to the last step."""
    logger.info(data.summary())
    world, dataset, held_out = run_dir.world, data.train, HeldOut(data, model.tokenizer)
    assert dataset is not None
    schedule = Schedule(config, len(dataset))
    run_identity = identity(config, schedule, dataset.fingerprint, data.rows_version, resumed)
    check_same_rows(run_dir, dataset.fingerprint)
    if resumed:
        check_data_and_length(config, resumed, run_identity)
    state = TrainState.at(resumed, config)
    saves = schedule.last_saves(state.step)
    run_dir.begin(config, model, run_identity, state.step, saves, keeps_best=held_out.has_accuracy)

    def batches(state: TrainState) -> Iterator[Batch]:
        return train_batches(dataset, config, first_row=state.rows, dp_rank=world.dp_rank)

    with watching(config, state.step, world.rank) as notify:
        if state.step >= schedule.steps:
            logger.info("Step %d is already done. To go on, raise train.steps or train.epochs.", schedule.steps)
            return state
        if world.rank == 0 and state.step == 0:
            warn_of_unlearnable_targets(config, model, dataset)
        with console.phase("Compiling"):
            engine = TrainEngine(config, model.architecture, world)
            engine.compile()
        with console.phase("Loading weights"):
            engine.load(model.weights)
        scores = held_out.evaluate(engine, state.step, announce=True)  # the first time, it compiles
        if state.owes_evaluation:
            run_dir.amend_log(state.step, scores)
            state = state.scored(scores.get("eval_accuracy"))
        return Trainer(engine, batches, schedule, held_out, run_dir, notify).fit(state)


@dataclass(frozen=True)
class HeldOut:
    data: PreparedData
    tokenizer: Tokenizer

    @property
    def has_accuracy(self) -> bool:
        return any(map(is_cloze, self.data.eval.values()))

    def evaluate(self, engine: TrainEngine, step: int, *, announce: bool = False) -> Record:
        """The fields that the step's line in `metrics.jsonl` gains."""
        if not self.data.eval:
            return {}
        with console.phase("Evaluating", announce):
            scores = {name: engine.evaluator.scoring(rows, self.tokenizer)() for name, rows in self.data.eval.items()}
        losses = {name: score["loss"] for name, score in scores.items()}
        record = {"eval_loss": sum(losses.values()) / len(losses)}
        when = f"after step {step}" if step else "before training"
        for name, score in scores.items():
            logger.info("Held-out loss %s: %.4f on %s", when, score["loss"], name)
            if "accuracy" in score:
                logger.info("Accuracy %s: %.2f%% on %s", when, 100 * score["accuracy"], name)
                record.setdefault("eval_accuracy", score["accuracy"])
        return record | {"eval_losses": losses} if len(losses) > 1 else record


@dataclass(frozen=True)
class Trainer:
    engine: TrainEngine
    source: BatchSource
    schedule: Schedule
    held_out: HeldOut
    run_dir: RunDir
    notify: Callable[[Record], None]

    def fit(self, state: TrainState) -> TrainState:
        """From `state` to the last step. If the ranks agree to stop sooner, it saves and raises `Stopped`."""
        world, batches = self.run_dir.world, self.source(state)
        with stop_requests(has_peers=world.size > 1) as request:
            try:
                state = self._steps(state, batches, request)
            finally:
                self.engine.stop_profiler()
                with console.phase("Saving"):
                    self.run_dir.wait()
            world.barrier()  # no rank exits before the manifest is written
        if state.step < self.schedule.steps:
            raise Stopped(request, self.run_dir.checkpoint_address(state.step))
        return state

    def _steps(self, state: TrainState, batches: Iterator[Batch], request: StopRequest) -> TrainState:
        schedule, train, world, first = self.schedule, self.schedule.config.train, self.run_dir.world, state.step + 1
        inputs = self.engine.prefetch(
            (step, batch) for step, batch in enumerate(batches, first) if not schedule.skips(step)
        )
        with console.progress("Step", schedule.steps, done=state.step) as advance:
            for step in range(first, schedule.steps + 1):
                started, args = time.perf_counter(), self._step_args(state, request)
                result = SKIPPED if schedule.skips(step) else self.engine.step(next(inputs), args)
                record = _record(args, result, time.perf_counter() - started)
                state = state.after(result, schedule.config)
                advance(1, status_line(record, world.size, world.peak_memory()))
                if result.grad_norm > args.grad_norm_limit and not result.overflow:
                    logger.warning("Skipped step %d: its gradient norm is %.3g.", step, result.grad_norm)

                if schedule.is_due(step, train.eval_every) and result.stop and step < schedule.steps:
                    state = replace(state, owes_evaluation=True)
                elif schedule.is_due(step, train.eval_every):
                    record |= self.held_out.evaluate(self.engine, step)
                    state = state.scored(record.get("eval_accuracy"))
                self.run_dir.log(record)
                self.notify(record)
                self.run_dir.check_saves()
                if state.scale.is_stuck:
                    raise RunError(stuck_message(step, state.scale, result.bad_tensor, train))
                if result.stop or schedule.saves_after(step) or step == state.best_step:
                    self.run_dir.save(state, self.engine.state_dict())
                if result.stop:
                    break
        return state

    def _step_args(self, state: TrainState, request: StopRequest) -> StepArgs:
        step = state.step + 1
        return StepArgs(
            step=step,
            lr=self.schedule.learning_rate(step),
            loss_scale=state.scale.value,
            updates=state.updates,
            grad_norm_limit=self.schedule.config.train.grad_norm_limit or math.inf,
            stop=request.received is not None,
        )


def _record(args: StepArgs, result: StepResult, seconds: float) -> Record:
    return {
        "step": args.step,
        "loss": result.loss,
        "lr": args.lr,
        "grad_norm": result.grad_norm,
        "loss_scale": args.loss_scale,
        "overflow": result.overflow,
        "skipped": result.skipped,
        "tokens": result.tokens,
        "tokens_per_second": result.tokens / seconds,
        **result.metrics,
    }
