import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow.parquet
import pytest
from pydantic import ValidationError

from mindllm import data
from mindllm.data.formats import mindrecord
from mindllm.data.formats.fields import UNUSED
from mindllm.data.preparation import builder, encoding, reading, stored, workers
from mindllm.data.types import Origin, PackedSequence, Report
from mindllm.errors import RunError, UserError
from mindllm.tokenizers import train_tokenizer
from tests.data.kit import Numbers, X, configure, prepare, write_documents, write_lines

REFERENCES = Path(__file__).parents[1] / "references"


@pytest.fixture
def corpus(tmp_path):
    return write_documents(tmp_path / "a.jsonl", [[100 + i, 5] for i in range(10)])


@pytest.fixture
def prose(tmp_path):
    return write_lines(tmp_path / "prose.jsonl", [{"text": text} for text in topics["specialnames"].split("\n\n")])


def folders(tmp_path):
    return [path for path in (tmp_path / "output" / "data").iterdir() if path.is_dir()]


def test_files_folders_and_globs_are_read_in_natural_order(tmp_path):
    (tmp_path / "语料 [1]" / "inner").mkdir(parents=True)
    files = {
        "part2.txt": b"12",
        "part10.txt.gz": gzip.compress(b"13"),
        "inner/a.csv": b"text\n11",
        "README.md": b"x",
        ".a.txt": b"x",
    }
    for name, content in files.items():
        (tmp_path / "语料 [1]" / name).write_bytes(content)
    for source, expected in [("语料 [1]", [11, 12, 13]), ("语料*/part*", [12, 13]), ("语料*/**/*.csv", [11])]:
        assert [
            row.tokens[0] for row in prepare(configure(tmp_path, tmp_path / source, packing=False)).train
        ] == expected


def test_an_empty_file_among_others_is_reported(tmp_path, corpus, caplog):
    (tmp_path / "empty.jsonl").touch()
    assert prepare(configure(tmp_path, tmp_path / "*.jsonl")).report.tokens == 30
    assert "these files hold no records: empty.jsonl" in caplog.text


def test_a_missing_source_is_a_note_to_check_and_an_error_to_prepare(tmp_path):
    config = configure(tmp_path, tmp_path / "later.jsonl")
    assert data.check_data(config) == [f"{tmp_path}/later.jsonl does not exist yet"]
    with pytest.raises(UserError, match=r"No data is at .*later\.jsonl"):
        prepare(config)


def test_rows_are_reused_until_their_files_change(tmp_path, corpus, monkeypatch):
    config = configure(tmp_path, corpus, seq_length=6)
    first = prepare(config)
    assert first.as_json().items() >= {"rows": 5, "tokens": 30, "targets": 20, "dropped": 0, "fill": 1}.items()
    with monkeypatch.context() as patch:
        patch.delattr(builder, "ShardWriter")
        patch.delattr(mindrecord.Reader, "__getitem__")
        assert prepare(config).as_json() == first.as_json()
        os.utime(corpus, (0, 0))
        assert prepare(config).train.fingerprint == first.train.fingerprint
    write_documents(corpus, [[100 + i, 6] for i in range(10)])
    changed = prepare(config).train
    assert changed.fingerprint != first.train.fingerprint
    assert changed[0].tokens[1] == 6
    assert len(folders(tmp_path)) == 2
    assert first.train[0].tokens[1] == 5, "The rows changed under a run that had yet to open them."


def test_a_file_that_changes_while_it_is_read_leaves_no_rows(tmp_path, corpus, monkeypatch):
    write = mindrecord.write
    monkeypatch.setattr(mindrecord, "write", lambda *given: (write(*given), write_documents(corpus, [[7]]))[0])
    with pytest.raises(UserError, match="changed while it was read"):
        prepare(configure(tmp_path, corpus))
    assert folders(tmp_path) == []


