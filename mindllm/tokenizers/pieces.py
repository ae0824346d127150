"""SentencePiece models, plain and under CPM's word segmentation."""

import functools
import itertools
import json
import logging
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from sentencepiece import SentencePieceProcessor

from mindllm import host
from mindllm.tokenizers.base import Tokenizer, any_of, check_ids, unescape

host.suit_protobuf_to_mindspore()
from google.protobuf.message import DecodeError  # noqa: E402
from sentencepiece.sentencepiece_model_pb2 import ModelProto, NormalizerSpec  # noqa: E402

_Piece = ModelProto.SentencePiece
# Some models store their markers as ordinary pieces, which text could then spell.
_MARKER = re.compile(r"<(?:/?s|eod|sep|pad|cls|mask|reserved_\d+|\|\w+\|)>")


_BRACKETED = re.compile(r"<.+>|\[.+\]")
_SPACES = (" ", "\u2581")


class SentencePieceTokenizer(Tokenizer):
    """SentencePiece knows nothing of added tokens, so the text between them is encoded stretch by stretch."""

    model_file = "tokenizer.model"

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        try:
            model = ModelProto.FromString(files[self.model_file])
            specials, self._pieces = _silence_markers(model), len(model.pieces)
            if not self._pieces:
                raise DecodeError
            if self._is_llama:
                spaces = self.settings.get("add_prefix_space") is not False
                model.normalizer_spec.CopyFrom(NormalizerSpec(add_dummy_prefix=spaces, remove_extra_whitespaces=False))
            self._engine = SentencePieceProcessor(model_proto=model.SerializeToString())
            model.normalizer_spec.add_dummy_prefix = False
            self._unspaced = SentencePieceProcessor(model_proto=model.SerializeToString())
        except (DecodeError, RuntimeError, ValueError) as error:
            raise ValueError("it is not a SentencePiece model, or it is cut short") from error
        # Whether text after an added token gets a leading space too, as it does under a model's own tokenizer class.
        self._is_legacy = self.settings.get("legacy", "tokenizer_class" in self.settings and not self._is_llama)
        self._added = self._added_tokens()
        check_ids(token["id"] for token in self._added.values())
        self._words = {token["id"]: name for name, token in self._added.items() if not token["special"]}
        named = {name: self._engine.piece_to_id(name) for name in self._named_specials()}
        specials |= {name: id_ for name, id_ in named.items() if id_ != self._engine.unk_id()}
        specials |= {name: token["id"] for name, token in self._added.items() if token["special"]}
        self.special_ids = {name: id_ for name, id_ in specials.items() if id_ not in self._words}
        self._ids = specials | {name: id_ for id_, name in self._words.items()}
        self._word_pattern, self._token_pattern = any_of(self._words.values()), any_of(self._ids)
        self.vocab_size = max(self._pieces - 1, *self._ids.values()) + 1
        if self._engine.eos_id() >= 0:
            self.settings.setdefault("eos_token", self._engine.id_to_piece(self._engine.eos_id()))

    def encode(self, text: str) -> list[int]:
        return self._encode(self._word_pattern.split(text) if self._words else [text])

    def encode_special(self, text: str) -> list[int]:
        return self._encode([unescape(part) for part in self._token_pattern.split(text)])

    def encode_many(self, texts: list[str]) -> list[np.ndarray]:
        if not texts or self._words:
            return super().encode_many(texts)
        found = self._engine.encode(list(map(self._spell, texts)), out_type="numpy", num_threads=1)
        if self._is_llama and self.settings.get("add_prefix_space") is not False:
            for index in (index for index, text in enumerate(texts) if text.startswith(_SPACES)):
                found[index] = np.array(self.encode(texts[index]), np.int32)
        return found

    def decode(self, ids: Iterable[int]) -> str:
        text, known = "", (int(id_) for id_ in ids if 0 <= id_ < self._pieces or id_ in self._words)
        for are_words, group in itertools.groupby(known, self._words.__contains__):
            run = list(group)
            engine = self._unspaced if text else self._engine
            text += "".join(map(self._words.__getitem__, run)) if are_words else engine.decode(run)
        return text

    def token_id(self, spelling: str) -> int | None:
        id_ = self._engine.piece_to_id(spelling)
        return self._ids.get(spelling, None if id_ == self._engine.unk_id() else id_)

    def _encode(self, parts: list[str]) -> list[int]:
        """Stretches of text, with an added token between each two."""
        ids: list[int] = []
        for at in range(0, len(parts), 2):
            text, before, after = parts[at], parts[at - 1] if at else None, parts[at + 1 : at + 2]
            if before in self._added and self._added[before].get("rstrip"):
                text = text.lstrip()
            if after and self._added.get(after[0], {}).get("lstrip"):
                text = text.rstrip()
            is_spaced = (not at or self._is_legacy) and not (self._is_llama and text.startswith(_SPACES))
            ids += (self._engine if is_spaced else self._unspaced).encode(self._spell(text))
            ids += map(self._ids.__getitem__, after)
        return ids

    def _added_tokens(self) -> dict[str, dict[str, Any]]:
        """By spelling. Where no file says whether one is special, it is if it has a marker's brackets."""
        tokens = {name: {"id": id_} for name, id_ in self._json("added_tokens.json", dict[str, int]).items()}
        described = self.settings.get("added_tokens_decoder", {}).items()
        tokens |= {token["content"]: token | {"id": int(id_)} for id_, token in described}
        named = self._named_specials()
        for name, token in tokens.items():
            is_special = _BRACKETED.fullmatch(name) if token.get("special") is None else token["special"]
            token["special"] = bool(is_special or name in named or not name)
        return tokens

    def _spell(self, text: str) -> str:
        """The text as the model was trained on it."""
        return text


