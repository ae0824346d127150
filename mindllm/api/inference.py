"""Using a trained model: evaluation and generation."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from mindllm import console, host, launch, runtime, storage
from mindllm.api.job import ConfigSource, Job
from mindllm.checkpoint import OpenModel
from mindllm.data import Dataset, with_mask_if_crowded
from mindllm.data.chat import chat_format
from mindllm.errors import RunError, UserError
from mindllm.formats.companions import Prompting
from mindllm.inference.overlap import PREDICTIONS, References
from mindllm.inference.prompts import Message, Prompt, Prompter, Write, check_generation_layout, opened
from mindllm.result import Result

if TYPE_CHECKING:
    from mindllm.inference.engine import InferenceEngine

Scores = dict[str, float]
_PHRASES = {
    "loss": "loss {loss:.4f}, perplexity {perplexity:.2f}, {tokens:,} tokens",
    "accuracy": "accuracy {accuracy:.2%} on {blanks:,} blanks",
    "bleu": "ROUGE-1 {rouge1:.2f}, ROUGE-2 {rouge2:.2f}, ROUGE-L {rougeL:.2f}, BLEU {bleu:.2f} on {replies:,} replies",
}


def evaluate(config: ConfigSource, overrides: Sequence[str] = (), *, generate: bool = False) -> Result:
    """Loss and perplexity of each held-out source, and accuracy on ChID. With `generate`, also ROUGE and BLEU."""
    with inference_job(config, overrides, generates=generate).read_only() as job:
        return _evaluate(job, generate)


def _evaluate(job: Job, generate: bool) -> Result:
    model = job.open_newest()
    held_out = job.prepare(model, trains=False).eval
    if not held_out:
        raise UserError(job.origins.describe("data.eval", "there is nothing to evaluate. Set it, or data.held_out."))
    references = References(held_out, _prompter(job, model, chat=True)) if generate else None
    engine, sources, files = _engine(job, model, list(held_out.values())), {}, {"weights": _origin(model)}
    for name, rows in held_out.items():
        for loss in rows.report.losses():
            console.write(f"{name}: {loss}")
        with console.phase(f"Evaluating {name}"):
            sources[name] = engine.score(rows, model.tokenizer) | {"tokens": rows.targets}
        if not math.isfinite(sources[name]["loss"]):
            raise RunError(
                f"The loss on {name} is not finite. The weights in {_origin(model)} have diverged or are damaged"
                + (", or need train.precision=fp32." if job.config.train.precision == "fp16" else ".")
            )
    if references:
        generator = engine.generator(references.count, references.context)
        path = storage.local_path(job.config.output_dir) / PREDICTIONS
        with storage.replacing(path) if engine.world.rank == 0 else open(os.devnull, "wb") as out:
            sources = {name: sources[name] | scores for name, scores in references.score(generator, out).items()}
        files["predictions"] = storage.address(path)
    return _evaluation_result(sources, **files)


def predict(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    prompts: Sequence[Prompt],
    chat: bool = False,
    system: str | None = None,
    tools: Sequence[Message] = (),
    max_new_tokens: int | None = None,
    stream: Write | None = None,
) -> Result:
    """Continue each prompt. `stream` gets the text as it is generated.

    With `chat`, `system` or `tools`, a text is a user's turn. A prompt may also be a list of OpenAI-style messages.
    """
    job = inference_job(config, overrides, max_new_tokens, generates=True)
    if isinstance(prompts, str) or any(isinstance(prompt, Mapping) for prompt in prompts):
        prompts = [cast(Prompt, prompts)]
    chat = chat or bool(system or tools) or not all(isinstance(prompt, str) for prompt in prompts)
    said = opened(system, tools)
    if not prompts:
        raise UserError("There is nothing to continue. Give at least one prompt.")
    model = job.open_newest()
    prompter = _prompter(job, model, chat=chat)
    encoded = [prompter.encode(prompt, f"Prompt {number}", said) for number, prompt in enumerate(prompts, 1)]
    context = max(prompter.context(len(ids), f"Prompt {number}") for number, ids in enumerate(encoded, 1))
    outputs = prompter.outputs(_engine(job, model).generator(1 if stream else len(prompts), context), encoded, stream)
    asked = [prompt if isinstance(prompt, str) else prompt[-1].get("content") for prompt in prompts]
    summary = "\n\n".join(f"> {prompt}\n{output['text']}" for prompt, output in zip(asked, outputs, strict=True))
    return Result(summary, outputs=outputs, weights=_origin(model))


def chat(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    messages: Iterable[str | Message],
    system: str | None = None,
    tools: Sequence[Message] = (),
    max_new_tokens: int | None = None,
    stream: Write | None = None,
) -> Result:
    """Hold one conversation. Each text in `messages` is a user's turn, and is taken once the one before has its reply.

    OpenAI-style messages join the conversation as they are, and get a reply if they end it.
    """
    if launch.is_under_msrun():  # the scheduler too, or it would wait for workers that have gone
        raise UserError("chat reads one terminal, so it cannot run under msrun. Start it alone, or use predict --chat.")
    job = inference_job(config, [*overrides, "generation.max_length=null"], max_new_tokens)
    model = job.open_newest()
    prompter = _prompter(job, model, chat=True)
    room = model.architecture.context - job.config.generation.max_new_tokens
    context = prompter.context(max(min(job.config.data.seq_length, room), 1), "The shortest conversation")
    outputs = list(
        prompter.converse(_engine(job, model).generator(1, context), opened(system, tools), messages, stream)
    )
    return Result(f"Replies: {len(outputs)}.", outputs=outputs, weights=_origin(model))


def inference_job(
    config: ConfigSource, overrides: Sequence[str], max_new_tokens: int | None = None, *, generates: bool = False
) -> Job:
    """The job as this process will run it. msrun's scheduler does not return from here."""
    if max_new_tokens is not None:
        overrides = [*overrides, f"generation.max_new_tokens={max_new_tokens}"]
    job = Job.load(config, overrides).for_this_process()
    host.require_mindspore()  # before any download
    runtime.prepare_environment(job.config)
    if generates:
        check_generation_layout(job.config.parallel)
    if launch.is_scheduler():  # after the checks, because msrun waits for it, so a mistake must end it too
        launch.serve_as_scheduler()
    return job


