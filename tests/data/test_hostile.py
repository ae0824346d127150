"""Data that claims too much, leads in circles, or is made to keep a reader busy."""

import gzip
import json
import os
import shutil
import sqlite3
import struct
from contextlib import closing

import numpy as np
import pytest

from mindllm import data
from mindllm.data.formats import mindrecord
from mindllm.data.preparation import stored
from mindllm.data.sources import locate
from mindllm.errors import UserError
from tests.checkpoint.test_hostile import edit, refused
from tests.checkpoint.toys import REFERENCES
from tests.data.kit import X, configure, prepare, write_documents, write_lines, write_megatron
from tests.data.test_foreign import write
from tests.data.test_fuzz import encode, parquet, show_all
from tests.fuzzing import capped


@pytest.fixture
def version_1(tmp_path):
    shutil.unpack_archive(REFERENCES / "prepared_v1.tar.xz", tmp_path / "rows")
    return tmp_path / "rows"


def test_compressed_bombs(tmp_path):
    import pyarrow.parquet

    (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress((b" " * 9999 + b"\n") * 1000) * 3)
    refused(lambda: encode(configure(tmp_path, path)), "a.txt.gz unpacks to more than the limit of 500 times")
    texts = pyarrow.DictionaryArray.from_arrays(np.zeros(100_000, np.int32), [" " * 100_000])
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path := tmp_path / "a.parquet", store_schema=False)
    refused(lambda: encode(configure(tmp_path, path)), "a.parquet unpacks to more than")


def test_parquet_values_that_python_cannot_hold(tmp_path):
    (path := tmp_path / "a.parquet").write_bytes(parquet({"text": ["marker"]}).replace(b"marker", b"\xff" * 6))
    refused(lambda: encode(configure(tmp_path, path)), "a.parquet.*can't decode")
    path.write_bytes(parquet({"text": ["a"], "day": np.array([2**60], "datetime64[ms]")}))
    refused(lambda: encode(configure(tmp_path, path)), "a.parquet")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", ",".join(map(str, range(100_000))) + "\na\n", "line 2: the fields 0 fit no format"),
        ("a.csv", "text,Text\na,b\n", "two columns are called 'text'"),
        ("a.jsonl", json.dumps({"\x1b[" * 10**6: 1}), r"the fields \\x1b"),
        ("a.jsonl", json.dumps({"messages": [{"role": "x" * 10**6}]}), "unknown role 'xxx"),
    ],
    ids=["wide", "case", "escapes", "long"],
)
def test_records(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    refused(lambda: encode(configure(tmp_path, tmp_path / name)), f"{name}.*{message}")


@pytest.mark.parametrize(
    ("passage", "idiom", "answer", "message"),
    [
        ("#idiom1#" * 20_000, "a", "0", "the limit is 100"),
        ("#idiom1#", "", "0", "`candidates` is empty"),
        ("#idiom1#", "a", "9" * 5000, "no answer from 0 to 1"),
    ],
    ids=["blanks", "empty", "digits"],
)
def test_chid(tmp_path, passage, idiom, answer, message):
    path = write_lines(tmp_path / "a.json", [{"content": [passage], "candidates": [idiom, "b"]}])
    (tmp_path / "a_answer.csv").write_text(f"#idiom1#,{answer}\n")
    refused(lambda: encode(configure(tmp_path, path, format="chid_zero_shot")), f"a.json, line 1: .*{message}")


@pytest.mark.parametrize("pattern", ["", "**/*.jsonl", "**"])
def test_links_to_folders_are_followed_once(tmp_path, pattern):
    for name in ("corpus", "other"):
        (tmp_path / name).mkdir()
        write_documents(tmp_path / name / f"{name}.jsonl", [[5]])
    for name, target in {"a": ".", "b": ".", "c": "../other", "d": "../other"}.items():
        (tmp_path / "corpus" / name).symlink_to(target)
    config = configure(tmp_path, tmp_path / "corpus" / pattern)
    with capped():
        files = locate(config.data.train[0], config.data).files
    assert files == [tmp_path / "corpus/c/other.jsonl", tmp_path / "corpus/corpus.jsonl"]


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to("gone")], ids=["pipe", "link"])
@pytest.mark.parametrize("pattern", ["", "*.jsonl"])
def test_what_is_no_file_is_neither_skipped_nor_waited_for(tmp_path, make, pattern):
    write_documents(tmp_path / "a.jsonl", [[5]])
    make(tmp_path / "b.jsonl")
    refused(lambda: data.check_data(configure(tmp_path, tmp_path / pattern)), "b.jsonl is a broken link, or no regular")


