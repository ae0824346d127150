"""MindSpore's semi-auto partitioner: a compiler pass that, like GSPMD, shards a graph and adds its collectives.

It takes a "strategy" for each operator: the number of shards on each axis of each operand.
"""

from dataclasses import dataclass
from itertools import pairwise

import mindspore as ms
import numpy as np
from mindspore import Layout, Tensor, nn, ops
from mindspore.ops import Primitive

from mindllm.mesh import Mesh
from mindllm.runtime._mindspore import AccumulatingOnce, Muls, morph
from mindllm.runtime.context import BuildContext, Operator
from mindllm.runtime.gradients import PartitionedGradients
from mindllm.runtime.overlap import overlap_backward_pass
from mindllm.spec.placement import Shard

Operands = list[tuple[str, ...]]


def configure_partitioner(mesh: Mesh, rank: int, shard_accumulators: bool) -> None:
    ms.set_auto_parallel_context(
        parallel_mode="semi_auto_parallel",
        device_num=mesh.size,
        global_rank=rank,
        gradients_mean=False,  # the loss weights already sum to 1 over the global batch
        dataset_strategy="full_batch",  # in name only: a rank is fed just its own share; see `GlobalBatchView`
        enable_alltoall=mesh.ep * mesh.cp > 1,
        pipeline_stages=mesh.pp,
        pipeline_result_broadcast=mesh.interleave > 1,  # takes a forward graph's result back to the first stage
        enable_parallel_optimizer=mesh.shards_optimizer,
    )
    _interleave(mesh.interleave > 1)
    _shard_accumulators(shard_accumulators)


def is_split_by_others() -> bool:
    """Whether the program around us has asked MindSpore to split its graphs."""
    return ms.get_auto_parallel_context("parallel_mode") not in ("stand_alone", "data_parallel")


def _interleave(enabled: bool) -> None:
    ms.set_auto_parallel_context(pipeline_config={"pipeline_scheduler": "1f1b", "pipeline_interleave": enabled})


def _shard_accumulators(enabled: bool) -> None:
    # With no threshold, each parameter says for itself whether the optimizer cuts it.
    settings = {"parallel_optimizer_threshold": 0, "gradient_accumulation_shard": enabled}
    ms.set_auto_parallel_context(parallel_optimizer_config=settings)


