"""Which objects of a bucket make up the weights that a URL names."""

from contextlib import suppress
from pathlib import Path

from mindllm import storage
from mindllm.checkpoint import history
from mindllm.checkpoint.native import MANIFEST
from mindllm.errors import UserError
from mindllm.formats import mindformers
from mindllm.formats.companions import FETCHED
from mindllm.formats.hf_config import parse_architecture
from mindllm.spec.architecture import Architecture
from mindllm.storage.parsing import wrap_errors

_RANK_FOLDERS = ("rank_*", "ckpt_rank_*")
_STRATEGIES = ("strategy", f"*strategy*{mindformers.SUFFIX}")


def fetch_weights(name: str) -> Path:
    """The path of a file or folder of weights, which is downloaded if it is in a bucket.

    Of a run's output folder, `history` downloads the one checkpoint that it opens.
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
        storage.pull(folder)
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


def _run_of(path: Path) -> Path:
    return path.parent if path.name == history.CHECKPOINTS else path


def _folder(path: Path) -> Path:
    return path.parent if storage.is_file(path) else path
