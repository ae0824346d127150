"""What the blocks of the configuration share: their base, and the kinds of number and path that keys take.

The limits are past any real run, and keep every check quick.
"""

import os
import re
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from mindllm import storage
from mindllm.errors import UserError

Settings = TypeVar("Settings", bound=BaseModel)

MAX_INT = 2**31 - 1
MAX_FLOAT = 1e30
MAX_CARDS = 65_536

Count = Annotated[int, Field(ge=1, le=MAX_INT)]
Whole = Annotated[int, Field(ge=0, le=MAX_INT)]
Integer = Annotated[int, Field(ge=-MAX_INT, le=MAX_INT)]
Seed = Annotated[int, Field(ge=0, le=2**63 - 1)]
Degree = Annotated[int, Field(ge=1, le=MAX_CARDS)]
Rows = Annotated[int, Field(ge=1, le=2**20)]

Positive = Annotated[float, Field(gt=0, le=MAX_FLOAT)]
NonNegative = Annotated[float, Field(ge=0, le=MAX_FLOAT)]
Factor = Annotated[float, Field(ge=1, le=MAX_FLOAT)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]

_MAX_PATH_BYTES, _MAX_NAME_BYTES = 1024, 255


def _short_enough(path: str) -> str:
    encoded = path.encode()
    if len(encoded) > _MAX_PATH_BYTES or any(len(name) > _MAX_NAME_BYTES for name in encoded.split(b"/")):
        raise ValueError(
            f"a path may have {_MAX_PATH_BYTES:,} bytes, and each name in it {_MAX_NAME_BYTES}. Shorten it"
        )
    return path


def _well_formed(location: str, *, takes_hub: bool = False) -> str:
    """A malformed URL may hold a secret, so it is refused before anything shows or saves the config."""
    try:
        storage.local_path(location)
        if takes_hub and storage.modelscope_id(location):
            return location
    except UserError as error:
        raise ValueError(error) from None
    hubs = ", a Hugging Face id as owner/name, or modelscope://owner/name"
    buckets = "Give a path, an obs:// or s3:// URL"
    return _known_scheme(location, buckets + (hubs if takes_hub else ". Only model.weights takes modelscope://"))


def _known_scheme(location: str, remedy: str) -> str:
    """`name://run` is also a path, in the folder `name:`, where an existing run may be."""
    scheme = re.match(r"\s*[a-z][\w+.-]*://", location, re.ASCII | re.IGNORECASE)
    if scheme and not (storage.is_url(location) or os.path.exists(location)):
        raise ValueError(f"the scheme {scheme[0]!r} does not work here. {remedy}")
    return location


PathName = Annotated[str, AfterValidator(_short_enough)]
Location = Annotated[PathName, AfterValidator(_well_formed)]
HubOrLocation = Annotated[PathName, AfterValidator(lambda location: _well_formed(location, takes_hub=True))]
LocalFolder = Annotated[PathName, AfterValidator(lambda location: _known_scheme(location, "Name a folder on a disk"))]


class Section(BaseModel):
    """A frozen block that refuses unknown keys. The docstring under a field is its entry in the reference."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _accept_shorthands(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Read `1e4` as an integer, one item as a list of it, an empty block as its defaults, and `BF16` as `bf16`."""
        try:
            return validate(value)
        except ValidationError as error:
            kinds = {detail["type"] for detail in error.errors() if detail["input"] is value}
            if "tuple_type" in kinds and isinstance(value, str):
                return validate([value])
            if "literal_error" in kinds and isinstance(value, str):
                with suppress(ValidationError):
                    return validate(value.lower())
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


def changed(settings: Settings, **changes: Any) -> Settings:
    """A copy with other values. A dict changes the keys of a block."""
    blocks = {key: changed(getattr(settings, key), **new) for key, new in changes.items() if isinstance(new, dict)}
    return settings.model_copy(update=changes | blocks)
