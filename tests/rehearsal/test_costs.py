"""`mindllm compile`, against formulas that are written out in docs/parallelism.md."""

import json
import math
import resource
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from mindllm import load_config
from mindllm.api.job import Job
from mindllm.families import resolve_architecture
from mindllm.mesh import Mesh
from mindllm.planning.estimate import EVEN_LOADS
from mindllm.rehearsal import compile_report
from mindllm.spec.decoder import decoder_spec
from mindllm.spec.placement import padded_vocab, shards
from tests.jobs import RECIPES, toy
from tests.planning.kit import assert_formulas_hold
from tests.references.make_compiles import COMPILES, counts


def bytes_sent(config, arch, stage):
    parallel, micro_batches = config.parallel, config.accumulation
    first, last = stage == 0, stage == parallel.pp - 1
    width = 4 if config.train.precision == "fp32" else 2
    mesh, tokens = (
        Mesh.of(parallel).for_heads(arch.kv_heads),
        config.micro_batch * config.data.seq_length // parallel.cp,
    )
    stream = tokens * arch.hidden * width
    layers = sum(len(chunk.layers) for chunk in mesh.chunks(arch.layers) if chunk.stage == stage)

    def ring(size):
        return (size - 1) / size

    again = 2 if parallel.sequence and parallel.recompute == "full" else 0
    ends = 2 * (first + last) if parallel.sequence else 4 * first
    over_mp = micro_batches * ring(parallel.mp) * stream * ((8 + again) * layers + ends)
    over_pp = (
        micro_batches * stream / (parallel.mp if parallel.sequence else 1) * (2 * parallel.interleave - first - last)
    )
    queries, keys = (
        2 * tokens * heads // parallel.mp * arch.head_size * width for heads in (arch.heads, arch.kv_heads)
    )
    exchanged = ring(mesh.cp_ulysses) * (queries + keys) + (mesh.cp_gather - 1) * keys
    over_cp = micro_batches * layers * exchanged * (3 if parallel.recompute == "full" else 2)

    held = shards(decoder_spec(arch), mesh, stage * mesh.stage_size)
    parameters = sum(math.prod(shard.shape) * shard.param.optimizer_shards for shard in held)
    gradient = 4 if micro_batches > 1 else width
    reductions = micro_batches if parallel.shard_accumulators else 1
    over_dp = (
        ring(mesh.dp_cp) * parameters * (width + gradient * reductions if parallel.shard_optimizer else 2 * gradient)
    )
    tied = sum(4 * math.prod(shard.shape) for shard in held if len(shard.embedding_group) > 1)
    return over_mp + over_cp + over_pp + over_dp + tied


def assert_no_redistribution(config, arch, report):
    for rank in report["ranks"]:
        assert rank["bytes_sent"] == pytest.approx(bytes_sent(config, arch, rank["stage"]), rel=0.05), rank


def report_on(folder, *settings):
    config, arch = toy("model.hidden=512 model.ffn=1024 data.seq_length=256 train.precision=bf16", *settings)
    return config, arch, compile_report(config, arch, folder, back_end=False).as_json()


