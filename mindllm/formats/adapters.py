"""Adapters on the linear layers of other people's files, to and from adapters on our logical tensors.

Such a layer may fuse query, key and value. An adapter is a sum of components, each a row of A with a column of B, so
sharing components out, stacking them and padding with empty ones all leave the sum as it is.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from mindllm.config.model import Lora, Target
from mindllm.errors import UserError, listed
from mindllm.families.naming import Naming, StoredTensor
from mindllm.formats.arrays import FLOATS, Array, InMemory, whole
from mindllm.formats.weights import Weights, refuse_misfits
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import logical_tensors, lora_targets_of
from mindllm.spec.params import TensorSpec

logger = logging.getLogger(__name__)


TABLES = {"embedding": "embedding.tokens", "head": "head.weight"}  # what `modules_to_save` can name


class Factors(NamedTuple):
    a: np.ndarray  # [rank, in]
    b: np.ndarray  # [out, rank]


class Adapter(NamedTuple):
    lora: Lora
    tensors: Mapping[str, Array]

    def over(self, base: Architecture) -> Architecture:
        """Its own embedding or head may have another number of rows than the base's, or untie the two."""
        vocab = next((self.tensors[name].shape[0] for name in TABLES.values() if name in self.tensors), base.vocab)
        head = "plain" if base.head == "tied" and TABLES["head"] in self.tensors else base.head
        return replace(base, lora=self.lora, vocab=vocab, head=head)


def adaptable_layers(naming: Naming, arch: Architecture) -> dict[str, StoredTensor]:
    """The stored weights that can have an adapter, by the name of their layer."""
    specs = logical_tensors(replace(arch, lora=Lora(rank=1, alpha=1.0, targets=get_args(Target))))
    return {
        name.removesuffix(".weight"): stored
        for name, stored in naming.stored_tensors(arch.bare()).items()
        if f"{_linear(stored.parts[0])}.lora_a" in specs
    }


def read_factors(
    found: Mapping[str, Array], suffixes: tuple[str, str], naming: Naming, arch: Architecture, origin: Path
) -> dict[str, Factors]:
    """By layer, or an error that lists all that does not fit. A factor's name is its layer's with a suffix."""
    left, factors = {naming.bare(name): array for name, array in found.items()}, {}
    faults: dict[str, list[str]] = {"one factor is missing": [], "misshapen": [], "not finite numbers": []}
    for layer, stored in adaptable_layers(naming, arch).items():
        a, b = (left.pop(naming.bare(layer) + suffix, None) for suffix in suffixes)
        outputs, inputs = sum(part.shape[0] for part in stored.parts), stored.parts[0].shape[1]
        if a is None or b is None:
            faults["one factor is missing"] += [] if a is b else [layer]
        elif a.shape[1:] != (inputs,) or b.shape != (outputs, a.shape[0]) or not a.shape[0]:
            faults["misshapen"].append(f"{layer} has {list(b.shape)} x {list(a.shape)}, not {[outputs, inputs]}")
        else:
            factors[layer] = Factors(*(array.read(whole(array.shape)).astype(np.float32) for array in (a, b)))
            if not (a.dtype in FLOATS and b.dtype in FLOATS and all(np.isfinite(x).all() for x in factors[layer])):
                faults["not finite numbers"].append(layer)
    faults["no adapter of an attention or feed-forward layer"] = list(left)
    remedy = "Check that model.weights is the model that it was trained on."
    if left and not any(names for names in list(faults.values())[:-1]):
        remedy += " If it is, merge the adapter where it was made, and name the result in model.weights."
    refuse_misfits(faults, f"The adapter in {origin} does", arch, remedy)
    if not factors:
        raise UserError(f"{origin} holds no adapter. Name another in lora.weights.")
    return factors


def logical_adapter(factors: Mapping[str, Factors], scale: float, naming: Naming, arch: Architecture) -> Adapter:
    """One rank serves all layers. Padding is zero in both factors, so training leaves it at zero too."""
    layers, shares = adaptable_layers(naming, arch), dict[str, Factors]()
    for layer, whole_layer in factors.items():
        shares |= _shared_out(whole_layer, layers[layer])
    rank = max(len(share.a) for share in shares.values())
    targets = tuple(sorted({target for linear in shares for target in lora_targets_of(linear.rpartition(".")[2])}))
    lora = Lora(rank=rank, alpha=scale * rank, targets=targets)
    specs = logical_tensors(replace(arch.bare(), lora=lora)).values()
    values = {spec.name: np.zeros(spec.shape, np.float32) for spec in specs if spec.is_adapter}
    for linear, (a, b) in shares.items():
        values[f"{linear}.lora_a"][: len(a)], values[f"{linear}.lora_b"][:, : len(a)] = a, b
    linears = [name.removesuffix(".lora_a") for name in values if name.endswith(".lora_a")]
    if absent := [linear for linear in linears if linear not in shares]:
        logger.warning("The adapter leaves these layers as they are: %s.", listed(absent))
    return Adapter(lora, {name: InMemory(array) for name, array in values.items()})


def stored_factors(weights: Weights, naming: Naming) -> dict[str, Factors]:
    """The inverse. A fused layer gets the components of all its parts, each with zeros for the other parts' outputs."""
    factors = {}
    for layer, stored in adaptable_layers(naming, weights.architecture).items():
        own = {part: _factors_of(weights, part) for part in stored.parts if _has_adapter(weights, part)}
        blocks = [
            replace(stored, transposed=False).join(
                [b if part == owner else np.zeros((part.shape[0], len(a)), np.float32) for part in stored.parts]
            )
            for owner, (a, b) in own.items()
        ]
        if own:
            factors[layer] = Factors(np.concatenate([a for a, _ in own.values()]), np.concatenate(blocks, axis=1))
    return factors


def _shared_out(factors: Factors, stored: StoredTensor) -> dict[str, Factors]:
    """Each part takes the components that reach its outputs, and those that reach none yet."""
    untrained, shares = ~factors.b.any(axis=0), {}
    for part in stored.parts:
        b = np.concatenate([factors.b[rows] for rows in stored.locate(part, part.whole[0])])
        if (taken := b.any(axis=0) | untrained).any():
            shares[_linear(part)] = Factors(factors.a[taken], b[:, taken])
    return shares


def _linear(weight: TensorSpec) -> str:
    return weight.name.removesuffix(".weight")


def _has_adapter(weights: Weights, weight: TensorSpec) -> bool:
    return f"{_linear(weight)}.lora_a" in weights.tensors


def _factors_of(weights: Weights, weight: TensorSpec) -> Factors:
    arrays = (weights.tensors[f"{_linear(weight)}.{factor}"] for factor in ("lora_a", "lora_b"))
    return Factors(*(array.read(whole(array.shape)) for array in arrays))