@dataclass(frozen=True, kw_only=True)
class PartitionerContext(BuildContext):
    """Cells see whole tensors. The partitioner finds each move and reduction from the operators' strategies."""

    def op(self, operator: Primitive, signature: str | None = None) -> Operator:
        if signature:
            _shard(operator, signature, self.mesh)
        if self.recomputes and self.recompute == "full":  # so that the gathered hidden states are not saved either
            operator.add_prim_attr("recompute_comm_op", True)
        return super().op(operator, signature)

    def local_map(self, cell: nn.Cell, signature: str, shape: tuple[int, ...], dtype: ms.Type) -> Operator:
        *inputs, output = _on_one_grid(_operands(signature.replace("->", ",")), self.mesh)
        operator = morph(cell.construct, shape, dtype).add_prim_attr("self_define_shard", True)
        operator.shard(tuple(inputs), (output,))
        return _LocalMap(cell, operator)

    def global_batch_view(self) -> Operator:
        ranks = self.mesh.shards("batch")
        return GlobalBatchView(self, ranks) if ranks > 1 else super().global_batch_view()

    def own_share(self, hidden: int) -> Operator:
        """The partitioner takes the result for replicated, as it does a rank's own inputs, and so gathers no more."""
        shape = (1, self.micro_batch_size * self.seq_length * hidden)
        return self.local_map(_AsRow(), "batch_tokens hidden -> 1 rank_tokens", shape, self.dtype)

    def reuse(self, axes: str) -> Operator:
        """In accumulating, MindSpore merges two products' gradients for one weight, and loses any other term."""
        return _Copy(self, axes)

    def assign_stage(self, cell: nn.Cell, stage: int) -> None:
        if self.mesh.pp > 1:
            for member in cell if isinstance(cell, nn.CellList) else [cell]:
                member.pipeline_stage = stage

    def staged_together(self, layers: range) -> list[range]:
        """A pipeline must share the whole decoder, but the walk that `_shares_a_small_cell` avoids also ends with a
        cell that has a stage. So each layer gets one.
        """
        if self.shard_accumulators and self.mesh.pp > 1:
            return [range(layer, layer + 1) for layer in layers]
        return super().staged_together(layers)

    def shareable(self, cell: nn.Cell) -> nn.Cell:
        return _CompiledOnce(cell) if self._shares_a_small_cell else cell

    def over_micro_batches(self, model: nn.Cell) -> nn.Cell:
        if self.mode != "train":  # or the partitioner would look again for the training step's accumulation
            ms.set_auto_parallel_context(grad_accumulation_step=1)
            _interleave(False)
            _shard_accumulators(False)
        if self.micro_batches == 1:
            return AccumulatingOnce(_CompiledOnce(model)) if self.has_accumulators else model
        wrapper = ms.parallel.nn.Pipeline if self.mesh.pp > 1 else ms.parallel.nn.GradAccumulation
        return wrapper(model if self._shares_a_small_cell else _CompiledOnce(model), self.micro_batches)

    def gradients(self, model: nn.Cell, shards: list[Shard]) -> nn.Cell:
        overlap_backward_pass(self, any(len(shard.embedding_group) > 1 for shard in shards))
        weights = ms.ParameterTuple(weight for weight in self.parameters.values() if weight.requires_grad)
        is_sharded = self.mesh.shards_optimizer
        return PartitionedGradients(self.over_micro_batches(model), weights, shards, self.has_accumulators, is_sharded)

    @property
    def _shares_a_small_cell(self) -> bool:
        """Sharded accumulators need some shared cell. But from each weight inside one, the partitioner walks every
        path to that cell's end, which for a whole decoder takes time and memory exponential in its depth.
        """
        return self.shard_accumulators and self.mesh.pp == 1


class GlobalBatchView(nn.Cell):
    """Makes a rank's own input its shard of a tensor that spans the data-parallel ranks, with no communication.

    The partitioner cuts micro-batches only from inputs that it takes for replicated, and would gather sharded ones. So
    each rank passes its own share as such an input, and here that is broadcast along an axis of one entry a rank.
    """

    def __init__(self, ctx: BuildContext, ranks: int) -> None:
        super().__init__(auto_prefix=False)
        self.ranks, self.add = ranks, ctx.op(ops.Add(), "1 rank_tokens, batch 1")

    def construct(self, own: Tensor) -> Tensor:
        return self.add(own, _zeros(self.ranks, own.dtype))


@ops.constexpr
def _zeros(rows: int, dtype: ms.Type) -> Tensor:
    return Tensor(np.zeros((rows, 1)), dtype)


class _AsRow(nn.Cell):
    def construct(self, x: Tensor) -> Tensor:
        return ops.reshape(x, (1, -1))


class _LocalMap(nn.Cell):
    """The partitioner takes a `Morph` for one operator, and puts the cell in its place afterwards."""

    def __init__(self, cell: nn.Cell, operator: Primitive) -> None:
        super().__init__(auto_prefix=False)
        self.cell, self.morph = cell, operator

    def construct(self, *operands: Tensor) -> Tensor:
        return self.morph(*operands)


