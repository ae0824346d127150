"""A short list of jobs in which every two options that can go together do, at least once."""

import itertools
import random

from mindllm.config.cluster import FusedConfig

# Each option's choices, as the overrides that make them.
OPTIONS = {
    "model": {
        "cpm": "model.family=cpm",
        "baichuan": "model.family=baichuan model.kv_heads=2",
        "rope": "model.family=baichuan2 model.z_loss=0.01",
        "alibi": "model.family=baichuan2 model.position_scheme=alibi model.heads=6 model.hidden=96",
    },
    "dp": {1: "", 2: "parallel.dp=2"},
    "cp": {"cp1": "", "cp2": "parallel.cp=2"},
    "mp": {"mp1": "", "mp2": "parallel.mp=2", "sequence": "parallel.mp=2 parallel.sequence=true"},
    "pp": {
        "pp1": "",
        "pp2": "parallel.pp=2",
        "uneven": "parallel.pp=2 model.layers=3",
        "interleaved": "parallel.pp=2 parallel.interleave=2 model.layers=4",
    },
    "loss": {"whole": "", "chunked": "parallel.loss_chunks=3"},
    "optimizer": {
        "whole": "",
        "sharded": "parallel.shard_optimizer=true",
        "accumulators": "parallel.shard_optimizer=true parallel.shard_accumulators=true",
    },
    "micro_batches": {1: "", 3: ""},
    "recompute": {name: f"parallel.recompute={name}" for name in ("none", "selective", "full")},
    "precision": {name: f"train.precision={name}" for name in ("fp32", "fp16", "bf16")},
    "kernels": {
        "fused": "",
        "plain": " ".join(f"ascend.fused.{kernel}=false" for kernel in FusedConfig.model_fields),
        "910": "chip=910",
    },
    "rows": {"tril": "", "segments": "data.mask=segments", "causal": "data.mask=segments data.packing=false"},
    "dropout": {"kept": "", "dropout": "model.dropout=0.2"},
    "sink": {"sink": "", "fed": "ascend.sink=false"},
}


def is_possible(job):
    return not (
        (job["optimizer"] != "whole" and job["dp"] == 1 and job["cp"] == "cp1")
        or (job["cp"] == "cp2" and job["model"] in ("baichuan", "alibi") and job["mp"] != "mp1")  # too few heads
        or (job["cp"] == "cp2" and job["dp"] == 2 and job["mp"] != "mp1" and job["pp"] != "pp1")  # 16 ranks are slow
        or ((job["optimizer"] == "accumulators" or job["pp"] != "pp1") and job["micro_batches"] == 1)
        or (job["kernels"] == "910" and job["precision"] != "fp16")
    )


def pairs(job):
    return set(itertools.combinations(job.items(), 2))


def covering_jobs():
    draw = random.Random(0)
    drawn = ({name: draw.choice(list(choices)) for name, choices in OPTIONS.items()} for _ in range(4000))
    candidates = [(job, pairs(job)) for job in drawn if is_possible(job)]
    uncovered = set().union(*(covered for _, covered in candidates))
    while uncovered:
        job, covered = max(candidates, key=lambda candidate: len(candidate[1] & uncovered))
        uncovered -= covered
        yield job


def overrides(job):
    rows = f"train.global_batch={job['dp'] * 2 * (job['micro_batches'] + (job['pp'] == 'interleaved'))}"
    return [rows, *(OPTIONS[name][choice] for name, choice in job.items())]


JOBS = {"-".join(map(str, job.values())): job for job in covering_jobs()}
