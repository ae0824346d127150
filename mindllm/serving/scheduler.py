"""The queue between the server's thread and the one that runs the model."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mindllm.inference.generation import Generator, SamplingParams, TokenEvent
from mindllm.serving.protocol import MAX_PROMPTS, ApiError

MAX_WAITING = MAX_PROMPTS  # beyond those that have a slot
_IDLE_SECONDS = 0.2


@dataclass(frozen=True, eq=False)
class Submission:
    prompt: list[int]
    params: SamplingParams
    emit: Callable[[TokenEvent | ApiError], object]  # called on the model's thread


class Scheduler:
    """First come, first served. A request joins the running batch, and leaves it, between any two steps."""

    def __init__(self, generator: Generator) -> None:
        self._generator, self._changed = generator, threading.Condition()
        self._admitted: dict[Submission, None] = {}  # running or waiting, oldest first
        self._running: dict[int, Submission] = {}  # by slot
        self.served = 0

    def admit(self, submissions: Sequence[Submission]) -> None:
        with self._changed:
            if len(self._admitted) + len(submissions) > self._generator.slots + MAX_WAITING:
                message = f"The queue of {MAX_WAITING} prompts is full. Try again later, or raise generation.batch."
                raise ApiError(429, message, code="rate_limit_exceeded")
            self._admitted |= dict.fromkeys(submissions)
            self.served += len(submissions)
            self._changed.notify()

    def withdraw(self, submission: Submission) -> None:
        """Whether it is waiting, running or finished."""
        with self._changed:
            self._admitted.pop(submission, None)

    def run(self, is_stopped: Callable[[], object]) -> None:
        """Until then, or until the model fails."""
        try:
            while not is_stopped():
                self._step()
        finally:
            with self._changed:
                for submission in self._admitted:
                    submission.emit(ApiError(503, "The server has stopped. Its log says why."))

    def _step(self) -> None:
        """Calls one graph, if some work comes soon."""
        generator = self._generator
        with self._changed:
            if not self._changed.wait_for(lambda: self._admitted, _IDLE_SECONDS):
                return
            for slot in [slot for slot, submission in self._running.items() if submission not in self._admitted]:
                generator.cancel(slot)
                del self._running[slot]
            for submission in list(self._admitted)[len(self._running) : generator.slots]:
                self._running[generator.submit(submission.prompt, submission.params)] = submission
        for event in generator.step():
            submission = self._running[event.slot]
            if event.finished:
                self.withdraw(self._running.pop(event.slot))
            submission.emit(event)
