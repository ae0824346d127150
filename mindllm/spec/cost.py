"""What part of a step costs, how the costs of parts add up, and the terms in which a layer states its own."""

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mindllm.spec.execution import DTYPE_BYTES, Execution

AXES = ("mp", "cp_ulysses", "cp_gather", "ep", "edp", "dp", "pp", "folded_ep", "folded_edp")


class OpCounts(NamedTuple):
    """One rank's counts, as `mindllm compile` defines them."""

    matmul: float = 0  # FLOPs
    attention: float = 0  # FLOPs inside flash attention, counting the masked half too
    traffic: float = 0  # bytes read and written by every other operator
    launches: float = 0  # of kernels
    # Bytes sent, by the mesh axis of the group.
    mp: float = 0
    cp_ulysses: float = 0
    cp_gather: float = 0
    ep: float = 0
    edp: float = 0
    dp: float = 0  # over dp x cp
    pp: float = 0
    folded_ep: float = 0
    folded_edp: float = 0
    # Those of them that can overlap with a product.
    overlapping_mp: float = 0
    overlapping_edp: float = 0
    overlapping_dp: float = 0
    overlapping_folded_edp: float = 0

    @classmethod
    def sending(cls, axis: str, size: float, overlaps: float) -> "OpCounts":
        """`overlaps` is the share that can."""
        return cls(**{axis: size, f"overlapping_{axis}": size * overlaps})

    @property
    def sent(self) -> dict[str, float]:
        return {axis: size for axis in AXES if (size := getattr(self, axis))}

    def overlapping(self, axis: str) -> float:
        return getattr(self, f"overlapping_{axis}", 0)

    def __add__(self, other: "OpCounts") -> "OpCounts":  # type: ignore[override]
        return tuple.__new__(OpCounts, map(operator.add, self, other))

    def __mul__(self, times: float) -> "OpCounts":  # type: ignore[override]
        return self if times == 1 else tuple.__new__(OpCounts, [count * times for count in self])


NOTHING = OpCounts()


@dataclass(slots=True)
class Cost:
    """Both passes of some consecutive operators, over one micro-batch."""

    counts: OpCounts = NOTHING
    recompute: OpCounts = NOTHING  # what recomputing them would add
    saved_bytes: float = 0  # from the forward pass for the backward pass
    peak_bytes: float = 0  # the most that is alive while they run, with what they save
    grad_bytes: float = 0  # left after the backward pass

    def __add__(self, later: "Cost") -> "Cost":
        """The later operators run on top of what these save, and these go backward on top of those gradients."""
        return Cost(
            self.counts + later.counts,
            self.recompute + later.recompute,
            self.saved_bytes + later.saved_bytes,
            max(self.saved_bytes + later.peak_bytes, later.grad_bytes + self.peak_bytes),
            self.grad_bytes + later.grad_bytes,
        )

    def __mul__(self, times: int) -> "Cost":
        peak = (times - 1) * max(self.saved_bytes, self.grad_bytes) + self.peak_bytes
        return Cost(
            self.counts * times, self.recompute * times, self.saved_bytes * times, peak, self.grad_bytes * times
        )

    def recomputed(self, input_bytes: float) -> "Cost":
        """Saves only its inputs, and runs forward a second time."""
        peak = max(self.peak_bytes, input_bytes)
        return Cost(self.counts + self.recompute, NOTHING, input_bytes, peak, self.grad_bytes)

    def never_recomputed(self) -> "Cost":
        """For operators whose result is saved anyway, or which the backward pass does not read."""
        return Cost(self.counts, NOTHING, self.saved_bytes, self.peak_bytes, self.grad_bytes)


def ring(size: int) -> float:
    """The share of a whole tensor that each of `size` ranks sends to gather it, or to reduce and scatter it."""
    return (size - 1) / size


class LocalParam(NamedTuple):
    """A parameter as one rank computes with it."""

    size: int
    rows: int  # the length of its first axis
    trained: bool


