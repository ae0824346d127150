"""Tell from `model.weights` what kind of weights it names, and open them."""

from pathlib import Path

from mindllm.checkpoint import history, huggingface
from mindllm.checkpoint.adapt import adapt, adapted_architecture
from mindllm.checkpoint.description import CONFIG, read_description
from mindllm.checkpoint.native import MANIFEST, open_checkpoint
from mindllm.checkpoint.weights import Weights
from mindllm.config.model import ModelConfig
from mindllm.errors import UserError
from mindllm.families.architecture import Architecture


def open_weights(name: str, model: ModelConfig) -> Weights:
    """Open a hub id, a file or a folder, reading headers only. A checkpoint's optimizer state is left behind."""
    path = huggingface.download(name) if huggingface.is_hub_id(name) else Path(name).expanduser()
    try:
        return adapt(_open(path, model), model)
    except OSError as error:
        raise UserError(f"model.weights: cannot read {error.filename or path}: {error.strerror}.") from error


def peek_architecture(name: str, model: ModelConfig) -> Architecture | None:
    """What `open_weights` would find, with no download. None if the weights are not here yet."""
    path = Path(name).expanduser()
    if huggingface.is_hub_id(name):
        config = huggingface.cached_config(name)
    elif not path.exists():
        return None
    elif (path / CONFIG).is_file() and not _holds_tensors(path):
        config = path / CONFIG
    else:
        return open_weights(name, model).architecture
    return adapted_architecture(read_description(config, model), model) if config else None


def _holds_tensors(folder: Path) -> bool:
    return huggingface.holds_weights(folder)


def _open(path: Path, model: ModelConfig) -> Weights:
    if not path.exists():
        raise UserError(f"model.weights: there is no file or folder {path}.")
    if path.is_file():
        if path.name != MANIFEST and path.suffix not in (".safetensors", ".bin"):
            raise UserError(f"model.weights: {path} is not a file of weights. Name the folder that holds them.")
        return _open(path.parent, model)
    if history.is_complete(path) or any(path.glob("weights-*.safetensors")):
        return open_checkpoint(path)
    run = path.parent if path.name == history.CHECKPOINTS else path
    if checkpoint := history.latest_checkpoint(run, verify=lambda _: None):
        return checkpoint
    return huggingface.open_folder(path, model)
