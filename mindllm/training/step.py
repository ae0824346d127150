"""One optimizer step, the same for every device: sum the gradients, check, clip and update."""

import mindspore as ms
import numpy as np
from mindspore import ParameterTuple, Tensor, ops

from mindllm import host
from mindllm.config.training import OptimizerConfig
from mindllm.nn import Layer
from mindllm.objectives import Inputs
from mindllm.runtime._mindspore import ClearFloatStatus, GetFloatStatus, VectorNorm, empty_parameter, switch
from mindllm.runtime.context import BuildContext
from mindllm.runtime.gradients import Gradients
from mindllm.runtime.world import World
from mindllm.spec.decoder import DecoderSpec
from mindllm.training.optimizer import AdamW, Rates
from mindllm.training.step_io import CONTROLS, Controls, StepIO


class Saturation(Layer):
    """Whether any operator has overflowed since `reset`, on chips where overflow leaves no infinity."""

    def __init__(self) -> None:
        super().__init__()
        self.register = Tensor(np.zeros(8, np.int32))
        self.read, self.clear = GetFloatStatus(), ClearFloatStatus()

    def reset(self) -> None:
        """From the host, before each step: an overflow in an evaluation or an update must not cost the next step."""
        self.clear(self.register)

    def construct(self, depends_on: Tensor) -> Tensor:
        status = self.read(ops.depend(self.register, depends_on))
        return ops.ReduceSum(keep_dims=True)(ops.cast(ops.not_equal(status, 0), ms.float32))


class BiasUpdate(Layer):
    """Moves each expert's balancing bias up if it had fewer tokens than the mean, and down if it had more."""

    def __init__(self, ctx: BuildContext, starts: dict[str, int], rate: float) -> None:
        super().__init__()
        self.biases, self.starts = ParameterTuple(ctx.parameters[name] for name in starts), tuple(starts.values())
        self.rate, self.each = rate, ops.HyperMap()

    def update(self, totals: Tensor, bias: Tensor, start: int) -> bool:
        counts = totals[start : start + bias.shape[0]]
        # A whole number, but for the rounding of the ranks' shares, which must not break a tie.
        shortfall = ops.reduce_sum(counts) - counts * bias.shape[0]
        direction = ops.cast(shortfall > 0.5, ms.float32) - ops.cast(shortfall < -0.5, ms.float32)
        ops.assign(bias, bias + direction * self.rate)
        return True

    def construct(self, totals: Tensor) -> tuple[bool, ...]:
        return self.each(ops.partial(self.update, totals), self.biases, self.starts)


class VectorNorms(Layer):
    """Each gradient's squared norm in fp32, from one pass over it."""

    def __init__(self) -> None:
        super().__init__()
        self.each, self.kernel = ops.HyperMap(), VectorNorm()

    def norm(self, gradient: Tensor) -> Tensor:
        return self.kernel(gradient, 2.0, None, False, ms.float32)

    def construct(self, gradients: tuple[Tensor, ...]) -> Tensor:
        return ops.square(ops.stack(self.each(self.norm, gradients)))


class SummedSquares(Layer):
    """The same from plain operators."""

    def __init__(self, by_rows: bool) -> None:
        super().__init__()
        self.by_rows, self.each, self.square, self.sum = by_rows, ops.HyperMap(), ops.Square(), ops.ReduceSum()

    def squared_norm(self, gradient: Tensor) -> Tensor:
        squares = self.square(gradient)
        return self.sum(self.sum(squares, -1) if self.by_rows else squares)

    def construct(self, gradients: tuple[Tensor, ...]) -> Tensor:
        return ops.stack(self.each(self.squared_norm, gradients))


