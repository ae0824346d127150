"""AdamW on fp32 masters."""

from typing import Any

import mindspore as ms
from mindspore import ParameterTuple, Tensor, ops

from mindllm.config.training import OptimizerConfig
from mindllm.nn import Layer
from mindllm.runtime import _mindspore
from mindllm.runtime.context import BuildContext
from mindllm.spec.params import FIRST_MOMENT, MASTER, SECOND_MOMENT

# The learning rate (for the fused kernel, a number on the host), both bias corrections, and the updates so far.
Rates = tuple[Any, Tensor, Tensor, Tensor]


class AdamW(Layer):
    def __init__(
        self, settings: OptimizerConfig, ctx: BuildContext, weights: ParameterTuple, decayed: list[bool]
    ) -> None:
        super().__init__()

        def state(kind: str) -> ParameterTuple:
            return ParameterTuple(
                _mindspore.empty_parameter(f"{kind}.{w.name}", w.shape, ms.float32, follows=w) for w in weights
            )

        self.weights, self.has_masters = weights, ctx.dtype != ms.float32
        self.masters = state(MASTER) if self.has_masters else weights
        self.firsts, self.seconds = state(FIRST_MOMENT), state(SECOND_MOMENT)
        self.decays = tuple(settings.weight_decay * decays for decays in decayed)
        self.beta1, self.beta2 = settings.betas
        self.eps = settings.eps
        self.kernel: Any = _mindspore.AdamW() if ctx.kernels.adamw else None
        self.adam: Any = ops.Adam() if ctx.kernels.adam else None
        self.each, self.mul = ops.HyperMap(), ops.Mul()
        self.copy = _mindspore.InplaceCopy() if ctx.kernels.mixed_types else _cast_and_assign

    def plain(
        self, rates: Rates, master: Tensor, first: Tensor, second: Tensor, gradient: Tensor, decay: float
    ) -> Tensor:
        lr, first_correction, second_correction, _ = rates
        new_first = first * self.beta1 + gradient * (1 - self.beta1)
        new_second = second * self.beta2 + ops.square(gradient) * (1 - self.beta2)
        direction = new_first / (ops.sqrt(new_second / second_correction) + self.eps)
        new_master = master * (1 - lr * decay) - direction * (lr / first_correction)
        ops.assign(master, new_master)
        ops.assign(first, new_first)
        ops.assign(second, new_second)
        return new_master

    def fused(
        self, rates: Rates, master: Tensor, first: Tensor, second: Tensor, gradient: Tensor, decay: float
    ) -> Tensor:
        """The kernel counts the updates before this one, and ignores its fourth operand without AMSGrad."""
        lr, _, _, updates = rates
        settings = (lr, self.beta1, self.beta2, decay, self.eps, False, False)
        self.kernel(master, first, second, second, gradient, updates, *settings)
        return master

    def with_adam(
        self, rates: Rates, master: Tensor, first: Tensor, second: Tensor, gradient: Tensor, decay: float
    ) -> Tensor:
        """Both bias corrections fold into the kernel's rate and epsilon."""
        lr, first_correction, second_correction, _ = rates
        if decay:
            ops.assign(master, master * (1 - lr * decay))
        root = ops.sqrt(second_correction)
        rate = lr * root / first_correction
        self.adam(master, first, second, 0.0, 0.0, rate, self.beta1, self.beta2, self.eps * root, gradient)
        return master

    def update(
        self,
        rates: Rates,
        factor: Tensor,
        weight: Tensor,
        master: Tensor,
        first: Tensor,
        second: Tensor,
        gradient: Tensor,
        decay: float,
    ) -> bool:
        rule = self.fused if self.kernel is not None else self.plain if self.adam is None else self.with_adam
        updated = rule(rates, master, first, second, self.mul(gradient, factor), decay)
        if self.has_masters:
            self.copy(weight, updated)
        return True

    def construct(self, gradients: tuple[Tensor, ...], factor: Tensor, rates: Rates) -> tuple[bool, ...]:
        """Applies `factor` times the gradients. It has one axis: with none, it would leave 16-bit ones in 16 bits."""
        update = ops.partial(self.update, rates, factor)
        return self.each(update, self.weights, self.masters, self.firsts, self.seconds, gradients, self.decays)


def _cast_and_assign(weight: Tensor, value: Tensor) -> Tensor:
    return ops.assign(weight, ops.cast(value, weight.dtype))
