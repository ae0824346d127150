"""The dense feed-forward layer and its activations."""

import math

import mindspore as ms
from mindspore import Tensor, ops

from mindllm.nn import Layer
from mindllm.nn.linear import ALL_GATHER, Linear
from mindllm.runtime._mindspore import SiLU, Swiglu
from mindllm.runtime.context import BuildContext
from mindllm.spec.mlp import MLPSpec

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


class GELU(Layer):
    """The tanh form."""

    def __init__(self, ctx: BuildContext, axes: str = "tokens mlp") -> None:
        super().__init__()
        self.gelu = None if ctx.kernels.sigmoid_gelu else ctx.op(ops.GeLU(), axes)
        self.mul, self.add, self.sigmoid = (ctx.op(op()) for op in (ops.Mul, ops.Add, ops.Sigmoid))

    def construct(self, x: Tensor) -> Tensor:
        if self.gelu is not None:
            return self.gelu(x)
        wide = ops.cast(x, ms.float32)  # the cube would overflow fp16
        factor = self.add(self.mul(self.mul(wide, wide), _CUBIC), _LINEAR)
        return ops.cast(self.mul(wide, self.sigmoid(self.mul(wide, factor))), x.dtype)


class SwiGLU(Layer):
    """silu(gate) * up. Each shard of the input holds its gate units, then its up units."""

    def __init__(self, ctx: BuildContext) -> None:
        super().__init__()
        self.by_shard = (ctx.tokens, ctx.size("mp_shards", ctx.mesh.shards("mlp")), -1)
        self.by_token, axes = (ctx.tokens, -1), "tokens mp_shards units"
        self.fused = ctx.op(Swiglu(), axes) if ctx.kernels.swiglu else None
        self.reshape = ctx.op(ops.Reshape())
        self.halve = ctx.op(ops.Split(2, 2), axes)
        self.silu = ctx.op(SiLU(), axes)
        self.mul = ctx.op(ops.Mul(), f"{axes}, {axes}")

    def construct(self, x: Tensor) -> Tensor:
        x = self.reshape(x, self.by_shard)
        if self.fused is not None:
            return self.reshape(self.fused(x, -1), self.by_token)
        gate, up = self.halve(x)
        return self.reshape(self.mul(self.silu(gate), up), self.by_token)


class MLP(Layer):
    """It takes and gives what `MoE` does, but needs no token mask, and has no router statistics."""

    def __init__(self, spec: MLPSpec, ctx: BuildContext, prefix: str) -> None:
        super().__init__()
        self.gather = ctx.move(ALL_GATHER)
        self.up = Linear(spec.up, ctx, f"{prefix}up.")
        self.gate = Linear(spec.separate_gate, ctx, f"{prefix}gate.") if spec.separate_gate else None
        cheap = ctx.recomputed("selective")
        self.activation = (GELU if spec.activation == "gelu" else SwiGLU)(cheap)
        self.silu, self.mul = cheap.op(SiLU(), "tokens mlp"), cheap.op(ops.Mul(), "tokens mlp, tokens mlp")
        self.down = Linear(spec.down, ctx, f"{prefix}down.")

    def construct(self, x: Tensor, dropout_seeds: Tensor, token_mask: Tensor | None) -> tuple[Tensor, tuple[()]]:
        x = self.gather(x)
        up = self.up(x, dropout_seeds)
        units = self.activation(up) if self.gate is None else self.mul(self.silu(self.gate(x, dropout_seeds)), up)
        return self.down(units, dropout_seeds), ()
