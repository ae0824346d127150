"""Training a SentencePiece model."""

import io
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable

from mindllm.errors import UserError
from mindllm.tokenizers.base import Tokenizer

logger = logging.getLogger(__name__)

MAX_CHARACTERS = 20_000_000
_SENTENCE_CHARACTERS = 1000
_FIXED_PIECES = 3 + 256  # <unk>, <s>, </s> and the bytes
_ALPHABET_SHARE = 0.7  # of the other pieces; the rest is left for merges
_LEFT_TO_BYTES = frozenset("\0\t\r\n\u2581\u2582\u2583\u2585")  # SentencePiece and CPM give these a meaning
_SETTINGS = {
    "tokenizer_class": "LlamaTokenizer",
    "add_bos_token": False,
    "add_prefix_space": False,
    "bos_token": "<s>",
    "eos_token": "</s>",
    "pad_token": "<unk>",
    "unk_token": "<unk>",
}


def train_tokenizer(texts: Iterable[str], vocab: int) -> Tokenizer:
    """A lossless BPE model, which the same texts always reproduce. Rare characters are spelled in bytes."""
    from sentencepiece import SentencePieceTrainer

    from mindllm.tokenizers.pieces import SentencePieceTokenizer

    sentences = _within_alphabet(_even_sample(texts), int((vocab - _FIXED_PIECES) * _ALPHABET_SHARE))
    if not any(sentence.strip() for sentence in sentences):
        raise UserError("data.train holds no text to train a tokenizer on. Add some, or set tokenizer.path.")
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        minloglevel=2,
    )
    files = {
        SentencePieceTokenizer.model_file: model.getvalue(),
        "tokenizer_config.json": json.dumps(_SETTINGS).encode(),
    }
    tokenizer = SentencePieceTokenizer(files)
    if tokenizer.vocab_size < vocab:
        logger.warning("The text is too small for %d tokens, so the tokenizer has %d.", vocab, tokenizer.vocab_size)
    return tokenizer


def _even_sample(texts: Iterable[str]) -> list[str]:
    """Every n-th stretch of the texts, where n doubles whenever the sample outgrows its limit."""
    stretches = (
        text[at : at + _SENTENCE_CHARACTERS] for text in texts for at in range(0, len(text), _SENTENCE_CHARACTERS)
    )
    sample: list[str] = []
    stride, characters = 1, 0
    for number, stretch in enumerate(stretches):
        if number % stride == 0:
            sample.append(stretch)
            characters += len(stretch)
            if characters > MAX_CHARACTERS:
                sample, stride = sample[::2], stride * 2
                characters = sum(map(len, sample))
    return sample


def _within_alphabet(sentences: list[str], size: int) -> list[str]:
    """Break the sentences at all but the commonest characters. Chinese has more than a small vocabulary can hold."""
    counts = Counter("".join(sentences))
    alphabet = [character for character, _ in counts.most_common() if character not in _LEFT_TO_BYTES][:size]
    run = re.compile(f"[ {re.escape(''.join(alphabet))}]+")
    return [part for sentence in sentences for part in run.findall(sentence)]
