"""Trials of what CANN's manual leaves open. Each runs the form that training uses, on a card, against a formula."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindllm.config import Config
from mindllm.config.cluster import ParallelConfig
from mindllm.config.model import ModelConfig
from mindllm.config.section import changed
from mindllm.families import resolve_architecture
from mindllm.nn.embedding import LookUp
from mindllm.nn.loss import TokenLosses
from mindllm.nn.norm import LayerNorm
from mindllm.result import Finding
from mindllm.runtime.context import BuildContext
from mindllm.runtime.parameters import assign
from mindllm.runtime.world import World
from mindllm.spec.decoder import DecoderSpec, decoder_spec
from mindllm.training.step import Saturation

_TOKENS, _WIDTH = 4096, 32
_EPS = 1e-2  # beside a variance of 1e-2, so that a kernel with an epsilon of its own stands out
_BOUND = 2e-2  # above the rounding of a 16-bit result, and far below what each of these faults does


def try_operators(config: Config, world: World) -> list[Finding]:
    precision = "fp16" if config.train.precision == "fp32" else config.train.precision
    train = {"precision": precision, "global_batch": 1, "micro_batch": 1, "freeze": ()}
    config = changed(config, parallel=ParallelConfig(), data={"seq_length": _TOKENS}, train=train)
    arch = resolve_architecture(ModelConfig(family="gpt2", layers=1, hidden=_WIDTH, heads=2, vocab=_WIDTH))
    spec, ctx = decoder_spec(replace(arch, norm_eps=_EPS)), world.build_context(config, arch)
    assign(ctx.parameters, ((param.name, np.ones(param.shape, np.float32)) for param in spec.params()))
    trials: dict[str, Callable[[DecoderSpec, BuildContext], tuple[Tensor, np.ndarray]]] = {
        "LayerNorm's gradient takes the model's epsilon": _layer_norm,
        "a frequent token's gradient keeps its digits": _embedding,
        "the loss's gradient reaches each target": _cross_entropy,
        "a product of int32 wraps, as dropout needs": _wrapping,
    }
    findings = []
    for subject, trial in trials.items():
        found, expected = trial(spec, ctx)
        error = float(np.abs(np.array(found.asnumpy(), np.float64) - expected).max() / np.abs(expected).max())
        findings.append(Finding.judged(subject, error <= _BOUND, f"it is off by {error:.1e} (bound {_BOUND:g})"))
    return [*findings, *_overflow_register(world)]


class _Gradient(nn.Cell):
    """Of a cell's first input, or of its first parameter."""

    def __init__(self, cell: nn.Cell, of_parameter: bool = False) -> None:
        super().__init__(auto_prefix=False)
        self.cell, self.weights = cell, ms.ParameterTuple(cell.trainable_params()) if of_parameter else None
        self.grad = ops.GradOperation(get_by_list=of_parameter, sens_param=True)

    def construct(self, *inputs_and_dy: Tensor) -> Tensor:
        if self.weights is None:
            return self.grad(self.cell)(*inputs_and_dy)
        return self.grad(self.cell, self.weights)(*inputs_and_dy)[0]


def _layer_norm(spec: DecoderSpec, ctx: BuildContext) -> tuple[Tensor, np.ndarray]:
    x, dy = np.random.default_rng(0).normal(0, 0.1, (2, _TOKENS, _WIDTH)).astype(np.float32)
    deviation = np.sqrt(x.var(1, keepdims=True) + _EPS)
    unit = (x - x.mean(1, keepdims=True)) / deviation
    expected = (dy - dy.mean(1, keepdims=True) - unit * (dy * unit).mean(1, keepdims=True)) / deviation
    return _Gradient(LayerNorm(spec.output.norm, ctx, "final_norm."))(Tensor(x), Tensor(dy)), expected


def _embedding(spec: DecoderSpec, ctx: BuildContext) -> tuple[Tensor, np.ndarray]:
    """A sum of ones stops growing at 256 in bf16, and at 2,048 in fp16."""
    gradient = _Gradient(LookUp(ctx.parameters["embedding.tokens"], spec.embedding.vocab, ctx), of_parameter=True)
    ids, dy = Tensor(np.zeros((1, _TOKENS), np.int32)), Tensor(np.ones((_TOKENS, _WIDTH)), ctx.dtype)
    return gradient(ids, dy)[0], np.full(_WIDTH, _TOKENS)


def _cross_entropy(spec: DecoderSpec, ctx: BuildContext) -> tuple[Tensor, np.ndarray]:
    """The head is the identity, so the hidden states are the logits."""
    random = np.random.default_rng(0)
    logits, targets = random.normal(size=(_TOKENS, _WIDTH)), random.integers(_WIDTH, size=(_TOKENS, 1))
    expected = np.exp(logits) / np.exp(logits).sum(1, keepdims=True) - (targets == np.arange(_WIDTH))
    assign(ctx.parameters, [(spec.output.head.weight, np.eye(_WIDTH, dtype=np.float32))])
    inputs = Tensor(logits, ctx.dtype), Tensor(targets.T, ms.int32), Tensor(np.ones(targets.shape, np.float32))
    return _Gradient(TokenLosses(spec.output.head, ctx))(*inputs), expected


def _wrapping(spec: DecoderSpec, ctx: BuildContext) -> tuple[Tensor, np.ndarray]:
    a, b = np.random.default_rng(0).integers(-(2**31), 2**31, (2, _TOKENS), np.int32)
    return ops.Mul()(Tensor(a), Tensor(b)), (a * b).astype(np.float64)


def _overflow_register(world: World) -> Iterator[Finding]:
    if not world.saturates:
        return
    register, large = Saturation(), Tensor(np.full(_WIDTH, 6e4, np.float16))
    register.reset()
    is_set = bool(register(ops.Mul()(large, large)))
    register.reset()
    is_cleared = not register(large)
    detail = f"an overflow is {'seen' if is_set else 'MISSED'}, and then {'cleared' if is_cleared else 'NOT cleared'}"
    yield Finding.judged("the overflow register", is_set and is_cleared, detail)