def test_a_prepared_folder_works_without_its_raw_files(tmp_path, corpus, caplog):
    config = configure(tmp_path, corpus, seq_length=6)
    fingerprint = prepare(config).train.fingerprint
    corpus.unlink()
    assert prepare(config).train.fingerprint == fingerprint
    assert "prepared earlier" in caplog.text

    moved = shutil.move(folders(tmp_path)[0], tmp_path / "moved")
    config = configure(tmp_path, moved, seq_length=6)
    assert prepare(config).train[4].tokens.tolist() == [108, 5, 2, 109, 5, 2]
    with pytest.raises(UserError, match="moved was prepared with another tokenizer"):
        prepare(config, Numbers(name=b"other"))
    with pytest.raises(UserError, match=r"a\.jsonl, record 8: token id 107 is outside"):
        prepare(config, vocab=107)
    with pytest.raises(UserError, match=r"prepared with data\.seq_length: 6"):
        data.check_data(configure(tmp_path, moved, seq_length=7))
    with pytest.raises(UserError, match="nothing can be held out"):
        data.check_data(configure(tmp_path, moved, seq_length=6, held_out=0.1))
    (moved / "rows_00000.mindrecord.db").unlink()
    with pytest.raises(UserError, match="db is missing"):
        prepare(config)


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_of_the_format_still_reads(tmp_path, version):
    shutil.unpack_archive(REFERENCES / f"prepared_v{version}.tar.xz", tmp_path / "v1")
    config = configure(tmp_path, tmp_path / "v1", seq_length=12)
    (row,) = prepare(config).train
    assert row.tokens.tolist() == [5, 6, 2, 195, 10, 196, 20, 2]
    assert row.labels.tolist() == [6, 2, X, X, X, 20, 2, X]
    assert [origin.record for origin in row.origins] == [1, 2]
    assert sorted(prepare(config).train.target_ids()) == [2, 6, 20]
    manifest = tmp_path / "v1" / "prepared.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
    with pytest.raises(UserError, match="format version 3"):
        prepare(config)


def test_large_ids_survive_and_those_outside_the_vocabulary_are_refused(tmp_path):
    tokenizer = Numbers()
    tokenizer.vocab_size = 125696
    config = configure(tmp_path, write_documents(tmp_path / "a.jsonl", [[5], [65535, 65536, 125695]]), packing=False)
    with pytest.raises(UserError, match=r"a\.jsonl, line 2: token id 125695 is outside"):
        prepare(config, tokenizer, vocab=125695)
    assert prepare(config, tokenizer).train[1].tokens.tolist() == [65535, 65536, 125695, 2]
    manifest = json.loads((folders(tmp_path)[0] / "prepared.json").read_text())
    assert (manifest["columns"]["tokens"], manifest["settings"]["tokenizer"]) == ("int32", tokenizer.fingerprint)


def test_skipping_bad_records_is_opt_in_and_counted(tmp_path):
    file = tmp_path / "a.jsonl"
    file.write_text('{"text": "5"}\n{"text": \n{"text": null}\n{"txt": "6"}\n{"text": "7"}\n')
    with pytest.raises(UserError, match="line 2: not valid JSON"):
        prepare(configure(tmp_path, file))
    assert folders(tmp_path) == []
    rows = prepare(configure(tmp_path, file, skip_bad_records=True)).train
    assert rows[0].tokens.tolist() == [5, 2, 7, 2]
    assert rows.report.reasons == {"a broken record": 2, "no text": 1}


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), RuntimeError("-----\n- C++ Call Stack")])
def test_a_full_disk_leaves_the_earlier_rows(tmp_path, corpus, monkeypatch, error):
    def fail(stem, *_):
        stem.touch()
        raise error

    config = configure(tmp_path, corpus)
    prepare(config)
    (folder,) = folders(tmp_path)
    write_documents(corpus, [[7]])
    monkeypatch.setattr(mindrecord, "write", fail)
    with pytest.raises(RunError, match=r"^Cannot make .*(No space left|Free some space).*$"):
        prepare(config)
    assert folders(tmp_path) == [folder]
    assert prepare(configure(tmp_path, folder)).train[0].tokens[0] == 100


