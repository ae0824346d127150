"""A MindFormers recipe's layout, batch, optimizer and schedule."""

import math
import os
from typing import Any

from mindllm.compat.mindformers_keys import LOADER, MIND_LOADER, OPTIMIZERS, PRECISIONS, SCHEDULES, M
from mindllm.compat.mindformers_pipeline import translate_pipeline
from mindllm.compat.recipe import Recipe
from mindllm.config.cluster import ParallelConfig

_DEGREES = {"dp": "data_parallel", "cp": "context_parallel", "mp": "model_parallel", "pp": "pipeline_stage"}
_PARALLEL_MODES = {"0": "data_parallel", "1": "semi_auto_parallel", "2": "auto_parallel"}
_PARALLEL_MODES["manual_parallel"] = "semi_auto_parallel"  # as recipes for inference call it
_NODE_CARDS = 8


def translate_layout(recipe: Recipe, layers: int | None) -> int:
    """Returns the number of cards."""
    micro_batch, (dp, cp, mp, pp) = recipe["runner_config.batch_size"], (1, 1, 1, 1)
    if recipe["use_parallel"]:
        micro_batch, (dp, cp, mp, pp) = _degrees(recipe, micro_batch)
        micro_batch *= recipe["micro_batch_interleave_num"]
        for (native, name), degree in zip(_DEGREES.items(), (dp, cp, mp, pp), strict=True):
            recipe.set(f"parallel.{native}", degree, f"parallel_config.{name}")
        recipe.copy("parallel.ep", "parallel_config.expert_parallel")
    if cp * mp * pp > 1 and not recipe["parallel.full_batch"] and not _is_fed_by_dp(recipe):
        recipe.refuse("parallel.full_batch", "ranks that share a model must see the same rows. Set it to True.")
    if pp > 1:
        translate_pipeline(recipe, layers, pp)
    count = "parallel_config.micro_batch_num" if pp > 1 else "runner_config.gradient_accumulation_steps"
    recipe.set("train.micro_batch", micro_batch, "runner_config.batch_size")
    source = count if count in recipe else "runner_config.batch_size"
    recipe.set("train.global_batch", micro_batch * dp * recipe[count], source)
    return dp * cp * mp * pp


def translate_training(recipe: Recipe, epoch_rows: tuple[int | None, str]) -> None:
    """It comes after the layout. `epoch_rows` are the rows of an epoch, if the recipe says, and the key that does."""
    epochs = _length(recipe, *epoch_rows)
    _sharding(recipe)
    _recompute(recipe)
    _loss_scale(recipe)
    if "lr_schedule.type" in recipe or "lr_schedule.learning_rate" in recipe:
        _schedule(recipe, epochs)
    elif "optimizer.learning_rate" in recipe:
        recipe.copy("optimizer.lr", "optimizer.learning_rate")
    else:
        recipe.warn("lr_schedule", "the recipe has no learning rate, so training takes mindllm's own defaults.")
        if "optimizer.type" not in recipe:
            return
    _optimizer(recipe)