class Step(Layer):
    """Loss, gradient norm and overflow cross the ranks in one all-reduce, so all ranks make the same decision."""

    def __init__(
        self, spec: DecoderSpec, ctx: BuildContext, io: StepIO, settings: OptimizerConfig, world: World
    ) -> None:
        super().__init__()
        weights = ParameterTuple(ctx.parameters[shard.param.name] for shard in io.trained)
        # Before the accumulators: MindSpore leaves uncut whatever follows a weight after its accumulator does.
        self.optimizer = AdamW(settings, ctx, weights, [shard.param.decays for shard in io.trained])
        self.gradients = ctx.gradients(io.objective.model(spec, ctx), io.trained)
        biases = io.balancing_biases()
        self.bias_update = BiasUpdate(ctx, biases, io.bias_update_rate) if biases else None
        self.clip_norm = settings.clip_norm
        self.controls = empty_parameter(CONTROLS, (len(Controls._fields),), ms.float32)
        self.controls.requires_grad = False
        # Each replica adds its share, so that the all-reduce counts every gradient once in the norm.
        self.norm_shares = Tensor(np.array([1 / (shard.replicas * ctx.workers) for shard in io.trained], np.float32))
        self.loss_share = ctx.mesh.loss_share(ctx.rank)
        self.zero = Tensor(np.zeros(1, np.float32))
        self.metric_weights = Tensor(io.objective.metric_weights())
        self.no_metrics = Tensor(np.zeros(self.metric_weights.size, np.float32))
        self.saturation = Saturation() if world.saturates else None
        self.all_reduce = ops.AllReduce() if ctx.mesh.size * ctx.workers > 1 else None
        self.squared_norms = VectorNorms() if ctx.kernels.mixed_types else SummedSquares(ctx.kernels.sum_by_rows)
        self.split, self.sum = ops.Split(0, len(Controls._fields)), ops.ReduceSum(keep_dims=True)
        self.to_host = ops.MoveTo() if world.chip else None
        self.can_return_copy = host.has_mindspore(">=2.7.1")  # Before, a result on the host comes back as zeros.
        self.takes_number = ctx.kernels.adamw
        self.switch = switch()

    def apply_update(self, gradients: Gradients, factor: Tensor, rates: Rates, totals: Tensor) -> bool:
        self.optimizer(gradients, factor, rates)
        if self.bias_update is not None:
            self.bias_update(totals)
        return True

    def skip_update(self, gradients: Gradients, factor: Tensor, rates: Rates, totals: Tensor) -> bool:
        return False

    def construct(self, *inputs: Tensor) -> Tensor:
        """What `StepIO.result` reads."""
        controls = self.split(self.controls)  # by position, as a graph cannot make a `Controls` of them
        lr, loss_scale, norm_limit, first_correction, second_correction, updates, *flags_and_token_count = controls
        metrics, gradients = self.gradients(ops.reshape(loss_scale, ()) * self.metric_weights, *inputs)
        squares = self.squared_norms(gradients)
        squared = self.sum(squares * self.norm_shares)
        if self.loss_share:
            metrics = ops.reshape(metrics, (-1,)) * self.loss_share
        else:
            metrics = ops.depend(self.no_metrics, metrics)
        # After the metrics too: no gradient waits for them, and an overflow in them must be seen.
        saturated = self.zero if self.saturation is None else self.saturation(ops.depend(squared, metrics))
        totals = ops.concat((squared, saturated, *flags_and_token_count, metrics))
        if self.all_reduce is not None:
            totals = self.all_reduce(totals)

        norm = ops.sqrt(totals[:1]) / loss_scale
        factor = 1 / loss_scale
        if self.clip_norm is not None:
            factor = factor * self.clip_norm / ops.maximum(norm, self.clip_norm)
        applied = ops.logical_and(norm <= norm_limit, totals[1:2] == 0)  # false for a norm that is not finite
        result = ops.concat((ops.cast(applied, ms.float32), norm, totals, squares))
        rate = lr
        if self.to_host is not None:  # Each copy waits: the runtime would not order a read after one that does not.
            result = self.to_host(result, "CPU", True) if self.can_return_copy else result
            applied = self.to_host(ops.depend(applied, result), "CPU", True)
            rate = float(self.to_host(ops.depend(lr, result), "CPU", True)) if self.takes_number else lr
        rates = (rate, first_correction, second_correction, ops.cast(updates, ms.int64))
        # Not `if`, whose branches would capture these: MindSpore walks every path from a gradient into a branch.
        self.switch(applied, self.apply_update, self.skip_update)(gradients, factor, rates, totals)
        self.gradients.clear(squared)
        return result


class QueuedStep(Layer):
    """A step that takes its batch from the card's data queue."""

    def __init__(self, step: Step, blank: Inputs, queue: str) -> None:
        super().__init__()
        types, shapes = [Tensor(column).dtype for column in blank], [column.shape for column in blank]
        self.step = step
        self.take = ops.GetNext(types, shapes, len(blank), queue)
        self.add_flags(sink_mode=True)

    def construct(self) -> Tensor:
        # A middle stage may use none of the batch. Its GetNext would be removed, and its queue would fill and block.
        batch = self.take()
        return ops.depend(self.step(*batch), batch)
