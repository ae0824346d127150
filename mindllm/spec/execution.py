"""How a model is run: all that its cells and its costs depend on, besides its spec."""

from dataclasses import dataclass, field
from typing import Literal

from mindllm.mesh import Mesh

ALIBI_ROWS = 1024  # for longer causal sequences, flash attention takes only the last rows of the bias
MAX_SAMPLES = 1024  # whose lengths flash attention takes at once. Each row's padding counts as one.
FP16_MAX = 65504.0
DTYPE_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}


@dataclass(frozen=True)
class Kernels:
    """Which quicker forms a graph uses, and why any fused kernel that was wanted is not."""

    flash_attention: bool = False
    varlen_attention: bool = False  # flash attention that takes the samples' lengths, and no mask of their size
    flash_decoding: bool = False  # attention over the KV cache, which reads each slot only as far as it is filled
    rms_norm: bool = False
    rope: bool = False
    swiglu: bool = False
    adamw: bool = False
    grouped_matmul: bool = False  # without it, every dropless expert computes every token
    notices: tuple[str, ...] = ()
    bounded_alibi: bool = False  # flash attention's bias held within fp16's range
    overlap_wgrad: bool = False  # the products that make weights' gradients run beside the backward pass's collectives
    mixed_types: bool = False  # a card's norm widens its operand as it reads, and its copy rounds as it writes

    # The first-generation 910 has no product in fp32, and by CANN's manual no aclnnScatterAdd.
    narrow_router: bool = False  # the router's scores multiplied in fp16
    one_hot: bool = False  # the loss's gradient with a one-hot term

    # On CPU, each of these is several times quicker than the form that a card runs.
    adam: bool = False  # the Adam kernel, with the decay apart
    sigmoid_gelu: bool = False  # GELU written with a sigmoid
    flat_softmax: bool = False  # attention's softmax over two axes, not four
    sum_by_rows: bool = False  # a matrix summed one axis at a time
    rms_gradient: bool = False  # RMSNorm with a gradient of its own
    thin_matmul: bool = False  # in decoding, a product of a few rows with the weight as its first operand
    clear_and_add: bool = False  # the KV cache written by two operators that work in place
    cut_cache: bool = False  # attention over a copy of the KV cache's filled positions, of a dynamic length
    tiled_operands: bool = False  # arithmetic on operands of one shape, for which a kernel keeps no table of indices


@dataclass(frozen=True, kw_only=True)
class Execution:
    mesh: Mesh = field(default_factory=Mesh)
    kernels: Kernels = field(default_factory=Kernels)
    precision: str = "fp32"
    micro_batch_size: int = 1  # sequences, on one data-parallel rank
    seq_length: int
    mask: Literal["tril", "segments"] = "segments"  # what the batch brings: the mask itself, or ids to make it from
    isolates_samples: bool = False  # a packed sample may not attend to the ones before it
    recompute: Literal["none", "selective", "full"] = "none"
    loss_chunks: int = 1  # of a rank's share of the vocabulary
    micro_batches: int = 1  # in one optimizer step
    has_accumulators: bool = False
    shard_accumulators: bool = False

    @property
    def has_dense_mask(self) -> bool:
        """Whether attention takes a mask of seq x seq."""
        return not self.kernels.flash_attention or (self.isolates_samples and not self.kernels.varlen_attention)

    @property
    def alibi_rows(self) -> int:
        """The queries that ALiBi's bias is made for."""
        return self.seq_length if self.has_dense_mask else min(self.seq_length, ALIBI_ROWS)