class CostContext:
    """One rank's walk through some layers, in the order of the forward pass. Sizes count elements, not bytes.

    `requires_grad` turns true once a layer has a trained parameter. Layers before that have no backward cost.
    """

    def __init__(self, run: Execution, params: Mapping[str, LocalParam], hidden: int, requires_grad: bool) -> None:
        self.run, self.mesh, self.kernels = run, run.mesh, run.kernels
        self.params, self.requires_grad = params, requires_grad
        self.itemsize = DTYPE_BYTES[run.precision]
        self.kernel_costs = kernel_costs(self.itemsize)
        self.tokens = run.micro_batch_size * run.seq_length // run.mesh.cp
        self.sp_tokens = self.tokens * run.mesh.shards("tokens") // run.mesh.shards("sp_tokens")
        self.sequence_parallel = self.sp_tokens < self.tokens
        # The size of the hidden states: as a rank holds them between layers, and as it gathers them for a product.
        self.hidden_states, self.gathered = self.sp_tokens * hidden, self.tokens * hidden

    def passes(self, forward: OpCounts, backward: OpCounts, saved: float = 0, scratch: float = 0) -> Cost:
        if not self.requires_grad:
            return Cost(forward, forward, 0, scratch)
        return Cost(forward + backward, forward, saved, saved + scratch)

    def kernel(self, name: str, size: float) -> Cost:
        if not size:
            return Cost()
        forward, backward, saved, scratch, launches = self.kernel_costs[name]
        return self.passes(
            OpCounts(traffic=forward * size, launches=launches[0]),
            OpCounts(traffic=backward * size, launches=launches[1]),
            saved * size,
            scratch * size,
        )

    def cheap_kernel(self, name: str, outputs: int, inputs: int, saves_output: bool) -> Cost:
        """A norm or an activation, which `recompute: selective` runs again in the backward pass."""
        cost = self.kernel(name, outputs) + self.save(outputs * saves_output)
        saves_only_its_input = name.startswith("fused_") and not saves_output
        return cost if saves_only_its_input else self.recomputed("selective", cost, inputs)

    def dropout(self, rate: float, size: int) -> Cost:
        return self.kernel("dropout", size) if rate else Cost()

    def matmul(self, name: str, tokens: int, input_grad: bool) -> Cost:
        weight = self.params[name]
        self.requires_grad |= weight.trained
        flops, gradient = 2 * tokens * weight.size, self.itemsize * weight.size * weight.trained
        product = OpCounts(flops, launches=1)
        return self.passes(product, product * (input_grad + weight.trained), 0, gradient)

    def save(self, size: int) -> Cost:
        return Cost(saved_bytes=self.itemsize * size, peak_bytes=self.itemsize * size)

    def recomputed(self, under: str, cost: Cost, inputs: int) -> Cost:
        return cost.recomputed(self.itemsize * inputs) if self.run.recompute == under and self.requires_grad else cost

    def collective(self, sent: OpCounts) -> Cost:
        """Its gradient sends as much."""
        return self.passes(sent, sent)

    def all_gather(self, itemsize: int, saved: bool, width: int | None = None) -> Cost:
        """Makes sequence-parallel hidden states whole, or a tensor of another `width`."""
        if not self.sequence_parallel:
            return Cost()
        size = itemsize * (self.tokens * width if width else self.gathered)
        return self._over_mp(size * ring(self.mesh.mp)) + Cost(saved_bytes=size * saved, peak_bytes=size)

    def reduce(self) -> Cost:
        """The sum over mp that ends a row-parallel product: a reduce-scatter, or an all-reduce, which is two rings."""
        rings = 1 if self.sequence_parallel else 2
        return self._over_mp(self.itemsize * self.gathered * ring(self.mesh.mp) * rings)

    def _over_mp(self, size: float) -> Cost:
        """MindSpore can run a weight's gradient beside just over half of those going backward."""
        overlaps = 0.55 * self.kernels.overlap_wgrad
        return self.passes(OpCounts(mp=size), OpCounts.sending("mp", size, overlaps))

    def summed(self, terms: int, size: int) -> Cost:
        """The sum of a tensor's gradients from each of its uses."""
        return Cost(OpCounts(traffic=self.itemsize * summing(terms) * size, launches=terms > 1 and size > 0))


class KernelCost(NamedTuple):
    """The bytes that a composition of operators moves and holds, for each element of the tensor that it acts on."""

    forward: float  # read and written
    backward: float
    saved: float = 0  # from the forward pass for the backward pass
    scratch: float = 0  # alive beside that, at the worst moment
    launches: tuple[int, int] = (1, 1)  # in each pass, whatever the size


