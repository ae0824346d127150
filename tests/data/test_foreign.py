import numpy as np
import pytest

from mindllm import data
from mindllm.errors import UserError
from tests.data.kit import Numbers, X, configure, prepare, whole_batch

BAICHUAN = {
    "input_ids": np.int32([195, 10, 11, 196, 20, 21, 195, 12, 196, 22, 2, 0, 0]),
    "labels": np.int32([2, X, X, X, 20, 21, 2, X, X, 22, 2, X, X]),
}


def write(path, records, shards=1):
    from mindspore.mindrecord import FileWriter

    writer = FileWriter(str(path), shards)
    schema = {
        name: {"type": "int64"} if isinstance(value, int) else {"type": value.dtype.name, "shape": [-1]}
        for name, value in records[0].items()
    }
    writer.add_schema(schema)
    writer.write_raw_data(records)
    writer.commit()
    return path


def test_mindformers_labels_are_shifted_once(tmp_path):
    batch = whole_batch(configure(tmp_path, write(tmp_path / "a.mindrecord", [BAICHUAN]), seq_length=12))
    assert batch.input_ids.tolist() == [BAICHUAN["input_ids"][:-1].tolist()]
    assert batch.labels.tolist() == [[X, X, X, 20, 21, 2, X, X, 22, 2, X, X]]
    assert batch.segment_ids.tolist() == [[1] * 11 + [0]]


def test_target_ids_are_labels_and_other_columns_are_named(tmp_path):
    record = {"input_ids": BAICHUAN["input_ids"], "target_ids": BAICHUAN["labels"], "quality": 3}
    config = configure(tmp_path, write(tmp_path / "a.mindrecord", [record]), seq_length=12)
    assert whole_batch(config).labels.tolist() == [[X, X, X, 20, 21, 2, X, X, 22, 2, X, X]]
    assert prepare(config).warnings[0].endswith("not used: `quality`")


@pytest.mark.parametrize("with_labels", [False, True])
@pytest.mark.parametrize(("pad", "pad_id"), [("<unk>", 0), ("</s>", 2)])
def test_padding_is_never_a_target_and_a_real_unknown_is(tmp_path, pad, pad_id, with_labels):
    rows = np.int32([[5, 0, 6, 2, pad_id, pad_id], [5, 6, 7, 8, 9, 2]])
    records = [{"input_ids": ids} | ({"labels": ids} if with_labels else {}) for ids in rows]
    batch = whole_batch(configure(tmp_path, write(tmp_path / "a.mindrecord", records), seq_length=5), Numbers(pad))
    assert batch.labels.tolist() == [[0, 6, 2, X, X], [6, 7, 8, 9, 2]]


def test_rows_for_evaluation_are_one_shorter_and_may_have_their_own_marks(tmp_path):
    record = {"input_ids": np.int32([5, 6, 7, 8, 9, 9]), "labels": np.int32([9, 9, 7, 8, 9, 9])}
    marks = {"pad_id": 9, "ignore_id": 9}
    config = configure(tmp_path, write(tmp_path / "a.mindrecord", [record]), seq_length=6, mindrecord=marks)
    batch = whole_batch(config)
    assert (batch.labels.tolist(), batch.segment_ids.tolist()) == ([[X, 7, 8, X, X, X]], [[1, 1, 1, 1, 0, 0]])


def test_a_folder_of_shards_is_read_once_and_documents_are_told_apart(tmp_path):
    (tmp_path / "set").mkdir()
    write(tmp_path / "set" / "wiki", [{"input_ids": np.int32([100 + i, 2, 7, 8, 9])} for i in range(6)], shards=2)
    config = configure(tmp_path, tmp_path / "set", seq_length=4)
    batch = whole_batch(config)
    assert sorted(batch.input_ids[:, 0]) == list(range(100, 106))
    assert batch.position_ids.tolist() == [[0, 1, 0, 1]] * 6
    assert not list((tmp_path / "output").rglob("*.mindrecord"))


def test_cpms_five_columns_are_already_shifted(tmp_path):
    record = {
        "truth": 3,
        "input_ids": np.int64([11, 12, 13, 5, 5]),
        "loss_mask": np.float64([0, 0, 1, 0, 0]),
        "labels": np.int64([12, 13, 93, 5, 5]),
        "size": 3,
    }
    file = write(tmp_path / "train.mindrecord", [record])
    config = configure(tmp_path, file, seq_length=6)
    batch = whole_batch(config)
    assert batch.input_ids.tolist() == [[11, 12, 13, 0, 0, 0]]
    assert batch.labels.tolist() == [[X, X, 93, X, X, X]]
    assert prepare(config).train[0].origins[0].answer == 3
    with pytest.raises(UserError, match=r"record 1 has 5 tokens.*at least 5"):
        data.check_data(configure(tmp_path, file, seq_length=4))


@pytest.mark.parametrize("columns", [["input_ids"], ["input_ids", "labels"]])
def test_the_quick_check_knows_the_length_of_the_rows(tmp_path, columns):
    file = write(tmp_path / "a.mindrecord", [dict.fromkeys(columns, np.arange(1025, dtype=np.int32))])
    assert data.check_data(configure(tmp_path, file, seq_length=1024)) == []
    with pytest.raises(UserError, match=r"1025 tokens, and data\.seq_length is 4096\. Set it to 1024"):
        data.check_data(configure(tmp_path, file, seq_length=4096))


def test_faults_are_named(tmp_path):
    file = write(tmp_path / "a.mindrecord", [BAICHUAN, BAICHUAN | {"labels": BAICHUAN["labels"] * 50}])
    index = tmp_path / "a.mindrecord.db"
    config = configure(tmp_path, file, seq_length=12)
    with pytest.raises(UserError, match=r"a\.mindrecord, record 2: token id -5000 is outside"):
        prepare(config)

    file, index = file.rename(tmp_path / "b.mindrecord"), index.rename(tmp_path / "b.mindrecord.db")
    config = configure(tmp_path, file, seq_length=12)
    for damage, complaint in [
        (lambda: None, r"was written as a\.mindrecord"),
        (lambda: index.write_text("x" * 999), r"db is damaged"),
        (index.unlink, r"b\.mindrecord\.db is missing"),
        (lambda: file.write_bytes(file.read_bytes()[:9999]), "is cut short"),
        (lambda: file.write_text("text"), "not a MindRecord file"),
    ]:
        damage()
        with pytest.raises(UserError, match=complaint):
            data.check_data(config)