def test_workers_give_the_same_rows_and_errors_as_one_process(tmp_path, prose, monkeypatch):
    tokenizer = train_tokenizer([topics["class"]], 400)
    monkeypatch.setattr(reading, "CHUNK_BYTES", prose.stat().st_size // 3)
    monkeypatch.setattr(workers, "_BYTES_A_POSITION", 1)
    monkeypatch.setattr("loky.cpu_count", lambda: 1)
    alone = prepare(configure(tmp_path / "alone", prose, seq_length=64), tokenizer).train
    assert len(list(tmp_path.rglob("*.mindrecord"))) >= 3
    monkeypatch.setattr("loky.cpu_count", lambda: 2)
    monkeypatch.setattr(encoding.Encoder, "samples", None)  # Only a fresh process can still encode.
    config = configure(tmp_path, prose, seq_length=64)
    assert prepare(config, tokenizer).train.fingerprint == alone.fingerprint
    lines = len(prose.read_text().splitlines())
    prose.write_text(prose.read_text() + '{"text": []}\n')
    with pytest.raises(UserError, match=f"line {lines + 1}: `text` must be text"):
        prepare(config, tokenizer)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "many"])
def test_a_large_source_is_divided_with_no_record_lost_or_in_both_parts(tmp_path, monkeypatch, name):
    records = [{"text": str(id_), "id": 1} for id_ in range(100, 900)]
    lines = write_lines(tmp_path / "a.jsonl", records).read_bytes()
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet", row_group_size=300)
    (tmp_path / "many").mkdir()
    for first in range(0, 800, 40):
        write_lines(tmp_path / "many" / f"{first}.jsonl", records[first : first + 40])
    monkeypatch.setattr(reading, "CHUNK_BYTES", 1000 if name.endswith(("gz", "parquet")) else 6000)
    monkeypatch.setattr("loky.cpu_count", lambda: 1)

    def parts(seq_length):
        prepared = prepare(configure(tmp_path, tmp_path / name, seq_length=seq_length, held_out=0.1))
        assert prepared.warnings == [f"{tmp_path / name}: {UNUSED}: `id` (800x)"]
        return [
            sorted(set(rows.target_ids().tolist() + [id_ for row in rows for id_ in row.tokens]) - {2})
            for rows in (prepared.train, *prepared.eval.values())
        ]

    train, held_out = parts(4)
    assert sorted(train + held_out) == list(range(100, 900))
    assert 78 <= len(held_out) <= 82
    assert parts(64) == [train, held_out]


def test_a_small_source_makes_small_files(tmp_path, corpus):
    prepare(configure(tmp_path, corpus))
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.mindrecord")) < 1 << 20


def test_the_fullest_rows_fit_their_pages_and_the_pages_their_header(tmp_path):
    rows = [
        PackedSequence(
            ids := np.full(1024, 2**30 + row, np.int32),
            ids - 1,
            ids * 0 + 1,
            [Origin(2**40, 2**40, 2**40, 2**40, 2**40)] * 1024,
        )
        for row in range(600)
    ]
    counter = stored.RowCounter(Report(), 1024)
    counter._mark = lambda *_: None
    counter.write(tmp_path, 0, rows, 0)
    assert [mindrecord.read_header(tmp_path / name).rows for name in counter._shards] == list(counter._shards.values())
    assert len(counter._shards) > 1 and sum(counter._shards.values()) == 600


def test_a_run_of_the_first_release_resumes_on_the_rows_that_it_began_with(tmp_path, cli, read_metrics):
    shutil.unpack_archive(REFERENCES / "old_run.tar.xz", tmp_path)
    expected = [json.loads(line) for line in (tmp_path / "expected.jsonl").read_text().splitlines()]
    assert "Resuming from output/checkpoints/step_000002" in cli("train", "--config", "run.yaml", cwd=tmp_path).stderr
    for key in ("loss", "tokens"):
        assert [line[key] for line in read_metrics(tmp_path / "output")] == pytest.approx(
            [line[key] for line in expected], rel=1e-6
        )
    shown = cli("show", "--config", "run.yaml", "--json", cwd=tmp_path).json
    assert shown["rows"][0]["input_ids"][0] != 1, "The checkpoints that it has saved since have forgotten its rows."
    new_run = cli("show", "--config", "run.yaml", "output_dir=new", "data.train=texts.jsonl", "--json", cwd=tmp_path)
    assert new_run.json["rows"][0]["input_ids"][0] == 1


