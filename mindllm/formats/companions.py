"""The files beside a model's tensors that tell other tools how to prompt it and when to stop. None is ever run."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mindllm import storage
from mindllm.config.data import DataConfig
from mindllm.data.chat import chat_format
from mindllm.data.chat.base import ChatFormat
from mindllm.data.formats.conversations import Conversation, Turn
from mindllm.errors import RunError
from mindllm.formats.huggingface import CONFIG
from mindllm.storage.local import read_small_files
from mindllm.tokenizers import Tokenizer, load_tokenizer

SOURCE = "source"  # their folder within a checkpoint
GENERATION = "generation_config.json"
_MODELLING = ("*.py", CONFIG, GENERATION)
_VOCABULARIES = ("*.model", "tokenizer.json")
_END = "eos_token_id"


class Prompting(NamedTuple):
    """How a model is prompted here. Without a `chat`, the tokenizer's files are passed on as they are."""

    tokenizer: Tokenizer
    chat: ChatFormat | None = None
    stop_ids: Collection[int] = ()  # besides those of the tokenizer, the chat format and the source

    def all_stop_ids(self, folder: Path | None) -> list[int]:
        """`folder` holds the weights."""
        listed = source_stop_ids(folder, self.tokenizer) if folder else []
        own = sorted(self.chat.stop_ids) if self.chat else []
        return list(dict.fromkeys([*listed, self.tokenizer.end_id, *own, *self.stop_ids]))


def source_files(folder: Path, tokenizer: Tokenizer | None) -> dict[str, bytes]:
    """Those of a Hugging Face folder, or those that a checkpoint carries. Another tokenizer displaces theirs."""
    home = folder / SOURCE if (folder / SOURCE / CONFIG).is_file() else folder
    if not (home / CONFIG).is_file():
        return {}
    vocabularies = read_small_files(home, _VOCABULARIES)
    return read_small_files(home, _MODELLING) | ({} if _is_displaced(vocabularies, tokenizer) else vocabularies)


def source_stop_ids(folder: Path, tokenizer: Tokenizer) -> list[int]:
    """Under another tokenizer, an id counts only if it is a special token there too."""
    files = source_files(folder, tokenizer)
    values = (_settings(files, name).get(_END) for name in (CONFIG, GENERATION))
    ids = [id_ for value in values for id_ in (value if isinstance(value, list) else [value]) if type(id_) is int]
    return [id_ for id_ in ids if id_ in tokenizer.special_ids.values()] if _is_displaced(files, tokenizer) else ids


def exported_files(folder: Path, prompting: Prompting | None) -> tuple[dict[str, bytes], dict[str, Any]]:
    """The source's files and the tokenizer's, and the token ids for config.json."""
    source = source_files(folder, prompting.tokenizer if prompting else None)
    if not (prompting and prompting.tokenizer.files):
        return source, {}
    tokenizer, stop_ids = prompting.tokenizer, prompting.all_stop_ids(folder)
    vocabulary, own = tokenizer.files[tokenizer.model_file], tokenizer_files(prompting)
    if vocabulary in source.values():  # It keeps the name that the source's own code looks for.
        own = {name: content for name, content in own.items() if content != vocabulary}
    ids: dict[str, Any] = {"bos_token_id": tokenizer.start_id, _END: stop_ids if len(stop_ids) > 1 else stop_ids[0]}
    if is_displaced := _is_displaced(source, tokenizer):
        ids["pad_token_id"] = tokenizer.pad_id
    if settings := _settings(source, GENERATION):  # If there is one, transformers reads it alone.
        changed = settings | (ids if is_displaced else {_END: ids[_END]})
        own |= {} if changed == settings else {GENERATION: _dumped(changed)}
    return source | own, ids


def tokenizer_files(prompting: Prompting) -> dict[str, bytes]:
    """With the template of the chat format, where that is not the tokenizer's own."""
    files, chat = dict(prompting.tokenizer.exported_files()), prompting.chat
    if chat and chat.template != prompting.tokenizer.chat_template:
        files["chat_template.jinja"] = chat.template.encode()
        if settings := _settings(files, "tokenizer_config.json"):  # where transformers before 4.47 looks
            files["tokenizer_config.json"] = _dumped(settings | {"chat_template": chat.template})
    return files


def check_prompting(out: Path, prompting: Prompting, family: str, stop_ids: Collection[int]) -> None:
    """The files in `out` alone must give the same prompt, and list every one of `stop_ids`."""
    copy = load_tokenizer(out, family)
    if missing := set(stop_ids) - set(source_stop_ids(out, copy)):
        raise RunError(f"The export would not stop at the token {min(missing)}.")
    probe = Conversation([Turn("user", "Hello"), Turn("assistant", "Hello, you"), Turn("user", "Go on")])
    if prompting.chat and chat_format(DataConfig(), copy).prompt(probe) != prompting.chat.prompt(probe):
        raise RunError("The export would be prompted in another format than it is here.")


def _is_displaced(source: Mapping[str, bytes], tokenizer: Tokenizer | None) -> bool:
    return bool(tokenizer and tokenizer.files and tokenizer.files[tokenizer.model_file] not in source.values())


def _settings(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    with suppress(ValueError):  # transformers passes over such a file too.
        return storage.parse_json(files.get(name, b"{}"))
    return {}


def _dumped(settings: dict[str, Any]) -> bytes:
    return f"{json.dumps(settings, indent=2, ensure_ascii=False)}\n".encode()
