"""MindSpore's .ckpt container, read and written without MindSpore.

A file is a row of records: a name, then dimensions, type and content. A large tensor continues in further records.
Protobuf's wire format is walked in place, as the protobuf library would load a whole file to parse it.
"""

import mmap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mindllm import storage
from mindllm.formats.arrays import BFLOAT16, Array, DamagedFile, FileArray, Layout, Shape, raw_bytes
from mindllm.storage.parsing import wrap_errors

_VARINT, _BYTES = 0, 2
RECORD_BYTES = 512 << 20  # MindSpore's own limit
_RECORD, _NAME, _TENSOR = 1, 1, 2
_DIMS, _TYPE, _CONTENT = 1, 2, 3
_CRC_MARK, _CRC_BYTES = b"crc_num", 17  # an optional trailer
_TYPES = {
    "BFloat16": BFLOAT16,
    "Bool": np.dtype(bool),
    **{f"Float{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits}") for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)},
}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}


@dataclass(frozen=True)
class Message:
    """A stretch of a file. Reading one that is malformed raises ValueError."""

    buffer: mmap.mmap
    start: int
    stop: int

    def messages(self, number: int) -> list["Message"]:
        return [value for value in self._fields[number] if isinstance(value, Message)]

    def message(self, number: int) -> "Message":
        """An absent field reads as empty."""
        return (self.messages(number) or [Message(self.buffer, 0, 0)])[-1]

    def text(self, number: int) -> str:
        field = self.message(number)
        return self.buffer[field.start : field.stop].decode()

    def integers(self, number: int) -> list[int]:
        values = []
        for value in self._fields[number]:
            if isinstance(value, int):
                values.append(value)
                continue
            position = value.start  # a packed field
            while position < value.stop:
                item, position = value._varint(position)
                values.append(item)
        return values

    def integer(self, number: int) -> int:
        return (self.integers(number) or [0])[-1]

    @cached_property
    def _fields(self) -> dict[int, list["int | Message"]]:
        fields: dict[int, list[int | Message]] = defaultdict(list)
        position = self.start
        while position < self.stop:
            tag, position = self._varint(position)
            value, position = self._varint(position)
            if tag >> 3 <= 0 or tag & 7 not in (_VARINT, _BYTES):
                raise ValueError(f"there is no known field before byte {position}")
            if tag & 7 == _VARINT:
                fields[tag >> 3].append(value)
            elif 0 <= value <= self.stop - position:
                fields[tag >> 3].append(Message(self.buffer, position, position + value))
                position += value
            else:
                raise ValueError(f"it is cut short at {self.stop} bytes")
        return fields

    def _varint(self, start: int) -> tuple[int, int]:
        value = 0
        for count, byte in enumerate(self.buffer[start : min(start + 10, self.stop)]):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return value - (value >> 63 << 64), start + count + 1
        raise ValueError(f"the number at byte {start} does not end")


@contextmanager
def open_message(path: Path) -> Iterator[Message]:
    if not path.is_file():  # a pipe would never open
        raise ValueError("it is no regular file")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as buffer:
        yield Message(buffer, 0, len(buffer))


def integer_field(number: int, value: int) -> bytes:
    return _varint(number << 3 | _VARINT) + _varint(value)


def bytes_field(number: int, content: bytes, following: int = 0) -> bytes:
    """A field whose content is these bytes and `following` more, which the caller writes next."""
    return _varint(number << 3 | _BYTES) + _varint(len(content) + following) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def open_ckpt(path: Path) -> dict[str, Array]:
    """The tensors, without the strings and single numbers in which a trainer keeps its counters."""
    remedy = "Copy it again, or decrypt it if it is encrypted."
    with wrap_errors(f"{path} is not a sound MindSpore checkpoint", remedy, DamagedFile), open_message(path) as file:
        has_crc = file.buffer[-_CRC_BYTES:].startswith(_CRC_MARK)
        records = defaultdict(list)
        for record in Message(file.buffer, 0, file.stop - has_crc * _CRC_BYTES).messages(_RECORD):
            records[record.text(_NAME)].append(record.message(_TENSOR))
        return {name: _array(path, name, parts) for name, parts in records.items() if not _is_counter(parts[0])}


def write_ckpt(path: Path, layout: Layout, values: Iterable[np.ndarray]) -> None:
    """Write the tensors one at a time, in the order of `layout`."""
    with storage.atomic_write(path) as file:
        remaining = iter(values)
        for name, (shape, dtype) in layout.items():
            _write_records(file, name, shape, dtype, raw_bytes(next(remaining)))


def _is_counter(tensor: Message) -> bool:
    return tensor.text(_TYPE) == "str" or tensor.integers(_DIMS) in ([], [0], [1])


def _array(path: Path, name: str, parts: list[Message]) -> Array:
    if (type_name := parts[0].text(_TYPE)) not in _TYPES:
        raise ValueError(f"{name} has the unsupported type {type_name}")
    contents = [part.message(_CONTENT) for part in parts]
    extents = [(content.start, content.stop - content.start) for content in contents]
    return FileArray(path, extents, tuple(parts[0].integers(_DIMS)), _TYPES[type_name])


def _write_records(file: BinaryIO, name: str, shape: Shape, dtype: np.dtype, content: memoryview) -> None:
    described = b"".join(integer_field(_DIMS, n) for n in shape) + bytes_field(_TYPE, _TYPE_NAMES[dtype].encode())
    for start in range(0, len(content), RECORD_BYTES):
        chunk = content[start : start + RECORD_BYTES]
        tensor = bytes_field(_TENSOR, described + bytes_field(_CONTENT, b"", len(chunk)), len(chunk))
        file.write(bytes_field(_RECORD, bytes_field(_NAME, name.encode()) + tensor, len(chunk)))
        file.write(chunk)