def test_flops_state_and_bytes_are_those_of_the_formulas(tmp_path):
    layout = "parallel.dp=512 parallel.mp=2 parallel.shard_optimizer=true train.global_batch=1024"
    config, arch, report = report_on(tmp_path, layout, "model.layers=1 model.hidden=1024 model.vocab=1024")
    (rank,) = report["ranks"]
    tokens, matrices = (
        2 * 256,
        (4 * 1024 * 1024 + 3 * 1024 * 1024 + 1024 * padded_vocab(arch.vocab, Mesh.of(config.parallel))) // 2,
    )
    assert rank["matmul_flops"] == 6 * tokens * matrices
    assert rank["attention_flops"] == 14 * tokens * 256 * 1024 // 2
    assert rank["memory_bytes"]["optimizer"] == 12 * ((matrices + 1024 * 1024 // 2) // 512 + 3 * 1024)
    assert_no_redistribution(config, arch, report)
    assert (tmp_path / "rank_0.mindir").stat().st_size < 20e6  # the graph, and no weights


@pytest.mark.ci
@pytest.mark.parametrize(
    "settings",
    [
        "parallel.dp=2 parallel.mp=2 parallel.recompute=full",
        "parallel.dp=2 parallel.mp=2 parallel.pp=2 parallel.sequence=true parallel.recompute=full model.family=cpm "
        "parallel.shard_optimizer=true parallel.shard_accumulators=true model.positions=256",
    ],
)
def test_no_redistribution_has_crept_in(tmp_path, settings):
    assert_no_redistribution(*report_on(tmp_path, settings))


@pytest.mark.ci
def test_every_turn_of_one_cards_loop_is_counted(tmp_path):
    _, _, report = report_on(tmp_path, "model.layers=1")
    assert report["ranks"][0]["matmul_flops"] == 6 * 8 * 256 * (4 * 512 * 512 + 3 * 512 * 1024 + 512 * 61)
    assert (tmp_path / "rank_0.mindir").stat().st_size < 2e6  # no zeros the size of the gradients


@pytest.mark.ci
def test_recomputation_saves_memory_and_a_dense_mask_is_counted(tmp_path):
    def transient(*settings):
        _, _, report = report_on(tmp_path, "train.global_batch=2 data.seq_length=8192 data.mask=segments", *settings)
        return report["ranks"][0]["memory_bytes"]["transient"]

    none, selective, full = (transient(f"parallel.recompute={kind}") for kind in ("none", "selective", "full"))
    assert none > selective > full
    assert transient("ascend.fused.varlen_attention=false") - none == pytest.approx(2 * 8192**2, rel=0.05)


@pytest.mark.prove
def test_sharded_accumulators_compile_for_a_deep_model(tiny_recipe, tmp_path):
    """It would never end if the partitioner were given the decoder as one shared cell."""
    layout = ["parallel.dp=2", "parallel.shard_optimizer=true", "parallel.shard_accumulators=true", "model.layers=14"]
    job = Job.load(tiny_recipe, layout)
    report = compile_report(job.config, job.architecture(), tmp_path, back_end=False).as_json()
    memory = report["ranks"][0]["memory_bytes"]
    assert memory["accumulators"] == memory["weights"]


def compiled(recipe, folder):
    command = [sys.executable, "-m", "mindllm", "compile", "--config", RECIPES[recipe], "--out", folder, "--json"]
    report = json.loads(subprocess.check_output(command, cwd=folder, timeout=3600))
    return report | {"recipe": recipe, "host_bytes": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024}


@pytest.mark.prove
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_compiles_at_full_size_and_fits_its_cards(tmp_path, recipe):
    with ProcessPoolExecutor(1) as fresh:  # a process knows only the peak of all the children that it ever had
        report = fresh.submit(compiled, recipe, tmp_path).result()
    (tmp_path / "report.json").write_text(json.dumps(report))
    # The compiler's; its two parents take under 1 GB. The back end's grows with the launches of a step.
    assert report["host_bytes"] < 4e9 + 60e3 * max(rank["launches"] for rank in report["ranks"])
    assert all(rank["fits"] for rank in report["ranks"]), report
    config = load_config(RECIPES[recipe])
    arch = resolve_architecture(config.model, lora=config.lora)
    if arch.is_dropless:
        assert EVEN_LOADS in report["notes"]
    for rank in report["ranks"]:
        print(f"\n{rank['launches']} launches, and a peak of {rank['allocator_peak_bytes'] / 2**30:.1f} GiB")
        assert rank["allocator_peak_bytes"] < rank["memory_bytes"]["limit"]
    assert_formulas_hold(config, arch, report)
    if not (arch.lora or arch.experts):  # the sum written out here is that of dense, full training
        assert_no_redistribution(config, arch, report)
    recorded = {record["recipe"]: record for record in map(json.loads, COMPILES.read_text().splitlines())}
    assert counts(report) == recorded[recipe]
