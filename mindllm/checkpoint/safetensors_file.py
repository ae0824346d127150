"""The safetensors container.

The library of that name holds every tensor in memory to write, and maps whole files to read. Models here can be larger
than the host's memory, so this module streams.
"""

import json
import math
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from mindllm import storage
from mindllm.checkpoint.arrays import BFLOAT16, Array, DamagedFile, FileArray, Shape, raw_bytes

MAX_HEADER_BYTES = 100_000_000  # the format's own limit

_TYPES = {
    "BF16": BFLOAT16,
    "BOOL": np.dtype(bool),
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def open_safetensors(path: Path) -> dict[str, Array]:
    size = path.stat().st_size
    try:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            if length > min(MAX_HEADER_BYTES, size - 8):
                raise ValueError("its header is longer than the file, or than 100 MB")
            header = json.loads(file.read(length))
        arrays: dict[str, Array] = {}
        for name, entry in header.items():
            if name != "__metadata__":
                start, stop = (8 + length + int(offset) for offset in entry["data_offsets"])
                if not 8 + length <= start <= stop <= size:
                    raise ValueError(f"it is cut short at {size} bytes, and {name} ends at byte {stop}")
                if entry["dtype"] not in _TYPES:
                    raise ValueError(f"{name} has the unsupported type {entry['dtype']}")
                shape = tuple(map(int, entry["shape"]))
                arrays[name] = FileArray(path, [(start, stop - start)], shape, _TYPES[entry["dtype"]])
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError, struct.error) as error:
        raise DamagedFile(f"{path} is not a sound safetensors file: {error}. Copy or download it again.") from error
    return arrays


def write_safetensors(
    path: Path, layout: Mapping[str, tuple[Shape, np.dtype]], values: Iterable[np.ndarray]
) -> dict[str, int]:
    """Write the tensors one at a time, in the order of `layout`. Returns where each starts in the file."""
    entries, end = {}, 0
    for name, (shape, dtype) in layout.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _TYPE_NAMES[dtype], "shape": shape, "data_offsets": (start, end)}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()  # transformers asks for this mark
    header += b" " * (-len(header) % 8)
    offsets = {}
    with storage.atomic_write(path) as file:
        file.write(struct.pack("<Q", len(header)) + header)
        remaining = iter(values)
        for name in layout:
            offsets[name] = file.tell()
            file.write(raw_bytes(next(remaining)))  # no name holds a tensor while the next is being made
    return offsets
