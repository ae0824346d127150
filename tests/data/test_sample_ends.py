"""The lengths that flash attention takes in place of a packed row's mask, and its limit on their number."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest

from mindllm.data import with_mask_if_crowded
from mindllm.data.preparation.packing import best_fit
from mindllm.errors import UserError
from mindllm.objectives.base import sample_ends
from tests.jobs import toy


def test_ends_count_from_each_micro_batch_and_padding_is_a_sample():
    segments = np.array([[1, 1, 2, 0], [1, 1, 1, 1], [1, 1, 1, 1], [0, 0, 0, 0]])
    assert sample_ends(segments, 2).tolist() == [[2, 3, 4, 8, 8, 8, 8, 8], [4, 8, 8, 8, 8, 8, 8, 8]]


def test_too_many_samples_are_refused_with_the_remedy():
    assert sample_ends(np.arange(1, 1025)[None], 1)[0, -1] == 1024
    with pytest.raises(UserError, match=r"1,025 samples.*ascend\.fused\.varlen_attention"):
        sample_ends(np.arange(1, 1026)[None], 1)


def test_packing_leaves_a_place_for_the_padding():
    assert list(map(len, best_fit([2] * 1500, 131_072))) == [1023, 477]


@pytest.mark.parametrize(("samples", "takes_lengths"), [(511, True), (512, False)])
def test_crowded_rows_keep_their_mask_and_say_so(samples, takes_lengths, caplog):
    config, _ = toy("data.mask=segments train.micro_batch=2")
    with caplog.at_level(logging.INFO, "mindllm"):
        fitted = with_mask_if_crowded(config, [SimpleNamespace(most_samples=count) for count in (3, samples)])
    assert fitted.ascend.fused.varlen_attention is takes_lengths
    assert ("may hold 1026 samples" in caplog.text) is not takes_lengths
