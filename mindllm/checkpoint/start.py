"""The weights that a config names: a checkpoint or `model.weights`, an adapter with its base, and fresh tensors."""

import logging
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mindllm import storage
from mindllm.checkpoint import history
from mindllm.checkpoint.native import Checkpoint
from mindllm.checkpoint.resolve import (
    fetch_weights,
    newest_in,
    open_shared,
    open_stored,
    open_weights,
    stored_architecture,
)
from mindllm.checkpoint.transforms import adapt, adapted_architecture
from mindllm.config.model import LoraConfig, ModelConfig
from mindllm.config.schema import Config
from mindllm.errors import UserError
from mindllm.families import lora_targets
from mindllm.formats import hubs, mindformers, peft
from mindllm.formats.adapters import Adapter
from mindllm.formats.arrays import DamagedFile, Shape
from mindllm.formats.weights import Base, Weights, fingerprint
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import logical_tensors
from mindllm.spec.params import WEIGHTS, Region, TensorSource, TensorSpec
from mindllm.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

# Each block of rows has a generator of its own, so that a rank draws only the blocks that it holds.
_BLOCK_ROWS = 64
_NO_MODULES = (
    "model.mtp_depth: these weights lack such modules, and LoRA would not train new ones. Remove one of the two."
)


class InitialWeights:
    """Fresh weights that depend only on the seed and each tensor's name."""

    def __init__(self, arch: Architecture, seed: int) -> None:
        self.architecture = arch
        self._seed = seed
        self._specs = logical_tensors(arch)

    def read(self, kind: str, name: str, region: Region) -> np.ndarray:
        spec = self._specs[name]
        values = np.zeros([axis.stop - axis.start for axis in region], np.float32)
        if kind != WEIGHTS or spec.role in ("bias", "zeros", "buffer"):
            return values
        if spec.role == "gain":
            return values + 1
        if spec.is_adapter:  # PEFT's rule for A
            bound, stream = spec.shape[1] ** -0.5, np.random.SeedSequence(self._seed, spawn_key=tuple(name.encode()))
            return np.random.default_rng(stream).uniform(-bound, bound, spec.shape)[region].astype(np.float32)
        rows, *rest = region
        for first in range(rows.start - rows.start % _BLOCK_ROWS, rows.stop, _BLOCK_ROWS):
            start, stop = max(first, rows.start), min(first + _BLOCK_ROWS, rows.stop)
            stream = np.random.SeedSequence(self._seed, spawn_key=(first, *name.encode()))
            block = np.random.default_rng(stream).standard_normal((stop - first, *spec.shape[1:]), np.float32)
            values[start - rows.start : stop - rows.start] = block[(slice(start - first, None), *rest)]
        values *= self._deviation(spec)
        return values

    def as_weights(self, folder: Path) -> Weights:
        tensors = {name: _Drawn(self, name, spec.shape) for name, spec in self._specs.items()}
        return Weights(architecture=self.architecture, folder=folder, tensors=tensors)

    def _deviation(self, spec: TensorSpec) -> float:
        if self.architecture.init_std is not None:
            return self.architecture.init_std
        return float(spec.shape[-1 if spec.role == "table" else -2] ** -0.5)


@dataclass(frozen=True)
class _Drawn:
    source: InitialWeights
    name: str
    shape: Shape
    dtype = np.dtype(np.float32)

    def read(self, region: Region) -> np.ndarray:
        return self.source.read(WEIGHTS, self.name, region)


class InitialState:
    """A TensorSource of the stored weights, if any, and of fresh values for the tensors that they lack."""

    def __init__(self, stored: Weights | None, arch: Architecture, seed: int) -> None:
        self._stored, self._fresh = stored, InitialWeights(arch, seed)
        self.base = stored.base if stored else None
        """What the run's checkpoints record about the weights that they leave out."""
        if stored is None:
            self.base = Base(fingerprint=fingerprint(self._fresh, arch), seed=seed) if arch.lora else None
            return
        if arch.lora and self.base is None:
            raise UserError(f"A run cannot change to LoRA. Name {stored.folder} in a new run's model.weights.")
        if arch.mtp_depth > stored.architecture.mtp_depth:
            if arch.lora:
                raise UserError(_NO_MODULES)
            logger.info("%s lacks modules for multi-token prediction, so they start fresh.", stored.folder)
        elif stored.architecture.mtp_depth > arch.mtp_depth:
            depth = stored.architecture.mtp_depth
            logger.info("Leaving out modules of multi-token prediction. To keep them, set model.mtp_depth=%d.", depth)

    def read(self, kind: str, name: str, region: Region) -> np.ndarray:
        source = self._stored if self._stored and name in self._stored.tensors else self._fresh
        return source.read(kind, name, region)


