from dataclasses import replace

import numpy as np
import pytest

from mindllm.families import FAMILIES
from mindllm.families.naming import QKV, Naming, linear

TWO_HEADS = replace(FAMILIES["gpt2"].smallest, layers=1, hidden=4, heads=2, kv_heads=2)


def fused(arch, **options):
    return Naming(linear("qkv.{i}", *QKV, **options)).stored_tensors(arch)["qkv.0.bias"]


def rows_of(stored, part, start, stop):
    return [row for run in stored.locate(part, slice(start, stop)) for row in range(run.start, run.stop)]


def test_per_head_parts_alternate():
    stored = fused(TWO_HEADS, per_head=True)
    assert [rows_of(stored, part, 0, 4) for part in stored.parts] == [[0, 1, 6, 7], [2, 3, 8, 9], [4, 5, 10, 11]]


@pytest.mark.parametrize("per_head", [False, True])
def test_locate_inverts_join_with_grouped_queries(per_head):
    stored = fused(replace(TWO_HEADS, hidden=12, heads=6), per_head=per_head)
    parts = [np.arange(part.shape[0]) + 100 * i for i, part in enumerate(stored.parts)]
    joined = stored.join(parts)
    assert joined.shape == stored.shape == (20,)
    for part, values in zip(stored.parts, parts, strict=True):
        for start in range(len(values)):
            for stop in range(start + 1, len(values) + 1):
                assert list(joined[rows_of(stored, part, start, stop)]) == list(values[start:stop])


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_every_table_names_every_tensor(family):
    for arch in family.presets.values():
        assert all(naming.unnamed(arch) == [] for naming in family.names.values())


def test_cpm_has_the_model_zoos_516_tensors():
    stored = FAMILIES["cpm"].names["mindformers"].stored_tensors(FAMILIES["cpm"].presets["2.6b"])
    assert len(stored) == 516
    assert stored["transformer.layers.31.mlp.dense_proj.weight"].shape == (2560, 10240)
