"""From the `data` block to rows. Raw sources are tokenized and packed; tokenized ones are checked where they lie."""

import functools
import hashlib
import json
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mindllm import console, extensions, host, storage
from mindllm.config.data import FORMATS, Source, split_shares
from mindllm.config.schema import Config
from mindllm.data.checks import check_content, check_prepared, check_split, warn_of_files
from mindllm.data.dataset import Dataset, join
from mindllm.data.formats import chid, megatron, mindrecord
from mindllm.data.preparation import cache, stored
from mindllm.data.preparation.cache import CountsManifest, RowsManifest
from mindllm.data.preparation.encoding import TOO_LONG, Encoder
from mindllm.data.preparation.reading import Content, Part, content_of
from mindllm.data.preparation.workers import ShardWriter
from mindllm.data.questions import Questions
from mindllm.data.sources import MANIFEST, Located, MissingSource, locate, stamp
from mindllm.data.types import IGNORE, PackedSequence, Report
from mindllm.errors import UserError, brief
from mindllm.tokenizers import Tokenizer

logger = logging.getLogger(__name__)


# How files become rows. A run keeps the version that it began with. In 1, documents have no start token, one shard
# holds all rows, and a MindRecord's `target_ids` are not read.
ROWS_VERSION = 2
InPlace = megatron.StreamRows | megatron.SftRows | mindrecord.ForeignRows


@dataclass(frozen=True)
class PreparedData:
    train: Dataset | None
    eval: dict[str, Dataset]  # by source
    rows_version: int = ROWS_VERSION
    warnings: Sequence[str] = ()
    new: Sequence[Path] = ()  # what this process has added to output_dir

    def discard_new(self) -> None:
        for path in self.new:
            storage.remove(path)

    @property
    def report(self) -> Report:
        """Of the training data, or of the held-out data where there is no other."""
        return self.train.report if self.train else Report.total(rows.report for rows in self.eval.values())

    def summary(self) -> str:
        named = {"train": self.train} | {f"eval {name}": rows for name, rows in self.eval.items()}
        return "\n".join(f"{name}: {rows.report.summary()}" for name, rows in named.items() if rows)

    def as_json(self) -> dict[str, Any]:
        held_out = {name: rows.report.as_json() for name, rows in self.eval.items()}
        return self.report.as_json() | {"eval": held_out, "warnings": list(self.warnings)}


def prepare(
    config: Config,
    tokenizer: Tokenizer,
    vocab: int,
    *,
    rows_version: int = ROWS_VERSION,
    trains: bool = True,
    scratch: Path | None = None,
) -> PreparedData:
    """The rows of `config.data`, for a model with `vocab` ids. Work done earlier in `output_dir` is reused.

    New work goes there too, unless there is a `scratch` folder.
    """
    data, preparer = config.data, _Preparer(config, tokenizer, vocab, rows_version, scratch)
    if not data.train and not data.eval:
        raise UserError("There is no data. List files in data.train or data.eval.")
    part: Part = "train" if data.held_out or data.split else "all"
    train = None
    if trains and (weights := tuple(source.weight for source in data.train if source.weight)):
        train = join([preparer.rows([source], part) for source in data.train], weights)
    elif trains and data.train:
        train = preparer.rows(data.train, part)
    if train:
        _warn_of_many_cuts(train, data.seq_length)
    held_out = {source.path: preparer.held_out(source) for source in data.eval}
    for name, rows in held_out.items() if train else ():
        if isinstance(rows, Questions) and not rows.has_answers:
            raise UserError(f"{name} has no answers, so training cannot score it. Name a split that has them.")
    if data.held_out or (data.split and split_shares(data.split)[1]):
        held_out |= {f"{source.path} (held out)": preparer.rows([source], "held_out") for source in data.train}
    reports = [rows.report for rows in (train, *held_out.values()) if rows]
    warnings = [*warn_of_files(preparer.located, data), *Report.total(reports).warnings()]
    for warning in warnings:
        logger.warning("%s.", warning)
    return PreparedData(train, held_out, rows_version, warnings, preparer.new)


