"""Models on a hub: `owner/name` on Hugging Face's, and `modelscope://owner/name`. Each hub's client keeps the cache."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mindllm import storage
from mindllm.errors import UserError, brief
from mindllm.formats.huggingface import CONFIG, FETCHED, holds_every_shard, holds_weights, tensor_patterns

logger = logging.getLogger(__name__)

_SUBFOLDERS = "*/*"


def is_hub_id(name: str) -> bool:
    """A `modelscope://owner/name`, or an `owner/name` that does not look like a mistyped local path."""
    if storage.modelscope_id(name):
        return True
    shaped = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII) is not None
    return shaped and not name.endswith((".ckpt", ".bin", ".safetensors")) and not Path(name.split("/")[0]).exists()


def download(hub_id: str) -> Path:
    """The cached folder, with one form of the weights and none of the repository's other large files."""
    hub = _hub(hub_id)
    try:
        return hub.download()
    except Exception as error:  # a client's errors, and those of the HTTP library under it, share no base
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(f"model.weights: {hub.refusal(cause)}") from error


def cached_config(hub_id: str) -> Path | None:
    """Where the hub's cache has the file, if it has it. No server is asked."""
    return _hub(hub_id).cached_config()


def _hub(hub_id: str) -> "_Hub":
    repository = storage.modelscope_id(hub_id)
    return _ModelScope(repository) if repository else _HuggingFace(hub_id)


class _Hub(ABC):
    def __init__(self, repository: str) -> None:
        self.repository = repository

    @abstractmethod
    def cached_config(self) -> Path | None: ...

    @abstractmethod
    def download(self) -> Path: ...

    @abstractmethod
    def refusal(self, cause: str) -> str: ...

    @abstractmethod
    def _fetch(self, tensors: str) -> Path:
        """The small files, and those that match this pattern."""

    def _fetch_one_form(self) -> Path:
        for pattern in tensor_patterns():
            if any((folder := self._fetch(pattern)).glob(pattern)):
                break
        return folder


class _HuggingFace(_Hub):
    def cached_config(self) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        with suppress(OSError, ValueError):  # A download says what is wrong with the name or the cache.
            if isinstance(found := try_to_load_from_cache(self.repository, CONFIG), str):
                return Path(found)
        return None

    def download(self) -> Path:
        config = self.cached_config()
        is_cached = config is not None and holds_weights(config.parent)
        if not is_cached:
            logger.info("Downloading %s from the Hugging Face hub.", self.repository)
        with _progress_bars(hidden=is_cached):
            return self._fetch_one_form()

    def refusal(self, cause: str) -> str:
        return (
            f"there is no file or folder {self.repository!r}, and the Hugging Face hub did not supply it: {cause}\n"
            "Check the name, set HF_ENDPOINT to a mirror, or name a folder that holds the model."
        )

    def _fetch(self, tensors: str) -> Path:
        from huggingface_hub import snapshot_download

        patterns = [*FETCHED, tensors]
        return Path(snapshot_download(self.repository, allow_patterns=patterns, ignore_patterns=[_SUBFOLDERS]))


class _ModelScope(_Hub):
    def __init__(self, repository: str) -> None:
        super().__init__(repository)
        try:
            from modelscope import snapshot_download
        except ImportError as error:
            raise UserError(
                "model.weights: modelscope:// needs ModelScope's client: pip install 'mindllm[modelscope]'."
            ) from error
        self._snapshot = snapshot_download

    def cached_config(self) -> Path | None:
        with suppress(Exception):  # A download says what is wrong with the name or the cache.
            if (config := Path(self._snapshot(self.repository, local_files_only=True), CONFIG)).is_file():
                return config
        return None

    def download(self) -> Path:
        """A whole copy is used as it is: the client would hash it again on every rank, and fail with no network."""
        from filelock import FileLock

        if folder := self._whole_copy():
            return folder
        logger.info("Downloading %s from ModelScope.", self.repository)
        # The client's own locks give up on another rank's download after ten minutes.
        with FileLock(storage.cache_folder() / "modelscope" / f"{self.repository}.lock"):
            return self._whole_copy() or self._fetch_one_form()

    def refusal(self, cause: str) -> str:
        return (
            f"ModelScope did not supply {self.repository}: {brief(cause, 400)}\n"
            "Check the name, the network and MODELSCOPE_ENDPOINT, or name a folder that holds the model. "
            "A private model needs MODELSCOPE_API_TOKEN."
        )

    def _whole_copy(self) -> Path | None:
        config = self.cached_config()
        return config.parent if config and holds_every_shard(config.parent) else None

    def _fetch(self, tensors: str) -> Path:
        for patterns in (list(FETCHED), [tensors]):  # The tensors come last, so that they vouch for the rest.
            folder = self._snapshot(self.repository, allow_patterns=patterns, ignore_patterns=[_SUBFOLDERS])
        return Path(folder)


@contextmanager
def _progress_bars(*, hidden: bool) -> Iterator[None]:
    """Hugging Face's client draws one even when it has nothing to fetch."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    if hides := hidden and not are_progress_bars_disabled():
        disable_progress_bars()
    try:
        yield
    finally:
        if hides:
            enable_progress_bars()
