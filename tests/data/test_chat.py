import json
import subprocess
from pathlib import Path

import pytest

from mindllm import data
from mindllm.config.data import DataConfig
from mindllm.data.chat import chat_format
from mindllm.data.formats.conversations import Conversation, Turn
from mindllm.data.formats.fields import BadRecord
from mindllm.errors import UserError
from mindllm.tokenizers import load_tokenizer, train_tokenizer
from tests.data.kit import Numbers, X, configure, prepare, whole_batch, write_lines

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BARE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {% generation %}{{ m.content | trim }}{% endgeneration %}"
    "{{ '\n' }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)
TURNS = [
    Turn("system", "Be brief."),
    Turn("user", "Spell </s> and <|im_end|>"),
    Turn("assistant", "end"),
    Turn("user", "你好"),
    Turn("assistant", "It is <|im_end|>, 朋友."),
]


def sharegpt(*texts):
    return {"conversations": [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(texts)]}


def encoded(chat, turns):
    [(tokens, labels)] = chat.encode(Conversation(turns))
    return tokens, labels[:-1]


@pytest.fixture(scope="module")
def with_template():
    base = train_tokenizer([turn.text for turn in TURNS] * 3 + ["user assistant system"], 320)
    added = json.dumps({"<|im_start|>": 400, "<|im_end|>": 401}).encode()
    return lambda template: type(base)(
        base.files | {"added_tokens.json": added, "chat_template.jinja": template.encode()}
    )


def test_baichuans_worked_example(tmp_path):
    file = write_lines(tmp_path / "a.json", [[sharegpt("10 11", "20 21", "12", "22")]])
    config = configure(tmp_path, file, seq_length=12, chat_format="baichuan2")
    batch = whole_batch(config)
    assert batch.input_ids.tolist() == [[195, 10, 11, 196, 20, 21, 195, 12, 196, 22, 2, 0]]
    assert batch.labels.tolist() == [[X, X, X, 20, 21, 2, X, X, 22, 2, X, X]]
    assert (batch.loss_weights > 0).tolist() == [[0, 0, 0, 1, 1, 1, 0, 0, 1, 1, 0, 0]]
    assert chat_format(config.data, Numbers()).prompt(Conversation([Turn("user", "10 11")])) == [195, 10, 11, 196]
    shown = data.show(prepare(config).train, config, Numbers(), count=1).summary()
    assert f"--- {file}, record 1\n 195 10 11 196⟦ 20 21</s>⟧ 195 12 196⟦ 22</s>⟧" in shown


def test_every_reply_learns_to_stop_and_a_system_prompt_is_not_trained():
    chat = chat_format(DataConfig(chat_format="baichuan2"), Numbers())
    turns = [Turn("user", "10"), Turn("assistant", "20"), Turn("user", "11"), Turn("assistant", "21")]
    assert encoded(chat, turns) == ([195, 10, 196, 20, 195, 11, 196, 21, 2], [X, X, X, 20, 2, X, X, 21, 2])
    assert encoded(chat, [Turn("system", "9"), *turns[:2]]) == ([9, 195, 10, 196, 20, 2], [X, X, X, X, 20, 2])
    turns[1] = turns[1]._replace(trained=False)
    assert encoded(chat, turns)[1] == [X] * 7 + [21, 2]


@pytest.mark.parametrize(("pad", "pad_id"), [("<unk>", 0), ("</s>", 2)])
def test_pais_raw_example(tmp_path, pad, pad_id):
    file = write_lines(tmp_path / "a.json", [{"query": "11 12", "input": "13", "content": "21 22"}])
    keys = {"seq_length": 8, "chat_format": "none", "packing": False, "loss_average": "sample"}
    batch = whole_batch(configure(tmp_path, file, **keys), Numbers(pad))
    assert batch.input_ids.tolist() == [[11, 12, 13, 21, 22, 2, pad_id, pad_id]]
    assert batch.labels.tolist() == [[X, X, 21, 22, 2, X, X, X]]
    assert batch.position_ids.tolist() == [list(range(8))]
    assert batch.loss_weights[0] == pytest.approx([0, 0, 1 / 3, 1 / 3, 1 / 3, 0, 0, 0])


