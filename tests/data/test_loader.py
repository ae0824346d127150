import itertools

import numpy as np
import pytest

from mindllm import data
from mindllm.data import loader
from mindllm.data.formats import mindrecord
from tests.data.kit import Numbers, X, configure, prepare, write_documents, write_megatron


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Ten documents of unequal length, each known by its first id."""
    return write_documents(
        tmp_path_factory.mktemp("loader") / "a.jsonl", [[100 + i] + [7] * (i % 6) for i in range(10)]
    )


def steps(config, count, first_row=0, dp_rank=0):
    batches = data.train_batches(prepare(config).train, config, first_row=first_row, dp_rank=dp_rank)
    return list(itertools.islice(batches, count))


def first_ids(batches):
    return [id_ for batch in batches for id_ in batch.input_ids[:, 0].tolist()]


def test_epochs_run_on_and_a_resume_sees_the_same_rows(corpus, monkeypatch):
    monkeypatch.setattr(loader, "_PLANNED_ROWS", 8)
    config = configure(corpus.parent, corpus, global_batch=4, seq_length=8, packing=False)
    ids = first_ids(steps(config, 10))
    assert [sorted(ids[at : at + 10]) for at in range(0, 40, 10)] == [list(range(100, 110))] * 4
    assert ids[:10] != ids[10:20]
    assert first_ids(steps(config, 3, first_row=28)) == ids[28:]
    assert first_ids(steps(config.model_copy(update={"seed": 1}), 10)) != ids
    assert first_ids(steps(configure(corpus.parent, corpus, global_batch=5, seq_length=8, packing=False), 8)) == ids


def test_unshuffled_rows_keep_their_order_across_files(tmp_path, corpus, monkeypatch):
    monkeypatch.setattr(mindrecord, "_WRITE_BYTES", 400)
    monkeypatch.setattr(mindrecord, "FILE_PAGES", 0)
    config = configure(tmp_path, corpus, global_batch=4, seq_length=8, packing=False, shuffle=False)
    assert first_ids(steps(config, 3)) == [*range(100, 110), 100, 101]
    assert len(list(tmp_path.rglob("*.mindrecord"))) == 2


@pytest.mark.parametrize("average", ["token", "sample"])
def test_ranks_share_one_global_batch_and_one_divisor(corpus, average):
    one, two = (
        configure(corpus.parent, corpus, global_batch=4, dp=dp, seq_length=8, loss_average=average) for dp in (1, 2)
    )
    for whole, *halves in zip(steps(one, 3), steps(two, 3), steps(two, 3, dp_rank=1), strict=True):
        for column, *parts in list(zip(whole, *halves, strict=True))[:6]:
            np.testing.assert_array_equal(column, np.concatenate(parts))
        assert whole.loss_weights.sum() == pytest.approx(1)


def test_the_dataset_answers_mindspores_questions_without_moving(corpus):
    config = configure(corpus.parent, corpus, global_batch=4, dp=2, seq_length=8, mask="segments")
    dataset = data.train_dataset(prepare(config).train, config, first_row=20, dp_rank=1)
    assert dataset.get_col_names() == list(data.Batch._fields[:5])
    assert dataset.output_shapes() == [[2, 8]] * 5
    assert dataset.get_dataset_size() > 10**9
    first = next(dataset.create_tuple_iterator(num_epochs=1, output_numpy=True))
    np.testing.assert_array_equal(first[0], steps(config, 1, first_row=20, dp_rank=1)[0].input_ids)


def test_evaluation_reads_every_row_once(corpus):
    config = configure(corpus.parent, eval=str(corpus), dp=2, seq_length=8, packing=False, loss_average="sample")
    rows = prepare(config).eval[str(corpus)]
    ranks = [data.eval_batches(rows, config, batch_rows=4, dp_rank=rank) for rank in range(2)]
    batches = [batch for pair in zip(*ranks, strict=True) for batch in pair]
    assert first_ids(batches) == [*range(100, 110), 0, 0]
    assert rows.targets == sum(1 + i % 6 for i in range(10))
    for batch in batches:
        np.testing.assert_allclose(batch.loss_weights, (batch.labels != X) / rows.targets)


def test_a_blend_mixes_kinds_of_source_by_weight(tmp_path, corpus):
    stream = write_megatron(tmp_path / "stream", [[200 + i] * 7 + [2] for i in range(9)])
    sources = [{"path": str(corpus), "weight": 3}, {"path": str(stream), "weight": 1}]
    config = configure(tmp_path, sources, global_batch=4, seq_length=8, packing=False, held_out=0.2)
    batches = steps(config, 8)
    ids = np.array(first_ids(batches))
    assert np.bincount(ids[ids < 200])[100:].tolist() == [3, 3, 3, 3, 0, 3, 3, 3, 3]
    assert sorted(ids[ids >= 200][:6]) == list(range(200, 206))
    assert [batch.loss_weights.sum() for batch in batches] == pytest.approx([1] * 8)
    held_out = {name: [row.tokens[0] for row in rows] for name, rows in prepare(config).eval.items()}
    assert held_out == {f"{corpus} (held out)": [104, 109], f"{stream} (held out)": [207]}

    shown = data.show(prepare(config).train, config, Numbers(), step=3).as_json()["rows"]
    assert [row["input_ids"] for row in shown] == batches[2].input_ids.tolist()
    for row in shown:
        file, first = (str(corpus), 100) if row["input_ids"][0] < 200 else (f"{stream}.bin", 200)
        assert (row["samples"][0]["file"], row["samples"][0]["record"]) == (file, row["input_ids"][0] - first + 1)

    sources[1]["weight"] = 1e-5
    with pytest.raises(ValueError, match=r"at least 0\.0001"):
        configure(tmp_path, sources)
