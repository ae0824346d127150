"""Hugging Face's `tokenizer.json`."""

from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers

from mindllm.errors import UserError, brief
from mindllm.storage.parsing import Fields
from mindllm.tokenizers.base import Tokenizer, check_ids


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
        description = self._json(self.model_file, _Description)
        added, vocab = description.get("added_tokens", []), description["model"]["vocab"]
        # The library sizes its tables by the largest id, and aborts the process if that fails.
        check_ids([*(token["id"] for token in added), *(vocab.values() if isinstance(vocab, dict) else ())])
        try:
            self._engine, self._options = _engine(files[self.model_file].decode("utf-8-sig"))
        except BaseException as error:
            raise ValueError(_cause(error)) from error
        self.vocab_size = max(self._engine.get_vocab().values(), default=0) + 1
        ids = {token["content"]: self.token_id(token["content"]) for token in added if token["special"]}
        self.special_ids = {spelling: id_ for spelling, id_ in ids.items() if id_ is not None}

    @property
    def adds_start(self) -> bool:
        framing = self._encode("", framed=True)
        return super().adds_start or ("add_bos_token" not in self.settings and framing[:1] == [self.start_id])

    def encode(self, text: str) -> list[int]:
        return self._encode(text, framed=False)

    def decode(self, ids: Iterable[int]) -> str:
        return self._engine.decode([int(id_) for id_ in ids if 0 <= id_ < self.vocab_size])

    def token_id(self, spelling: str) -> int | None:
        return self._engine.token_to_id(spelling)

    def _encode(self, text: str, *, framed: bool) -> list[int]:
        try:
            return self._engine.encode(text, add_special_tokens=framed, **self._options).ids
        except BaseException as error:
            raise UserError(
                f"The tokenizer.json cannot encode {brief(repr(text), 40)}: {_cause(error)}. Copy or download it again."
            ) from error


def _cause(error: BaseException) -> str:
    """The library raises plain Exception, and for a panic a type that it does not export. Others pass through."""
    if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
        raise error
    return brief(error)


def _engine(description: str) -> tuple[Any, dict[str, Any]]:
    """An encoder that never pads, cuts or parses special tokens, and the options that each call needs for that."""
    engine: Any = tokenizers.Tokenizer.from_str(description)
    if hasattr(engine, "compile"):
        return engine.compile(), {"encode_special_tokens": True, "padding": None, "truncation": None}
    # Releases before 1.0, which transformers and MindFormers ask for.
    engine.encode_special_tokens = True
    engine.no_padding()
    engine.no_truncation()
    return engine, {}
