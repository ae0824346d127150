"""A MindFormers recipe's model, adapter, tokenizer and way of generating."""

import os
from typing import Any

from mindllm import storage
from mindllm.compat.mindformers_folder import ModelFolder
from mindllm.compat.mindformers_keys import CLASSES, DEEPSEEK, PET, PRECISIONS, SWIGLU, M
from mindllm.compat.mindformers_shape import older_rope, translate_shape
from mindllm.compat.recipe import Recipe, set_shape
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
_MEGATRON_LAYERS = dict.fromkeys(("query", "key", "value"), "linear_qkv") | {"output": "linear_proj"}
_MEGATRON_LAYERS |= {"gate": "linear_fc1", "up": "linear_fc1", "down": "linear_fc2"}
_LATENT_LAYERS = {"query": "linear_q_up_proj", "key": "linear_kv_up_proj", "value": "linear_kv_up_proj"}
_FROM_TOKENIZER_JSON = {"llama3tokenizer": ".model", "qwen2tokenizer": "vocab.json"}  # and not from this file
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "max_new_tokens", "eos_token_id")


def translate_model(recipe: Recipe, folder: ModelFolder, mode: str, length_key: str) -> int | None:
    """Returns the number of layers, if it is known."""
    name = recipe["model.arch.type"] if recipe["use_legacy"] else None
    is_bloom = name == "BloomLMHeadModel"
    if name is None:
        _assume_current_defaults(recipe, folder)
    length = recipe[length_key] or (1024 if is_bloom else 2048 if name else 4096)
    if name in (None, DEEPSEEK):
        layers = translate_shape(recipe, folder, mode, length)
    else:
        layers = _shape_of_class(recipe, name, length)
    recipe.set("data.seq_length", length, length_key)
    recipe.set("train.precision", PRECISIONS[recipe[f"{M}compute_dtype"]], f"{M}compute_dtype")
    _token_ids(recipe, is_bloom)
    _tokenizer(recipe, mode)
    _generation(recipe, length)
    if recipe[f"{PET}pet_type"]:
        _lora(recipe, name)
    return layers


def _assume_current_defaults(recipe: Recipe, folder: ModelFolder) -> None:
    defaults = {"compute_dtype": "bfloat16", "do_sample": False, "top_k": 50, "eos_token_id": []}
    for name, value in defaults.items():
        recipe.assume(M + name, value)
    for file, names in (("config.json", ("eos_token_id", "pad_token_id")), ("generation_config.json", _SAMPLING)):
        values = folder.read(file) or {}
        for name in names:
            recipe.assume(M + name, values.get(name), folder.place(file))
    recipe.raise_mistakes()


def _shape_of_class(recipe: Recipe, name: str, length: int) -> int:
    family, scheme = CLASSES[name]
    is_bloom = family == "bloom"
    defaults = _BLOOM_DEFAULTS if is_bloom else _LLAMA_DEFAULTS
    shape = {key: recipe[source] or defaults[key] for key, source in _SOURCES.items()}
    positions = recipe.spelling(f"{M}max_position_embedding", f"{M}max_position_embeddings")
    shape |= {"position_scheme": scheme, "positions": max(length, recipe[positions] or 0)}
    shape |= _bloom(recipe, shape) if is_bloom else _llama(recipe, shape, length)
    if family == "llama" and recipe[f"{M}qkv_has_bias"]:
        family = "qwen2"
    elif family == "llama" and recipe["trainer.model_name"].lower().startswith("baichuan"):
        family = "baichuan"
    if family != "baichuan2" and not is_bloom:
        shape["head"] = "tied" if recipe[f"{M}tie_word_embeddings"] else "plain"
    set_shape(recipe, family, shape, _SOURCES | {"family": "model.arch.type", "kv_heads": f"{M}n_kv_heads"})
    return shape["layers"]


