"""What every tokenizer offers, and the stand-in for one in a run whose data is already tokenized."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from mindllm import storage
from mindllm.errors import UserError
from mindllm.storage.parsing import Fields, fault

MAX_IDS = 1 << 22
ESCAPE = "\ud800"  # stands inside a special token that is to stay text; no valid text holds a lone surrogate
_USUAL_NAMES = {
    "bos": ("<s>", "<|begin_of_text|>"),
    "eos": ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "<eod>"),
    "pad": ("<pad>", "<unk>"),
}


class _Token(Fields):
    content: str
    special: bool | None = None
    lstrip: bool = False
    rstrip: bool = False


class _Template(Fields):
    name: str
    template: str


class _Settings(Fields):
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    unk_token: str | _Token | None = None
    additional_special_tokens: list[str | _Token] | None = None
    extra_special_tokens: list[str | _Token] | dict[str, str | _Token] | None = None
    tokenizer_class: str | None = None
    added_tokens_decoder: dict[str, _Token] | None = None
    chat_template: str | list[_Template] | None = None


class Tokenizer(ABC):
    """A tokenizer, made from the contents of its files. Malformed files raise ValueError."""

    model_file: str
    vocab_size: int
    special_ids: Mapping[str, int]  # by spelling

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = files
        self.settings: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            self.settings |= {key: value for key, value in self._json(name, _Settings).items() if value is not None}

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of `text` and nothing else. Text that spells a special token stays text."""

    def encode_special(self, text: str) -> list[int]:
        """As transformers encodes a whole text: each special token that it spells is that token, unless `escape`d."""
        parts = enumerate(self.special_pattern.split(text))
        return [
            id_ for i, part in parts for id_ in ([self.special_ids[part]] if i % 2 else self.encode(unescape(part)))
        ]

    def escape(self, text: str) -> str:
        return self.special_pattern.sub(lambda special: ESCAPE.join(special[0]), text)

    @cached_property
    def special_spellings(self) -> dict[int, str]:
        return {id_: spelling for spelling, id_ in self.special_ids.items()}

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return any_of(self.special_ids)

    def encode_many(self, texts: list[str]) -> list[np.ndarray]:
        """`encode` of each text, as int32 arrays, on one core."""
        return [np.array(self.encode(text), np.int32) for text in texts]

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens and ids that the tokenizer does not have."""

    def decode_after(self, before: list[int], ids: list[int]) -> str:
        """Decoded alone, `ids` could lose their leading space or the first bytes of a character."""
        tails = (before[-count:] for count in range(1, 5))  # One that holds a whole character does as well as all.
        before = next((tail for tail in tails if (text := self.decode(tail)) and "\ufffd" not in text), before)
        return self.decode(before + ids)[len(self.decode(before).rstrip("\ufffd")) :]

    @abstractmethod
    def token_id(self, spelling: str) -> int | None: ...

    @cached_property
    def end_id(self) -> int:
        if (end_id := self._named_id("eos")) is None:
            raise ValueError("it has no end token; name one as `eos_token` in a tokenizer_config.json beside it")
        return end_id

    @cached_property
    def pad_id(self) -> int:
        return self.end_id if (pad_id := self._named_id("pad")) is None else pad_id

    @cached_property
    def start_id(self) -> int | None:
        return self._named_id("bos")

    @property
    def adds_start(self) -> bool:
        """Whether its own settings put the start token before a text."""
        return self.start_id is not None and bool(self.settings.get("add_bos_token"))

    @property
    def opening_id(self) -> int | None:
        """What stands before a text that is in no chat template."""
        return self.start_id if self.adds_start else None

    @property
    def chat_template(self) -> str | None:
        return self.named_template("default")

    def named_template(self, name: str) -> str | None:
        if name == "default" and "chat_template.jinja" in self.files:
            return self.files["chat_template.jinja"].decode("utf-8-sig")
        template = self.settings.get("chat_template")
        if isinstance(template, list):
            return next((entry["template"] for entry in template if entry["name"] == name), None)
        return template if name == "default" else None

    @cached_property
    def fingerprint(self) -> str:
        """Differs between tokenizers that may give different ids."""
        digest = hashlib.sha256(f"{type(self).__name__} {self.end_id} ".encode())
        digest.update(self.files[self.model_file])
        return digest.hexdigest()[:16]

    @cached_property
    def settings_digest(self) -> str:
        """Of what else decides the ids: added tokens, the rule for spaces, and the start token."""
        settings = json.dumps(self.settings, sort_keys=True).encode()
        return hashlib.sha256(settings + self.files.get("added_tokens.json", b"")).hexdigest()[:16]

    def spelling(self, role: str) -> str | None:
        """How the `bos`, `eos`, `pad` or `unk` token is written."""
        token = self.settings.get(f"{role}_token")
        if token is None:
            return next((name for name in _USUAL_NAMES.get(role, ()) if name in self.special_ids), None)
        return token["content"] if isinstance(token, dict) else token

    def exported_files(self) -> Mapping[str, bytes]:
        """As transformers looks for them."""
        return self.files

    def save(self, folder: Path) -> None:
        storage.write_files(folder, self.files)

    def __reduce__(self) -> tuple[type["Tokenizer"], tuple[Mapping[str, bytes]]]:
        return type(self), (self.files,)

    @property
    def _is_llama(self) -> bool:
        """transformers gives this class its own rule for the leading space, whatever the model's file says."""
        return self.settings.get("tokenizer_class", "").removesuffix("Fast") == "LlamaTokenizer"

    def _named_specials(self) -> list[str]:
        """The tokens that the settings make special."""
        extra = self.settings.get("extra_special_tokens", [])
        tokens = [self.settings.get(f"{role}_token") for role in ("bos", "eos", "pad", "unk")]
        tokens += [
            *self.settings.get("additional_special_tokens", []),
            *(extra.values() if isinstance(extra, dict) else extra),
        ]
        return [token["content"] if isinstance(token, dict) else token for token in tokens if token]

    def _named_id(self, role: str) -> int | None:
        spelling = self.spelling(role)
        return None if spelling is None else self.token_id(spelling)

    def _json(self, name: str, schema: Any) -> dict[str, Any]:
        """One of the files, checked against a type. An absent one is empty."""
        try:
            value = storage.parse_json(self.files.get(name, b"{}"))
            TypeAdapter(schema).validate_python(value, strict=True)
        except ValueError as error:
            raise ValueError(f"in {name}, {fault(error)}") from error
        return value


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """The longest first. Its one group keeps the matches in a `split`."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True))) or '(?!)'})")


def unescape(text: str) -> str:
    return text.replace(ESCAPE, "")


def check_ids(ids: Iterable[int]) -> None:
    if outside := [id_ for id_ in ids if not 0 <= id_ < MAX_IDS]:
        raise ValueError(f"the id {outside[0]} is outside the limits of 0 and {MAX_IDS - 1:,}")


class NoTokenizer(Tokenizer):
    """It knows the end token's id alone, and shows ids in place of text."""

    def __init__(self, end_id: int) -> None:
        super().__init__({})
        self.end_id, self.vocab_size, self.special_ids = end_id, end_id + 1, {}

    def encode(self, text: str) -> list[int]:
        raise UserError("Text needs a tokenizer, and this run has none. Add tokenizer.path=FILE.")

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(f"{id_} " for id_ in ids)

    def token_id(self, spelling: str) -> int | None:
        return None

    @cached_property
    def fingerprint(self) -> str:
        return "none"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.end_id,)
