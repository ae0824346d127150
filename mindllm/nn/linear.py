"""Linear layers, and their LoRA adapters."""

from mindspore import Tensor, ops

from mindllm.nn import Layer
from mindllm.nn.dropout import Dropout
from mindllm.runtime._mindspore import Muls
from mindllm.runtime.context import BuildContext
from mindllm.spec.linear import LinearSpec

ALL_GATHER = "sp_tokens hidden -> tokens hidden"  # the move before column-parallel layers, which share it
_WHOLE = {"hidden", "latent"}  # the features that mp does not split


class ThinMatMul(Layer):
    """x Wᵀ as (W xᵀ)ᵀ, which a CPU does in a quarter less time when x has a few rows."""

    ROWS = range(8, 33)

    def __init__(self) -> None:
        super().__init__()
        self.matmul, self.transpose = ops.MatMul(), ops.Transpose()

    @classmethod
    def suits(cls, ctx: BuildContext, rows: int) -> bool:
        return ctx.kernels.thin_matmul and ctx.mode == "decode" and rows in cls.ROWS

    def construct(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.transpose(self.matmul(weight, self.transpose(x, (1, 0))), (1, 0))


class Linear(Layer):
    """y = x Wᵀ + b. If mp splits it, it takes all of a rank's `tokens`. What mp does not split is for `sp_tokens`."""

    def __init__(self, spec: LinearSpec, ctx: BuildContext, prefix: str) -> None:
        super().__init__()
        inputs, outputs = spec.inputs.axis, spec.outputs.axis
        self.weight = ctx.parameters[f"{prefix}weight"]
        self.bias = ctx.parameters[f"{prefix}bias"] if spec.bias else None
        self.adapter = LoraAdapter(spec, ctx, prefix) if spec.lora else None
        product, output = (ctx.op, "") if inputs in _WHOLE else (ctx.reduce, f" -> {_axes(outputs)}")
        matmul = product(ops.MatMul(transpose_b=True), f"{_input(spec)}, {outputs} {inputs}{output}")
        self.matmul = ThinMatMul() if ThinMatMul.suits(ctx, ctx.tokens) else matmul
        self.add = ctx.op(ops.Add(), f"{_axes(outputs)}, {outputs}")

    def construct(self, x: Tensor, dropout_seeds: Tensor) -> Tensor:
        y = self.matmul(x, self.weight)
        if self.adapter is not None:
            y = self.adapter(x, y, dropout_seeds)
        return y if self.bias is None else self.add(y, self.bias)


class LoraAdapter(Layer):
    """y + (alpha / rank) dropout(x) Aᵀ Bᵀ. Only the low-rank middle ever crosses cards."""

    def __init__(self, spec: LinearSpec, ctx: BuildContext, prefix: str) -> None:
        super().__init__()
        assert spec.lora
        inputs, outputs = spec.inputs.axis, spec.outputs.axis
        x, y, self.factor = _axes(inputs), _axes(outputs), spec.lora.scale
        self.a, self.b = ctx.parameters[f"{prefix}lora_a"], ctx.parameters[f"{prefix}lora_b"]
        self.split = ctx.move(f"{_input(spec)} -> {x}")
        self.dropout = Dropout(ctx, f"{prefix}lora", spec.lora.dropout, x, {inputs: spec.inputs.size})
        if inputs in _WHOLE:
            self.down_proj = ctx.op(ops.MatMul(transpose_b=True), f"{x}, rank {inputs}")
        else:
            self.down_proj = ctx.reduce(ops.MatMul(transpose_b=True), f"{x}, rank {inputs} -> sp_tokens rank")
        self.scale = ctx.op(Muls(), "sp_tokens rank")
        middle = f"{y.split()[0]} rank"
        self.gather = ctx.move(f"sp_tokens rank -> {middle}")
        self.up_proj = ctx.op(ops.MatMul(transpose_b=True), f"{middle}, {outputs} rank")
        self.add = ctx.op(ops.Add(), f"{y}, {y}")

    def construct(self, x: Tensor, y: Tensor, dropout_seeds: Tensor) -> Tensor:
        middle = self.scale(self.down_proj(self.dropout(self.split(x), dropout_seeds), self.a), self.factor)
        return self.add(y, self.up_proj(self.gather(middle), self.b))


def _axes(features: str) -> str:
    return f"sp_tokens {features}" if features in _WHOLE else f"tokens {features}"


def _input(spec: LinearSpec) -> str:
    return f"{'sp_tokens' if {spec.inputs.axis, spec.outputs.axis} <= _WHOLE else 'tokens'} {spec.inputs.axis}"
