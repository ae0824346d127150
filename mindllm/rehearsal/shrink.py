"""A model small enough to replay, with the layout and the options of the real one."""

import itertools
import math
from dataclasses import replace
from typing import Any

from mindllm.config.cluster import FusedConfig, ParallelConfig
from mindllm.config.schema import Config
from mindllm.config.section import changed
from mindllm.errors import counted
from mindllm.mesh import Mesh
from mindllm.planning.checks import ep_ranks, is_partitionable
from mindllm.planning.chips import find_chip
from mindllm.planning.kernels import execution
from mindllm.planning.search import with_loss_chunks
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import decoder_spec
from mindllm.spec.execution import ALIBI_ROWS
from mindllm.spec.placement import padded_vocab

MAX_CARDS = 24  # each rank takes seconds to compile
_SHRUNK_CARDS = 16


def shrink(config: Config, arch: Architecture, max_cards: int = MAX_CARDS) -> tuple[Config, Architecture, list[str]]:
    """The small job, and a note for each thing in which it differs from the real one."""
    config = with_loss_chunks(config, arch, find_chip(config.chip))
    parallel = _layout(config.parallel, arch, max_cards)
    kernels = execution(config, arch, find_chip(config.chip)).kernels
    mesh = Mesh.of(parallel).for_heads(arch.kv_heads // config.parallel.mp * parallel.mp)  # as many heads a card
    sizes: dict[str, Any] = decoder_spec(arch).shrunk(mesh)
    sizes["vocab"] += padded_vocab(arch.vocab, Mesh.of(config.parallel)) > arch.vocab  # a padded one stays so
    small = replace(arch, **sizes, **_layers(arch, sum(parallel.stage_layers or ())))
    # Past this length, flash attention takes ALiBi in another form.
    is_long = arch.position_scheme == "alibi" and kernels.flash_attention and not config.data.isolates_samples
    length = ALIBI_ROWS + 16 if is_long and config.data.seq_length > ALIBI_ROWS else 16
    length = max(math.ceil(length / (ways := parallel.mp * parallel.cp)), 4) * ways
    micro_batch = min(config.micro_batch, 2)
    micro_batches = min(config.accumulation, parallel.pp + 1)  # one more than fills the pipeline
    if parallel.interleave > 1:  # they go round in groups of one a stage
        micro_batches = parallel.pp * min(config.accumulation // config.parallel.pp, 2)
    shrunk = changed(
        config,
        parallel=parallel,
        data={"seq_length": length},
        train={"micro_batch": micro_batch, "global_batch": parallel.dp * micro_batch * micro_batches},
        ascend={"fused": FusedConfig(**{name: getattr(kernels, name) for name in FusedConfig.model_fields})},
    )
    notes = [
        f"Shrunk to {small.layers} layers of width {small.hidden} with {small.heads} heads, a vocabulary of "
        f"{small.vocab}, and {counted(micro_batches, 'micro-batch')} of {counted(micro_batch, 'row')} of {length} "
        "tokens a rank."
    ]
    if parallel.cards < config.parallel.cards:
        notes.append(
            f"The layout was shrunk too, from {describe(config.parallel)} to {describe(parallel)}, so the real one "
            "is not itself proven. `mindllm compile` builds it."
        )
    # A window or a dynamic scaling that acts on the real rows acts on the short ones too.
    window = length // 2 - 1 if 0 < arch.sliding_window < config.data.seq_length else 0
    positions = length // 2 if arch.positions < min(arch.context, config.data.seq_length) else length
    return shrunk, replace(small, positions=positions, sliding_window=window), notes


def _layers(arch: Architecture, count: int) -> dict[str, Any]:
    """Where layers differ, the first keeps the kind that comes first."""
    dense = range(min(len(arch.dense_layers), 1, count - 1) if arch.expert_layers else count * arch.is_dropless)
    return {"layers": count, "dense_layers": tuple(dense), "full_attention_layers": min(arch.full_attention_layers, 1)}


def describe(parallel: ParallelConfig) -> str:
    others = ", ".join(f"{key} {value}" for key in ("ep", "interleave") if (value := getattr(parallel, key)) > 1)
    return parallel.degrees + f" ({others})" * bool(others)


def _layout(parallel: ParallelConfig, arch: Architecture, max_cards: int) -> ParallelConfig:
    degrees = {"mp": parallel.mp, "pp": parallel.pp, "cp": parallel.cp, "dp": parallel.dp}
    if parallel.cards > max_cards:
        limit = min(max_cards, _SHRUNK_CARDS)
        smaller = itertools.product(*(range(1, min(degree, limit) + 1) for degree in degrees.values()))
        valid = [sizes for sizes in smaller if math.prod(sizes) <= limit and is_partitionable(math.prod(sizes))]
        # Keep every kind of split if possible, then as much of mp and pp as possible.
        degrees = dict(zip(degrees, max(valid, key=lambda sizes: (-sizes.count(1), sizes)), strict=True))
    layers = arch.layers
    chunks = Mesh.of(parallel).chunks(layers)
    counts = [len(chunk.layers) for chunk in chunks]
    remaining = [len(chunk.layers) for chunk in chunks if chunk.stage >= parallel.pp - degrees["pp"]]
    # Uneven stages stay uneven, and a single stage keeps a layer that feeds another.
    kept = [1 + (count > min(counts)) for count in remaining] if degrees["pp"] > 1 else [min(layers, 2)]
    if arch.experts and not arch.is_dropless and min(counts) > 1:  # every stage keeps both kinds of layer
        kept = [2] * len(kept)
    if arch.dense_layers and counts[0] > 1:  # so that a router's statistics cross to the next stage
        kept[0] = 2
    small = changed(parallel, **degrees, interleave=len(kept) // degrees["pp"], stage_layers=tuple(kept))
    return changed(small, ep=math.gcd(parallel.ep, ep_ranks(small, arch)))
