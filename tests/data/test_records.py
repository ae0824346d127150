import codecs
import csv
import gzip
import io
import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindllm import data
from mindllm.data.formats import decoding, records
from mindllm.data.formats.conversations import Conversation, Turn
from mindllm.data.formats.schemas import interpret
from mindllm.errors import UserError
from tests.data.kit import configure

PAIRS = [{"instruction": '问 "a", b', "output": "答\n二\u2028行"}, {"instruction": "q", "output": "r"}]
EXPECTED = [
    Conversation([Turn("user", pair["instruction"]), Turn("assistant", pair["output"])], [], []) for pair in PAIRS
]
LINES = "".join(json.dumps(pair, ensure_ascii=False) + "\n" for pair in PAIRS)
ARRAY = json.dumps(PAIRS, ensure_ascii=False, indent=2)


def table(delimiter):
    text = io.StringIO()
    rows = [["Instruction ", "OUTPUT"], *(pair.values() for pair in PAIRS)]
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def read(path, format_="auto", encoding="utf-8"):
    return [interpret(record.value, format_) for record in records.read_records(path, format_, encoding)]


SAVINGS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gb18030": lambda text: text.encode("gb18030"),
}
FILES = [
    ("a.jsonl", LINES, EXPECTED),
    ("lines.json", LINES, EXPECTED),
    ("a.json", ARRAY, EXPECTED),
    ("array.jsonl", ARRAY, EXPECTED),
    ("indented.json", "\n".join(json.dumps(pair, indent=1) for pair in PAIRS), EXPECTED),
    ("a.csv", table(","), EXPECTED),
    ("semicolons.CSV", table(";"), EXPECTED),
    ("excel.csv", "sep=;\n;\n" + table(";"), EXPECTED),
    ("a.tsv", table("\t"), EXPECTED),
    ("a.txt", "第一行\n\n  second\n", ["第一行", "  second"]),
]


@pytest.mark.parametrize("saving", SAVINGS)
def test_files_read_the_same_however_they_were_saved(tmp_path, saving):
    for name, text, expected in FILES:
        path = tmp_path / (name + ".gz" * (saving == "gzip"))
        path.write_bytes(SAVINGS[saving](text))
        assert read(path, encoding="gb18030") == expected, name
        assert saving == "gb18030" or read(path) == expected, name


def test_a_whole_file_can_be_one_document(tmp_path):
    (tmp_path / "book.md").write_bytes(b"# One\r\n\r\nTwo\r\n")
    assert read(tmp_path / "book.md", "document") == ["# One\n\nTwo"]


def test_the_header_tells_whether_a_space_after_a_comma_is_text(tmp_path):
    (tmp_path / "typed.csv").write_text('id, text\n1, "a, b"\n')
    (tmp_path / "saved.csv").write_text("id,text\n1, a\n")
    assert (read(tmp_path / "typed.csv"), read(tmp_path / "saved.csv")) == (["a, b"], [" a"])


def test_parquet(tmp_path):
    import pyarrow.parquet

    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "r"}]
    columns = {"text": ["文", None], "messages": [None, messages]}
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table(columns), path)
    assert read(path) == ["文", EXPECTED[1]]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match="not a whole Parquet file"):
        read(path)


values = st.recursive(st.none() | st.booleans() | st.floats(allow_nan=False) | st.text(), st.lists, max_leaves=5)


@given(st.lists(st.dictionaries(st.text(max_size=3), values, max_size=3), max_size=4), st.integers(1, 9), st.booleans())
def test_an_array_reads_the_same_wherever_its_blocks_end(tmp_path_factory, items, block, ascii_only):
    path = tmp_path_factory.getbasetemp() / "blocks.json"
    path.write_text(json.dumps(items, ensure_ascii=ascii_only), encoding="utf-8")
    with mock.patch.object(decoding, "BLOCK", block):
        assert [record.value for record in records.read_records(path, "auto", "utf-8")] == items


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "a", "input": "b", "output": "c"},
        {"instruction": "a\nb", "input": None, "output": "c", "system": None, "history": None, "text": "ignored"},
        {"instruction": "a", "context": "b", "response": "c", "history": float("nan")},
        {"query": "a", "input": "b", "content": "c"},
        {"input": "a\nb", "output": "c"},
        {"Prompt": "a\nb", "Completion": "c"},
        {"id": 3, "conversations": [{"from": "Human", "value": "a\nb"}, {"from": "GPT", "value": "c"}]},
        {
            "messages": [
                {"role": "USER", "content": [{"type": "text", "text": "a\nb"}]},
                {"role": "bot", "content": "c"},
            ]
        },
        {"messages": '[{"role": "user", "content": "a\\nb"}, {"role": "assistant", "content": "c"}]', "text": None},
    ],
)
def test_one_exchange_in_every_spelling(record):
    assert interpret(record, "auto").turns == [Turn("user", "a\nb"), Turn("assistant", "c")]


