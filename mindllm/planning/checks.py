"""Arithmetic checks of a layout, made before anything is compiled."""

import math
from collections.abc import Iterable, Iterator

from mindllm.config.cluster import ParallelConfig
from mindllm.config.schema import Config
from mindllm.mesh import Mesh
from mindllm.planning.chips import Chip, chip_named, unknown_chip
from mindllm.planning.kernels import execution
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import decoder_spec, logical_tensors
from mindllm.spec.params import is_frozen
from mindllm.spec.placement import placed_params

Issue = tuple[str, str]  # the key to change, and what is wrong
_LABELS = {"heads": "heads", "kv_heads": "key and value heads", "mlp": "feed-forward units"}
LARGEST_QUEUED_BATCH = 256 * 2**20
_BYTES_A_TOKEN = 28  # seven columns of 32 bits
_BYTES_FOR_DPO = 10  # two more, and at most half of a third


def check_layout(config: Config, arch: Architecture) -> list[Issue]:
    """Everything that makes this model impossible to run with these settings, each with the valid choices."""
    issues = check_split(config, arch)
    return issues if any(_experts(config, arch)) else [*issues, *_trained(config, arch)]


def check_split(config: Config, arch: Architecture) -> list[Issue]:
    """The checks that need no list of parameters, and so are quick."""
    return [
        *_experts(config, arch),
        *_model(config, arch),
        *_objective(config, arch),
        *_context(config, arch),
        *_stages(config, arch),
        *_batch(config),
        *_device(config),
    ]


def check_chip(config: Config, chip: Chip, trains: bool = True) -> list[Issue]:
    """What cards of this kind refuse, although a CPU may run the same config."""
    issues = []
    if chip.first_generation and config.train.precision != "fp16":
        lack = "has no bf16" if config.train.precision == "bf16" else "cannot multiply matrices in fp32"
        issues.append(("train.precision", f"the {chip.name} {lack}; choose fp16"))
    if chip.first_generation and (config.ascend.collective_timeout or 0) > 17_340:
        issues.append(("ascend.collective_timeout", f"on the {chip.name}, HCCL takes at most 17,340 s; lower it"))
    has_mc2 = chip.soc_name.startswith("Ascend910B") and config.parallel.mp in (2, 4, 8)
    if config.ascend.mc2 and config.parallel.mp > 1 and not has_mc2:
        issues.append(
            ("ascend.mc2", "CANN has all its kernels only on a 910B, for an mp of 2, 4 or 8; set it to false")
        )
    rows, length = config.train.global_batch // config.parallel.dp, config.data.seq_length
    size = rows * length * (_BYTES_A_TOKEN + _BYTES_FOR_DPO * bool(config.dpo) + length * (config.data.mask == "tril"))
    if trains and config.sinks and size > LARGEST_QUEUED_BATCH:
        cause = f"a rank's {rows} rows take {size / 2**20:,.0f} MiB a step, and the card's data queue carries 256"
        if config.data.mask == "tril":
            issues.append(("data.mask", f"with their masks, {cause}; set `mask: segments`, which trains the same"))
        else:
            issues.append(("ascend.sink", f"{cause}; set it to false"))
    return issues


def ep_ranks(parallel: ParallelConfig, arch: Architecture) -> int:
    """The ranks that ep must divide."""
    return parallel.dp * parallel.cp * parallel.mp if arch.is_dropless else parallel.dp


def _objective(config: Config, arch: Architecture) -> Iterator[Issue]:
    if config.dpo and arch.mtp_depth:
        yield "model.mtp_depth", "DPO trains no multi-token prediction; set it to 0"
    if config.dpo and config.data.seq_length < 2:
        yield "data.seq_length", "a row must hold both replies of a pair; raise it"


def _experts(config: Config, arch: Architecture) -> Iterator[Issue]:
    ep, ranks, chip = config.parallel.ep, ep_ranks(config.parallel, arch), chip_named(config.chip)
    if arch.is_dropless and chip and chip.first_generation and config.device != "cpu":
        yield "chip", f"the {chip.name} has no grouped product, which dropless experts need; choose a 910B or a 910C"
    if ep > 1 and not arch.experts:
        yield "parallel.ep", f"{arch.family} has no experts to split; remove this key"
    elif ranks % ep or arch.experts % ep:
        over = "dp x cp x mp" if arch.is_dropless else "parallel.dp"
        choices = _listed(divisors(math.gcd(ranks, arch.experts)))
        yield "parallel.ep", f"{ep} must divide both {over} ({ranks}) and the {arch.experts} experts; choose {choices}"
    elif arch.is_dropless and ep % (mp := config.parallel.mp) and mp % ep and not config.parallel.sequence:
        yield "parallel.ep", f"neither of ep {ep} and mp {mp} divides the other, which needs parallel.sequence: true"


