"""What cells are built from, and all that they know of parallelism.

A cell names the logical axes of its operands, and the context decides what that takes. This one is for a single
device, where it takes nothing. `PartitionerContext` hands the names to MindSpore's partitioner, and its cells see whole
tensors. A context of explicit collectives would show them one rank's shards. So that a cell runs under any of these:

- it asks `size` for each length on a sharded axis, and `constant` for each constant that has one;
- it states each change of layout with `move`, and each operator that removes a sharded axis with `reduce`;
- its `bprop` sees one rank's shards and holds no collective: the gradient of a replicated tensor is a partial sum.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.ops import Primitive

from mindllm.runtime._mindspore import empty_parameter
from mindllm.runtime.broadcasting import BROADCASTING, TileWithBprop, recomputed_tile, tiled
from mindllm.runtime.gradients import SummedGradients
from mindllm.spec.decoder import DecoderSpec
from mindllm.spec.execution import Execution
from mindllm.spec.params import WEIGHTS, ParamSpec, TensorSource
from mindllm.spec.placement import TIED_REPLICA, PlacedParam, Shard, placed_params, shards

Operator = Callable[..., Any]

_DTYPES = {"fp32": ms.float32, "fp16": ms.float16, "bf16": ms.bfloat16}


def _identity(x: Tensor) -> Tensor:
    return x


def _as_row(x: Tensor) -> Tensor:
    return ops.reshape(x, (1, -1))


@dataclass(frozen=True, kw_only=True)
class BuildContext(Execution):
    rank: int = 0  # in the mesh
    workers: int = 1  # copies of the mesh that sum their gradients: on CPU, each process is a mesh of one
    seed: int = 0
    mode: Literal["train", "score", "decode"] = "train"
    cache_length: int = 0  # in decoding, the positions of a sequence whose keys and values are kept
    segment: int | None = None  # the only one of the pipeline's segments that a forward graph holds
    recomputes: bool = False
    parameters: Mapping[str, Parameter] = field(default_factory=dict, repr=False)

    @property
    def dtype(self) -> ms.Type:
        return _DTYPES[self.precision]

    @property
    def global_micro_batch_size(self) -> int:
        return self.micro_batch_size * self.mesh.shards("batch")

    @property
    def batch_size(self) -> int:
        return self.size("batch", self.global_micro_batch_size)

    @property
    def tokens(self) -> int:
        return self.size("tokens", self.global_micro_batch_size * self.seq_length)

    @property
    def cp_rows(self) -> tuple[int, int]:
        """The tokens as "cp_batch seq": each row in a piece for each context-parallel rank."""
        return self.size("cp_batch", self.global_micro_batch_size * self.mesh.cp), self.seq_length // self.mesh.cp

    @classmethod
    def of(cls, spec: DecoderSpec, run: Execution, **fields: Any) -> "BuildContext":
        """With the model's parameters."""
        ctx = cls(**vars(run), **fields)
        return ctx.with_parameters(placed_params(spec, ctx.mesh).values())

    def weights(self, spec: DecoderSpec, source: TensorSource) -> Iterator[tuple[str, np.ndarray]]:
        """This rank's, one at a time, so that the host never holds the model."""
        held = shards(spec, self.mesh, self.rank)
        return ((shard.param.name, shard.read(source, WEIGHTS)) for shard in held)

    def with_parameters(self, params: Iterable[ParamSpec]) -> "BuildContext":
        """With these too, which have no memory until they are assigned."""
        parameters = dict(self.parameters)
        for param in params:
            shape = tuple(map(self.size, param.axes, param.shape))
            dtype = ms.float32 if isinstance(param, PlacedParam) and param.is_buffer else self.dtype
            parameter = parameters[param.name] = empty_parameter(param.name, shape, dtype)
            if isinstance(param, PlacedParam):
                parameter.requires_grad, parameter.parallel_optimizer = param.trained, param.optimizer_shards > 1
        return replace(self, parameters=parameters)

    def for_inference(self, mode: Literal["score", "decode"] = "score") -> "BuildContext":
        """The same parameters with no dropout, recomputation or gradients, and one micro-batch a stage."""
        no_gradients: dict[str, Any] = {"has_accumulators": False, "shard_accumulators": False, "recompute": "none"}
        return replace(self, mode=mode, micro_batches=self.mesh.pp, **no_gradients)

    def on_last_stage(self) -> "BuildContext":
        """For layers after the last block. Under a pipeline, they use that stage's replica of the embedding."""
        replicas = {name: self.parameters.get(TIED_REPLICA + name, own) for name, own in self.parameters.items()}
        return replace(self, parameters=replicas)

    def recomputed(self, under: str) -> "BuildContext":
        """For layers that run again in the backward pass if `recompute` is `under`."""
        return replace(self, recomputes=self.recomputes or self.recompute == under)

    # What a kind of parallelism overrides.

    def size(self, axis: str, length: int) -> int:
        """The length that a cell sees of a logical axis, given its whole length."""
        return length

    def constant(self, values: np.ndarray, axes: str) -> Tensor:
        return Tensor(values)

    def op(self, operator: Primitive, signature: str | None = None) -> Operator:
        """An operator that needs nothing of other ranks, with its operands' axes: "tokens hidden, mlp hidden".

        The output may follow a "->". An empty operand, as in "tokens 1, ", is a scalar. Casts and reshapes need none.
        """
        if self.recomputes:
            operator.recompute()
        if self.kernels.tiled_operands and self.mode != "decode" and isinstance(operator, BROADCASTING):
            return tiled(operator, recomputed_tile() if self.recomputes else TileWithBprop())
        return operator

    def reduce(self, operator: Primitive, signature: str) -> Operator:
        """A product, sum, maximum or look-up that removes a sharded axis: "tokens vocab -> tokens 1"."""
        return self.op(operator, signature)

    def move(self, signature: str) -> Operator:
        """A change of layout, like DTensor's `redistribute`: "sp_tokens hidden -> tokens hidden" is an all-gather."""
        return _identity

    def local_map(self, cell: nn.Cell, signature: str, shape: tuple[int, ...], dtype: ms.Type) -> Operator:
        """A cell that sees one rank's shards, and makes its own collectives. `shape` is its whole result's."""
        return cell

    def global_batch_view(self) -> Operator:
        """What makes a rank's own input, as [1, N], its shard of the batch."""
        return _identity

    def own_share(self, hidden: int) -> Operator:
        """The other way: from the hidden states to this rank's own, as [1, N]."""
        return _as_row

    def reuse(self, axes: str) -> Operator:
        """Wraps a tied embedding for each matmul after its first, so that none of its gradients is lost."""
        return _identity

    def assign_stage(self, cell: nn.Cell, stage: int) -> None:
        """Under a pipeline, every operator must lie in a cell that has a stage."""

    def staged_together(self, layers: range) -> list[range]:
        """A chunk's layers, by the cell that holds them."""
        return [layers]

    def shareable(self, cell: nn.Cell) -> nn.Cell:
        """Marks a small cell of the last stage that may be compiled once for all micro-batches."""
        return cell

    def over_micro_batches(self, model: nn.Cell) -> nn.Cell:
        """A cell that takes all micro-batches at once, and gives the sum of their results."""
        return model

    def gradients(self, model: nn.Cell, shards: list[Shard]) -> nn.Cell:
        """A cell: (grad_output, *inputs) -> (metrics, the shards' gradients), summed over micro-batches."""
        weights = ms.ParameterTuple(self.parameters[shard.param.name] for shard in shards)
        return SummedGradients(model, weights, self.micro_batches, self.workers)
