"""What part of a step costs, how the costs of parts add up, and the terms in which a layer states its own."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mindllm.spec.execution import DTYPE_BYTES, Execution


@dataclass(slots=True)
class OpCounts:
    """One rank's counts, as `mindllm compile` defines them."""

    matmul: float = 0  # FLOPs
    attention: float = 0  # FLOPs inside flash attention, counting the masked half too
    traffic: float = 0  # bytes read and written by every other operator
    # Bytes sent, by the mesh axis of the group.
    mp: float = 0
    ep: float = 0
    edp: float = 0
    dp: float = 0
    pp: float = 0
    folded_ep: float = 0
    folded_edp: float = 0

    @property
    def sent(self) -> dict[str, float]:
        return {axis: getattr(self, axis) for axis in ("mp", "ep", "edp", "dp", "pp", "folded_ep", "folded_edp")}

    def __add__(self, other: "OpCounts") -> "OpCounts":
        return OpCounts(
            self.matmul + other.matmul,
            self.attention + other.attention,
            self.traffic + other.traffic,
            self.mp + other.mp,
            self.ep + other.ep,
            self.edp + other.edp,
            self.dp + other.dp,
            self.pp + other.pp,
            self.folded_ep + other.folded_ep,
            self.folded_edp + other.folded_edp,
        )

    def __mul__(self, times: float) -> "OpCounts":
        return OpCounts(
            self.matmul * times,
            self.attention * times,
            self.traffic * times,
            self.mp * times,
            self.ep * times,
            self.edp * times,
            self.dp * times,
            self.pp * times,
            self.folded_ep * times,
            self.folded_edp * times,
        )


