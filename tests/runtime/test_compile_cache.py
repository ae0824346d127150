import os
import shutil
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from mindllm.errors import UserError
from mindllm.rehearsal.compiler import on_simulated_ranks
from mindllm.rehearsal.graph import from_mindir
from mindllm.runtime import compilation as caching
from mindllm.runtime._mindspore import compiled_graph
from mindllm.runtime.world import World
from mindllm.training.engine import TrainEngine
from tests.jobs import toy

LOADED = "Use the compilation cache"  # as MindSpore itself reports it


def test_a_restart_uses_the_cache_and_a_changed_setting_takes_effect(cli, tiny_recipe, read_metrics, tmp_path):
    def train(*overrides):
        shutil.rmtree(tmp_path / "run" / "checkpoints", ignore_errors=True)
        settings = (f"output_dir={tmp_path}/run", f"ascend.compile_cache={tmp_path}/cache", "train.steps=3", *overrides)
        program = ("-c", "from mindllm.cli import main; raise SystemExit(main())")  # there is no entry script to watch
        done = cli("train", "--config", tiny_recipe, *settings, program=program, env=os.environ | {"GLOG_v": "2"})
        records = read_metrics(tmp_path / "run")
        return done.stderr.count(LOADED), [record["loss"] for record in records] + [records[-1]["eval_loss"]]

    loaded, losses = train()
    assert not loaded
    assert train() == (1, losses)  # the evaluation's graph is compiled anew
    loaded, decayed = train("optimizer.betas=[0.1, 0.2]", "optimizer.weight_decay=10")  # no shape changes
    assert not loaded and decayed[0] == losses[0] and abs(decayed[-1] - losses[-1]) > 1e-3


def compile_rank(config, arch, world):
    engine = TrainEngine(config, arch, world)
    with (
        mock.patch.object(World, "sum", lambda _, value: value * world.size),
        caching.compile_cache(config, arch, world),
    ):
        engine.compile_step()
    graphs = (from_mindir(compiled_graph(cell)) for cell in (engine.cell, *engine.evaluator.cells()))
    operators = [Counter((node.operator, graph.types[node.name]) for node in graph.nodes()) for graph in graphs]
    return operators, {name: parameter.shape for name, parameter in engine.parameters.items()}


@pytest.mark.ci
def test_a_partitioned_step_comes_back_with_the_same_operators_and_slices(tmp_path):
    layout = "parallel.dp=2 parallel.mp=2 parallel.shard_optimizer=true train.precision=bf16"
    config, arch = toy(layout, f"ascend.compile_cache={tmp_path}")
    compiled = on_simulated_ranks(config, [3], partial(compile_rank, config, arch))
    (graph,) = tmp_path.rglob("*.mindir")
    written = graph.stat().st_mtime_ns
    assert on_simulated_ranks(config, [3], partial(compile_rank, config, arch)) == compiled
    assert graph.stat().st_mtime_ns == written


def test_the_key_follows_all_that_decides_the_graph(monkeypatch, tmp_path):
    (config, arch), source = toy(), tmp_path / "layers.py"
    monkeypatch.setattr(caching, "_PACKAGE", tmp_path)
    source.write_text("scale = 1")
    keys = [
        caching.cache_key(config, arch, World()),
        caching.cache_key(toy("optimizer.eps=1e-4")[0], arch, World()),
        caching.cache_key(config, replace(arch, rope_theta=5e5), World()),
        caching.cache_key(config, arch, World(rank=1)),
    ]
    assert caching.cache_key(*toy(), World()) == keys[0]
    source.write_text("scale = 2")
    keys.append(caching.cache_key(config, arch, World()))
    monkeypatch.setattr("importlib.metadata.version", lambda _: "3.0")
    keys.append(caching.cache_key(config, arch, World()))
    assert len(set(keys)) == len(keys)


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Stands in for a compile in a new process. It gives whether it found the graph of an earlier one."""

    def compile_once(folder=tmp_path, then=lambda: None):
        monkeypatch.setattr(caching, "_used", False)
        with caching.compile_cache(*toy(f"ascend.compile_cache={folder}"), World()):
            graph = Path(os.environ["MS_COMPILER_CACHE_PATH"], "graph")
            found = graph.exists()
            graph.touch()
            then()
        return found

    return compile_once


def test_what_an_interrupted_compile_left_is_not_used(start):
    with pytest.raises(KeyboardInterrupt):
        start(then=mock.Mock(side_effect=KeyboardInterrupt))
    assert [start(), start()] == [False, True]


def test_a_rank_compiles_again_if_another_has_to(start, monkeypatch):
    start()
    monkeypatch.setattr(World, "sum", lambda world, _: world.size - 1)
    assert not start()


def test_a_second_run_in_a_process_goes_without(start, tmp_path, caplog):
    start()
    with caching.compile_cache(*toy(f"ascend.compile_cache={tmp_path}", "seed=1"), World()):
        assert "MS_COMPILER_CACHE_ENABLE" not in os.environ
    assert "only the first run" in caplog.text


def test_a_folder_that_cannot_be_written_is_refused(start, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"ascend\.compile_cache: cannot write in .*file"):
        start(tmp_path / "file")
    with pytest.raises(UserError, match="name a folder on a disk"):
        start("obs://bucket/cache")
