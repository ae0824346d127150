"""From a MindFormers recipe to native keys: its files and its device here, the rest in the modules beside it."""

import os
import re
from contextlib import suppress
from pathlib import Path

from mindllm import storage
from mindllm.checkpoint import history
from mindllm.checkpoint.resolve import recorded_architecture
from mindllm.compat.mindformers_data import epoch_rows, length_key, translate_data
from mindllm.compat.mindformers_folder import ModelFolder
from mindllm.compat.mindformers_keys import FOLDER, PRECISIONS, SAVING, TRAINING_MODES, M
from mindllm.compat.mindformers_model import translate_model
from mindllm.compat.mindformers_training import translate_layout, translate_training
from mindllm.compat.recipe import Recipe

_THEIR_FOLDERS = ("checkpoint", "checkpoint_network")


def translate(recipe: Recipe) -> str:
    """Returns the run mode."""
    mode, folder = recipe["run_mode"], ModelFolder(recipe[FOLDER])
    layers = translate_model(recipe, folder, mode, length_key(recipe))
    _device(recipe, cards=translate_layout(recipe, layers))
    if folder.name and not recipe.translated.values.get("tokenizer", {}).get("path") and folder.may_hold_tokenizer():
        recipe.set("tokenizer.path", folder.name, FOLDER)
    translate_data(recipe, mode)
    if mode not in TRAINING_MODES:
        _weights(recipe, _output_dir(recipe), mode, folder)
        return mode
    translate_training(recipe, epoch_rows(recipe))
    _start(recipe, _output_dir(recipe), mode, folder)
    if recipe[f"{SAVING}type"]:
        recipe.copy("checkpoint.every", f"{SAVING}save_checkpoint_steps")
        recipe.copy("checkpoint.keep", f"{SAVING}keep_checkpoint_max")
    if recipe["profile"]:
        _profile(recipe)
    return mode


def _output_dir(recipe: Recipe) -> str:
    url, local = "remote_save_url", "output_dir"
    if recipe.is_overridden(local) and not recipe.is_overridden(url):
        return recipe[local]
    if storage.is_url(recipe.peek(url) or ""):  # recipes ship with a sentence here
        return recipe[url]
    if url in recipe and recipe.is_overridden(url):
        recipe.refuse(url, "expected an obs:// or s3:// URL.")
    return recipe[local]


def _named_weights(recipe: Recipe) -> str | None:
    """A script that names MindFormers' folder of an earlier run gets ours, if that is what the run left."""
    name = recipe["load_checkpoint"]
    if name and (theirs := storage.local_path(name)).name in _THEIR_FOLDERS:
        ours = theirs.with_name(history.CHECKPOINTS)
        with suppress(storage.NoAccess):
            if not (storage.is_file(theirs) or storage.children(theirs)) and storage.children(ours):
                return storage.address(ours)
    return name


def _start(recipe: Recipe, output_dir: str, mode: str, folder: ModelFolder) -> None:
    weights, key = _named_weights(recipe), "load_checkpoint"
    if not weights and folder.supplies_weights(mode):
        weights, key = folder.name, FOLDER
    elif mode == "finetune" and not weights:
        key = f"{M}checkpoint_name_or_path"
        weights = recipe.existing_path(key)  # recipes ship with a placeholder here
    recipe.set("output_dir", output_dir, "output_dir")
    if not recipe["resume_training"]:
        recipe.set("checkpoint.resume", "never", "resume_training")
    elif weights and key != FOLDER:
        weights = _weights_beside_resuming(recipe, weights, output_dir)
    recipe.set("model.weights", weights, key)


def _weights_beside_resuming(recipe: Recipe, weights: str, output_dir: str) -> str | None:
    """MindFormers resumes from `load_checkpoint`, and we from `output_dir`. A run must not start again unasked."""
    is_own = Path(os.path.abspath(weights)).is_relative_to(os.path.abspath(output_dir))
    is_of_a_run = is_own or os.path.isdir(weights) or re.search(r"-\d+_\d+\.ckpt$", weights)
    if is_of_a_run and not history.complete_folders(output_dir):
        recipe.refuse(
            "resume_training",
            f"{output_dir} holds no checkpoint of mindllm's, and the optimizer state in a .ckpt is not read. "
            f"Name the run's own output_dir, or set this to False to start a new run from the weights in {weights}.",
        )
    return None if is_own else weights


def _weights(recipe: Recipe, output_dir: str, mode: str, folder: ModelFolder) -> None:
    """A checkpoint in `output_dir` would win over the weights that are named, so these get a folder of their own."""
    key = next(filter(recipe.__contains__, ("load_checkpoint", FOLDER)), f"{M}checkpoint_name_or_path")
    weights = _named_weights(recipe) or folder.name or recipe[key]
    recipe.set("lora.weights" if weights and _is_our_adapter(weights) else "model.weights", weights, key)
    recipe.set("output_dir", os.path.join(output_dir, mode) if weights else output_dir, "output_dir")


def _is_our_adapter(name: str) -> bool:
    """MindFormers saves a model with its adapter. We save the adapter alone, which knows where its base is."""
    arch = None if name.endswith(".ckpt") else recorded_architecture(name)
    return arch is not None and arch.lora is not None


def _device(recipe: Recipe, cards: int) -> None:
    if target := recipe["context.device_target"]:
        recipe.set("device", target.lower(), "context.device_target")
    if recipe["context.mode"] == 1:
        recipe.set("train.mode", "pynative", "context.mode")
    if recipe["context.deterministic"] or recipe["train_precision_sync"]:
        recipe.set("ascend.deterministic", True)

    key = "context.device_id"
    if key in recipe and (cards > 1 or "MS_WORKER_NUM" in os.environ):
        recipe.warn(key, "it has no effect under msrun, which assigns the cards.")
    else:
        recipe.copy("ascend.device_id", key)

    key = "context.jit_config.jit_level"
    if recipe[key] == "O2":
        recipe.warn(key, "O2 hands the whole graph to CANN's graph engine, which mindllm does not use. It runs at O0.")
    else:
        recipe.copy("ascend.jit_level", key)

    key = "context.max_device_memory"
    if size := re.fullmatch(r"(\d+\.?\d*) ?GB", recipe[key] or ""):
        recipe.set("ascend.max_memory_gb", float(size[1]), key)
        if float(size[1]) <= 32:  # bf16 and flash attention came with the second generation
            newer = PRECISIONS[recipe[f"{M}compute_dtype"]] == "bf16" or recipe[f"{M}use_flash_attention"]
            recipe.set("chip", "910B4" if newer else "910A", key)
    elif key in recipe:
        recipe.refuse(key, f"expected a size such as 58GB, found `{recipe[key]:.60}`.")


def _profile(recipe: Recipe) -> None:
    first = 1 if recipe["init_start_profile"] else recipe["profile_start_step"] or 1
    last = recipe["profile_stop_step"] or 10
    if last < first:
        recipe.refuse("profile_stop_step", f"it comes before the first step to profile, {first}. Raise it.")
    recipe.set("ascend.profile_steps", [first, last], "profile")
    recipe.set("ascend.profile_extras", [extra for extra in ("memory", "communication") if recipe[f"profile_{extra}"]])
