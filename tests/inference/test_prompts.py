"""Text in and out, with a scripted model and a tokenizer of bytes."""

import io
import json
from dataclasses import replace

import pytest

from mindllm import data
from mindllm.config import Config
from mindllm.config.cluster import ParallelConfig
from mindllm.data.chat import chat_format
from mindllm.data.chat.marked import MarkedChat
from mindllm.data.chat.template import TemplateChat
from mindllm.errors import UserError
from mindllm.families import FAMILIES
from mindllm.formats.companions import Prompting
from mindllm.inference.generation import Generator, TokenEvent
from mindllm.inference.prompts import Prompter, check_generation_layout, new_conversation
from mindllm.inference.tasks.overlap import GenerationEval
from mindllm.tokenizers import Tokenizer
from mindllm.tokenizers.training import train_tokenizer

END = 256
ARCH = replace(FAMILIES["gpt2"].smallest, vocab=257, positions=96)


class Bytes(Tokenizer):
    model_file, vocab_size, special_ids = "bytes", 257, {"</s>": END}

    def __init__(self, files=None):
        super().__init__({"bytes": b""})

    def encode(self, text):
        return list(text.encode())

    def decode(self, ids):
        return bytes(id_ for id_ in ids if id_ != END).decode(errors="replace")

    def token_id(self, spelling):
        return self.special_ids.get(spelling)


class Scripted(Generator):
    """Answers every prompt with 你好!, and keeps the prompts as text."""

    def __init__(self, config, rows=2):
        super().__init__(None, rows, ARCH.positions, config.generation, 0)
        self.prompts = []

    def stream(self, prompts, stop_ids):
        self.prompts += map(Bytes().decode, prompts)
        tokens = [*"你好!".encode(), END]
        return ((row, TokenEvent(row, token, token == END)) for token in tokens for row in range(len(prompts)))


def setup(chat=False, **blocks):
    config = Config(**{"generation": {"max_new_tokens": 16}} | blocks)
    return config, Prompter(
        config,
        ARCH,
        Prompting(Bytes(), chat_format(config.data, Bytes()) if chat else None, config.generation.stop_ids),
    )


def test_a_plain_prompt_starts_as_its_tokenizer_says():
    tokenizer = Bytes()
    prompter = Prompter(Config(), ARCH, Prompting(tokenizer))
    tokenizer.settings["bos_token"] = "</s>"
    assert prompter.encode("ab", "Prompt 1") == [97, 98]
    assert Prompter(Config(generation={"add_start": True}), ARCH, Prompting(tokenizer)).encode("a", "") == [END, 97]
    tokenizer.settings["add_bos_token"] = True
    assert prompter.encode("ab", "Prompt 1") == [END, 97, 98]
    with pytest.raises(UserError, match="is empty"):
        prompter.encode("", "Prompt 1")


def test_max_length_counts_the_prompt():
    _, prompter = setup(generation={"max_new_tokens": 500, "max_length": 40})
    assert prompter.context(39, "Prompt 1") == 64
    with pytest.raises(UserError, match=r"has 40 tokens, and generation\.max_length is 40"):
        prompter.context(40, "Prompt 1")


def test_streamed_pieces_are_whole_characters_and_add_up_to_the_reply():
    (config, prompter), pieces = setup(), []
    outputs = prompter.outputs(Scripted(config), [[1]], pieces.append)
    assert pieces == ["你", "好", "!", "\n"]
    assert outputs == prompter.outputs(Scripted(config), [[1]])
    assert outputs == [{"text": "你好!", "token_ids": [*"你好!".encode(), END]}]


def test_a_continuation_keeps_its_leading_space_and_a_chats_reply_has_none():
    tokenizer = train_tokenizer(["hello world"] * 50, 280)
    arch, ids = replace(ARCH, vocab=280), tokenizer.encode("hello world")
    plain, chat = (
        Prompter(Config(), arch, Prompting(tokenizer, it)) for it in (None, chat_format(Config().data, tokenizer))
    )
    cut = len(tokenizer.encode("hello"))
    assert plain.decode(ids[cut:], ids[:cut]) == " world"
    assert chat.decode(ids[cut:], ids[:cut]) == tokenizer.decode(ids[cut:])


def test_a_prompt_that_ends_in_a_character_of_several_tokens_leaves_no_trace_in_the_reply():
    assert setup()[1].decode(b"x", list("我和你".encode())) == "x"


