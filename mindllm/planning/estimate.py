"""The counts and the memory of one optimizer step, for a rank of each stage, from formulas alone."""

import functools
import itertools
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mindllm.config.schema import Config
from mindllm.mesh import Mesh
from mindllm.planning.chips import Chip
from mindllm.planning.kernels import execution
from mindllm.spec.architecture import Architecture
from mindllm.spec.cost import Cost, CostContext, LocalParam, OpCounts, ring, summing
from mindllm.spec.decoder import LayerSpec, decoder_spec
from mindllm.spec.execution import DTYPE_BYTES, Execution
from mindllm.spec.params import ParamSpec
from mindllm.spec.placement import Shard, place, tied_params

GIB = 2**30
HEADROOM = 0.1  # of the pool, for fragmentation and kernels' workspaces
EVEN_LOADS = "Experts are taken to be evenly loaded. A rank that gets more tokens needs more memory and time."


class OptimizerMode(NamedTuple):
    """How a step treats its parameters."""

    itemsize: int  # of the compute type
    fused: bool
    has_accumulators: bool
    shard_accumulators: bool
    alone: bool  # one card, which loops over its micro-batches with no partitioner


class _Update(NamedTuple):
    """Bytes, for each trained number."""

    accumulate: float  # in each micro-batch, for each use of the weight
    drain: float  # once a step, for each number of the accumulator
    norm_and_adamw: float  # once a step, for each number that the rank owns
    gradient: float  # that a finished gradient takes
    scratch: float  # alive beside the gradients, for each owned number of the largest tensor


def _update(mode: OptimizerMode) -> _Update:
    """Read off the compiled graphs, as the layers' kernels are."""
    w = mode.itemsize
    cast = 0 if w == 4 else w + 4
    working_copy = 0 if w == 4 else cast + 3 * w
    norm, clip, adamw = 12, 8, 28 if mode.fused else 164
    passes = norm + clip + adamw + working_copy
    scratch = 4 if mode.fused else 20
    if not mode.has_accumulators:
        return _Update(accumulate=0, drain=0, norm_and_adamw=cast + passes, gradient=4, scratch=scratch)
    if mode.alone:  # its sums are the gradients
        return _Update(accumulate=cast + 12, drain=w + 4, norm_and_adamw=passes, gradient=0, scratch=scratch)
    accumulate = cast if mode.shard_accumulators else 8 + w
    return _Update(accumulate=accumulate, drain=20, norm_and_adamw=8 + passes, gradient=4, scratch=scratch)


@dataclass(slots=True)
class ParamCost:
    """Of some parameters. Memory is in bytes."""

    each: Cost = field(default_factory=Cost)  # in every micro-batch
    once: OpCounts = field(default_factory=OpCounts)
    numbers: float = 0  # that the rank computes with
    weights: float = 0
    optimizer: float = 0
    accumulators: float = 0
    gathered: float = 0  # weights that stay so through all micro-batches
    gradients: float = 0  # between the last backward pass and the update
    floor: float = 0  # weights, gradients and optimizer state
    scratch: float = 0  # of the update

    def __add__(self, other: "ParamCost") -> "ParamCost":
        return ParamCost(
            self.each + other.each,
            self.once + other.once,
            self.numbers + other.numbers,
            self.weights + other.weights,
            self.optimizer + other.optimizer,
            self.accumulators + other.accumulators,
            self.gathered + other.gathered,
            self.gradients + other.gradients,
            self.floor + other.floor,
            max(self.scratch, other.scratch),
        )

    def __mul__(self, times: int) -> "ParamCost":
        return ParamCost(
            self.each * times,
            self.once * times,
            self.numbers * times,
            self.weights * times,
            self.optimizer * times,
            self.accumulators * times,
            self.gathered * times,
            self.gradients * times,
            self.floor * times,
            self.scratch,
        )


def local_param(shard: Shard) -> LocalParam:
    """What the rank computes with, once it has gathered what a sharded optimizer cuts."""
    cuts = shard.param.optimizer_shards
    return LocalParam(math.prod(shard.shape) * cuts, shard.shape[0] * cuts, shard.param.trained)


