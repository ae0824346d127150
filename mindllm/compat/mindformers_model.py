"""A MindFormers recipe's model, adapter, tokenizer and way of generating."""

import os
from typing import Any

from mindllm import storage
from mindllm.compat.mindformers_keys import CLASSES, PET, PRECISIONS, M
from mindllm.compat.recipe import Recipe, set_shape
from mindllm.config.model import RopeScaling
from mindllm.storage.parsing import layer_pattern

_SOURCES = {
    "layers": f"{M}num_layers",
    "hidden": f"{M}hidden_size",
    "heads": f"{M}num_heads",
    "vocab": f"{M}vocab_size",
}
_LLAMA_DEFAULTS = {"layers": 32, "hidden": 4096, "heads": 32, "vocab": 32000}
_BLOOM_DEFAULTS = {"layers": 2, "hidden": 64, "heads": 8, "vocab": 250880}

# Our linear layers, by the names that `target_modules` is matched against.
_LLAMA_LAYERS = {"query": "wq", "key": "wk", "value": "wv", "output": "wo", "gate": "w1", "up": "w3", "down": "w2"}
_BLOOM_LAYERS = {"query": "dense1", "key": "dense2", "value": "dense3", "output": "projection"}
_BLOOM_LAYERS |= {"up": "mapping", "down": "projection"}


def translate_model(recipe: Recipe, mode: str) -> None:
    if "model.arch.type" not in recipe:
        recipe.refuse("model.arch.type", f"this key is required. Choose from {', '.join(CLASSES)}.")
        return
    family, scheme = CLASSES[recipe["model.arch.type"]]
    is_bloom = family == "bloom"
    defaults = _BLOOM_DEFAULTS if is_bloom else _LLAMA_DEFAULTS
    length = recipe[f"{M}seq_length"] or (1024 if is_bloom else 2048)
    shape = {key: recipe[source] or defaults[key] for key, source in _SOURCES.items()}
    shape |= {"position_scheme": scheme, "positions": max(length, recipe[f"{M}max_position_embedding"] or 0)}
    shape |= _bloom(recipe, shape) if is_bloom else _llama(recipe, shape, length)
    if family == "llama" and recipe[f"{M}qkv_has_bias"]:
        family = "qwen2"
    elif family == "llama" and recipe["trainer.model_name"].lower().startswith("baichuan"):
        family = "baichuan"
    if family != "baichuan2" and not is_bloom:
        shape["head"] = "tied" if recipe[f"{M}tie_word_embeddings"] else "plain"
    set_shape(recipe, family, shape, _SOURCES | {"family": "model.arch.type", "kv_heads": f"{M}n_kv_heads"})

    recipe.set("data.seq_length", length, f"{M}seq_length")
    recipe.set("train.precision", PRECISIONS[recipe[f"{M}compute_dtype"]], f"{M}compute_dtype")
    _token_ids(recipe, is_bloom)
    _tokenizer(recipe, mode)
    _generation(recipe, length)
    if recipe[f"{PET}pet_type"]:
        _lora(recipe, _BLOOM_LAYERS if is_bloom else _LLAMA_LAYERS)


