"""Loading a config file of any kind that we know. MindFormers' and the Model Zoo's are translated here, at the edge."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from mindllm.compat import mindformers, model_zoo
from mindllm.compat.mindformers_keys import MINDFORMERS
from mindllm.compat.mindformers_screen import screen_mindformers
from mindllm.compat.model_zoo import BLOCKS, MODEL_ZOO
from mindllm.compat.recipe import Recipe, Screen, Table, grouped
from mindllm.config import Config
from mindllm.config.document import Document, read_override
from mindllm.config.loading import MAX_MISTAKES, Origins, merged, read_with_bases, validate
from mindllm.errors import UserError

logger = logging.getLogger(__name__)


Source = str | os.PathLike[str]


@dataclass(frozen=True)
class Translation:
    config: Config
    origins: Origins
    recipe: Recipe | None = None
    """None for a native file."""
    mode: str | None = None
    warnings: list[str] = field(default_factory=list)
    """Each place where the run differs from what the file asks for."""

    def without_effect(self) -> dict[str, list[str]]:
        return self.recipe.without_effect() if self.recipe else {}

    def report(self, in_full: bool = False) -> None:
        reasons, file = self.without_effect(), self.origins.file
        if reasons and in_full:
            lines = "".join(f"\n  {grouped(keys)}: {reason}." for reason, keys in reasons.items())
            logger.info("These keys of %s have no effect here:%s", file, lines)
        elif reasons:
            example = next(iter(reasons.values()))[0]
            logger.info("Keys of %s such as %s have no effect here. `mindllm check` lists them.", file, example)
        for warning in self.warnings:
            logger.warning(warning)


def load_config(path: Source, overrides: Sequence[str] = ()) -> Config:
    """Read a YAML file of ours, of MindFormers or of the Model Zoo, and apply `key.path=value` overrides."""
    translation = translate(path, overrides)
    translation.report(in_full=True)
    return translation.config


def translate(path: Source, overrides: Sequence[str] = ()) -> Translation:
    """An override may name a legacy key, which changes the file, or a native one, which changes the translation."""
    files, changes = read_with_bases(path), [read_override(override) for override in overrides]
    whole = _joined(files)
    if tool := _other_tool(whole):
        raise UserError(
            f"{path} is a recipe of {tool}, which mindllm does not read. Write one of mindllm's: its keys stand beside "
            f'{tool}\'s in docs/migration.md, under "LLaMA-Factory and ms-swift". The data files need no change.'
        )
    if whole.values.keys() >= {"training", "parallelism"}:
        raise UserError(
            f"{path} is a recipe for MindFormers' PyNative trainer, which mindllm does not read. Take the model's "
            "graph-mode recipe, which has `runner_config` and `parallel_config`, or start with `mindllm init`."
        )
    if (kind := _kind(whole)) is None:
        return Translation(*validate(Config, str(path), [*files, *changes]))
    table, screen, translator = kind
    recipe = Recipe(str(path), table, whole, changes, screen)
    for key, rule in table.items():
        if rule.to:
            recipe.copy(rule.to, key)
    mode = translator(recipe)
    recipe.raise_mistakes()
    repeats = [f"{message} The last one counts." for file in files for message in file.duplicates[:MAX_MISTAKES]]
    return Translation(
        *validate(Config, str(path), [recipe.translated, *recipe.native]), recipe, mode, repeats + recipe.warnings
    )


def is_legacy(path: Source) -> bool:
    return _kind(_joined(read_with_bases(path))) is not None


def _joined(files: list[Document]) -> Document:
    places = {key: place for file in files for key, place in file.places.items()}
    return Document(functools.reduce(merged, (file.values for file in files)), places)


def _kind(file: Document) -> tuple[Table, Screen | None, Callable[[Recipe], str]] | None:
    model = file.values.get("model")
    has_their_model = isinstance(model, dict) and model.keys() & {"model_config", "arch"}
    if has_their_model or file.values.keys() & {"runner_config", "use_legacy"}:
        return MINDFORMERS, screen_mindformers, mindformers.translate
    if file.values.keys() & BLOCKS:
        return MODEL_ZOO, None, model_zoo.translate
    return None


def _other_tool(file: Document) -> str | None:
    keys = file.values.keys()
    if keys & {"model_name_or_path", "finetuning_type", "cutoff_len"}:
        return "LLaMA-Factory"
    is_swift = keys & {"train_type", "tuner_type", "rlhf_type"} or (
        isinstance(file.values.get("model"), str) and "dataset" in keys
    )
    return "ms-swift" if is_swift else None
