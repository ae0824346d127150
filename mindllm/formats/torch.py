"""Files written by `torch.save`, read without PyTorch.

They hold a pickle. Its every name is looked up in a short table of inert stand-ins, so nothing that a file names is
imported or run. Python's unpickler could be kept from importing too, but a few bytes still make it take all memory,
hash for ever or crash. In `_unpickle`, an instruction only builds a plain value, and nothing recurses.
"""

import io
import math
import operator
import pickletools
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np

from mindllm.errors import UserError, brief, listed
from mindllm.formats.arrays import BFLOAT16, Array, DamagedFile, FileArray, Shape, Transposed, as_shape
from mindllm.storage.parsing import fault

MAX_PICKLE_BYTES = 8_000_000  # a tensor takes about 150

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
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"}
_LITERALS |= {"BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"}
_FRESH: dict[str, Callable[[], object]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
}
_OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
_TO_THE_MARK = {"TUPLE", "APPENDS", "SETITEMS"}


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: Shape
    strides: Shape


class _Unpickler:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.storages: dict[str, _Storage] = {}

    def load(self, file: BinaryIO) -> Any:
        return _unpickle(file, self._find, self._storage)

    def _find(self, module: str, name: str) -> object:
        match module, name:
            case "collections", "OrderedDict":
                return _ordered_dict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda arguments: _Tensor(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda arguments: arguments[0]
            case "torch", _ if name in _STORAGE_TYPES:
                return name
        raise UserError(
            f"{self._path} asks for {brief(f'{module}.{name}')}, which is no part of a plain dictionary of tensors. "
            "Nothing was run. If you trust the file, load it in PyTorch and save only its state_dict."
        )

    def _storage(self, identifier: Any) -> _Storage:
        storage_type, key = map(_text, identifier[1:3])
        return self.storages.setdefault(key, _Storage(key, _STORAGE_TYPES[storage_type]))


def open_torch(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
            file.seek(0)
            tensors, extents = _read_zip(file, path) if zipped else _read_legacy(file, path)
        if not isinstance(tensors, dict):
            raise ValueError("it holds no dictionary")
        if any(start + length > path.stat().st_size for start, length in extents.values()):
            raise ValueError("it is cut short")
        if others := [name for name, value in tensors.items() if not isinstance(value, _Tensor)]:
            raise UserError(f"{path} holds more than named tensors: {listed(others)}. Save only the state_dict.")
        return {name: _array(path, name, tensor, *extents[tensor.storage.key]) for name, tensor in tensors.items()}
    except UserError:
        raise
    except Exception as error:  # a broken zip file can raise nearly anything
        cause = fault(error)
        raise DamagedFile(f"{path} is not a sound PyTorch file: {cause}. Copy or download it again.") from error


def _read_zip(file: BinaryIO, path: Path) -> tuple[object, dict[str, tuple[int, int]]]:
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
            raise ValueError("it was compressed after PyTorch wrote it")
        if members["data.pkl"].compress_size > MAX_PICKLE_BYTES:
            raise ValueError("its index is larger than the limit of 8 MB")
        if "byteorder" in members and archive.open(members["byteorder"]).read(6) != b"little":
            raise ValueError("it is big-endian")
        unpickler = _Unpickler(path)
        tensors = unpickler.load(io.BytesIO(archive.read(members["data.pkl"])))
    extents = {}
    for key in unpickler.storages:
        member = members[f"data/{key}"]
        file.seek(member.header_offset + 26)  # the lengths of the name and the extra field, which precede the data
        extents[key] = (member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))), member.file_size)
    return tensors, extents


def _read_legacy(file: BinaryIO, path: Path) -> tuple[object, dict[str, tuple[int, int]]]:
    unpickler, head = _Unpickler(path), io.BytesIO(file.read(MAX_PICKLE_BYTES))
    if unpickler.load(head) != _LEGACY_MAGIC:
        raise ValueError("it does not start like one")
    _version, _system, tensors, keys = (unpickler.load(head) for _ in range(4))
    file.seek(head.tell())
    extents = {}
    for key in map(_text, keys):
        (count,) = struct.unpack("<Q", file.read(8))
        extents[key] = (file.tell(), count * unpickler.storages[key].dtype.itemsize)
        file.seek(sum(extents[key]))
    return tensors, extents


def _array(path: Path, name: str, tensor: _Tensor, start: int, length: int) -> Array:
    dtype, shape, strides = tensor.storage.dtype, as_shape(tensor.shape), as_shape(tensor.strides)
    offset, size = operator.index(tensor.offset) * dtype.itemsize, math.prod(shape) * dtype.itemsize
    if not 0 <= offset <= length - size:
        raise ValueError(f"{name} lies outside its storage")
    if _is_row_major(shape, strides):
        return FileArray(path, [(start + offset, size)], shape, dtype)
    if _is_row_major(shape[::-1], strides[::-1]):
        return Transposed(FileArray(path, [(start + offset, size)], shape[::-1], dtype))
    raise UserError(f"{brief(name)} in {path} is a strided view. Save it again after calling .contiguous() on it.")


def _is_row_major(shape: Shape, strides: Shape) -> bool:
    return all(length == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, length in enumerate(shape))


def _unpickle(file: IO[bytes], find: Callable[[str, str], object], persistent: Callable[[Any], object]) -> Any:
    """`find` gives the stand-in for a module's name. A stand-in that can be called takes its arguments as one tuple."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, position in pickletools.genops(file):
        name, items = opcode.name, []
        if name in _OPERANDS or name in _TO_THE_MARK:
            start = -_OPERANDS[name] if name in _OPERANDS else marks.pop()
            items, stack[start:] = stack[start:], []
        match name:
            case _ if name in _LITERALS:
                stack.append(argument)
            case _ if name in _FRESH:
                stack.append(_FRESH[name]())
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(items))
            case "APPEND" | "APPENDS":
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                stack[-1].update(zip(map(_text, items[::2]), items[1::2], strict=True))
            case "GLOBAL":
                stack.append(find(*str(argument).split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(find(_text(stack.pop(-2)), _text(stack.pop())))
            case "REDUCE":
                stack.append(stack.pop(-2)(stack.pop()))
            case "BINPERSID":
                stack.append(persistent(stack.pop()))
            case "BUILD":  # a state_dict's attributes, which only give the versions of its layers
                stack.pop()
            case _ if name not in ("PROTO", "FRAME", "STOP"):
                raise ValueError(f"byte {position} of its index holds {name}, which no dictionary of tensors needs")
    return stack.pop()


def _text(value: object) -> str:
    """A key or a name. Anything that can nest is refused, as hashing or printing it might never end."""
    if not isinstance(value, str | int):
        raise ValueError(f"a {type(value).__name__} stands where a name belongs")
    return str(value)


def _ordered_dict(arguments: tuple[Any, ...]) -> dict[str, Any]:
    """Python 2 passes the items as a list. It is emptied, so that a pickle cannot have one list copied many times."""
    pairs = arguments[0] if arguments else []
    items = {_text(key): value for key, value in pairs}
    pairs.clear()
    return items