def _llama(recipe: Recipe, shape: dict[str, Any], length: int) -> dict[str, Any]:
    recipe.copy("model.init_std", f"{M}init_method_std")
    ffn = recipe[f"{M}intermediate_size"]
    if ffn is None:
        multiplier, multiple = recipe[f"{M}ffn_dim_multiplier"], recipe[f"{M}multiple_of"] or 256
        width = int((multiplier + 0.01) * 4 * shape["hidden"]) if multiplier else 4 * shape["hidden"]  # sic
        ffn = -(-(2 * width // 3) // multiple) * multiple
    found = {"ffn": ffn, "kv_heads": recipe[f"{M}n_kv_heads"] or shape["heads"], "norm_eps": recipe[f"{M}rms_norm_eps"]}
    return found | (older_rope(recipe, length) if shape["position_scheme"] == "rope" else {})


def _bloom(recipe: Recipe, shape: dict[str, Any]) -> dict[str, Any]:
    dropout, activation = recipe[f"{M}hidden_dropout_rate"], recipe[f"{M}hidden_act"]
    recipe.set("model.dropout", dropout, f"{M}hidden_dropout_rate")
    if recipe[f"{M}attention_dropout_rate"] != dropout:
        recipe.warn(f"{M}attention_dropout_rate", f"one rate serves every place, and it is {dropout:g}.")
    if activation == "fast_gelu":
        recipe.warn(f"{M}hidden_act", "GELU itself is used, which BLOOM was trained with.")
    elif activation in SWIGLU:
        recipe.refuse(f"{M}hidden_act", "BLOOM uses GELU. Set it to gelu.")
    return {"ffn": (recipe[f"{M}expand_ratio"] or 4) * shape["hidden"], "kv_heads": shape["heads"]}


def _token_ids(recipe: Recipe, is_bloom: bool) -> None:
    key = _generating(recipe, "eos_token_id")
    ends, pad = recipe[key], recipe[f"{M}pad_token_id"]
    ends = ends if isinstance(ends, list) else [ends]
    recipe.set("generation.stop_ids", ends, key)
    recipe.set("data.mindrecord.end_id", next(iter(ends), None), key)
    recipe.set("data.mindrecord.pad_id", (3 if is_bloom else 0) if pad is None else pad)
    recipe.set("data.eod_mask_loss", is_bloom)


def _tokenizer(recipe: Recipe, mode: str) -> None:
    key = "processor.tokenizer.vocab_file"
    path, kind, start = recipe[key], recipe["processor.tokenizer.type"], recipe["processor.tokenizer.add_bos_token"]
    recipe.set("generation.add_start", kind.lower() == "llamatokenizer" if start is None else start)
    if path and path.endswith(_FROM_TOKENIZER_JSON.get(kind.lower(), ())):
        path = os.path.join(os.path.dirname(path), "tokenizer.json")
    is_needed = mode == "predict" or recipe.is_overridden(key)
    if path is None or is_needed or storage.may_exist(path):
        recipe.set("tokenizer.path", path, key)
    else:
        recipe.warn(key, f"there is no {path}. Only generation needs a tokenizer, so the run goes on without it.")


def _generating(recipe: Recipe, *names: str) -> str:
    given = recipe.spelling(*(block + name for block in ("generation_config.", M) for name in names))
    return given if given in recipe else M + names[0]


def _generation(recipe: Recipe, length: int) -> None:
    keys = {name: _generating(recipe, name) for name in _SAMPLING}
    recipe.copy("generation.repetition_penalty", keys["repetition_penalty"])
    if recipe[keys["do_sample"]]:
        temperature, top_k, top_p = (recipe[keys[name]] for name in ("temperature", "top_k", "top_p"))
        recipe.set("generation.temperature", 1.0 if temperature is None else temperature, keys["temperature"])
        recipe.set("generation.top_k", 5 if top_k is None else top_k or None, keys["top_k"])
        recipe.set("generation.top_p", None if top_p == 1 else top_p, keys["top_p"])
    new_tokens, key = recipe[keys["max_new_tokens"]], _generating(recipe, "max_length", "max_decode_length")
    if new_tokens is None or recipe.is_overridden(key):
        longest = min(recipe[key] or 1024, length)
        recipe.set("generation.max_length", longest, key)
        new_tokens = new_tokens or longest
    recipe.set("generation.max_new_tokens", new_tokens, keys["max_new_tokens"])


def _lora(recipe: Recipe, model_class: str | None) -> None:
    layers, head = _BLOOM_LAYERS if model_class == "BloomLMHeadModel" else _LLAMA_LAYERS, "lm_head"
    if model_class is None:
        layers, head = _MEGATRON_LAYERS | ({} if recipe[f"{M}mla_qkv_concat"] else _LATENT_LAYERS), "output_layer"
    for name in ("rank", "alpha", "dropout"):
        recipe.copy(f"lora.{name}", f"{PET}lora_{name}")
    key = f"{PET}target_modules"
    try:
        pattern = layer_pattern(recipe[key] or "$^")
    except ValueError as error:
        recipe.refuse(key, f"{error}.")
        return
    targets = [target for target, name in layers.items() if pattern.match(name)]
    if not targets or pattern.match(head):
        recipe.refuse(key, f"it must match some of {', '.join(dict.fromkeys(layers.values()))}, and not {head}.")
    recipe.set("lora.targets", targets, key)
