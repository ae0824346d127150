"""A rehearsal's second stage: `mindllm launch` on virtual cards, twice, held to `mindllm train` on the CPU.

The job has the user's settings, on weights, a tokenizer and text of our making.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tokenizers

from mindllm import checkpoint, console, host, virtual
from mindllm.checkpoint.native import saved_tensors
from mindllm.config import Config, dump_config
from mindllm.errors import RunError, counted
from mindllm.formats.arrays import whole
from mindllm.planning.chips import find_chip
from mindllm.rehearsal.comparison import BOUNDS, TOLERANCE, for_comparison, relative_difference, tensor_errors
from mindllm.rehearsal.processes import child_environment
from mindllm.rehearsal.shrink import describe
from mindllm.spec.architecture import TRAINING_OPTIONS, Architecture
from mindllm.spec.decoder import logical_tensors
from mindllm.spec.params import FIRST_MOMENT, WEIGHTS, TensorSlice, TensorSource

_BYTES_A_RANK = 2**30
_RANKS_A_CORE = 4
_LOG_LINES = 25
_FIGURES = {"loss": "loss", "grad_norm": "gradient norm", "eval_loss": "held-out loss"}
SAVED_STEPS = (3, 6)  # The first launch ends at the first, and the second resumes there.
_END = "</s>"
_MOST_WORDS = 64
_DATA_KEYS = {"seq_length", "packing", "reset_position_ids", "reset_attention_mask", "loss_average", "mask"}
_ASCEND_KEYS = {"fused", "mc2", "sink", "deterministic"}


@dataclass
class Launches:
    layout: str
    ranks: int
    precision: str
    failure: str | None = None
    largest: dict[str, float] = field(default_factory=dict)  # relative difference from the CPU, of each kind

    @property
    def bounds(self) -> tuple[float, float]:
        """On the figures, and on each tensor's gradient and update."""
        figures, tensors = BOUNDS[self.precision]
        return TOLERANCE if self.precision == "fp32" else figures, tensors

    def note(self, kind: str, difference: float, where: str) -> None:
        self.largest[kind] = max(self.largest.get(kind, 0.0), difference)
        bound = self.bounds[kind == "tensor"]
        if not (self.failure or difference <= bound):
            self.failure = f"{where} differs from the CPU's by {difference:.2g} (the bound is {bound:g})"

    def summary(self) -> str:
        largest = ", ".join(f"{kind} {value:.1e}" for kind, value in self.largest.items())
        return (
            f"On {counted(self.ranks, 'virtual card')} ({self.layout}), `launch` followed the CPU in {self.precision} "
            f"through {SAVED_STEPS[-1]} steps of warm-up, evaluations, a save and a resume.\n"
            "Largest relative differences (the bounds are {:g}, and {:g} for a tensor): ".format(*self.bounds)
            + f"{largest}."
        )


def most_ranks() -> int:
    """How many ranks this host can run at once, with the scheduler and the launcher beside them."""
    by_memory = psutil.virtual_memory().available // _BYTES_A_RANK - 2
    return max(min(by_memory, max(8, _RANKS_A_CORE * (os.cpu_count() or 1))), 1)


def launch_and_compare(config: Config, arch: Architecture) -> Launches:
    result = Launches(describe(config.parallel), config.parallel.cards, config.train.precision)
    with tempfile.TemporaryDirectory(prefix="mindllm-") as scratch:
        folder = Path(scratch)
        job = write_sample_job(config, arch, folder)
        (folder / "job.yaml").write_text(dump_config(job), "utf-8")
        try:
            _run_all(job, folder)
        except RunError as error:
            result.failure = str(error)
            return result
        _compare(folder / "cards", folder / "cpu", checkpoint.InitialWeights(arch, job.seed), result)
    return result


def _run_all(job: Config, folder: Path) -> None:
    with console.phase("Training on one CPU device"):
        on_cpu = ["train", "device=cpu", "train.precision=fp32", "parallel.dp=1", "parallel.mp=1", "parallel.pp=1"]
        on_cpu += ["parallel.cp=1", "parallel.ep=1", "parallel.interleave=1", "parallel.stage_layers=null"]
        _mindllm(folder, [*on_cpu, "output_dir=cpu"], {})
    # MindSpore's runtime keeps parameters in one of two ways, by the size of the host. Each launch takes one.
    for steps, verb, mode in zip(SAVED_STEPS, ("Launching", "Resuming"), ("false", "true"), strict=True):
        master = ["--master-addr=127.0.0.1", f"--master-port={host.free_port()}"]
        cards = virtual.environment(find_chip(job.chip), job.parallel.cards)
        cards["MS_DEV_RUNTIME_CONF"] = f"input_optimize:{mode}"
        with console.phase(f"{verb} on {counted(job.parallel.cards, 'virtual card')}"):
            _mindllm(folder, ["launch", *master, "device=ascend", f"train.steps={steps}", "output_dir=cards"], cards)


