"""Write weights in another tool's format, one tensor at a time, then read them back and compare."""

import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mindllm import console, storage
from mindllm.checkpoint.native import saved_tensors
from mindllm.checkpoint.resolve import open_weights
from mindllm.checkpoint.transforms import adapt, adapted_linears
from mindllm.config.model import ModelConfig
from mindllm.data.chat.template import TemplateChat
from mindllm.errors import RunError, UserError, listed
from mindllm.families.family import Format
from mindllm.families.naming import StoredTensor
from mindllm.formats import peft
from mindllm.formats.arrays import Array, Layout, Shape, row_blocks, whole
from mindllm.formats.ckpt import write_ckpt
from mindllm.formats.huggingface import (
    CONFIG,
    GENERATION,
    INDEX_SUFFIX,
    SAFETENSORS,
    describe,
    exported_files,
    is_displaced,
    source_files,
)
from mindllm.formats.safetensors import write_safetensors
from mindllm.formats.weights import Weights, naming_for
from mindllm.spec.architecture import NOT_EXPORTED
from mindllm.spec.params import WEIGHTS
from mindllm.tokenizers import Tokenizer

logger = logging.getLogger(__name__)


SHARD_BYTES = 5 * 10**9
# Of the source's config.json. The last is transformers 5's name for `rope_theta` and `rope_scaling`, and would win.
_OUTDATED = ("_name_or_path", "transformers_version", "rope_parameters")
_END = "eos_token_id"


def export_weights(weights: Weights, tokenizer: Tokenizer | None, to: Format, out: Path) -> None:
    """For weights as `for_inference` gives them, each in its stored type. `out` is left empty on any failure."""
    tensors = naming_for(weights.architecture, to).stored_tensors(weights.architecture)
    layout = {name: (stored.shape, _dtype(weights, stored)) for name, stored in tensors.items()}
    files = exported_files(weights.folder, tokenizer)
    config = _config(weights, tokenizer, layout, storage.parse_json(files.pop(CONFIG, b"{}")))
    if tokenizer and GENERATION in files:
        files[GENERATION] = with_ends(files[GENERATION], config)
    with filling(out, _bytes(layout)):
        with console.phase(f"Writing {out}"):
            _WRITERS[to](out, layout, (_values(weights, stored, layout[name][1]) for name, stored in tensors.items()))
            storage.write_files(out, files)
            storage.write_json(out / CONFIG, config)  # last, as nothing loads the folder without it
        with console.phase("Reading the export back"):
            _compare(weights, out)
    if to == "hf" and config["model_type"] == "baichuan" and "auto_map" not in config:
        logger.info("transformers has no Baichuan of its own, and these weights came with no modelling code for it.")


def export_adapter(weights: Weights, tokenizer: Tokenizer | None, out: Path) -> None:
    """As a PEFT folder, which is read back and must change each layer as the adapter does."""
    arch, linears = weights.architecture, adapted_linears(weights)
    if arch.lora is None or weights.base is None:
        raise UserError(f"{weights.folder} holds no adapter. Train with a `lora` block, or use --to hf.")
    fp32_bytes = 4 * sum(spec.size for spec in saved_tensors(arch).values())
    with filling(out, 3 * fp32_bytes):  # at worst, fusing triples an adapter
        storage.write_files(out, tokenizer.exported_files() if tokenizer else {})
        peft.write_adapter(weights, arch.lora, weights.base, out)
        lora, copy = peft.read_adapter(out, arch)
        for linear in linears:
            ours, theirs = arch.lora.scale * _response(weights.tensors, linear), lora.scale * _response(copy, linear)
            if not np.allclose(ours, theirs, rtol=1e-6, atol=1e-12):
                raise RunError(f"The export does not read back as it was written: {linear} differs.")


def as_llama(weights: Weights) -> Weights:
    """The same model under Llama's names, with a normalised head folded in."""
    if (arch := weights.architecture).position_scheme != "rope":
        raise UserError(f"Llama has RoPE, and this {arch.family} has {arch.position_scheme} positions. Use --to hf.")
    folded = adapt(weights, ModelConfig(head="plain"))
    return replace(folded, architecture=replace(folded.architecture, family="llama"))


@contextmanager
def filling(out: Path, needed: int) -> Iterator[None]:
    """Checks that `out` is empty and has room for `needed` bytes, and empties it again if the block fails."""
    check_target(out, needed)
    try:
        yield
    except BaseException as error:
        with suppress(OSError):
            for path in out.iterdir():
                storage.remove(path)
        if isinstance(error, OSError):
            raise RunError(f"Writing {out} failed: {error.strerror or error}.") from error
        raise


def _response(tensors: Mapping[str, Array], linear: str) -> np.ndarray:
    """What an unscaled adapter makes of one random input."""
    a, b = (x.read(whole(x.shape)) for x in (tensors[f"{linear}.lora_a"], tensors[f"{linear}.lora_b"]))
    return b @ (a @ np.random.default_rng(0).standard_normal(a.shape[1]))


def _dtype(weights: Weights, stored: StoredTensor) -> np.dtype:
    dtypes = {weights.tensors[part.name].dtype for part in stored.parts}
    return dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)


