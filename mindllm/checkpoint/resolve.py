"""From the hub id, URL or path in `model.weights` to the files that make up those weights, and their kind."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindllm import storage
from mindllm.checkpoint import history
from mindllm.checkpoint.native import MANIFEST, TENSOR_FILES, Checkpoint
from mindllm.checkpoint.transforms import adapt
from mindllm.config.model import ModelConfig
from mindllm.errors import UserError
from mindllm.formats import hubs, huggingface, mindformers, peft
from mindllm.formats.huggingface import CONFIG, FETCHED, parse_architecture, read_description
from mindllm.formats.weights import Weights
from mindllm.spec.architecture import Architecture
from mindllm.storage.parsing import wrap_errors

logger = logging.getLogger(__name__)


_KINDS = (
    "Name a folder with model*.safetensors or pytorch_model*.bin, a .ckpt file, a folder of rank_N folders, "
    "or a mindllm checkpoint."
)
_ONLY_AN_ADAPTER = "model.weights: {} holds only an adapter. Name it in lora.weights, and here its base, {}."
_RANK_FOLDERS = ("rank_*", "ckpt_rank_*")
_STRATEGIES = ("strategy", f"*strategy*{mindformers.SUFFIX}")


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
    return _open(hubs.download(name) if hubs.is_hub_id(name) else fetch_weights(name), model)


def newest_in(path: Path) -> Checkpoint | None:
    """`path` is a run's output folder, or its folder of checkpoints."""
    return history.share_latest(_run_of(path), _download)


def open_shared(folder: Path) -> Checkpoint:
    """One whose run may still be pruning."""
    _download(checkpoint := history.open_saved(folder, shared=True))
    return checkpoint


def _download(checkpoint: Checkpoint) -> None:
    """At once, as no lock holds an object in a bucket. The moments stay there."""
    if storage.url_of(checkpoint.folder):
        history.verify_weights(checkpoint)


def stored_architecture(name: str, model: ModelConfig) -> Architecture | None:
    """With no download of tensors. None if neither the weights nor a file that describes them is within reach."""
    path, is_hub_id = storage.local_path(name), hubs.is_hub_id(name)
    if not (is_hub_id or storage.is_url(name)):
        with suppress(_NoWeights):
            return _open(path, model).architecture
    if recorded := recorded_architecture(name):
        return recorded
    with suppress(storage.NoAccess):
        config = hubs.cached_config(name) if is_hub_id else storage.fetch(_folder(path) / CONFIG)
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
        return open_shared(path)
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


def fetch_weights(name: str) -> Path:
    """The path of a file or folder of weights, which is downloaded if it is in a bucket.

    Of our own checkpoints, `history` downloads the weights of the one that it opens.
    """
    path = storage.local_path(name)
    if not storage.url_of(path):
        return path
    if not storage.listing(path):
        raise UserError(f"There is nothing at {name}. Check the URL.")
    folder = _folder(path)
    if path != folder and path.suffix == mindformers.SUFFIX:
        storage.pull(path, *(folder / pattern for pattern in FETCHED))
    elif storage.is_file(folder / MANIFEST):
        storage.pull(folder, sparse=TENSOR_FILES)
    else:
        tensors = ["*.safetensors", f"*{mindformers.SUFFIX}", *_RANK_FOLDERS, *_STRATEGIES]
        if not storage.listing(folder / "*.safetensors"):
            tensors.append("*model*.bin")
        storage.pull(*(folder / pattern for pattern in (*FETCHED, *tensors)))
        if any(any(folder.glob(pattern)) for pattern in _RANK_FOLDERS):
            storage.pull(*(folder.parent / pattern for pattern in _STRATEGIES))
        folder.mkdir(parents=True, exist_ok=True)
    return path


def recorded_architecture(name: str) -> Architecture | None:
    """From the manifest of a checkpoint, or of a run's newest, if there is one and this machine can look."""
    with suppress(storage.NoAccess):
        folder = _folder(storage.local_path(name))
        for home in (folder, *reversed(history.complete_folders(_run_of(folder)).values())):
            if history.is_complete(home):
                with wrap_errors(f"{storage.address(home / MANIFEST)} describes no checkpoint", "Restore a copy."):
                    return parse_architecture(storage.read_json(storage.fetch(home / MANIFEST))["architecture"])
    return None


def recorded_run(*folders: Path) -> dict[str, Any]:
    """What the first sound one of these checkpoints says of the run that saved it. Only its manifest is downloaded."""
    for folder in filter(history.is_complete, folders):
        with suppress(UserError, LookupError, TypeError, ValueError):  # Damage is reported when it is opened.
            return dict(storage.read_json(storage.fetch(folder / MANIFEST))["state"]["run"])
    return {}


def _run_of(path: Path) -> Path:
    return path.parent if path.name == history.CHECKPOINTS else path


def _folder(path: Path) -> Path:
    return path.parent if storage.is_file(path) else path
