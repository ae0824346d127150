import pytest

from mindllm.mesh import Mesh


def test_a_ranks_place_and_groups():
    mesh = Mesh(pp=2, dp=4, mp=2, ep=2, sequence=True)
    place = {"pp": 1, "dp": 2, "edp": 1, "ep": 0, "mp": 1, "folded_edp": 2, "folded_ep": 1}
    assert mesh.coordinates(13) == place | {"cp": 0, "cp_gather": 0, "cp_ulysses": 0, "dp_cp": 2}
    groups = {axis: mesh.group(axis, 13) for axis in ("pp", "dp", "edp", "ep", "mp")}
    assert groups == {"pp": (5, 13), "dp": (9, 11, 13, 15), "edp": (9, 13), "ep": (13, 15), "mp": (12, 13)}
    assert [mesh.local_slice(axis, 16, 13) for axis in ("tokens", "sp_tokens", "hidden")] == [
        slice(8, 12),
        slice(10, 12),
        slice(0, 16),
    ]
    assert sum(map(mesh.loss_share, range(mesh.size))) == 1


def test_cp_lies_between_dp_and_mp_and_gathers_keys_where_heads_run_out():
    mesh = Mesh(dp=2, cp=4, mp=2).for_heads(kv_heads=4)
    groups = {axis: mesh.group(axis, 11) for axis in ("dp", "cp", "cp_ulysses", "cp_gather")}
    assert groups == {"dp": (3, 11), "cp": (9, 11, 13, 15), "cp_ulysses": (9, 11), "cp_gather": (11, 15)}
    assert mesh.group("dp_cp", 11) == tuple(range(1, 16, 2))


def test_an_unknown_axis_is_an_error():
    with pytest.raises(KeyError, match="'head' is no logical axis"):
        Mesh().shards("head")


@pytest.mark.parametrize(
    ("layers", "mesh", "counts"),
    [(32, Mesh(pp=3), [11, 11, 10]), (42, Mesh(pp=4), [10, 11, 11, 10]), (5, Mesh(pp=2, stage_layers=(1, 4)), [1, 4])],
)
def test_stages_share_the_layers(layers, mesh, counts):
    stages = [chunk.layers for chunk in mesh.chunks(layers)]
    assert [len(stage) for stage in stages] == counts
    assert [layer for stage in stages for layer in stage] == list(range(layers))


@pytest.mark.parametrize(
    ("layers", "mesh", "counts"),
    [
        (5, Mesh(pp=2, interleave=2), [2, 1, 1, 1]),
        (10, Mesh(pp=3, interleave=2), [2, 2, 2, 1, 2, 1]),
        (7, Mesh(pp=2, interleave=2, stage_layers=(1, 3, 2, 1)), [1, 3, 2, 1]),
    ],
)
def test_interleaved_chunks_go_round_the_stages(layers, mesh, counts):
    chunks = mesh.chunks(layers)
    assert [len(chunk.layers) for chunk in chunks] == counts
    assert [(chunk.segment, chunk.stage) for chunk in chunks] == [divmod(n, mesh.pp) for n in range(len(counts))]
    assert [layer for chunk in chunks for layer in chunk.layers] == list(range(layers))
