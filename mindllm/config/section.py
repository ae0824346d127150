"""What every block of the configuration shares."""

from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, ValidatorFunctionWrapHandler, field_validator


class Section(BaseModel):
    """A frozen block that refuses unknown keys. The docstring under a field is its entry in the reference."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _accept_shorthands(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Read `1e4` as an integer, one item as a list of it, and an empty block as its defaults."""
        try:
            return validate(value)
        except ValidationError as error:
            kinds = {detail["type"] for detail in error.errors() if detail["input"] is value}
            if "tuple_type" in kinds and isinstance(value, str):
                return validate([value])
            if "model_type" in kinds and value is None:
                return validate({})
            if "int_parsing" in kinds and (number := _whole_number(value)) is not None:
                return validate(number)
            raise


def _whole_number(text: str) -> int | None:
    with suppress(ValueError):
        if float(text).is_integer():
            return int(float(text))
    return None


def refuse_both(section: Section, first: str, second: str) -> None:
    if getattr(section, first) is not None and getattr(section, second) is not None:
        raise ValueError(f"give `{first}` or `{second}`, not both")