def _mindllm(folder: Path, arguments: list[str], variables: Mapping[str, str]) -> None:
    command = [sys.executable, "-m", "mindllm", *arguments, "--config=job.yaml"]
    done = subprocess.run(command, cwd=folder, env=child_environment(variables), capture_output=True)
    if done.returncode:
        log = done.stderr.decode(errors="replace")
        # What the card refused comes long before the end, where MindSpore has only its own call stack.
        refusal = log.partition("virtual card: ")[2].splitlines()[:1]
        lines = [*refusal, *log.rpartition("\nerror: ")[2].splitlines()[-_LOG_LINES:]]
        raise RunError("\n  ".join([f"`mindllm {arguments[0]}` exited with code {done.returncode}:", *lines]))


def _compare(cards: Path, cpu: Path, start: TensorSource, result: Launches) -> None:
    for ours, theirs in zip(_metrics(cards), _metrics(cpu), strict=True):
        for key in (key for key in _FIGURES if key in theirs):
            value = math.inf if ours.get(key) is None else ours[key]
            where = f"at step {ours['step']}, the {_FIGURES[key]}"
            result.note(_FIGURES[key], relative_difference(value, theirs[key]), where)
    for step in SAVED_STEPS:
        found, expected = (_pieces(checkpoint.history.step_folder(run, step)) for run in (cards, cpu))
        for name, difference in tensor_errors(found, expected, start, result.precision).items():
            result.note("tensor", difference, f"in the checkpoint of step {step}, the {name}")


def _metrics(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / checkpoint.history.METRICS).read_bytes().splitlines()]


def _pieces(folder: Path) -> list[TensorSlice]:
    saved = checkpoint.open_checkpoint(folder)
    trained = {name: array.shape for (kind, name), array in saved.moments.items() if kind == FIRST_MOMENT}
    buffers = {name: it.shape for name, it in saved_tensors(saved.architecture).items() if it.role == "buffer"}
    return [*whole_pieces(saved, trained | buffers, WEIGHTS), *whole_pieces(saved, trained, FIRST_MOMENT)]


def write_sample_job(config: Config, arch: Architecture, folder: Path) -> Config:
    """Every step is in the warm-up and the loss scale keeps growing, so a card that ignores either is caught."""
    config, words = for_comparison(config), [f"w{n}" for n in range(min(arch.vocab, _MOST_WORDS) - 1)]
    _write_weights(replace(arch, lora=None), config.seed, folder / "weights")
    _write_tokenizer(words, folder)
    random, steps = np.random.default_rng(config.seed), SAVED_STEPS[-1]
    for name, rows in (("train", steps * config.train.global_batch), ("eval", config.train.global_batch)):
        lengths = random.integers(config.data.seq_length // 3 + 1, config.data.seq_length + 1, rows)
        lines = (json.dumps(_record(config, list(random.choice(words, length)))) + "\n" for length in lengths)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    sources = {name: str(folder / f"{name}.jsonl") for name in ("train", "eval")}
    return Config.model_validate(
        {
            "seed": config.seed,
            "chip": config.chip,
            "model": {"weights": str(folder / "weights"), **{key: getattr(arch, key) for key in TRAINING_OPTIONS}},
            "lora": arch.lora and dict(arch.lora),
            "dpo": config.dpo,
            "tokenizer": {"path": str(folder / "tokenizer.json")},
            "data": config.data.model_dump(include=_DATA_KEYS) | sources | {"chat_format": "none"},
            "train": config.train.model_dump(include={"global_batch", "precision", "freeze"})
            | {"micro_batch": config.micro_batch, "steps": steps, "eval_every": SAVED_STEPS[0]}
            | {"loss_scale": {"initial": 64, "window": 2}},
            "optimizer": config.optimizer.model_dump(include={"betas", "eps", "weight_decay", "bias_correction"})
            | {"clip_norm": config.optimizer.clip_norm, "lr": 1e-3 * steps, "warmup_steps": steps},
            "parallel": config.parallel,
            "ascend": config.ascend.model_dump(include=_ASCEND_KEYS) | {"collective_timeout": 900},
            "checkpoint": {"every": SAVED_STEPS[0]},
        }
    )


def _record(config: Config, words: list[str]) -> dict[str, str]:
    if not config.dpo:
        return {"text": " ".join(words)}
    third = len(words) // 3
    return {"prompt": words[0], "chosen": " ".join(words[1 : third + 1]), "rejected": " ".join(words[-third - 1 :])}


def whole_pieces(source: TensorSource, shapes: dict[str, tuple[int, ...]], kind: str) -> list[TensorSlice]:
    return [
        TensorSlice(kind, name, whole(shape), source.read(kind, name, whole(shape))) for name, shape in shapes.items()
    ]


def _write_weights(arch: Architecture, seed: int, folder: Path) -> None:
    folder.mkdir()
    shapes = {name: spec.shape for name, spec in logical_tensors(arch).items()}
    checkpoint.write_part(folder, 0, whole_pieces(checkpoint.InitialWeights(arch, seed), shapes, WEIGHTS))
    checkpoint.write_manifest(folder, 1, arch, {}, step=0)


def _write_tokenizer(words: list[str], folder: Path) -> None:
    ids = {word: number for number, word in enumerate([_END, *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, _END))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END}))