def param_cost(shard: Shard, mesh: Mesh, look_ups: int, products: int, mode: OptimizerMode) -> ParamCost:
    """A forward pass makes this many `look_ups` in the parameter, and `products` with it."""
    param, w, owned, uses = shard.param, mode.itemsize, math.prod(shard.shape), look_ups + products
    size, is_cut = owned * param.optimizer_shards, param.optimizer_shards > 1
    cost = ParamCost(numbers=size, weights=w * owned, floor=w * owned)
    if not param.trained:
        return cost

    update, summed = _update(mode), owned if mode.shard_accumulators else size
    # The ranks of the stage that sum the gradient, and their mesh axis.
    replicas, over = shard.replicas // len(param.stages) * param.optimizer_shards, mesh.stage_axes(param.axes)[0]
    over = "dp" if over == "dp_cp" else over
    gather = OpCounts(**{over: w * size * ring(param.optimizer_shards)})
    reduce = OpCounts(**{over: (4 if mode.has_accumulators else w) * size * ring(replicas) * (1 if is_cut else 2)})
    cost.optimizer = (8 if w == 4 else 12) * owned
    cost.floor += cost.optimizer + (4 * summed if mode.has_accumulators else w * owned)
    cost.gradients, cost.scratch = update.gradient * owned, update.scratch * owned
    cost.once = gather + OpCounts(traffic=update.norm_and_adamw * owned, pp=4 * owned * (len(param.stages) > 1))
    if not mode.has_accumulators:
        saved = w * size * (is_cut and products > 0)  # a look-up's gradient does not read the table
        counts = OpCounts(traffic=w * size * summing(uses)) + reduce
        cost.each = Cost(counts, saved_bytes=saved, peak_bytes=max(saved, cost.gradients), grad_bytes=cost.gradients)
        return cost

    cost.accumulators, cost.gathered = 4 * summed, w * size * is_cut
    cost.scratch = max(cost.scratch, 4 * summed)
    cost.once += OpCounts(traffic=update.drain * summed)
    cost.each.counts += OpCounts(traffic=update.accumulate * size * uses)
    if mode.shard_accumulators:
        cost.each.counts += (reduce + OpCounts(traffic=12 * owned)) * uses
    else:  # an all-reduce writes its result back into the accumulator
        cost.once += reduce + OpCounts(traffic=12 * size * (replicas > 1 and not is_cut))
    return cost


def pool_bytes(config: Config, chip: Chip) -> int:
    return round((config.ascend.max_memory_gb or chip.pool_gb) * GIB)


@dataclass(frozen=True)
class Memory:
    weights: int
    optimizer: int
    accumulators: int
    transient: int  # at their peak: activations, gradients, gathered weights, constants

    @property
    def peak(self) -> int:
        return self.weights + self.optimizer + self.accumulators + self.transient


@dataclass(frozen=True)
class StageEstimate:
    each: OpCounts  # in every micro-batch
    once: OpCounts
    micro_batches: int
    memory: Memory
    parameters: int  # that the rank computes with
    state: int  # bytes of weights, gradients and optimizer state, which no setting of the passes can save

    @property
    def counts(self) -> OpCounts:
        return self.each * self.micro_batches + self.once


class _Layer(NamedTuple):
    """The embedding, a block, or all that follows the blocks. It stands for every layer that costs the same."""

    prefix: str
    spec: LayerSpec
    requires_grad: bool  # of its input


