"""The Model Zoo's CPM file, with a block for each of its scripts and clusters: its keys, and their translation."""

import json
import os
import re
from pathlib import Path
from typing import Literal

from mindllm import storage
from mindllm.checkpoint import history, open_checkpoint
from mindllm.compat.recipe import Recipe, Table, ignored, read, refused, set_shape
from mindllm.config.section import Count, NonNegative, PathName, Positive

Mode = Literal["train", "finetune", "zero_shot", "dev", "test", "export"]

SINGLE, MULTI = "config_train_single_machine", "config_train_multi_machine"
EVALUATING = {"zero_shot": "config_zero_shot", "dev": "finetune_dev", "test": "finetune_test"}
BLOCKS = (SINGLE, MULTI, *(f"{name}_{end}" for name in EVALUATING.values() for end in ("standalone", "distrubute")))

SHAPE = {"layers": "num_hidden_layers", "hidden": "hidden_size", "heads": "num_attention_heads", "vocab": "vocab_size"}
CLOUD = {"data_path": "data_url", "load_path": "checkpoint_url", "output_path": "train_url"}
_SEED, _END_ID, _LOSS_SCALE = 23333, 7, 2**32  # fixed in the Model Zoo's code
_FIRST_LIST = re.compile(r"\s*\[\s*(\[[^][]*\])")


def _in(blocks: tuple[str, ...], names: str) -> str:
    return " ".join(f"{block}.{{{names}}}" for block in blocks)


MODEL_ZOO = Table(
    "the Model Zoo's CPM file",
    (
        read("run_mode", Mode, "Ours, in place of the Model Zoo's five scripts. Default: what the paths ask for"),
        read("multi_machine distribute", bool, "Choose the block for training, and that for evaluation", False),
        read("dataset dev_dataset test_dataset", str, "`data.train` and `data.eval`"),
        read(
            "dataset_path dev_data_path test_data_path", PathName, "`data.mindrecord.answer_ids`, read from that JSON"
        ),
        read("truth_labels_path", str, "`data.mindrecord.answers`"),
        read("pretrain_ckpt_path ckpt_path_doc", PathName, "`model.weights`, for training and for the other modes"),
        read("has_train_strategy", bool, "`model.strategy`: the `train_strategy.ckpt` beside the rank folders", True),
        read("ckpt_epoch", Count, "The epoch whose checkpoint is used. A run without it gives its best"),
        read("save_checkpoint_path", PathName, "`output_dir`. The working directory becomes `output`", "."),
        read("result_path", PathName, "Testing adds a line to this file: checkpoint, dev accuracy, test accuracy"),
        read("file_name", PathName, "The folder that export writes", "cpm"),
        read("device_target", Literal["Ascend", "CPU"], "`device`"),
        read("enable_profiling", bool, "`ascend.profile_steps: [1, 10]`", False),
        read("enable_modelarts", bool, "Whether the next row counts", False),
        read(
            " ".join(f"{folder} {url}" for folder, url in CLOUD.items()),
            PathName,
            "A path inside each folder is read from, or written to, the URL after it",
        ),
        read(_in(BLOCKS, " ".join(SHAPE.values())), Count, "`model.size`, or the shape"),
        read(_in(BLOCKS, "seq_length"), Count, "`data.seq_length`"),
        read(_in(BLOCKS, "dp mp"), Count, "`parallel.dp` and `mp`. A standalone block has one device", 1),
        read(_in(BLOCKS, "batch_size"), Count, "`train.micro_batch` x dp", 1),
        read(_in(BLOCKS[:2], "grad_accumulation_step"), Count, "`train.global_batch`: this x `batch_size`", 1),
        read(_in(BLOCKS[:2], "epoch"), Count, "`train.epochs`"),
        read(_in(BLOCKS[:2], "lr eps"), Positive, "The keys of those names in `optimizer`"),
        read(_in(BLOCKS[:2], "weight_decay"), NonNegative, "`optimizer.weight_decay`"),
        read(_in(BLOCKS[:2], "warmup_steps"), NonNegative, "`optimizer.warmup_fraction`, with the `cpm` schedule"),
        read(_in(BLOCKS[:2], "dropout"), NonNegative, "`model.dropout`"),
        ignored(_in(BLOCKS[:2], "end_learning_rate power"), "the Model Zoo never reads them either"),
        ignored(_in(BLOCKS[:2], "sink_size"), "steps reach the card one at a time"),
        ignored(_in(BLOCKS, "rank_size") + " ckpt_partition", "the layout and the files give the number of ranks"),
        refused("file_format", "graphs are exported as MindIR", ("MINDIR",)),
    ),
)