@dataclass(slots=True)
class Cost:
    """Both passes of some consecutive operators, over one micro-batch."""

    counts: OpCounts = field(default_factory=OpCounts)
    recompute: OpCounts = field(default_factory=OpCounts)  # what recomputing them would add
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
        return Cost(self.counts + self.recompute, OpCounts(), input_bytes, peak, self.grad_bytes)

    def never_recomputed(self) -> "Cost":
        """For operators whose result is saved anyway, or which the backward pass does not read."""
        return Cost(self.counts, OpCounts(), self.saved_bytes, self.peak_bytes, self.grad_bytes)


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
        self.tokens = run.micro_batch_size * run.seq_length
        self.sp_tokens = self.tokens * run.mesh.shards("tokens") // run.mesh.shards("sp_tokens")
        self.sequence_parallel = self.sp_tokens < self.tokens
        # The size of the hidden states: as a rank holds them between layers, and as it gathers them for a product.
        self.hidden_states, self.gathered = self.sp_tokens * hidden, self.tokens * hidden

    def passes(self, forward: OpCounts, backward: OpCounts, saved: float = 0, scratch: float = 0) -> Cost:
        if not self.requires_grad:
            return Cost(forward, forward, 0, scratch)
        return Cost(forward + backward, forward, saved, saved + scratch)

    def kernel(self, name: str, size: int) -> Cost:
        forward, backward, saved, scratch = self.kernel_costs[name]
        return self.passes(
            OpCounts(traffic=forward * size), OpCounts(traffic=backward * size), saved * size, scratch * size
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
        return self.passes(OpCounts(flops), OpCounts(flops * (input_grad + weight.trained)), 0, gradient)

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
        return self.collective(OpCounts(mp=size * ring(self.mesh.mp))) + Cost(saved_bytes=size * saved, peak_bytes=size)

    def reduce(self) -> Cost:
        """The sum over mp that ends a row-parallel product: a reduce-scatter, or an all-reduce, which is two rings."""
        rings = 1 if self.sequence_parallel else 2
        return self.collective(OpCounts(mp=self.itemsize * self.gathered * ring(self.mesh.mp) * rings))


class KernelCost(NamedTuple):
    """The bytes that a composition of operators moves and holds, for each element of the tensor that it acts on."""

    forward: float  # read and written
    backward: float
    saved: float = 0  # from the forward pass for the backward pass
    scratch: float = 0  # alive beside that, at the worst moment


@functools.cache
def kernel_costs(w: int) -> dict[str, KernelCost]:
    """`w` is the bytes of the compute type.

    These are read off the compiled graphs, and `tests/planning/test_against_compile.py` holds them to those.
    """
    cast = 0 if w == 4 else w + 4  # to or from fp32
    return {
        "residual": KernelCost(3 * w, 3 * w, 0, w),
        "add": KernelCost(3 * w, 0),
        "bias": KernelCost(2 * w, w),
        "frozen_bias": KernelCost(2 * w, 0),
        "scale": KernelCost(2 * w, 2 * w),
        "copy": KernelCost(2 * w, 2 * w),
        "dropout": KernelCost(6 * w + 10, 5 * w, w, 5),
        "layer_norm": KernelCost(2 * cast + 8, 2 * cast + 12, 4, 8),
        "rms_norm": KernelCost(2 * cast + 28, 2 * cast + 100, 8, 12),
        "fused_rms_norm": KernelCost(2 * w, 3 * w, w, 2 * w),
        "rope": KernelCost(11 * w, 12 * w, 0, 3 * w),
        "fused_rope": KernelCost(2 * w, 2 * w, 0, w),
        "partial_rope": KernelCost(5 * w, 8 * w, 0, 2 * w),  # beside the turning: to cut each head, and join it again
        # For each element of the activation's output.
        "gelu": KernelCost(2 * w, 4 * w, w, 2 * w),
        "swiglu": KernelCost(9 * w, 13 * w, 3 * w, 2 * w),
        "gate": KernelCost(5 * w, 9 * w, 3 * w, 2 * w),  # SwiGLU with gate and up apart, as under LoRA
        "fused_swiglu": KernelCost(3 * w, 5 * w, 2 * w, 3 * w),
        # For each score of plain attention, with the addition of the mask.
        "softmax": KernelCost(2 * cast + 16, 2 * cast + 12, 4, 8),
        # For each entry of a mask or a bias.
        "mask_from_segments": KernelCost(5, 0, 0, 3),
        "mask_from_tril": KernelCost(2, 0, 0, 1),
        "flash_mask": KernelCost(2, 0, 1),
        "plain_mask": KernelCost(13, 0, 4, 4),
        "flash_alibi": KernelCost(4 + cast, 0, w, 4),
        "bounded_distances": KernelCost(16, 0),
        "bounded_alibi": KernelCost(12 + cast, 0, w, 8 - w),
        "plain_alibi": KernelCost(4, 0, 4),
        "narrow_router": KernelCost(0, 3 * w, w, w),
        "sum_repeats": KernelCost(0, 2 * cast + 8 if cast else 0, 0, 8 if cast else 0),  # of a look-up's result
        # MoE: for each element of the hidden states, of the slots, and of the tokens' choices; each token and slot.
        "router": KernelCost(cast, cast + 3 * w, 4, 4),
        "dispatch": KernelCost(6 * w, 6 * w, w, 2 * w),
        "combine": KernelCost(4 * w, 8 * w, w, 2 * w),
        "queue": KernelCost(10, 0, 0, 5),  # the router's search for each slot's token
        # Dropless: for each token and expert, and for each choice and expert.
        "scores": KernelCost(60, 80, 12),
        "group_limit": KernelCost(12, 0),
        "one_hot": KernelCost(10, 0, 0, 5),
        # For each logit, and each element of the head's weight.
        "loss": KernelCost(cast + w + 24, cast + 16, 4, 4 + w),  # in some orders, the logits are freed sooner
        "one_hot_loss": KernelCost(cast + w + 24, cast + 34, 4, 8),
        "z_loss": KernelCost(4, cast + 3 * w + 22, 4 - w, 4),
        "padding": KernelCost(12 - w, 0),
        "norm_head": KernelCost(2 * cast + 20, 2 * cast + 68, 4 + w, 12 - w),  # its backward pass outlives its output
        "fused_norm_head": KernelCost(2 * w, 3 * w, w, 0),
    }


def summing(terms: int) -> int:
    """The tensors that adding up `terms` gradients reads and writes."""
    return terms + 1 if terms > 1 else 0
