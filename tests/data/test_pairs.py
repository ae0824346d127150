"""Preference pairs as rows, by worked examples."""

from pathlib import Path

import numpy as np
import pytest

from mindllm import data
from mindllm.config import Config
from mindllm.data.reference import WithReference, read_logps, sample_starts, write_logps
from mindllm.errors import UserError
from tests.data.kit import Numbers, X, configure, prepare, write_documents, write_lines, write_megatron

PAIR = {"prompt": "5 6", "chosen": "7", "rejected": "8 9"}
TOKENS, LABELS = [5, 6, 7, 2, 5, 6, 8, 9, 2], [X, 7, 2, X, X, 8, 9, 2, X]
USER, GOOD, BAD = (
    {"role": role, "content": text} for role, text in [("user", "5 6"), ("assistant", "7"), ("assistant", "8 9")]
)
LAYOUTS = {
    "trl": PAIR,
    "trl-implicit": {"chosen": "5 6 7", "rejected": "5 6 8 9"},
    "trl-conversational": {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
    "trl-conversational-implicit": {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
    "llamafactory-alpaca": {"instruction": "5 6", "input": "", "chosen": "7", "rejected": "8 9"},
    "llamafactory-sharegpt": {
        "conversations": [{"from": "human", "value": "5 6"}],
        "chosen": {"from": "gpt", "value": "7"},
        "rejected": {"from": "gpt", "value": "8 9"},
    },
    "swift": {"messages": [USER, GOOD], "rejected_response": "8 9"},
    "swift-messages": {"messages": [USER, GOOD], "rejected_messages": [USER, BAD]},
}


def job(folder, records, **keys):
    config = configure(folder, write_lines(folder / "pairs.jsonl", records), **{"chat_format": "none"} | keys)
    return with_dpo(config)


def with_dpo(config):
    return Config.model_validate(config.model_dump() | {"dpo": {}})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_chosen_and_then_the_rejected_sample(tmp_path, layout):
    prepared = prepare(job(tmp_path, [LAYOUTS[layout]]))
    [row] = prepared.train
    assert (row.tokens.tolist(), row.labels.tolist(), row.lengths.tolist()) == (TOKENS, LABELS, [4, 5])
    assert row.has_pairs and not prepared.warnings


@pytest.mark.parametrize(("packing", "lengths"), [(True, [[4, 5, 4, 5], [4, 5]]), (False, [[4, 5]] * 3)])
def test_a_pair_stays_in_one_row_although_its_chosen_sample_would_fit_the_last(tmp_path, packing, lengths):
    config = job(tmp_path, [PAIR] * 3, seq_length=22, packing=packing)
    assert [row.lengths.tolist() for row in prepare(config).train] == lengths
    assert config.data.isolates_samples and config.data.restarts_positions


def test_a_batch_weighs_pairs_equally_and_shares_the_reference_among_a_replys_targets(tmp_path):
    config = job(tmp_path, [PAIR] * 3, seq_length=18, shuffle=False, dp=2)
    rows = WithReference(prepare(config).train, np.float32([-2, -6, -4, -9, -8, -3]))
    first, second = (next(data.train_batches(rows, config, dp_rank=rank)) for rank in range(2))
    np.testing.assert_allclose(
        [first.pair_weights[0, :3], second.pair_weights[0, :3]], [[1 / 3, 1 / 3, 0], [1 / 3, 0, 0]]
    )
    assert first.reference_logps[first.labels != X].tolist() == [-1, -1, -2, -2, -2, -2, -2, -3, -3, -3]
    assert second.reference_logps[second.labels != X].tolist() == [-4, -4, -1, -1, -1]
    np.testing.assert_allclose(second.loss_weights[0, :9], [0, 1 / 6, 1 / 6, *[0] * 6])


@pytest.mark.parametrize(("chosen", "rejected", "lengths"), [(1, 20, [4, 8]), (20, 1, [8, 4]), (20, 20, [6, 6])])
def test_the_longer_side_of_a_long_pair_is_cut_and_that_is_said(tmp_path, chosen, rejected, lengths):
    long, wordy = PAIR | {"chosen": "7 " * chosen, "rejected": "8 " * rejected}, PAIR | {"prompt": "5 " * 7}
    rows = prepare(job(tmp_path, [long, wordy], seq_length=12)).train
    assert [row.lengths.tolist() for row in rows] == [lengths]
    assert rows.report.cuts.total() == rows.report.dropped == 1


def test_show_marks_each_side(tmp_path):
    config = job(tmp_path, [PAIR])
    shown = data.show(prepare(config).train, config, Numbers()).summary()
    assert "line 1, chosen\n 5 6⟦ 7</s>⟧" in shown and "line 1, rejected\n 5 6⟦ 8 9</s>⟧" in shown


def test_different_prompts_are_said(tmp_path):
    record = {"chosen": [USER, GOOD], "rejected": [USER | {"content": "4"}, BAD]}
    assert "different prompts" in prepare(job(tmp_path, [record])).warnings[0]


@pytest.mark.parametrize("record", [{"text": "5"}, {"prompt": "5", "completion": "6", "label": False}])
def test_a_record_that_is_no_pair_is_refused_by_check_and_by_prepare(tmp_path, record):
    for look in (data.check_data, prepare):
        with pytest.raises(UserError, match=r"pairs\.jsonl, line 2: DPO needs a chosen and a rejected reply"):
            look(job(tmp_path, [PAIR, record]))


def test_a_held_out_source_may_be_plain_text(tmp_path):
    text, pairs = write_documents(tmp_path / "text.jsonl", [[5, 6]]), tmp_path / "pairs.jsonl"
    held_out = prepare(job(tmp_path, [PAIR], eval=[str(text), str(pairs)])).eval
    assert [rows[0].has_pairs for rows in held_out.values()] == [False, True]


def test_tokens_and_rows_that_were_prepared_for_the_other_objective_are_refused(tmp_path):
    prepare(job(tmp_path, [PAIR]))
    [of_pairs] = (tmp_path / "output/data").glob("pairs-*")
    prepare(configure(tmp_path, tmp_path / "pairs.jsonl", chat_format="none"))
    [of_replies] = set((tmp_path / "output/data").glob("pairs-*")) - {of_pairs}
    with pytest.raises(UserError, match="prepared with `dpo`"):
        prepare(configure(tmp_path, of_pairs))
    with pytest.raises(UserError, match="prepared without `dpo`"):
        prepare(with_dpo(configure(tmp_path, of_replies)))
    with pytest.raises(UserError, match="holds plain tokens"):
        prepare(with_dpo(configure(tmp_path, write_megatron(tmp_path / "tokens", [[5, 6, 2]]))))


def test_a_config_that_would_let_the_replies_see_each_other_is_refused():
    with pytest.raises(ValueError, match="`reset_attention_mask` is false"):
        Config(dpo={}, data={"reset_attention_mask": False})


def test_a_stored_reference_of_version_1_opens(tmp_path):
    """`write_logps` made it, of these four numbers."""
    starts = sample_starts(prepare(job(tmp_path, [PAIR] * 3, packing=False)).train)
    assert read_logps(Path(__file__).parents[1] / "references/reference_v1.npz", starts).tolist() == [-1, -2, -3, -4]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes().replace(np.float32(-2).tobytes(), bytes(4))), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "is damaged"),
        (lambda path: np.savez(path, version=2), "format version 2"),
        (lambda path: np.savez(path, version=1, logps=np.array([{}, {}])), "is damaged"),
        (lambda path: write_logps(path, np.float32([-1, -2, -3])), "does not fit its rows"),
    ],
)
def test_a_spoilt_reference_is_refused_by_name(tmp_path, spoil, cause):
    write_logps(path := tmp_path / "reference.npz", np.float32([-1, -2]))
    spoil(path)
    with pytest.raises(UserError, match=rf"reference\.npz .*{cause}"):
        read_logps(path, np.array([0, 2, 4]))
