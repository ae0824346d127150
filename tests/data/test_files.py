"""Files as spreadsheets, pandas, datasets and archivers write them, and those that are in a folder by mistake."""

import bz2
import gzip
import io
import json
import lzma
import re
import zipfile

import openpyxl
import pyarrow
import pytest
from backports import zstd

from mindllm import data
from mindllm.data.formats.records import read_records
from mindllm.data.formats.schemas import interpret, texts
from tests.data.kit import configure, prepare, write_documents

PAIRS = [['"Hello" in French?', "Bonjour"], ["1, 2", "true"]]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
TSV = "question\tanswer\n" + "".join("\t".join(pair) + "\n" for pair in PAIRS)
CSV = 'question,answer\n"""Hello"" in French?",Bonjour\n"1, 2",true\n'
MESSAGES = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}] for question, answer in PAIRS
]


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def workbook(file):
    book = openpyxl.Workbook()
    book.active.append(["Notes of the team"])
    sheet = book.create_sheet("pairs")
    for row in (["Our questions"], [], ["question", "answer"], *PAIRS):
        sheet.append(row)
    book.save(file)


def archive(file):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("a.jsonl", LINES)


def arrow(file):
    table = pyarrow.Table.from_pylist(RECORDS)
    with pyarrow.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)


def quoted(cell):
    return '"' + cell.replace('"', '""') + '"'


FILES = {
    "unquoted.tsv": (TSV, "quotation marks are read as text"),
    "unicode_text.txt": (CSV.replace(",B", "\tB").replace(",t", "\tt").replace(",a", "\ta").encode("utf-16"), "table"),
    "lines.txt": (LINES, "it holds JSON"),
    "array.txt": (json.dumps(RECORDS, indent=1), "it holds JSON"),
    "title.csv": ("Our questions,\n\n" + CSV, "above the header"),
    "joined.csv": (CSV.replace('"1', 'question,answer\n"1'), "the header is repeated"),
    "pandas.csv": (
        ",messages\n" + "".join(f"{i},{quoted(repr(each))}\n" for i, each in enumerate(MESSAGES)),
        "no name",
    ),
    "pandas.json": (
        json.dumps({"question": dict(enumerate(p[0] for p in PAIRS)), "answer": {0: "Bonjour", 1: True}}),
        "",
    ),
    "split.json": (json.dumps({"columns": ["question", "answer"], "index": [0, 1], "data": PAIRS}), ""),
    "wrapped.json": (json.dumps({"version": 2, "data": RECORDS}), "`version`"),
    "a.xlsx": (written(workbook), "only the sheet 'pairs' is read"),
    "a.arrow": (written(arrow), ""),
    "a.jsonl.zip": (written(archive), ""),
    "a.jsonl.bz2": (bz2.compress(LINES), ""),
    "a.jsonl.xz": (lzma.compress(LINES), ""),
    "a.jsonl.zst": (zstd.compress(LINES), ""),
    "a.csv.gz": (gzip.compress(CSV.encode()), ""),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_as_the_clean_one_and_says_what_it_left(tmp_path, name):
    (content, warning), path, warnings = FILES[name], tmp_path / name, []
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    assert [list(texts(interpret(record.value, "auto"))) for record in read_records(path, "auto", "utf-8")] == PAIRS
    data.check_data(configure(tmp_path, path), None, warnings.append)
    assert warning in "".join(warnings) and bool(warnings) == bool(warning)


def test_one_column_keeps_its_commas(tmp_path):
    (path := tmp_path / "a.csv").write_text('text\nOne, two\n"Three, four"\n')
    assert [record.value["text"] for record in read_records(path, "auto", "utf-8")] == ["One, two", "Three, four"]


def test_every_file_of_a_folder_is_read_or_named(tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    for id_, name in enumerate(["short.jsonl", "short_answer.jsonl", "test.jsonl"], 5):
        write_documents(folder / name, [[id_]])
    for name in ("LICENSE.txt", "dataset_info.json", "state.json", "notes.docx"):
        (folder / name).write_text("{}")
    config, checked = configure(tmp_path, folder, eval=str(folder / "test.jsonl"), packing=False), []
    data.check_data(config, None, checked.append)
    prepared = prepare(config)
    assert [row.tokens[0] for row in prepared.train] == [5, 6, 7]
    passed_over, held_out, both = checked
    assert checked == prepared.warnings
    assert all(name in passed_over for name in ("LICENSE.txt", "dataset_info.json", "state.json", "notes.docx"))
    assert f"named as held-out data: {folder}/test.jsonl" in held_out
    assert "both data.train and data.eval" in both


def test_a_formula_is_its_result_or_else_its_text(tmp_path):
    book = openpyxl.Workbook()
    for row in (["question", "answer", "input"], ["Add them.", "=SUM(A1:A3)", '=""'], ["And now?", "=1+1"]):
        book.active.append(row)
    with (
        zipfile.ZipFile(io.BytesIO(written(book.save))) as saved,
        zipfile.ZipFile(tmp_path / "a.xlsx", "w") as computed,
    ):
        for name in saved.namelist():  # as Excel stores the results of two of them
            text = re.sub(r"(1\+1</f>)<v ?/?>(</v>)?", r"\1<v>2</v>", saved.read(name).decode())
            computed.writestr(name, text.replace('<c r="C2"', '<c r="C2" t="str"'))
    records, warnings = [record.value for record in read_records(tmp_path / "a.xlsx", "auto", "utf-8")], []
    assert [(record["answer"], record.get("input")) for record in records] == [("=SUM(A1:A3)", None), ("2", None)]
    data.check_data(configure(tmp_path, tmp_path / "a.xlsx"), None, warnings.append)
    assert len(warnings) == 1 and "read as text" in warnings[0] and "B2" in warnings[0]
