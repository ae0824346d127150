"""A MindFormers recipe's datasets: MindRecord, Hugging Face's and Megatron's."""

import os
from typing import Any

from mindllm import storage
from mindllm.compat.mindformers_keys import (
    ALPACA,
    FOLDER,
    HANDLER,
    HF_LOADER,
    LOADER,
    MEGATRON,
    MEGATRON_LOADER,
    MIND_LOADER,
    PACKING,
    TRAINING_MODES,
    M,
)
from mindllm.compat.recipe import Recipe
from mindllm.formats.hubs import is_hub_id

_FILES, _HELD_OUT = f"{LOADER}dataset_dir", "eval_dataset.data_loader.dataset_dir"
_FILE_KINDS = ("json", "csv", "parquet", "arrow", "text")  # which `load_dataset` takes in place of a path
_LENGTHS = {HF_LOADER: (PACKING, ALPACA), MEGATRON_LOADER: (MEGATRON,)}


def length_key(recipe: Recipe) -> str:
    """The key that gives the tokens of a row."""
    return recipe.spelling(*(f"{block}seq_length" for block in (*_LENGTHS.get(_loader(recipe), ()), M)))


def epoch_rows(recipe: Recipe) -> tuple[int | None, str]:
    """The rows of an epoch, unless the data decides, and the key that gives them."""
    key, sizes = f"{LOADER}num_samples", f"{LOADER}sizes"
    if key not in recipe and _loader(recipe) == MEGATRON_LOADER and sizes in recipe:
        return recipe[sizes][0], sizes
    return recipe[key], key


def translate_data(recipe: Recipe, mode: str) -> None:
    recipe.set("data.packing", False)
    recipe.set("data.mask", "segments")
    if mode not in TRAINING_MODES:
        return recipe.copy("data.eval", _HELD_OUT)
    {MIND_LOADER: _mindrecord, HF_LOADER: _hugging_face, MEGATRON_LOADER: _megatron}[recipe[f"{LOADER}type"]](recipe)
    _compressed_mask(recipe)
    if recipe["do_eval"]:
        recipe.copy("data.eval", _HELD_OUT)
        _eval_interval(recipe)
    elif recipe.existing_path(_HELD_OUT):  # for `mindllm eval`
        recipe.copy("data.eval", _HELD_OUT)


def _loader(recipe: Recipe) -> str:
    return recipe.peek(f"{LOADER}type") or MIND_LOADER


def _compressed_mask(recipe: Recipe) -> None:
    """MindFormers takes the ends of samples from a column, which we do not read."""
    key = f"{M}use_eod_attn_mask_compression"
    remedies = {
        MIND_LOADER: "train_dataset.eod_reset, with eod_token_id",
        HF_LOADER: f"{LOADER}create_compressed_eod_mask, with a PackingHandler",
        MEGATRON_LOADER: f"{MEGATRON}create_compressed_eod_mask",
    }
    if recipe[key] and not recipe.translated.values["data"].get("reset_attention_mask"):
        remedy = f"To keep a row's samples apart, set {remedies[_loader(recipe)]}."
        recipe.warn(key, f"no `actual_seq_len` column is read, so attention spans the whole row. {remedy}")


def _mindrecord(recipe: Recipe) -> None:
    recipe.copy("data.train", _FILES)
    recipe.assume(key := f"{M}input_sliced_sig", not recipe["use_legacy"])
    if _FILES in recipe and recipe[key]:
        cause = "mindllm shifts the labels of MindRecord rows itself, and this model takes them shifted"
        recipe.refuse(key, f"{cause}. Set it to False for rows of seq_length + 1 unshifted ids, or use {HF_LOADER}.")
    if recipe["train_dataset.eod_reset"]:
        recipe.set("data.reset_position_ids", True)
        recipe.set("data.reset_attention_mask", True)
        recipe.copy("data.mindrecord.end_id", "train_dataset.eod_token_id")


def _hugging_face(recipe: Recipe) -> None:
    paths, key = (_listed(recipe[_FILES]), _FILES) if _FILES in recipe else _dataset_files(recipe)
    recipe.set("data.train", [{"path": path} | _limit(recipe, len(paths)) for path in paths], key)
    recipe.set("data.shuffle", bool(recipe[f"{LOADER}shuffle"]))
    recipe.set("data.mindrecord.end_id", None)  # Text cannot do without a tokenizer.
    if recipe[f"{ALPACA}type"]:
        recipe.set("data.format", "alpaca")
        recipe.warn(f"{ALPACA}type", "records are put in the tokenizer's chat format, and not in the handler's prompt.")
        if path := recipe[f"{ALPACA}tokenizer.{FOLDER}"]:
            recipe.set("tokenizer.path", path, f"{ALPACA}tokenizer.{FOLDER}")
    if recipe[f"{PACKING}type"]:
        recipe.set("data.packing", True)
        recipe.set("data.reset_attention_mask", _is_given_a_mask(recipe))
        recipe.set("data.reset_position_ids", recipe[f"{M}use_eod_reset"])