class Estimator:
    """Estimates layouts of one job: configs that differ only in `parallel` and `train.micro_batch`.

    Each distinct layer is placed and walked once, so a deep model is as quick as a shallow one.
    """

    def __init__(self, config: Config, arch: Architecture, chip: Chip) -> None:
        self._arch, self._spec, self._chip = arch, decoder_spec(arch, config.train.freeze), chip
        self._trained = {param.name for param in self._spec.params() if self._spec.trains(param)}
        self._layers: list[_Layer] = []
        self._order: list[int] = []  # for each layer of the model, the index of the one that stands for it
        indices: dict[tuple, int] = {}
        requires_grad = False
        for prefix, spec in self._spec.named_layers:
            trained = tuple(param.name in self._trained for param in spec.params(prefix))
            self._order.append(indices.setdefault((spec, trained, requires_grad), len(indices)))
            if len(self._layers) < len(indices):
                self._layers.append(_Layer(prefix, spec, requires_grad))
            requires_grad |= any(trained)
        self._placed = functools.cache(self._place)

    def stages(self, config: Config) -> list[StageEstimate]:
        run, hidden = execution(config, self._arch, self._chip), self._arch.hidden
        mesh, sharded = run.mesh, run.shard_accumulators and run.mesh.dp_cp > 1
        mode = OptimizerMode(
            DTYPE_BYTES[run.precision], run.kernels.adamw, run.has_accumulators, sharded, mesh.size == 1
        )
        # Meshes that differ only in how many stages they have, or in `sequence`, place parameters alike.
        params, param_costs = self._placed(replace(mesh, pp=min(mesh.pp, 2), sequence=False, stage_layers=None), mode)
        costs = [
            own.each + layer.spec.cost(CostContext(run, params, hidden, layer.requires_grad), layer.prefix)
            for layer, own in zip(self._layers, param_costs, strict=True)
        ]
        shared = CostContext(run, {}, hidden, requires_grad=True)
        masks, handover = self._spec.blocks[0].attention.mask_cost(shared), shared.itemsize * shared.hidden_states
        (first, *blocks, last), stages = self._order, []
        for index, own in enumerate(mesh.stages(len(blocks))):
            starts, ends = index == 0, index == mesh.pp - 1
            cost, of_params = masks, ParamCost()
            for layer, repeats in itertools.groupby([first] * starts + blocks[own.start : own.stop] + [last] * ends):
                times = len(list(repeats))
                cost, of_params = cost + costs[layer] * times, of_params + param_costs[layer] * times
            stages.append(_stage(run, index, cost + Cost(OpCounts(pp=handover * (2 - starts - ends))), of_params))
        return stages

    def _place(self, mesh: Mesh, mode: OptimizerMode) -> tuple[dict[str, LocalParam], list[ParamCost]]:
        """A rank's view of each distinct layer's parameters, and their cost for each layer."""
        spec, params, costs = self._spec, {}, []
        tied = tied_params(spec) if mesh.pp > 1 else []
        for layer in self._layers:
            costs.append(ParamCost())
            for param in [*layer.spec.params(layer.prefix), *(tied if layer.spec is spec.output else ())]:
                shard = Shard(
                    place(param, mesh, param.name in self._trained, (0, 1) if param in tied else (0,)), mesh, 0
                )
                params[param.name] = local_param(shard)
                costs[-1] += param_cost(shard, mesh, *self._uses(param, layer.spec, mesh), mode)
        return params, costs

    def _uses(self, param: ParamSpec, layer: LayerSpec, mesh: Mesh) -> tuple[int, int]:
        """How often a forward pass looks rows up in the parameter, and how often it multiplies by it."""
        if param.stored_as[0].role != "table":
            return 0, 1
        is_embedding = layer is self._spec.embedding
        look_ups, products = (0, 0) if is_embedding and mesh.pp > 1 else self._spec.output.uses(param.name)
        return is_embedding + look_ups, products


def _stage(run: Execution, index: int, cost: Cost, params: ParamCost) -> StageEstimate:
    count = run.micro_batches
    # The loader ships the masks of the whole step, and each micro-batch is cut from them.
    shipped = count * run.micro_batch_size * run.seq_length**2 * (run.mask == "tril")
    each, once = cost.counts + OpCounts(traffic=shipped * (count > 1)), params.once + OpCounts(traffic=shipped)
    in_flight = min(run.mesh.pp - index, count)  # on a schedule of one forward, one backward
    passes = shipped + params.gathered + (in_flight - 1) * cost.saved_bytes + cost.peak_bytes
    transient = max(passes, params.gradients + params.scratch)
    memory = Memory(*map(round, (params.weights, params.optimizer, params.accumulators, transient)))
    return StageEstimate(each, once, count, memory, round(params.numbers), round(params.floor))
