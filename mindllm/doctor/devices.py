"""The trials that a machine's devices are put through."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from mindllm import console, host
from mindllm.checkpoint import InitialWeights
from mindllm.config import Config
from mindllm.config.cluster import FusedConfig, ParallelConfig
from mindllm.config.section import changed
from mindllm.doctor.models import Job, small_models, with_fused_collectives
from mindllm.doctor.trial import RankTrial, findings_on_devices, run_trial, run_trials
from mindllm.errors import RunError, UserError
from mindllm.planning.chips import Chip, find_chip
from mindllm.planning.estimate import GIB
from mindllm.planning.kernels import execution
from mindllm.rehearsal.comparison import (
    BOUNDS,
    StepSnapshot,
    baselines,
    for_comparison,
    one_device,
    relative_difference,
    tensor_errors,
)
from mindllm.rehearsal.costs import compile_report
from mindllm.rehearsal.shrink import describe, shrink
from mindllm.result import Finding
from mindllm.spec.architecture import Architecture
from mindllm.spec.params import TensorSource

_CPU_WORKERS = 2
_DROPOUT = 0.1
_PATIENCE = 120  # seconds, for a single operator that hangs


class Examination:
    """With no `cards`, CPU workers stand in, as far as they can."""

    def __init__(self, config: Config, arch: Architecture, cards: int, folder: Path) -> None:
        self.config = changed(config, ascend={"profile_steps": None, "save_graphs": False})
        self.arch, self.cards, self.folder = arch, cards, folder
        self._small: tuple[Config, Architecture, list[RankTrial]] | None = None

    @property
    def chip(self) -> Chip:
        """The config's, until a card has given its name."""
        return find_chip(self.config.chip)

    def findings(self) -> Iterator[Finding]:
        """A trial that crashes is a finding, and the others still run."""
        on_cards = (self.models, self.decoding, self.operators, self.card, self.collectives) if self.cards else ()
        for trial in (self.layout, self.kernels, *on_cards, self.memory):
            try:
                yield from trial()
            except (RunError, UserError) as error:
                yield Finding(trial.__name__, "FAILED", str(error))

    def layout(self) -> Iterator[Finding]:
        config = self.config if self.cards else _for_cpu(self.config)
        config, arch, _ = shrink(config, self.arch, self.cards or _CPU_WORKERS)
        config, arch = for_comparison(config), replace(arch, dropout=arch.dropout or _DROPOUT)
        tried, asked = (f"{describe(c.parallel)} in {c.train.precision}" for c in (config, self.config))
        if tried != asked:
            yield Finding("layout", "note", f"this machine cannot run {asked}, so the trial has {tried}")
        ranks = run_trial(config, arch, self.folder / "layout")
        self._small = config, arch, ranks
        if ranks[0].chip not in (None, self.config.chip):
            yield Finding("chip", "note", f"found {ranks[0].chip}, but the config has `chip: {self.config.chip}`")
            self.config = changed(self.config, chip=ranks[0].chip)
        with console.phase("Trial: one CPU device"):
            reference = one_device(config, arch).steps
        start = InitialWeights(arch, config.seed)
        yield compare(f"{tried}, with dropout, against one CPU device", ranks, reference, start, config.train.precision)
        unaware = [number for number, rank in enumerate(ranks) if not rank.skipped_overflow]
        detail = f"ranks {unaware} missed it or changed their state" if unaware else "every rank skipped the step"
        yield Finding.judged("forced overflow", not unaware, detail)

    def kernels(self) -> Iterator[Finding]:
        """Each kernel is switched on alone in a whole step, so it is called as in training, backward pass included."""
        if not self.cards:
            yield Finding("kernels", "skipped", "the fused kernels need a card")
            return
        chosen = execution(self.config, self.arch, self.chip).kernels
        yield from (Finding("kernels", "skipped", notice) for notice in chosen.notices)
        names = [name for name in FusedConfig.model_fields if getattr(chosen, name)]
        if not names:
            return
        one_card = changed(self.config, parallel=ParallelConfig(), train={"micro_batch": self.config.micro_batch})
        config, arch, _ = shrink(for_comparison(one_card), self.arch)
        start = InitialWeights(arch, config.seed)

        def job(kernel: str) -> Job:
            switches = {name: name == kernel for name in FusedConfig.model_fields}
            switches["flash_attention"] |= switches["varlen_attention"]  # of which that is a form
            return changed(config, ascend={"fused": switches}), arch

        trials = run_trials({name: job(name) for name in ("plain", *names)}, self.folder / "kernels")
        if isinstance(plain := trials.pop("plain"), str):
            raise RunError(plain)
        for name, trial in trials.items():
            if isinstance(trial, str):
                yield Finding(name, "FAILED", f"{trial}\nTo train without it, set ascend.fused.{name}=false.")
            else:
                yield compare(f"{name} against its composition", [trial], plain.steps, start, config.train.precision)

    def models(self) -> Iterator[Finding]:
        """The forms of the kernels that other configs would use."""
        jobs = dict(small_models(self.config, self.chip))
        trials = run_trials(jobs, self.folder / "models")
        with console.phase("Trial: the same on the CPU"):
            expected = baselines(jobs)
        for (name, (config, arch)), baseline in zip(jobs.items(), expected, strict=True):
            subject, precision = f"{name}, in {config.train.precision}", config.train.precision
            if isinstance(trial := trials[name], str):
                yield Finding(subject, "FAILED", trial)
            else:
                finding = compare(subject, [trial], baseline.steps, InitialWeights(arch, config.seed), precision)
                yield replace(finding, figures={})  # which would make the report too long to paste

    def decoding(self) -> Iterator[Finding]:
        if not self.chip.first_generation:
            config, _ = next(small_models(self.config, self.chip))[1]
            yield from findings_on_devices(config, "decoding:try_decoding", self.folder / "decoding")

    def operators(self) -> Iterator[Finding]:
        yield from findings_on_devices(self._on_cards(1), "operators:try_operators", self.folder / "operators")

    def card(self) -> Iterator[Finding]:
        yield from findings_on_devices(self._on_cards(1), "card:measure_card", self.folder / "card")

    def collectives(self) -> Iterator[Finding]:
        if self.cards == 1:
            yield Finding("collectives", "skipped", "they need two cards")
            return
        config = self._on_cards(1 << (self.cards.bit_length() - 1))  # The partitioner takes a power of two.
        yield from findings_on_devices(config, "collectives:try_collectives", self.folder / "collectives")
        if self.config.ascend.mc2:
            config, arch = with_fused_collectives(self.config)
            ranks, start = run_trial(config, arch, self.folder / "mc2"), InitialWeights(arch, config.seed)
            yield compare("MC2 on mp 2", ranks, one_device(config, arch).steps, start, config.train.precision)

    def _on_cards(self, count: int) -> Config:
        train = {"mode": "graph", "global_batch": count, "micro_batch": 1}
        ascend = {"operator_timeout": _PATIENCE, "collective_timeout": _PATIENCE}
        return changed(self.config, parallel=ParallelConfig(dp=count), train=train, ascend=ascend)

    def memory(self) -> Iterator[Finding]:
        is_full_size = self.config.parallel.cards <= self.cards
        if is_full_size:
            config, arch = self.config, self.arch
            ranks = run_trial(config, arch, self.folder / "full_size", keep_state=False)
        elif self._small:
            config, arch, ranks = self._small
        else:
            yield Finding("memory", "skipped", "the layout's trial did not run")
            return
        size = "at full size" if is_full_size else "shrunken"
        if reason := host.why_no_rehearsal():
            measured = max(rank.peak_bytes for rank in ranks)
            detail = f"measured {measured / GIB:.3g} GiB. There is no prediction: {reason}"
            yield Finding(f"memory of the fullest rank, {size}", "note", detail, {"measured_bytes": measured})
            return
        for cost in compile_report(config, arch, self.folder / "graphs", back_end=False).ranks:
            measured, predicted = ranks[cost.rank].peak_bytes, cost.memory.peak
            detail = f"measured {measured / GIB:.3g} GiB, predicted {predicted / GIB:.3g} GiB"
            if not self.cards:
                detail += "; on CPU the measure is the whole process, so the two are not comparable"
            figures: dict[str, object] = {"measured_bytes": measured, "predicted_bytes": predicted}
            yield Finding(f"memory of stage {cost.stage}, {size}", "note", detail, figures)


