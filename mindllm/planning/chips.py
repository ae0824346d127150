"""The Ascend chips that mindllm knows: those of `chips.yaml`, with the user's corrections."""

import functools
import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from mindllm.config.document import Document, read_file
from mindllm.config.loading import Origins, validate
from mindllm.config.section import Section
from mindllm.errors import UserError

CHIPS_VARIABLE = "MINDLLM_CHIPS"
_PACKAGED = Path(__file__).with_name("chips.yaml")

_FLAGS = ("first_generation", "switched")  # which need no source
_Figure = Annotated[float, Field(ge=1e-3, le=1e6)]

# MindSpore tells a chip's generation by these names, after "Ascend". It knows the first generation's too.
_LATER_SOCS = re.compile(r"910B([1-4]|2C|4-1)|910_93(6[12]|72|[89][12])|950(DT|PR)_95\w\w|310(B[14]|P3?)?")
# CANN's names for variants that take another chip's figures.
_VARIANTS = {"910ProA": "910", "910ProB": "910", "910PremiumA": "910", "910B2C": "910B2"}


class _Figures(Section):
    """`chips.yaml` says what each means."""

    first_generation: bool = False
    memory_gb: _Figure
    runtime_mib: int = Field(1, ge=1)
    pool_gb: _Figure
    tflops: _Figure
    fp32_tflops: _Figure | None = None
    memory_gbps: _Figure
    linked_cards: int = Field(ge=1)
    switched: bool = False
    link_gbps: _Figure
    network_gbps: _Figure

    @model_validator(mode="after")
    def _adds_up(self) -> "_Figures":
        if self.pool_gb > self.memory_gb:
            raise ValueError(f"pool_gb ({self.pool_gb:g}) is more than memory_gb ({self.memory_gb:g}). Give both")
        if self.fp32_tflops is None and not self.first_generation:
            raise ValueError("it needs fp32_tflops too, or first_generation: true")
        return self


class Chip(_Figures):
    name: str
    sources: tuple[tuple[str, str], ...]  # each figure's name, and where it comes from

    @property
    def soc_name(self) -> str:
        """What CANN calls this chip, or one of its generation if MindSpore would not know the name."""
        if self.first_generation:
            return "Ascend910A"
        name = "910_9382" if self.name == "910C" else self.name
        return f"Ascend{name}" if _LATER_SOCS.fullmatch(name) else "Ascend910B2"


class _Entry(Section):
    """A figure with its source. A file may also give the figure alone."""

    value: Any = None
    source: str | None = None


def _is_readable(version: str) -> str:
    if version != "1":
        raise ValueError("this mindllm reads version 1. Upgrade it")
    return version


class _ChipsFile(Section):
    version: Annotated[str, AfterValidator(_is_readable)] = "1"
    chips: dict[
        str, dict[str, Annotated[_Entry, BeforeValidator(lambda v: v if isinstance(v, dict) else {"value": v})]]
    ]


class _Corrected(Section):
    chips: dict[str, _Figures]


def known_chips() -> dict[str, Chip]:
    if corrections := os.environ.get(CHIPS_VARIABLE):
        # Child processes inherit the variable, and some start in another folder.
        corrections = os.environ[CHIPS_VARIABLE] = os.path.abspath(os.path.expanduser(corrections))
    return _read(corrections)


def find_chip(name: str) -> Chip:
    if chip := chip_named(name):
        return chip
    raise UserError(f"{unknown_chip(name)}.")


def unknown_chip(name: str) -> str:
    return f"unknown chip {name!r}; choose one of {', '.join(known_chips())}. `npu-smi info` says which 910B a card is"


def chip_named(name: str) -> Chip | None:
    """The chip with this name, mindllm's or CANN's."""
    # People say 910B for the second generation, so only the full Ascend910B is taken for the first.
    chips = {key.upper(): chip for key, chip in known_chips().items()}
    soc_name = name.upper().replace("ASCEND", "Ascend")
    return chips.get(name.upper()) or (None if soc_name == "910B" else chip_of_soc(name) or chip_of_soc(soc_name))


def chip_of_soc(soc_name: str) -> Chip | None:
    """The chip that CANN calls `soc_name`."""
    name, chips = soc_name.removeprefix("Ascend"), known_chips()
    if name == "910B":  # CANN's name for a bin of the first generation
        return chips["910"]
    return chips.get(name) or chips.get(_VARIANTS.get(name, ""))


@functools.cache
def _read(corrections: str | None) -> dict[str, Chip]:
    chips = _applied(_PACKAGED, {})
    return _applied(Path(corrections), chips) if corrections else chips


def _applied(path: Path, chips: dict[str, Chip]) -> dict[str, Chip]:
    """`chips` with the file's figures in place of theirs, and with its new chips."""
    if not path.is_file():
        raise UserError(f"{path}: there is no such file of chip figures. Correct {CHIPS_VARIABLE}, or unset it.")
    file, origins = validate(_ChipsFile, str(path), [read_file(path)])
    return chips | {key.removeprefix("Ascend"): _chip(key, block, chips, origins) for key, block in file.chips.items()}


def _chip(key: str, block: dict[str, _Entry], chips: dict[str, Chip], origins: Origins) -> Chip:
    name = key.removeprefix("Ascend")
    base = chips.get(name) or chips.get(_VARIANTS.get(name, ""))
    values = base.model_dump(exclude={"name", "sources"}) if base else {}
    values |= {figure: entry.value for figure, entry in block.items()}
    if missing := [
        figure for figure, field in _Figures.model_fields.items() if field.is_required() and figure not in values
    ]:
        cause = f"this is none of {', '.join(chips)}, and as a new chip it needs {', '.join(missing)} too."
        raise UserError(origins.describe(("chips", key), cause))
    figures = validate(_Corrected, origins.file, [Document({"chips": {key: values}}, origins.places)])[0].chips[key]
    sources = dict(base.sources if base else ())
    sources |= {figure: entry.source or origins.file for figure, entry in block.items() if figure not in _FLAGS}
    least, most, offered = figures.pool_gb * 1024, figures.memory_gb * 1024, figures.runtime_mib
    if "runtime_mib" in block:
        if not least <= offered <= most:
            cause = f"it must lie between pool_gb and memory_gb: {least:g} to {most:g}."
            raise UserError(origins.describe(("chips", key, "runtime_mib"), cause))
    elif base is None or base.memory_gb != figures.memory_gb:
        offered, sources["runtime_mib"] = round(most), "assumed to be all of memory_gb"
    return Chip(name=name, sources=tuple(sources.items()), **dict(figures) | {"runtime_mib": offered})
