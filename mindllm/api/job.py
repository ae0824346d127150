"""From a config to the architecture, the weights and the tokenizer that it names."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mindllm import checkpoint, console, data, host, planning, runtime, storage
from mindllm.checkpoint import OpenModel
from mindllm.compat import translate
from mindllm.config import Config, dump_config
from mindllm.config.cluster import ParallelConfig
from mindllm.config.data import DataConfig
from mindllm.config.loading import Origins, with_overrides
from mindllm.config.model import ModelConfig
from mindllm.config.section import changed
from mindllm.data.sources import MissingSource, locate
from mindllm.errors import UserError
from mindllm.families import resolve_architecture
from mindllm.formats import hubs
from mindllm.planning.chips import find_chip
from mindllm.spec.architecture import Architecture
from mindllm.tokenizers import Tokenizer, has_tokenizer, load_tokenizer

logger = logging.getLogger(__name__)


ConfigSource = Config | str | os.PathLike[str]
_ASSUMED_VOCAB = 32000


@dataclass(frozen=True)
class Job:
    config: Config
    origins: Origins
    scratch: Path | None = None  # for what would otherwise be made in output_dir

    @classmethod
    def load(cls, source: ConfigSource, overrides: Sequence[str] = (), *, list_idle_keys: bool = False) -> "Job":
        if isinstance(source, Config):
            return cls(*with_overrides(source, overrides))
        translation = translate(source, overrides)
        translation.report(in_full=list_idle_keys)
        return cls(translation.config, translation.origins)

    @contextmanager
    def read_only(self) -> Iterator["Job"]:
        """For a command that only looks. It uses what output_dir holds, and keeps nothing that it has to prepare."""
        with tempfile.TemporaryDirectory(prefix="mindllm-", ignore_cleanup_errors=True) as folder:
            yield replace(self, scratch=Path(folder))

    def infer_architecture(self) -> tuple[Architecture | None, list[str]]:
        """The architecture, as far as it is known without downloading or training anything, and what was not seen.

        The layout is checked against it.
        """
        model, tokenizer, notes = self.config.model, self.config.tokenizer, []
        stored = checkpoint.start_architecture(self.config)
        if model.weights and stored is None:
            absent = f"the weights {model.weights} are not on this machine yet"
            if not (model.family and (model.size or model.layers)):
                remedy = "Fetch them, as `show` does, or add model.family and model.size"
                return None, [f"{absent}, so their shape is unknown. {remedy}"]
            notes.append(absent)
        adapter = self.config.lora and self.config.lora.weights
        if adapter and not storage.local_path(adapter).exists():
            notes.append(f"the adapter {adapter}, in lora.weights, is not on this machine yet")
        vocab = None if model.weights else tokenizer.train_vocab
        if data.tokenizer_is_here(self.config):
            vocab = self._tokenizer(stored, None).vocab_size
        if not (vocab or stored or model.vocab or model.size):
            vocab = _ASSUMED_VOCAB
            notes.append(f"with no tokenizer and no model.vocab, a vocabulary of {vocab:,} is assumed")
        return self._architecture(stored, vocab), notes

    def architecture(self) -> Architecture:
        """The inferred architecture, for work that needs a shape but no weights."""
        arch, notes = self.infer_architecture()
        if arch is None:
            raise UserError(self.origins.describe("model.weights", f"{notes[0]}."))
        for note in notes:
            logger.info("Note: %s", note)
        return arch

    def open(self, resumed: checkpoint.Weights | None = None) -> OpenModel:
        """The model in `resumed`, else in `model.weights`, else a fresh one. May download, or train a tokenizer."""
        if resumed is None:
            self.infer_architecture()  # A mistake in the layout should not wait for a download.
        weights = checkpoint.open_start(self.config, resumed)
        stored, folder = (weights.architecture, weights.folder) if weights else (None, None)
        tokenizer = self._tokenizer(stored, folder)
        arch = self._architecture(stored, tokenizer.vocab_size)
        start = checkpoint.InitialState(weights, arch, self.config.seed)
        return OpenModel(arch, start, tokenizer, folder, start.base)

    def open_newest(self) -> OpenModel:
        return self._for_inference(self.newest_weights())

    def open_reference(self) -> OpenModel:
        """The weights that the run starts from, in the form of `open_newest`."""
        weights = checkpoint.open_start(self.config)
        if weights is None:
            fresh = checkpoint.InitialWeights(self.open().architecture.bare(), self.config.seed)
            weights = fresh.as_weights(storage.local_path(self.config.output_dir) / "tokenizer")
        return self._for_inference(weights)

    def _for_inference(self, weights: checkpoint.Weights) -> OpenModel:
        """An adapter is merged. A normalised head is folded in, or each generated token would normalise it again."""
        weights = checkpoint.for_inference(weights)
        tokenizer = self._tokenizer(weights.architecture, weights.folder)
        arch = self.architecture_of(weights, tokenizer.vocab_size)
        folded = checkpoint.adapt(weights, ModelConfig(head="plain"))
        return OpenModel(replace(arch, head=folded.architecture.head), folded, tokenizer, weights.folder)

    def newest_weights(self) -> checkpoint.Weights:
        """The newest checkpoint of the run if there is one, else `model.weights` with `lora.weights`."""
        model, newest = self.config.model, checkpoint.history.share_latest(self.config.output_dir)
        weights = checkpoint.open_start(self.config, newest)
        if weights is None:
            cause = f"{self.config.output_dir} holds no checkpoint. Train first, or name weights here."
            raise UserError(self.origins.describe("model.weights", cause))
        named = None if newest else model.weights
        if not newest and self.config.data.train:
            logger.warning("%s holds no checkpoint, so this is the model before that run.", self.config.output_dir)
        logger.info("Using the weights in %s", named or storage.address(weights.folder))
        return checkpoint.adapt(weights, model) if newest else weights

    def architecture_of(self, weights: checkpoint.Weights, vocab: int | None = None) -> Architecture:
        """For inference, which has none of the tensors that only training adds."""
        return self._architecture(weights.architecture, vocab).bare()

    def tokenizer_if_any(self, weights: checkpoint.Weights) -> Tokenizer | None:
        """For a conversion, which can do without one. The `model` block must fit the weights."""
        tokenizer = None
        if self.config.tokenizer.path:
            tokenizer = self._tokenizer(weights.architecture, weights.folder)
        elif has_tokenizer(weights.folder):
            tokenizer = load_tokenizer(weights.folder, weights.architecture.family)
        else:
            logger.warning("%s holds no tokenizer. To include one, set tokenizer.path.", weights.folder)
        with self.origins.placing("model"):
            vocab = tokenizer.vocab_size if tokenizer else None
            resolve_architecture(self.config.model, stored=weights.architecture, tokenizer_vocab=vocab)
        return tokenizer

    def tokenizer_at_hand(self, arch: Architecture | None) -> Tokenizer | None:
        """The run's, if it takes no training and no download of weights."""
        if data.tokenizer_is_here(self.config):
            return self._tokenizer(arch, None)
        weights, folder = self.config.model.weights, storage.local_path(self.config.output_dir) / "tokenizer"
        if weights:
            cached = hubs.cached_config(weights) if hubs.is_hub_id(weights) else None
            folder = cached.parent if cached else storage.local_path(weights)
        is_here = not self.config.tokenizer.path and has_tokenizer(folder)
        return load_tokenizer(folder, arch.family if arch else None) if is_here else None

    def chat_data(self, weights: Path | None) -> DataConfig:
        """The `data` block. Unless it names a chat format, that is the one that these weights were trained in."""
        settings = checkpoint.recorded_run(weights).get("settings", {}) if weights else {}
        trained = settings.get("data.chat_format", "auto") if self.config.data.chat_format == "auto" else "auto"
        return self.config.data if trained == "auto" else self.config.data.model_copy(update={"chat_format": trained})

    def prepare(self, model: OpenModel, *, trains: bool = True) -> data.PreparedData:
        host.require_mindspore()
        config, version = self.config, self._rows_version()
        for warning in self.warnings(model.architecture):
            logger.warning("%s.", warning)
        return data.prepare(
            config, model.tokenizer, model.architecture.vocab, rows_version=version, trains=trains, scratch=self.scratch
        )

    def recorded_run(self) -> dict[str, Any]:
        """What the newest checkpoint says of the run that this job continues, if it continues one."""
        saved = checkpoint.history.complete_folders(self.config.output_dir).values()
        return {} if self.config.checkpoint.resume == "never" else checkpoint.recorded_run(*reversed(saved))

    def warnings(self, arch: Architecture) -> list[str]:
        if (length := self.config.data.seq_length) <= arch.context:
            return []
        return [
            f"data.seq_length is {length}, and the model has {arch.context} positions. Lower it, or, to teach the "
            "model a longer context, raise model.positions, which generation and exports go by"
        ]

    def prepare_environment(self, workers: int | None = None) -> None:
        """Before MindSpore is imported. Refuses a layout that this machine and these workers cannot run."""
        with self.origins.placing("parallel"):
            runtime.prepare_environment(self.config, workers)

    def start(self) -> runtime.World:
        host.require_mindspore()
        self.prepare_environment()
        with console.phase("Starting MindSpore", announce="mindspore" not in sys.modules):
            return runtime.start(self.config)

    def check_trainable(self) -> None:
        """The quick checks, which come before MindSpore, downloads and data preparation."""
        host.require_mindspore()
        checkpoint.history.step_folders(self.config.output_dir)  # A bucket that is out of reach fails here.
        arch, _ = self.infer_architecture()
        if arch and runtime.uses_ascend(self.config):
            self.origins.refuse(planning.check_state(self.config, arch, find_chip(self.config.chip)))
            self.check_chip()
        if not self.config.data.train:
            raise UserError(self.origins.describe("data.train", "there is nothing to train on. List your files here."))
        if self._rows_version() == data.ROWS_VERSION:  # An older run has its rows, of records that may now be refused.
            data.check_data(self.config)
        self._require_sources()

    def check_chip(self, trains: bool = True) -> None:
        """Refuses what the config's cards would."""
        issues = planning.check_chip(self.config, find_chip(self.config.chip), trains)
        self.origins.refuse((key, f"{message}.") for key, message in issues)

    @contextmanager
    def as_file(self) -> Iterator[str]:
        """The resolved config for other processes, safe from edits to the original while they start."""
        with tempfile.TemporaryDirectory(prefix="mindllm-") as folder:
            path = Path(folder, "config.yaml")
            path.write_text(dump_config(self.config), encoding="utf-8")
            yield str(path)

    def for_this_process(self) -> "Job":
        """Outside msrun there is one device, whichever layout the model was trained in."""
        config, layout = self.config, self.config.parallel
        if "MS_WORKER_NUM" not in os.environ and layout.cards > 1:
            logger.info("Running on one device. To use the layout in `parallel`, start this command through msrun.")
            layout = ParallelConfig()
        train: dict[str, object] = {"micro_batch": config.micro_batch}
        if config.train.precision == "bf16" and not runtime.uses_ascend(config):
            logger.info("Running in fp32, because a CPU has no bf16.")
            train["precision"] = "fp32"
        return replace(self, config=changed(config, parallel=layout, train=train))

    def _rows_version(self) -> int:
        return run.get("rows_version", 1) if (run := self.recorded_run()) else data.ROWS_VERSION

    def _require_sources(self) -> None:
        """A mistyped path should not wait for the weights. Rows that were prepared earlier do without their files."""
        settings = self.config.data
        for part, sources in (("train", settings.train), ("eval", settings.eval)):
            for source in (source for source in sources if not storage.is_url(source.path)):
                try:
                    locate(source, settings)
                except MissingSource as error:
                    if not storage.children(storage.local_path(self.config.output_dir) / "data"):
                        raise UserError(self.origins.describe(("data", part), str(error))) from None

    def _tokenizer(self, stored: Architecture | None, folder: Path | None) -> Tokenizer:
        family = self.config.model.family or (stored.family if stored else None)
        return data.open_tokenizer(self.config, family, folder, self.scratch)

    def _architecture(self, stored: Architecture | None, vocab: int | None) -> Architecture:
        with self.origins.placing("model"):
            arch = resolve_architecture(self.config.model, stored=stored, tokenizer_vocab=vocab, lora=self.config.lora)
        self.origins.refuse((key, f"{message}.") for key, message in planning.check_layout(self.config, arch))
        return arch
