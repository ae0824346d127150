"""The `parallel` and `ascend` blocks."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from mindllm.config.section import Count, Degree, LocalFolder, Positive, Section, Whole


class ParallelConfig(Section):
    dp: Degree = 1
    """Data-parallel degree."""
    cp: Degree = 1
    """Context-parallel degree: splits each row's tokens."""
    mp: Degree = 1
    """Model-parallel degree: splits heads, feed-forward width and vocabulary."""
    pp: Degree = 1
    """Pipeline stages."""
    interleave: Degree = 1
    """Chunks of layers on each stage, as Megatron's virtual stages. The pipeline idles that many times less, but sends
    that many times more and holds more activations."""
    ep: Degree = 1
    """Expert-parallel degree: splits the experts over this many of a stage's dp x cp x mp ranks, or for `gpt_moe` of
    its data-parallel ranks. It adds no cards."""
    stage_layers: tuple[Count, ...] | None = None
    """Layers in each of the pp x interleave chunks, in the order of the layers. Default: as even as possible, with the
    fewest in the last stage and then the first."""
    shard_optimizer: bool = False
    """Split weights, masters and moments over the dp x cp ranks."""
    shard_accumulators: bool = False
    """Split the gradient accumulators too. It saves memory, and reduces gradients once a micro-batch."""
    fp32_reduce: bool = False
    """Sum gradients over the data-parallel ranks in fp32 even with one micro-batch, as accumulation always does."""
    sequence: bool = False
    """Split the hidden states' tokens over the model-parallel ranks."""
    recompute: Literal["none", "selective", "full"] = "none"
    """Recompute the cheap, large activations (`selective`) or whole layers (`full`) in the backward pass."""
    loss_chunks: Annotated[int, Field(ge=1, le=64)] | None = None
    """The loss holds the logits of one of so many chunks of the vocabulary at a time, and recomputes them. Default: 1,
    or 8 if a card would be too full with 1."""

    @property
    def cards(self) -> int:
        return self.dp * self.cp * self.mp * self.pp

    @property
    def degrees(self) -> str:
        """The factors of `cards`, in words."""
        return f"dp {self.dp} x {f'cp {self.cp} x ' * (self.cp > 1)}mp {self.mp} x pp {self.pp}"

    def unset(self, *keys: str) -> str:
        """The overrides that set these degrees to 1, if they are not."""
        return "".join(f" parallel.{key}=1" for key in keys if getattr(self, key) > 1)


class FusedConfig(Section):
    flash_attention: bool = True
    """Use the flash attention kernel."""
    varlen_attention: bool = True
    """Give that kernel the lengths of packed samples (TND) in place of a mask. It needs `data.mask: segments`."""
    rms_norm: bool = True
    """Use the fused RMSNorm kernel."""
    rope: bool = True
    """Use the fused rotary embedding kernel."""
    swiglu: bool = True
    """Use the fused SwiGLU kernel."""
    adamw: bool = True
    """Use the fused AdamW kernel."""


def _taken_by_hccl(seconds: int) -> int:
    if not 120 <= seconds <= 7200:
        raise ValueError("HCCL takes 120 to 7,200 seconds. Choose a number in that range, or remove this key")
    return seconds


class AscendConfig(Section):
    fused: FusedConfig = FusedConfig()
    """Off switches for the fused kernels. Outside its limits, a kernel gives way to its plain composition."""
    mc2: bool = False
    """Fuse the collectives over mp into their matmuls, with CANN's MC2 kernels."""
    sink: bool = True
    """Feed batches through the card's data queue."""
    max_memory_gb: Positive | None = None
    """The size of MindSpore's memory pool. Default: 58 on 64 GB cards, 30 on a 910A and 27 on a 910B4."""
    jit_level: Literal["O0", "O1"] = "O0"
    """MindSpore's optimisation level. `O1` fuses operators, also on CPU, and takes longer to compile."""
    connect_timeout: Annotated[int, AfterValidator(_taken_by_hccl)] | None = None
    """Seconds that a rank waits for the others to form a group, from 120 to 7200. It sets two variables. Default:
    `MS_NODE_TIMEOUT`, else 1800, and `HCCL_CONNECT_TIMEOUT`, else 7200."""
    collective_timeout: Count | None = None
    """Seconds that a collective may take, which includes waiting for a rank that saves or downloads. At most 17340 on a
    first-generation 910. Default: `HCCL_EXEC_TIMEOUT`, else 7200."""
    operator_timeout: Count | None = None
    """Seconds that an operator may take. Default: MindSpore's."""
    device_id: Whole | None = None
    """The card of a one-card run. Under msrun, the launcher assigns the cards."""
    deterministic: bool = False
    """Make runs repeat bit for bit, at a cost in speed."""
    compile_cache: LocalFolder | None = None
    """A local folder that keeps the compiled step, so that a restart with the same settings is quicker. Also on CPU."""
    save_graphs: bool = False
    """Write MindSpore's intermediate graphs to `output_dir/graphs`."""
    profile_steps: tuple[Count, Count] | None = None
    """The first and last step to profile, into `output_dir/profile`."""
    profile_extras: tuple[Literal["memory", "communication"], ...] = ()
    """What the profile of a card also records."""
