"""The public operations, one function a command.

Each takes a YAML file or a `Config`, and `key.path=value` overrides. Each imports what it alone needs, so that the
ones that can do without MindSpore start at once.
"""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from mindllm import checkpoint, console, data, launch, parallel
from mindllm.config import Config
from mindllm.errors import UserError
from mindllm.families.family import Format
from mindllm.families.tensors import logical_tensors
from mindllm.job import ConfigSource, Job
from mindllm.planning.chips import find_chip
from mindllm.planning.kernels import choose_kernels
from mindllm.result import Result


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
        console.write(prepared.summary())
        run = loop.Run(settings, output, prepared, resumed)
        saver = checkpoint.Saver(
            settings, model.architecture, model.tokenizer, rank=world.rank, ranks=world.size, source=model.folder
        )
        state = run.finish(model.architecture, model.weights, saver)
    folder = str(checkpoint.history.step_folder(settings.output_dir, state.step))
    summary = f"Trained to step {state.step}. The checkpoint is {folder}"
    return Result(summary, step=state.step, loss=state.loss, checkpoint=folder)


def evaluate(config: ConfigSource, overrides: Sequence[str] = ()) -> Result:
    """Loss and perplexity on the held-out data, over all its tokens and for each source."""
    job = _inference_job(config, overrides)
    model = job.open_newest()
    held_out = job.prepare(model).eval
    if not held_out:
        raise UserError(job.origins.describe("data.eval", "there is nothing to evaluate. Set it, or data.held_out."))
    world = job.start()
    from mindllm import inference

    sources = {}
    for name, rows in held_out.items():
        with console.phase(f"Evaluating {name}"):
            loss = inference.evaluate(job.config, model.architecture, world, model.weights, rows)
        sources[name] = _score(loss, rows.targets)
    tokens = sum(score["tokens"] for score in sources.values())
    total = _score(sum(score["loss"] * score["tokens"] for score in sources.values()) / tokens, tokens)
    line = "{}: loss {loss:.4f}, perplexity {perplexity:.2f}, {tokens:,} tokens"
    scores = sources | {"All sources": total} if len(sources) > 1 else sources
    summary = "\n".join(line.format(name, **score) for name, score in scores.items())
    return Result(summary, **total, sources=sources, weights=str(model.folder))


def predict(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    prompts: Sequence[str],
    chat: bool = False,
    max_new_tokens: int = 64,
) -> Result:
    """Continue each prompt greedily. With `chat`, a prompt is a user's turn in the chat format of the data."""
    job = _inference_job(config, overrides)
    model = job.open_newest()
    prompts = [prompts] if isinstance(prompts, str) else prompts
    if not prompts:
        raise UserError("There is nothing to continue. Give at least one prompt.")
    encoded = [data.encode_prompt(job.config.data, model.tokenizer, prompt, chat=chat) for prompt in prompts]
    inputs, stop_ids = [ids for ids, _ in encoded], encoded[0][1]
    world = job.start()
    from mindllm import inference

    with console.phase("Generating"):
        arch = model.architecture
        replies = inference.generate(job.config, arch, world, model.weights, inputs, max_new_tokens, stop_ids)
    outputs = [
        {"text": model.tokenizer.decode(i for i in ids if i not in stop_ids), "token_ids": ids} for ids in replies
    ]
    summary = "\n\n".join(f"> {prompt}\n{output['text']}" for prompt, output in zip(prompts, outputs, strict=True))
    return Result(summary, outputs=outputs, weights=str(model.folder))


def export(config: ConfigSource, overrides: Sequence[str] = (), *, to: Format, out: str | os.PathLike[str]) -> Result:
    """Write the newest checkpoint, else `model.weights`, in another format. Then read it back and compare."""
    from mindllm.checkpoint.export import export_weights

    job = Job.load(config, overrides)
    weights = job.newest_weights()
    export_weights(weights, job.tokenizer_if_any(weights), to, Path(out).expanduser())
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
    parallel.check_request(job.config, job.config.parallel.cards)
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


def _inference_job(config: ConfigSource, overrides: Sequence[str]) -> Job:
    job = Job.load(config, overrides).for_this_process()
    if launch.is_scheduler():
        launch.serve_as_scheduler()
    parallel.prepare_environment(job.config)
    return job


def _score(loss: float, tokens: int) -> dict[str, float]:
    return {"loss": loss, "perplexity": math.exp(loss) if loss < 700 else math.inf, "tokens": tokens}
