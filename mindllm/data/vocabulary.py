"""Choosing the tokenizer of a run, and training one on its data."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mindllm import console
from mindllm.config.data import DataConfig
from mindllm.config.schema import Config
from mindllm.data import prepared
from mindllm.data.encoding import chunks, refuse
from mindllm.data.examples import interpret, texts
from mindllm.data.files import Located, MissingSource, locate, stamp
from mindllm.data.records import BadRecord
from mindllm.errors import UserError
from mindllm.tokenizers import Tokenizer, has_tokenizer, load_tokenizer, train_tokenizer

logger = logging.getLogger(__name__)


def open_tokenizer(config: Config, family: str | None, weights_folder: Path | None) -> Tokenizer:
    """That of `tokenizer.path`, else one trained on the data, else the weights' own."""
    if config.tokenizer.path:
        return load_tokenizer(Path(config.tokenizer.path).expanduser(), family)
    if config.tokenizer.train_vocab:
        return load_tokenizer(_trained(config, config.tokenizer.train_vocab), family)
    if weights_folder and has_tokenizer(weights_folder):
        return load_tokenizer(weights_folder, family)
    lacking = f"{weights_folder} holds no tokenizer" if weights_folder else "There is no tokenizer"
    raise UserError(f"{lacking}. Set tokenizer.path, or tokenizer.train_vocab to train one on the data.")


def _trained(config: Config, vocab: int) -> Path:
    """It is never trained again unasked, because checkpoints depend on its ids."""
    data, folder = config.data, Path(config.output_dir) / "tokenizer"

    def make(partial: Path) -> prepared.Manifest:
        if folder.exists() and any(folder.iterdir()):
            raise UserError(f"{folder} holds other files. Set tokenizer.path to use them, or move them away.")
        sources = _raw_sources(data)
        with console.phase("Training the tokenizer"):
            train_tokenizer(_texts(sources, data), vocab).save(partial)
        return {"train_vocab": vocab, "stamp": _stamp(sources)}

    manifest = prepared.make_once(folder, lambda manifest: True, make)
    if manifest["train_vocab"] != vocab:
        raise UserError(
            f"{folder} was trained with tokenizer.train_vocab: {manifest['train_vocab']}. "
            "Set that, delete the folder, or choose another output_dir."
        )
    with suppress(MissingSource):
        if data.train and manifest["stamp"] != _stamp(_raw_sources(data)):
            logger.warning("The data has changed since %s was trained. Delete that folder to train it again.", folder)
    return folder


def _raw_sources(data: DataConfig) -> list[Located]:
    return [located for source in data.train if (located := locate(source, data)).kind == "raw"]


def _stamp(sources: list[Located]) -> str:
    return stamp([file for source in sources for file in source.files])


def _texts(sources: list[Located], data: DataConfig) -> Iterator[str]:
    for chunk in chunks(sources, "train", data, lambda size: None):
        for record in chunk.records:
            try:
                yield from texts(interpret(record.value, chunk.format))
            except BadRecord as error:
                if not data.skip_bad_records:
                    raise refuse(record, chunk.path, error) from None
