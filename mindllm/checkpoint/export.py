"""Write weights in another tool's format, one tensor at a time, then read them back and compare."""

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
from mindllm.checkpoint.resolve import open_weights, recorded_run, stored_architecture
from mindllm.checkpoint.transforms import adapt, adapted_linears, main_dtype
from mindllm.config.model import ModelConfig
from mindllm.errors import RunError, UserError, listed
from mindllm.families import find_family
from mindllm.families.family import Format
from mindllm.families.naming import StoredTensor
from mindllm.formats import peft
from mindllm.formats.arrays import Array, Layout, Shape, row_blocks, whole
from mindllm.formats.ckpt import write_ckpt
from mindllm.formats.companions import (
    Prompting,
    check_prompting,
    exported_files,
    source_files,
    source_stop_ids,
    tokenizer_files,
)
from mindllm.formats.huggingface import (
    CONFIG,
    INDEX_SUFFIX,
    SAFETENSORS,
    describe,
)
from mindllm.formats.safetensors import write_safetensors
from mindllm.formats.weights import Weights, naming_for
from mindllm.spec.architecture import NOT_EXPORTED
from mindllm.spec.decoder import decoder_spec, logical_tensors
from mindllm.spec.params import Region

logger = logging.getLogger(__name__)


SHARD_BYTES = 5 * 10**9
# Of the source's config.json. Those of the second line are transformers 5's forms of keys that we write, and would win.
_OUTDATED = {"_name_or_path", "transformers_version", "quantization_config"}
_OUTDATED |= {"rope_parameters", "layer_types", "num_mtp_layers", "num_local_experts"}
_POSITIONS = ("max_sequence_length", "model_max_length", "n_ctx", "seq_length")  # which vLLM reads too


def export_weights(weights: Weights, prompting: Prompting | None, to: Format, out: Path) -> None:
    """For weights with no adapter, each in its stored type. `out` is left empty on any failure."""
    naming = naming_for(weights.architecture, to)
    tensors = naming.stored_tensors(weights.architecture)
    tensors |= {copy: tensors[table] for copy, table in naming.copies(weights.architecture).items() if table in tensors}
    layout = {name: (stored.shape, _dtype(weights, stored)) for name, stored in tensors.items()}
    files, token_ids = exported_files(weights.folder, prompting)
    config = _config(weights, storage.parse_json(files.pop(CONFIG, b"{}"))) | token_ids
    with filling(out, _bytes(layout)):
        with console.phase(f"Writing {out}"):
            _WRITERS[to](out, layout, (_values(weights, stored, layout[name][1]) for name, stored in tensors.items()))
            storage.write_files(out, files)
            storage.write_json(out / CONFIG, config)  # last, as nothing loads the folder without it
        with console.phase("Reading the export back"):
            _compare(weights, out)
            if prompting and token_ids:
                check_prompting(out, prompting, weights.architecture.family, prompting.all_stop_ids(weights.folder))
    if to == "hf" and config["model_type"] == "baichuan" and "auto_map" not in config:
        logger.info("transformers has no Baichuan of its own, and these weights came with no modelling code for it.")
    if (
        to == "hf"
        and config["model_type"].startswith("qwen")
        and "tokenizer.model" in files
        and "tokenizer.json" not in files
    ):
        logger.warning("AutoTokenizer takes any Qwen's tokenizer for Qwen's own. Load this one with LlamaTokenizer.")


