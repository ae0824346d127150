"""`mindllm rehearse`: every rank's Ascend graph is replayed, and then the job is launched on virtual cards."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil

from mindllm import console, host
from mindllm.checkpoint import InitialWeights
from mindllm.config.cluster import ParallelConfig
from mindllm.config.schema import Config
from mindllm.errors import UserError, counted
from mindllm.planning.chips import find_chip
from mindllm.planning.kernels import execution
from mindllm.rehearsal.back_end import why_no_cards
from mindllm.rehearsal.comparison import (
    STEPS,
    TOLERANCE,
    Baseline,
    Comparison,
    StepSnapshot,
    evaluation_batches,
    for_comparison,
    one_device,
    relative_difference,
    trial_args,
    trial_batches,
)
from mindllm.rehearsal.compiler import CompiledRank, compile_ranks
from mindllm.rehearsal.interpreter import ReplayError
from mindllm.rehearsal.launches import Launches, launch_and_compare, most_ranks
from mindllm.rehearsal.replay import ReplayedRanks
from mindllm.rehearsal.shrink import MAX_CARDS, describe, shrink
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import parameter_count
from mindllm.spec.params import ACCUMULATOR

_BYTES_A_PARAMETER = 48  # for each replica and the reference: state, gradients and the copies that are compared


@dataclass(frozen=True)
class Rehearsal:
    layout: str
    ranks: int
    failure: str | None
    largest: dict[str, float]  # difference from one device, of each kind
    notes: list[str]
    launches: Launches | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None

    def as_json(self) -> dict[str, Any]:
        fields = {"passed": self.passed, "ranks": self.ranks, **_differences(self.largest), "failure": self.failure}
        ran = self.launches
        on_cards = ran and {"passed": not ran.failure, "ranks": ran.ranks, **_differences(ran.largest)}
        return fields | {"notes": self.notes, "virtual_cards": on_cards}

    def summary(self) -> str:
        if self.failure:
            return "\n".join([*self.notes, f"Rehearsal FAILED on {self.layout}: {self.failure}"])
        largest = ", ".join(f"{kind} {value:.1e}" for kind, value in self.largest.items())
        verdict = [
            f"Rehearsal passed on {self.layout}: {STEPS} steps and an evaluation match one CPU device, and every rank "
            "skips an overflow.",
            f"Largest differences (the bound is {TOLERANCE:.0e}): {largest}.",
        ]
        if self.launches is None:
            verdict.append("This proves the partitioned maths and the order of communication. Nothing ran on an NPU.")
        else:
            verdict.append(self.launches.summary())
            verdict.append("MindSpore's side of that was real, and CANN's side a model. Nothing ran on an NPU.")
        return "\n".join(self.notes + verdict)


def _differences(largest: dict[str, float]) -> dict[str, float | None]:
    return {
        f"max_{re.sub('[ -]', '_', kind)}_difference": value if math.isfinite(value) else None
        for kind, value in largest.items()
    }


def rehearse(config: Config, arch: Architecture, *, as_is: bool = False) -> Rehearsal:
    replayed = compile_and_replay(config, arch, as_is=as_is)
    if not replayed.passed:
        return replayed
    if reason := why_no_cards(config):
        return replace(replayed, notes=[*replayed.notes, f"The launch on virtual cards is left out: {reason}."])
    notes, most = list(replayed.notes), most_ranks()
    if not as_is or config.parallel.cards > most:
        real = config.parallel
        config, arch, _ = shrink(config, arch, min(most, MAX_CARDS))
        if config.parallel.cards < replayed.ranks:
            notes.append(_smaller_layout(real, config.parallel, most))
    if arch.experts and config.train.precision != "fp32":
        notes.append("Rounding may send a token to another expert, so only the replay compares the experts' tensors.")
    launches = launch_and_compare(config, arch)
    failure = launches.failure and f"the replay passed, but on virtual cards {launches.failure}"
    return replace(replayed, failure=failure, notes=notes, launches=launches)


def _smaller_layout(real: ParallelConfig, small: ParallelConfig, most: int) -> str:
    lost = [kind for kind in ("dp", "cp", "mp", "pp", "ep") if getattr(real, kind) > 1 and getattr(small, kind) == 1]
    kinds = f"leaves out {' and '.join(lost)}" if lost else "keeps each kind of parallelism"
    return f"This host holds {counted(most, 'rank')}, so the launch has {describe(small)}, which {kinds}."


def compile_and_replay(config: Config, arch: Architecture, *, as_is: bool = False) -> Rehearsal:
    """The first stage, which holds every rank's graph to one CPU device with no rounding."""
    notes = [*execution(config, arch, find_chip(config.chip)).kernels.notices, *host.rehearsal_notes()]
    if not as_is:
        config, arch, shrunk = shrink(config, arch)
        notes += shrunk
    _check_size(config, arch)
    config = for_comparison(config)
    with console.phase(f"Compiling {counted(config.parallel.cards, 'rank')} for Ascend"):
        compiled = compile_ranks(config, arch, range(config.parallel.cards), evaluation=True)
    with console.phase("Running one CPU device"):
        reference = one_device(config, arch)
    with console.phase("Replaying"):
        return replay(config, arch, compiled, reference, notes)


