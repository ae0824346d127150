"""Looking at a job and its machine before it runs."""

from collections.abc import Sequence

from mindllm import data
from mindllm.config import Config
from mindllm.job import ConfigSource, Job
from mindllm.planning.chips import find_chip
from mindllm.planning.estimate import GIB, pool_bytes
from mindllm.planning.kernels import execution
from mindllm.planning.memory_check import check_state, warn_if_tight
from mindllm.result import Result
from mindllm.spec.decoder import parameter_count


def check(config: ConfigSource, overrides: Sequence[str] = ()) -> Result:
    """Validate the config, the layout, its memory and the data's headers, without MindSpore."""
    job = Job.load(config, overrides, list_idle_keys=True)
    settings = job.config
    arch, unseen = job.infer_architecture()
    unseen += data.check_data(settings)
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
    summary = "\n".join([*lines, *(f"Note:   {note}" for note in notes), verdict])
    resolved = settings.model_dump(mode="json")
    return Result(summary, config=resolved, parameters=parameters, peak_memory_bytes=memory, notes=notes)


def _layout(config: Config) -> list[str]:
    parallel, device = config.parallel, "CPU" if config.device == "cpu" else config.chip
    return [
        f"Layout: dp {parallel.dp} x mp {parallel.mp} x pp {parallel.pp} = {parallel.cards} x {device}",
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
