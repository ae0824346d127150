"""SentencePiece models, plain and under CPM's word segmentation."""

import functools
import json
import logging
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from sentencepiece import SentencePieceProcessor

from mindllm import host
from mindllm.tokenizers.base import Tokenizer, check_ids

host.suit_protobuf_to_mindspore()
from google.protobuf.message import DecodeError  # noqa: E402
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # noqa: E402

_Piece = ModelProto.SentencePiece
# Some models store their markers as ordinary pieces, which text could then spell.
_MARKER = re.compile(r"<(?:/?s|eod|sep|pad|cls|mask|reserved_\d+|\|\w+\|)>")


class SentencePieceTokenizer(Tokenizer):
    model_file = "tokenizer.model"

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        try:
            model = ModelProto.FromString(files[self.model_file])
            specials = _silence_markers(model)
            self._engine = SentencePieceProcessor(model_proto=model.SerializeToString())
            self._pieces = len(model.pieces)
            if not self._pieces:
                raise DecodeError
        except (DecodeError, RuntimeError, ValueError) as error:
            raise ValueError("it is not a SentencePiece model, or it is cut short") from error
        added = {token["content"]: int(id_) for id_, token in self.settings.get("added_tokens_decoder", {}).items()}
        added |= self._json("added_tokens.json", dict[str, int])
        check_ids(added.values())
        self.special_ids = specials | {spelling: id_ for spelling, id_ in added.items() if id_ >= self._pieces}
        self.vocab_size = max(self._pieces - 1, *self.special_ids.values()) + 1
        if self._engine.eos_id() >= 0:
            self.settings.setdefault("eos_token", self._engine.id_to_piece(self._engine.eos_id()))

    def encode(self, text: str) -> list[int]:
        return self._engine.encode(self._spell(text))

    def encode_many(self, texts: list[str]) -> list[np.ndarray]:
        return self._engine.encode(list(map(self._spell, texts)), out_type="numpy", num_threads=1) if texts else []

    def decode(self, ids: Iterable[int]) -> str:
        known = [int(id_) for id_ in ids if 0 <= id_ < self._pieces]
        return self._engine.decode(known) if known else ""

    def token_id(self, spelling: str) -> int | None:
        id_ = self._engine.piece_to_id(spelling)
        return self.special_ids.get(spelling, None if id_ == self._engine.unk_id() else id_)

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
