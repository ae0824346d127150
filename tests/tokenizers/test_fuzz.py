"""Damaged tokenizer files. A tokenizer that loads must also work."""

import json
from contextlib import suppress

import pytest
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from mindllm.config.data import DataConfig
from mindllm.data.chat import chat_format
from mindllm.data.formats.conversations import Conversation, Turn
from mindllm.data.formats.fields import BadRecord
from mindllm.tokenizers import load_tokenizer, train_tokenizer
from tests.data.test_chat import CHATML
from tests.fuzzing import budgets, fuzz, mutants, mutate_json
from tests.tokenizers.test_tokenizers import write_json_tokenizer

TEXT = "ab <s> 你好\n"
SETTINGS = {
    "tokenizer_config.json": {
        "add_bos_token": True,
        "eos_token": {"content": "</s>"},
        "pad_token": "<unk>",
        "added_tokens_decoder": {"300": {"content": "<|im_end|>"}},
        "chat_template": [{"name": "default", "template": CHATML}],
    },
    "special_tokens_map.json": {"bos_token": "<s>", "unk_token": {"content": "<unk>"}},
    "added_tokens.json": {"<|im_start|>": 301},
}


@pytest.fixture(scope="module")
def pieces():
    return train_tokenizer([TEXT, "a few words"], 300)


def use(folder):
    tokenizer = load_tokenizer(folder)
    chat, ids = chat_format(DataConfig(), tokenizer), []
    with suppress(BadRecord):  # whose place the caller adds
        [(ids, _)] = chat.encode(Conversation([Turn("user", TEXT), Turn("assistant", TEXT)]))
    ids += [tokenizer.pad_id, tokenizer.start_id if tokenizer.adds_start else 0, *tokenizer.encode_many([TEXT])[0]]
    assert all(0 <= id_ < tokenizer.vocab_size < 2**31 for id_ in ids)
    tokenizer.decode(ids)


def fuzz_file(path, cases, mutate):
    use(path.parent)
    fuzz(lambda: use(path.parent), path, mutants([path.read_bytes()], cases, mutate), names="tokenizer|chat template")


def mutate_pieces(content, rng):
    model = ModelProto.FromString(content)
    piece = model.pieces[rng.choice([0, 1, 2, 3, -1])]
    holder, field, values = rng.choice(
        [
            (piece, "piece", ["", "a", "\0", "<s>", "<eod>", "x" * 9000]),
            (piece, "type", range(1, 7)),
            (piece, "score", [float("nan"), float("inf")]),
            (model.trainer_spec, "model_type", range(1, 5)),
            (model.trainer_spec, "byte_fallback", [False]),
            (model.trainer_spec, "eos_piece", ["", "a", "<unk>"]),
            (model.normalizer_spec, "precompiled_charsmap", [b"\xff" * 9, b"\0\4\0\0" + rng.randbytes(1030) + b"\0"]),
        ]
    )
    setattr(holder, field, rng.choice(values))
    return model.SerializeToString()


@budgets(60, 3000)
def test_sentencepiece_model(tmp_path, pieces, cases):
    pieces.save(tmp_path)
    fuzz_file(tmp_path / "tokenizer.model", cases, mutate_pieces)


@budgets(60, 3000)
def test_tokenizer_json(tmp_path, cases):
    def mutate(content, rng):  # else nearly all changes would fall in the vocabulary
        description = json.loads(content)
        key = rng.choice(list(description))
        return json.dumps(description | {key: json.loads(mutate_json(json.dumps(description[key]), rng))}).encode()

    fuzz_file(write_json_tokenizer(tmp_path) / "tokenizer.json", cases, mutate)


@budgets(40, 1500)
@pytest.mark.parametrize("name", SETTINGS)
def test_settings(tmp_path, pieces, cases, name):
    pieces.save(tmp_path)
    for file, settings in SETTINGS.items():
        (tmp_path / file).write_text(json.dumps(settings))
    fuzz_file(tmp_path / name, cases, mutate_json)


@budgets(60, 3000)
def test_chat_template(tmp_path, pieces, cases):
    values = ["m", "messages", "m.content", "''", "'\\udc00'", "'%s'", "0", "-1", "1e999", "none", "[]", "{}", "loop"]
    steps = ["[9]", ".x", "()", ".pop()", ".index('z')", ".encode('z')", ".format()", ".split('')", " + 1", " / 0"]
    steps += [" % ()", " | int", " | list", " | tojson", " | tojson(x=1)", " | dictsort", " | items", " | unknown"]
    tags = ["{{ X }}", "{% if X %}x{% endif %}", "{% for m in X %}{% endfor %}", "{% include X %}", "{% set m = X %}"]
    tags += ["{% break %}", "{{ strftime_now(X) }}", "{{ raise_exception(X) }}", "{{ " + "(" * 500 + "X }}"]

    def mutate(content, rng):
        expression = rng.choice(values) + "".join(rng.choices(steps, k=rng.randrange(3)))
        at = rng.choice([at for at in range(len(content)) if content.startswith((b"{{", b"{%"), at)])
        return content[:at] + rng.choice(tags).replace("X", expression).encode() + content[at:]

    pieces.save(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(CHATML)
    fuzz_file(tmp_path / "chat_template.jinja", cases, mutate)
