"""Open the .ckpt files of MindFormers and the Model Zoo, whole or as one folder a rank."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

from mindllm import storage
from mindllm.config.model import LoraConfig, ModelConfig
from mindllm.errors import UserError, brief, listed
from mindllm.families import find_family, resolve_architecture
from mindllm.formats.adapters import Adapter, logical_adapter, read_factors
from mindllm.formats.arrays import Array, DamagedFile, ShardedArray, tile_exactly
from mindllm.formats.ckpt import open_ckpt
from mindllm.formats.huggingface import CONFIG, RECORD, read_description
from mindllm.formats.strategy import TensorLayout, read_strategies
from mindllm.formats.weights import Weights, logical_arrays, naming_for
from mindllm.spec.architecture import Architecture

logger = logging.getLogger(__name__)

SUFFIX = ".ckpt"

_OPTIMIZER_STATE = re.compile(r"(adam_[mv]|moment[12]|exp_avg(_sq)?|accu_grads|fp32_params|fp32_parameters)\.")
_RANK_FOLDER = re.compile(r"(?:ckpt_)?rank_(\d+)")
_DELTA = re.compile(r"(.+)\.(?:mindpet|tk)_delta_(lora_[abAB])")


def holds_ckpt(folder: Path) -> bool:
    return bool(_rank_folders(folder) or _saves(folder))


def open_ckpt_weights(path: Path, model: ModelConfig) -> Weights:
    """`path` is a file, a folder that holds one, or a folder of rank folders."""
    folder, found = path if path.is_dir() else path.parent, _open_tensors(path, model.strategy)
    deltas, found = _deltas(found), {name: array for name, array in found.items() if not _DELTA.fullmatch(name)}
    if deltas and not found:
        raise UserError(f"model.weights: {path} holds only an adapter. Name it in lora.weights, and here its base.")
    if any(name.endswith((".w_qkv.weight", ".w_gate_hidden.weight")) for name in found):
        raise UserError(f"{path} was saved with qkv_concat, whose fused tensors are not read. Convert it without that.")
    arch = _architecture(path, folder / CONFIG, found, model)
    tensors = logical_arrays(found, naming_for(arch, "mindformers"), arch, path)
    return Weights(architecture=arch, folder=folder, tensors=tensors, deltas=deltas)


def open_deltas(path: Path, strategy: str | None) -> dict[str, Array]:
    """The LoRA tensors alone, whatever else the files hold."""
    return _deltas(_open_tensors(path, strategy))


def read_adapter(deltas: Mapping[str, Array], lora: LoraConfig, arch: Architecture, origin: Path) -> Adapter:
    """No file records alpha, so the `lora` block supplies it."""
    naming = naming_for(arch.bare(), "mindformers")
    factors = read_factors(deltas, (".lora_a", ".lora_b"), naming, arch, origin)
    if len(ranks := {len(a) for a, _ in factors.values()}) > 1:
        raise UserError(f"The adapters in {origin} have different ranks, {sorted(ranks)}, so their scales are unknown.")
    return logical_adapter(factors, lora.alpha / ranks.pop(), naming, arch)


def _deltas(found: Mapping[str, Array]) -> dict[str, Array]:
    matches = filter(None, map(_DELTA.fullmatch, found))
    return {f"{match[1]}.{match[2].lower()}": found[match[0]] for match in matches}


def _open_tensors(path: Path, strategy: str | None) -> dict[str, Array]:
    if strategy and path.is_file() and _RANK_FOLDER.fullmatch(path.absolute().parent.name):
        path, save = path.absolute().parents[1], _save_number(path)  # one rank's file stands for that save of all
        files = _files_of_save(_rank_folders(path), save)
    else:
        files = _newest_common_save(_rank_folders(path) or {0: path}) if path.is_dir() else {0: path}
    by_rank = {
        rank: {name: array for name, array in open_ckpt(file).items() if not _OPTIMIZER_STATE.match(name)}
        for rank, file in files.items()
    }
    strategies = _strategy_files(path, strategy) if path.is_dir() and _rank_folders(path) else []
    return by_rank[0] if list(by_rank) == [0] and not strategies else _merge(path, by_rank, strategies)


def _architecture(path: Path, config: Path, found: Mapping[str, Array], model: ModelConfig) -> Architecture:
    if config.is_file() and (model.family is None or RECORD in storage.read_json(config)):
        return read_description(config, model)
    if model.family is None:
        raise UserError(f"{path} does not record its architecture. Give model.family, and model.size or the shape.")
    smallest = find_family(model.family).smallest
    naming = naming_for(smallest, "mindformers")
    # The block may ask to grow the vocabulary or to fold the head, so those two keys do not describe the file.
    stored: dict[str, object] = {"head": None} if (smallest.head, model.head) == ("normalized", "plain") else {}
    if model.size is None or model.vocab is not None:
        tables = [array for name, array in found.items() if naming.bare(name) == naming.bare(naming.token_table)]
        stored["vocab"] = (tables and tables[0].shape[0]) or model.vocab or smallest.vocab
    return resolve_architecture(model.model_copy(update=stored)).bare()


def _rank_folders(folder: Path) -> dict[int, Path]:
    matches = ((_RANK_FOLDER.fullmatch(child.name), child) for child in folder.iterdir())
    return dict(sorted((int(match[1]), child) for match, child in matches if match and _saves(child)))


def _saves(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob(f"[!.]*{SUFFIX}") if "strategy" not in path.name)


def _save_number(path: Path) -> tuple[int, ...]:
    """Files end in `-{epoch}_{step}`. The numbers decide, because names and times both mislead."""
    numbered = re.search(r"-(\d+)_(\d+)$", path.stem)
    return tuple(map(int, numbered.groups())) if numbered else ()


def _numbered_saves(folders: Mapping[int, Path]) -> dict[int, dict[tuple[int, ...], Path]]:
    saves: dict[int, dict[tuple[int, ...], Path]] = {rank: {} for rank in folders}
    for rank, folder in folders.items():
        for path in _saves(folder):
            other = saves[rank].setdefault(_save_number(path), path)
            if other != path:
                raise UserError(f"{folder} holds both {other.name} and {path.name}. Name one, or move the other away.")
    return saves


def _files_of_save(folders: Mapping[int, Path], number: tuple[int, ...]) -> dict[int, Path]:
    saves = _numbered_saves(folders)
    if lacking := [folders[rank] for rank in saves if number not in saves[rank]]:
        raise DamagedFile(f"The save that model.weights names is missing from {listed(lacking)}. Name another.")
    return {rank: files[number] for rank, files in saves.items()}


def _newest_common_save(folders: Mapping[int, Path]) -> dict[int, Path]:
    saves = _numbered_saves(folders)
    common = set.intersection(*map(set, saves.values()))
    if not common:
        newest = listed([str(files[max(files)]) for files in saves.values()])
        raise DamagedFile(f"No step was saved by every rank. The newest files are {newest}.")
    chosen = {rank: files[max(common)] for rank, files in saves.items()}
    if behind := [rank for rank, files in saves.items() if max(files) < max(map(max, saves.values()))]:
        logger.warning("The newest save is missing on rank %s, so an earlier one is used.", listed(behind))
    if any(len(files) > 1 for files in saves.values()):
        logger.info("Using %s, the newest complete save.", next(iter(chosen.values())).name)
    return chosen


def _strategy_files(folder: Path, named: str | None) -> list[Path]:
    if named is not None:
        path = storage.local_path(named)
        storage.pull(path)
        if not (files := [path] if path.is_file() else sorted(path.glob(f"[!.]*{SUFFIX}"))):
            raise UserError(f"model.strategy: {path} is neither a strategy file nor a folder that holds some.")
        return files
    for home in (folder, folder.absolute().parent):
        if files := sorted(home.glob(f"*strategy*{SUFFIX}")) or sorted(home.glob(f"strategy/*{SUFFIX}")):
            return files
    return []


def _merge(folder: Path, by_rank: Mapping[int, Mapping[str, Array]], strategies: list[Path]) -> dict[str, Array]:
    if not strategies:
        raise UserError(
            f"{folder} holds one .ckpt a rank, but no strategy file says how they were cut. Name that run's strategy/ "
            "folder in model.strategy. If each rank holds whole weights, name one rank's file instead."
        )
    layouts = read_strategies(strategies)
    stage_size = max(len(layout.ranks) for layout in layouts.values())
    merged = {}
    for name in dict.fromkeys(name for arrays in by_rank.values() for name in arrays):
        slices = {rank: arrays[name] for rank, arrays in by_rank.items() if name in arrays}
        if name in layouts:
            merged[name] = _place(folder, name, layouts[name], slices)
        elif max(by_rank) < stage_size:
            merged[name] = slices[min(slices)]  # whole, or else it will be reported as misshapen
        else:  # a stage may save untrained copies of other stages' tensors, so any guess could be wrong
            raise UserError(f"No strategy file of {folder} places {brief(name)}. Add those of every pipeline stage.")
    return merged


def _place(folder: Path, name: str, layout: TensorLayout, slices: Mapping[int, Array]) -> Array:
    held = {rank: slices[rank] for rank in layout.ranks if rank in slices}
    forms = {(array.shape, array.dtype) for array in held.values()}
    if len(forms) > 1 or any(len(shape) != len(layout.splits) for shape, _ in forms):
        raise UserError(
            f"The slices of {brief(name)} in {folder} do not fit the strategy file. Is it that of the same run?"
        )
    tiles = {}
    for rank, array in held.items():
        region = layout.region(rank, array.shape)
        tiles[tuple(axis.start for axis in region)] = (region, array)  # replicas fall together
    shape = layout.whole_shape(held[min(held)].shape) if held else ()
    if not held or not tile_exactly([region for region, _ in tiles.values()], shape):
        absent = listed([rank for rank in layout.ranks if rank not in held])
        raise DamagedFile(
            f"{folder} lacks the slice of {brief(name)} {f'from rank {absent}' if absent else 'in part'}. "
            "Copy every rank's folder, and the strategy file of the same run."
        )
    return ShardedArray(shape, list(tiles.values()))