@functools.cache
def kernel_costs(w: int) -> dict[str, KernelCost]:
    """`w` is the bytes of the compute type.

    These are read off the compiled graphs, and `tests/planning/test_against_compile.py` holds them to those.
    """
    cast = 0 if w == 4 else w + 4  # to or from fp32
    return {
        "residual": KernelCost(3 * w, 3 * w, 0, w, launches=(0, 1)),
        "add": KernelCost(3 * w, 0, launches=(1, 0)),
        "bias": KernelCost(2 * w, w),
        "frozen_bias": KernelCost(2 * w, 0, launches=(1, 0)),
        "scale": KernelCost(2 * w, 2 * w),
        "copy": KernelCost(2 * w, 2 * w),
        "dropout": KernelCost(6 * w + 10, 5 * w, w, 5, launches=(9, 2)),
        "layer_norm": KernelCost(2 * cast + 8, 2 * cast + 12, 4, 8, launches=(5, 5)),
        "rms_norm": KernelCost(2 * cast + 28, 2 * cast + 100, 8, 12, launches=(10, 18)),
        "fused_rms_norm": KernelCost(2 * w, 3 * w, w, 2 * w, launches=(1, 2)),
        "rope": KernelCost(11 * w, 12 * w, 0, 3 * w, launches=(5, 5)),
        "fused_rope": KernelCost(2 * w, 2 * w, 0, w),
        "partial_rope": KernelCost(5 * w, 8 * w, 0, 2 * w, launches=(6, 6)),  # to cut each head, and join it again
        # For each element of the activation's output.
        "gelu": KernelCost(2 * w, 4 * w, w, 2 * w),
        "swiglu": KernelCost(9 * w, 13 * w, 3 * w, 2 * w, launches=(3, 4)),
        "gate": KernelCost(5 * w, 9 * w, 3 * w, 2 * w, launches=(2, 4)),  # SwiGLU with gate and up apart, as under LoRA
        "fused_swiglu": KernelCost(3 * w, 5 * w, 2 * w, 3 * w),
        # For each score of plain attention, with the addition of the mask.
        "softmax": KernelCost(2 * cast + 16, 2 * cast + 12, 4, 8, launches=(4, 3)),
        # For each entry of a mask or a bias.
        "mask_from_segments": KernelCost(5, 0, 0, 3, launches=(3, 0)),
        "mask_from_tril": KernelCost(2, 0, 0, 1, launches=(1, 0)),
        "flash_mask": KernelCost(2, 0, 1, launches=(1, 0)),
        "plain_mask": KernelCost(13, 0, 4, 4, launches=(2, 0)),
        "flash_alibi": KernelCost(4 + cast, 0, w, 4, launches=(4, 0)),
        "bounded_distances": KernelCost(16, 0, launches=(3, 0)),
        "bounded_alibi": KernelCost(12 + cast, 0, w, 8 - w, launches=(3, 0)),
        "plain_alibi": KernelCost(4, 0, 4, launches=(3, 0)),
        "exchange": KernelCost(0, 0, launches=(4, 4)),  # the back end lays out what Ulysses sends
        "narrow_router": KernelCost(0, 3 * w, w, w, launches=(1, 1)),
        # For each element of a look-up's result.
        "sum_repeats": KernelCost(0, 2 * cast + 8 if cast else 0, 0, 8 if cast else 0, launches=(0, 8)),
        # MoE: for each element of the hidden states, of the slots, and of the tokens' choices; each token and slot.
        "router": KernelCost(cast, cast + 3 * w, 4, 4, launches=(2, 3)),
        "dispatch": KernelCost(6 * w, 6 * w, w, 2 * w, launches=(4, 4)),
        "combine": KernelCost(4 * w, 8 * w, w, 2 * w, launches=(4, 6)),
        "queue": KernelCost(10, 0, 0, 5, launches=(25, 10)),  # the router's search for each slot's token
        # Dropless: for each token and expert, and for each choice and expert.
        "scores": KernelCost(60, 80, 12, launches=(15, 15)),
        "group_limit": KernelCost(12, 0, launches=(8, 0)),
        "one_hot": KernelCost(10, 0, 0, 5, launches=(3, 0)),
        # For each logit, and each element of the head's weight.
        "logits": KernelCost(cast + 8, 0, launches=(2, 0)),  # to their softmax
        "padding": KernelCost(8, 0, launches=(1, 0)),
        "loss": KernelCost(w, cast, launches=(16, 22)),  # all but two of its kernels act on a number a token
        "scale_logits": KernelCost(0, 8, launches=(0, 0)),
        "one_hot_term": KernelCost(0, 26, launches=(0, 2)),
        "combine_chunks": KernelCost(0, 0, launches=(10, 0)),
        "blank_ids": KernelCost(2 * w, 2 * w, launches=(6, 1)),
        "z_loss": KernelCost(0, 0, launches=(3, 9)),
        "fused_norm_head": KernelCost(2 * w, 3 * w, w, 0, launches=(2, 2)),
        # This one's backward pass outlives its output.
        "norm_head": KernelCost(2 * cast + 20, 2 * cast + 68, 4 + w, 12 - w, launches=(8, 14)),
    }


def summing(terms: int) -> int:
    """The tensors that adding up `terms` gradients reads and writes."""
    return terms + 1 if terms > 1 else 0