def _model(config: Config, arch: Architecture) -> Iterator[Issue]:
    parallel, length = config.parallel, config.data.seq_length
    mesh, dims = Mesh.of(parallel), decoder_spec(arch).sharded_dims
    for dim in dims:
        if dim.size % mesh.shards(dim.axis):
            choices = _listed(divisors(math.gcd(*(dim.size for dim in dims))))
            yield (
                "parallel.mp",
                f"{parallel.mp} does not divide the model's {dim.size} {_LABELS[dim.axis]}; choose {choices}",
            )
            break
    if length % (ways := mesh.shards("sp_tokens") // mesh.dp):
        key, other = ("cp", "lower parallel.cp") if length % mesh.cp else ("sequence", "set parallel.sequence to false")
        remedy = f"make data.seq_length a multiple of {ways}, or {other}"
        yield f"parallel.{key}", f"rows of {length} tokens cannot be split {ways} ways; {remedy}"
    if arch.position_scheme == "learned" and length > arch.positions:
        yield "data.seq_length", f"the model has {arch.positions} learned positions; choose at most that many"


def _context(config: Config, arch: Architecture) -> Iterator[Issue]:
    cp, chip = config.parallel.cp, chip_named(config.chip)
    if cp > 1 and arch.experts and not arch.is_dropless:
        yield "parallel.cp", f"{arch.family}'s experts take their tokens from whole rows; remove this key"
    elif cp > 1 and chip:
        run = execution(config, arch, chip)
        has_band = run.isolates_samples and 0 < arch.sliding_window < run.seq_length
        if run.mesh.cp_gather > 1 and (run.has_dense_mask or has_band or arch.position_scheme == "alibi"):
            need = "gathering the keys needs flash attention (a 910B, 16 bits), data.mask: segments, no ALiBi, and no "
            need += "sliding window over packed rows"
            choices = _listed(divisors(max(arch.kv_heads // config.parallel.mp, 1)))
            yield "parallel.cp", f"{cp} does not divide a card's key heads, and {need}; or choose {choices}"


def _trained(config: Config, arch: Architecture) -> Iterator[Issue]:
    if arch.lora and "gate" in arch.lora.targets and arch.activation != "swiglu":
        yield "lora.targets", f"{arch.family}'s feed-forward has no gate, only up and down; remove it"
    patterns = config.train.freeze
    params = placed_params(decoder_spec(arch, patterns), Mesh()).values()
    if arch.lora and arch.is_dropless and not any(param.is_adapter for param in params):
        yield "lora.targets", "routed experts take no adapter, and there is no other feed-forward; adapt attention"
    for pattern in patterns:
        if not any(is_frozen(tensor, [pattern]) for tensor in logical_tensors(arch)):
            yield "train.freeze", f"{pattern!r} matches no tensor; write, say, 'embedding.*' or 'layers.0.attention.*'"
    for param in params:
        if len({is_frozen(tensor.name, patterns) for tensor in param.stored_as}) > 1:
            names = " and ".join(tensor.name for tensor in param.stored_as[:2])
            yield "train.freeze", f"{names} are trained as one matrix; freeze all of it or none"
            break
    if not any(param.trained for param in params):
        yield "train.freeze", "every tensor is frozen; leave some to train"
    elif not any(_stages(config, arch)):
        yield from _idle(config, arch)


def _idle(config: Config, arch: Architecture) -> Iterator[Issue]:
    """MindSpore needs something to train in each stage, and in each of the first stage's chunks."""
    patterns = config.train.freeze
    spec, mesh = decoder_spec(arch, patterns), Mesh.of(config.parallel)
    key, remedy = ("train.freeze", "freeze less") if patterns else ("lora.targets", "adapt attention too")
    staged = placed_params(spec, mesh)
    training = {param.stages[0] for param in staged.values() if param.trained}
    if idle := [stage for stage in range(mesh.pp) if stage not in training]:
        yield key, f"nothing is left to train in stage {idle[0]}; {remedy}, or use fewer stages"
    elif mesh.interleave > 1:
        embedding, *blocks, _ = (
            any(staged[param.name].trained for param in layer.params(prefix)) for prefix, layer in spec.named_layers
        )
        for _, segment, layers in mesh.chunks(arch.layers)[:: mesh.pp]:
            if not (any(blocks[layer] for layer in layers) or (embedding and segment == 0)):
                place = f"the chunk that starts at layer {layers.start}"
                yield key, f"nothing is left to train in {place}; {remedy}, or lower parallel.interleave"
                break


def _stages(config: Config, arch: Architecture) -> Iterator[Issue]:
    parallel = config.parallel
    chunks, counts = parallel.pp * parallel.interleave, parallel.stage_layers
    if parallel.pp > arch.layers:
        yield "parallel.pp", f"{parallel.pp} stages need as many layers; choose from 1 to {arch.layers}"
    elif parallel.pp == 1 < parallel.interleave:
        yield "parallel.interleave", "only a pipeline has stages to interleave; set it to 1, or raise parallel.pp"
    elif chunks > arch.layers:
        remedy = f"choose at most {arch.layers // parallel.pp}"
        yield "parallel.interleave", f"{chunks} chunks need as many layers, and the model has {arch.layers}; {remedy}"
    if counts and (len(counts) != chunks or sum(counts) != arch.layers):
        each = "chunk" if parallel.interleave > 1 else "stage"
        yield "parallel.stage_layers", f"give {chunks} counts, one a {each}, that add up to {arch.layers} layers"
    if parallel.shard_accumulators and not parallel.shard_optimizer:
        yield "parallel.shard_accumulators", "it needs parallel.shard_optimizer: true"
    elif parallel.shard_accumulators and parallel.fp32_reduce:
        yield "parallel.fp32_reduce", "shard_accumulators sums gradients in the compute type; drop one of the two"


def _batch(config: Config) -> Iterator[Issue]:
    rows, dp, pp = config.train.global_batch, config.parallel.dp, config.parallel.pp
    if rows % dp:
        remedy = f"make it a multiple of {dp}, or choose parallel.dp from {_listed(divisors(rows))}"
        yield "train.global_batch", f"{rows} rows cannot be shared by {dp} data-parallel ranks; {remedy}"
    elif rows // dp % config.micro_batch:
        choices = _listed(divisors(rows // dp))
        yield "train.micro_batch", f"{config.micro_batch} does not divide a rank's {rows // dp} rows; choose {choices}"
    elif config.accumulation < pp:
        remedy = f"raise it to at least {dp * pp * config.micro_batch}, or lower train.micro_batch"
        yield "train.global_batch", f"{pp} stages need {pp} micro-batches, not {config.accumulation}; {remedy}"
    elif config.parallel.interleave > 1 and config.accumulation % pp:  # MindSpore can then mix two sends up, silently
        need = f"{pp} interleaved stages need a multiple of {pp} micro-batches, not {config.accumulation}"
        remedy = f"make it a multiple of {dp * pp * config.micro_batch}, or set parallel.interleave to 1"
        yield "train.global_batch", f"{need}; {remedy}"


def is_partitionable(cards: int) -> bool:
    return cards in (1, 2, 4) or cards % 8 == 0


def card_count_issue(parallel: ParallelConfig) -> str:
    return f"{parallel.degrees} is {parallel.cards} cards, but MindSpore partitions over 1, 2, 4 or a multiple of 8"


def _device(config: Config) -> Iterator[Issue]:
    parallel, chip = config.parallel, chip_named(config.chip)
    if not is_partitionable(parallel.cards) and (config.device == "ascend" or parallel.cards > parallel.dp):
        yield "parallel", card_count_issue(parallel)
    if chip is None:
        yield "chip", unknown_chip(config.chip)
    elif config.train.precision == "bf16":  # A CPU has none either, so this holds wherever the job runs.
        yield from check_chip(config, chip, trains=False)
    if config.train.mode == "pynative" and config.parallel.cards > 1:
        yield "train.mode", "pynative runs on one device; choose graph, or set dp, cp, mp and pp to 1"


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _listed(choices: Iterable[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
