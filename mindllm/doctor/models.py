"""Small models that between them launch every kernel that mindllm uses, in each of its forms."""

from collections.abc import Iterator
from dataclasses import replace

from mindllm.config import Config
from mindllm.config.section import changed
from mindllm.families import resolve_architecture
from mindllm.planning.chips import Chip
from mindllm.rehearsal.comparison import for_comparison
from mindllm.rehearsal.shrink import shrink
from mindllm.spec.architecture import Architecture

Job = tuple[Config, Architecture]

_PACKED = {"mask": "segments", "reset_attention_mask": True, "reset_position_ids": True}
_CAUSAL = {"seq_length": 4096, "reset_attention_mask": False, "reset_position_ids": False}
_MODELS: dict[str, tuple[dict, dict]] = {
    "packed rows with empty samples, and grouped keys": ({"family": "qwen3", "size": "8b"}, _PACKED),
    "a sliding window": ({"family": "mistral", "size": "7b", "sliding_window": 64}, _PACKED),
    "ALiBi on long causal rows": ({"family": "baichuan2", "size": "13b"}, _CAUSAL),
    "ALiBi with a given mask, LayerNorm and GELU": ({"family": "bloom", "size": "560m"}, _PACKED | {"mask": "tril"}),
    "latent attention": ({"family": "deepseek_v3", "size": "671b"}, _PACKED),
    "dropless experts": ({"family": "qwen3_moe", "size": "30b-a3b"}, _PACKED),
    "experts with a capacity": ({"family": "gpt_moe", "size": "small"}, _CAUSAL),
}


def small_models(config: Config, chip: Chip) -> Iterator[tuple[str, Job]]:
    """Those that the chip can run, on one card, in the config's 16 bits if it has them."""
    own = config.train.precision
    narrow = "fp16" if chip.first_generation else "bf16" if own == "fp32" else own
    for name, (model, data) in _MODELS.items():
        job = Config.model_validate({"model": model, "data": {"seq_length": 128} | data, "train": {"global_batch": 2}})
        arch = resolve_architecture(job.model)
        if arch.is_dropless and chip.first_generation:
            continue
        # Experts' tensors are compared only in fp32, where no token goes to another expert.
        precision = "fp32" if "experts" in name and not chip.first_generation else narrow
        ascend = {"device_id": config.ascend.device_id, "max_memory_gb": config.ascend.max_memory_gb}
        job = changed(job, device="ascend", chip=chip.name, train={"precision": precision}, ascend=ascend)
        # With the usual start, a gain's update would be so near its rounding as to fill the bound for fp32.
        arch = replace(arch, dropout=0, init_std=0.1 if precision == "fp32" else arch.init_std)
        yield name, shrink(for_comparison(job), arch)[:2]


def with_fused_collectives(config: Config) -> Job:
    """On mp 2, and wide: MindSpore fuses no product whose inner axis is under 256."""
    model = {"family": "llama", "layers": 1, "hidden": 512, "heads": 4, "ffn": 512, "vocab": 64}
    layout = {"mp": 2, "sequence": config.parallel.sequence}
    job = Config.model_validate({"model": model, "data": {"seq_length": 16}, "parallel": layout})
    train = {"precision": config.train.precision, "global_batch": 2}
    job = changed(job, device="ascend", chip=config.chip, train=train, ascend=config.ascend)
    return for_comparison(job), resolve_architecture(job.model)
