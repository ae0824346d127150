"""The public operations, one function a command.

Each takes a YAML file or a `Config`, and `key.path=value` overrides. Each imports what it alone needs, so that the
ones that can do without MindSpore start at once.
"""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from mindllm import checkpoint, console, data, launch, parallel, storage
from mindllm.config import Config
from mindllm.errors import UserError
from mindllm.families.family import Format
from mindllm.families.tensors import logical_tensors
from mindllm.inference.prompts import Prompter, Write
from mindllm.inference.references import PREDICTIONS, References
from mindllm.inference.report import evaluation_result
from mindllm.job import ConfigSource, Job, Model
from mindllm.planning.chips import find_chip
from mindllm.planning.kernels import choose_kernels
from mindllm.result import Result

if TYPE_CHECKING:
    from mindllm.inference.runner import Runner


def check(config: ConfigSource, overrides: Sequence[str] = ()) -> Result:
    """Validate the config, the layout and the data's headers, without MindSpore."""
    job = Job.load(config, overrides)
    arch, notes = job.sketch()
    notes += data.check_data(job.config)
    if arch and job.config.parallel.cards > 1:
        notes += choose_kernels(job.config, arch, find_chip(job.config.chip)).notices
    settings, parallel, lines = job.config, job.config.parallel, []
    parameters = sum(math.prod(spec.shape) for spec in logical_tensors(arch).values()) if arch else None
    if arch:
        lines = [
            f"Model:  {arch.family}, {parameters:,} parameters, {settings.train.precision}",
            f"Layout: dp {parallel.dp} x mp {parallel.mp} x pp {parallel.pp} = {parallel.cards} x {settings.chip}",
            f"Step:   {settings.train.global_batch} rows of {settings.data.seq_length} tokens = dp {parallel.dp} "
            f"x {settings.accumulation} micro-batches x {settings.micro_batch} rows",
        ]
    summary = "\n".join([*lines, *(f"Note:   {note}" for note in notes), "No mistakes found."])
    return Result(summary, config=settings.model_dump(mode="json"), parameters=parameters, notes=notes)


def prepare(config: ConfigSource, overrides: Sequence[str] = ()) -> Result:
    """Turn the raw files into MindRecord, unless that has been done."""
    job = Job.load(config, overrides)
    prepared = job.prepare(job.open())
    return Result(prepared.summary(), **prepared.as_json())


def show(
    config: ConfigSource, overrides: Sequence[str] = (), *, rows: int | None = None, step: int | None = None
) -> Result:
    """The first rows of the training data, unshuffled, or the rows of one step."""
    job = Job.load(config, overrides)
    model = job.open()
    prepared = job.prepare(model)
    shown = data.show(
        prepared.train or next(iter(prepared.eval.values())), job.config, model.tokenizer, count=rows, step=step
    )
    return Result(shown.summary(), **shown.as_json())


def train(config: ConfigSource, overrides: Sequence[str] = ()) -> Result:
    """Train to the last step, from the newest checkpoint if there is one."""
    job = Job.load(config, overrides)
    job.check_trainable()  # first, because msrun waits for its scheduler, so a mistake must end that too
    if launch.is_scheduler():
        launch.serve_as_scheduler()
    settings = job.config
    world = job.start()
    from mindllm.training import loop, resume
    from mindllm.training.output_folder import OutputFolder

    with OutputFolder(settings.output_dir, world).held() as output:
        resumed = resume.agree_on_start(settings, output)
        model = job.open(resumed)
        prepared = job.prepare(model)
        run = loop.Run(settings, output, prepared, model.tokenizer, resumed)
        saver = checkpoint.Saver(
            settings, model.architecture, model.tokenizer, rank=world.rank, ranks=world.size, source=model.folder
        )
        state = run.finish(model.architecture, model.weights, saver)
    folder = str(checkpoint.history.step_folder(settings.output_dir, state.step))
    summary = f"Trained to step {state.step}. The checkpoint is {folder}"
    best = {}
    if kept := checkpoint.history.complete_folders(settings.output_dir).get(state.best_step or 0):
        best = {"best_checkpoint": str(kept), "best_accuracy": state.best_accuracy}
        summary += f"\nThe best, with a held-out accuracy of {state.best_accuracy:.2%}, is {kept}"
    return Result(summary, step=state.step, loss=state.loss, checkpoint=folder, **best)


