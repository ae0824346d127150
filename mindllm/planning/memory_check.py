"""Whether a job has room on its cards, found before it is compiled."""

import logging

from mindllm.config.cluster import ParallelConfig
from mindllm.config.schema import Config
from mindllm.errors import counted
from mindllm.planning.checks import Issue
from mindllm.planning.chips import Chip, find_chip
from mindllm.planning.estimate import GIB, HEADROOM, Memory, pool_bytes
from mindllm.planning.report import overrides
from mindllm.planning.search import Layout, Planner, with_layout
from mindllm.spec.architecture import Architecture

_log = logging.getLogger(__name__)

_SUGGESTIONS = 3


def check_state(config: Config, arch: Architecture, chip: Chip) -> list[Issue]:
    """A mistake if weights, gradients and optimizer state alone are more than a card holds. That much is certain."""
    planner, pool = Planner(config, arch, chip), pool_bytes(config, chip)
    stage = max(planner.estimate(config).stages, key=lambda stage: stage.state)
    if stage.state <= pool:
        return []
    cause = (
        f"weights, gradients and optimizer state alone take {stage.state / 1e9:.1f} GB on a card "
        f"({stage.state / stage.parameters:.3g} bytes for each of its {stage.parameters:,} parameters), "
        f"but the memory pool of a {chip.name} holds {pool / 1e9:.1f} GB ({pool / GIB:g} GiB)."
    )
    otherwise = "For other cards, set `chip`; for a CPU, set device=cpu."
    return [("parallel", f"{cause} {suggestions(planner)}\n  {otherwise}")]


def warn_if_tight(config: Config, arch: Architecture, chip: Chip) -> Memory:
    """The estimate for the fullest card, with a warning if it leaves too little of the pool."""
    planner, pool = Planner(config, arch, chip), pool_bytes(config, chip)
    layout = planner.estimate(config)
    if layout.run.loss_chunks > 1 and not config.parallel.loss_chunks:
        notice = "To make room on the card, the loss takes the vocabulary in %d chunks (parallel.loss_chunks)."
        _log.info(notice, layout.run.loss_chunks)
    if not layout.fits:
        peak = layout.memory.peak
        verdict = "will probably run" if peak > pool else f"leaves under {HEADROOM:.0%} for fragmentation, and may run"
        estimate = f"an estimated {peak / GIB:.1f} GiB of the {pool / GIB:g} in a {chip.name}'s pool"
        _log.warning("This layout takes %s, so it %s out of memory. %s", estimate, verdict, suggestions(planner))
    return layout.memory


def check_memory(config: Config, arch: Architecture, chip: Chip | None) -> list[Issue]:
    """Both checks, for the device that a run has started on. `chip` is None on CPU, where swap may save the run."""
    if chip is None:
        _warn_if_past_host_memory(config, arch)
        return []
    if not (issues := check_state(config, arch, chip)):
        warn_if_tight(config, arch, chip)
    return issues


def _warn_if_past_host_memory(config: Config, arch: Architecture) -> None:
    import psutil

    worker = with_layout(config, ParallelConfig(), config.micro_batch)  # each holds the whole model
    state = Planner(worker, arch, find_chip(config.chip)).estimate(worker).stages[0].state
    if state > (total := psutil.virtual_memory().total):
        _log.warning(
            "Weights, gradients and optimizer state alone take %.1f GB, and this machine has %.1f GB of memory. "
            "Choose a smaller model, train adapters with `lora`, or see `mindllm plan` for cards.",
            state / 1e9,
            total / 1e9,
        )


def other_remedies(config: Config) -> str:
    """What is left to change when no layout fits."""
    remedies = ["shorten data.seq_length", "change train.global_batch"]
    remedies += ["set data.mask=segments"] * (config.data.mask == "tril")
    remedies += ["train adapters with `lora`"] * (config.lora is None)
    return ", or ".join(remedies)


def suggestions(planner: Planner) -> str:
    """The single changes that make the config fit, and then the fastest layouts on its cards, or else on more."""
    config, changes = planner.config, planner.single_changes()
    first = _listed("One change makes it fit:", config, changes) + "\n  " if changes else ""
    cards = config.parallel.cards
    layouts = planner.rank(cards) or ([] if changes else planner.on_more_cards(cards))
    if not layouts:
        return first.rstrip() or f"No layout fits, even on more cards: {other_remedies(config)}."
    needed = layouts[0].config.parallel.cards
    heading = (
        "These layouts fit" if needed == cards else f"No layout fits {counted(cards, 'card')}, but these fit {needed}"
    )
    return first + _listed(f"{heading}; `mindllm plan --cards {needed}` compares them:", config, layouts)


def _listed(heading: str, config: Config, layouts: list[Layout]) -> str:
    lines = [
        f"{overrides(config, layout.config)}  (about {layout.memory.peak / GIB:.0f} GiB)"
        for layout in layouts[:_SUGGESTIONS]
    ]
    return "\n    ".join([heading, *lines])