def _origin(model: OpenModel) -> str | None:
    return storage.address(model.folder) if model.folder else None


def _prompter(job: Job, model: OpenModel, *, chat: bool) -> Prompter:
    format_ = chat_format(job.chat_data(model.folder), model.tokenizer) if chat else None
    prompting = Prompting(model.tokenizer, format_, job.config.generation.stop_ids)
    return Prompter(job.config, model.architecture, prompting, model.folder)


def _engine(job: Job, model: OpenModel, scored: Sequence[Dataset] = ()) -> "InferenceEngine":
    world = job.start()
    from mindllm.inference.engine import InferenceEngine

    config = with_mask_if_crowded(job.config, scored) if scored and world.chip else job.config
    return InferenceEngine(config, model.architecture, world, model.weights)


def _evaluation_result(sources: dict[str, Scores], **fields: Any) -> Result:
    """Each source has at least `loss` and `tokens`, which are also given for all together."""
    tokens = sum(scores["tokens"] for scores in sources.values())
    loss = sum(scores["loss"] * scores["tokens"] for scores in sources.values()) / tokens
    sources = {name: _with_perplexity(scores) for name, scores in sources.items()}
    total = _with_perplexity({"loss": loss, "tokens": tokens}) if len(sources) > 1 else next(iter(sources.values()))
    shown = sources | {"All sources": total} if len(sources) > 1 else sources
    lines = [
        f"{name}: " + "; ".join(phrase.format(**scores) for key, phrase in _PHRASES.items() if key in scores)
        for name, scores in shown.items()
    ]
    return Result("\n".join(lines), **total, sources=sources, **fields)


def _with_perplexity(scores: Scores) -> Scores:
    return scores | {"perplexity": math.inf if scores["loss"] > 700 else math.exp(scores["loss"])}