def publish(config: Config) -> None:
    """Upload the tokenizer and the rows that were made here, if `output_dir` is a URL. One node of a job does this."""
    output = storage.local_path(config.output_dir)
    for manifest in (*output.glob(f"tokenizer/{MANIFEST}"), *output.glob(f"data/[!.]*/{MANIFEST}")):
        storage.publish(manifest.parent, last=MANIFEST)


class _Preparer:
    def __init__(
        self, config: Config, tokenizer: Tokenizer, vocab: int, rows_version: int, scratch: Path | None
    ) -> None:
        self.data, self.tokenizer, self.vocab, self.rows_version = config.data, tokenizer, vocab, rows_version
        self.config, self.allows_changes = config, config.checkpoint.allow_changes
        self.located: dict[Source, Located] = {}
        self.root, self.scratch = storage.local_path(config.output_dir) / "data", scratch
        self.new: list[Path] = []

    def held_out(self, source: Source) -> Dataset:
        try:
            located = self.located[source] = locate(source, self.data)
        except MissingSource:
            return self.rows([source], "all")
        if (content := content_of(located, self.config, is_trained=False)) != "questions":
            return self.rows([source], "all", None if located.kind == "prepared" else content)
        rows = Questions(located, self.data, self.tokenizer)
        for index in range(len(rows)):
            self._check_ids(rows[index], rows.files)
        return rows

    def rows(self, sources: Sequence[Source], part: Part, content: Content | None = None) -> Dataset:
        """The rows of some sources together. The raw ones are packed with one another.

        By default, they are read for what the job trains on.
        """
        content = content or ("pairs" if self.config.dpo else "text")
        host.allow_open_files()  # Each stays open, and a corpus can have thousands.
        raw: list[Source] = []
        parts: list[Dataset] = []
        for source in sources:
            try:
                located = locate(source, self.data)
            except MissingSource:
                located = None  # Its prepared rows may still be there.
            if located:
                self.located[source] = located
                check_split(located, self.data, is_split=part != "all")
                check_content(located, content)
            if located is None or located.kind == "raw":
                raw.append(source)
            elif located.kind == "prepared":
                parts.append(self._open(located.files[0]))
                if len(parts[-1]) and parts[-1][0].has_pairs != (content == "pairs"):
                    lack = "without" if content == "pairs" else "with"
                    raise UserError(f"{source.path} was prepared {lack} `dpo`. Name the files that it was made from.")
            else:
                parts.append(join([self._in_place(file, located, part) for file in located.files]))
                _require_targets(parts[-1].report, _name(source.path, part))
        return join([self._raw(raw, part, content), *parts] if raw else parts)

    def _raw(self, sources: Sequence[Source], part: Part, content: Content) -> Dataset:
        """The folder is named after the settings and the files' contents, so other rows never take its place."""
        data, tokenizer, is_old = self.data, self.tokenizer, self.rows_version == 1
        settings = {
            "sources": [[source.path, source.format or data.format] for source in sources],
            "chat_template": tokenizer.chat_template,
            **data.model_dump(include={"packing", "encoding", "chat_format", "skip_bad_records"}),
        }
        if any(source.limit for source in sources):  # Other folders keep their names.
            settings["limits"] = [source.limit for source in sources]
        if content == "pairs":
            settings["pairs"] = True
        old_folder = self._folder(sources[0].path, part, settings, 1)[0]  # named after the settings alone
        settings |= {"parse_special_tokens": data.parse_special_tokens, "tokenizer_settings": tokenizer.settings_digest}
        stem, settings = self._folder(sources[0].path, part, settings, self.rows_version)
        name = _name(", ".join(source.path for source in sources), part)
        try:
            located = [locate(source, data) for source in sources]
        except MissingSource as error:
            made = [*self.root.glob(f"{stem.name}-*/{MANIFEST}"), *old_folder.glob(MANIFEST)]
            if not made:
                raise
            newest = max(made, key=lambda manifest: manifest.stat().st_mtime_ns).parent
            logger.warning("%s is gone, so the rows prepared earlier in %s are used.", error.path, newest)
            return self._open(newest)
        files = [file for source in located for file in source.files]
        code = [extensions.module_file("formats", each.format) for each in located if each.format not in FORMATS]
        inputs = files + code + [answers for file in files if (answers := chid.answers_file(file))]
        state = stamp(inputs)

        def make(partial: Path) -> dict[str, Any]:
            encoder = Encoder(tokenizer, data, self.vocab, None if is_old else tokenizer.opening_id, content)
            with console.progress(f"Preparing {name}, bytes", sum(file.stat().st_size for file in files)) as advance:
                counter = ShardWriter(encoder, part, partial).write_all(located, advance, as_one=is_old)
            if stamp(inputs) != state:
                raise UserError(f"{name} changed while it was read. Run this again once it is complete.")
            _require_targets(counter.report, name)
            place = (
                "for this command alone. `mindllm prepare` keeps its work."
                if self.scratch
                else f"in {storage.address(folder)}"
            )
            logger.info("Prepared %s %s", name, place)
            origin = {"settings": settings, "stamp": state, "files": list(map(storage.address, files))}
            return origin | counter.save(partial)

        # Conversations would now come out otherwise, so an older run's rows are not made again for a new date.
        if is_old and not data.parse_special_tokens and (manifest := cache.find(old_folder, RowsManifest)):
            if manifest.stamp == state:
                return self._open(old_folder)
            if not self.allows_changes:
                logger.warning(
                    "%s may have changed. This run goes on with the rows that it began with. "
                    "To make them again, add checkpoint.allow_changes=true.",
                    name,
                )
                return self._open(old_folder)
        digest = cache.content_digest(inputs, self._note(f".{state}.digest"))
        folder = stem.with_name(f"{stem.name}-{digest[:10]}")
        return self._open(self._make_once(folder, RowsManifest, make)[0])

    def _make_once(
        self, folder: Path, kind: type[cache.Kind], make: Callable[[Path], dict[str, Any]]
    ) -> tuple[Path, cache.Kind]:
        def make_new(partial: Path) -> dict[str, Any]:
            self.new += [folder, cache.lock_file(folder)]
            return make(partial)

        folder = cache.place(folder, self.scratch)
        return folder, cache.make_once(folder, kind, make_new)

    def _note(self, name: str) -> Path:
        """A small file that spares a later command some reading."""
        if (self.root / name).exists():
            return self.root / name
        self.new.append(path := (self.scratch or self.root) / name)
        return path

    def _open(self, folder: Path) -> Dataset:
        manifest = check_prepared(folder, self.data)
        if manifest.settings.tokenizer != self.tokenizer.fingerprint:
            raise UserError(
                f"{folder} was prepared with another tokenizer ({brief(manifest.settings.tokenizer)}; this one is "
                f"{self.tokenizer.fingerprint}), so every id from record 1 on would be misread. "
                "Set tokenizer.path to that tokenizer, or prepare the raw files again."
            )
        stored.verify_once(folder, manifest, self._note)
        rows = stored.open_written(folder, manifest, self.tokenizer.pad_id)
        if manifest.largest_id >= self.vocab:
            for index in range(len(rows)):
                self._check_ids(rows[index], rows.files)
        return rows

    def _in_place(self, file: Path, source: Located, part: Part) -> Dataset:
        """One pass checks every id and counts the targets. Only the counts are stored."""
        report = Report()
        if source.kind == "megatron":
            rows, files = self._megatron(file, source, part, report), [file.with_suffix(".bin"), file]
        else:
            columns, count = mindrecord.check_header(
                file, self.data.seq_length, functools.partial(report.note, source.path)
            )
            reader = mindrecord.Reader(
                file, [name for name in columns if name != "target_ids" or self.rows_version > 1]
            )
            rows = mindrecord.ForeignRows(
                reader, self._range(count, part), self.data, self.tokenizer.end_id, self.tokenizer.pad_id
            )
            files = [file]
        settings = {"sources": [[storage.address(file), source.format]], "vocab": self.vocab}
        folder, settings = self._folder(
            str(file), part, settings | self.data.model_dump(include={"mindrecord"}, mode="json"), self.rows_version
        )
        state, names, name = stamp(files), [str(files[0])], _name(str(files[0]), part)
        folder = folder.with_name(f"{folder.name}-{state[:10]}")

        def make(partial: Path) -> dict[str, Any]:
            if not isinstance(rows, mindrecord.ForeignRows):
                rows.file.check_index(len(rows.file))
            counter = stored.RowCounter(report, self.data.seq_length)
            with console.progress(f"Checking {name}, rows", len(rows)) as advance:
                for index in range(len(rows)):
                    self._check_ids(row := rows[index], names)
                    counter.add(row)
                    advance()
            return {"settings": settings, "stamp": state} | counter.save(partial)

        folder, manifest = self._make_once(folder, CountsManifest, make)
        if manifest.report.rows != len(rows):
            raise UserError(f"{folder} does not count the rows that {file} has. Delete that folder.")
        return stored.open_tallied(folder, manifest, rows.__getitem__, names, self.tokenizer.pad_id)

    def _megatron(self, index: Path, source: Located, part: Part, report: Report) -> InPlace:
        file = megatron.IndexedFile(index)
        sequences = self._range(len(file), part)
        if file.holds_sft_rows(source.format):
            return megatron.SftRows(file, sequences, self.data)
        data, named = self.data, self.data.mindrecord.end_id
        end_id = self.tokenizer.end_id if named is None else named
        # MindFormers' recipes name an arbitrary end id where nothing depends on it.
        is_telling = named is None or data.eod_mask_loss or data.isolates_samples or data.restarts_positions
        file.check_tokenizer(self.tokenizer.vocab_size, end_id if is_telling else None)
        rows = megatron.StreamRows(file, sequences, data, end_id)
        if rows.size > len(rows) * self.data.seq_length + 1:
            report.cut("the last tokens do not fill data.seq_length", f"{file.path}, record {sequences.stop}")
        return rows

    def _range(self, count: int, part: Part) -> range:
        """The records of a tokenized file that belong to a part. The held-out ones come after the others."""
        if part == "all":
            return range(count)
        split = self.data.split or f"{1 - self.data.held_out:.12f},{self.data.held_out:.12f}"
        _, train_end, held_out_end, _ = megatron.split_bounds(split, count)
        return range(train_end) if part == "train" else range(train_end, held_out_end)

    def _folder(self, path: str, part: Part, settings: dict[str, Any], version: int) -> tuple[Path, dict[str, Any]]:
        """A folder named after everything that decides its rows, except the contents of the files."""
        keys = {"seq_length", "eod_mask_loss"} | (set() if part == "all" else {"held_out", "split"})
        settings = settings | self.data.model_dump(include=keys)
        settings |= {"part": part, "tokenizer": self.tokenizer.fingerprint}
        digest = hashlib.sha256(json.dumps([version, settings], sort_keys=True).encode()).hexdigest()
        stem = re.sub(r"[^\w-]", "", Path(path).name.partition(".")[0])[:40] or "files"
        return self.root / f"{stem}-{part}-{digest[:10]}", settings

    def _check_ids(self, row: PackedSequence, files: Sequence[str]) -> None:
        for values, allowed in ((row.tokens, 0), (row.labels, IGNORE)):
            outside = np.flatnonzero(((values < 0) & (values != allowed)) | (values >= self.vocab))
            if len(outside):
                origin = row.origins[row.lengths.cumsum().searchsorted(outside[0], "right")]
                raise UserError(
                    f"{files[origin.file]}, record {origin.record}: token id {values[outside[0]]} is outside the "
                    f"model's vocabulary of {self.vocab}. Use the tokenizer and model that the data was made for."
                )


def _warn_of_many_cuts(rows: Dataset, seq_length: int) -> None:
    cut = rows.report.cuts[TOO_LONG]
    if 10 * cut > len(rows) and 10 * cut > (samples := rows.counts(np.arange(len(rows)))[:, 1].sum()):
        message = "%d of %d samples are cut at %d tokens, so their replies never learn to stop. Raise data.seq_length."
        logger.warning(message, cut, samples, seq_length)


def _require_targets(report: Report, name: str) -> None:
    if not report.targets:
        raise UserError(
            "\n  ".join([f"There is nothing to learn from in {name}.", *report.losses(), *report.warnings()])
        )


def _name(paths: str, part: Part) -> str:
    return f"the held-out part of {paths}" if part == "held_out" else paths
