from collections import Counter
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mindllm import data
from mindllm.config.data import DataConfig
from mindllm.data.preparation import packing
from mindllm.tokenizers import load_tokenizer
from tests.data.kit import X, configure, prepare, whole_batch, write_documents

END = 2


@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.integers(1, 16), st.booleans(), st.integers(1, 8))
def test_packing_loses_repeats_and_leaks_no_token(lengths, seq_length, packed, window):
    # Each id names its document and its place in it.
    documents = [1000 * (number + 1) + np.arange(length) for number, length in enumerate(lengths)]
    settings = DataConfig(seq_length=seq_length, packing=packed)
    samples = [packing.pieces(documents, 0, range(len(documents)), None, END, seq_length)]
    with mock.patch.object(packing, "WINDOW_ROWS", window):
        batch = data.collate(list(packing.pack(samples, settings)), settings, pad_id=END, divisor=1)

    trained = batch.loss_weights > 0
    expected = [pair for ids in documents for pair in zip(ids, [*ids[1:], END], strict=True)]
    assert Counter(zip(batch.input_ids[trained], batch.labels[trained], strict=True)) == Counter(expected)
    for row, query in np.argwhere(trained):
        seen = batch.input_ids[row, batch.attention_mask[row, query] == 1]
        token, position = batch.input_ids[row, query], batch.position_ids[row, query]
        assert seen.tolist() == list(range(token - position, token + 1))
        assert position == token % 1000 % seq_length


@given(st.lists(st.integers(1, 20), max_size=60))
def test_no_two_rows_could_have_been_one(sizes):
    groups = packing.best_fit(sizes, 20)
    fills = sorted(sum(sizes[i] for i in group) for group in groups)
    assert sorted(i for group in groups for i in group) == list(range(len(sizes)))
    assert all(fill <= 20 for fill in fills)
    assert len(fills) < 2 or fills[0] + fills[1] > 20


def test_a_sample_goes_where_it_fits_best():
    assert packing.best_fit([12, 9, 9, 2], 20) == [[0], [1, 2, 3]]


def test_long_text_continues_in_the_next_row(tmp_path):
    corpus = write_documents(tmp_path / "a.jsonl", [range(10, 19)])
    batch = whole_batch(configure(tmp_path, corpus, seq_length=4, packing=False))
    assert batch.input_ids.tolist() == [[10, 11, 12, 13], [14, 15, 16, 17], [18, 2, 0, 0]]
    assert batch.labels.tolist() == [[11, 12, 13, 14], [15, 16, 17, 18], [2, X, X, X]]


def test_real_instructions_fill_their_rows(tmp_path, samples):
    files = [samples / "instructions" / name for name in ("alpaca_en.json", "alpaca_zh.json")]
    rows = prepare(configure(tmp_path, files, seq_length=1024), load_tokenizer(samples / "cpm", "cpm")).train
    origins = [origin for row in rows for origin in row.origins]
    assert len(origins) == len(set(origins)) == 400 - rows.report.dropped
    assert rows.report.fill >= 0.97