def _values(weights: Weights, stored: StoredTensor, dtype: np.dtype) -> np.ndarray:
    parts = [np.empty(part.shape, dtype) for part in stored.parts]
    for part, values in zip(stored.parts, parts, strict=True):
        for block in row_blocks(part.shape):
            values[block] = weights.tensors[part.name].read(block)
    return stored.join(parts)


def _bytes(layout: Layout) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())


def _config(weights: Weights, tokenizer: Tokenizer | None, layout: Layout, source: dict[str, Any]) -> dict[str, Any]:
    """The source's config.json, which may name its modelling code, under what is true now."""
    config = describe(weights.architecture)
    if source.get("model_type") == config["model_type"]:
        config = {key: source[key] for key in source if key not in _OUTDATED} | config
    dtype = max((dtype for _, dtype in layout.values()), key=lambda dtype: dtype.itemsize)
    config |= {"dtype": dtype.name, "torch_dtype": dtype.name}  # the second is transformers 4's name
    if tokenizer:
        displaced = is_displaced(source_files(weights.folder, None), tokenizer)
        config |= token_settings(source, tokenizer, displaced=displaced)
    return config


def check_target(out: Path, needed: int = 0) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is not an empty folder, and an export overwrites nothing. Choose another --out.")
    if (free := storage.free_bytes(out)) < needed:
        raise UserError(f"The export needs {needed / 1e9:.3g} GB, and {out} has {free / 1e9:.3g} GB free.")


def _write_huggingface(out: Path, layout: Layout, values: Iterator[np.ndarray]) -> None:
    shards: list[dict[str, tuple[Shape, np.dtype]]] = [{}]
    for name, entry in layout.items():
        if shards[-1] and _bytes(shards[-1] | {name: entry}) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = entry
    if len(shards) == 1:
        write_safetensors(out / SAFETENSORS, layout, values)
        return
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(out / file, shard, values)
        files |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": _bytes(layout)}, "weight_map": files}
    storage.write_json(out / (SAFETENSORS + INDEX_SUFFIX), index)


def _write_mindformers(out: Path, layout: Layout, values: Iterator[np.ndarray]) -> None:
    write_ckpt(out / "model.ckpt", layout, values)


_WRITERS: dict[Format, Callable[[Path, Layout, Iterator[np.ndarray]], None]] = {
    "hf": _write_huggingface,
    "mindformers": _write_mindformers,
}


def _compare(weights: Weights, out: Path) -> None:
    arch, copy = weights.architecture, open_weights(str(out.absolute()), ModelConfig())
    if replace(copy.architecture, **{key: getattr(arch, key) for key in NOT_EXPORTED}) != arch:
        raise RunError(f"The export reads back as {copy.architecture}, not as {arch}.")

    def differs(name: str, shape: Shape) -> bool:
        pairs = ((weights.read(WEIGHTS, name, block), copy.read(WEIGHTS, name, block)) for block in row_blocks(shape))
        return not all(np.array_equal(ours.view(np.uint32), theirs.view(np.uint32)) for ours, theirs in pairs)

    if wrong := [name for name, array in weights.tensors.items() if differs(name, array.shape)]:
        raise RunError(f"The export does not read back as it was written. These differ: {listed(wrong)}.")


def token_settings(source: dict[str, Any], tokenizer: Tokenizer, *, displaced: bool) -> dict[str, Any]:
    """For config.json. The source's ids stay, unless they are those of a `displaced` tokenizer."""
    ends = [*([] if displaced else _ends(source)), tokenizer.end_id, *_turn_ends(tokenizer)]
    settings = {"bos_token_id": tokenizer.start_id, _END: _spelled(ends)}
    if displaced and source.get("pad_token_id") is not None:
        settings["pad_token_id"] = tokenizer.pad_id
    return settings


def with_ends(generation: bytes, config: dict[str, Any]) -> bytes:
    """A generation_config.json that also stops where `config` does. If there is one, transformers reads it alone."""
    try:
        settings = storage.parse_json(generation)
    except ValueError:
        return generation
    if set(_ends(config)) <= set(_ends(settings)):
        return generation
    settings[_END] = _spelled([*_ends(settings), *_ends(config)])
    return f"{json.dumps(settings, indent=2, ensure_ascii=False)}\n".encode()


def _turn_ends(tokenizer: Tokenizer) -> list[int]:
    """Training ends a reply as the chat template does, which need not be with the tokenizer's end token."""
    try:
        return sorted(TemplateChat(tokenizer).stop_ids) if tokenizer.chat_template else []
    except UserError:
        logger.warning("mindllm cannot use the chat template, so %s may lack the token that ends a turn.", _END)
        return []


def _ends(settings: dict[str, Any]) -> list[int]:
    value = settings.get(_END)
    return [id_ for id_ in (value if isinstance(value, list) else [value]) if isinstance(id_, int)]


def _spelled(ids: list[int]) -> int | list[int]:
    distinct = list(dict.fromkeys(ids))
    return distinct if len(distinct) > 1 else distinct[0]
