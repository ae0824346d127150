"""One rank's run: its checks, compiling and loading, and then the loop: fetch, step, evaluate, record, save."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cache, partial
from statistics import median

from mindllm import console, heartbeat
from mindllm.checkpoint import Checkpoint, OpenModel
from mindllm.config import Config
from mindllm.data import Batch, PreparedData, train_batches, with_mask_if_crowded
from mindllm.errors import Unrecoverable
from mindllm.inference.reference import Reference, ScoreRows
from mindllm.inference.tasks import task_of
from mindllm.planning.memory_check import warn_if_tight
from mindllm.report.runs import INITIAL
from mindllm.runtime.world import World
from mindllm.tokenizers import Tokenizer
from mindllm.training.callbacks import Record, status_line, watching
from mindllm.training.engine import StepInputs, TrainEngine
from mindllm.training.frozen_head import warn_of_unlearnable_targets
from mindllm.training.resume import check_same_rows, identity, roll_back
from mindllm.training.run_dir import RunDir
from mindllm.training.schedule import Schedule
from mindllm.training.signals import Stopped, StopRequest, stop_requests
from mindllm.training.state import SKIPPED, TrainState, stuck_message
from mindllm.training.step_io import StepArgs, StepResult
from mindllm.training.stragglers import StragglerDetector

logger = logging.getLogger(__name__)

_HANG_STEPS = 10  # The job has hung if no rank moves for as long as this many steps take.
_TIMED_STEPS = 21

BatchSource = Callable[[TrainState], Iterator[Batch]]  # this rank's share of each batch after that state


def run_training(
    config: Config,
    run_dir: RunDir,
    model: OpenModel,
    data: PreparedData,
    resumed: Checkpoint | None,
    reopen: Callable[[Checkpoint | None], OpenModel],
) -> TrainState:
    """From the start or from a checkpoint, to the last step. `reopen` gives the model that a rollback goes back to."""
    logger.info(data.summary())
    world, dataset, run = run_dir.world, data.train, resumed.state["run"] if resumed else {}
    assert dataset is not None
    has_accuracy = any(task_of(rows, config, model.tokenizer) for rows in data.eval.values())
    reference = Reference(config, world, run, partial(reopen, None), keeps=True) if config.dpo else None
    schedule, state = Schedule(config, len(dataset)), TrainState.at(resumed, config)
    check_same_rows(run_dir, dataset.fingerprint)

    def batches(state: TrainState) -> Iterator[Batch]:
        assert data.train is not None
        return train_batches(data.train, config, first_row=state.rows, dp_rank=world.dp_rank)

    with ExitStack() as stack:
        engine = None
        while True:
            if resumed and resumed.state["run"]["data"] != dataset.fingerprint:
                state = state.with_other_data()
            saves, kept_seconds = (
                schedule.last_saves(state.step),
                resumed.state.get("kept_seconds", 0) if resumed else 0,
            )
            run_identity = identity(config, data, resumed) | ({"reference": reference.fingerprint} if reference else {})
            run_dir.begin(config, model, run_identity, state, saves, has_accuracy, kept_seconds)
            with watching(config, state.step, world.rank) as notify:
                if state.step >= schedule.steps and not state.must_roll_back(config.train, schedule.steps):
                    logger.info("Step %d is already done. To go on, raise train.steps or train.epochs.", schedule.steps)
                    run_dir.drop_downloads()
                    return state
                if engine is None and world.rank == 0 and state.step == 0:
                    warn_of_unlearnable_targets(config, model, dataset)
                if engine is None:
                    engine = stack.enter_context(closing(_compiled(config, model, world, data)))
                    data = _with_reference(data, reference, engine) if reference else data
                with console.phase("Loading weights"):
                    engine.load(model.weights)
                run_dir.drop_downloads()
                stragglers = StragglerDetector(world, model.architecture.hidden)
                held_out = HeldOut(data, model.tokenizer)
                state = Trainer(engine, batches, schedule, held_out, run_dir, notify, stragglers).fit(state)
            if not state.must_roll_back(config.train, schedule.steps):
                return state
            engine.drain()
            resumed, state = roll_back(schedule, run_dir, state)
            model = reopen(resumed)


def _compiled(config: Config, model: OpenModel, world: World, data: PreparedData) -> TrainEngine:
    datasets = filter(None, [data.train, *data.eval.values()])
    if world.chip and (masked := with_mask_if_crowded(config, datasets)) is not config:
        config = masked
        warn_if_tight(config, model.architecture, world.chip)  # again, as the mask takes room
    with console.phase("Compiling"):
        engine = TrainEngine(config, model.architecture, world)
        engine.compile()
    return engine


def _with_reference(data: PreparedData, reference: Reference, engine: TrainEngine) -> PreparedData:
    @cache
    def load() -> ScoreRows:
        with console.phase("Loading the reference's weights"):
            engine.load(reference.start.weights)
        return engine.evaluator.row_scores

    assert data.train is not None
    train = reference.attach(data.train, load)
    return replace(data, train=train, eval={name: reference.attach(rows, load) for name, rows in data.eval.items()})


@dataclass(frozen=True)
class HeldOut:
    data: PreparedData
    tokenizer: Tokenizer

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
    stragglers: StragglerDetector
    step_times: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMED_STEPS))

    def fit(self, state: TrainState) -> TrainState:
        """To the last step, or to a rollback. If the ranks agree to stop sooner, it saves and raises `Stopped`."""
        world, train, last = self.run_dir.world, self.schedule.config.train, self.schedule.steps
        self._beat(0, "starting")
        scores = self.held_out.evaluate(self.engine, state.step, announce=True)  # the first time, it compiles
        if state.owes_evaluation:
            self.run_dir.amend_log(state.step, scores)
            state = state.scored(scores.get("eval_accuracy"))
        initial = {INITIAL + name: score for name, score in scores.items()}
        with stop_requests(has_peers=world.size > 1) as request:
            try:
                state = self._steps(state, request, initial)
                self._beat(state.step, "ending", is_timed=False)
            except Unrecoverable:
                heartbeat.beat(is_timed=False, is_unrecoverable=True)
                raise
            except Exception:  # Its peers must not wait long for its uploads, which the next start can finish.
                heartbeat.beat(phase="failing", is_timed=True)
                raise
            finally:
                with console.phase("Saving"):
                    self.engine.stop_profiler()
                    self.run_dir.wait()
            rolls_back = state.must_roll_back(train, last)
            if state.step == last and not rolls_back:
                self.run_dir.finish(state)
            # No rank exits before the manifest is written, and no request to stop is lost in a rollback.
            stops = world.sum(request.received is not None) > 0
        if stops and (rolls_back or state.step < last):
            raise Stopped(request, self.run_dir.checkpoint_address(None if rolls_back else state.step))
        return state

    def _steps(self, state: TrainState, request: StopRequest, initial: Record) -> TrainState:
        schedule, train, world, start = self.schedule, self.schedule.config.train, self.run_dir.world, state

        def skips(step: int) -> bool:
            return schedule.skips(step) or start.rollback_of(step) is not None

        batches = enumerate(self.source(state), state.step + 1)
        inputs = self.engine.prefetch((step, batch) for step, batch in batches if not skips(step))
        has_saved = state.step > 0
        with console.progress("Step", schedule.steps, done=state.step) as advance:
            for step in range(state.step + 1, schedule.steps + 1):
                if state.must_roll_back(train, schedule.steps):
                    break
                started, args = time.perf_counter(), self._step_args(state, request)
                self._beat(step, "reading data", is_timed=not skips(step - 1))  # Skipped steps are read too.
                result, computing = (SKIPPED, 0.0) if skips(step) else self._compute(next(inputs), args)
                record = _record(args, result, seconds := time.perf_counter() - started) | _flags(state, result)
                record |= initial if step == 1 else {}
                state = self._after(state, args, result)
                advance(1, status_line(record, world.size, world.peak_memory()))

                if schedule.is_due(step, train.eval_every) and result.stop and step < schedule.steps:
                    state = replace(state, owes_evaluation=True)
                elif schedule.is_due(step, train.eval_every):
                    self._beat(step, "evaluating")
                    record |= self.held_out.evaluate(self.engine, step)
                    state = state.scored(record.get("eval_accuracy"))
                logging_seconds = self._log(record)
                if result is not SKIPPED:
                    self.stragglers.after(seconds, seconds - computing + logging_seconds)
                    self.run_dir.count_step(seconds, self.stragglers.finding)
                if state.scale.is_stuck and not state.must_roll_back(train, schedule.steps):
                    good = self.run_dir.good_checkpoint(state)
                    raise Unrecoverable(stuck_message(step, state.scale, result.bad_tensor, train) + good)
                if has_saved:
                    self.run_dir.prune(state)
                if has_saved := result.stop or schedule.saves_after(step) or step == state.best_step:
                    self._save(state)
                if result.stop:
                    break
        return state

    def _compute(self, inputs: StepInputs, args: StepArgs) -> tuple[StepResult, float]:
        started = time.perf_counter()
        self._beat(args.step, "computing", is_timed=args.step not in (self.schedule.config.ascend.profile_steps or ()))
        result, seconds = self.engine.step(inputs, args), time.perf_counter() - started
        if not result.skipped:  # The first update may have had to build its kernels.
            self.step_times.append(seconds)
        return result, seconds

    def _after(self, before: TrainState, args: StepArgs, result: StepResult) -> TrainState:
        state = before.after(result, self.schedule.config)
        if result.grad_norm > args.grad_norm_limit and not result.overflow:
            logger.warning("Skipped step %d: its gradient norm is %.3g.", args.step, result.grad_norm)
        if state.divergence.first != before.divergence.first:
            sign = "The overflows go on" if result.overflow else f"The loss has jumped to {result.loss:.4g}"
            logger.warning(
                "%s at step %d. The last checkpoint before step %d is kept.", sign, args.step, state.divergence.first
            )
        return state

    def _log(self, record: Record) -> float:
        started = time.perf_counter()
        self._beat(record["step"], "logging", is_timed=not self.schedule.config.train.callbacks)
        self.run_dir.log(record)
        self.notify(record)
        self.run_dir.check_saves()
        return time.perf_counter() - started

    def _save(self, state: TrainState) -> None:
        self._beat(state.step, "saving")
        slices = list(heartbeat.beating(self.engine.state_dict()))
        with heartbeat.untimed():
            self.run_dir.save(state, slices)

    def _beat(self, step: int, phase: heartbeat.Phase, *, is_timed: bool = True) -> None:
        """Nothing is timed until the run knows how long its steps take."""
        times, timeout = self.step_times, self.schedule.config.train.hang_timeout
        timeout = timeout or max(heartbeat.LEAST_TIMEOUT, _HANG_STEPS * median(times or [0]))
        heartbeat.beat(step=step, phase=phase, is_timed=is_timed and bool(times), timeout=timeout)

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


def _flags(before: TrainState, result: StepResult) -> Record:
    flags = {"spike": before.divergence.is_spike(result), "rollback": before.rollback_of(before.step + 1)}
    return {name: flag for name, flag in flags.items() if flag}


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