@pytest.mark.parametrize("sequence", [[5, 6, 7, 2], [5, -7, 7, -3, 6, X, 2, X]], ids=["stream", "sft"])
@pytest.mark.parametrize("record", [3, 150])
def test_a_megatron_offset_that_is_out_of_place(tmp_path, sequence, record):
    config = configure(tmp_path, write_megatron(tmp_path / "corpus", [sequence] * 200), seq_length=4)
    with (tmp_path / "corpus.idx").open("r+b") as file:
        file.seek(34 + 4 * 200 + 8 * (record - 1))
        file.write(struct.pack("<q", -(2**62)))
    refused(lambda: prepare(config), f"corpus.idx is damaged at record {record}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"settings": {}}, "lacks the key 'settings.seq_length'"),
        ({"shard_rows": 0}, "shard_rows is 0"),
        ({"files": []}, "record 1 does not fit its manifest"),
        ({"largest_id": 7}, "record 1 does not fit its manifest"),
        ({"report": {"rows": 10**15}}, "does not add up"),
        ({"report": {"targets": 3}}, "counts.npy is missing, or does not fit"),
        ({"report": {"cuts": {"x": 1}}}, "does not add up"),
    ],
    ids=str,
)
def test_a_prepared_manifest_must_fit_its_rows(tmp_path, version_1, changes, message):
    show_all(config := configure(tmp_path, version_1, seq_length=12))
    report = json.loads((version_1 / "prepared.json").read_text())["report"] | changes.get("report", {})
    edit(version_1 / "prepared.json", **changes | {"report": report})
    refused(lambda: show_all(config), message)


def test_damage_that_shows_while_training_is_still_a_refusal(tmp_path, version_1):
    edit(version_1 / "prepared.json", largest_id=7)
    config = configure(tmp_path, version_1, seq_length=12)
    with pytest.raises(UserError, match="record 1 does not fit"):
        next(data.train_batches(prepare(config).train, config, dp_rank=0))


def test_a_damaged_shard_never_reaches_mindspores_reader(tmp_path, monkeypatch):
    config = configure(tmp_path, write_documents(tmp_path / "a.jsonl", [[5, 6]]), seq_length=12)
    prepare(config)
    with monkeypatch.context() as patch:
        patch.delattr(stored, "_checksum")  # Files that have not changed are not read again.
        prepare(config)
    (shard,) = tmp_path.glob("output/data/*/*.mindrecord")
    with shard.open("r+b") as file:
        file.seek((16 << 20) + 8)  # the length of the first array
        file.write(b"\x7f")
    refused(lambda: prepare(config), r"rows_00000\.mindrecord does not match its checksum")


def test_a_mindrecord_index_that_never_ends(version_1):
    path = version_1 / "rows_00000.mindrecord"
    with closing(sqlite3.connect(f"{path}.db")) as database:
        database.executescript(
            "DROP TABLE INDEXES;"
            "CREATE VIEW INDEXES AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"
        )
    refused(lambda: mindrecord.read_header(path), r"\.db is damaged")


def test_mindrecord_ids_must_be_whole(tmp_path):
    path = write(tmp_path / "a.mindrecord", [{"input_ids": np.float32([5, 6.5, 2])}])
    with pytest.raises(UserError, match=r"record 1: .*whole numbers"):
        prepare(configure(tmp_path, path, seq_length=2))
