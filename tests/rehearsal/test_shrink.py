import pytest

from mindllm import load_config
from mindllm.api.job import Job
from mindllm.families import resolve_architecture
from mindllm.mesh import Mesh
from mindllm.planning import check_layout
from mindllm.planning.chips import find_chip
from mindllm.planning.kernels import execution
from mindllm.rehearsal.shrink import shrink
from mindllm.spec.placement import padded_vocab
from tests.jobs import RECIPES, toy


def kernels(config, arch):
    return vars(execution(config, arch, find_chip(config.chip)).kernels) | {"notices": ()}


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_shrunken_recipe_is_valid_and_keeps_its_options(recipe):
    config = load_config(recipe)
    arch = resolve_architecture(config.model)
    small, small_arch, notes = shrink(config, arch)
    assert not check_layout(small, small_arch)
    assert kernels(small, small_arch) == kernels(config, arch)
    for axis in ("dp", "mp", "pp"):
        assert (getattr(small.parallel, axis) > 1) == (getattr(config.parallel, axis) > 1)
    assert (small.accumulation > 1) == (config.accumulation > 1)
    assert (
        ("layout was shrunk" in notes[-1])
        == (small.parallel.cards < config.parallel.cards)
        == (config.parallel.cards > 24)
    )


def test_uneven_stages_a_padded_vocabulary_and_a_fallback_survive():
    config, arch = toy("model.layers=7 parallel.pp=2 parallel.mp=2 model.hidden=80 train.precision=bf16")
    small, small_arch, _ = shrink(config, arch)
    assert small.parallel.stage_layers == (2, 1)
    assert padded_vocab(small_arch.vocab, Mesh.of(small.parallel)) > small_arch.vocab
    assert not kernels(small, small_arch)["flash_attention"]


@pytest.mark.parametrize(("layout", "stages"), [("parallel.pp=4", 4), ("parallel.pp=3 parallel.dp=4 parallel.mp=4", 2)])
def test_interleaving_survives_with_whole_rounds_of_micro_batches(layout, stages):
    config, arch, _ = shrink(*toy("model.layers=26 parallel.interleave=2 train.global_batch=72", layout))
    assert not check_layout(config, arch)
    assert (config.parallel.pp, config.parallel.interleave, config.accumulation) == (stages, 2, 2 * stages)


def test_dropless_experts_keep_several_to_a_rank_and_a_router_on_each_stage():
    job = Job.load(RECIPES["deepseek_v3/finetune_671b_64gb"])
    config, arch, _ = shrink(job.config, job.architecture())
    assert not check_layout(config, arch) and arch.experts > config.parallel.ep > 1 and arch.dense_layers
    chunks = Mesh.of(config.parallel).chunks(arch.layers)
    assert all(set(chunk.layers) & set(arch.expert_layers) for chunk in chunks)
