"""The counts and the memory of one optimizer step, for a rank of each stage, from formulas alone."""

import functools
import itertools
import math
import operator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mindllm.config.schema import Config
from mindllm.mesh import Mesh
from mindllm.planning.chips import Chip
from mindllm.spec.architecture import Architecture
from mindllm.spec.cost import NOTHING, Cost, CostContext, LocalParam, OpCounts, ring, summing
from mindllm.spec.decoder import LayerSpec, decoder_spec
from mindllm.spec.execution import DTYPE_BYTES, Execution
from mindllm.spec.params import ParamSpec
from mindllm.spec.placement import Shard, place, tied_params

GIB = 2**30
HEADROOM = 0.1  # of the pool, for fragmentation and kernels' workspaces
EVEN_LOADS = "Experts are taken to be evenly loaded. A rank that gets more tokens needs more memory and time."
_CHUNK_LAUNCHES = 8  # in each micro-batch, for its angles and its loss's weights
_CUT_LAUNCHES = 6  # to cut a micro-batch from the batch
_STEP_LAUNCHES = 22  # on a few numbers: the controls, the norm and the decision to update


class OptimizerMode(NamedTuple):
    """How a step treats its parameters."""

    itemsize: int  # of the compute type
    fused: bool
    has_accumulators: bool
    shard_accumulators: bool
    alone: bool  # one card, which loops over its micro-batches with no partitioner


class _Update(NamedTuple):
    """What a trained tensor costs: its launches, and bytes for each of its numbers."""

    accumulate: OpCounts  # in each micro-batch, for each use of the weight
    clear: OpCounts  # once a step, over the accumulator
    norm_and_adamw: OpCounts  # once a step, over what the rank owns
    gradient: float  # that a finished gradient takes
    scratch: float  # alive beside the gradients, for each owned number of the largest tensor


@functools.cache
def _update(mode: OptimizerMode) -> _Update:
    """Read off the compiled graphs, as the layers' kernels are."""
    w = mode.itemsize
    cast = OpCounts(traffic=w + 4, launches=1) * (w < 4)
    gradient = 4 if mode.has_accumulators or mode.alone else w
    norm_and_clip = OpCounts(traffic=2 * gradient + 4, launches=2)
    adamw = OpCounts(traffic=28, launches=1) if mode.fused else OpCounts(traffic=164, launches=18)
    passes, scratch = norm_and_clip + adamw + cast, 4 if mode.fused else 20
    if not mode.has_accumulators:
        return _Update(NOTHING, NOTHING, passes + cast * mode.alone, gradient, scratch)
    if mode.alone:  # its sums are the gradients
        return _Update(cast + OpCounts(traffic=12, launches=1), OpCounts(traffic=w + 4, launches=1), passes, 0, scratch)
    accumulate = cast + OpCounts(launches=1) if mode.shard_accumulators else OpCounts(traffic=8 + w, launches=1)
    return _Update(accumulate, OpCounts(traffic=4, launches=1), passes, gradient, scratch)


@dataclass(slots=True)
class ParamCost:
    """Of some parameters. Memory is in bytes."""

    each: Cost = field(default_factory=Cost)  # in every micro-batch
    once: OpCounts = NOTHING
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


