"""Quick looks at the data, which need no MindSpore."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

from mindllm import storage
from mindllm.config.data import DataConfig, Source
from mindllm.config.schema import Config
from mindllm.data.formats import megatron, mindrecord
from mindllm.data.formats.records import read_records
from mindllm.data.formats.schemas import Question
from mindllm.data.preparation import cache, stored
from mindllm.data.preparation.cache import RowsManifest
from mindllm.data.preparation.encoding import Encoder
from mindllm.data.preparation.reading import Chunk, Content, FileSlice, content_of, examples
from mindllm.data.sources import Located, MissingSource, locate, patterns
from mindllm.data.types import Report
from mindllm.errors import UserError, listed
from mindllm.tokenizers import Tokenizer, fetch_tokenizer

_FILES = 16
_RECORDS = 2000  # of a source, shared among its files
_DOWNLOAD_BYTES = 64 << 20


def check_data(
    config: Config, tokenizer: Tokenizer | None = None, warn: Callable[[str], object] = lambda warning: None
) -> list[str]:
    """Look at the start of each source. Raises UserError, and returns what could not be looked at."""
    data, notes, report, found = config.data, [], Report(), {}
    if config.tokenizer.path and not tokenizer_is_here(config):
        notes.append(f"the tokenizer {config.tokenizer.path} does not exist yet")
    for number, source in enumerate(data.train + data.eval):
        if storage.is_url(source.path) and (obstacle := _obstacle_to_download(source, config)):
            notes.append(f"{source.path} was not looked at. {obstacle}")
            continue
        try:
            located = found[source] = locate(source, data)
        except MissingSource:
            notes.append(f"{source.path} does not exist yet")
            continue
        check_split(located, data, is_split=number < len(data.train) and bool(data.split or data.held_out))
        content = content_of(located, config, is_trained=number < len(data.train))
        check_content(located, content)
        encoder = Encoder(tokenizer, data, tokenizer.vocab_size, content=content) if tokenizer else None
        for file in located.files[: 1 if source.limit else _FILES]:
            _check_file(file, located, data, content, encoder, report)
        if len(located.files) > _FILES and not source.limit:
            notes.append(f"the last {len(located.files) - _FILES} files of {source.path}")
    for warning in (*warn_of_files(found, data), *report.warnings()):
        warn(warning)
    return notes


def warn_of_files(found: Mapping[Source, Located], data: DataConfig) -> list[str]:
    """Of those that are passed over, and those that look like a mistake."""
    warnings = [warning for source, located in found.items() for warning in located.warnings(source in data.train)]
    trained, held_out = (
        Counter(os.path.realpath(file) for source in sources if source in found for file in found[source].files)
        for sources in (data.train, data.eval)
    )
    if both := sorted(trained.keys() & held_out.keys()):
        warnings.append(
            f"These files are in both data.train and data.eval, so their loss is not held out: {listed(both)}"
        )
    if twice := [file for file, count in trained.items() if count > 1]:
        warnings.append(f"data.train names these files more than once, and each time is trained on: {listed(twice)}")
    return warnings


def tokenizer_is_here(config: Config) -> bool:
    """Whether `tokenizer.path` can be opened. One in a bucket is small, and is downloaded."""
    try:
        return bool(config.tokenizer.path) and fetch_tokenizer(config.tokenizer.path or "").exists()
    except storage.NoAccess:
        return False


def check_split(source: Located, data: DataConfig, *, is_split: bool) -> None:
    if source.limit and source.kind != "raw":
        raise UserError(f"`limit` counts the records of raw files, and {source.path} is tokenized. Remove it.")
    if is_split and source.kind == "prepared":
        raise UserError(f"{source.path} is already prepared, so nothing can be held out of it. Use data.eval.")
    if is_split and data.split and source.kind == "raw":
        raise UserError(f"data.split divides tokenized files, and {source.path} is raw. Use data.held_out.")


def check_content(source: Located, content: Content) -> None:
    if content == "pairs" and source.kind not in ("raw", "prepared"):
        raise UserError(f"DPO needs preference pairs, and {source.path} holds plain tokens. Name the raw files.")


def check_prepared(folder: Path, data: DataConfig) -> RowsManifest:
    manifest = cache.read_manifest(folder, RowsManifest)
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


def _check_file(
    file: Path, source: Located, data: DataConfig, content: Content, encoder: Encoder | None, report: Report
) -> None:
    note = partial(report.note, source.path)
    if source.kind == "prepared":
        check_prepared(file, data)
    elif source.kind == "mindrecord":
        mindrecord.check_header(file, data.seq_length, note)
    elif source.kind == "megatron":
        if (indexed := megatron.IndexedFile(file)).holds_sft_rows(source.format):
            indexed.check_sft_rows(data.seq_length)
    else:
        with closing(read_records(file, source.format, data.encoding, note)) as records:
            share = _RECORDS // min(len(source.files), _FILES)
            first = list(itertools.islice(records, min(share, source.limit or share)))
        chunk = Chunk(source.path, source.format, [FileSlice(0, file, records=first)], 0)
        for stretch, record, example in examples(chunk, "all", data, report, content):
            if encoder and isinstance(example, str):
                encoder.count_spelled(example, note)
            elif encoder and not isinstance(example, str | Question):
                encoder.dialogue(example, chunk, stretch, record, report)
