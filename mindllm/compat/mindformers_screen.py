"""A MindFormers recipe for a model or a loader that we lack. It gets one line, and not one for each of its keys."""

from mindllm.compat.mindformers_folder import ModelFolder
from mindllm.compat.mindformers_keys import CLASSES, DEEPSEEK, FOLDER, LOADER, LOADERS, MIND_LOADER, MODEL_TYPES, M
from mindllm.compat.recipe import Recipe
from mindllm.errors import brief
from mindllm.formats.huggingface import CONFIG

_CLASS, _TYPE = "model.arch.type", f"{M}model_type"


def screen_mindformers(recipe: Recipe) -> None:
    is_legacy = recipe.checked("use_legacy")
    if lack := (_lacking_class(recipe) if is_legacy else _lacking_type(recipe)) or _lacking_loader(recipe):
        recipe.refuse(*lack)


def _lacking_class(recipe: Recipe) -> tuple[str, str] | None:
    name, classes = recipe.checked(_CLASS), (*CLASSES, DEEPSEEK)
    if name is None:
        return _CLASS, f"this key is required, unless `use_legacy` is False. Choose from {', '.join(classes)}."
    if name not in classes:
        return _CLASS, _no_recipe(name, classes)
    if name != DEEPSEEK and (recipe.checked("moe_config.expert_num") or 1) > 1:
        return "moe_config.expert_num", f"mindllm runs no recipe for {name} with experts, such as Mixtral's."
    return None


def _lacking_type(recipe: Recipe) -> tuple[str, str] | None:
    folder, name = ModelFolder(recipe.checked(FOLDER)), recipe.checked(_TYPE)
    if name and name not in MODEL_TYPES:
        return _TYPE, _no_recipe(name, MODEL_TYPES)
    if not (name or folder.name):
        return FOLDER, f"nothing names the model. Give its Hugging Face folder here, or give {_TYPE}."
    if folder.is_absent or not folder.name:
        return None
    if (config := folder.read(CONFIG)) is None:
        return FOLDER, f"{folder.name} holds no {CONFIG}. Name the model's Hugging Face folder."
    if (stored := config.get("model_type")) not in MODEL_TYPES:
        return FOLDER, _no_recipe(stored, MODEL_TYPES)
    if name not in (None, stored):
        return _TYPE, f"{folder.name} holds a {stored} model. Remove this key, or name another folder."
    return None


def _lacking_loader(recipe: Recipe) -> tuple[str, str] | None:
    loaders = {f"{LOADER}type": (LOADERS, "data.train"), "eval_dataset.data_loader.type": ((MIND_LOADER,), "data.eval")}
    for key, (known, ours) in loaders.items():
        if (name := recipe.peek(key)) not in (None, *known):
            return key, f"mindllm has no `{brief(name)}`. Choose {' or '.join(known)}, or name the files in {ours}."
    return None


def _no_recipe(model: object, known: tuple[str, ...]) -> str:
    return f"mindllm runs no recipe for the model `{brief(model)}`, only for {', '.join(known)}."
