"""Writing a trained model in the formats of other tools. A merged adapter must give the logits that it gave apart."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import psutil

from mindllm import checkpoint, console, host, storage
from mindllm.api.inference import inference_job
from mindllm.api.job import ConfigSource, Job
from mindllm.checkpoint import Weights
from mindllm.checkpoint.export import as_llama, check_target, export_adapter, export_weights, with_untrained_modules
from mindllm.checkpoint.transforms import fold_router_scale, in_stored_dtype, main_dtype, merged
from mindllm.data.chat import chat_format
from mindllm.errors import RunError, UserError
from mindllm.families import find_family, resolve_architecture
from mindllm.families.family import Format
from mindllm.formats.companions import Prompting
from mindllm.formats.weights import naming_for
from mindllm.planning.kernels import CPU_KERNELS, choose_kernels
from mindllm.rehearsal.processes import run_in_subprocesses
from mindllm.result import Result
from mindllm.runtime.setup import start_cpu
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import parameter_count
from mindllm.spec.execution import Execution
from mindllm.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_TARGETS = ("hf", "mindformers", "llama", "mindir", "peft")
_TOKENS = 16
_TOLERANCE = 1e-3  # of the largest logit
_BYTES_A_PARAMETER = 6  # fp32, and room for the tensors on their way in


def export(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    to: Format | Literal["llama", "mindir", "peft"],
    out: str | os.PathLike[str],
) -> Result:
    """Write the newest checkpoint, else `model.weights`, in another format. Then read it back and compare.

    An adapter is merged into its base, except for `peft`.
    """
    if to not in _TARGETS:
        raise UserError(f"There is no format {to!r}. Choose one of {', '.join(_TARGETS)}.")
    job = inference_job(config, overrides) if to == "mindir" else Job.load(config, overrides)
    stored = job.newest_weights()
    if job.config.lora and not stored.architecture.lora:
        cause = f"{job.config.output_dir} holds no checkpoint, so there is no adapter to export."
        raise UserError(
            job.origins.describe("output_dir", f"{cause} Check this path. For the base alone, add lora=null.")
        )
    tokenizer = None if to == "mindir" else job.tokenizer_if_any(stored)
    prompting = _prompting(job, tokenizer, stored.folder) if tokenizer else None
    keeps_mtp = to == "hf" and bool(naming_for(stored.architecture.bare(), "hf").mtp_copies)
    stored = with_untrained_modules(stored, job.config.model) if keeps_mtp else stored
    weights, origin = stored if to == "peft" else _merged(job, stored, keeps_mtp), storage.address(stored.folder)
    notes, fields = [], dict[str, object](out=str(out), weights=origin)
    with storage.new_folder(out, last="adapter_config.json" if to == "peft" else "config.json") as folder:
        check_target(folder)
        if stored.architecture.lora and to != "peft":
            rounded = weights if to == "mindir" else in_stored_dtype(weights, stored)
            difference, rounding = check_merge(replace(stored, architecture=_as_given(job, stored)), weights, rounded)
            fields |= {"max_logit_difference": difference, "max_rounding_difference": rounding}
            notes.append("The adapter is merged in.")
            if difference is not None:
                notes.append(f"On random tokens, merging moved no logit by more than {difference:.1e}.")
            if rounding:
                notes.append(
                    f"Rounding to the base's {main_dtype(stored).name} moved none by more than {rounding:.1e}."
                )
        if to == "mindir":
            fields["graph"] = storage.address(storage.local_path(out) / _export_graph(job, weights, folder).name)
            outcome = f"{fields['graph']}. Loaded again, it gives the same logits."
        else:
            _export_tensors(weights, stored, prompting, to, folder)
            outcome = f"{out}. It reads back " + ("as the same adapter." if to == "peft" else "bit for bit.")
    if job.config.data.train and not (checkpoint.recorded_run(stored.folder) or stored.architecture.lora):
        logger.warning("%s holds no checkpoint, so these are the weights before training.", job.config.output_dir)
    if not keeps_mtp and (left_out := stored.architecture.training_only_layers):
        notes.append(f"{left_out.capitalize()} are left out.")
    return Result("\n".join([f"Exported {origin} to {outcome}", *notes]), **fields)


def _as_given(job: Job, stored: Weights) -> Architecture:
    """With the keys of the `model` block, as `eval` builds it."""
    with job.origins.placing("model"):
        return resolve_architecture(job.config.model, stored=stored.architecture)


def _merged(job: Job, stored: Weights, keeps_mtp: bool) -> Weights:
    weights = merged(stored) if keeps_mtp else checkpoint.for_inference(stored)
    arch = replace(_as_given(job, stored), lora=None, mtp_depth=weights.architecture.mtp_depth)
    return replace(weights, architecture=arch)


def _prompting(job: Job, tokenizer: Tokenizer, folder: Path) -> Prompting:
    """A mere conversion gains no chat template."""
    data, chat = job.chat_data(folder), None
    if tokenizer.files and (tokenizer.chat_template or data.chat_format != "auto" or checkpoint.recorded_run(folder)):
        try:
            chat = chat_format(data, tokenizer)
        except UserError as error:
            logger.warning("The export may not stop where a turn ends. %s", error)
    return Prompting(tokenizer, chat, job.config.generation.stop_ids)


def _export_tensors(
    weights: Weights, stored: Weights, prompting: Prompting | None, to: Format | Literal["llama", "peft"], out: Path
) -> None:
    if to == "peft":
        export_adapter(weights, prompting, out)
    elif to == "llama":
        export_weights(in_stored_dtype(as_llama(weights), stored), prompting, "hf", out)
    else:
        arch, family = weights.architecture, find_family(weights.architecture.family)
        if arch.router_scale != 1 and "router_scale" not in family.from_hf(family.to_hf(arch)):
            weights = fold_router_scale(weights)
        export_weights(in_stored_dtype(weights, stored), prompting, to, out)


def _export_graph(job: Job, weights: checkpoint.Weights, out: Path) -> Path:
    config, arch, world = job.config, job.architecture_of(weights), job.start()
    if world.size > 1:
        raise UserError("A MindIR file holds the graph of one device. Start this export without msrun.")
    if arch.positions < min(config.data.seq_length, arch.context):
        raise UserError(f"Dynamic RoPE would count a MindIR row's padding. Set data.seq_length={arch.positions}.")
    from mindllm.inference.mindir import export_mindir

    run = Execution(precision=config.train.precision, seq_length=config.data.seq_length)
    run = replace(run, kernels=choose_kernels(run, arch, world.chip, config.ascend.fused))
    return export_mindir(arch, run, weights, out)


def check_merge(adapted: Weights, whole: Weights, rounded: Weights) -> tuple[float | None, float | None]:
    """How far merging, and then rounding, move the logits of random tokens, unless this host is too small to tell."""
    needed, available = _BYTES_A_PARAMETER * parameter_count(adapted.architecture), psutil.virtual_memory().available
    if needed > available:
        message = "The merged logits are not checked: that takes %.3g GB of memory, and %.3g GB are free."
        logger.warning(message, needed / 1e9, available / 1e9)
        return None, None
    host.require_mindspore()
    tasks = {
        "Running the base with its adapter": partial(_logits, adapted, os.getcwd()),
        "Running the merged model": partial(_logits, whole, os.getcwd()),
    }
    if rounded is not whole:
        tasks["Running the rounded model"] = partial(_logits, rounded, os.getcwd())
    with console.phase("Comparing the merged model with its base and adapter"):
        expected, actual, *others = run_in_subprocesses(tasks, at_once=1)
    difference = float(np.abs(actual - expected).max())
    if not difference <= _TOLERANCE * np.abs(expected).max():
        raise RunError(f"The merged model's logits differ from those of base and adapter by {difference:.3g}.")
    return difference, float(np.abs(others[0] - actual).max()) if others else 0.0


def _logits(weights: Weights, working_folder: str) -> np.ndarray:
    """In a process of its own, which leaves the caller's choice of device open. Paths may be relative."""
    from mindllm.inference.mindir import loaded_logits, random_row

    arch, scratch = replace(weights.architecture.bare(), lora=weights.architecture.lora), os.getcwd()
    run = Execution(kernels=CPU_KERNELS, seq_length=min(_TOKENS, arch.positions))
    start_cpu()
    os.chdir(working_folder)
    try:
        forward = loaded_logits(arch, run, weights)
    finally:
        os.chdir(scratch)
    return np.array(forward(random_row(arch, run.seq_length)).asnumpy())
