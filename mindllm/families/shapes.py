"""The shapes that a model may have, whether a config or a file describes it."""

from mindllm.errors import UserError
from mindllm.spec.architecture import MAX_LAYERS, Architecture

LATENT_KEYS = {"q_lora_rank", "kv_lora_rank", "rope_head_dim", "v_head_dim"}
# Past any published model. Every check walks the tensors, so a slip of some zeros must not reach one.
LIMITS = {"layers": MAX_LAYERS, "hidden": 2**18, "ffn": 2**22, "vocab": 2**24, "positions": 2**31 - 1}
LIMITS |= dict.fromkeys(("expert_ffn", *sorted(LATENT_KEYS)), 2**18) | {"shared_experts": 64, "top_k": 512}
_MAX_EXPERTS = 32_768  # over all layers


def check_shape(arch: Architecture) -> None:
    for key, most in LIMITS.items():
        if getattr(arch, key) > most:
            raise UserError(f"model.{key}: this may be at most {most:,}. Lower it.")
    if arch.experts * max(len(arch.expert_layers) + arch.mtp_depth * arch.is_dropless, 1) > _MAX_EXPERTS:
        raise UserError(f"model.experts: all layers together may have at most {_MAX_EXPERTS:,} experts. Lower it.")
    if arch.head_dim and arch.heads * arch.head_dim > LIMITS["hidden"]:
        raise UserError(f"model.head_dim: all heads together may be at most {LIMITS['hidden']:,} wide. Lower it.")
    if arch.hidden % arch.heads and not arch.head_dim:
        raise UserError(f"model.heads ({arch.heads}) must divide model.hidden ({arch.hidden}).")
    if arch.heads % arch.kv_heads:
        raise UserError(f"model.kv_heads ({arch.kv_heads}) must divide model.heads ({arch.heads}).")
    if arch.kv_lora_rank and (arch.kv_heads, arch.position_scheme) != (arch.heads, "rope"):
        raise UserError("Latent attention has RoPE and no grouped keys. Remove model.kv_heads and position_scheme.")
    if not 0 < arch.rope_fraction <= 1:
        raise UserError(f"RoPE cannot turn {arch.rope_fraction:g} of a head.")
    if arch.position_scheme == "rope" and (arch.rope_size % 2 or not arch.rope_size):
        source = "model.head_dim" if arch.head_dim else "model.hidden / model.heads"
        source = f"{arch.rope_fraction:g} of {source}" if arch.rope_fraction < 1 else source
        source = "model.rope_head_dim" if arch.rope_head_dim else source
        raise UserError(f"RoPE needs an even head size, but {source} is {arch.rope_size}.")
    if arch.is_dropless:
        _check_routing(arch)
    elif arch.experts and not arch.expert_layers:
        raise UserError("Experts sit in every second layer, so model.layers must be at least 2.")
    elif arch.top_k > 2:
        raise UserError(f"model.top_k: {arch.family} sends a token to at most 2 experts. Lower it.")


def _check_routing(arch: Architecture) -> None:
    groups, experts = arch.expert_groups, arch.experts
    if experts % groups or experts < 2 * groups:
        raise UserError(f"model.expert_groups ({groups}) must divide the {experts} experts into groups of 2 or more.")
    if arch.top_groups > groups:
        raise UserError(f"model.top_groups ({arch.top_groups}) is more than the {groups} groups. Lower it.")
    if arch.top_k > (choices := experts // groups * arch.top_groups):
        raise UserError(f"model.top_k ({arch.top_k}) is more than the {choices} experts to choose from. Lower it.")
