"""The architecture of a MindFormers recipe whose `model_config` changes a config.json, or its family's defaults."""

from dataclasses import replace
from typing import Any

from mindllm.compat.mindformers_folder import ModelFolder
from mindllm.compat.mindformers_keys import (
    BALANCING,
    FEATURES,
    FOLDER,
    PRECISIONS,
    SHAPE,
    SWIGLU,
    TRAINING_MODES,
    YARN,
    M,
)
from mindllm.compat.recipe import Recipe
from mindllm.config.model import ModelConfig, RopeScaling
from mindllm.errors import UserError
from mindllm.families import find_family, llama
from mindllm.families.family import Family
from mindllm.formats.huggingface import CONFIG, read_description
from mindllm.spec.architecture import Architecture
from mindllm.storage.parsing import fault

# Fields of `Architecture`, each with its value and the key that gives it.
Changes = dict[str, tuple[Any, str]]

_UNSCALED = RopeScaling(kind="linear", factor=1)  # since no `rope_scaling` means the preset's
_DIMENSIONS = ("layers", "hidden", "heads", "experts")  # With others than its own, a preset's widths are derived anew.
_OLDER_DEFAULTS = {"shared_experts": 0, "dense_layers": [0], "router_scale": 1.0, "expert_groups": 1, "top_groups": 1}
_TRAINING_ONLY = ("mtp_depth", "mtp_loss")


def translate_shape(recipe: Recipe, folder: ModelFolder, mode: str, length: int) -> int | None:
    """Returns the number of layers, if it is known."""
    trains, is_older = mode in TRAINING_MODES, recipe["use_legacy"]
    if folder.is_absent and not is_older:
        recipe.warn(FOLDER, f"there is no {folder.place(CONFIG)} here, so what depends on the model is not translated.")
        changes = _changes(recipe, None, trains) | (_training(recipe, None) if trains else {})
        _set(recipe, changes)
        return changes["layers"][0] if "layers" in changes else None

    config = {} if is_older else folder.read(CONFIG) or {}
    stored = read_description(folder.path / CONFIG, ModelConfig()) if config else None
    family = find_family(stored.family if stored else "deepseek_v3" if is_older else recipe[f"{M}model_type"])
    described = family.from_hf(config) | (_OLDER_DEFAULTS | {"mtp_depth": 0} if is_older else {})
    described["mtp_depth"] = described.get("mtp_depth", 0) if trains else 0
    changes = _changes(recipe, family.smallest, trains)
    changes |= _older(recipe, length, trains) if is_older else _rope(recipe, described | _values(changes))
    changes |= _shared_experts(recipe, described | _values(changes))
    if trains:
        changes |= _training(recipe, family.smallest)
    has_other_weights = "load_checkpoint" in recipe
    if not (has_other_weights or folder.supplies_weights(mode)):
        changes |= _initial_weights(recipe, folder, config)

    shape: dict[str, Any] = described | _values(changes)
    shape["head_dim"] = shape["head_dim"] or shape["hidden"] // shape["heads"]
    shape["kv_heads"] = shape["heads"] if family.smallest.kv_lora_rank else shape["kv_heads"]
    if trains:
        _warn_of_other_maths(recipe, shape, changes)
    source = FOLDER if stored else "model.arch.type" if is_older else f"{M}model_type"
    recipe.mark_read(f"{M}model_type")
    everything = {field: (value, source) for field, value in shape.items()} | changes
    if stored and folder.holds_weights() and not has_other_weights:
        _fitting(recipe, {"": stored}, everything, f"the model in {folder.name}")
        _set(recipe, {"mtp_depth": everything["mtp_depth"]} | changes)
    else:
        _set_from_preset(recipe, family, everything, source, in_full=has_other_weights)
    return shape["layers"]


def older_rope(recipe: Recipe, length: int) -> dict[str, Any]:
    """As the classes in `model.arch` have it."""
    theta, method, key = recipe[f"{M}theta"], recipe[f"{M}extend_method"], f"{M}scaling_factor"
    scaling = None  # It is validated with the translated config, where a mistake gets its place.
    if method in ("LLAMA3", "YARN"):
        names = {"factor": "factor", "original_max_position_embeddings": "original_positions"}
        limits = {"low_freq_factor": "low_frequency_factor", "high_freq_factor": "high_frequency_factor"}
        names |= limits if method == "LLAMA3" else dict(zip(YARN, YARN, strict=True))
        values = {ours: recipe[f"{key}.{theirs}"] for theirs, ours in names.items()}
        if None in values.values():
            recipe.refuse(key, f"with {method}, it is a block of {', '.join(names)}.")
        else:
            values["original_positions"] = int(values["original_positions"])
            scaling = RopeScaling.model_construct(kind=method.lower(), **values)
    elif method in ("PI", "NTK"):
        factor = recipe[key] or max(length / (recipe[f"{M}pretrain_seqlen"] or length), 1.0)
        if method == "NTK":
            theta *= factor
        elif factor != 1:
            scaling = RopeScaling.model_construct(kind="linear", factor=factor)
    return {"rope_theta": theta, "rope_scaling": scaling}