def translate(recipe: Recipe) -> str:
    """Returns the run mode."""
    mode = recipe["run_mode"] or _implied_mode(recipe)
    trains = mode in ("train", "finetune")
    block = _training_block(recipe) if trains else _evaluation_block(recipe, mode)
    if missing := [key for name in (*SHAPE.values(), "seq_length") if (key := f"{block}.{name}") not in recipe]:
        recipe.refuse(missing[0], f"the run mode {mode} needs this key.")
        return mode
    _model_and_layout(recipe, block, trains)
    output_dir = _path(recipe, "save_checkpoint_path")
    if os.path.abspath(output_dir) == os.getcwd():  # a run writes files with such names as config.yaml
        output_dir = "output"
    if (
        recipe["enable_modelarts"]
        and recipe["train_url"]
        and not output_dir.startswith(recipe["train_url"].rstrip("/"))
    ):
        output_dir = recipe["train_url"]
    if trains:
        _training(recipe, block)
    elif _trained_weights(recipe):  # A checkpoint in `output_dir` would win over them.
        output_dir = os.path.join(output_dir, mode)
    if mode in ("test", "export"):  # The script acts on these.
        recipe.mark_read("result_path" if mode == "test" else "file_name")
    recipe.set("output_dir", output_dir, "save_checkpoint_path")
    _data(recipe, block, "train" if trains else mode)
    return mode


def _implied_mode(recipe: Recipe) -> str:
    if "truth_labels_path" in recipe:
        return "zero_shot"
    if "ckpt_path_doc" not in recipe and ("dataset" in recipe or "test_dataset" not in recipe):
        return "train"
    return "test" if "test_dataset" in recipe else "dev"


def _training_block(recipe: Recipe) -> str:
    return MULTI if recipe["multi_machine"] else SINGLE


def _evaluation_block(recipe: Recipe, mode: str) -> str:
    name = EVALUATING.get(mode, EVALUATING["test"])
    return f"{name}_{'distrubute' if mode != 'export' and recipe['distribute'] else 'standalone'}"


def _path(recipe: Recipe, key: str) -> str:
    """On ModelArts, the Model Zoo copies each URL to or from a local folder. We use the URL itself."""
    path = recipe[key]
    if path and recipe["enable_modelarts"]:
        for folder, url in CLOUD.items():
            if recipe[folder] and recipe[url] and Path(path).is_relative_to(recipe[folder]):
                return os.path.join(recipe[url], *Path(path).relative_to(recipe[folder]).parts)
    return path


