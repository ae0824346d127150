"""Choosing the tokenizer of a run, and training one on its data."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mindllm import console, storage
from mindllm.config.data import DataConfig
from mindllm.config.schema import Config
from mindllm.data.formats.schemas import texts
from mindllm.data.preparation import cache
from mindllm.data.preparation.cache import Trained
from mindllm.data.preparation.reading import chunks, examples
from mindllm.data.sources import Located, MissingSource, locate, stamp
from mindllm.data.types import Report
from mindllm.errors import UserError
from mindllm.tokenizers import Tokenizer, fetch_tokenizer, has_tokenizer, load_tokenizer, train_tokenizer
from mindllm.tokenizers.base import NoTokenizer

logger = logging.getLogger(__name__)


def open_tokenizer(
    config: Config, family: str | None, weights_folder: Path | None, scratch: Path | None = None
) -> Tokenizer:
    """That of `tokenizer.path`, else the weights' own, else one trained on the data, in `scratch` if that is given."""
    path, vocab = config.tokenizer.path, config.tokenizer.train_vocab
    if path:
        return load_tokenizer(fetch_tokenizer(path), family)
    if weights_folder and has_tokenizer(weights_folder):
        tokenizer = load_tokenizer(weights_folder, family)
        if vocab and config.model.weights:
            logger.info("No tokenizer is trained, because the weights in %s have their own.", weights_folder)
        return tokenizer
    if vocab:
        return load_tokenizer(_trained(config, vocab, scratch), family)
    if (end_id := config.data.mindrecord.end_id) is not None:
        return NoTokenizer(end_id)
    lacking = f"{weights_folder} holds no tokenizer" if weights_folder else "There is no tokenizer"
    raise UserError(f"{lacking}. Set tokenizer.path, or tokenizer.train_vocab to train one on the data.")


def _trained(config: Config, vocab: int, scratch: Path | None) -> Path:
    """It is never trained again unasked, because checkpoints depend on its ids."""
    data, folder = config.data, cache.place(storage.local_path(config.output_dir) / "tokenizer", scratch)

    def make(partial: Path) -> dict[str, object]:
        if folder.exists() and any(folder.iterdir()):
            raise UserError(f"{folder} holds other files. Set tokenizer.path to use them, or move them away.")
        sources = _raw_sources(data)
        with console.phase("Training the tokenizer"):
            train_tokenizer(_texts(sources, data), vocab).save(partial)
        return {"train_vocab": vocab, "stamp": _stamp(sources)}

    manifest = cache.make_once(folder, Trained, make)
    if manifest.train_vocab != vocab:
        raise UserError(
            f"{folder} was trained with tokenizer.train_vocab: {manifest.train_vocab}. "
            "Set that, delete the folder, or choose another output_dir."
        )
    with suppress(MissingSource):
        if data.train and manifest.stamp != _stamp(_raw_sources(data)):
            logger.warning("The data has changed since %s was trained. Delete that folder to train it again.", folder)
    return folder


def _raw_sources(data: DataConfig) -> list[Located]:
    return [located for source in data.train if (located := locate(source, data)).kind == "raw"]


def _stamp(sources: list[Located]) -> str:
    return stamp([file for source in sources for file in source.files])


def _texts(sources: list[Located], data: DataConfig) -> Iterator[str]:
    for chunk in chunks(sources, data, Report()):
        for *_, example in examples(chunk, "train", data, Report()):
            yield from texts(example)
