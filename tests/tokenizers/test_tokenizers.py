import io
import json
import pickle
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from mindllm.config.data import DataConfig
from mindllm.data.chat import chat_format
from mindllm.data.formats.conversations import Conversation, Turn
from mindllm.errors import UserError
from mindllm.tokenizers import has_tokenizer, load_tokenizer, train_tokenizer, training

# More distinct characters than the vocabulary has room for, as in any Chinese corpus.
TEXTS = [topics["class"], "你好，世界。" * 50, "".join(map(chr, range(0x4E00, 0x5E00)))]
AWKWARD = ["  two  spaces\n\ttab\r\n", "ｆｕｌｌ，宽 🙂 1024", "<s></s><unk><0x41>", "class Foo:\n    pass\n"]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


@pytest.fixture(scope="module")
def trained():
    return train_tokenizer(TEXTS, 600)


def write_pieces(path, sentences, **options):
    model = io.BytesIO()
    options |= {"vocab_size": 300, "hard_vocab_limit": False, "minloglevel": 2}
    SentencePieceTrainer.train(sentence_iterator=iter(sentences), model_writer=model, **options)
    path.write_bytes(model.getvalue())
    return path


def write_json_tokenizer(folder, end="<|endoftext|>"):
    vocab = {piece: id_ for id_, piece in enumerate([*map(chr, range(33, 127)), "Ġ", "ab", end])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    description = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": 96, "content": end, "special": True, **flags}],
        "pre_tokenizer": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocab, "merges": ["a b"]},
    }
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return folder