def _check_size(config: Config, arch: Architecture) -> None:
    needed = _BYTES_A_PARAMETER * parameter_count(arch) * (config.parallel.dp + 1)
    memory = psutil.virtual_memory().total
    if needed > memory:
        raise UserError(
            f"replaying this model as it is would take about {needed / 2**30:.0f} GiB, and this machine has "
            f"{memory / 2**30:.0f}. Leave out --as-is, and use `mindllm compile` for the full size"
        )


def replay(
    config: Config, arch: Architecture, compiled: list[CompiledRank], reference: Baseline, notes: list[str]
) -> Rehearsal:
    comparison, failure = Comparison(config.optimizer), None
    try:
        _put_through_trial(ReplayedRanks(config, arch, compiled), config, arch, reference, comparison)
    except ReplayError as error:
        failure = str(error)
    return Rehearsal(describe(config.parallel), len(compiled), failure, comparison.largest, notes)


def _put_through_trial(
    cluster: ReplayedRanks, config: Config, arch: Architecture, reference: Baseline, comparison: Comparison
) -> None:
    cluster.load(InitialWeights(arch, config.seed))
    for step, expected in enumerate(reference.steps, 1):
        if step == STEPS:  # the last step then shows that the overflow left nothing behind
            _force_overflow(cluster, config, arch, step)
        results = cluster.step(trial_batches(config, arch, step), trial_args(config, step))
        outcomes = [
            StepSnapshot(result, list(cluster.state_dict(rank, replicas=True))) for rank, result in enumerate(results)
        ]
        differences = comparison.differences(outcomes, expected)
        if any(result.tokens != expected.result.tokens for result in results):
            differences.append(f"the ranks count {[r.tokens for r in results]} tokens, not {expected.result.tokens}")
        if differences:
            raise ReplayError("\n  ".join([f"at step {step},", *differences]))
    loss = cluster.evaluate(evaluation_batches(config, arch))
    if not relative_difference(loss, reference.evaluation) <= TOLERANCE:
        raise ReplayError(f"the evaluation loss is {loss:.7g}, and {reference.evaluation:.7g} on one device")


def _force_overflow(cluster: ReplayedRanks, config: Config, arch: Architecture, step: int) -> None:
    """Plants one infinity on rank 0: in an accumulator, where only its stage can see it, or else in its batch."""
    batches = trial_batches(config, arch, step)
    accumulator = f"{ACCUMULATOR}.{cluster.ios[0].trained[0].param.name}"
    cluster.interpreters[0].parameters.get(accumulator, batches[0].loss_weights).flat[0] = np.inf
    results = cluster.step(batches, trial_args(config, step))
    unaware = [rank for rank, result in enumerate(results) if not (result.overflow and result.skipped)]
    if unaware:
        raise ReplayError(f"a gradient overflowed on rank 0, but ranks {unaware} did not skip the step")
