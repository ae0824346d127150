"""The kinds of number and path that keys take. Their limits are past any real run, and keep every check quick."""

from typing import Annotated

from pydantic import AfterValidator, Field

from mindllm import storage
from mindllm.errors import UserError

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


def _well_formed(location: str) -> str:
    """A malformed URL may hold a secret, so it is refused before anything shows or saves the config."""
    try:
        storage.local_path(location)
    except UserError as error:
        raise ValueError(error) from None
    return location


PathName = Annotated[str, AfterValidator(_short_enough)]
Location = Annotated[PathName, AfterValidator(_well_formed)]