def _llama(recipe: Recipe, shape: dict[str, Any], length: int) -> dict[str, Any]:
    ffn = recipe[f"{M}intermediate_size"]
    if ffn is None:
        multiplier, multiple = recipe[f"{M}ffn_dim_multiplier"], recipe[f"{M}multiple_of"] or 256
        width = int((multiplier + 0.01) * 4 * shape["hidden"]) if multiplier else 4 * shape["hidden"]  # sic
        ffn = -(-(2 * width // 3) // multiple) * multiple
    found = {"ffn": ffn, "kv_heads": recipe[f"{M}n_kv_heads"] or shape["heads"], "norm_eps": recipe[f"{M}rms_norm_eps"]}
    return found | (_rope(recipe, length) if shape["position_scheme"] == "rope" else {})


def _rope(recipe: Recipe, length: int) -> dict[str, Any]:
    theta, method, key = recipe[f"{M}theta"], recipe[f"{M}extend_method"], f"{M}scaling_factor"
    scaling = None  # It is validated with the translated config, where a mistake gets its place.
    if method == "LLAMA3":
        names = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        factor, low, high, original = values = [recipe[f"{key}.{name}"] for name in names]
        if None in values:
            recipe.refuse(key, f"with LLAMA3, it is a block of {', '.join(names)}.")
        else:
            limits = {"low_frequency_factor": low, "high_frequency_factor": high, "original_positions": int(original)}
            scaling = RopeScaling.model_construct(kind="llama3", factor=factor, **limits)
    elif method in ("PI", "NTK"):
        factor = recipe[key] or max(length / (recipe[f"{M}pretrain_seqlen"] or length), 1.0)
        if method == "NTK":
            theta *= factor
        elif factor != 1:
            scaling = RopeScaling.model_construct(kind="linear", factor=factor)
    return {"rope_theta": theta, "rope_scaling": scaling}


def _bloom(recipe: Recipe, shape: dict[str, Any]) -> dict[str, Any]:
    dropout, activation = recipe[f"{M}hidden_dropout_rate"], recipe[f"{M}hidden_act"]
    recipe.set("model.dropout", dropout, f"{M}hidden_dropout_rate")
    if recipe[f"{M}attention_dropout_rate"] != dropout:
        recipe.warn(f"{M}attention_dropout_rate", f"one rate serves every place, and it is {dropout:g}.")
    if activation == "fast_gelu":
        recipe.warn(f"{M}hidden_act", "GELU itself is used, which BLOOM was trained with.")
    elif activation == "silu":
        recipe.refuse(f"{M}hidden_act", "BLOOM uses GELU. Set it to gelu.")
    return {"ffn": (recipe[f"{M}expand_ratio"] or 4) * shape["hidden"], "kv_heads": shape["heads"]}


def _token_ids(recipe: Recipe, is_bloom: bool) -> None:
    ends, pad = recipe[f"{M}eos_token_id"], recipe[f"{M}pad_token_id"]
    ends = ends if isinstance(ends, list) else [ends]
    recipe.set("generation.stop_ids", ends, f"{M}eos_token_id")
    recipe.set("data.mindrecord.end_id", next(iter(ends), None), f"{M}eos_token_id")
    recipe.set("data.mindrecord.pad_id", (3 if is_bloom else 0) if pad is None else pad)
    recipe.set("data.eod_mask_loss", is_bloom)


def _tokenizer(recipe: Recipe, mode: str) -> None:
    key = "processor.tokenizer.vocab_file"
    path, kind, start = recipe[key], recipe["processor.tokenizer.type"], recipe["processor.tokenizer.add_bos_token"]
    recipe.set("generation.add_start", kind.lower() == "llamatokenizer" if start is None else start)
    if path and kind.lower() == "llama3tokenizer" and path.endswith(".model"):  # tiktoken's format
        path = os.path.join(os.path.dirname(path), "tokenizer.json")
    is_needed = mode == "predict" or recipe.is_overridden(key)
    if path is None or is_needed or storage.may_exist(path):
        recipe.set("tokenizer.path", path, key)
    else:
        recipe.warn(key, f"there is no {path}. Only generation needs a tokenizer, so the run goes on without it.")


def _generation(recipe: Recipe, length: int) -> None:
    if recipe[f"{M}do_sample"]:
        temperature, top_k, top_p = (recipe[M + name] for name in ("temperature", "top_k", "top_p"))
        recipe.set("generation.temperature", 1.0 if temperature is None else temperature, f"{M}temperature")
        recipe.set("generation.top_k", 5 if top_k is None else top_k or None, f"{M}top_k")
        recipe.set("generation.top_p", None if top_p == 1 else top_p, f"{M}top_p")
    new_tokens, key = (
        recipe[f"{M}max_new_tokens"],
        M + ("max_length" if f"{M}max_length" in recipe else "max_decode_length"),
    )
    if new_tokens is None or recipe.is_overridden(key):
        longest = min(recipe[key] or 1024, length)
        recipe.set("generation.max_length", longest, key)
        new_tokens = new_tokens or longest
    recipe.set("generation.max_new_tokens", new_tokens, f"{M}max_new_tokens")


def _lora(recipe: Recipe, layers: dict[str, str]) -> None:
    for name in ("rank", "alpha", "dropout"):
        recipe.copy(f"lora.{name}", f"{PET}lora_{name}")
    key = f"{PET}target_modules"
    try:
        pattern = layer_pattern(recipe[key] or "$^")
    except ValueError as error:
        recipe.refuse(key, f"{error}.")
        return
    targets = [target for target, name in layers.items() if pattern.match(name)]
    if not targets or pattern.match("lm_head"):
        recipe.refuse(key, f"it must match some of {', '.join(dict.fromkeys(layers.values()))}, and not lm_head.")
    recipe.set("lora.targets", targets, key)