RANK = """
import logging, sys
from mindllm import data
from mindllm.config.schema import Config

logging.basicConfig(level="INFO")
config = Config.model_validate_json(sys.argv[1])
tokenizer = data.open_tokenizer(config, None, None)
print(data.prepare(config, tokenizer, 400).train.fingerprint)
"""


def test_ranks_that_start_at_once_prepare_once(tmp_path, prose):
    config = configure(tmp_path, prose, seq_length=64, tokenizer={"train_vocab": 400})
    command = [sys.executable, "-c", RANK, config.model_dump_json()]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(3)]
    fingerprints, logs = zip(*(rank.communicate(timeout=120) for rank in ranks), strict=True)
    assert [rank.returncode for rank in ranks] == [0, 0, 0], logs
    assert len(set(fingerprints)) == 1
    assert "".join(logs).count("Prepared ") == 1


def test_a_trained_tokenizer_is_kept_and_never_replaces_that_of_the_weights(tmp_path, prose, caplog):
    config = configure(tmp_path, prose, tokenizer={"train_vocab": 400})
    first = data.open_tokenizer(config, "cpm", None)
    write_lines(prose, [{"text": topics["class"]}])
    assert data.open_tokenizer(config, "cpm", None).fingerprint == first.fingerprint
    assert "data has changed" in caplog.text
    with pytest.raises(UserError, match=r"trained with tokenizer\.train_vocab: 400"):
        data.open_tokenizer(configure(tmp_path, prose, tokenizer={"train_vocab": 500}), "cpm", None)

    weights = tmp_path / "weights"
    first.save(weights)
    elsewhere = configure(tmp_path / "other", prose, tokenizer={"train_vocab": 400})
    assert data.open_tokenizer(elsewhere, "cpm", weights).fingerprint == first.fingerprint
    assert (
        data.open_tokenizer(configure(tmp_path, prose, tokenizer={"train_vocab": 300}), "cpm", weights).vocab_size
        == 400
    )
    with pytest.raises(UserError, match=r"Set tokenizer\.path"):
        data.open_tokenizer(configure(tmp_path, prose), "cpm", None)


def test_held_out_records_stay_out_of_the_tokenizer(tmp_path):
    file = write_lines(tmp_path / "a.jsonl", [{"text": "seen"}, {"text": "隐"}] * 5)
    tokenizer = data.open_tokenizer(configure(tmp_path, file, held_out=0.5, tokenizer={"train_vocab": 300}), None, None)
    assert (len(tokenizer.encode("seen")), len(tokenizer.encode("隐"))) == (1, 3)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"train": ["a", {"path": "b", "weight": 1}]}, "every source or to none"),
        ({"eval": [{"path": "b", "weight": 1}]}, "take no `weight`"),
        ({"split": "1,2,3,4"}, "one to three shares"),
        ({"split": "9,1", "held_out": 0.1}, "not both"),
        ({"encoding": "base64"}, "no text encoding"),
    ],
)
def test_contradictory_keys_are_refused(tmp_path, keys, complaint):
    with pytest.raises(ValidationError, match=complaint):
        configure(tmp_path, **keys)


@pytest.mark.ci
def test_real_instructions_train_with_no_conversion(tmp_path, cli, tiny_recipe, samples, read_metrics):
    keys = [f"data.train={samples}/instructions", "data.seq_length=256", "tokenizer.train_vocab=2000", "train.steps=20"]
    cli("train", "--config", tiny_recipe, f"output_dir={tmp_path}", *keys)
    losses = [line["loss"] for line in read_metrics(tmp_path) if "lr" in line]
    assert losses[-1] < losses[0] - 0.5
