"""LayerNorm and RMSNorm over the last axis, computed in fp32."""

from dataclasses import replace

import mindspore as ms
from mindspore import Tensor, ops

from mindllm.nn import Layer
from mindllm.runtime._mindspore import RmsNorm, layer_norm
from mindllm.runtime.context import BuildContext
from mindllm.spec.linear import NormSpec


class LayerNorm(Layer):
    def __init__(self, spec: NormSpec, ctx: BuildContext, prefix: str) -> None:
        super().__init__()
        self.gain, self.bias = ctx.parameters[f"{prefix}gain"], ctx.parameters[f"{prefix}bias"]
        self.cast = ctx.op(ops.Cast())
        self.normalize = ctx.op(layer_norm(spec.eps), "sp_tokens hidden, hidden, hidden")

    def construct(self, x: Tensor) -> Tensor:
        y = self.normalize(self.cast(x, ms.float32), ops.cast(self.gain, ms.float32), ops.cast(self.bias, ms.float32))
        return self.cast(y[0], x.dtype)


class RMSNormalize(Layer):
    """Each vector over its root mean square, and the inverse of that."""

    def __init__(self, spec: NormSpec, ctx: BuildContext, leading: str) -> None:
        super().__init__()
        self.eps, self.axis = spec.eps, len(leading.split())
        x, statistic = f"{leading} {spec.width.axis}", f"{leading} 1"
        self.square = ctx.op(ops.Square(), x)
        self.mean = ctx.op(ops.ReduceMean(keep_dims=True), x)
        self.add_eps = ctx.op(ops.Add(), f"{statistic}, ")
        self.rsqrt = ctx.op(ops.Rsqrt(), statistic)
        self.mul = ctx.op(ops.Mul(), f"{x}, {statistic}")

    def construct(self, x: Tensor) -> tuple[Tensor, Tensor]:
        inverse = self.rsqrt(self.add_eps(self.mean(self.square(x), self.axis), self.eps))
        return self.mul(x, inverse), inverse


class RMSNormalizeWithBprop(RMSNormalize):
    """With a gradient of half the passes. MindSpore can neither recompute nor redistribute inside such a cell."""

    def bprop(self, x: Tensor, out: tuple[Tensor, Tensor], dout: tuple[Tensor, Tensor]) -> tuple[Tensor]:
        y, inverse = out
        return (self.mul(dout[0] - self.mul(y, ops.mean(dout[0] * y, self.axis, True)), inverse),)


class RMSNorm(Layer):
    """With no `prefix` it has no gain of its own, and each call brings one."""

    def __init__(self, spec: NormSpec, ctx: BuildContext, prefix: str | None, leading: str) -> None:
        super().__init__()
        operands = f"{leading} {spec.width.axis}, {spec.width.axis}"
        self.gain = None if prefix is None else ctx.parameters[f"{prefix}gain"]
        self.fused = ctx.op(RmsNorm(spec.eps), operands) if ctx.kernels.rms_norm else None
        self.cast = ctx.op(ops.Cast())
        has_bprop = ctx.kernels.rms_gradient and not ctx.recomputes
        self.normalize = (RMSNormalizeWithBprop if has_bprop else RMSNormalize)(spec, ctx, leading)
        self.scale = ctx.op(ops.Mul(), operands)

    def construct(self, x: Tensor, given: Tensor | None = None) -> Tensor:
        gain = self.gain if given is None else given
        if self.fused is not None:
            return self.fused(x, gain)[0]
        y = self.normalize(self.cast(x, ms.float32))[0]
        return self.cast(self.scale(y, ops.cast(gain, ms.float32)), x.dtype)


def build_norm(spec: NormSpec, ctx: BuildContext, prefix: str | None, leading: str = "sp_tokens") -> Layer:
    """`leading` names the axes before the last. LayerNorm is for the hidden states alone."""
    ctx = ctx.recomputed("selective")
    return LayerNorm(spec, ctx, prefix) if spec.kind == "layer" and prefix else RMSNorm(spec, ctx, prefix, leading)


def build_final_norm(spec: NormSpec, ctx: BuildContext, prefix: str) -> Layer:
    """Never recomputed: in a cell that micro-batches share, MindSpore cannot then compile the loss that follows."""
    return build_norm(spec, replace(ctx, recompute="none"), f"{prefix}final_norm.")
