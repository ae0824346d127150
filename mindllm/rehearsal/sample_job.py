"""A job that a rehearsal can really launch: the user's settings, on weights, a tokenizer and text of our making."""

import json
from pathlib import Path

import numpy as np
import tokenizers

from mindllm import checkpoint
from mindllm.config.schema import Config
from mindllm.formats.arrays import whole
from mindllm.rehearsal.reference import for_comparison
from mindllm.spec.architecture import TRAINING_OPTIONS, Architecture
from mindllm.spec.decoder import logical_tensors
from mindllm.spec.params import WEIGHTS, TensorSlice, TensorSource

SAVED_STEPS = (3, 6)  # The first launch ends at the first, and the second resumes there.

_END = "</s>"
_MOST_WORDS = 64
_DATA_KEYS = {"seq_length", "packing", "reset_position_ids", "reset_attention_mask", "loss_average", "mask"}
_ASCEND_KEYS = {"fused", "sink", "deterministic"}


def write_sample_job(config: Config, arch: Architecture, folder: Path) -> Config:
    """Every step is in the warm-up and the loss scale keeps growing, so a card that ignores either is caught."""
    config, words = for_comparison(config), [f"w{n}" for n in range(min(arch.vocab, _MOST_WORDS) - 1)]
    _write_weights(arch.bare(), config.seed, folder / "weights")
    _write_tokenizer(words, folder)
    random, steps = np.random.default_rng(config.seed), SAVED_STEPS[-1]
    for name, rows in (("train", steps * config.train.global_batch), ("eval", config.train.global_batch)):
        lengths = random.integers(config.data.seq_length // 3 + 1, config.data.seq_length + 1, rows)
        lines = (json.dumps({"text": " ".join(random.choice(words, length))}) + "\n" for length in lengths)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    sources = {name: str(folder / f"{name}.jsonl") for name in ("train", "eval")}
    return Config.model_validate(
        {
            "seed": config.seed,
            "chip": config.chip,
            "model": {"weights": str(folder / "weights"), **{key: getattr(arch, key) for key in TRAINING_OPTIONS}},
            "lora": arch.lora and dict(arch.lora),
            "tokenizer": {"path": str(folder / "tokenizer.json")},
            "data": config.data.model_dump(include=_DATA_KEYS) | sources,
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