def _for_cpu(config: Config) -> Config:
    precision = "fp32" if config.train.precision == "fp32" else "fp16"
    layout = ParallelConfig(dp=min(config.parallel.cards, _CPU_WORKERS), recompute=config.parallel.recompute)
    rows = config.micro_batch
    train = {"precision": precision, "micro_batch": rows, "global_batch": layout.dp * rows * config.accumulation}
    return changed(config, parallel=layout, train=train)


def compare(
    subject: str, ranks: Sequence[RankTrial], reference: Sequence[StepSnapshot], start: TensorSource, precision: str
) -> Finding:
    """`reference` is from one device, so its tensors are whole. `start` holds the weights that both began with."""
    pairs = [(ours.result, theirs.result) for rank in ranks for ours, theirs in zip(rank.steps, reference, strict=True)]
    loss = max(relative_difference(ours.loss, theirs.loss) for ours, theirs in pairs)
    norm = max(relative_difference(ours.grad_norm, theirs.grad_norm) for ours, theirs in pairs)
    slices = [tensor for rank in ranks for tensor in rank.steps[-1].slices]
    errors = tensor_errors(slices, reference[-1].slices, start, precision)
    worst = max(errors, key=errors.__getitem__)
    scalar_bound, tensor_bound = BOUNDS[precision]
    detail = (
        f"the loss differs by {loss:.1e} and the gradient norm by {norm:.1e} (bound {scalar_bound:g}); "
        f"of the tensors, the {worst} differs most, by {errors[worst]:.1e} (bound {tensor_bound:g})"
    )
    passed = max(loss, norm) <= scalar_bound and errors[worst] <= tensor_bound
    return Finding.judged(subject, passed, detail, loss=loss, grad_norm=norm, tensors=errors)
