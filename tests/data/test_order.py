import numpy as np
import pytest

from mindllm.data.dataset import BLEND_PERIOD, blended, shuffled


@pytest.mark.parametrize("size", [1, 2, 10, 64, 65, 1000, 4097])
def test_every_epoch_is_a_permutation(size):
    epochs = shuffled(np.arange(3 * size), size, seed=5).reshape(3, size)
    np.testing.assert_array_equal(np.sort(epochs), [np.arange(size)] * 3)
    assert size < 10 or len({tuple(epoch) for epoch in epochs}) == 3


def test_the_order_is_frozen_because_resumed_runs_depend_on_it():
    assert shuffled(np.arange(12), 10, seed=0).tolist() == [0, 6, 2, 9, 4, 1, 7, 3, 5, 8, 2, 0]
    assert shuffled(np.arange(12), 10, seed=1).tolist() != shuffled(np.arange(12), 10, seed=0).tolist()


def test_any_place_is_found_without_those_before_it():
    places = 10**15 + np.arange(100)
    rows = shuffled(places, 10**12, seed=0)
    assert len(set(rows)) == 100
    assert shuffled(places[40:41], 10**12, seed=0) == rows[40]


def test_each_row_is_as_likely_at_each_place():
    epochs = shuffled(np.arange(10 * 5000), 10, seed=0).reshape(-1, 10)
    counts = np.array([np.bincount(column) for column in epochs.T])
    assert ((counts - 500) ** 2 / 500).sum() < 135  # Chi-squared with 81 degrees of freedom, at p = 0.001.


def test_a_blend_follows_megatrons_rule():
    sources, taken = blended(np.arange(10), (0.5, 0.3, 0.2))
    assert sources.tolist() == [0, 1, 2, 0, 1, 0, 2, 0, 1, 0]
    assert taken.tolist() == [0, 0, 0, 1, 1, 2, 1, 3, 2, 4]


def test_a_blend_skips_and_repeats_nothing_across_periods():
    sources, taken = blended(np.arange(2 * BLEND_PERIOD + 7), (4, 2, 1))
    for source, share in enumerate([4 / 7, 2 / 7, 1 / 7]):
        np.testing.assert_array_equal(taken[sources == source], np.arange((sources == source).sum()))
        assert (sources == source).mean() == pytest.approx(share, abs=1e-4)
