"""The recipes for cards, held to the planner."""

import pytest

from mindllm.api.job import Job
from mindllm.planning.chips import find_chip
from mindllm.planning.search import Planner
from tests.jobs import RECIPES


def planner_of(recipe, *overrides):
    job = Job.load(RECIPES[recipe], overrides)
    return Planner(job.config, job.architecture(), find_chip(job.config.chip))


@pytest.mark.ci
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_is_within_five_percent_of_the_best_layout(recipe):
    planner = planner_of(recipe)
    own, best = planner.estimate(planner.config), planner.rank(planner.config.parallel.cards)[0]
    assert own.fits and own.tokens_per_second >= 0.95 * best.tokens_per_second


@pytest.mark.parametrize("chunks", [1, 8])
def test_a_cards_activations_grow_in_proportion_to_its_tokens(chunks):
    def transient(length, *more):
        settings = [f"data.seq_length={length}", f"parallel.loss_chunks={chunks}", "parallel.recompute=none"]
        planner = planner_of("qwen3/finetune_8b_128k", *settings, *more)
        return planner.estimate(planner.config).memory.transient

    # The gathered weights take the same at every length, so it is the growth that is compared.
    lengths = [8192, 16384, 32768, 65536, 131072]
    sizes = [transient(length) for length in lengths]
    each = [(sizes[i + 1] - sizes[i]) / (lengths[i + 1] - lengths[i]) for i in range(4)]
    assert min(each) > 0 and max(each) < 1.1 * min(each)
    masked = [transient(length, "ascend.fused.varlen_attention=false") for length in lengths[-2:]]
    assert (masked[1] - masked[0]) / lengths[-2] > 1.2 * max(each)
