"""Hugging Face's `tokenizer.json`."""

import json
import uuid
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import tokenizers

from mindllm.errors import UserError, brief
from mindllm.storage.parsing import Fields
from mindllm.tokenizers.base import ESCAPE, Tokenizer, check_ids, unescape


class _Added(Fields):
    id: int
    content: str
    special: bool


class _Model(Fields):
    vocab: dict[str, int] | list[Any]


class _Description(Fields):
    added_tokens: list[_Added] = []  # noqa: RUF012
    model: _Model


class JsonTokenizer(Tokenizer):
    model_file = "tokenizer.json"

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        description = self._description()
        self._engine = _Engine(description)
        self.vocab_size = max(self._engine.compiled.get_vocab().values(), default=0) + 1
        self._specials = [token for token in description["added_tokens"] if token["special"]]
        ids = {token["content"]: self.token_id(token["content"]) for token in self._specials}
        self.special_ids = {spelling: id_ for spelling, id_ in ids.items() if id_ is not None}

    @property
    def adds_start(self) -> bool:
        """Beside a tokenizer.json, transformers goes by that file alone."""
        return self._engine.encode("", framed=True)[:1] == [self.start_id]

    def encode(self, text: str) -> list[int]:
        return self._engine.encode(text)

    def encode_special(self, text: str) -> list[int]:
        if ESCAPE not in text:
            return self._engine.encode(text, specials=True)
        engine, aliases, ids = self._aliased
        found = engine.encode(unescape(self.special_pattern.sub(lambda special: aliases[special[0]], text)))
        return [ids.get(id_, id_) for id_ in found]

    def decode(self, ids: Iterable[int]) -> str:
        return self._engine.compiled.decode([int(id_) for id_ in ids if 0 <= id_ < self.vocab_size])

    def token_id(self, spelling: str) -> int | None:
        return self._engine.compiled.token_to_id(spelling)

    @cached_property
    def _aliased(self) -> tuple["_Engine", dict[str, str], dict[int, int]]:
        """The library reads all special tokens or none. Here each has a second spelling, which no text has."""
        description, secret = self._description(), uuid.uuid4().hex
        aliases = {token["content"]: f"<{secret}:{number}>" for number, token in enumerate(self._specials)}
        description["added_tokens"] += [
            token | {"id": id_, "content": aliases[token["content"]], "special": False}
            for id_, token in enumerate(self._specials, self.vocab_size)
        ]
        engine = _Engine(description)
        return (
            engine,
            aliases,
            {engine.compiled.token_to_id(aliases[name]): id_ for name, id_ in self.special_ids.items()},
        )

    def _description(self) -> dict[str, Any]:
        """The file, with what transformers changes in it for the settings beside it."""
        description = self._json(self.model_file, _Description)
        added, vocab = description.setdefault("added_tokens", []), description["model"]["vocab"]
        # The library sizes its tables by the largest id, and aborts the process if that fails.
        check_ids([*(token["id"] for token in added), *(vocab.values() if isinstance(vocab, dict) else ())])
        known, flags = {token["content"] for token in added}, ("single_word", "lstrip", "rstrip", "normalized")
        named = dict.fromkeys(self._named_specials())
        for token in added:
            token["special"] |= token["content"] in named
        for spelling in named:
            if spelling not in known and isinstance(vocab, dict) and spelling in vocab:
                added.append(
                    {"id": vocab[spelling], "content": spelling, "special": True} | dict.fromkeys(flags, False)
                )
        if self._is_llama and description["model"].get("byte_fallback"):
            scheme = "always" if self.settings.get("legacy") else "first"
            scheme = "never" if self.settings.get("add_prefix_space") is False else scheme
            spaces = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": False}
            description |= {"normalizer": None, "pre_tokenizer": spaces}
        return description


def _cause(error: BaseException) -> str:
    """The library raises plain Exception, and for a panic a type that it does not export. Others pass through."""
    if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
        raise error
    return brief(error)


class _Engine:
    """An encoder that never pads or cuts."""

    def __init__(self, description: dict[str, Any]) -> None:
        try:
            engine: Any = tokenizers.Tokenizer.from_str(json.dumps(description | {"padding": None, "truncation": None}))
            # Releases before 1.0, which transformers and MindFormers ask for, need no compiling.
            self._is_old = not hasattr(engine, "compile")
            self.compiled = engine if self._is_old else engine.compile()
        except BaseException as error:
            raise ValueError(_cause(error)) from error

    def encode(self, text: str, *, specials: bool = False, framed: bool = False) -> list[int]:
        try:
            if self._is_old:
                self.compiled.encode_special_tokens = not specials
                return self.compiled.encode(text, add_special_tokens=framed).ids
            return self.compiled.encode(text, add_special_tokens=framed, encode_special_tokens=not specials).ids
        except BaseException as error:
            raise UserError(
                f"The tokenizer.json cannot encode {brief(repr(text), 40)}: {_cause(error)}. Copy or download it again."
            ) from error
