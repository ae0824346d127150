"""The Ascend chips that mindllm knows."""

from dataclasses import dataclass

from mindllm.errors import UserError


@dataclass(frozen=True)
class Chip:
    name: str
    memory_gb: int
    pool_gb: int  # what MindSpore's pool may take; the driver and HCCL's buffers need the rest
    first_generation: bool = False  # no bf16, none of the fused kernels, and overflow saturates

    @property
    def soc_name(self) -> str:
        """What CANN calls this chip."""
        return "Ascend910A" if self.first_generation else f"Ascend{self.name}"


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("910", 32, 30, first_generation=True),
        Chip("910A", 32, 30, first_generation=True),
        Chip("910B1", 64, 58),
        Chip("910B2", 64, 58),
        Chip("910B3", 64, 58),
        Chip("910B4", 32, 29),
    )
}


def find_chip(name: str) -> Chip:
    if name not in CHIPS:
        raise UserError(f"unknown chip {name!r}; choose one of {', '.join(CHIPS)}")
    return CHIPS[name]


def chip_of_soc(soc_name: str) -> Chip | None:
    """The chip that CANN calls `soc_name`. Ascend910B with no digit is a bin of the first generation."""
    name = soc_name.removeprefix("Ascend")
    if name in ("910B", "910ProA", "910ProB", "910PremiumA"):
        return CHIPS["910"]
    return CHIPS.get(name.removesuffix("C"))
