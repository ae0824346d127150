"""The Hugging Face folder that a MindFormers recipe names in `pretrained_model_dir`."""

from contextlib import suppress
from typing import Any

from mindllm import storage
from mindllm.formats import hubs, huggingface
from mindllm.tokenizers import has_tokenizer


class ModelFolder:
    """It may be unnamed, or not on this machine yet."""

    def __init__(self, name: str | None) -> None:
        # MindFormers takes no hub ids, and a placeholder such as `path/hf_dir` must not start a download.
        self.name = f"./{name}" if name and hubs.is_hub_id(name) else name
        self.path = storage.local_path(self.name or "")
        self._files: set[str] = set()
        with suppress(storage.NoAccess):
            self._files = {file.name for file in storage.children(self.path)} if name else set()

    @property
    def is_absent(self) -> bool:
        return bool(self.name) and not self._files

    def place(self, file: str) -> str:
        return storage.address(self.path / file)

    def read(self, file: str) -> dict[str, Any] | None:
        return storage.read_json(storage.fetch(self.path / file)) if file in self._files else None

    def holds_weights(self) -> bool:
        return any(huggingface.is_weights_file(self.path / file) for file in self._files)

    def supplies_weights(self, mode: str) -> bool:
        """As in MindFormers, training too starts from the weights that it holds. The other modes need them."""
        return bool(self.name) and (mode != "train" or self.is_absent or self.holds_weights())

    def may_hold_tokenizer(self) -> bool:
        if storage.url_of(self.path):  # whose cache holds only what has been read
            return self.is_absent or any(file == "tokenizer.json" or file.endswith(".model") for file in self._files)
        return self.is_absent or has_tokenizer(self.path)
