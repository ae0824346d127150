"""The one place that chooses between each plain composition and a quicker form: on Ascend, a fused kernel."""

from dataclasses import replace

from mindllm.config.cluster import FusedConfig
from mindllm.config.schema import Config
from mindllm.mesh import Mesh
from mindllm.planning.chips import Chip
from mindllm.spec.architecture import Architecture
from mindllm.spec.attention import AttentionSpec, CoreAttentionSpec
from mindllm.spec.decoder import decoder_spec
from mindllm.spec.execution import FP16_MAX, Execution, Kernels

CPU_KERNELS = Kernels(
    adam=True,
    sigmoid_gelu=True,
    flat_softmax=True,
    sum_by_rows=True,
    rms_gradient=True,
    thin_matmul=True,
    clear_and_add=True,
    cut_cache=True,
    tiled_operands=True,
)
_MAX_GROUP = 64  # query heads to a key head, in the kernels for decoding


def flash_alibi_overflows(run: Execution, arch: Architecture) -> bool:
    """Flash attention takes the bias in the compute type and times √d, which for far keys can be too much for fp16."""
    power = 1 << (arch.heads.bit_length() - 1)
    steepest = 2 ** ((-8 if arch.heads == power else -4) / power)
    largest = steepest * arch.head_size**0.5 * (run.seq_length - 1)
    return arch.position_scheme == "alibi" and run.precision == "fp16" and largest > FP16_MAX


def _can_overlap_wgrad(run: Execution, arch: Architecture) -> bool:
    """MindSpore then puts each gradient after the sum of the one before: a cycle, if one kernel makes two of them.

    Where the backward pass itself sums over dp, it would also hold every layer's operands for the end. It needs flash
    attention too, or it takes the keys for a weight.
    """
    sums_later = run.mesh.dp_cp == 1 or (run.has_accumulators and not run.shard_accumulators)
    return arch.norm == "rms" and sums_later


def _can_flash_decode(attention: CoreAttentionSpec, arch: Architecture) -> bool:
    """The kernel for one token takes no window. Latent attention's keys, which are its values, are too wide."""
    is_plain = isinstance(attention, AttentionSpec) and not (attention.alibi or arch.sliding_window)
    return is_plain and arch.heads <= _MAX_GROUP * arch.kv_heads


def choose_kernels(run: Execution, arch: Architecture, chip: Chip | None, allowed: FusedConfig) -> Kernels:
    """`chip` is None on CPU."""
    if chip is None:
        return CPU_KERNELS
    heads, attention = arch.heads // run.mesh.shards("heads"), decoder_spec(arch).blocks[-1].attention
    size, value_size = attention.head_dim, attention.value_dim
    # For each kernel that the model could use: its documented limits, and whether the run is within each.
    limits: dict[str, dict[str, bool]] = {
        "flash_attention": {
            "fp16 or bf16": run.precision != "fp32",
            "a head size that is a multiple of 16, up to 512": size % 16 == value_size % 16 == 0 and size <= 512,
            "values that are no wider than keys": value_size <= size,
            "a model without ALiBi, or without a sliding window": not (
                attention.alibi and attention.slides_within(run.seq_length)
            ),
            "at most 256 heads a card": heads <= 256,
            "at most 2,048 rows a micro-batch": run.micro_batch_size <= 2048,
            "at most 524,288 tokens a row": run.seq_length <= 512 * 1024,
            "model.dropout 0, as the kernel cannot take our masks": arch.dropout == 0,
        },
        "adamw": {},
    }
    has_flash = allowed.flash_attention and not chip.first_generation and all(limits["flash_attention"].values())
    if has_flash and run.isolates_samples and run.mask == "segments":
        limits["varlen_attention"] = {
            "a model without ALiBi": not attention.alibi,
            "at most 1,048,576 tokens a micro-batch": run.micro_batch_size * run.seq_length <= 2**20,
        }
    if arch.norm == "rms":
        limits["rms_norm"] = {}
    if arch.position_scheme == "rope":
        limits["rope"] = {
            "a head size below 896": arch.rope_size < 896,
            "under 1,000 rows a micro-batch and heads a card": max(run.micro_batch_size, heads) < 1000,
            "fewer rows a micro-batch than tokens a row": run.micro_batch_size < max(run.seq_length // run.mesh.cp, 2),
        }
    if arch.activation == "swiglu":
        limits["swiglu"] = {}

    chosen, notices = {}, []
    for kernel, conditions in limits.items():
        conditions = {"a 910B": not chip.first_generation, **conditions}
        unmet = [condition for condition, holds in conditions.items() if not holds]
        wanted = getattr(allowed, kernel)
        chosen[kernel] = wanted and not unmet
        if wanted and unmet:
            notices.append(f"{kernel}: using the plain composition, because the fused kernel needs {unmet[0]}")
    chosen["bounded_alibi"] = chosen["flash_attention"] and flash_alibi_overflows(run, arch)
    chosen["flash_decoding"] = chosen["flash_attention"] and _can_flash_decode(attention, arch)
    chosen["overlap_wgrad"] = chosen["flash_attention"] and _can_overlap_wgrad(run, arch)
    chosen |= {"grouped_matmul": arch.is_dropless, "mixed_types": True}
    return Kernels(**chosen, notices=tuple(notices), narrow_router=chip.first_generation, one_hot=chip.first_generation)


def execution(config: Config, arch: Architecture, chip: Chip | None) -> Execution:
    """All that cells and costs take from a config."""
    run = Execution(
        mesh=Mesh.of(config.parallel).for_heads(decoder_spec(arch).blocks[0].attention.kv_heads),
        precision=config.train.precision,
        micro_batch_size=config.micro_batch,
        seq_length=config.data.seq_length,
        mask=config.data.mask,
        isolates_samples=config.data.isolates_samples,
        recompute=config.parallel.recompute,
        loss_chunks=config.parallel.loss_chunks or 1,
        micro_batches=config.accumulation,
        has_accumulators=config.has_accumulators,
        shard_accumulators=config.shards_accumulators,
    )
    return replace(run, kernels=choose_kernels(run, arch, chip, config.ascend.fused))