def _model_and_layout(recipe: Recipe, block: str, trains: bool) -> None:
    sources = {key: f"{block}.{name}" for key, name in SHAPE.items()}
    shape = {key: recipe[source] for key, source in sources.items()}
    set_shape(recipe, "cpm", shape | {"ffn": 4 * shape["hidden"], "kv_heads": shape["heads"]}, sources | {"family": ""})
    recipe.set("seed", _SEED)
    recipe.set("chip", "910A")
    recipe.set("train.precision", "fp16")
    if target := recipe["device_target"]:
        recipe.set("device", target.lower(), "device_target")

    dp, key = 1, f"{block}.batch_size"
    if not block.endswith("standalone"):
        dp = recipe[f"{block}.dp"]
        recipe.copy("parallel.dp", f"{block}.dp")
        recipe.copy("parallel.mp", f"{block}.mp")
    if recipe[key] % dp:
        recipe.refuse(key, f"{recipe[key]} rows cannot be shared by {dp} data-parallel ranks. Make it a multiple.")
    recipe.set("train.global_batch", recipe[key] * (recipe[f"{block}.grad_accumulation_step"] if trains else 1), key)
    recipe.set("train.micro_batch", recipe[key] // dp, key)


def _training(recipe: Recipe, block: str) -> None:
    recipe.set("model.weights", _path(recipe, "pretrain_ckpt_path"), "pretrain_ckpt_path")
    copies = {"model.dropout": "dropout", "train.epochs": "epoch", "optimizer.warmup_fraction": "warmup_steps"}
    for native, name in (copies | {f"optimizer.{name}": name for name in ("lr", "eps", "weight_decay")}).items():
        recipe.copy(native, f"{block}.{name}")
    fixed = {
        "train.drop_remainder": True,
        "train.loss_scale.initial": _LOSS_SCALE,
        "optimizer.schedule": "cpm",
        "optimizer.bias_correction": False,
        "parallel.shard_optimizer": True,
        "parallel.recompute": "full",
        "checkpoint.every": "epoch",
        "checkpoint.keep": 10,
    }
    for native, value in fixed.items():
        recipe.set(native, value)
    if recipe["enable_profiling"]:
        recipe.set("ascend.profile_steps", [1, 10])


def _data(recipe: Recipe, block: str, mode: str) -> None:
    length, held_out = recipe[f"{block}.seq_length"], []
    if mode in ("train", "test") and "dev_dataset" in recipe:
        held_out = ["dev_dataset"]
        length = max(length, recipe[f"{_evaluation_block(recipe, 'dev')}.seq_length"] or 0)
    if mode == "train":
        recipe.set("data.train", _path(recipe, "dataset") or [], "dataset")
        recipe.set("train.eval_every", "epoch" if held_out else None)
    elif mode != "export":
        held_out.append(f"{mode}_dataset" if f"{mode}_dataset" in recipe else "dataset")
    recipe.set("data.seq_length", length, f"{block}.seq_length")
    recipe.set("data.packing", False)
    recipe.set("data.mindrecord.end_id", _END_ID)
    if held_out:
        recipe.set("data.eval", [_path(recipe, key) for key in held_out if key in recipe], held_out[-1])
    if mode == "zero_shot":
        if "truth_labels_path" not in recipe:
            recipe.refuse("truth_labels_path", "zero-shot evaluation needs this key.")
        recipe.set("data.mindrecord.answers", _path(recipe, "truth_labels_path"), "truth_labels_path")
    elif held_out:
        _answer_ids(recipe)


def _answer_ids(recipe: Recipe) -> None:
    """They come first in a file that goes on with all its samples, so only its start is read."""
    for key in ("test_data_path", "dev_data_path", "dataset_path"):
        if key not in recipe:
            continue
        try:
            with storage.fetch(_path(recipe, key)).open(encoding="utf-8-sig", errors="replace") as file:
                first = _FIRST_LIST.match(file.read(4096))
            return recipe.set("data.mindrecord.answer_ids", json.loads(first[1] if first else ""), key)
        except FileNotFoundError:
            recipe.warn(key, f"there is no {recipe[key]}, so the ids of the answers must come from elsewhere.")
        except OSError as error:
            recipe.refuse(key, f"cannot read {recipe[key]}: {error.strerror}.")
        except ValueError:
            recipe.refuse(key, f"{recipe[key]} must be the JSON that preprocessing wrote: [[answer ids], [samples]].")


def _trained_weights(recipe: Recipe) -> bool:
    """Returns whether any are named."""
    key = "ckpt_path_doc" if "ckpt_path_doc" in recipe else "pretrain_ckpt_path"
    weights = _path(recipe, key)
    if weights and os.path.isdir(weights):
        folder = Path(weights)
        strategy = next(folder.glob("*strategy*.ckpt"), None) if recipe["has_train_strategy"] else None
        if run := next(filter(history.complete_folders, (folder, folder / "output")), None):
            weights = _of_epoch(recipe, *_our_checkpoints(run))
        elif strategy:
            recipe.set("model.strategy", str(strategy), key)
            weights = _of_epoch(recipe, _their_epochs(folder), folder)
    recipe.set("model.weights", weights, key)
    return bool(weights)


def _of_epoch(recipe: Recipe, epochs: dict[int, Path], otherwise: Path) -> str:
    epoch = recipe["ckpt_epoch"]
    if epoch and epoch not in epochs:
        cause = f"there is no checkpoint of epoch {epoch}"
        if recipe.is_overridden("ckpt_epoch"):
            recipe.refuse("ckpt_epoch", f"{cause}. The saved epochs are {sorted(epochs)}.")
        recipe.warn("ckpt_epoch", f"{cause}, so {otherwise} is used.")
    return str(epochs.get(epoch, otherwise))


def _their_epochs(folder: Path) -> dict[int, Path]:
    named = ((re.search(r"-(\d+)_\d+$", path.stem), path) for path in sorted(folder.glob("*rank_0/*.ckpt")))
    return {int(found[1]): path for found, path in named if found}


def _our_checkpoints(run: Path) -> tuple[dict[int, Path], Path]:
    """Those that end an epoch, by epoch. And the one with the best dev accuracy, else the newest."""
    folders = history.complete_folders(run)
    state = open_checkpoint(folders[max(folders)]).state
    steps, epochs = state["run"]["steps"], state["run"]["settings"]["train.epochs"] or 0
    ends = {
        int(step * epochs // steps): path for step, path in folders.items() if epochs and step * epochs % steps == 0
    }
    return ends, folders.get(state.get("best_step") or 0, folders[max(folders)])
