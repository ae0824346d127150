"""From a MindFormers recipe to native keys: its files and its device here, the rest in the two modules beside it."""

import os
import re
from contextlib import suppress
from pathlib import Path

from mindllm import storage
from mindllm.checkpoint import history
from mindllm.checkpoint.resolve import recorded_architecture
from mindllm.compat.mindformers_keys import SAVING, TRAINING_MODES, M
from mindllm.compat.mindformers_model import translate_model
from mindllm.compat.mindformers_training import translate_layout, translate_training
from mindllm.compat.recipe import Recipe

_THEIR_FOLDERS = ("checkpoint", "checkpoint_network")


def translate(recipe: Recipe) -> str:
    """Returns the run mode."""
    mode = recipe["run_mode"]
    translate_model(recipe, mode)
    _device(recipe, cards=translate_layout(recipe))
    _data(recipe, mode)
    if mode not in TRAINING_MODES:
        _weights(recipe, _output_dir(recipe), mode)
        return mode
    translate_training(recipe)
    _start(recipe, _output_dir(recipe), mode)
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


def _start(recipe: Recipe, output_dir: str, mode: str) -> None:
    weights, key = _named_weights(recipe), "load_checkpoint"
    if mode == "finetune" and not weights:
        key = f"{M}checkpoint_name_or_path"
        weights = recipe.existing_path(key)  # recipes ship with a placeholder here
    recipe.set("output_dir", output_dir, "output_dir")
    if not recipe["resume_training"]:
        recipe.set("checkpoint.resume", "never", "resume_training")
    elif weights:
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


def _weights(recipe: Recipe, output_dir: str, mode: str) -> None:
    """A checkpoint in `output_dir` would win over the weights that are named, so these get a folder of their own."""
    key = "load_checkpoint" if "load_checkpoint" in recipe else f"{M}checkpoint_name_or_path"
    weights = _named_weights(recipe) or recipe[key]
    recipe.set("lora.weights" if weights and _is_our_adapter(weights) else "model.weights", weights, key)
    recipe.set("output_dir", os.path.join(output_dir, mode) if weights else output_dir, "output_dir")


def _is_our_adapter(name: str) -> bool:
    """MindFormers saves a model with its adapter. We save the adapter alone, which knows where its base is."""
    arch = None if name.endswith(".ckpt") else recorded_architecture(name)
    return arch is not None and arch.lora is not None


def _data(recipe: Recipe, mode: str) -> None:
    recipe.set("data.packing", False)
    recipe.set("data.mask", "segments")
    train, held_out = "train_dataset.data_loader.dataset_dir", "eval_dataset.data_loader.dataset_dir"
    if mode not in TRAINING_MODES:
        return recipe.copy("data.eval", held_out)
    recipe.copy("data.train", train)
    if recipe["train_dataset.eod_reset"]:
        recipe.set("data.reset_position_ids", True)
        recipe.set("data.reset_attention_mask", True)
        recipe.copy("data.mindrecord.end_id", "train_dataset.eod_token_id")
    if recipe["do_eval"]:
        recipe.copy("data.eval", held_out)
        _eval_interval(recipe)
    elif recipe.existing_path(held_out):  # for `mindllm eval`
        recipe.copy("data.eval", held_out)


def _eval_interval(recipe: Recipe) -> None:
    steps, epochs = recipe["eval_step_interval"] or 100, "eval_epoch_interval"
    if steps > 0:
        recipe.set("train.eval_every", steps, "eval_step_interval")
    elif 0 < (recipe[epochs] or 0) < recipe["runner_config.epochs"]:
        recipe.set("train.eval_every", "epoch", epochs)
        if recipe[epochs] > 1:
            recipe.warn(epochs, "the run is evaluated after every epoch.")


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
            newer = recipe[f"{M}compute_dtype"] == "bfloat16" or recipe[f"{M}use_flash_attention"]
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
