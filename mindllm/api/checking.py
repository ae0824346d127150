"""Before a job runs: checking it and its machine, and choosing its layout."""

import logging
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from mindllm import data, storage
from mindllm.api.job import ConfigSource, Job
from mindllm.config import Config
from mindllm.config.cluster import ParallelConfig
from mindllm.config.loading import chosen_values, dump_values
from mindllm.config.section import MAX_CARDS
from mindllm.errors import UserError
from mindllm.planning import check_chip, check_layout, report
from mindllm.planning.checks import is_partitionable
from mindllm.planning.chips import CHIPS_VARIABLE, find_chip
from mindllm.planning.estimate import EVEN_LOADS, GIB, HEADROOM, pool_bytes
from mindllm.planning.kernels import execution
from mindllm.planning.memory_check import check_state, other_remedies, warn_if_tight
from mindllm.planning.search import Planner, with_layout
from mindllm.result import Result
from mindllm.spec.decoder import parameter_count

logger = logging.getLogger(__name__)

_SHOWN = 10
_ESTIMATE = (
    "These are estimates, from formulas and from other toolkits' published speeds. Nothing was measured on a card."
)


def check(config: ConfigSource, overrides: Sequence[str] = ()) -> Result:
    """Validate the config, the layout, its memory and the data's headers, without MindSpore."""
    job = Job.load(config, overrides, list_idle_keys=True)
    settings = job.config
    arch, unseen = job.infer_architecture()
    warnings = job.warnings(arch) if arch else []
    unseen += data.check_data(settings, job.tokenizer_at_hand(arch), warnings.append)
    for warning in warnings:
        logger.warning("%s.", warning)
    if is_for_inference := _is_for_inference(settings):
        unseen.append(
            "with no data.train and no optimizer, this is taken for inference: training's memory is unchecked"
        )
    elif not settings.data.train:
        unseen.append("data.train is not set, so there is nothing to train on yet")

    lines, notes, parameters, memory = [], list(unseen), None, None
    if arch:
        parameters, chip = parameter_count(arch), find_chip(settings.chip)
        lines = [f"Model:  {arch.family}, {parameters:,} parameters, {settings.train.precision}", *_layout(settings)]
        if settings.parallel.cards > 1:
            notes += execution(settings, arch, chip).kernels.notices
        if settings.device != "cpu" and not is_for_inference:  # On a laptop too, `auto` is checked for its cards.
            job.origins.refuse(check_state(settings, arch, chip))
            memory, pool = warn_if_tight(settings, arch, chip).peak, pool_bytes(settings, chip)
            lines.append(f"Memory: an estimated {memory / GIB:.1f} of {pool / GIB:g} GiB on the fullest card")
    if settings.device != "cpu":
        job.check_chip(trains=not is_for_inference)
    verdict = "No mistakes found in what could be checked." if unseen else "No mistakes found."
    verdict = "Nothing stops this job, but read the warnings." if warnings else verdict
    summary = "\n".join([*lines, *(f"Note:   {note}" for note in notes), verdict])
    resolved = settings.model_dump(mode="json")
    return Result(
        summary, config=resolved, parameters=parameters, peak_memory_bytes=memory, notes=notes, warnings=warnings
    )


def _layout(config: Config) -> list[str]:
    parallel, device = config.parallel, "CPU" if config.device == "cpu" else config.chip
    return [
        f"Layout: {parallel.degrees} = {parallel.cards} x {device}",
        f"Step:   {config.train.global_batch} x {config.data.seq_length} tokens = dp {parallel.dp} "
        f"x accumulation {config.accumulation} x micro-batch {config.micro_batch}",
    ]


def _is_for_inference(config: Config) -> bool:
    defaults = Config()
    trains = config.data.train or config.optimizer != defaults.optimizer
    return not trains and (bool(config.data.eval) or config.generation != defaults.generation)


def diagnose(config: ConfigSource | None = None, overrides: Sequence[str] = ()) -> Result:
    """Check versions and devices. With a config, try its model and layout on this machine against the CPU."""
    from mindllm import doctor

    job = Job.load(Config() if config is None else config, overrides)
    return doctor.examine(job.config, job.architecture() if config or overrides else None)


