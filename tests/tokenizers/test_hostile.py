"""Tokenizer files that claim too much, and chat templates that never end."""

import json

import pytest

from mindllm.config.data import DataConfig
from mindllm.data.chat import chat_format, template_process
from mindllm.data.formats.conversations import Conversation, Turn
from mindllm.data.formats.fields import BadRecord
from mindllm.tokenizers import load_tokenizer
from tests.checkpoint.test_hostile import edit, refused
from tests.data.test_chat import CHATML
from tests.tokenizers.test_fuzz import pieces, use  # noqa: F401
from tests.tokenizers.test_tokenizers import write_json_tokenizer

TURNS = [Turn("user", "a"), Turn("assistant", "b")]


def chat_with(folder, template):
    (write_json_tokenizer(folder) / "chat_template.jinja").write_text(template)
    return chat_format(DataConfig(), load_tokenizer(folder))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer_config.json", b'{"eos_token": 5}', "eos_token.* is 5"),
        ("tokenizer_config.json", b'{"chat_template": [{}]}', "chat_template"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"9": 1}}', "added_tokens_decoder.9 is 1"),
        ("added_tokens.json", b'{"<x>": 1000000000000}', "outside the limits"),
        ("added_tokens.json", b'{"<x>": "1"}', "<x> is '1'"),
        ("added_tokens.json", b'{"": 400}', "is empty"),
        ("chat_template.jinja", b"\xff", "not UTF-8"),
    ],
)
def test_settings(tmp_path, pieces, name, content, message):  # noqa: F811
    pieces.save(tmp_path)
    (tmp_path / name).write_bytes(content)
    refused(lambda: load_tokenizer(tmp_path), f"tokenizer.model.*{message}")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"type": "BPE", "vocab": {"a": 2**31}, "merges": []}, "outside the limits"),
        ({"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "absent"}, ""),
    ],
    ids=["gigabytes", "no unknown token"],
)
def test_tokenizer_json(tmp_path, model, message):
    edit(write_json_tokenizer(tmp_path) / "tokenizer.json", model=model)
    refused(lambda: use(tmp_path), f"tokenizer.json.*{message}")


def test_a_link_takes_no_other_file_into_a_checkpoint(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "diary").write_text(json.dumps({"private": 1}))
    (write_json_tokenizer(folder) / "vocab.json").symlink_to("../diary")
    assert list(load_tokenizer(folder).files) == ["tokenizer.json"]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "ran past its limit"),
        ("{{ 9 ** (9 ** (7 + messages | length)) > 0 }}", "ran past its limit"),
        ("{{ 'a' * 10 ** 12 }}", "1 GiB of memory"),
        ("{{ 'a' | center(10 ** 12) }}", "1 GiB of memory"),
        ("{{ '%999999999999d' % 1 }}", "1 GiB of memory"),
        ("{{ 'a' * 10 ** 6 }}", "characters, past its limit"),
    ],
)
def test_a_template_is_stopped_whichever_conversation_sets_it_off(tmp_path, monkeypatch, statement, message):
    chat = chat_with(tmp_path, "{% if messages | length > 2 %}" + statement + "{% endif %}" + CHATML)
    expected = chat.encode(Conversation(TURNS))
    with monkeypatch.context() as patch:
        patch.setattr(template_process, "MAX_SECONDS", 0.2)
        refused(lambda: chat.encode(Conversation(TURNS * 2)), f"chat template .*{message}.*chat_format: plain")
    assert chat.encode(Conversation(TURNS)) == expected


@pytest.mark.parametrize("template", ["{{ [].pop }}{{ ''.index('z') }}", "{{ " + "(" * 500, "{% include 'a' %}"])
def test_any_error_of_a_template_is_a_refusal(tmp_path, template):
    refused(lambda: chat_with(tmp_path, template), "chat template.*chat_format: plain")


def test_a_conversation_of_too_many_turns_is_a_bad_record(tmp_path):
    with pytest.raises(BadRecord, match="limit of 1,000"):
        chat_with(tmp_path, CHATML).encode(Conversation(TURNS * 10_000))
