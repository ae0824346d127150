"""The two sources of a step's summed gradients.

Each takes `scale`, the grad_output of the metrics (loss scale included), and gives the metrics and the gradients.
Those may be the accumulators themselves, so the step calls `clear` once it has used them.
"""

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from mindllm.runtime._mindspore import InplaceZero, TupleGetItem, ZerosLike, empty_parameter
from mindllm.runtime.groups import collective
from mindllm.spec.params import ACCUMULATOR
from mindllm.spec.placement import Shard

Gradients = tuple[Tensor, ...]


def _accumulators(weights: ParameterTuple) -> ParameterTuple:
    return ParameterTuple(empty_parameter(f"{ACCUMULATOR}.{w.name}", w.shape, ms.float32, follows=w) for w in weights)


def _to_fp32(gradient: Tensor) -> Tensor:
    return ops.cast(gradient, ms.float32)


class PartitionedGradients(nn.Cell):
    """The partitioner sums over micro-batches, ranks and stages."""

    def __init__(
        self, network: nn.Cell, weights: ParameterTuple, shards: list[Shard], has_accumulators: bool, is_sharded: bool
    ) -> None:
        """It takes the trained `weights` of every stage, and then removes those that are not among the `shards`."""
        super().__init__(auto_prefix=False)
        self.network, self.weights = network, weights
        self.network.set_grad()
        self.accumulators = _accumulators(weights if has_accumulators else ParameterTuple([]))
        names = [weight.name for weight in weights]
        alone = {shard.param.name for shard in shards if shard.replicas == shard.param.optimizer_shards == 1}
        self.gives_sums = tuple(is_sharded and name not in alone for name in names)
        self.own = tuple(names.index(shard.param.name) for shard in shards)
        self.tied = tuple(index for index, shard in enumerate(shards) if len(shard.embedding_group) > 1)
        if self.tied:
            self.sum_tied = collective(ops.AllReduce, "embedding", tuple(shards[self.tied[0]].embedding_group))
        self.zero = InplaceZero()
        self.grad, self.each = ops.GradOperation(get_by_list=True, sens_param=True), ops.HyperMap()

    def summed(self, accumulator: Parameter, gradient: Tensor, is_sum: bool) -> Tensor:
        # Only a sharded optimizer's reduction makes `gradient` the sum. Else it says when the accumulator is ready.
        return _to_fp32(gradient) if is_sum else ops.depend(accumulator, gradient)

    def clear(self, after: Tensor) -> tuple[Tensor, ...]:
        own = self.each(ops.partial(TupleGetItem, self.accumulators), self.own) if self.accumulators else ()
        return self.each(ops.partial(self.zero_after, after), own)

    def zero_after(self, after: Tensor, accumulator: Parameter) -> Tensor:
        return self.zero(ops.depend(accumulator, after))

    def construct(self, scale: Tensor, *inputs: Tensor) -> tuple[Tensor, Gradients]:
        loss = self.network(*inputs)
        gradients = self.grad(self.network, self.weights)(*inputs, ops.ones_like(loss) * scale)
        if not self.accumulators:
            return loss, gradients
        gradients = self.each(self.summed, self.accumulators, gradients, self.gives_sums)
        own = self.each(ops.partial(TupleGetItem, gradients), self.own)
        for index in self.tied:
            # Each waits for all gradients: any sooner, and the last stage could block before its last send.
            own = (*own[:index], self.sum_tied(ops.depend(own[index], own)), *own[index + 1 :])
        return loss, own


class SummedGradients(nn.Cell):
    """One device loops over its micro-batches. Several CPU workers then share one all-reduce."""

    def __init__(self, network: nn.Cell, weights: ParameterTuple, micro_batches: int, workers: int) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.weights, self.count = network, weights, micro_batches
        self.network.set_grad()
        self.grad, self.each = ops.GradOperation(get_by_list=True, sens_param=True), ops.HyperMap()
        self.all_reduce = ops.AllReduce() if workers > 1 else None
        ends = np.cumsum([weight.size for weight in weights]).tolist()
        self.spans = tuple(zip([0, *ends], ends, strict=False))
        self.zeros = _zeros if ms.get_context("mode") == ms.GRAPH_MODE else _eager_zeros
        self.first = Tensor(np.array(0, np.int32))

    def micro_batch(self, scale: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Gradients]:
        loss = self.network(*inputs)
        return loss, self.each(_to_fp32, self.grad(self.network, self.weights)(*inputs, scale))

    def clear(self, after: Tensor) -> tuple[()]:
        return ()

    def accumulate(self, scale: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Gradients]:
        total, sums = scale * 0, self.each(self.zeros, self.weights)
        index = self.first
        while index < self.count:  # a loop in the graph, so that compiling does not grow with the count
            loss, gradients = self.micro_batch(scale, self.each(ops.partial(_micro_batch, index), inputs))
            total, sums = total + loss, self.each(ops.add, sums, gradients)
            index = index + 1
        return total, sums

    def construct(self, scale: Tensor, *inputs: Tensor) -> tuple[Tensor, Gradients]:
        loss, gradients = self.accumulate(scale, inputs) if self.count > 1 else self.micro_batch(scale, inputs)
        if self.all_reduce is not None:
            flat = self.all_reduce(ops.concat([ops.reshape(gradient, (-1,)) for gradient in gradients]))
            spans = self.spans
            gradients = tuple(
                ops.reshape(flat[spans[i][0] : spans[i][1]], gradients[i].shape) for i in range(len(spans))
            )
        return loss, gradients


def _micro_batch(index: Tensor, column: Tensor) -> Tensor:
    return ops.gather(column, index, 0)


def _zeros(weight: Tensor) -> Tensor:
    return ZerosLike()(weight, ms.float32)


def _eager_zeros(weight: Tensor) -> Tensor:
    return ops.zeros(weight.shape, ms.float32)  # a CPU has `ZerosLike` only in graphs
