"""Using a trained model: evaluation and generation."""

import json
import math
import os
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, cast

from mindllm import console, host, launch, runtime, storage
from mindllm.api.job import ConfigSource, Job
from mindllm.checkpoint import OpenModel
from mindllm.data import Dataset, with_mask_if_crowded
from mindllm.data.chat import chat_format
from mindllm.data.questions import Questions
from mindllm.errors import RunError, UserError, brief
from mindllm.formats.companions import Prompting
from mindllm.inference.prompts import Message, Prompt, Prompter, Write, check_generation_layout, new_conversation
from mindllm.inference.reference import Reference, ScoreRows
from mindllm.inference.tasks import Scores
from mindllm.inference.tasks.overlap import PREDICTIONS, GenerationEval
from mindllm.inference.tasks.summary import evaluation_result
from mindllm.result import Result

if TYPE_CHECKING:
    from mindllm.inference.engine import InferenceEngine

_ANSWERS = "answers.json"


def evaluate(
    config: ConfigSource, overrides: Sequence[str] = (), *, generate: bool = False, shots: int | None = None
) -> Result:
    """The loss on each held-out source, and the accuracy on questions, ChID and preference pairs.

    With `generate`, also ROUGE and BLEU.
    """
    if shots is not None:
        overrides = [*overrides, f"data.eval_shots={shots}"]
    with inference_job(config, overrides, generates=generate).read_only() as job:
        return _evaluate(job, generate, bool(shots))


def _evaluate(job: Job, generate: bool, needs_questions: bool) -> Result:
    model = job.open_newest()
    held_out = job.prepare(model, trains=False).eval
    if not held_out:
        raise UserError(job.origins.describe("data.eval", "there is nothing to evaluate. Set it, or data.held_out."))
    if needs_questions and not any(isinstance(rows, Questions) for rows in held_out.values()):
        raise UserError(
            job.origins.describe("data.eval", "--shots is for multiple-choice questions, and here are none.")
        )
    with_replies = {name: rows for name, rows in held_out.items() if not isinstance(rows, Questions)}
    if generate and not with_replies:
        raise UserError(job.origins.describe("data.eval", "--generate is for replies, and here are only questions."))
    references = GenerationEval(with_replies, prompter_of(job, model, chat=True)) if generate else None
    _check_answers_apart(held_out)
    engine, files = engine_of(job, model, list(held_out.values())), {"weights": _origin(model)}
    sources: dict[str, Scores] = {}
    if job.config.dpo:
        held_out = _with_reference(job, engine, held_out)
        engine.load(model.weights)
    for name, rows in held_out.items():
        for loss in rows.report.losses():
            console.write(f"{name}: {loss}")
        with console.phase(f"Evaluating {name}"):
            sources[name] = engine.score(rows, model.tokenizer) | {"tokens": rows.targets}
        if not math.isfinite(sources[name].get("loss", 0)):
            raise RunError(
                f"The loss on {name} is not finite. The weights in {_origin(model)} have diverged or are damaged"
                + (", or need train.precision=fp32." if job.config.train.precision == "fp16" else ".")
            )
    output = storage.local_path(job.config.output_dir)
    if answers := [scores["answers"] for scores in sources.values() if "answers" in scores]:
        by_subject = {name: dict(ChainMap(*(it.get(name, {}) for it in answers))) for name in ChainMap(*answers)}
        with _written_once(output / _ANSWERS, engine) as out:
            out.write(json.dumps(by_subject, ensure_ascii=False, indent=1).encode())
        files["answers_file"] = storage.address(output / _ANSWERS)
    if references:
        generator = engine.generator(references.count, references.context)
        with _written_once(output / PREDICTIONS, engine) as out:
            sources |= {name: sources[name] | scores for name, scores in references.score(generator, out).items()}
        files["predictions"] = storage.address(output / PREDICTIONS)
    return evaluation_result(sources, **files)


def _check_answers_apart(held_out: dict[str, Dataset]) -> None:
    """The model's answers are written by subject and id, so no two unanswered questions may share both."""
    seen: dict[tuple[str, str], str] = {}
    for name, rows in held_out.items():
        for question in rows.questions if isinstance(rows, Questions) and not rows.has_answers else ():
            if (key := (question.subject, question.id)) in seen:
                raise UserError(
                    f"{name}: the subject {brief(question.subject)} has a question {brief(question.id)} already, in "
                    f"{seen[key]}, and {_ANSWERS} has room for one. Give it another id, or evaluate it by itself."
                )
            seen[key] = name


def _with_reference(job: Job, engine: "InferenceEngine", held_out: dict[str, Dataset]) -> dict[str, Dataset]:
    @cache
    def load() -> ScoreRows:
        engine.load(job.open_reference().weights)
        return engine.row_scores

    reference = Reference(job.config, engine.world, job.recorded_run(), job.open, keeps=False)
    return {name: reference.attach(rows, load) for name, rows in held_out.items()}


def _written_once(path: Path, engine: "InferenceEngine") -> AbstractContextManager[IO[bytes]]:
    return storage.replacing(path) if engine.world.rank == 0 else open(os.devnull, "wb")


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
    said = new_conversation(system, tools)
    if not prompts:
        raise UserError("There is nothing to continue. Give at least one prompt.")
    model = job.open_newest()
    prompter = prompter_of(job, model, chat=chat)
    encoded = [prompter.encode(prompt, f"Prompt {number}", said) for number, prompt in enumerate(prompts, 1)]
    context = max(prompter.context(len(ids), f"Prompt {number}") for number, ids in enumerate(encoded, 1))
    outputs = prompter.outputs(engine_of(job, model).generator(1 if stream else len(prompts), context), encoded, stream)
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
    prompter = prompter_of(job, model, chat=True)
    room = model.architecture.context - job.config.generation.max_new_tokens
    context = prompter.context(max(min(job.config.data.seq_length, room), 1), "The shortest conversation")
    outputs = list(
        prompter.converse(
            engine_of(job, model).generator(1, context), new_conversation(system, tools), messages, stream
        )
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


def prompter_of(job: Job, model: OpenModel, *, chat: bool) -> Prompter:
    format_ = chat_format(job.chat_data(model.folder), model.tokenizer) if chat else None
    prompting = Prompting(model.tokenizer, format_, job.config.generation.stop_ids)
    return Prompter(job.config, model.architecture, prompting, model.folder)


def engine_of(job: Job, model: OpenModel, scored: Sequence[Dataset] = ()) -> "InferenceEngine":
    world = job.start()
    from mindllm.inference.engine import InferenceEngine

    config = with_mask_if_crowded(job.config, scored) if scored and world.chip else job.config
    return InferenceEngine(config, model.architecture, world, model.weights)
