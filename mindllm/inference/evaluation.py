"""Held-out loss."""

import math

from mindspore import Tensor

from mindllm.config.schema import Config
from mindllm.data import Rows, eval_batches
from mindllm.families.architecture import Architecture
from mindllm.families.tensors import TensorSource
from mindllm.model.builder import Builder
from mindllm.model.decoder import over_micro_batches
from mindllm.model.feed import blank_inputs, decoder_inputs, working_weights
from mindllm.model.layers import Layer
from mindllm.model.parameters import assign, compile_graph
from mindllm.parallel.partitioner import forget_accumulation
from mindllm.parallel.world import World


class ForwardLoss(Layer):
    """This rank's loss on one micro-batch for each stage, with no dropout and no extra terms."""

    def __init__(self, build: Builder) -> None:
        super().__init__()
        self.network = over_micro_batches(build.for_inference(), build.parallel.pp)
        self.set_train(False)

    def construct(self, *inputs: Tensor) -> Tensor:
        return self.network(*inputs)


class Evaluator:
    """Compiles the forward graph. Beside a training step, make it once that step has compiled."""

    def __init__(self, build: Builder, world: World) -> None:
        self._config, self._world = build.config, world
        self._share = world.loss_share(build.parallel)
        self._micro_batches = build.parallel.pp
        self.cell = ForwardLoss(build)
        if world.partitioned:
            forget_accumulation()
        compile_graph(self.cell, *blank_inputs(self._config, self._micro_batches))

    def __call__(self, rows: Rows) -> float:
        """The mean cross-entropy of all trained tokens, on every rank."""
        config, world = self._config, self._world
        batch_rows = self._micro_batches * config.micro_batch * config.parallel.dp
        batches = eval_batches(rows, config, batch_rows=batch_rows, dp_rank=world.dp_rank)
        outputs = (self.cell(*map(Tensor, decoder_inputs(batch, self._micro_batches))) for batch in batches)
        total = math.fsum(float(loss) * self._share if self._share else 0.0 for loss in outputs)
        return world.sum(total)


def evaluate(config: Config, arch: Architecture, world: World, source: TensorSource, rows: Rows) -> float:
    build = Builder.create(config, arch, world)
    evaluator = Evaluator(build, world)
    assign(build.parameters, working_weights(config, arch, world, source))
    return evaluator(rows)
