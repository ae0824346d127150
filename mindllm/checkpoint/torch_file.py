"""Files written by `torch.save`, read without PyTorch.

They hold a pickle. Its every name is looked up in a short table of inert stand-ins, so nothing that a file names is
imported or run.
"""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mindllm.checkpoint.arrays import BFLOAT16, Array, DamagedFile, FileArray, Shape, Transposed
from mindllm.errors import UserError

MAX_PICKLE_BYTES = 100_000_000

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # files from before PyTorch 1.6
_STORAGE_TYPES: dict[str, np.dtype] = {
    "DoubleStorage": np.dtype(np.float64),
    "FloatStorage": np.dtype(np.float32),
    "HalfStorage": np.dtype(np.float16),
    "BFloat16Storage": BFLOAT16,
    "LongStorage": np.dtype(np.int64),
    "IntStorage": np.dtype(np.int32),
    "ShortStorage": np.dtype(np.int16),
    "CharStorage": np.dtype(np.int8),
    "ByteStorage": np.dtype(np.uint8),
    "BoolStorage": np.dtype(bool),
}


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: Shape
    strides: Shape


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, path: Path) -> None:
        super().__init__(file)
        self._path = path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return lambda *items: OrderedDict(*items)
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _Tensor(storage, offset, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGE_TYPES:
                return name
        raise UserError(
            f"{self._path} asks for {module}.{name}, which is no part of a plain dictionary of tensors. Nothing was "
            "run. If you trust the file, load it in PyTorch and save only its state_dict."
        )

    def persistent_load(self, identifier: Any) -> _Storage:
        _, storage_type, key, *_ = identifier
        return self.storages.setdefault(key, _Storage(key, _STORAGE_TYPES[storage_type]))


def open_torch(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
            file.seek(0)
            tensors, extents = _read_zip(file, path) if zipped else _read_legacy(file, path)
        if not isinstance(tensors, Mapping):
            raise ValueError("it holds no dictionary")
        if others := [str(k) for k, v in tensors.items() if not (isinstance(k, str) and isinstance(v, _Tensor))]:
            raise UserError(f"{path} holds more than named tensors: {', '.join(others[:5])}. Save only the state_dict.")
        return {name: _array(path, name, tensor, *extents[tensor.storage.key]) for name, tensor in tensors.items()}
    except UserError:
        raise
    except Exception as error:  # a broken pickle can raise nearly anything
        raise DamagedFile(f"{path} is not a sound PyTorch file: {error}. Copy or download it again.") from error


def _read_zip(file: BinaryIO, path: Path) -> tuple[object, dict[str, tuple[int, int]]]:
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if members["data.pkl"].file_size > MAX_PICKLE_BYTES:
            raise ValueError("its index is larger than the limit of 100 MB")
        if "byteorder" in members and archive.open(members["byteorder"]).read(6) != b"little":
            raise ValueError("it is big-endian")
        unpickler = _Unpickler(io.BytesIO(archive.read(members["data.pkl"])), path)
        tensors = unpickler.load()
    extents = {}
    for key in unpickler.storages:
        member = members[f"data/{key}"]
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was compressed after PyTorch wrote it")
        file.seek(member.header_offset + 26)  # the lengths of the name and the extra field, which precede the data
        extents[key] = (member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))), member.file_size)
    return tensors, extents


def _read_legacy(file: BinaryIO, path: Path) -> tuple[object, dict[str, tuple[int, int]]]:
    if _Unpickler(file, path).load() != _LEGACY_MAGIC:
        raise ValueError("it does not start like one")
    _version, _system = _Unpickler(file, path).load(), _Unpickler(file, path).load()
    unpickler = _Unpickler(file, path)
    tensors = unpickler.load()
    extents = {}
    for key in _Unpickler(file, path).load():
        (count,) = struct.unpack("<Q", file.read(8))
        extents[key] = (file.tell(), count * unpickler.storages[key].dtype.itemsize)
        file.seek(sum(extents[key]))
    if file.tell() > path.stat().st_size:
        raise ValueError("it is cut short")
    return tensors, extents


def _array(path: Path, name: str, tensor: _Tensor, start: int, length: int) -> Array:
    dtype = tensor.storage.dtype
    offset, size = tensor.offset * dtype.itemsize, math.prod(tensor.shape) * dtype.itemsize
    if not 0 <= offset <= length - size:
        raise ValueError(f"{name} lies outside its storage")
    if _is_row_major(tensor.shape, tensor.strides):
        return FileArray(path, [(start + offset, size)], tuple(tensor.shape), dtype)
    if _is_row_major(tensor.shape[::-1], tensor.strides[::-1]):
        return Transposed(FileArray(path, [(start + offset, size)], tuple(tensor.shape[::-1]), dtype))
    raise UserError(f"{name} in {path} is a strided view. Save it again after calling .contiguous() on it.")


def _is_row_major(shape: Shape, strides: Shape) -> bool:
    return all(length == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, length in enumerate(shape))
