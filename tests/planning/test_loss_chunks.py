"""`parallel.loss_chunks`, where the config leaves it unset."""

import logging

import pytest

from mindllm.planning import check_memory
from mindllm.planning.chips import find_chip
from mindllm.planning.search import with_loss_chunks
from mindllm.rehearsal import compile_report
from mindllm.rehearsal.shrink import shrink
from mindllm.runtime.world import World
from tests.jobs import toy

CHIP = find_chip("910B2")
# Its logits take 2.5 GiB, and all else under 0.2.
JOB = "model.vocab=32768 model.head=plain data.seq_length=4096 data.mask=segments train.precision=bf16"
TIGHT = "ascend.max_memory_gb=2"


@pytest.mark.parametrize(
    ("settings", "chip", "chunks"),
    [
        ("", CHIP, 1),
        (TIGHT, CHIP, 8),
        (TIGHT, None, 1),
        (f"{TIGHT} parallel.loss_chunks=1", CHIP, 1),
        ("parallel.loss_chunks=3", None, 3),
        (f"{TIGHT} model.vocab=64 model.hidden=4096 model.heads=32 model.layers=8", CHIP, 1),  # they would not help
    ],
)
def test_the_loss_is_chunked_only_to_make_room(settings, chip, chunks):
    assert World(chip=chip).build_context(*toy(JOB, settings)).loss_chunks == chunks


def test_a_shrunken_job_keeps_the_real_ones_choice():
    for settings, chunks in (("", 1), (TIGHT, 8)):
        small, arch, _ = shrink(*toy(JOB, settings))
        assert with_loss_chunks(small, arch, CHIP).parallel.loss_chunks == chunks


@pytest.mark.parametrize(("settings", "lines"), [("", 0), (TIGHT, 1), ("parallel.loss_chunks=8", 0)])
def test_a_run_says_when_it_chose_chunks(settings, lines, caplog):
    with caplog.at_level(logging.INFO, "mindllm"):
        assert not check_memory(*toy(JOB, settings), CHIP)
    assert caplog.text.count("in 8 chunks") == len(caplog.records) == lines


@pytest.mark.ci
def test_the_back_end_keeps_the_chunks_in_its_larger_pool(tmp_path):
    config, arch = toy(JOB, TIGHT, "model.layers=1 train.global_batch=2 data.packing=false")
    (rank,) = compile_report(config, arch, tmp_path).as_json()["ranks"]
    assert rank["memory_bytes"]["peak"] < 2**30 and rank["allocator_peak_bytes"] < 2**30
