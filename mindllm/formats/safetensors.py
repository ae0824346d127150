"""The safetensors container.

The library of that name holds every tensor in memory to write, and maps whole files to read. Models here can be larger
than the host's memory, so this module streams.
"""

import itertools
import json
import math
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from pydantic import NonNegativeInt, TypeAdapter

from mindllm import storage
from mindllm.formats.arrays import BFLOAT16, FLOAT8, Array, DamagedFile, FileArray, Layout, raw_bytes
from mindllm.storage.parsing import Fields, wrap_errors

MAX_HEADER_BYTES = 100_000_000  # the format's own limit

_TYPES = {
    "BF16": BFLOAT16,
    "F8_E4M3": FLOAT8,
    "BOOL": np.dtype(bool),
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}


class _Entry(Fields):
    dtype: str
    shape: list[int]
    data_offsets: list[NonNegativeInt]


def open_safetensors(path: Path) -> dict[str, Array]:
    size = path.stat().st_size
    with wrap_errors(f"{path} is not a sound safetensors file", "Copy or download it again.", DamagedFile):
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(MAX_HEADER_BYTES, size - 8):
                raise ValueError("its header is longer than the file, or than 100 MB")
            header = storage.parse_json(file.read(length))
        header.pop("__metadata__", None)
        entries = TypeAdapter(dict[str, _Entry]).validate_python(header)
        arrays: dict[str, Array] = {}
        for name, entry in entries.items():
            start, stop = (8 + length + offset for offset in entry.data_offsets)
            if stop > size:
                raise ValueError(f"it is cut short at {size} bytes, and {name} ends at byte {stop}")
            if entry.dtype not in _TYPES:
                raise ValueError(f"{name} has the unsupported type {entry.dtype}")
            arrays[name] = FileArray(path, [(start, stop - start)], tuple(entry.shape), _TYPES[entry.dtype])
        for first, second in itertools.pairwise(sorted(entries, key=lambda name: entries[name].data_offsets)):
            if entries[first].data_offsets[1] > entries[second].data_offsets[0]:
                raise ValueError(f"{first} and {second} overlap")
    return arrays


def write_safetensors(path: Path, layout: Layout, values: Iterable[np.ndarray]) -> dict[str, int]:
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