@given(st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8", exclude_characters="\u2581")))
def test_a_trained_tokenizer_is_lossless_and_adds_nothing(trained, text):
    ids = trained.encode(text)
    assert trained.decode(ids) == text
    assert not {0, 1, 2} & set(ids)
    assert trained.encode_many([text])[0].tolist() == ids


def test_training_repeats_and_learns_chinese(trained):
    assert train_tokenizer(TEXTS, 600).fingerprint == trained.fingerprint
    assert (trained.vocab_size, trained.pad_id, trained.start_id, trained.end_id) == (600, 0, 1, 2)
    assert len(trained.encode("你好")) == 1
    assert trained.decode([2, 600, 9999]) == ""


def test_too_little_text_is_reported(caplog):
    assert train_tokenizer(["abc abd"], 1000).vocab_size < 300
    assert "too small for 1000" in caplog.text
    with pytest.raises(UserError, match="no text"):
        train_tokenizer([" \n"], 1000)


def test_a_large_corpus_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(training, "MAX_CHARACTERS", 100)
    assert training._even_sample(f"{n:04}" for n in range(1000)) == [f"{n:04}" for n in range(0, 1000, 64)]


def test_a_saved_tokenizer_comes_back_in_any_family(tmp_path, trained):
    assert not has_tokenizer(tmp_path)
    trained.save(tmp_path)
    assert has_tokenizer(tmp_path)
    copies = [
        load_tokenizer(tmp_path, "cpm"),
        load_tokenizer(tmp_path / "tokenizer.model"),
        pickle.loads(pickle.dumps(trained)),
    ]
    for copy in copies:
        assert (copy.fingerprint, copy.encode(TEXTS[1])) == (trained.fingerprint, trained.encode(TEXTS[1]))


def test_baichuans_markers_cannot_be_spelled_and_choose_its_chat_format(tmp_path):
    path = write_pieces(tmp_path / "a.model", ["a b <c>"], user_defined_symbols=[f"<reserved_{n}>" for n in range(200)])
    assert 195 in SentencePieceProcessor(str(path)).encode("a<reserved_192>")
    tokenizer = load_tokenizer(path, "baichuan2")
    assert 195 not in tokenizer.encode("a<reserved_192>")
    assert chat_format(DataConfig(), tokenizer).prompt(Conversation([Turn("user", "a")])) == [
        195,
        *tokenizer.encode("a"),
        196,
    ]


def test_cpms_scheme_segments_words_and_keeps_white_space(tmp_path):
    path = write_pieces(tmp_path / "a.model", ["我们 喜欢 ▂ 北京 ▃"] * 9, user_defined_symbols=["<eod>", "<pad>"])
    load_tokenizer(path, "cpm").save(tmp_path / "saved")
    tokenizer = load_tokenizer(tmp_path / "saved")
    ids = tokenizer.encode("我们喜欢 北京\n")
    assert ids == SentencePieceProcessor(str(path)).encode("我们 喜欢 ▂ 北京 ▃")
    assert tokenizer.decode([*ids, tokenizer.end_id]) == "我们喜欢 北京\n"
    assert (tokenizer.end_id, tokenizer.pad_id) == (3, 4)


def test_cpms_published_ids(samples):
    tokenizer = load_tokenizer(samples / "cpm" / "chinese_vocab.model", "cpm")
    golden = {
        "上下文:": [4179, 401, 8, 17],
        "选项0:": [7713, 379, 8, 17],
        "答案是:": [590, 441, 15, 8, 17],
        "你好 世界\n": [6756, 8, 10, 278, 8, 3],
    }
    assert {text: tokenizer.encode(text) for text in golden} == golden
    assert [ids.tolist() for ids in tokenizer.encode_many(list(golden))] == list(golden.values())
    assert list(map(tokenizer.decode, golden.values())) == list(golden)
    assert (tokenizer.vocab_size, tokenizer.end_id, tokenizer.pad_id) == (30000, 7, 5)


def test_tokenizer_json_never_cuts_or_parses_special_tokens(tmp_path):
    tokenizer = load_tokenizer(write_json_tokenizer(tmp_path))
    ids = tokenizer.encode("ab <|endoftext|>")
    assert ids == [95, 94, *(ord(character) - 33 for character in "<|endoftext|>")]
    assert tokenizer.decode([*ids, 96, 500]) == "ab <|endoftext|>"
    assert (tokenizer.vocab_size, tokenizer.end_id, tokenizer.pad_id) == (97, 96, 96)


def test_an_unusual_end_token_must_be_named(tmp_path):
    with pytest.raises(UserError, match="eos_token"):
        load_tokenizer(write_json_tokenizer(tmp_path, end="[STOP]"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "[STOP]"}}', encoding="utf-8-sig")
    load_tokenizer(tmp_path).save(tmp_path / "saved")
    assert load_tokenizer(tmp_path / "saved").end_id == 96


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.json"])
@pytest.mark.parametrize("content", [None, b"", b"{}", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_broken_file_is_named(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=name):
        load_tokenizer(tmp_path / name)


@pytest.mark.ci
def test_saved_tokenizers_give_the_same_ids_in_transformers(tmp_path, trained, torch_python):
    from huggingface_hub import snapshot_download

    gpt2 = load_tokenizer(Path(snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "merges.txt"])))
    (tmp_path / "gpt2").mkdir()
    (tmp_path / "gpt2" / "config.json").write_text('{"model_type": "gpt2"}')
    gpt2.save(tmp_path / "gpt2")
    trained.save(tmp_path / "trained")
    texts = [*TEXTS[:2], *AWKWARD[:2], AWKWARD[3]]
    script = (
        "import json, sys, transformers\n"
        "texts = json.load(sys.stdin)\n"
        "print([transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids for name in ('gpt2', 'trained')])"
    )
    theirs = subprocess.check_output([torch_python, "-c", script], input=json.dumps(texts), text=True, cwd=tmp_path)
    assert json.loads(theirs) == [list(map(tokenizer.encode, texts)) for tokenizer in (gpt2, trained)]


def test_a_word_that_was_added_to_sentencepiece_is_ordinary_text():
    base = train_tokenizer(["the cat sat"] * 3, 300)
    added = {"300": {"content": "量子", "special": False}, "301": {"content": "<tag>", "special": True}}
    tokenizer = type(base)(base.files | {"tokenizer_config.json": json.dumps({"added_tokens_decoder": added}).encode()})
    ids = tokenizer.encode("the量子 cat<tag>")
    assert (ids.count(300), ids.count(301), tokenizer.decode(ids)) == (1, 0, "the量子 cat<tag>")
    assert tokenizer.encode_many(["the量子 cat<tag>"])[0].tolist() == ids