def _values(changes: Changes) -> dict[str, Any]:
    return {field: value for field, (value, _) in changes.items()}


def _changes(recipe: Recipe, kind: Architecture | None, trains: bool) -> Changes:
    """What the recipe says in so many words. `kind` is a model of its family, if that is known."""
    rules = SHAPE | (FEATURES if kind else {})
    spellings = {field: rule.names for field, rule in rules.items() if trains or field not in _TRAINING_ONLY}
    if kind and kind.kv_lora_rank:  # Latent attention has no grouped keys, and its norms are always there.
        del spellings["kv_heads"], spellings["qk_norm"]
        spellings["head_dim"] = [key for key in spellings["head_dim"] if key.startswith(f"{M}qk_")]
        _require(recipe, recipe.spelling(*FEATURES["qk_norm"].names), (True,), kind)
    if not recipe["use_legacy"]:  # which reads no `moe_config`
        spellings = {field: [key for key in keys if key.startswith(M)] for field, keys in spellings.items()}
    if kind:
        _require(recipe, f"{M}multi_latent_attention", (kind.kv_lora_rank > 0,), kind)
        _require(recipe, f"{M}hidden_act", SWIGLU, kind)
    keys = {field: recipe.spelling(*names) for field, names in spellings.items()}
    changes: Changes = {field: (recipe[key], key) for field, key in keys.items() if key in recipe}
    for field, (value, key) in changes.items():
        if field == "dense_layers":
            changes[field] = list(range(value)), key
        elif field in ("expert_groups", "top_groups"):  # 0 means no groups
            changes[field] = max(value, 1), key
    if (key := f"{M}tie_word_embeddings") in recipe:
        changes["head"] = "tied" if recipe[key] else "plain", key
    return changes


def _require(recipe: Recipe, key: str, values: tuple[object, ...], kind: Architecture) -> None:
    if key in recipe and recipe[key] not in values:
        recipe.refuse(key, f"a {kind.family} model has no such choice. Set it to {values[0]}.")


def _rope(recipe: Recipe, shape: dict[str, Any]) -> Changes:
    if (key := f"{M}rope_scaling") in recipe:
        config = llama.HF_DEFAULTS | {"max_position_embeddings": shape["positions"], "rope_scaling": recipe[key]}
        try:
            return {"rope_scaling": (llama.shape_from_hf(config)["rope_scaling"], key)}
        except (UserError, ValueError, LookupError, TypeError) as error:
            recipe.refuse(key, f"{fault(error)}.")
    elif not shape["rope_scaling"] and recipe[key := f"{M}position_embedding_type"] == "yarn":
        settings: dict[str, Any] = {name: recipe[M + name] or default for name, default in YARN.items()}
        factor = recipe[recipe.spelling(f"{M}rotary_scaling_factor", f"{M}scaling_factor")]
        settings |= {"factor": factor, "original_positions": shape["positions"]}
        return {"rope_scaling": (RopeScaling.model_construct(kind="yarn", **settings), key)}
    return {}


