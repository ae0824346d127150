"""The known families, and the architecture that a `model` block describes."""

import functools
from collections.abc import Collection
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from mindllm import extensions
from mindllm.config.model import TARGETS, Lora, LoraConfig, ModelConfig, Target
from mindllm.errors import UserError
from mindllm.families.baichuan import BAICHUAN, BAICHUAN2
from mindllm.families.bloom import BLOOM
from mindllm.families.cpm import CPM
from mindllm.families.family import DerivedFamily, Family, derive
from mindllm.families.gpt2 import GPT2
from mindllm.families.gpt_moe import GPT_MOE
from mindllm.families.llama import LLAMA
from mindllm.families.qwen2 import QWEN2
from mindllm.families.qwen3 import QWEN3
from mindllm.spec.architecture import TRAINING_OPTIONS, Architecture

# Where families share a Hugging Face model type, the first that recognises a config takes it.
FAMILIES = {family.name: family for family in (CPM, GPT2, BAICHUAN, BAICHUAN2, LLAMA, QWEN2, QWEN3, BLOOM, GPT_MOE)}
_EXPERT_KEYS = {"experts", "top_k", "capacity_factor", "balance_loss"}
# Past any published model. Every check walks the tensors, so a slip of some zeros must not reach one.
LIMITS = {"layers": 512, "hidden": 2**18, "ffn": 2**22, "vocab": 2**24, "positions": 2**31 - 1}
_MAX_EXPERTS = 16_384  # over all layers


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
    if not find_family(arch.family).smallest.experts and (keys := given.keys() & _EXPERT_KEYS):
        raise UserError(f"model.{min(keys)}: {arch.family} has no experts. Remove this key, or choose gpt_moe.")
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


def lora_targets(lora: Lora, arch: Architecture) -> set[Target]:
    """`all` means all that the family has."""
    targets = set(lora.targets)
    return targets - {"gate"} if targets == set(TARGETS) and arch.activation != "swiglu" else targets


def check_shape(arch: Architecture) -> None:
    for key, most in LIMITS.items():
        if getattr(arch, key) > most:
            raise UserError(f"model.{key}: this may be at most {most:,}. Lower it.")
    if arch.experts * len(arch.expert_layers) > _MAX_EXPERTS:
        raise UserError(f"model.experts: all layers together may have at most {_MAX_EXPERTS:,} experts. Lower it.")
    if arch.head_dim and arch.heads * arch.head_dim > LIMITS["hidden"]:
        raise UserError(f"model.head_dim: all heads together may be at most {LIMITS['hidden']:,} wide. Lower it.")
    if arch.hidden % arch.heads and not arch.head_dim:
        raise UserError(f"model.heads ({arch.heads}) must divide model.hidden ({arch.hidden}).")
    if arch.heads % arch.kv_heads:
        raise UserError(f"model.kv_heads ({arch.kv_heads}) must divide model.heads ({arch.heads}).")
    if arch.position_scheme == "rope" and arch.head_size % 2:
        source = "model.head_dim" if arch.head_dim else "model.hidden / model.heads"
        raise UserError(f"RoPE needs an even head size, but {source} is {arch.head_size}.")
    if arch.experts and not arch.expert_layers:
        raise UserError("Experts sit in every second layer, so model.layers must be at least 2.")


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
    return replace(base, **(derived | given))


def _from_stored(model: ModelConfig, given: dict[str, Any], stored: Architecture) -> Architecture:
    family = find_family(model.family or stored.family)
    free = {*TRAINING_OPTIONS, "rope_theta", "rope_scaling", *(_EXPERT_KEYS - {"experts"})}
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