def _degrees(recipe: Recipe, batch: int) -> tuple[int, tuple[int, int, int, int]]:
    """The rows of a data-parallel rank, and dp, cp, mp and pp."""
    key, workers = "parallel.parallel_mode", int(os.environ.get("MS_WORKER_NUM", 0))
    mode = _PARALLEL_MODES.get(recipe[key].lower(), recipe[key].lower())
    if mode == "data_parallel":
        return batch, (workers or recipe["parallel_config.data_parallel"], 1, 1, 1)
    dp, cp, mp, pp = (recipe[f"parallel_config.{name}"] for name in _DEGREES.values())
    if mode == "auto_parallel":
        if dp * mp == 1:  # The search was to find them, and the batch is that of a whole stage.
            stage = max((workers // pp if workers else _NODE_CARDS) // cp, 1)
            dp = math.gcd(batch, stage)
            batch, mp = batch // dp, stage // dp
        layout = ParallelConfig.model_construct(dp=dp, cp=cp, mp=mp, pp=pp).degrees
        recipe.warn(key, f"there is no search. The layout is {layout}; `mindllm plan` ranks others.")
    elif mode != "semi_auto_parallel":
        recipe.refuse(key, "expected 0 (data parallel), 1 (semi-auto parallel) or 2 (auto parallel).")
    return batch, (dp, cp, mp, pp)


def _is_fed_by_dp(recipe: Recipe) -> bool:
    """Whether MindFormers shares the rows out over dp alone, and not over all ranks."""
    is_automatic = not recipe["use_legacy"] or recipe[f"{LOADER}type"] != MIND_LOADER
    return bool(recipe["parallel.dataset_strategy"]) or is_automatic


def _sharding(recipe: Recipe) -> None:
    if not recipe["use_parallel"]:
        return
    recipe.copy("parallel.shard_optimizer", "parallel.enable_parallel_optimizer")
    if recipe["parallel.enable_parallel_optimizer"]:
        recipe.copy("parallel.shard_accumulators", "parallel.parallel_optimizer_config.gradient_accumulation_shard")
    for key in ("parallel_config.use_seq_parallel", f"{M}use_seq_parallel"):
        if recipe[key]:
            recipe.copy("parallel.sequence", key)


def _length(recipe: Recipe, rows: int | None, key: str) -> int:
    """Returns the number of epochs."""
    epochs = recipe["runner_config.epochs"] * recipe["train_dataset.repeat"]
    if rows is not None:
        if rows < (batch := recipe.translated.values["train"]["global_batch"]):
            recipe.refuse(key, f"{rows} rows do not fill a step of {batch}. Raise it.")
        recipe.set("train.steps", epochs * (rows // batch), key)
    else:
        recipe.set("train.epochs", epochs, "runner_config.epochs")
    recipe.copy("train.drop_remainder", "train_dataset.drop_remainder")
    return epochs


def _recompute(recipe: Recipe) -> None:
    if recipe["context.mode"] == 1:
        return
    choices = {"recompute_config.recompute": "full", "recompute_config.select_recompute": "selective"}
    for key, kind in (choices | {f"{M}use_select_recompute": "selective"}).items():
        value = recipe[key]
        if _chooses_any(value):
            if value is not True:
                recipe.warn(key, f"every layer gets {kind} recomputation, not only the chosen ones.")
            return recipe.set("parallel.recompute", kind, key)


def _chooses_any(layers: Any) -> bool:
    """Counts of layers come by stage, by chunk and stage, or in either way for each operator."""
    if isinstance(layers, list | dict):
        return any(map(_chooses_any, layers.values() if isinstance(layers, dict) else layers))
    return bool(layers)


def _optimizer(recipe: Recipe) -> None:
    corrects = OPTIMIZERS.get(recipe["optimizer.type"], False)
    recipe.set("optimizer.bias_correction", corrects, "optimizer.type")
    if "optimizer.betas" in recipe:
        recipe.set("optimizer.betas", list(recipe["optimizer.betas"]), "optimizer.betas")
    else:
        first, second = recipe["optimizer.beta1"], recipe["optimizer.beta2"]
        betas = [0.9 if first is None else first, 0.999 if second is None else second]
        recipe.set("optimizer.betas", betas, "optimizer.beta2")
    recipe.set("optimizer.eps", recipe["optimizer.eps"] or (1e-8 if corrects else 1e-6), "optimizer.eps")
    recipe.copy("optimizer.weight_decay", "optimizer.weight_decay")
    clips = recipe["runner_wrapper.use_clip_grad"]
    recipe.set("optimizer.clip_norm", recipe["runner_wrapper.max_grad_norm"] if clips else None)


def _loss_scale(recipe: Recipe) -> None:
    if PRECISIONS[recipe[f"{M}compute_dtype"]] != "fp16":
        return
    key = "runner_wrapper.scale_sense"
    initial = key if key in recipe else f"{key}.loss_scale_value"
    recipe.set("train.loss_scale.initial", recipe[initial] or 1.0, initial)
    if initial == key:
        return recipe.set("train.loss_scale.factor", 1.0)
    recipe.set("train.loss_scale.factor", recipe[f"{key}.scale_factor"] or 1.0, f"{key}.scale_factor")
    recipe.copy("train.loss_scale.window", f"{key}.scale_window")


def _schedule(recipe: Recipe, epochs: int) -> None:
    for key in ("lr_schedule.type", "lr_schedule.learning_rate"):
        if key not in recipe:
            return recipe.refuse(key, "a schedule needs this key.")
    kind, total = (
        SCHEDULES.get(recipe["lr_schedule.type"], recipe["lr_schedule.type"]),
        recipe["lr_schedule.total_steps"],
    )
    recipe.copy("optimizer.lr", "lr_schedule.learning_rate")
    recipe.copy("optimizer.initial_lr", "lr_schedule.warmup_lr_init")
    recipe.set("optimizer.schedule_steps", None if total == -1 else total, "lr_schedule.total_steps")
    _warmup(recipe, epochs, total)
    if kind == "constant_with_warmup":
        return
    recipe.set("optimizer.schedule", "cosine" if kind.startswith("cosine") else "linear", "lr_schedule.type")
    if kind == "linear":
        return
    if recipe["lr_schedule.decay_steps"] not in ((None,) if kind == "polynomial" else (None, total)):
        recipe.refuse("lr_schedule.decay_steps", "the rate falls until `total_steps`. Set that, and remove this key.")
    recipe.copy("optimizer.final_lr", "lr_schedule.lr_end")
    if kind == "polynomial":
        recipe.copy("optimizer.power", "lr_schedule.power")
        if "lr_schedule.lr_end" not in recipe:
            recipe.set("optimizer.final_lr", 1e-7)
    elif recipe["lr_schedule.num_cycles"] not in (None, once := 0.5 if kind == "cosine" else 1):
        recipe.refuse("lr_schedule.num_cycles", f"the rate falls once, and never rises again. Set it to {once}.")


def _warmup(recipe: Recipe, epochs: int, total: int) -> None:
    key = "lr_schedule.warmup_epochs"
    if "lr_schedule.warmup_ratio" in recipe:
        recipe.copy("optimizer.warmup_fraction", "lr_schedule.warmup_ratio")
    elif key not in recipe:
        recipe.copy("optimizer.warmup_steps", "lr_schedule.warmup_steps")
    elif total == -1:  # rounded up, so that a third of 300 steps is 100
        recipe.set("optimizer.warmup_fraction", math.ceil(recipe[key] * 10**12 / epochs) / 10**12, key)
    else:
        recipe.refuse(key, "beside `total_steps`, give `warmup_steps` or `warmup_ratio` instead.")
