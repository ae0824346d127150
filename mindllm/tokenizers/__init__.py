"""Text to token ids and back: finding a tokenizer's files, and choosing among SentencePiece, CPM's scheme on top of it,
and `tokenizer.json`.
"""

from pathlib import Path

from mindllm import storage
from mindllm.errors import UserError
from mindllm.storage.local import MAX_SMALL_BYTES, read_small_files
from mindllm.storage.parsing import wrap_errors
from mindllm.tokenizers.base import Tokenizer
from mindllm.tokenizers.training import train_tokenizer

_COMPANIONS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
)


def fetch_tokenizer(location: str) -> Path:
    """Its path. From a bucket come the tokenizer's files, and not the weights that may lie beside them."""
    path = storage.local_path(location)
    if path.is_file() or storage.is_file(path):
        storage.pull(path, *(path.parent / name for name in _COMPANIONS))
    else:
        storage.pull(*(path / name for name in ("tokenizer.json", "*.model", *_COMPANIONS)))
    return path


def has_tokenizer(folder: Path) -> bool:
    return bool(_models(folder))


def load_tokenizer(path: Path, family: str | None = None) -> Tokenizer:
    """The tokenizer in a file or a folder, with the settings and chat template that lie beside it."""
    model = _choose(path, family) if path.is_dir() else path
    try:
        with wrap_errors(
            f"Cannot load the tokenizer {model}", "Copy its files again, or set tokenizer.path to another."
        ):
            if model.stat().st_size > MAX_SMALL_BYTES or not model.is_file():
                raise ValueError(f"it is no regular file, or is larger than the limit of {MAX_SMALL_BYTES >> 20} MiB")
            tokenizer = _build(model, read_small_files(model.parent, _COMPANIONS), family)
            _check(tokenizer)
    except OSError as error:
        raise UserError(
            f"Cannot read the tokenizer {error.filename}: {error.strerror}. Check tokenizer.path."
        ) from error
    return tokenizer


def _check(tokenizer: Tokenizer) -> None:
    """What would otherwise fail later, where the file can no longer be named."""
    if "" in tokenizer.special_ids:
        raise ValueError("one of its special tokens is empty")
    tokenizer.decode([tokenizer.end_id, tokenizer.pad_id])
    try:
        tokenizer.chat_template  # noqa: B018
    except UnicodeError as error:
        raise ValueError("its chat_template.jinja is not UTF-8") from error


def _models(folder: Path) -> list[Path]:
    return [path for path in (folder / "tokenizer.json", *sorted(folder.glob("*.model"))) if path.is_file()]


def _choose(folder: Path, family: str | None) -> Path:
    models = _models(folder)
    if not models:
        raise UserError(f"{folder} holds no tokenizer.json and no SentencePiece *.model. Set tokenizer.path to one.")
    pieces = [model for model in models if model.suffix == ".model"]
    if models[0].suffix == ".json" and not (family == "cpm" and pieces):  # A tokenizer.json cannot describe jieba.
        return models[0]
    if len(pieces) > 1:
        raise UserError(f"{folder} holds {' and '.join(p.name for p in pieces)}. Set tokenizer.path to one of them.")
    return pieces[0]


def _build(model: Path, files: dict[str, bytes], family: str | None) -> Tokenizer:
    if model.suffix == ".json":
        from mindllm.tokenizers.huggingface import JsonTokenizer

        return JsonTokenizer(files | {JsonTokenizer.model_file: model.read_bytes()})

    from mindllm.tokenizers.pieces import CpmTokenizer, SentencePieceTokenizer

    plain = SentencePieceTokenizer(files | {SentencePieceTokenizer.model_file: model.read_bytes()})
    # The scheme belongs to the vocabulary: a model trained on unsegmented text has no pieces for its stand-ins.
    has_stand_ins = None not in (plain.token_id(CpmTokenizer.SPACE), plain.token_id(CpmTokenizer.NEWLINE))
    if has_stand_ins and (family == "cpm" or "<eod>" in plain.special_ids):
        return CpmTokenizer(plain.files)
    return plain