def open_start(config: Config, newest: Weights | None = None) -> Weights | None:
    """The run's checkpoint, else the weights that the config names, else None. An adapter comes with its base."""
    model, lora = config.model, config.lora
    if newest is not None:
        return _checkpoint_with_base(newest, config)
    if lora is None:
        return open_weights(model.weights, model) if model.weights else None
    if lora.weights:
        path = _adapter_path(lora.weights)
        own = _own_adapter(path, model)
        weights = _checkpoint_with_base(own, config) if own else _foreign_with_base(path, lora, model)
    elif model.weights:
        weights = _open_base(model.weights, model)
        if weights.deltas:
            adapter = mindformers.read_adapter(weights.deltas, lora, weights.architecture, weights.folder)
            weights = _joined(weights, adapter, lora, weights.folder)
    else:
        return None
    if found := weights.architecture.lora:
        shape = f"rank {found.rank} and alpha {found.alpha:g}, on {', '.join(found.targets)}"
        logger.info("The adapter in %s has %s.", lora.weights or model.weights, shape)
    return adapt(weights, model)


def start_architecture(config: Config) -> Architecture | None:
    """The architecture that `open_start` would find, as far as it is known with no download."""
    model, lora = config.model, config.lora
    stored = stored_architecture(model.weights, model) if model.weights else None
    arch = stored and adapted_architecture(stored, model)
    if lora and arch and model.mtp_depth > arch.mtp_depth:
        raise UserError(_NO_MODULES)
    if not (lora and lora.weights):
        return arch
    if (model.weights or model.family) and not os.path.exists(os.path.expanduser(lora.weights)):
        return arch
    path = _adapter_path(lora.weights)
    if own := _own_adapter(path, model):
        return adapted_architecture(own.architecture, model)
    _require_base(path, model)
    return stored and adapted_architecture(_foreign_adapter(path, lora, model, stored).over(stored), model)


def _adapter_path(name: str) -> Path:
    path = fetch_weights(name)
    if not path.exists():
        raise UserError(f"lora.weights: there is no file or folder {path}.")
    return path.parent if path.is_file() and path.suffix != mindformers.SUFFIX else path


def _own_adapter(path: Path, model: ModelConfig) -> Checkpoint | None:
    if path.is_file() or peft.holds_adapter(path) or mindformers.holds_ckpt(path):
        return None
    checkpoint = open_shared(path) if history.is_complete(path) else newest_in(path)
    if checkpoint is None or checkpoint.base is None:
        raise UserError(
            f"lora.weights: {path} holds no adapter. Name a PEFT folder, a checkpoint of a run with LoRA, or a .ckpt."
        )
    if (
        checkpoint.base.seed is not None
        and adapted_architecture(checkpoint.architecture, model) != checkpoint.architecture
    ):
        raise UserError(f"The base of {path} is drawn from a seed, so model.vocab and model.head cannot change it.")
    return checkpoint


def _foreign_adapter(path: Path, lora: LoraConfig, model: ModelConfig, arch: Architecture) -> Adapter:
    if peft.holds_adapter(path):
        return peft.read_adapter(path, arch)
    return mindformers.read_adapter(mindformers.open_deltas(path, model.strategy), lora, arch, path)


