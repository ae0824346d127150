"""Every reader of data, on damaged copies of valid files. What opens must also make a batch."""

import csv
import gzip
import io
import json
import shutil
import sqlite3
import struct
from contextlib import closing

import numpy as np
import pytest

from mindllm import data
from mindllm.data.formats import mindrecord
from mindllm.data.preparation.encoding import Encoder
from mindllm.data.preparation.packing import pack
from mindllm.data.preparation.reading import chunks
from mindllm.data.sources import locate
from mindllm.data.types import Report
from tests.checkpoint.toys import REFERENCES
from tests.data.kit import X, configure, prepare, write_lines, write_megatron
from tests.data.test_chid import ANSWERS, RECORD, Characters
from tests.fuzzing import NUMBERS, budgets, fuzz, mutants, mutate_bytes, mutate_json, mutate_json_lines, mutate_tree

RECORDS = [
    {"text": "一段 text"},
    {"instruction": "a", "input": "b", "output": "c", "system": "s", "history": [["d", "e"]]},
    {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
    {"messages": [{"role": "user", "content": [{"text": "a"}]}, {"role": "assistant", "content": "b", "weight": 1}]},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS).encode()


def encode(config):
    """All of `prepare` but the writing of MindRecord files, which would take most of the time."""
    data.check_data(config)
    encoder, source = Encoder(Characters(), config.data, 2**21), locate(config.data.train[0], config.data)
    for chunk in chunks([source], config.data, Report()):
        for row in pack(encoder.samples(chunk, "all", Report()), config.data):
            data.collate([row], config.data, pad_id=0, divisor=row.counts()[0])


def show_all(config):
    data.check_data(config)
    rows = prepare(config).train
    data.show(rows, config, Characters(), count=len(rows)).summary()
    rows.report.summary()


def table(records):
    def cell(value):
        return value if isinstance(value, str) else json.dumps(value)

    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for record in records for name in record)))
    writer.writeheader()
    writer.writerows({name: cell(value) for name, value in record.items()} for record in records)
    return text.getvalue().encode(errors="surrogatepass")


def mutate_table(_, rng):
    return table([{name: mutate_tree(value, rng) for name, value in rng.choice(RECORDS).items()}, *RECORDS])


def parquet(columns):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO(), compression="none")
    return file.getvalue()


def mutate_parquet(content, rng):
    """Damage that moves nothing, since the footer finds everything by its offset."""
    at = rng.randrange(len(content) - 8)
    return content[:at] + rng.randbytes(1) + content[at + 1 :]


RAW = {
    "a.jsonl": (LINES, mutate_json_lines),
    "a.json": (json.dumps(RECORDS, indent=1).encode(), mutate_json),
    "a.csv": (table(RECORDS), mutate_table),
    "a.txt": ("一段\r\ntext\n".encode("utf-16"), lambda content, rng: mutate_bytes("一段".encode("gb18030"), rng)),
    "a.jsonl.gz": (gzip.compress(LINES, mtime=0), lambda _, rng: gzip.compress(mutate_bytes(LINES, rng))),
}


@budgets(100, 8000)
@pytest.mark.parametrize("name", RAW)
def test_records(tmp_path, cases, name):
    path, (content, mutate) = tmp_path / name, RAW[name]
    config = configure(tmp_path, path, seq_length=64, encoding="gb18030" if name == "a.txt" else "utf-8")
    fuzz(lambda: encode(config), path, mutants([content], cases, mutate))


@budgets(100, 8000)
def test_parquet(tmp_path, cases):
    columns = {"text": ["一段", None], "conversations": [None, RECORDS[2]["conversations"]]}
    (path := tmp_path / "a.parquet").write_bytes(parquet(columns | {"day": np.array([0, 1], "datetime64[ms]")}))
    encode(config := configure(tmp_path, path, seq_length=64))
    fuzz(lambda: encode(config), path, mutants([path.read_bytes()], cases, mutate_parquet))


@budgets(40, 2000)
@pytest.mark.parametrize(
    ("name", "format_"), [("a.json", "chid"), ("a.json", "chid_zero_shot"), ("a_answer.json", "chid")]
)
def test_chid(tmp_path, cases, name, format_):
    write_lines(tmp_path / "a.json", [{"content": [*RECORD["content"], "#idiom000007#"], "candidates": list("abc")}])
    write_lines(tmp_path / "a_answer.json", [dict.fromkeys(ANSWERS, 2)])
    config, path = configure(tmp_path, tmp_path / "a.json", seq_length=128, format=format_), tmp_path / name
    fuzz(lambda: encode(config), path, mutants([path.read_bytes()], cases, mutate_json), names=r"a(_answer)?\.json")


