"""What each layout of a conversation teaches, read off `show`, and what is said of the rest."""

import json

import pytest

from mindllm import data
from mindllm.data.chat.template import LEFT_OUT
from mindllm.data.formats.fields import UNUSED
from mindllm.errors import UserError
from mindllm.tokenizers import train_tokenizer
from tests.data.kit import configure, prepare, write_lines

OPEN_REPLY = "{{ '<assistant>' if add_generation_prompt }}"
SIMPLE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|end|>{% endfor %}" + OPEN_REPLY
# As Qwen3's: only the last reply keeps its reasoning. As DeepSeek-R1's: none does, and the prompt may open it.
REWRITING = SIMPLE.replace(
    "{{ m.content", "{{ '<think>' ~ m.reasoning_content ~ '</think>' if loop.last and m.role != 'user' }}{{ m.content"
)
STRIPPING = SIMPLE.replace("m.content", "m.content.split('</think>')[-1] | trim")
OPENING = STRIPPING.replace("'<assistant>' if", "'<assistant><think>\n' if")
SCHEMA = {"name": "add", "description": "Adds."}
TOOL = {"type": "function", "function": SCHEMA}
CALL = {"name": "add", "arguments": {"a": 1}}


def chat(*texts, **last):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return [*messages[:-1], messages[-1] | last]


@pytest.fixture(scope="module")
def base():
    return train_tokenizer(["User Assistant System Tool think user assistant 你好"] * 3, 300)


@pytest.fixture
def shown(tmp_path, base):
    """The text of each sample, and the warnings, which `check` must give too."""

    def show(*records, template=None, settings=None, **keys):
        files = {"added_tokens.json": b'{"<|end|>": 300}', "tokenizer_config.json": json.dumps(settings or {}).encode()}
        tokenizer = type(base)(base.files | files | ({"chat_template.jinja": template.encode()} if template else {}))
        file, checked = write_lines(tmp_path / "a.jsonl", records), []
        config = configure(tmp_path, file, packing=False, seq_length=400, **keys)
        data.check_data(config, tokenizer, checked.append)
        prepared = prepare(config, tokenizer)
        assert checked == prepared.warnings == prepare(config, tokenizer).warnings
        show.preview, show.report = data.show(prepared.train, config, tokenizer, count=99), prepared.report
        texts = [sample["text"] for row in show.preview.rows for sample in row["samples"]]
        return texts, [warning.removeprefix(f"{file}: ") for warning in checked]

    return show


def test_tool_calls_in_every_layout_teach_the_same(shown):
    spelled = {"type": "function", "function": CALL | {"arguments": '{"a": 1}'}}
    question, answer = chat("Q", "A")
    result = {"role": "tool", "content": "1"}
    openai = [question, {"role": "assistant", "content": None, "tool_calls": [spelled]}, result, answer]
    trl = [question, {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]}, result, answer]
    swift = [question, {"role": "tool_call", "content": json.dumps(CALL)}, result | {"role": "tool_response"}, answer]
    turns = {"human": "Q", "function_call": json.dumps(CALL), "observation": "1", "gpt": "A"}
    factory = {"conversations": [{"from": role, "value": text} for role, text in turns.items()]}
    records = [{"messages": messages, "tools": [TOOL]} for messages in (openai, trl)]
    records += [{"messages": swift, "tools": json.dumps([TOOL])}, factory | {"tools": json.dumps([SCHEMA])}]
    call = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
    expected = f"Tools:\n{json.dumps(TOOL)}\nUser:\nQ\nAssistant:\n⟦{call}</s>⟧Tool:\n1\nAssistant:\n⟦A</s>⟧"
    assert shown(*records) == ([expected] * 4, [])
    lost = [f"{LEFT_OUT}: a tool call (4x), the definition of a tool (4x)"]
    assert shown(*records, template=SIMPLE)[1] == lost
    names_only = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + SIMPLE
    weather = {"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}
    found = shown({"messages": [question, answer], "tools": [weather]}, template=names_only)[1]
    assert found == [f"{LEFT_OUT}: the parameters of a tool"]
    with pytest.raises(UserError, match=r"line 1: it uses tools.*Set data\.chat_format"):
        shown(*records, chat_format="baichuan2")


@pytest.mark.parametrize("flag", [{"loss": False}, {"weight": 0}, {"weight": "0"}, {"loss": "False"}, {"train": 0}])
def test_a_reply_that_is_marked_as_wrong_is_context(shown, flag):
    record = {"messages": chat("Q", "wrong", **flag) + chat("Again", "right")}
    assert shown(record, template=SIMPLE) == (
        ["<user>Q<|end|><assistant>wrong<|end|><user>Again<|end|><assistant>⟦right<|end|>⟧"],
        [],
    )


@pytest.mark.parametrize(
    "record",
    [
        {"system_prompt": "S", "question": "Q", "response": "A"},
        {"prompt": [{"role": "system", "content": "S"}, *chat("Q")], "completion": chat("Q", "A")[1:]},
        {"system": "S", "messages": chat([{"type": "text", "text": "Q"}], [{"type": "text", "value": "A"}])},
        {"system": "S", "prompt": "Q", "completion": "A", "label": True},
    ],
)
def test_a_system_prompt_in_every_spelling(shown, record):
    assert shown(record) == (["System:\nS\nUser:\nQ\nAssistant:\n⟦A</s>⟧"], [])


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"chosen": chat("Q", "A"), "rejected": chat("Q", "B")},
        {
            "conversations": chat("Q"),
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "B"},
        },
        {"messages": chat("Q", "A"), "rejected_response": "B"},
    ],
)
def test_of_a_preference_only_the_good_reply_is_trained(shown, record):
    texts, [warning] = shown(record, {"messages": chat("Q", "B"), "label": False})
    assert texts == ["User:\nQ\nAssistant:\n⟦A</s>⟧"]
    assert "the rejected one is not used" in warning
    assert shown.report.reasons == {"its reply is marked as bad": 1}


