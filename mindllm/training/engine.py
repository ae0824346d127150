"""One rank's compiled step, with the host's side of it."""

import itertools
import logging
import queue
import threading
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np

from mindllm import host, storage
from mindllm.config.schema import Config
from mindllm.data.types import Batch
from mindllm.inference.evaluation import Evaluator
from mindllm.objectives import Inputs
from mindllm.runtime._mindspore import communication_profile, open_queue, run_ahead
from mindllm.runtime.compilation import compile_cache, cpu_fusion
from mindllm.runtime.parameters import assign, compile_graph, read
from mindllm.runtime.setup import QUEUED_BATCHES
from mindllm.runtime.world import World
from mindllm.spec.architecture import Architecture
from mindllm.spec.params import TensorSlice, TensorSource
from mindllm.training.step import QueuedStep, Step
from mindllm.training.step_io import CONTROLS, StepArgs, StepIO, StepResult, count_tokens

logger = logging.getLogger(__name__)

_QUEUES = itertools.count()  # each needs a name of its own, which a cached graph must find again after a restart


class StepInputs(NamedTuple):
    """One step's share of the data. A batch that is already in the card's queue has no arrays here."""

    arrays: Inputs
    tokens: int


class TrainEngine:
    def __init__(self, config: Config, arch: Architecture, world: World) -> None:
        self._config, self._arch, self._world = config, arch, world
        self._ctx, self._io = world.build_context(config, arch), StepIO(config, arch, world)
        self._blank = self._io.objective.blank_inputs(self._ctx)
        sinks = world.chip is not None and config.sinks
        self._queue = DataQueue(f"mindllm_{next(_QUEUES)}", self._blank) if sinks else None
        self._pins = sinks and host.has_mindspore(">=2.7.1")
        self._profiler: Any = None
        self.cell = Step(self._io.spec, self._ctx, self._io, config.optimizer, world)
        self._saturation = self.cell.saturation
        if self._queue:
            self.cell = QueuedStep(self.cell, self._blank, self._queue.name)
        self.cell.set_train()
        if self._queue:  # Inputs from the host would have to outlive the call.
            run_ahead(self.cell)
        self.parameters = {parameter.name: parameter for parameter in self.cell.get_parameters()}
        for notice in self._ctx.kernels.notices:
            logger.info(notice)

    def compile(self) -> None:
        if self._queue:
            self._queue.open()
        with compile_cache(self._config, self._arch, self._world), cpu_fusion(self._config, self._world):
            self.compile_step()

    def compile_step(self) -> None:
        """The part of `compile` that needs no card."""
        compile_graph(self.cell, *(() if self._queue else self._blank))

    def load(self, source: TensorSource) -> None:
        assign(self.parameters, self._io.initial_state(source))

    def state_dict(self) -> Iterator[TensorSlice]:
        """Copies of the state that this rank is to save."""
        return self._io.state_dict(lambda name: read(self.parameters[name]))

    def prefetch(self, batches: Iterable[tuple[int, Batch]]) -> Iterator[StepInputs]:
        """What `step` takes, from each step's number and batch. On a card, call it again only after `drain`."""
        inputs = (StepInputs(self._io.inputs(batch, step), count_tokens(batch)) for step, batch in batches)
        return self._queue.prefetch(inputs) if self._queue else inputs

    def drain(self) -> None:
        """Empties the card's queue. Only steps can, so load the state again afterwards. All ranks call it together."""
        for inputs in self._queue.ahead() if self._queue else ():
            self.step(inputs, StepArgs(step=0, lr=0.0, loss_scale=1.0, updates=0))

    def close(self) -> None:
        if self._queue:
            self._queue.close()

    def step(self, inputs: StepInputs, args: StepArgs) -> StepResult:
        first, last = self._config.ascend.profile_steps or (None, None)
        if args.step == first:
            self._profiler = _start_profiler(self._config, self._world)
        self._set_controls(self._io.controls(args, inputs.tokens))
        if self._saturation is not None:
            self._saturation.reset()
        result = self._io.result(self.cell(*map(ms.Tensor.from_numpy, inputs.arrays)).asnumpy())
        if args.step == last:
            self.stop_profiler()
        return result

    def _set_controls(self, values: np.ndarray) -> None:
        """From pinned memory, or the host would wait here for the last step's update."""
        if self.parameters[CONTROLS].has_init or not self._pins:
            return assign(self.parameters, [(CONTROLS, values)])
        self._pinned = ms.Tensor(values).pin_memory()  # The card reads it later.
        ms.ops.assign(self.parameters[CONTROLS], self._pinned)

    def stop_profiler(self) -> None:
        """Writes the trace, if one is being recorded."""
        if self._profiler:
            if self._queue:  # The step has returned before its update ended.
                ms.runtime.synchronize()
            self._profiler.stop()
            self._profiler = None

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self._io.spec, self._ctx, self._config, self._world)


def _start_profiler(config: Config, world: World) -> Any:
    kinds, extras = ms.profiler.ProfilerActivity, config.ascend.profile_extras if world.chip else ()
    folder = storage.local_path(config.output_dir) / "profile"
    profiler = ms.profiler.profile(
        activities=[kinds.CPU, kinds.NPU] if world.chip else [kinds.CPU],
        on_trace_ready=ms.profiler.tensorboard_trace_handler(str(folder), worker_name=f"rank_{world.rank}"),
        profile_memory="memory" in extras,
        experimental_config=communication_profile() if "communication" in extras else None,
    )
    profiler.start()
    return profiler


class DataQueue:
    """Dataset sink: a thread of MindSpore's sends the inputs ahead of their steps. Only token counts stay behind.

    It runs a fixed number of steps ahead, so that all ranks have as many to take when they change course.
    """

    def __init__(self, name: str, blank: Inputs) -> None:
        self.name, self._blank = name, blank
        self._steps: Iterator[StepInputs] | None = None
        self._counts: queue.SimpleQueue[int | Exception | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(0)
        self._sender: Any = None

    def open(self) -> None:
        """The queue must exist before the graph that reads it is compiled for a card."""
        columns = {f"input_{index}": column for index, column in enumerate(self._blank)}
        self._sender = open_queue(self.name, lambda: self._source(), columns)  # MindSpore copies methods

    def prefetch(self, steps: Iterator[StepInputs]) -> Iterator[StepInputs]:
        is_first, self._steps = self._steps is None, steps
        self._room.release(QUEUED_BATCHES)
        if is_first:
            self._sender.send(1)
        return self._refilling()

    def ahead(self) -> Iterator[StepInputs]:
        """The inputs that are already on their way. No more follow them."""
        return itertools.islice(iter(self._take, None), QUEUED_BATCHES)

    def close(self) -> None:
        if self._steps is not None:
            self._steps = iter(())
            self._room.release()
            self._sender.stop_send()

    def _refilling(self) -> Iterator[StepInputs]:
        for inputs in iter(self._take, None):
            self._room.release()
            yield inputs

    def _take(self) -> StepInputs | None:
        if isinstance(count := self._counts.get(), Exception):
            raise count
        return None if count is None else StepInputs((), count)

    def _source(self) -> Iterator[tuple[np.ndarray, ...]]:
        try:
            while self._room.acquire() and self._steps and (inputs := next(self._steps, None)):
                self._counts.put(inputs.tokens)
                yield tuple(inputs.arrays)
            self._counts.put(None)
        except Exception as error:  # raised by `_take`, or the card would wait for its batch until it timed out
            self._counts.put(error)
