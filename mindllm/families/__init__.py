"""The known families, and the architecture that a `model` block describes."""

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from mindllm import extensions
from mindllm.config.model import TARGETS, Lora, LoraConfig, ModelConfig, Target
from mindllm.errors import UserError
from mindllm.families.baichuan import BAICHUAN, BAICHUAN2
from mindllm.families.bloom import BLOOM
from mindllm.families.cpm import CPM
from mindllm.families.deepseek_v3 import DEEPSEEK_V3
from mindllm.families.family import DerivedFamily, Family, derive
from mindllm.families.glm4_moe import GLM4_MOE
from mindllm.families.gpt2 import GPT2
from mindllm.families.gpt_moe import GPT_MOE
from mindllm.families.llama import LLAMA
from mindllm.families.mistral import MISTRAL
from mindllm.families.qwen2 import QWEN2
from mindllm.families.qwen3 import QWEN3
from mindllm.families.qwen3_moe import QWEN3_MOE
from mindllm.families.shapes import LATENT_KEYS, check_shape
from mindllm.spec.architecture import TRAINING_OPTIONS, Architecture

# Where families share a Hugging Face model type, the first that recognises a config takes it.
_DENSE = (CPM, GPT2, BAICHUAN, BAICHUAN2, LLAMA, QWEN2, QWEN3, MISTRAL, BLOOM)
FAMILIES = {family.name: family for family in (*_DENSE, GPT_MOE, QWEN3_MOE, DEEPSEEK_V3, GLM4_MOE)}
_ROUTING_KEYS = {"router_score", "normalize_top_k", "router_scale", "expert_groups", "top_groups"}
_DROPLESS_KEYS = {"expert_ffn", "shared_experts", "dense_layers", *_ROUTING_KEYS}
# The keys of the `model` block that only some families take, by what those have.
_KEYS_OF: dict[str, tuple[Callable[[Architecture], object], set[str]]] = {
    "experts": (lambda arch: arch.experts, {"experts", "top_k", "balance_loss"}),
    "experts with a capacity": (lambda arch: arch.experts and not arch.is_dropless, {"capacity_factor"}),
    "dropless experts": (lambda arch: arch.is_dropless, _DROPLESS_KEYS),
    "balancing bias": (lambda arch: arch.router_bias, {"bias_update_rate"}),
    "latent attention": (lambda arch: arch.kv_lora_rank, LATENT_KEYS),
}


def family_names() -> list[str]:
    """Ours, and then those that installed packages add."""
    return list(dict.fromkeys([*FAMILIES, *extensions.names("families")]))


def find_family(name: str) -> Family:
    if name in FAMILIES:
        return FAMILIES[name]
    if name not in family_names():
        raise UserError(f"model.family: there is no family {name!r}. {_choices(name, family_names())}")
    return _installed(name)


@functools.cache
def _installed(name: str) -> Family:
    derived = extensions.load("families", name)
    with extensions.blamed("families", name):
        if not (isinstance(derived, DerivedFamily) and derived.base in FAMILIES):
            raise TypeError(f"expected a mindllm.DerivedFamily whose base is one of {', '.join(FAMILIES)}")
        blocks = {size: ModelConfig(family=derived.base, **keys) for size, keys in derived.sizes.items()}
        presets = {size: resolve_architecture(block) for size, block in blocks.items()}
        return derive(name, derived, FAMILIES[derived.base], presets)


def resolve_architecture(
    model: ModelConfig,
    *,
    stored: Architecture | None = None,
    tokenizer_vocab: int | None = None,
    lora: LoraConfig | None = None,
) -> Architecture:
    """The architecture to build: that of the stored weights, else a preset, with the block's keys on top."""
    given = {key: value for key, value in model if key in Architecture.__dataclass_fields__ and value is not None}
    arch = _from_keys(model, given, tokenizer_vocab) if stored is None else _from_stored(model, given, stored)
    _check_keys(given, find_family(arch.family))
    if max(model.dense_layers or [0]) >= arch.layers:
        raise UserError(f"model.dense_layers: the model's layers are numbered 0 to {arch.layers - 1}. Remove the rest.")
    if lora is not None:  # a stored adapter keeps its own shape
        targets, tables = tuple(sorted(lora_targets(lora, arch))), tuple(sorted(set(lora.modules_to_save)))
        shape = arch.lora or Lora(rank=lora.rank, alpha=lora.alpha, targets=targets)
        shape = shape.model_copy(update={"modules_to_save": tuple(sorted({*shape.modules_to_save, *tables}))})
        arch = replace(arch, lora=shape.model_copy(update={"dropout": lora.dropout}))
    check_shape(arch)
    if tokenizer_vocab is not None and tokenizer_vocab > arch.vocab:
        remedy = "grow the embedding and head" if stored else "hold them all"
        raise UserError(
            f"The tokenizer has {tokenizer_vocab} ids, but the model has {arch.vocab}. "
            f"Set model.vocab to {tokenizer_vocab} to {remedy}, or use the model's own tokenizer."
        )
    return arch