def test_every_filled_field_that_is_not_used_is_named_once(shown):
    record = {"instruction": "Q", "prompt": "lost", "output": "A", "hint": "h", "empty": "", "none": None}
    _, warnings = shown(record, record, {"messages": chat("Q", "A", mood="glad", name="Bot")}, template=SIMPLE)
    assert warnings == [f"{UNUSED}: `prompt` (2x), `hint` (2x), `messages.mood`", f"{LEFT_OUT}: `name`"]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (
            {"messages": chat([{"type": "image", "text": None}], "A cat.")},
            "not text, but image. mindllm trains on text",
        ),
        ({"messages": chat("<image>What?", "A cat."), "images": ["a.png"]}, "`images`.*text alone"),
        ({"question": "Q", "A": "1", "B": "2", "C": "3", "D": "4", "answer": "B"}, "multiple-choice"),
    ],
)
def test_what_cannot_be_trained_is_refused_with_its_cause(shown, record, cause):
    with pytest.raises(UserError, match=f"line 1: .*{cause}") as raised:
        shown(record)
    assert "Mend" not in str(raised.value)


def test_parts_are_joined_as_the_template_joins_them(shown):
    record = {"messages": chat([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "A")}
    assert shown(record, template=SIMPLE)[0][0].startswith("<user>a b<|end|>")
    joining = SIMPLE.replace("m.content", "m.content if m.content is string else m.content | join('+', 'text')")
    assert shown(record, template=joining)[0][0].startswith("<user>a+b<|end|>")


def test_a_template_that_rewrites_earlier_turns_gives_a_sample_for_each_reply(shown):
    record = {"messages": chat("Q", "A", reasoning_content="R") + chat("Q2", "A2", reasoning="R2")}
    first = "<user>Q<|end|><assistant>⟦<think>R</think>A<|end|>⟧"
    second = "<user>Q<|end|><assistant>A<|end|><user>Q2<|end|><assistant>⟦<think>R2</think>A2<|end|>⟧"
    assert shown(record, template=REWRITING) == ([first, second], [])


def test_reasoning_is_trained_where_the_prompt_opens_it_and_its_loss_is_reported_elsewhere(shown):
    records = [
        {"messages": chat("Q", "<think>\nR\n</think>\n\nA")},
        {"messages": chat("Q", "A", reasoning_content="R")},
    ]
    assert shown(*records, template=OPENING) == (
        ["<user>Q<|end|><assistant><think>\n⟦R\n</think>\n\nA<|end|>⟧"] * 2,
        [],
    )
    assert shown(*records, template=STRIPPING) == (
        ["<user>Q<|end|><assistant>⟦A<|end|>⟧"] * 2,
        [f"{LEFT_OUT}: reasoning (2x)"],
    )


def test_a_system_prompt_that_the_template_drops_is_reported(shown):
    template = SIMPLE.replace("in messages", "in messages if m.role != 'system'")
    assert shown({"system": "Be brief.", "messages": chat("Q", "A")}, template=template)[1] == [
        f"{LEFT_OUT}: a system prompt"
    ]


def test_text_that_spells_a_special_token_is_counted_shown_and_read_as_one_on_request(shown):
    records = [{"text": "<|end|>a\x1b[2J</s>"}, {"messages": chat("Q", "A<|end|>B")}]
    texts, [warning] = shown(*records, template=SIMPLE)
    assert texts[1].endswith("⟦A⌜<|end|>⌝B<|end|>⟧") and texts[0].count("⌜") == 2
    assert warning.endswith("parse_special_tokens is true: <|end|> (2x), </s>")
    assert "\x1b" not in shown.preview.summary() and r"a\x1b[2J" in shown.preview.summary()
    texts, warnings = shown(*records, template=SIMPLE, parse_special_tokens=True)
    assert (texts[0], warnings) == ("<|end|>⟦a\x1b[2J</s>⟧", [])
    assert shown.preview.rows[1]["labels"].count(300) == 2


@pytest.mark.parametrize("chat_format", ["plain", "none"])
@pytest.mark.parametrize("adds", [True, False])
def test_there_is_one_start_token_where_the_tokenizer_adds_one(shown, adds, chat_format):
    records = [{"text": "a"}, {"text": "<s>a" if adds else "b"}, {"messages": chat("Q", "A")}]
    shown(*records, settings={"add_bos_token": adds}, chat_format=chat_format, parse_special_tokens=True)
    assert [(row["input_ids"][0] == 1, row["input_ids"].count(1)) for row in shown.preview.rows] == [(adds, adds)] * 3


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("glaive_toolcall_en.json", "⟦<tool_call>"),
        ("typed_parts.jsonl", "⟦"),
        ("dpo_en.json", "the rejected one is not used"),
        ("kto_en.json", "its reply is marked as bad"),
        ("mllm.json", "text alone"),
    ],
)
def test_llama_factorys_own_samples(tmp_path, samples, base, name, outcome):
    config = configure(tmp_path, samples / "conversations" / name, seq_length=16384)
    try:
        prepared = prepare(config, base)
    except UserError as error:
        said = str(error)
    else:
        said = "\n".join(
            [data.show(prepared.train, config, base, count=99).summary(), prepared.summary(), *prepared.warnings]
        )
    assert outcome in said