def _on_one_grid(operands: Operands, mesh: Mesh) -> tuple[Layout, ...]:
    """An operator's layouts must share a grid, so the stage is cut at every stride where some axis starts or ends."""
    first = {axis: mesh.stride(split[-1]) for axes in operands for axis in axes if (split := mesh.mesh_axes(axis))}
    spans = {axis: range(stride, stride * mesh.shards(axis)) for axis, stride in first.items()}
    cuts = sorted({1, mesh.stage_size, *(end for span in spans.values() if span for end in (span.start, span.stop))})
    sizes = {stride: end // stride for stride, end in reversed(list(pairwise(cuts)))} or {1: 1}
    grid = Layout(tuple(sizes.values()), tuple(f"stride_{stride}" for stride in sizes))

    def over(axis: str) -> tuple[str, ...] | str:
        return _over(tuple(f"stride_{stride}" for stride in sizes if stride in spans.get(axis, ())))

    return tuple(grid(*map(over, axes)) for axes in operands)


class _Copy(nn.Cell):
    def __init__(self, ctx: BuildContext, axes: str) -> None:
        super().__init__(auto_prefix=False)
        self.scale = ctx.op(Muls(), axes)

    def construct(self, x: Tensor) -> Tensor:
        return self.scale(x, 1.0)


class _CompiledOnce(nn.Cell):
    """A cell that the partitioner compiles once for all micro-batches."""

    @ms.lazy_inline
    def __init__(self, network: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.network = network

    def construct(self, *inputs: Tensor) -> Tensor:
        return self.network(*inputs)


def _operands(signature: str) -> Operands:
    return [tuple(operand.split()) for operand in signature.split(",")]


def _shard(operator: Primitive, signature: str, mesh: Mesh) -> None:
    """After a "=>" in place of "->", each rank runs the operator on its shards, whatever the partitioner allows."""
    inputs, _, output = signature.replace("=>", "->").partition("->")
    sides = [_operands(side) for side in (inputs, output) if side]
    if "=>" not in signature and _counts_suffice(sides[0], mesh):
        # The output follows from the inputs, except `sp_tokens`: an all-reduce or a reduce-scatter can make that.
        is_chosen = "sp_tokens" in output.split() and mesh.mp > 1
        operator.shard(*(_counts(side, mesh) for side in sides[: 1 + is_chosen]))
        return
    if output:  # few operators can infer an output's layout, so this one is taken at its word
        operator.add_prim_attr("self_define_shard", True)
    operator.shard(*(_layouts(side, mesh) for side in sides))


def _counts_suffice(operands: Operands, mesh: Mesh) -> bool:
    """Given counts alone, the partitioner deals the splits out in the mesh's order, and the replicas last."""
    if mesh.cp_gather > 1 and any("cp_gather" in mesh.mesh_axes(axis) for axes in operands for axis in axes):
        return False  # Flash attention takes more shards of queries than of keys only from a `Layout`.
    order, splits = list(_grid(mesh)), [_grid_axes(axis, mesh) for axes in operands for axis in axes]
    used = sorted({name for split in splits for name in split} | ({"dp"} if mesh.dp == 1 else set()), key=order.index)
    return used == order[: len(used)] and all(list(split) == sorted(split, key=order.index) for split in splits)


def _grid(mesh: Mesh) -> dict[str, int]:
    """dp is always there: flash attention takes the first axis that splits its tokens for that of whole rows."""
    return {"dp": mesh.dp} | {name: n for name in ("cp_gather", "cp_ulysses", "mp") if (n := getattr(mesh, name)) > 1}


def _grid_axes(logical_axis: str, mesh: Mesh) -> tuple[str, ...]:
    parts = {"cp": ("cp_gather", "cp_ulysses"), "edp": ("dp",), "ep": ("dp",)}
    split = (name for name in mesh.mesh_axes(logical_axis) if name == "dp" or getattr(mesh, name) > 1)
    return tuple(part for name in split for part in parts.get(name, (name,)) if part in _grid(mesh))


def _counts(operands: Operands, mesh: Mesh) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(map(mesh.shards, axes)) for axes in operands)


def _layouts(operands: Operands, mesh: Mesh) -> tuple[Layout, ...]:
    sizes = _grid(mesh)
    layout = Layout(tuple(sizes.values()), tuple(sizes))
    return tuple(layout(*(_over(_grid_axes(axis, mesh)) for axis in axes)) for axes in operands)


def _over(names: tuple[str, ...]) -> tuple[str, ...] | str:
    """As a `Layout` takes the axes that split one of a tensor's."""
    return names if len(names) > 1 else (*names, "None")[0]
