"""Tell from `model.weights` what kind of weights it names, and open them."""

import logging
from contextlib import suppress
from pathlib import Path

from mindllm import storage
from mindllm.checkpoint import history
from mindllm.checkpoint.native import MANIFEST, Checkpoint, open_checkpoint
from mindllm.checkpoint.remote import _folder, _run_of, fetch_weights, recorded_architecture
from mindllm.checkpoint.transforms import adapt
from mindllm.config.model import ModelConfig
from mindllm.errors import UserError
from mindllm.formats import huggingface, mindformers, peft
from mindllm.formats.hf_config import CONFIG, read_description
from mindllm.formats.weights import Weights
from mindllm.spec.architecture import Architecture

logger = logging.getLogger(__name__)

_KINDS = (
    "Name a folder with model*.safetensors or pytorch_model*.bin, a .ckpt file, a folder of rank_N folders, "
    "or a mindllm checkpoint."
)
_ONLY_AN_ADAPTER = "model.weights: {} holds only an adapter. Name it in lora.weights, and here its base, {}."


class _NoWeights(UserError):
    """They may come later, so a check goes on without them."""


def open_weights(name: str, model: ModelConfig) -> Weights:
    """Open a hub id, a file or a folder, reading headers only. A checkpoint's optimizer state is left behind."""
    stored = open_stored(name, model)
    if stored.deltas:
        raise UserError(
            f"model.weights: {name} also holds a LoRA adapter, whose scale it does not record. "
            "Set lora.alpha to the lora_alpha of the run that saved it."
        )
    return adapt(stored, model)


def open_stored(name: str, model: ModelConfig) -> Weights:
    """Before the changes that `model` asks for."""
    return _open(huggingface.download(name) if huggingface.is_hub_id(name) else fetch_weights(name), model)


def newest_in(path: Path) -> Checkpoint | None:
    """`path` is a run's output folder, or its folder of checkpoints."""
    return history.latest_checkpoint(_run_of(path), verify=lambda _: None)


def stored_architecture(name: str, model: ModelConfig) -> Architecture | None:
    """With no download of tensors. None if neither the weights nor a file that describes them is within reach."""
    path, is_hub_id = storage.local_path(name), huggingface.is_hub_id(name)
    if not (is_hub_id or storage.is_url(name)):
        with suppress(_NoWeights):
            return _open(path, model).architecture
    if recorded := recorded_architecture(name):
        return recorded
    with suppress(storage.NoAccess):
        config = huggingface.cached_config(name) if is_hub_id else storage.fetch(_folder(path) / CONFIG)
        if config and config.is_file() and not (model.family and name.endswith(mindformers.SUFFIX)):
            return read_description(config, model)
    return None


def _open(path: Path, model: ModelConfig) -> Weights:
    try:
        weights = _open_by_kind(path, model)
    except OSError as error:
        raise UserError(f"model.weights: cannot read {error.filename or path}: {error.strerror}.") from error
    if weights.base:
        raise UserError(_ONLY_AN_ADAPTER.format(weights.folder, weights.base))
    return weights


def _open_by_kind(path: Path, model: ModelConfig) -> Weights:
    if not path.exists():
        raise _NoWeights(f"model.weights: there is no file or folder {path}.")
    if path.is_file():
        if path.suffix == mindformers.SUFFIX:
            return mindformers.open_ckpt_weights(path, model)
        if path.name != MANIFEST and not huggingface.is_weights_file(path):
            raise UserError(f"model.weights: {path} is no known file of weights. {_KINDS}")
        path = path.parent
    if history.is_complete(path) or any(path.glob("weights-*.safetensors")):
        return open_checkpoint(path)
    if huggingface.holds_weights(path):
        return huggingface.open_folder(path, model)
    if mindformers.holds_ckpt(path):
        return mindformers.open_ckpt_weights(path, model)
    if peft.holds_adapter(path):
        raise UserError(_ONLY_AN_ADAPTER.format(path, peft.named_base(path)))
    if checkpoint := newest_in(path):
        logger.info("model.weights: using %s.", checkpoint.folder)
        return checkpoint
    raise _NoWeights(f"model.weights: {path} holds no weights. {_KINDS}")