def _checkpoint_with_base(checkpoint: Weights, config: Config) -> Weights:
    arch, base = checkpoint.architecture, checkpoint.base
    if arch.lora is None or base is None:
        return checkpoint
    _check_block(config.lora, arch, checkpoint.folder)
    if config.model.weights is None and base.seed is not None:
        stored = replace(InitialWeights(arch, base.seed).as_weights(checkpoint.folder), base=base)
        _check_base(base, fingerprint(stored, arch), checkpoint.folder, "what this version of NumPy draws from it")
    else:
        model = config.model if config.model.weights else config.model.model_copy(update={"family": arch.family})
        stored = adapt(_find_base(base, model, checkpoint.folder), ModelConfig(vocab=arch.vocab, head=arch.head))
    if stored.architecture.mtp_depth < arch.mtp_depth:
        raise UserError(
            f"The adapter in {checkpoint.folder} was trained with a module of multi-token prediction, which "
            f"{stored.folder} lacks. Name the weights that it was trained on, {base}, in model.weights."
        )
    tensors = {**stored.tensors, **checkpoint.tensors}
    shapes = {name: array.shape for name, array in tensors.items()}
    if any(shapes.get(name) != spec.shape for name, spec in logical_tensors(arch.bare()).items()):
        raise DamagedFile(f"The manifest of {checkpoint.folder} does not describe its base, {base}. Restore a copy.")
    return replace(checkpoint, tensors=tensors, base=stored.base)


def _foreign_with_base(path: Path, lora: LoraConfig, model: ModelConfig) -> Weights:
    name, base = _require_base(path, model), peft.recorded_base(path)
    if base:
        stored = _find_base(base, model, path)
    else:
        logger.warning(
            "%s was trained on %s. Only its shapes can be checked against %s.", path, peft.named_base(path), name
        )
        stored = _open_base(name, model)
    if stored.deltas:
        logger.warning("lora.weights takes the place of the adapter that %s holds.", name)
    return _joined(stored, _foreign_adapter(path, lora, model, stored.architecture), lora, path)


def _require_base(path: Path, model: ModelConfig) -> str:
    if model.weights is None:
        raise UserError(
            f"{path} holds only an adapter, trained on {peft.named_base(path)}. Name that model in model.weights."
        )
    return model.weights


def _joined(stored: Weights, adapter: Adapter, block: LoraConfig, origin: Path) -> Weights:
    arch = adapter.over(stored.architecture)
    _check_block(block, arch, origin)
    tensors = adapt(stored, ModelConfig(vocab=arch.vocab)).tensors
    return replace(stored, architecture=arch, tensors={**tensors, **adapter.tensors})


def _open_base(name: str, model: ModelConfig) -> Weights:
    """As stored, since folding a head rounds differently from one machine to the next."""
    stored = open_stored(name, model)
    path = stored.folder if isinstance(stored, Checkpoint) else storage.local_path(name)  # a run's newest will change
    place = name if hubs.is_hub_id(name) else storage.address(path.absolute())
    return replace(stored, base=Base(fingerprint=fingerprint(stored, stored.architecture), weights=place))


def _find_base(base: Base, model: ModelConfig, adapter: Path) -> Weights:
    """In `model.weights`, else where it was."""
    name = model.weights or str(base.weights)
    try:
        stored = _open_base(name, model)
    except UserError as error:
        raise UserError(
            f"{adapter} holds only an adapter, trained on {base}. Name those weights in model.weights.\n{error}"
        ) from error
    _check_base(base, stored.base.fingerprint if stored.base else "", adapter, name)
    return stored


def _check_base(base: Base, found: str, adapter: Path, name: str) -> None:
    if found != base.fingerprint:
        raise UserError(
            f"The adapter in {adapter} was trained on {base} (fingerprint {base.fingerprint}), and {name} "
            f"({found}) is another model. Name the right weights in model.weights."
        )


def _check_block(block: LoraConfig | None, arch: Architecture, origin: Path) -> None:
    """A key at its default cannot be told from one that was left out."""
    if not (block and (lora := arch.lora)):
        return
    given = block.model_dump(exclude_defaults=True)
    agrees = {
        "rank": given.get("rank", lora.rank) == lora.rank,
        "alpha": math.isclose(given.get("alpha", lora.alpha), lora.alpha),
        "targets": "targets" not in given or lora_targets(block, arch) == set(lora.targets),
    }
    if key := next((key for key in agrees if not agrees[key]), None):
        raise UserError(
            f"lora.{key}: the adapter in {origin} has {getattr(lora, key)}, not {given[key]}. An adapter supplies its "
            "own rank, alpha and targets, so remove this key."
        )


@dataclass(frozen=True)
class OpenModel:
    """A model that is ready to be built."""

    architecture: Architecture
    weights: TensorSource
    tokenizer: Tokenizer
    folder: Path | None
    """Where the weights are, unless they are fresh."""
    base: Base | None = None
    """With LoRA, what identifies the frozen weights."""
