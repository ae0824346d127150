"""Fails by name when a release of MindSpore moves something that `mindllm.runtime._mindspore` relies on."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import mindllm

PRIVATE = {
    "mindllm.runtime._mindspore:_graph_api._cell_graph_executor._get_func_graph_proto": "incremental",
    "mindllm.runtime._mindspore:_graph_api._cell_graph_executor.init_dataset": "input_indexs",
    "mindllm.runtime._mindspore:_graph_api.entry_script_path": None,
    "mindspore.train.mind_ir_pb2:ModelProto": None,
    "mindspore.communication:GlobalComm.CHECK_ENVS": None,
    "mindspore.dataset:GeneratorDataset.device_que": None,
    "mindspore.profiler:_ExperimentalConfig": "profiler_level",
    "mindspore.ops.auto_generate:LayerNormV3": None,
    "mindspore.ops.auto_generate:SplitWithSize": None,
    "mindspore.ops.auto_generate:InplaceScatterAdd": None,
    "mindspore.ops.auto_generate:TensorScatterElements": "reduce",
    "mindspore.ops.functional:switch": None,
    "mindspore.hal:get_device_name": "device_id",
    "mindspore._c_expression:ParamInfo.clone": None,
    "mindllm.runtime._mindspore": None,  # it names its operators as it is imported
}


@pytest.mark.parametrize(("name", "argument"), PRIVATE.items())
def test_it_is_still_there(name, argument):
    found = pkgutil.resolve_name(name)
    assert argument is None or argument in inspect.signature(found).parameters


def test_no_other_module_reaches_inside_mindspore():
    private = re.compile(
        r"\b(mindspore|ms)(\.\w+)*\.(_[a-z]|auto_generate|operations|graph\b)|from mindspore\S* import .*\b_"
    )
    sources = [path for path in Path(mindllm.__file__).parent.rglob("*.py") if path.name != "_mindspore.py"]
    sources.remove(Path(mindllm.__file__).parent / "virtual/libraries.py")  # tests/virtual/test_card.py holds it
    assert [path.name for path in sources if private.search(path.read_text())] == []


def test_only_the_runtime_knows_the_partitioner():
    names = r"\.shard\(|\bLayout\b|\bPipeline\b|auto_parallel|lazy_inline|pipeline_stage"
    sources = {path: path.read_text() for path in Path(mindllm.__file__).parent.rglob("*.py")}
    users = {path: text for path, text in sources.items() if re.search(r"(import|from) mindspore", text)}
    assert {path.parent.name for path, text in users.items() if re.search(names, text)} == {"runtime"}


def test_a_morph_still_keeps_its_function_where_we_put_ours():
    source = inspect.getsource(pkgutil.resolve_name("mindspore.ops:Morph"))
    assert "self.__morph_fn__ = fn" in source or "add_prim_attr('__metamorphosis__', fn)" in source
