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
from mindllm.checkpoint.export import as_llama, check_target, export_adapter, export_weights
from mindllm.errors import RunError, UserError
from mindllm.families.family import Format
from mindllm.planning.kernels import CPU_KERNELS, choose_kernels
from mindllm.rehearsal.processes import run_apart
from mindllm.result import Result
from mindllm.runtime.setup import start_cpu
from mindllm.spec.decoder import parameter_count
from mindllm.spec.execution import Execution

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
    weights, origin = stored if to == "peft" else checkpoint.for_inference(stored), storage.address(stored.folder)
    notes, fields = [], dict[str, object](out=str(out), weights=origin)
    with storage.new_folder(out, last="adapter_config.json" if to == "peft" else "config.json") as folder:
        check_target(folder)
        if stored.architecture.lora and to != "peft":
            fields["max_logit_difference"] = difference = check_merge(stored, weights)
            notes.append("The adapter is merged in.")
            if difference is not None:
                notes.append(f"On random tokens, merging moved no logit by more than {difference:.1e}.")
        if to == "mindir":
            fields["graph"] = storage.address(storage.local_path(out) / _export_graph(job, weights, folder).name)
            outcome = f"{fields['graph']}. Loaded again, it gives the same logits."
        else:
            _export_tensors(job, weights, to, folder)
            outcome = f"{out}. It reads back " + ("as the same adapter." if to == "peft" else "bit for bit.")
    if left_out := stored.architecture.training_only_layers:
        notes.append(f"{left_out.capitalize()} are left out.")
    return Result("\n".join([f"Exported {origin} to {outcome}", *notes]), **fields)


def _export_tensors(job: Job, weights: checkpoint.Weights, to: Format | Literal["llama", "peft"], out: Path) -> None:
    tokenizer = job.tokenizer_if_any(weights)
    if to == "peft":
        export_adapter(weights, tokenizer, out)
    elif to == "llama":
        export_weights(as_llama(weights), tokenizer, "hf", out)
    else:
        export_weights(weights, tokenizer, to, out)


def _export_graph(job: Job, weights: checkpoint.Weights, out: Path) -> Path:
    config, arch, world = job.config, job.architecture_of(weights), job.start()
    if world.size > 1:
        raise UserError("A MindIR file holds the graph of one device. Start this export without msrun.")
    from mindllm.inference.mindir import export_mindir

    run = Execution(precision=config.train.precision, seq_length=config.data.seq_length)
    run = replace(run, kernels=choose_kernels(run, arch, world.chip, config.ascend.fused))
    return export_mindir(arch, run, weights, out)


def check_merge(adapted: Weights, merged: Weights) -> float | None:
    """The largest difference on a row of random tokens, unless this host is too small to run the model."""
    needed, available = _BYTES_A_PARAMETER * parameter_count(adapted.architecture), psutil.virtual_memory().available
    if needed > available:
        message = "The merged logits are not checked: that takes %.3g GB of memory, and %.3g GB are free."
        logger.warning(message, needed / 1e9, available / 1e9)
        return None
    host.require_mindspore()
    tasks = {
        "Running the base with its adapter": partial(_logits, adapted, os.getcwd()),
        "Running the merged model": partial(_logits, merged, os.getcwd()),
    }
    with console.phase("Comparing the merged model with its base and adapter"):
        expected, actual = run_apart(tasks, at_once=1)
    difference = float(np.abs(actual - expected).max())
    if not difference <= _TOLERANCE * np.abs(expected).max():
        raise RunError(f"The merged model's logits differ from those of base and adapter by {difference:.3g}.")
    return difference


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