@budgets(30, 2000)
def test_chids_answers_as_a_table(tmp_path, cases):
    config = configure(tmp_path, write_lines(tmp_path / "a.json", [RECORD]), seq_length=128)
    answers = "".join(f"{blank},{answer}\n" for blank, answer in ANSWERS.items()).encode()
    fuzz(lambda: encode(config), tmp_path / "a_answer.csv", mutants([answers], cases))


def mutate_index(content, rng):
    """Another number in one field of the header, or in one length, offset or document."""
    count = struct.unpack_from("<Q", content, 18)[0]
    fields = [(9, 8), (17, 1), (18, 8), (26, 8), *((34 + 4 * n, 4) for n in range(count))]
    at, size = rng.choice([*fields, *((at, 8) for at in range(34 + 4 * count, len(content), 8))])
    return content[:at] + (rng.choice(NUMBERS) % 256**size).to_bytes(size, "little") + content[at + size :]


@budgets(50, 1500)
@pytest.mark.parametrize("sequence", [[5, 6, 7, 2], [5, -7, 7, -3, 6, X, 2, X]], ids=["stream", "sft"])
def test_megatron_index(tmp_path, cases, sequence):
    config = configure(tmp_path, write_megatron(tmp_path / "corpus", [sequence] * 12), seq_length=4, split="3,1")
    expected = prepare(config).train.fingerprint

    def read():
        shutil.rmtree(tmp_path / "output", ignore_errors=True)
        show_all(config)
        assert prepare(config).train.fingerprint == expected

    index = tmp_path / "corpus.idx"
    fuzz(read, index, mutants([index.read_bytes()], cases, mutate_index), names="corpus")


@pytest.fixture(scope="module")
def version_1(tmp_path_factory):
    shutil.unpack_archive(REFERENCES / "prepared_v1.tar.xz", folder := tmp_path_factory.mktemp("prepared_rows"))
    return folder


@budgets(40, 1000)
@pytest.mark.parametrize(("name", "mutate"), [("prepared.json", mutate_json), ("counts.npy", None)])
def test_prepared_folder(tmp_path, version_1, cases, name, mutate):
    config, original = configure(tmp_path, version_1, seq_length=12), (version_1 / name).read_bytes()
    show_all(config)
    try:
        fuzz(lambda: show_all(config), version_1 / name, mutants([original], cases, mutate), names=version_1.name)
    finally:
        (version_1 / name).write_bytes(original)


@budgets(40, 1000)
def test_manifest_of_checked_files(tmp_path, cases):
    config = configure(tmp_path, write_megatron(tmp_path / "corpus", [[5, 6, 7, 2]] * 3), seq_length=4)
    show_all(config)
    (path,) = tmp_path.glob("output/data/*/prepared.json")
    original, counts = path.read_bytes(), path.with_name("counts.npy").read_bytes()

    def read():
        try:
            show_all(config)
        finally:
            path.with_name("counts.npy").write_bytes(counts)

    fuzz(read, path, mutants([original], cases, mutate_json), names=path.parent.name)


def write_small_mindrecord(folder, version_1):
    """The reference's header and index, with its pages moved up, as MindSpore leaves 48 MB of holes between them."""
    source = version_1 / "rows_00000.mindrecord"
    with source.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    shutil.copy(f"{source}.db", folder)
    return folder / source.name, header | {"header_size": 1024, "page_size": 128}


def with_header(header):
    content = json.dumps(header).encode()
    return (struct.pack("<Q", len(content)) + content).ljust(2048, b"\0")


@budgets(100, 5000)
def test_mindrecord_header(tmp_path, version_1, cases):
    path, header = write_small_mindrecord(tmp_path, version_1)
    damaged = mutants([with_header(header)], cases, lambda _, rng: with_header(mutate_tree(header, rng)))
    fuzz(lambda: mindrecord.read_header(path), path, damaged)


@budgets(40, 2000)
def test_mindrecord_index(tmp_path, version_1, cases):
    path, header = write_small_mindrecord(tmp_path, version_1)
    path.write_bytes(with_header(header))
    index = tmp_path / f"{path.name}.db"

    def mutate(content, rng):
        index.write_bytes(content)
        with closing(sqlite3.connect(index)) as database, database:
            column = rng.choice(["ROW_ID", "PAGE_ID_BLOB", "PAGE_OFFSET_BLOB"])
            database.execute(f"UPDATE INDEXES SET {column} = ?", [rng.choice([-1, 9, 2**63 - 1, 0.5, "x", b"x"])])
        return index.read_bytes()

    fuzz(lambda: mindrecord.read_header(path), index, mutants([index.read_bytes()], cases, mutate), names=path.name)