def plan(
    config: ConfigSource | None = None,
    overrides: Sequence[str] = (),
    *,
    cards: int | None = None,
    chip: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Result:
    """Rank the layouts that fit `cards` of `chip`, by default the config's. `out` receives the best as a config."""
    job = Job.load(Config() if config is None else config, overrides)
    given = job.config
    with nullcontext() if chip else job.origins.placing("chip"):
        card = find_chip(chip or given.chip)
    cards = _card_count(job, cards)
    device = "auto" if given.device == "cpu" else given.device
    settings = given.model_copy(update={"chip": card.name, "device": device})
    arch = replace(job, config=with_layout(settings, ParallelConfig(), None)).architecture()

    planner = Planner(settings, arch, card)
    layouts = planner.rank(cards)
    if not layouts:
        raise UserError(_why_none(job, planner, cards))
    best = layouts[0].config
    own = planner.estimate(settings) if given.parallel.cards == cards and not check_layout(settings, arch) else None
    notes = [*execution(best, arch, card).kernels.notices, *_notes(planner, best), _ESTIMATE]
    if out is not None:
        storage.write_new(out, _as_yaml(best))

    remedies = planner.single_changes() if own and not own.fits else []
    fitting = f"{len(layouts)} layouts fit" if len(layouts) > 1 else "1 layout fits"
    changes = report.overrides(given, best)
    lines = [
        f"{arch.family}, {parameter_count(arch):,} parameters, {given.train.precision}, "
        f"{given.train.global_batch} rows of {given.data.seq_length} tokens a step, on {cards} x {card.name}",
        f"{fitting} {1 - HEADROOM:.0%} of a {pool_bytes(settings, card) / GIB:g} GiB pool"
        + (f"; these are the best {_SHOWN}" if len(layouts) > _SHOWN else ""),
        report.table(layouts[:_SHOWN], own),
        *(f"One change makes it fit: {report.overrides(settings, layout.config)}" for layout in remedies[:1]),
        f"The best: {changes or 'as configured'}",
        *([f"It is written to {out}"] if out is not None else []),
        *notes,
    ]
    return Result(
        "\n".join(lines),
        layouts=[report.as_json(layout) for layout in layouts],
        configured=own and report.as_json(own),
        single_changes=[report.overrides(settings, layout.config) for layout in remedies],
        chip=card.model_dump() | {"sources": dict(card.sources)},
        out=None if out is None else str(out),
        notes=notes,
    )


def _card_count(job: Job, given: int | None) -> int:
    cards = job.config.parallel.cards if given is None else given
    if 0 < cards <= MAX_CARDS and is_partitionable(cards):
        return cards
    cause = f"choose 1, 2, 4 or a multiple of 8 cards, up to {MAX_CARDS:,}, not {cards:,}."
    raise UserError(job.origins.describe("parallel", cause) if given is None else f"--cards: {cause}")


def _why_none(job: Job, planner: Planner, cards: int) -> str:
    config, where = planner.config, f"{cards} x {planner.chip.name}"
    if not any(map(planner.is_valid, planner.meshes(cards))):
        key, cause = check_layout(with_layout(config, next(planner.meshes(cards)), 1), planner.arch)[0]
        return job.origins.describe(key, f"no layout can use {where}. With dp alone, {cause}.")
    if layouts := planner.on_more_cards(cards):
        return f"No layout fits {where}. Use --cards {layouts[0].config.parallel.cards}, or {other_remedies(config)}."
    return f"No layout fits {where}, nor more of them: {other_remedies(config)}."


def _notes(planner: Planner, best: Config) -> list[str]:
    config, cards, notes = planner.config, best.parallel.cards, []
    if planner.arch.is_dropless and best.parallel.ep > 1:
        notes.append(EVEN_LOADS)
    if config.dpo:
        notes.append(
            "DPO's reference takes no memory. It first scores each row once, in a forward pass that is not counted."
        )
    if best.parallel.shard_accumulators:
        notes.append(f"With sharded accumulators, the best compiles its decoder {best.accumulation} times over.")
    if not planner.is_valid(next(planner.meshes(cards))):
        rows = config.train.global_batch
        notes.append(f"train.global_batch ({rows}) rules out some meshes; a multiple of {cards} would allow them all.")
    if mistakes := check_chip(best, find_chip(best.chip)):
        notes += [f"Before it can run, change {key}: {message}." for key, message in mistakes]
    elif config.train.precision == "fp32":
        notes.append("train.precision is fp32. In bf16 or fp16, products are several times as fast.")
    if corrections := os.environ.get(CHIPS_VARIABLE):
        notes.append(f"Chip figures were corrected from {corrections}.")
    return notes


def _as_yaml(config: Config) -> str:
    heading = f"# `mindllm plan` estimates this layout to be the fastest on {config.parallel.cards} x {config.chip}.\n"
    return heading + dump_values({"chip": config.chip} | chosen_values(config))