def param_cost(
    shard: Shard, mesh: Mesh, look_ups: int, products: int, mode: OptimizerMode, stacked_with: int = 1
) -> ParamCost:
    """A forward pass makes this many `look_ups` in the parameter, and `products` with it.

    So many parameters, `stacked_with` each other, share their launches.
    """
    param, w, owned, uses = shard.param, mode.itemsize, math.prod(shard.shape), look_ups + products
    size, is_cut = owned * param.optimizer_shards, param.optimizer_shards > 1
    cost = ParamCost(numbers=size, weights=w * owned, floor=w * owned)
    if not param.trained:
        return cost

    def over(numbers: int, kernels: OpCounts) -> OpCounts:
        return OpCounts(traffic=kernels.traffic * numbers, launches=kernels.launches / stacked_with)

    update, summed = _update(mode), owned if mode.shard_accumulators else size
    # The ranks of the stage that sum the gradient, and their mesh axis.
    replicas = shard.replicas // len(param.stages) * param.optimizer_shards
    axis = mesh.stage_axes(param.axes)[0].removesuffix("_cp")
    # No product comes before the first look-up, nor after its gradient. Sharded accumulators wait for each sum.
    gather = OpCounts.sending(axis, w * size * ring(param.optimizer_shards), overlaps=not look_ups)
    reduced = (4 if mode.has_accumulators else w) * size * ring(replicas) * (1 if is_cut else 2)
    reduce = OpCounts.sending(axis, reduced, overlaps=not (look_ups or mode.shard_accumulators))
    cost.optimizer = (8 if w == 4 else 12) * owned
    cost.floor += cost.optimizer + (4 * summed if mode.has_accumulators else w * owned)
    cost.gradients, cost.scratch = update.gradient * owned, update.scratch * owned
    cost.once = gather + over(owned, update.norm_and_adamw) + OpCounts(pp=4 * owned * (len(param.stages) > 1))
    if not mode.has_accumulators:
        saved = w * size * (is_cut and products > 0)  # a look-up's gradient does not read the table
        counts = OpCounts(traffic=w * size * summing(uses), launches=uses > 1) + reduce
        cost.each = Cost(counts, saved_bytes=saved, peak_bytes=max(saved, cost.gradients), grad_bytes=cost.gradients)
        return cost

    cost.accumulators, cost.gathered = 4 * summed, w * size * is_cut
    cost.once += over(summed, update.clear)
    cost.each.counts += over(size, update.accumulate) * uses
    if mode.shard_accumulators:
        cost.each.counts += (reduce + OpCounts(traffic=12 * owned)) * uses
    else:  # an all-reduce writes its result back into the accumulator
        cost.once += reduce + over(size, OpCounts(traffic=12, launches=1)) * (replicas > 1 and not is_cut)
    if (not is_cut or mode.shard_accumulators) and len(param.stages) == 1:  # the accumulator is the gradient
        cost.gradients = 0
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

    def __init__(self, config: Config, arch: Architecture) -> None:
        self._arch, self._spec = arch, decoder_spec(arch, config.train.freeze)
        self._trained = {param.name for param in self._spec.params() if self._spec.trains(param)}
        gains = self._spec.stacked_gains(Mesh())
        self._gains = {tensor.name for tensor in gains.stored_as} if gains else set()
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
        self._placed, self._walked = functools.cache(self._place), functools.cache(self._walk)
        self._summed = functools.cache(self._sum)

    def stages(self, run: Execution) -> list[StageEstimate]:
        mesh, (first, *blocks, last) = run.mesh, self._order
        # Layers cost the same however many stages and micro-batches there are.
        plain = replace(mesh, pp=min(mesh.pp, 2), interleave=1, stage_layers=None)
        key = replace(run, mesh=plain, micro_batches=1)
        chunks = mesh.chunks(len(blocks))
        layers = [tuple(blocks[chunk.layers.start : chunk.layers.stop]) for chunk in chunks]
        layers[0] = (first, *layers[0])
        layers[-1] = (*layers[-1], last)
        summed = {own: self._summed(key, own) for own in set(layers)}
        return [_stage(run, index, [summed[own] for own in layers[index :: mesh.pp]]) for index in range(mesh.pp)]

    def _sum(self, run: Execution, layers: tuple[int, ...]) -> tuple[Cost, ParamCost]:
        """Of one chunk."""
        (cost, handover), costs, param_costs = self._walked(run)
        cost += Cost(OpCounts(pp=handover * (2 - (layers[0] == self._order[0]) - (layers[-1] == self._order[-1]))))
        of_params = ParamCost()
        for layer, repeats in itertools.groupby(layers):
            times = len(list(repeats))
            cost, of_params = cost + costs[layer] * times, of_params + param_costs[layer] * times
        return cost, of_params

    def _walk(self, run: Execution) -> tuple[tuple[Cost, int], list[Cost], list[ParamCost]]:
        """What a chunk's masks cost and the bytes that it hands on; each distinct layer's cost; its parameters'."""
        mesh, hidden = run.mesh, self._arch.hidden
        sharded = run.shard_accumulators and mesh.dp_cp > 1
        mode = OptimizerMode(
            DTYPE_BYTES[run.precision], run.kernels.adamw, run.has_accumulators, sharded, mesh.size == 1
        )
        params, param_costs = self._placed(replace(mesh, sequence=False), mode)
        costs = [
            own.each + layer.spec.cost(CostContext(run, params, hidden, layer.requires_grad), layer.prefix)
            for layer, own in zip(self._layers, param_costs, strict=True)
        ]
        shared = CostContext(run, {}, hidden, requires_grad=True)
        masks = self._spec.blocks[0].attention.mask_cost(shared) + Cost(OpCounts(launches=_CHUNK_LAUNCHES))
        return (masks, shared.itemsize * shared.hidden_states), costs, param_costs

    def _place(self, mesh: Mesh, mode: OptimizerMode) -> tuple[dict[str, LocalParam], list[ParamCost]]:
        """A rank's view of each distinct layer's parameters, and their cost for each layer."""
        spec, params, costs = self._spec, {}, []
        tied = tied_params(spec) if mesh.pp > 1 else []
        gains = self._gains if mesh.pp == 1 else set()
        for layer in self._layers:
            costs.append(ParamCost())
            for param in [*layer.spec.params(layer.prefix), *(tied if layer.spec is spec.output else ())]:
                shard = Shard(
                    place(param, mesh, param.name in self._trained, (0, 1) if param in tied else (0,)), mesh, 0
                )
                params[param.name] = local_param(shard)
                stacked_with = len(gains) if param.name in gains else 1
                costs[-1] += param_cost(shard, mesh, *self._uses(param, layer.spec, mesh), mode, stacked_with)
        return params, costs

    def _uses(self, param: ParamSpec, layer: LayerSpec, mesh: Mesh) -> tuple[int, int]:
        """How often a forward pass looks rows up in the parameter, and how often it multiplies by it."""
        if param.stored_as[0].role != "table":
            return 0, 1
        is_embedding = layer is self._spec.embedding
        look_ups, products = (0, 0) if is_embedding and mesh.pp > 1 else self._spec.output.uses(param.name)
        return is_embedding + look_ups, products


