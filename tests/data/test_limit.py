"""A source's `limit`, and the end id that a config names for Megatron files."""

import pytest

from mindllm.errors import UserError
from tests.data.kit import configure, prepare, write_documents, write_megatron


def tokens(config):
    rows = prepare(config).train
    return {token for index in range(len(rows)) for token in rows[index].tokens.tolist()}


def test_only_the_first_records_are_read_over_all_files(tmp_path):
    (folder := tmp_path / "parts").mkdir()
    write_documents(folder / "1.jsonl", [[10, 10], [11, 11]])
    write_documents(folder / "2.jsonl", [[12, 12], [13, 13]])
    for limit in (1, 3, 9):
        found = tokens(configure(tmp_path, [{"path": str(folder), "limit": limit}], seq_length=4))
        assert found - {0, 2} == set(range(10, 14)[:limit])


def test_tokenized_files_take_no_limit(tmp_path):
    source = {"path": str(write_megatron(tmp_path / "a", [[5, 6, 2]] * 4)), "limit": 2}
    with pytest.raises(UserError, match="`limit` counts the records of raw files"):
        prepare(configure(tmp_path, [source], seq_length=2))


def test_a_named_end_id_separates_megatron_documents(tmp_path):
    prefix = write_megatron(tmp_path / "a", [[5, 6, 7]] * 10)
    rows = prepare(configure(tmp_path, prefix, seq_length=6, mindrecord={"end_id": 7})).train
    assert rows[0].lengths.tolist() == [3, 3]
    with pytest.raises(UserError, match="record 1 ends with id 7"):
        prepare(configure(tmp_path, prefix, seq_length=6, mindrecord={"end_id": 8}))