def _check_keys(given: Collection[str], family: Family) -> None:
    for feature, (has, keys) in _KEYS_OF.items():
        if not has(family.smallest) and (stray := keys.intersection(given)):
            others = " or ".join(name for name, other in FAMILIES.items() if has(other.smallest))
            raise UserError(f"model.{min(stray)}: {family.name} has no {feature}. Remove this key, or choose {others}.")


def lora_targets(lora: Lora, arch: Architecture) -> set[Target]:
    """`all` means all that the family has."""
    targets = set(lora.targets)
    return targets - {"gate"} if targets == set(TARGETS) and arch.activation != "swiglu" else targets


def _from_keys(model: ModelConfig, given: dict[str, Any], tokenizer_vocab: int | None) -> Architecture:
    if model.family is None:
        raise UserError(f"Give model.family ({', '.join(family_names())}) or model.weights.")
    family = find_family(model.family)
    derived: dict[str, Any] = {}
    if model.size is None:
        if missing := [f"model.{key}" for key in ("layers", "hidden", "heads") if key not in given]:
            raise UserError(f"Give model.size ({', '.join(family.presets)}), or else {' and '.join(missing)}.")
        derived["vocab"] = model.vocab or tokenizer_vocab
        if derived["vocab"] is None:
            raise UserError("The size of the vocabulary is unknown. Give model.vocab, model.size or a tokenizer.")
    if model.hidden is not None and (model.size is None or model.hidden != _preset(family, model.size).hidden):
        derived["ffn"] = family.default_ffn(model.hidden)
    if model.heads is not None and (model.size is None or model.heads != _preset(family, model.size).heads):
        derived["kv_heads"] = model.heads
    if derived.keys() & {"ffn", "kv_heads"}:
        derived["head_dim"] = None
    base = family.smallest if model.size is None else _preset(family, model.size)
    return replace(base, **(derived | _in_proportion(base, model) | given))


def _in_proportion(base: Architecture, model: ModelConfig) -> dict[str, Any]:
    """The preset's experts and latent widths, in a model of another width, depth or number of experts."""
    ratio, widths = (model.hidden or base.hidden) / base.hidden, ("expert_ffn", "q_lora_rank", "kv_lora_rank")
    derived: dict[str, Any] = {key: 16 * math.ceil(getattr(base, key) * ratio / 16) for key in widths if ratio != 1}
    derived["dense_layers"] = base.dense_layers[: (model.layers or base.layers) - 1]
    if base.is_dropless and model.experts not in (None, base.experts):
        derived |= {"expert_groups": 1, "top_groups": 1, "top_k": min(base.top_k, max((model.experts or 0) // 2, 1))}
    return derived


def _from_stored(model: ModelConfig, given: dict[str, Any], stored: Architecture) -> Architecture:
    family = find_family(model.family or stored.family)
    free = {*TRAINING_OPTIONS, "rope_theta", "rope_scaling", "sliding_window", *_ROUTING_KEYS}
    free |= {"top_k", "capacity_factor", "balance_loss", "bias_update_rate", "init_std"}
    if stored.position_scheme != "learned":
        free.add("positions")
    if given.get("vocab", 0) > stored.vocab:
        free.add("vocab")
    claimed = dict(given)
    if model.size is not None:
        preset = _preset(family, model.size)
        claimed = {key: getattr(preset, key) for key in ("layers", "hidden", "heads")} | given
    found = vars(stored) | {"head_dim": stored.head_size}
    clashes = [
        f"{key} is {found[key]} there and {value} here"
        for key, value in claimed.items()
        if key not in free and value != found[key]
    ]
    if clashes:
        raise UserError(
            f"The weights do not fit the `model` block: {'; '.join(clashes)}. "
            "Weights supply their own family and shape, so remove these keys or name other weights."
        )
    return replace(stored, **given)


def _preset(family: Family, size: str) -> Architecture:
    if size.lower() not in family.presets:
        raise UserError(f"model.size: {family.name} has no size {size!r}. {_choices(size, family.presets)}")
    return family.presets[size.lower()]


def _choices(name: str, valid: Collection[str]) -> str:
    nearest = get_close_matches(name.lower(), valid, n=1)
    return (f"Did you mean {nearest[0]!r}? " if nearest else "") + f"Choose from {', '.join(valid)}."
