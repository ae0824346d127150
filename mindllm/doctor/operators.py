"""Trials of what CANN's manual leaves open. Each runs the form that training uses, on a card, against a formula."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, nn, ops

from mindllm.config import Config
from mindllm.config.cluster import ParallelConfig
from mindllm.config.model import ModelConfig
from mindllm.config.section import changed
from mindllm.families import resolve_architecture
from mindllm.nn.embedding import LookUp
from mindllm.nn.grouped_experts import BY_INNER_AXIS, ONE_TENSOR
from mindllm.nn.loss import TokenLosses
from mindllm.nn.norm import LayerNorm
from mindllm.planning.checks import LARGEST_QUEUED_BATCH
from mindllm.result import Finding
from mindllm.runtime._mindspore import GroupedMatmul, TransposeView
from mindllm.runtime.context import BuildContext
from mindllm.runtime.parameters import assign
from mindllm.runtime.world import World
from mindllm.spec.decoder import DecoderSpec, decoder_spec
from mindllm.training.engine import DataQueue, StepInputs
from mindllm.training.step import Saturation

_TOKENS, _WIDTH = 4096, 32
_EPS = 1e-2  # beside a variance of 1e-2, so that a kernel with an epsilon of its own stands out
_BOUND = 2e-2  # above the rounding of a 16-bit result, and far below what each of these faults does
_FP32_BOUND = 1e-5  # CANN's HF32, which keeps 11 bits of each operand, is 30 times this.


def try_operators(config: Config, world: World) -> Iterator[Finding]:
    precision = "fp16" if config.train.precision == "fp32" else config.train.precision
    train = {"precision": precision, "global_batch": 1, "micro_batch": 1, "freeze": ()}
    config = changed(config, parallel=ParallelConfig(), data={"seq_length": _TOKENS}, train=train)
    arch = resolve_architecture(ModelConfig(family="gpt2", layers=1, hidden=_WIDTH, heads=2, vocab=_WIDTH))
    spec, ctx = decoder_spec(replace(arch, norm_eps=_EPS)), world.build_context(config, arch)
    assign(ctx.parameters, ((param.name, np.ones(param.shape, np.float32)) for param in spec.params()))
    trials: dict[str, Callable[[DecoderSpec, BuildContext], tuple[Tensor, np.ndarray]]] = {
        "LayerNorm's gradient takes the model's epsilon": _layer_norm,
        "a frequent token's gradient keeps its digits": _embedding,
        "a product in 16 bits sums in fp32": _long_product,
        "a reduction in 16 bits sums in fp32": _long_sum,
        "the loss's gradient reaches each target": _cross_entropy,
        "a product of int32 wraps, as dropout needs": _wrapping,
    }
    yield from (_judged(subject, *trial(spec, ctx)) for subject, trial in trials.items())
    if world.chip and not world.chip.first_generation:
        yield _judged("a repeat may have no copies, as an idle expert needs", *_repeats(), 0)
        yield _judged("a product in fp32 keeps its digits", *_product_in_fp32(), _FP32_BOUND)
    yield from _overflow_register(world)
    yield _largest_batch()
    yield from _worse_cases(ctx, world)


def _judged(subject: str, found: Tensor, expected: np.ndarray, bound: float = _BOUND) -> Finding:
    error = float(np.abs(_wide(found) - expected).max() / np.abs(expected).max())
    return Finding.judged(subject, error <= bound, f"it is off by {error:.1e} (bound {bound:g})")


def _wide(x: Tensor) -> np.ndarray:
    return np.array(x.asnumpy(), np.float64)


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


def _long_product(spec: DecoderSpec, ctx: BuildContext) -> tuple[Tensor, np.ndarray]:
    """Rounded after each block of an inner axis, the small terms would all be lost beside the large one."""
    terms = np.ones((_WIDTH, _TOKENS)) / 32
    terms[:, 0] = 2048
    return ops.MatMul()(Tensor(terms, ctx.dtype), Tensor(np.ones(terms.T.shape), ctx.dtype)), terms.sum(1)


def _long_sum(spec: DecoderSpec, ctx: BuildContext) -> tuple[Tensor, np.ndarray]:
    return ops.ReduceSum()(Tensor(np.ones((_TOKENS, _WIDTH)), ctx.dtype), 0), np.full(_WIDTH, _TOKENS)


def _repeats() -> tuple[Tensor, np.ndarray]:
    experts, counts = np.arange(4, dtype=np.int32), np.array([2, 0, 3, 1])
    return mint.repeat_interleave(Tensor(experts), Tensor(counts)), experts.repeat(counts)


def _product_in_fp32() -> tuple[Tensor, np.ndarray]:
    a, b = np.random.default_rng(0).standard_normal((2, _WIDTH, _WIDTH), np.float32)
    return ops.MatMul()(Tensor(a), Tensor(b)), a.astype(np.float64) @ b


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


def _largest_batch() -> Finding:
    """Nearly the largest that `check` lets through."""
    sent = np.arange(LARGEST_QUEUED_BATCH * 15 // 16 // 4, dtype=np.int32)[None]
    queue = DataQueue("doctor", (sent,))
    queue.open()
    next(queue.prefetch(iter([StepInputs((sent,), 0)])))
    is_whole = np.array_equal(_Next(sent, queue.name)().asnumpy(), sent)
    queue.close()
    detail = f"a batch of {sent.nbytes >> 20} MiB arrives {'whole' if is_whole else 'CHANGED'}"
    return Finding.judged("the data queue", is_whole, detail)


class _Next(nn.Cell):
    def __init__(self, blank: np.ndarray, queue: str) -> None:
        super().__init__()
        self.next = ops.GetNext([ms.int32], [blank.shape], 1, queue)

    def construct(self) -> Tensor:
        return self.next()[0]


def _worse_cases(ctx: BuildContext, world: World) -> Iterator[Finding]:
    """Where CANN's manual is silent, a virtual card takes the worse case and training avoids it, so either will do."""
    ones = Tensor(np.ones((_TOKENS, _WIDTH)), ctx.dtype)
    is_wide = _wide(ops.UnsortedSegmentSum()(ones, Tensor(np.zeros(_TOKENS, np.int32)), 1)).min() == _TOKENS
    yield Finding("UnsortedSegmentSum in 16 bits", "note", "it sums in fp32" if is_wide else "it rounds as it sums")
    if world.chip and not world.chip.first_generation:
        try:
            gives_zeros = not _wide(_WeightGrad()(ones, Tensor(np.array([0, _TOKENS]))))[0].any()
            detail = "its weight's gradient is " + ("zero" if gives_zeros else "not zero")
        except RuntimeError:
            detail = "it is refused"
        yield Finding("an empty group of a grouped product", "note", detail)


class _WeightGrad(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.product, self.transposed = GroupedMatmul(ONE_TENSOR, BY_INNER_AXIS), TransposeView()

    def construct(self, x: Tensor, ends: Tensor) -> Tensor:
        return self.product([self.transposed(x, 0, 1)], [x], None, None, None, None, None, ends)[0]