def _dataset_files(recipe: Recipe) -> tuple[list[str], str]:
    """What `datasets` would load, and the key that names it."""
    key, split = recipe.spelling(f"{LOADER}path", f"{LOADER}dataset_path"), recipe[f"{LOADER}split"]
    root, files = "" if recipe[key] in _FILE_KINDS else recipe[key] or "", recipe[f"{LOADER}data_files"]
    if is_hub_id(root):
        remedy = f"`hf download {root} --repo-type dataset --local-dir {root}`"
        recipe.warn(key, f"mindllm downloads no datasets, and reads this as a folder. Fetch it with {remedy}.")
    root = os.path.join(root, recipe[f"{LOADER}data_dir"]) if f"{LOADER}data_dir" in recipe else root
    by_split = files if isinstance(files, dict) else {"train": files}
    if split not in by_split:
        recipe.refuse(f"{LOADER}split", "only whole files are read. Name them in `data_files`, and set this to train.")
    if names := by_split.get(split):
        paths = [name if storage.is_url(name) else os.path.join(root, name) for name in _listed(names)]
        return paths, f"{LOADER}data_files"
    if root and (storage.local_path(root) / "dataset_dict.json").is_file():  # which has a folder for each split
        root = os.path.join(root, split)
    return [root] if root else [], key


def _limit(recipe: Recipe, sources: int) -> dict[str, int]:
    key = f"{HANDLER}take.n"
    if not (recipe[f"{HANDLER}take.type"] or key in recipe):
        return {}
    handlers = [given for given in recipe if given.startswith(HANDLER) and given.endswith(".type")]
    if key not in recipe or f"{HANDLER}take.type" in handlers[1:] or sources > 1:
        recipe.refuse(key, "`take` needs this key, the first place among the handlers, and a single path or glob.")
        recipe.raise_mistakes()
    return {"limit": recipe[key]}


def _is_given_a_mask(recipe: Recipe) -> bool:
    """Packed rows always have one, but it counts only if it is among the model's arguments."""
    if arguments := recipe["train_dataset.construct_args_key"]:
        return not {"attention_mask", "actual_seq_len"}.isdisjoint(arguments)
    return recipe[f"{LOADER}create_attention_mask"] or recipe[f"{LOADER}create_compressed_eod_mask"]


def _megatron(recipe: Recipe) -> None:
    key = _FILES if _FILES in recipe else f"{MEGATRON}data_path"
    recipe.set("data.train", _blend(_listed(recipe[key] or [])), key)
    recipe.set("data.format", "megatron")
    recipe.set("data.shuffle", True)  # Megatron's dataset does, whatever its loader says.
    if (split := recipe[f"{MEGATRON}split"]) and split.replace(" ", "") != "1,0,0":
        recipe.copy("data.split", f"{MEGATRON}split")

    has_mask = recipe[f"{MEGATRON}create_attention_mask"] is not False
    isolates = recipe[f"{MEGATRON}create_compressed_eod_mask"] or (
        has_mask and recipe[f"{MEGATRON}reset_attention_mask"]
    )
    at_ends = {name: recipe[MEGATRON + name] for name in ("eod_mask_loss", "reset_position_ids")}
    at_ends["reset_attention_mask"] = bool(isolates)
    for name, value in at_ends.items():
        recipe.set(f"data.{name}", value, MEGATRON + name)
    if (end := recipe[f"{MEGATRON}eod"]) < 0 and any(at_ends.values()):
        recipe.refuse(f"{MEGATRON}eod", "masks and positions need the id that ends a document. Give it here.")
    recipe.set("data.mindrecord.end_id", max(end, 0), f"{MEGATRON}eod")
    if recipe[f"{MEGATRON}pad"] >= 0:
        recipe.warn(f"{MEGATRON}pad", "these rows have no padding, so this id is trained like any other.")


def _blend(items: list[Any]) -> list[dict[str, Any]]:
    """Megatron's list holds prefixes, or a weight before each."""
    try:
        pairs = list(zip(map(float, items[::2]), items[1::2], strict=True))
    except ValueError:
        return [{"path": str(item).strip()} for item in items]
    return [{"path": str(path).strip()} | ({"weight": weight} if len(pairs) > 1 else {}) for weight, path in pairs]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _eval_interval(recipe: Recipe) -> None:
    steps, epochs = recipe["eval_step_interval"] or 100, "eval_epoch_interval"
    if steps > 0:
        recipe.set("train.eval_every", steps, "eval_step_interval")
    elif 0 < (recipe[epochs] or 0) < recipe["runner_config.epochs"]:
        recipe.set("train.eval_every", "epoch", epochs)
        if recipe[epochs] > 1:
            recipe.warn(epochs, "the run is evaluated after every epoch.")
