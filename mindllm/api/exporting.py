"""Writing a trained model in the formats of other tools."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from mindllm import checkpoint, storage
from mindllm.api.inference import inference_job
from mindllm.api.merge_check import check_merge
from mindllm.checkpoint.export import as_llama, check_target, export_adapter, export_weights
from mindllm.errors import UserError
from mindllm.families.family import Format
from mindllm.job import ConfigSource, Job
from mindllm.planning.kernels import choose_kernels
from mindllm.result import Result
from mindllm.spec.execution import Execution

_TARGETS = ("hf", "mindformers", "llama", "mindir", "peft")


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