def test_tools_and_options_that_a_chat_format_would_drop_are_refused(caplog):
    template = TemplateChat(Bytes(), False, "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}")
    prompter = Prompter(Config(), ARCH, Prompting(Bytes(), template))
    with pytest.raises(UserError, match="leaves out the definition of a tool"):
        prompter.encode("Hi", "It", new_conversation(None, [{"type": "function", "function": {"name": "add"}}]))
    assert prompter.encode("Hi", "It", new_conversation("Be brief", ())) == list(b"Hi")
    assert "leaves a system prompt out" in caplog.text
    marked = Prompter(Config(), ARCH, Prompting(Bytes(), MarkedChat(Bytes(), False, {"user": 1}, closes=False)))
    with pytest.raises(UserError, match="no template to take `enable_thinking`"):
        marked.encode("Hi", "It", new_conversation(None, ())._replace(options={"enable_thinking": False}))


def test_a_conversation_remembers_what_fits(caplog):
    config, prompter = setup(chat=True)
    model = Scripted(config)
    replies = list(prompter.converse(model, new_conversation(None, ()), ["one", " ", "two", "x" * 80, "three"], None))
    turn = "User:\n{}\nAssistant:\n".format
    assert model.prompts == [turn("one"), turn("one") + "你好!" + turn("two"), turn("two") + "你好!" + turn("three")]
    assert len(replies) == 3 and "98 tokens, and there is room for 80" in caplog.text


@pytest.mark.parametrize(("chat", "text"), [(False, ""), (True, ""), (True, " \n")])
def test_an_empty_prompt_is_refused(chat, text):
    with pytest.raises(UserError, match="Prompt 2 is empty"):
        setup(chat)[1].encode(text, "Prompt 2")


def test_a_prompt_must_leave_room_for_its_reply():
    prompter = setup()[1]
    assert [prompter.context(length, "Prompt 1") for length in (1, 17, 80)] == [32, 64, 96]
    with pytest.raises(UserError, match=r"Prompt 1 has 81 tokens; with 16 new ones.*96 positions leave room for 80"):
        prompter.context(81, "Prompt 1")


def test_stop_ids_add_to_the_end_token():
    assert setup(generation={"stop_ids": [10]})[1].stop_ids == {10, END}
    with pytest.raises(UserError, match="257 is outside"):
        setup(generation={"stop_ids": [257]})


def test_only_mp_may_split_generation():
    with pytest.raises(UserError, match=r"parallel\.dp=1 parallel\.pp=1 parallel\.mp=4"):
        check_generation_layout(ParallelConfig(dp=2, mp=2))


def references_of(tmp_path, records):
    (tmp_path / "dev.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    config, prompter = setup(
        True, output_dir=str(tmp_path), data={"eval": str(tmp_path / "dev.jsonl"), "seq_length": 128}
    )
    return GenerationEval({"dev": next(iter(data.prepare(config, Bytes(), 257).eval.values()))}, prompter), Scripted(
        config
    )


def test_each_last_reply_is_generated_once_from_what_precedes_it(tmp_path):
    records = [{"instruction": "a", "output": "你好!"}, {"instruction": "b", "output": "再见"}]
    records.append({"instruction": "d", "output": "你好", "history": [["c", "earlier"]]})
    (references, model), out = references_of(tmp_path, records), io.BytesIO()
    scores = references.score(model, out)["dev"]
    lines = sorted(
        (line["record"], line["preds"], line["tgts"]) for line in map(json.loads, out.getvalue().splitlines())
    )
    assert lines == [(1, "你好!", "你好!"), (2, "你好!", "再见"), (3, "你好!", "你好")]
    assert "User:\nc\nAssistant:\nearlierUser:\nd\nAssistant:\n" in model.prompts
    assert (scores["replies"], scores["rouge2"]) == (3, pytest.approx(200 / 3))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "no prompt"}, "dev has no prompts"),
        ({"instruction": "x" * 70, "output": "y"}, "record 1: the prompt has 88"),
    ],
)
def test_references_that_cannot_be_generated_are_refused(tmp_path, record, message):
    with pytest.raises(UserError, match=message):
        references_of(tmp_path, [record])


def test_a_system_prompt_and_messages_as_openai_has_them():
    config, prompter = setup(chat=True)
    model, history = Scripted(config), [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    model.context = 200
    replies = list(
        prompter.converse(model, new_conversation("S", ()), [*history, "c", {"role": "user", "content": "d"}], None)
    )
    first = "System:\nS\nUser:\na\nAssistant:\nbUser:\nc\nAssistant:\n"
    assert (len(replies), model.prompts) == (2, [first, f"{first}你好!User:\nd\nAssistant:\n"])
    model.context = 16 + len("System:\nS\nUser:\nc\nAssistant:\n")
    list(prompter.converse(model, new_conversation("S", ()), [*history, "c"], None))
    assert model.prompts[-1] == "System:\nS\nUser:\nc\nAssistant:\n", "The system prompt is never forgotten."
    for messages, cause in ((history, "nothing to reply to"), ([{"role": "cat", "content": "a"}], "unknown role")):
        with pytest.raises(UserError, match=cause):
            prompter.encode(messages, "Prompt 1")
