import subprocess
import sys

import numpy as np
import pytest

from mindllm.config.data import DataConfig
from mindllm.data import collate, synthetic_batch
from mindllm.data.collation import loss_divisor
from mindllm.data.types import EMPTY_ROW, PackedSequence, document_row
from tests.data.kit import Numbers, X, configure, picture, whole_batch, write_documents


def batch_of(rows, **keys):
    data = DataConfig(**keys)
    return collate(rows, data, pad_id=0, divisor=loss_divisor(np.array([row.counts() for row in rows]), data))


def test_packed_samples_neither_see_nor_predict_one_another(tmp_path):
    corpus = write_documents(tmp_path / "a.jsonl", [[11, 12], [14, 15, 16, 17]])
    batch = whole_batch(configure(tmp_path, corpus, seq_length=8))
    assert batch.input_ids.tolist() == [[11, 12, 2, 14, 15, 16, 17, 2]]
    assert batch.position_ids.tolist() == [[0, 1, 2, 0, 1, 2, 3, 4]]
    assert batch.labels.tolist() == [[12, 2, X, 15, 16, 17, 2, X]]
    assert picture(batch.attention_mask[0]) == "01111111 00111111 00011111 11101111 11100111 11100011 11100001 11100000"
    assert [column.dtype.name for column in batch[:6]] == ["int32"] * 4 + ["float32", "uint8"]


def test_without_eod_mask_loss_a_document_predicts_the_next(tmp_path):
    corpus = write_documents(tmp_path / "a.jsonl", [[11, 12], [14]])
    assert whole_batch(configure(tmp_path, corpus, seq_length=6, eod_mask_loss=False)).labels.tolist() == [
        [12, 2, 14, 2, X, X]
    ]


def test_the_end_token_is_learned_when_it_is_also_the_padding(tmp_path):
    corpus = write_documents(tmp_path / "a.jsonl", [[5, 6], [5, 2, 6]])
    batch = whole_batch(configure(tmp_path, corpus, seq_length=5, packing=False), Numbers(pad="</s>"))
    assert batch.input_ids.tolist() == [[5, 6, 2, 2, 2], [5, 2, 6, 2, 2]]
    assert batch.labels.tolist() == [[6, 2, X, X, X], [2, 6, 2, X, X]]
    assert batch.segment_ids.tolist() == [[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]]
    np.testing.assert_allclose(batch.loss_weights, (batch.labels != X) / 5)


def test_a_long_row_ships_under_a_mebibyte_without_its_mask():
    batch = batch_of([document_row(np.arange(3, 32772), 2, True)], seq_length=32768, mask="segments")
    assert batch.attention_mask is None
    assert sum(column.nbytes for column in batch[:5]) < 2**20


@pytest.mark.parametrize("eod_mask_loss", [False, True])
@pytest.mark.parametrize("reset_attention_mask", [False, True])
@pytest.mark.parametrize("reset_position_ids", [False, True])
def test_megatrons_switches_are_independent(reset_position_ids, reset_attention_mask, eod_mask_loss):
    rows = [document_row(np.array(ids), 2, eod_mask_loss) for ids in ([5, 6, 2, 7, 2, 8, 4], [2, 2, 9, 9, 9, 2, 4])]
    batch = batch_of(
        rows, seq_length=6, reset_position_ids=reset_position_ids, reset_attention_mask=reset_attention_mask
    )
    trained = [[1, 1, 0, 1, 0, 1], [0, 0, 1, 1, 1, 0]] if eod_mask_loss else [[1] * 6] * 2
    np.testing.assert_allclose(batch.loss_weights, trained / np.sum(trained))
    positions = [[0, 1, 2, 0, 1, 0], [0, 0, 0, 1, 2, 3]] if reset_position_ids else [[0, 1, 2, 3, 4, 5]] * 2
    assert batch.position_ids.tolist() == positions
    blocks = ["011111 001111 000111 111011 111001 111110", "011111 101111 110111 110011 110001 110000"]
    causal = ["011111 001111 000111 000011 000001 000000"] * 2
    assert list(map(picture, batch.attention_mask)) == (blocks if reset_attention_mask else causal)


@pytest.mark.parametrize("average", ["token", "sample"])
def test_a_row_with_no_target_weighs_nothing(average):
    normal = PackedSequence(np.array([5, 6, 2]), np.array([6, 2, X]), np.array([3]))
    masked = normal._replace(labels=np.full(3, X))
    weights = batch_of([normal, masked, EMPTY_ROW], seq_length=3, loss_average=average).loss_weights
    assert weights.tolist() == [[0.5, 0.5, 0], [0, 0, 0], [0, 0, 0]]
    assert batch_of([masked], seq_length=3, loss_average=average).loss_weights.tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("packing", [False, True])
def test_synthetic_batches_are_uneven_and_independent_of_dp(tmp_path, packing):
    one, four = (configure(tmp_path, global_batch=8, dp=dp, seq_length=16, packing=packing) for dp in (1, 4))
    whole = synthetic_batch(one, 50, step=3, dp_rank=0)
    shares = [synthetic_batch(four, 50, step=3, dp_rank=rank) for rank in range(4)]
    for column, *parts in list(zip(whole, *shares, strict=True))[:6]:
        np.testing.assert_array_equal(column, np.concatenate(parts))
    segments = whole.segment_ids
    np.testing.assert_array_equal(whole.attention_mask, np.tril(segments[:, :, None] == segments[:, None, :]))
    assert whole.loss_weights.sum() == pytest.approx(1)
    assert len(set((whole.labels != X).sum(axis=1))) > 1
    assert segments.min() == 0
    assert (segments.max() > 1) == packing
    assert (whole.input_ids != synthetic_batch(one, 50, step=4, dp_rank=0).input_ids).any()


def test_importing_the_package_loads_nothing_heavy():
    heavy = {"mindspore", "jieba", "jinja2", "loky", "pyarrow", "sentencepiece", "tokenizers"}
    subprocess.run(
        [sys.executable, "-c", f"import sys, mindllm.data; assert not {heavy} & set(sys.modules)"], check=True
    )