def evaluate(config: ConfigSource, overrides: Sequence[str] = (), *, generate: bool = False) -> Result:
    """Loss and perplexity of each held-out source, and accuracy on ChID. With `generate`, also ROUGE and BLEU."""
    job = _inference_job(config, overrides)
    model = job.open_newest()
    held_out = job.prepare(model).eval
    if not held_out:
        raise UserError(job.origins.describe("data.eval", "there is nothing to evaluate. Set it, or data.held_out."))
    references = References(held_out, _prompter(job, model, chat=True)) if generate else None
    runner, sources, files = _runner(job, model), {}, {"weights": str(model.folder)}
    for name, rows in held_out.items():
        for loss in rows.report.losses():
            console.write(f"{name}: {loss}")
        with console.phase(f"Evaluating {name}"):
            sources[name] = runner.score(rows, model.tokenizer) | {"tokens": rows.targets}
    if references:
        generator, path = (
            runner.generator(references.count, references.context),
            Path(job.config.output_dir, PREDICTIONS),
        )
        with storage.atomic_write(path) if runner.world.rank == 0 else open(os.devnull, "wb") as out:
            sources = {name: sources[name] | scores for name, scores in references.score(generator, out).items()}
        files["predictions"] = str(path)
    return evaluation_result(sources, **files)


def predict(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    prompts: Sequence[str],
    chat: bool = False,
    max_new_tokens: int | None = None,
    stream: Write | None = None,
) -> Result:
    """Continue each prompt. With `chat`, a prompt is a user's turn. `stream` gets the text as it is generated."""
    job = _inference_job(config, overrides, max_new_tokens)
    prompts = [prompts] if isinstance(prompts, str) else prompts
    if not prompts:
        raise UserError("There is nothing to continue. Give at least one prompt.")
    model = job.open_newest()
    prompter = _prompter(job, model, chat=chat)
    encoded = [prompter.encode(prompt, f"Prompt {number}") for number, prompt in enumerate(prompts, 1)]
    context = max(prompter.context(len(ids), f"Prompt {number}") for number, ids in enumerate(encoded, 1))
    outputs = prompter.outputs(_runner(job, model).generator(1 if stream else len(prompts), context), encoded, stream)
    summary = "\n\n".join(f"> {prompt}\n{output['text']}" for prompt, output in zip(prompts, outputs, strict=True))
    return Result(summary, outputs=outputs, weights=str(model.folder))


def chat(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    messages: Iterable[str],
    max_new_tokens: int | None = None,
    stream: Write | None = None,
) -> Result:
    """Hold one conversation. Each of `messages` is taken only once the one before has its reply."""
    job = _inference_job(config, overrides, max_new_tokens)
    model = job.open_newest()
    prompter, room = (
        _prompter(job, model, chat=True),
        model.architecture.positions - job.config.generation.max_new_tokens,
    )
    context = prompter.context(max(min(job.config.data.seq_length, room), 1), "The shortest conversation")
    outputs = list(prompter.converse(_runner(job, model).generator(1, context), messages, stream))
    return Result(f"Replies: {len(outputs)}.", outputs=outputs, weights=str(model.folder))


