"""What a family consists of, and how another package describes one by its differences from one of ours."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mindllm.families.naming import Naming
from mindllm.spec.architecture import Architecture

Format = Literal["hf", "mindformers"]
HfConfig = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Family:
    presets: Mapping[str, Architecture]  # the published sizes, smallest first
    default_ffn: Callable[[int], int]  # from the hidden width
    names: Mapping[Format, Naming]
    model_type: str  # in a Hugging Face config.json; families may share one
    recognises: Callable[[HfConfig], bool] = lambda config: True  # tells such families apart
    from_hf: Callable[[HfConfig], dict[str, Any]]  # Architecture fields; raises KeyError or ValueError
    to_hf: Callable[[Architecture], dict[str, Any]]

    @property
    def smallest(self) -> Architecture:
        """The preset that supplies the family's defaults."""
        return next(iter(self.presets.values()))

    @property
    def name(self) -> str:
        return self.smallest.family


def require(config: HfConfig, key: str, *supported: object) -> None:
    """Refuse a Hugging Face option that would change the maths. An absent key means the first supported value."""
    if config.get(key, supported[0]) not in supported:
        raise ValueError(f"`{key}` is {config[key]!r}, and only {' or '.join(map(repr, supported))} is supported")


def positive(config: HfConfig, key: str) -> Any:
    if not (type(config[key]) in (int, float) and 0 < config[key] < math.inf):
        raise ValueError(f"`{key}` is {config[key]!r}, and must be a positive number")
    return config[key]


def flag(config: HfConfig, key: str) -> bool:
    require(config, key, False, True, None)
    return bool(config.get(key))


def whole_number(config: HfConfig, key: str) -> int:
    """`null` counts as 0."""
    if config[key] is not None and not (type(config[key]) is int and 0 <= config[key] < 2**31):
        raise ValueError(f"`{key}` is {config[key]!r}, and must be a whole number")
    return config[key] or 0


def fp8_block(config: HfConfig) -> tuple[int, int] | None:
    """The rows and columns that share a scale, if the weights are in FP8. Any other quantization is refused."""
    if (settings := config.get("quantization_config")) is None:
        return None
    match settings:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if (
            min(rows, columns) > 0 and max(rows, columns) < 2**31
        ):
            require(settings, "fmt", "e4m3")
            return rows, columns
    raise ValueError("of `quantization_config`, only `quant_method` 'fp8' with a `weight_block_size` is supported")


@dataclass(frozen=True, kw_only=True)
class DerivedFamily:
    base: str
    """The built-in family that has the same maths."""
    sizes: Mapping[str, Mapping[str, Any]]
    """For each size, keys of the `model` block. The first size supplies the family's defaults."""
    model_type: str
    """As in a Hugging Face config.json."""
    tensors: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """A part of this family's Hugging Face tensor names, and the base's that it replaces. Several are stacked."""
    read_config: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """From this family's config.json to the base's. Raises ValueError for an option that would change the maths."""
    write_config: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """From the base's config.json to this family's."""


def derive(name: str, derived: DerivedFamily, base: Family, presets: Mapping[str, Architecture]) -> Family:
    if not presets:
        raise ValueError("`sizes` is empty")
    naming = base.names["hf"]
    for new, old in derived.tensors.items():
        naming = _renamed(naming, new, [old] if isinstance(old, str) else old)
    return Family(
        presets={size.lower(): replace(arch, family=name) for size, arch in presets.items()},
        default_ffn=base.default_ffn,
        names={"hf": naming},
        model_type=derived.model_type,
        from_hf=lambda config: base.from_hf(derived.read_config(dict(config))),
        to_hf=lambda arch: derived.write_config(base.to_hf(arch)),
    )


def _renamed(naming: Naming, new: str, old: Sequence[str]) -> Naming:
    rules = {rule.stored: rule for rule in naming.rules}
    if absent := [part for part in old if not any(part in stored for stored in rules)]:
        raise ValueError(f"no tensor of the base has {absent[0]!r} in its name")
    for stored in [stored for stored in rules if old[0] in stored]:
        stacked = [rules.pop(stored.replace(old[0], part)) for part in old]
        if (name := stored.replace(old[0], new)) in rules:
            raise ValueError(f"two tensors would be called {name}")
        rules[name] = replace(stacked[0], stored=name, parts=tuple(part for rule in stacked for part in rule.parts))
    tied_copy = naming.tied_copy and naming.tied_copy.replace(old[0], new)
    return replace(naming, rules=list(rules.values()), tied_copy=tied_copy)
