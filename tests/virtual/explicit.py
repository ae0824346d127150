"""A second engine for the same cells: each rank sees its own shards, and the collectives are written out.

It knows mp alone. Run under msrun, it trains the toy job that its arguments describe, and pickles what each step left.
"""

import pickle
import sys
from dataclasses import dataclass
from pathlib import Path

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindllm import launch, runtime
from mindllm.checkpoint import InitialWeights
from mindllm.rehearsal.comparison import STEPS, StepSnapshot, for_comparison, trial_args, trial_batches
from mindllm.runtime.context import BuildContext
from mindllm.training.engine import TrainEngine
from tests.jobs import toy


@dataclass(frozen=True, kw_only=True)
class ExplicitContext(BuildContext):
    def size(self, axis, length):
        return length // self.mesh.shards(axis)

    def constant(self, values, axes):
        pairs = zip(axes.split(), values.shape, strict=True)
        return Tensor(values[tuple(self.mesh.local_slice(axis, length, self.rank) for axis, length in pairs)].copy())

    def move(self, signature):
        source, target = (self.is_split(side.split()[0]) for side in signature.split("->"))
        if source == target:
            return super().move(signature)
        return self.op(ops.AllGather()) if source else Split(self.rank, self.mesh.mp)

    def reduce(self, operator, signature):
        inputs, output = (side.replace(",", " ").split() for side in signature.split("->"))
        if not any(map(self.is_split, set(inputs) - set(output))):
            return self.op(operator)
        total = ops.ReduceScatter() if output and self.is_split(output[0]) else ops.AllReduce()
        kind = {"ArgMaxWithValue": Max, "ReduceMax": MaxWithGradient, "Gather": LookUp, "GatherD": Pick}
        return kind.get(operator.name, Sum)(self.op(operator), total, self.rank)

    def gradients(self, model, shards):
        replicated = tuple(shard.replicas > 1 for shard in shards)
        return SumPartialGradients(super().gradients(model, shards), replicated, self.mesh.mp)

    def is_split(self, axis):
        return self.mesh.shards(axis) > 1


class Split(nn.Cell):
    def __init__(self, rank, ranks):
        super().__init__(auto_prefix=False)
        self.rank, self.ranks = rank, ranks

    def construct(self, x):
        length = x.shape[0] // self.ranks
        return x[self.rank * length : (self.rank + 1) * length]


class Sum(nn.Cell):
    def __init__(self, operator, total, rank):
        super().__init__(auto_prefix=False)
        self.operator, self.total, self.rank = operator, total, rank
        self.gather, self.maximum = ops.AllGather(), ops.AllReduce(ops.ReduceOp.MAX)

    def construct(self, x, y):
        return self.total(self.operator(x, y))


class Max(Sum):
    def construct(self, x):
        return None, self.maximum(self.operator(x)[1])


class MaxWithGradient(Sum):
    def construct(self, x, axis):
        return ops.ReduceMax()(self.gather(ops.expand_dims(self.operator(x, axis), 0)), 0)


class LookUp(Sum):
    """Each rank gives zeros for the ids that another holds."""

    def local(self, ids, size):
        shifted = ids - self.rank * size
        clamped = ops.minimum(ops.maximum(shifted, 0), size - 1)
        return clamped, ops.cast(ops.equal(clamped, shifted), ms.float32)

    def construct(self, table, ids, axis):
        own, found = self.local(ids, table.shape[0])
        return self.total(self.operator(table, own, axis) * ops.expand_dims(found, 1))


class Pick(LookUp):
    def construct(self, x, axis, ids):
        own, found = self.local(ids, x.shape[axis])
        return self.total(self.operator(x, axis, own) * found)


class SumPartialGradients(nn.Cell):
    """Each rank starts from its share of the loss, so a replicated parameter's gradient is a partial sum."""

    def __init__(self, local, replicated, ranks):
        super().__init__(auto_prefix=False)
        self.local, self.replicated, self.ranks, self.total = local, replicated, ranks, ops.AllReduce()

    def clear(self, after):
        return self.local.clear(after)

    def construct(self, weights, *inputs):
        metrics, partial = self.local(weights / self.ranks, *inputs)
        summed = ()
        for index in range(len(partial)):
            summed += (self.total(partial[index]) if self.replicated[index] else partial[index],)
        return metrics, summed


class ExplicitWorld(runtime.World):
    def context_type(self):
        return ExplicitContext


if __name__ == "__main__":
    if launch.is_scheduler():
        launch.serve_as_scheduler()
    config, arch = toy(*sys.argv[1:])
    config = for_comparison(config)
    world = ExplicitWorld(**vars(runtime.start(config)))
    ms.reset_auto_parallel_context()
    engine = TrainEngine(config, arch, world)
    engine.compile()
    engine.load(InitialWeights(arch, config.seed))
    inputs = engine.prefetch((step, trial_batches(config, arch, step)[0]) for step in range(1, STEPS + 1))
    steps = [
        StepSnapshot(engine.step(next(inputs), trial_args(config, step)), list(engine.state_dict()))
        for step in range(1, STEPS + 1)
    ]
    Path(f"rank_{world.rank}.pickle").write_bytes(pickle.dumps(steps))
    world.barrier()
    inputs.close()