def export(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    to: Format | Literal["llama", "mindir"],
    out: str | os.PathLike[str],
) -> Result:
    """Write the newest checkpoint, else `model.weights`, in another format. Then read it back and compare."""
    from mindllm.checkpoint.export import as_llama, export_weights

    if to == "mindir":
        return _export_graph(_inference_job(config, overrides), Path(out).expanduser())
    job = Job.load(config, overrides)
    weights = job.newest_weights()
    tokenizer = job.tokenizer_if_any(weights)
    if to == "llama":
        weights, to = as_llama(weights), "hf"
    export_weights(weights, tokenizer, to, Path(out).expanduser())
    summary = f"Exported {weights.folder} to {out}. It reads back bit for bit."
    return Result(summary, out=str(out), weights=str(weights.folder))


def rehearse(config: ConfigSource, overrides: Sequence[str] = (), *, as_is: bool = False) -> Result:
    """Replay every rank of the layout, on a shrunken model unless `as_is`, and compare with one device."""
    job = Job.load(config, overrides)
    arch = job.architecture()
    from mindllm import rehearsal

    report = rehearsal.rehearse(job.config, arch, as_is=as_is)
    return Result(report.summary(), **report.as_json())


def compile_graphs(config: ConfigSource, overrides: Sequence[str] = (), *, out: str | os.PathLike[str]) -> Result:
    """Compile the full-size graphs for Ascend, save one rank's for each stage in `out`, and report their costs."""
    job = Job.load(config, overrides)
    arch = job.architecture()
    from mindllm import rehearsal

    report = rehearsal.compile_report(job.config, arch, Path(out))
    return Result(report.summary(), **report.as_json())


def launch_training(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    workers: int | None = None,
    nodes: int = 1,
    node_rank: int | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    rank_table: str | None = None,
) -> Result:
    """Prepare the data, then run this node's share of `train` under msrun. `workers` counts all nodes."""
    job = Job.load(config, overrides)
    job.require_workers(workers or job.config.parallel.cards)
    job.check_trainable()
    parallel.prepare_environment(job.config, job.config.parallel.cards)  # before preparing data imports MindSpore
    cluster = launch.Cluster.resolve(job.config.parallel.cards, nodes, node_rank, master_addr, master_port, rank_table)
    from mindllm.training import resume

    job.prepare(job.open(resume.starting_point(job.config, verify=lambda _: None)))
    logs = Path(job.config.output_dir, "logs")
    with job.as_file() as path:
        launch.run_workers(cluster, ["-m", "mindllm", "train", "--config", path], logs)
    return Result(f"The workers have finished. Their logs are in {logs}", workers=cluster.workers, logs=str(logs))


def diagnose(config: ConfigSource | None = None, overrides: Sequence[str] = ()) -> Result:
    """Check versions and devices. With a config, try its model and layout on this machine against the CPU."""
    from mindllm import doctor

    job = Job.load(config or Config(), overrides)
    return doctor.examine(job.config, job.architecture() if config or overrides else None)


def _inference_job(config: ConfigSource, overrides: Sequence[str], max_new_tokens: int | None = None) -> Job:
    if max_new_tokens is not None:
        overrides = [*overrides, f"generation.max_new_tokens={max_new_tokens}"]
    job = Job.load(config, overrides).for_this_process()
    if launch.is_scheduler():
        launch.serve_as_scheduler()
    parallel.prepare_environment(job.config)
    return job


def _export_graph(job: Job, out: Path) -> Result:
    weights = job.newest_weights()
    arch, world = job.architecture_of(weights), job.start()
    from mindllm.inference.mindir import export_mindir

    path = export_mindir(job.config, arch, world, weights, out)
    summary = f"Exported {weights.folder} to {path}. Loaded again, it gives the same logits."
    return Result(summary, out=str(out), graph=str(path), weights=str(weights.folder))


def _prompter(job: Job, model: Model, *, chat: bool) -> Prompter:
    return Prompter(job.config, model.architecture, model.tokenizer, chat=chat)


def _runner(job: Job, model: Model) -> "Runner":
    world = job.start()
    from mindllm.inference.runner import Runner

    return Runner(job.config, model.architecture, world, model.weights)