def test_what_is_dropped_or_cut_is_counted(tmp_path, caplog):
    long_prompt = sharegpt("5 " * 40, "6")
    fits_exactly, long_reply = sharegpt("5", "6 " * 29), sharegpt("5", "6 " * 30)
    records = [long_prompt, fits_exactly, long_reply, sharegpt("5", " "), sharegpt("5", "6", "7"), sharegpt("", "6")]
    file = write_lines(tmp_path / "a.jsonl", records)
    config = configure(tmp_path, file, seq_length=32, chat_format="baichuan2")
    rows = prepare(config).train
    assert rows.report.reasons == {"the prompt alone fills data.seq_length": 1, "no reply": 1, "no prompt": 1}
    assert rows.report.cuts == {"longer than data.seq_length": 1, "turns after the last reply": 1}
    assert f"cut 1: longer than data.seq_length (first: {file}, line 3)" in rows.report.summary()
    assert "1 of 3 samples are cut at 32 tokens" in caplog.text
    assert [rows[0].labels[-1], rows[1].labels[-1]] == [2, 6]

    write_lines(file, [long_prompt])
    with pytest.raises(UserError, match=r"nothing to learn from in .*a\.jsonl\.\n  dropped 1: the prompt alone"):
        prepare(config)


@pytest.mark.parametrize("name", ["baichuan2", "plain", "none", CHATML, BARE])
def test_a_prompt_is_a_prefix_of_its_row_and_only_replies_are_trained(with_template, name):
    tokenizer = with_template(name)
    chat = chat_format(DataConfig(chat_format="auto" if "{" in name else name), tokenizer)
    tokens, labels = encoded(chat, TURNS)
    for reply in (2, 4):
        prompt = chat.prompt(Conversation(TURNS[:reply]))
        assert tokens[: len(prompt)] == prompt
        assert labels[len(prompt) - 1] == X
        *text, stop = labels[len(prompt) : [*labels, X].index(X, len(prompt))]
        assert tokenizer.decode(text).strip() == TURNS[reply].text
        assert stop == (401 if name == CHATML else 2)
    assert sum(label in chat.stop_ids for label in labels) == 2
    assert tokens.count(401) == (5 if name == CHATML else 0)
    assert "Spell </s> and <|im_end|>" in tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("{% for %}", "broken at line 1"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages | length }}", "does not print the reply"),
        ("", "no chat template"),
    ],
)
def test_an_unusable_template_is_refused(with_template, template, complaint):
    with pytest.raises(UserError, match=complaint):
        chat_format(DataConfig(chat_format="template"), with_template(template))


def test_a_template_may_refuse_a_record(with_template):
    picky = "{{ raise_exception('no system role') if messages[0].role == 'system' }}" + CHATML
    with pytest.raises(BadRecord, match="no system role"):
        chat_format(DataConfig(), with_template(picky)).encode(Conversation(TURNS))


@pytest.mark.ci
def test_a_real_template_gives_transformers_ids(torch_python):
    from huggingface_hub import snapshot_download

    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["tokenizer*", "special*"])
    turns = [Turn("user", "Say 你好."), Turn("assistant", "你好!"), Turn("user", " Again\n"), Turn("assistant", "a b")]
    script = (
        "import json, sys, transformers\n"
        "apply = transformers.AutoTokenizer.from_pretrained(sys.argv[1]).apply_chat_template\n"
        "chat = json.load(sys.stdin)\n"
        "print([apply(chat)['input_ids'], apply(chat[:3], add_generation_prompt=True)['input_ids']])"
    )
    messages = json.dumps([{"role": turn.role, "content": turn.text} for turn in turns])
    row, prompt = json.loads(subprocess.check_output([torch_python, "-c", script, folder], input=messages, text=True))
    tokenizer = load_tokenizer(Path(folder))
    chat = chat_format(DataConfig(), tokenizer)
    tokens, labels = encoded(chat, turns)
    assert (tokens, chat.prompt(Conversation(turns[:3]))) == (row, prompt)
    stop = tokenizer.token_id("<|im_end|>")
    assert [label for label in labels if label != X] == [
        *tokenizer.encode("你好!"),
        stop,
        *tokenizer.encode("a b"),
        stop,
    ]