def test_system_and_history_come_first():
    record = {"instruction": "c", "output": 4, "system": "s", "history": [["a", "b"]]}
    roles = ["system", "user", "assistant", "user", "assistant"]
    assert interpret(record, "auto").turns == list(map(Turn, roles, "sabc4"))
    record = {"system": "s", "messages": [{"role": "assistant", "content": "b", "weight": 0}]}
    assert interpret(record, "auto").turns == [Turn("system", "s"), Turn("assistant", "b", trained=False)]


GOOD = b'{"text": "a"}\n'


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.jsonl", GOOD + b'\n{"text": "b', "line 3: not valid JSON.*skip_bad_records"),
        ("a.jsonl", GOOD + b'{"txt": "b"}', "line 2: the fields txt fit no format"),
        ("a.jsonl", GOOD + b'"b"', "line 2: expected an object"),
        ("a.jsonl", b'{"text": ["a"]}', "line 1: `text` must be text, not a list"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .*surrogate"),
        ("a.jsonl", b'{"messages": [{"role": "cat", "content": "a"}]}', "line 1: unknown role 'cat'"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": [{"image_url": "a"}]}]}', "line 1: .*not text"),
        ("a.jsonl", b'{"prompt": "a", "response": "b", "history": ["c"]}', "line 1: `history` must be"),
        ("a.jsonl", b'{"text": "a", "b": ' + b"[" * 64 + b"]" * 64 + b"}", "line 1: .*limit of 64 levels"),
        ("a.json", b"[" * 2000 + b"]" * 2000, "record 1.*limit of 64 levels"),
        ("a.jsonl", GOOD + '{"text": "中文"}'.encode("gb18030"), "line 2 is not utf-8.*data.encoding: gb18030"),
        ("a.json", '[\n{"text": "中文"}]'.encode("gb18030"), "line 2 is not utf-8.*data.encoding: gb18030"),
        ("a.txt", "abc".encode("utf-16-le"), "line 1 .*data.encoding: utf-16-le"),
        ("a.txt", "abc".encode("utf-16")[:-1], "not valid utf-16"),
        ("a.json", b"[\n" + GOOD + b',{"text": b},\n' + GOOD * 999 + b"]", "record 2, line 3: not valid JSON"),
        ("a.json", b"[" + GOOD, "ends after record 1"),
        ("a.json", b'[{"text": "' + b"a" * 5000 + b'"}]', "record 1 is longer than the limit of 4,096"),
        ("a.txt", b"a\n" + b"a" * 5000, "line 2 is longer than the limit of 4,096"),
        ("a.csv", b'text,id\n"a\nb",1\nc,d,e\n', "line 4: 3 cells under a header of 2"),
        ("a.csv", b'text\n"a\nb\n', "line 2: .*quote"),
        ("a.csv", b"text,text\na,b\n", "two columns"),
        ("a.jsonl.gz", gzip.compress(GOOD)[:-6], "incomplete compressed file"),
        ("a.xlsx", b"PK", "not a sound Excel workbook"),
        ("a.xls", b"PK", "Save it as .xlsx"),
        ("a.doc", b"PK", "does not say what it holds"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_place(tmp_path, monkeypatch, name, content, complaint):
    monkeypatch.setattr(decoding, "MAX_RECORD_CHARACTERS", 4096)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{complaint}"):
        data.check_data(configure(tmp_path, tmp_path / name))