def export_adapter(weights: Weights, prompting: Prompting | None, out: Path) -> None:
    """As a PEFT folder, which is read back and must change each layer as the adapter does."""
    arch, linears = weights.architecture, adapted_linears(weights, weights.architecture.bare())
    if arch.lora is None or weights.base is None:
        raise UserError(f"{weights.folder} holds no adapter. Train with a `lora` block, or use --to hf.")
    fp32_bytes = 4 * sum(spec.size for spec in saved_tensors(arch).values())
    with filling(out, 3 * fp32_bytes):  # at worst, fusing triples an adapter
        storage.write_files(out, tokenizer_files(prompting) if prompting else {})
        peft.write_adapter(weights, arch.lora, weights.base, out)
        lora, copy = peft.read_adapter(out, arch.bare())
        for name in decoder_spec(arch).modules_to_save:
            if name not in copy or _differ(weights.tensors[name], copy[name]):
                raise RunError(f"The export does not read back as it was written: {name} differs.")
        for linear in linears:
            ours, theirs = arch.lora.scale * _response(weights.tensors, linear), lora.scale * _response(copy, linear)
            if not np.allclose(ours, theirs, rtol=1e-6, atol=1e-12):
                raise RunError(f"The export does not read back as it was written: {linear} differs.")
    if prompting and prompting.chat:
        base = source_stop_ids(weights.folder, prompting.tokenizer) or [prompting.tokenizer.end_id]
        if (stop_ids := prompting.all_stop_ids(weights.folder)) != list(dict.fromkeys(base)):
            logger.warning(
                "PEFT stops where the base does, which is not enough. Pass eos_token_id=%s to generate().", stop_ids
            )


def with_untrained_modules(weights: Weights, model: ModelConfig) -> Weights:
    """A run that left out the modules of multi-token prediction gets those of the weights that it began with."""
    arch, run = weights.architecture, recorded_run(weights.folder)
    source = storage.parse_json(source_files(weights.folder, None).get(CONFIG, b"{}"))
    if not (run and source and find_family(arch.family).from_hf(source)["mtp_depth"] > arch.mtp_depth):
        return weights
    causes = []
    for name in filter(None, (run.get("settings", {}).get("model.weights"), model.weights)):
        try:
            if stored_architecture(name, model) is None:  # An export starts no download for this.
                raise UserError(f"{name} is not on this machine.")
            start = open_weights(name, model)
        except UserError as error:
            causes.append(str(error))
            continue
        deeper = replace(arch, mtp_depth=max(arch.mtp_depth, start.architecture.mtp_depth))
        wanted, found = (logical_tensors(replace(it, lora=None)) for it in (deeper, start.architecture))
        if deeper != arch and all(found.get(key) == wanted[key] for key in wanted if key.startswith("mtp.")):
            logger.info("The run left out multi-token prediction, so the export has the module of %s.", name)
            return replace(weights, architecture=deeper, tensors={**start.tensors, **weights.tensors})
    if causes:
        logger.warning("The export lacks the module of multi-token prediction that the run left out. %s", causes[0])
    return weights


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
            if not np.isfinite(values[block]).all():
                raise RunError(
                    f"{part.name} in {weights.folder} is not finite. These weights have diverged or are damaged."
                )
    return stored.join(parts)


def _bytes(layout: Layout) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())


def _config(weights: Weights, source: dict[str, Any]) -> dict[str, Any]:
    """The source's config.json, which may name its modelling code, under what is true now."""
    config = describe(weights.architecture)
    if source.get("model_type") == config["model_type"]:
        config = {key: source[key] for key in source if key not in _OUTDATED} | config
    config |= {key: weights.architecture.positions for key in _POSITIONS if key in config}
    dtype = main_dtype(weights).name
    return config | {"dtype": dtype, "torch_dtype": dtype}  # the second is transformers 4's name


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

    if wrong := [name for name, array in weights.tensors.items() if _differ(array, copy.tensors[name])]:
        raise RunError(f"The export does not read back as it was written. These differ: {listed(wrong)}.")


def _differ(ours: Array, theirs: Array) -> bool:
    def bits(array: Array, block: Region) -> np.ndarray:
        return np.ascontiguousarray(array.read(block), np.float32).view(np.uint32)

    return not all(np.array_equal(bits(ours, block), bits(theirs, block)) for block in row_blocks(ours.shape))
