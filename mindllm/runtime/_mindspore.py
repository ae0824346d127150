"""Everything that mindllm takes from MindSpore's private API. A test fails by name when a release moves one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore.common.initializer import initializer
from mindspore.ops import auto_generate
from mindspore.ops.operations import math_ops, nn_ops

from mindllm import host

try:
    from mindspore.graph import api as _graph_api
except ImportError:  # before MindSpore 2.9
    from mindspore.common import api as _graph_api

AdamW = auto_generate.AdamW
FlashAttentionScore = nn_ops.FlashAttentionScore
GroupedMatmul = auto_generate.GroupedMatmul
IncreFlashAttention = auto_generate.IncreFlashAttention
InplaceCopy = auto_generate.InplaceCopy
InplaceZero = auto_generate.InplaceZero
MoeTokenPermute = auto_generate.MoeTokenPermute
MoeTokenPermuteGrad = auto_generate.MoeTokenPermuteGrad
MoeTokenUnpermute = auto_generate.InnerMoeTokenUnpermute
MoeTokenUnpermuteGrad = auto_generate.MoeTokenUnpermuteGrad
Muls = auto_generate.Muls
PromptFlashAttention = auto_generate.PromptFlashAttention
RmsNorm = auto_generate.RmsNorm
RotaryPositionEmbedding = auto_generate.RotaryPositionEmbedding
SiLU = auto_generate.SiLU
SumExt = auto_generate.SumExt
Swiglu = auto_generate.Swiglu
SwigluGrad = auto_generate.SwigluGrad
TransposeView = auto_generate.TransposeExtView
TupleGetItem = ms.ops.functional.tuple_getitem
VectorNorm = auto_generate.LinalgVectorNorm
ZerosLike = auto_generate.ZerosLikeExt  # `ops.zeros_like` would be folded into a constant of the full size
ClearFloatStatus = math_ops.NPUClearFloatStatusV2
GetFloatStatus = math_ops.NPUGetFloatStatusV2


def scatter_add() -> Callable[[ms.Tensor, ms.Tensor, ms.Tensor], ms.Tensor]:
    """(x, indices, values) along the second axis. On a card it writes into `x`, which nothing may read later."""
    if ms.get_context("device_target") != "Ascend":
        return auto_generate.TensorScatterElements(1, "add")
    kernel = auto_generate.InplaceScatterAdd()
    return lambda x, indices, values: kernel(x, 1, indices, values)


def split_with_sizes() -> Any:
    """(x, sizes, axis). A CPU has the kernel from MindSpore 2.8 on."""
    has_kernel = ms.get_context("device_target") == "Ascend" or host.has_mindspore(">=2.8")
    return auto_generate.SplitWithSize() if has_kernel else _Slices()


class _Slices(nn.Cell):
    def __init__(self) -> None:
        super().__init__(auto_prefix=False)
        self.slice = ms.ops.StridedSlice()

    def recompute(self) -> None:
        self.slice.recompute()

    def construct(self, x: ms.Tensor, sizes: tuple[int, ...], axis: int) -> tuple[ms.Tensor, ...]:
        parts: tuple[ms.Tensor, ...] = ()
        start, before = 0, x.shape[:axis]
        for size in sizes:
            parts += (self.slice(x, (*(0,) * axis, start), (*before, start + size), (1,) * (axis + 1)),)
            start += size
        return parts


def switch() -> Callable[[ms.Tensor, Callable, Callable], Callable]:
    """(condition, if_true, if_false) gives one of the two functions. MindSpore has the operator only in graphs."""
    if ms.get_context("mode") == ms.GRAPH_MODE:
        return ms.ops.functional.switch
    return lambda condition, if_true, if_false: if_true if condition else if_false


def morph(function: Callable[..., ms.Tensor], shape: Sequence[int], dtype: ms.Type) -> ms.ops.Primitive:
    """One operator in place of a function, whose result over all ranks has this shape and type."""
    # The constructor would parse these three, which fails for a lambda and, now and then, for a closure.
    operator = ms.ops.Morph(None, None, None)
    operator.__morph_fn__ = function
    if operator.attrs["__metamorphosis__"] is None:  # MindSpore 2.7.0 keeps the function there
        operator.add_prim_attr("__metamorphosis__", function)
    operator.infer_shape, operator.infer_dtype = (lambda *_: list(shape)), (lambda *_: dtype)
    for effect in ("side_effect_mem", "side_effect_io"):  # with these, a pipeline's evaluation does not compile
        operator.add_prim_attr(effect, False)
    return operator


def layer_norm(eps: float) -> ms.ops.Primitive:
    """Over the second axis. On a card, the gradient of `ops.LayerNorm` is never told `eps`; this one needs none."""
    return (auto_generate.LayerNormV3 if ms.get_context("device_target") == "Ascend" else ms.ops.LayerNorm)(1, 1, eps)


def empty_parameter(
    name: str, shape: Sequence[int], dtype: ms.Type, follows: ms.Parameter | None = None
) -> ms.Parameter:
    """A parameter with no memory yet. The partitioner splits it as it does the parameter that it `follows`."""
    with nn.no_init_parameters():
        parameter = ms.Parameter(initializer("zeros", tuple(shape), dtype), name=name)
    if follows is not None:
        parameter.param_info = follows.param_info.clone()
        parameter.param_info.obj = parameter
        follows.param_info.cloned_obj = [*getattr(follows.param_info, "cloned_obj", ()), parameter]
        parameter.name = name
    return parameter


class AccumulatingOnce(nn.Cell):
    """One micro-batch, whose gradients go through the accumulators.

    The partitioner uses those only where it finds the marks of two micro-batches. The second here is a zero.
    """

    def __init__(self, network: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.network = network
        self.first, self.second = (ms.ops.StridedSlice().add_prim_attr("grad_accu_num", 2) for _ in range(2))
        self.add = ms.ops.Add().add_prim_attr("forward_end", 1)

    def construct(self, ids: ms.Tensor, *others: ms.Tensor) -> ms.Tensor:
        loss = self.network(self.first(ids, (0, 0), ids.shape, (1, 1)), *others)
        second = self.second(ms.ops.reshape(ids, (-1, 1)), (ids.size // 2, 0), (ids.size // 2 + 1, 1), (1, 1))
        return self.add(loss, ms.ops.cast(ms.ops.reshape(second, ()) < 0, ms.float32))


def start_simulated_communication() -> None:
    from mindspore.communication import GlobalComm, init

    GlobalComm.CHECK_ENVS = False
    init()


def compiled_graph(cell: nn.Cell) -> Any:
    """The cell's compiled graph as a MindIR message, without the parameters' values."""
    from mindspore.train.mind_ir_pb2 import ModelProto

    executor = _graph_api._cell_graph_executor
    # MindSpore 2.7 does not keep the name that it compiled under.
    phase = getattr(cell, "compile_phase", None) or f"{cell.phase}.{cell.create_time}.{id(cell)}.{cell.arguments_key}"
    data = executor._get_func_graph_proto(cell, phase, "mind_ir", incremental=True)
    return ModelProto.FromString(data)


def run_ahead(cell: nn.Cell) -> None:
    """Lets a call return while the card still works. MindSpore allows that to graphs with this word in their phase."""
    cell.phase += "_prefill"


def communication_profile() -> Any:
    return ms.profiler._ExperimentalConfig(profiler_level=ms.profiler.ProfilerLevel.Level1)


def ignore_entry_script() -> None:
    """The compile cache reads the entry script to see if it has changed, and fails under `python -c`."""
    _graph_api.entry_script_path = __file__


def soc_name() -> str:
    return str(ms.hal.get_device_name(ms.get_context("device_id")))


def card_memory() -> tuple[int, int]:
    """The bytes that are free, and all that the runtime offers. MindSpore's pool counts as taken."""
    card = ms.hal.get_device_properties(ms.get_context("device_id"))
    return card.free_memory, card.total_memory


def open_queue(
    name: str, source: Callable[[], Iterator[tuple[np.ndarray, ...]]], columns: dict[str, np.ndarray]
) -> Any:
    """Makes the card's data queue, and a sender of `source` to it. `columns` gives names, shapes and types."""
    dataset = ms.dataset.GeneratorDataset(source, list(columns), shuffle=False, python_multiprocessing=False)
    sender = dataset.device_que(send_epoch_end=False, queue_name=name)
    types, shapes = [ms.Tensor(array).dtype for array in columns.values()], [array.shape for array in columns.values()]
    _graph_api._cell_graph_executor.init_dataset(name, 1, 1, types, shapes, dataset.input_indexs, phase="dataset")
    return sender