def _stage(run: Execution, index: int, chunks: list[tuple[Cost, ParamCost]]) -> StageEstimate:
    count, costs = run.micro_batches, [cost for cost, _ in chunks]
    params = functools.reduce(operator.add, (own for _, own in chunks))
    # The loader ships the masks of the whole step, and each micro-batch is cut from them.
    shipped = count * run.micro_batch_size * run.seq_length**2 * (run.mask == "tril")
    each = sum((cost.counts for cost in costs), OpCounts(traffic=shipped, launches=_CUT_LAUNCHES) * (count > 1))
    once = params.once + OpCounts(traffic=shipped, launches=_STEP_LAUNCHES)
    saved = sum(cost.saved_bytes * held for cost, held in zip(costs, in_flight(run.mesh, index, count), strict=True))
    passes = shipped + params.gathered + saved + max(cost.peak_bytes - cost.saved_bytes for cost in costs)
    transient = max(passes, params.gradients + params.scratch)
    memory = Memory(*map(round, (params.weights, params.optimizer, params.accumulators, transient)))
    return StageEstimate(each, once, count, memory, round(params.numbers), round(params.floor))


def in_flight(mesh: Mesh, stage: int, micro_batches: int) -> list[int]:
    """The micro-batches that each chunk of a stage holds when its first backward pass starts."""
    pp, chunks = mesh.pp, mesh.interleave
    if chunks == 1:
        return [min(pp - stage, micro_batches)]
    # They pass through its chunks in groups of pp.
    rounds, rest = divmod(min(pp * (chunks - 1) + 2 * (pp - stage - 1) + 1, micro_batches * chunks), pp * chunks)
    return [rounds * pp + min(max(rest - chunk * pp, 0), pp) for chunk in range(chunks)]