def _shared_experts(recipe: Recipe, shape: dict[str, Any]) -> Changes:
    """They are one feed-forward, whose width wins over their number."""
    key = f"{M}moe_shared_expert_intermediate_size"
    if not (key in recipe and shape.get("shared_experts") and (width := shape.get("expert_ffn"))):
        return {}
    if recipe[key] % width:
        recipe.refuse(key, f"shared experts are as wide as the others. Make it a multiple of {width}.")
    return {"shared_experts": (recipe[key] // width, key)}


def _older(recipe: Recipe, length: int, trains: bool) -> Changes:
    if trains and not recipe[key := "moe_config.use_gmm"]:
        recipe.refuse(
            key, "without it, experts drop the tokens beyond their capacity, and ours do not. Set it to True."
        )
    changes: Changes = {field: (value, f"{M}extend_method") for field, value in older_rope(recipe, length).items()}
    key = "moe_config.use_gating_sigmoid"
    return changes | {"router_score": ("sigmoid" if recipe[key] else "softmax", key)}


def _training(recipe: Recipe, kind: Architecture | None) -> Changes:
    """MindFormers has no balance loss and no moving bias unless the recipe asks, whatever config.json says."""
    is_older, key = recipe["use_legacy"], f"{M}hidden_dropout"
    changes: Changes = {"dropout": (recipe[key], key)} if recipe[key] else {}
    if recipe[key] != recipe[f"{M}attention_dropout"]:
        recipe.refuse(key, "one rate of dropout serves every place. Give `attention_dropout` and this the same value.")
    if recipe[f"{M}fp32_residual_connection"] and PRECISIONS.get(recipe.peek(f"{M}compute_dtype")) != "fp32":
        recipe.warn(f"{M}fp32_residual_connection", "the sum between a layer's halves is rounded to compute_dtype too.")

    key = "moe_config.aux_loss_factors" if is_older else f"{M}moe_aux_loss_coeff"
    if kind.experts if kind else key in recipe:
        weight = (recipe[key] or [0.0])[0] if is_older else recipe[key]
        changes["balance_loss"] = weight, key
        if weight and not is_older and (scope := recipe[f"{M}moe_router_load_balancing_type"]) != "seq_aux_loss":
            asked = "the global batch" if scope == "gbs_aux_loss" else "each rank's tokens"
            recipe.warn(f"{M}moe_router_load_balancing_type", f"the balance loss is computed by row, not over {asked}.")
    if kind and kind.router_bias:
        key, moves = f"{M}moe_router_bias_update_rate", recipe[f"{BALANCING}type"]
        if is_older:
            key = f"{BALANCING}topk_bias_update_rate"
            moves = recipe[f"{BALANCING}balance_via_topk_bias"] and recipe["moe_config.balance_via_topk_bias"]
        changes["bias_update_rate"] = recipe[key] if moves else 0.0, key
    return changes


def _initial_weights(recipe: Recipe, folder: ModelFolder, config: dict[str, Any]) -> Changes:
    key = recipe.spelling(f"{M}initializer_range", f"{M}init_method_std")
    recipe.assume(key, config.get("initializer_range"), folder.place(CONFIG))
    return {} if recipe[key] is None else {"init_std": (recipe[key], key)}


def _warn_of_other_maths(recipe: Recipe, shape: dict[str, Any], changes: Changes) -> None:
    """Where MindFormers' DeepSeek departs from the published one, which we follow."""
    groups, kept, top_k = (shape.get(field, 1) for field in ("expert_groups", "top_groups", "top_k"))
    if groups > kept > 0 and top_k // kept != 2:
        key = next((changes[field][1] for field in ("top_k", "top_groups") if field in changes), FOLDER)
        recipe.warn(key, "groups are ranked by their two best experts, and not by num_experts_per_tok / topk_group.")
    scaling, key = shape["rope_scaling"], f"{M}rotary_scaling_factor"
    if shape.get("kv_lora_rank") and not recipe["use_legacy"]:
        if scaling and scaling.kind == "yarn" and scaling.mscale != scaling.mscale_all_dim:
            recipe.warn(
                f"{M}mscale", "attention is sharpened by `mscale_all_dim`, as in transformers, and not by this."
            )
        elif not scaling and recipe[recipe.spelling(key, f"{M}scaling_factor")] != 1:
            recipe.warn(key, "without YaRN, attention is not sharpened by this factor, which is 40 if left out.")


def _fitting(recipe: Recipe, bases: dict[str, Architecture], shape: Changes, name: str) -> dict[str, Architecture]:
    """The bases from which our keys can reach this shape."""
    for field, (value, key) in shape.items():
        if field not in ModelConfig.model_fields and (field != "full_attention_layers" or shape["sliding_window"][0]):
            if not (fitting := {size: base for size, base in bases.items() if getattr(base, field) == value}):
                recipe.refuse(key, f"this needs {field} = {value}, which {name} lacks and no key can change.")
            bases = fitting or bases
    return bases


def _set_from_preset(recipe: Recipe, family: Family, shape: Changes, source: str, *, in_full: bool) -> None:
    """`in_full` is for stored weights, whose own settings would fill in for the keys that equal the preset's."""
    presets, values = _fitting(recipe, dict(family.presets), shape, family.name), _values(shape)

    def is_sized(preset: Architecture) -> bool:
        return all(getattr(preset, field) == values.get(field, 0) for field in _DIMENSIONS)

    size, preset = max(presets.items(), key=lambda item: is_sized(item[1]))
    recipe.set("model.family", family.name, source)
    recipe.set("model.size", size if is_sized(preset) or preset != family.smallest else None, source)
    if preset.rope_scaling and not values["rope_scaling"]:
        shape = shape | {"rope_scaling": (_UNSCALED, source)}
    if is_sized(preset) and not in_full:
        shape = {field: item for field, item in shape.items() if replace(preset, **{field: item[0]}) != preset}
    _set(recipe, shape)


def _set(recipe: Recipe, changes: Changes) -> None:
    for field, (value, key) in changes.items():
        if field == "rope_scaling" and key == f"{M}rope_scaling":
            value = value or _UNSCALED
        if field in ModelConfig.model_fields:
            value = vars(value) if isinstance(value, RopeScaling) else list(value) if type(value) is range else value
            recipe.set(f"model.{field}", value, key)