class CpmTokenizer(SentencePieceTokenizer):
    """jieba cuts the text into words, and two block characters stand for the spaces and line ends inside them."""

    SPACE, NEWLINE = "\u2582", "\u2583"
    _HIDE = str.maketrans(" \n", SPACE + NEWLINE)
    _REVEAL = str.maketrans(SPACE + NEWLINE, " \n", " ")

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        self._is_legacy = True  # Every word has a leading space.
        if "<eod>" in self.special_ids:
            self.settings["eos_token"] = "<eod>"

    def decode(self, ids: Iterable[int]) -> str:
        return super().decode(ids).translate(self._REVEAL)

    def exported_files(self) -> Mapping[str, bytes]:
        """Else transformers takes the model for GPT-2's, and gives other ids without a word."""
        files = {"spiece.model" if name == self.model_file else name: content for name, content in self.files.items()}
        settings = {"tokenizer_class": "CpmTokenizer"} | self.settings
        return files | {"tokenizer_config.json": json.dumps(settings, ensure_ascii=False).encode()}

    def _spell(self, text: str) -> str:
        return " ".join(word.translate(self._HIDE) for word in _segmenter().cut(text))


def _silence_markers(model: Any) -> dict[str, int]:
    """Make the markers control pieces, which no text encodes to, and return the ids of all special pieces."""
    specials = {}
    for id_, piece in enumerate(model.pieces):
        if not isinstance(piece.piece, str):  # protobuf gives bytes for what is not UTF-8
            raise DecodeError
        if piece.type in (_Piece.NORMAL, _Piece.USER_DEFINED) and _MARKER.fullmatch(piece.piece):
            piece.type = _Piece.CONTROL
        if piece.type in (_Piece.CONTROL, _Piece.UNKNOWN):
            specials[piece.piece] = id_
    return specials


@functools.cache
def _segmenter() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # jieba's source has invalid escapes and imports pkg_resources.
        import jieba

    jieba.setLogLevel(logging.WARNING)
    # Built here, as jieba would otherwise unmarshal whatever cache file anyone left in the temporary folder.
    segmenter = jieba.Tokenizer()
    segmenter.FREQ, segmenter.total = segmenter.gen_pfdict(segmenter.get_dict_file())
    segmenter.initialized = True
    return segmenter
