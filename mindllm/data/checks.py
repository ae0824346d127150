"""Quick looks at the data, which need neither MindSpore nor a tokenizer."""

import itertools
from contextlib import closing
from pathlib import Path

from mindllm import storage
from mindllm.config.data import DataConfig, Source
from mindllm.config.schema import Config
from mindllm.data.formats import megatron, mindrecord
from mindllm.data.formats.records import read_records
from mindllm.data.preparation import cache, stored
from mindllm.data.preparation.cache import Written
from mindllm.data.preparation.encoding import Chunk, examples
from mindllm.data.sources import Located, MissingSource, locate, patterns
from mindllm.errors import UserError
from mindllm.tokenizers import fetch_tokenizer

_FILES = 16
_RECORDS = 100
_DOWNLOAD_BYTES = 64 << 20


def check_data(config: Config) -> list[str]:
    """Look at the start of each source. Raises UserError, and returns what could not be looked at."""
    data, notes = config.data, []
    if config.tokenizer.path and not tokenizer_is_here(config):
        notes.append(f"the tokenizer {config.tokenizer.path} does not exist yet")
    for number, source in enumerate(data.train + data.eval):
        if storage.is_url(source.path) and (obstacle := _obstacle_to_download(source, config)):
            notes.append(f"{source.path} was not looked at. {obstacle}")
            continue
        try:
            located = locate(source, data)
        except MissingSource:
            notes.append(f"{source.path} does not exist yet")
            continue
        check_split(located, data, is_split=number < len(data.train) and bool(data.split or data.held_out))
        for file in located.files[:_FILES]:
            _check_file(file, located, data)
        if len(located.files) > _FILES:
            notes.append(f"the last {len(located.files) - _FILES} files of {source.path}")
    return notes


def tokenizer_is_here(config: Config) -> bool:
    """Whether `tokenizer.path` can be opened. One in a bucket is small, and is downloaded."""
    try:
        return bool(config.tokenizer.path) and fetch_tokenizer(config.tokenizer.path or "").exists()
    except storage.NoAccess:
        return False


def check_split(source: Located, data: DataConfig, *, is_split: bool) -> None:
    if is_split and source.kind == "prepared":
        raise UserError(f"{source.path} is already prepared, so nothing can be held out of it. Use data.eval.")
    if is_split and data.split and source.kind == "raw":
        raise UserError(f"data.split divides tokenized files, and {source.path} is raw. Use data.held_out.")


def check_prepared(folder: Path, data: DataConfig) -> Written:
    manifest = cache.read_manifest(folder, Written)
    stored.shards(folder, manifest)
    for key in ("seq_length", "packing", "eod_mask_loss"):
        if (value := getattr(manifest.settings, key)) != getattr(data, key):
            raise UserError(f"{folder} was prepared with data.{key}: {str(value).lower()}. Set that, or prepare again.")
    return manifest


def _obstacle_to_download(source: Source, config: Config) -> str | None:
    if storage.local_path(config.output_dir).is_relative_to(storage.local_path(source.path)):
        raise UserError(f"output_dir lies within {source.path}, and would be read as data. Choose another output_dir.")
    try:
        size = sum(storage.listing(*patterns(source.path)).values())
    except storage.NoAccess as error:
        return str(error)
    return f"Its {size / 1e9:.3g} GB are downloaded when they are needed." if size > _DOWNLOAD_BYTES else None


def _check_file(file: Path, source: Located, data: DataConfig) -> None:
    if source.kind == "prepared":
        check_prepared(file, data)
    elif source.kind == "mindrecord":
        mindrecord.check_header(file, data.seq_length)
    elif source.kind == "megatron":
        if (indexed := megatron.IndexedFile(file)).holds_sft_rows(source.format):
            indexed.check_sft_rows(data.seq_length)
    else:
        with closing(read_records(file, source.format, data.encoding)) as records:
            list(examples(Chunk(0, file, source.format, itertools.islice(records, _RECORDS)), data))
