"""From the bytes of a raw file to its text: compression, encodings, and the limits on both."""

import bz2
import codecs
import functools
import gzip
import io
import json
import lzma
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from mindllm.errors import UserError, brief

MAX_RECORD_CHARACTERS = 1 << 26
MAX_GROWTH = 500  # in unpacking, once past `_FREE_BYTES`; text grows about five times
BLOCK = 1 << 16
_FREE_BYTES = 4 << 20
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # what `json.detect_encoding` answers for a byte-order mark
_UNDECODED = re.compile("[\0\udc80-\udcff]")


class Record(NamedTuple):
    unit: str  # what `number` counts: "line", "row" or "record"
    number: int
    value: Any  # its fields, or the BadRecord that it is

    def place(self, path: Path) -> str:
        return f"{path}, {self.unit} {self.number}"


def unpacked(path: Path, file: io.BufferedReader) -> Any:
    """The first bytes tell how a file is compressed, whatever its name."""
    start = file.peek(16)
    opener = next((opener for magic, opener in _OPENERS.items() if re.match(magic, start)), None)
    return io.BufferedReader(_Unpacking(path, lambda: opener(file)), BLOCK) if opener else file


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise UserError(f"{file.name} is a zip file of {len(names)} files, and not of one. Unpack it.")
    return archive.open(names[0])


def _zstandard(file: IO[bytes]) -> io.BufferedIOBase:
    from backports import zstd

    return zstd.open(file)


_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\\(\xb5/\xfd": _zstandard,
    b"PK\x03\x04": _only_member,
}


class _Unpacking(io.RawIOBase):
    def __init__(self, path: Path, open_stream: Callable[[], IO[bytes]]) -> None:
        self._path = path
        self._stream = self._guarded(open_stream)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._guarded(self._stream.seek, offset, whence)

    def readinto(self, buffer: Any) -> int:
        check_growth(self._path, self._stream.tell())
        content = self._guarded(self._stream.read, len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def _guarded(self, action: Callable[..., Any], *arguments: int) -> Any:
        try:
            return action(*arguments)
        except UserError:
            raise
        except Exception as error:  # Each library has errors of its own.
            raise UserError(
                f"{self._path} is a damaged or incomplete compressed file ({brief(error)}). Copy it again."
            ) from error


def check_growth(path: Path, unpacked_bytes: int) -> None:
    if unpacked_bytes > _FREE_BYTES and unpacked_bytes > MAX_GROWTH * path.stat().st_size:
        raise UserError(
            f"{path} unpacks to more than the limit of {MAX_GROWTH} times its size. "
            "If that is as it should be, save it as JSON Lines with no compression."
        )


class TextFile:
    """Hands out only text. A byte that is none is refused with its line."""

    def __init__(self, path: Path, binary: Any, encoding: str) -> None:
        self.path = path
        self.stream = io.TextIOWrapper(binary, encoding, errors="surrogateescape")

    def lines(self, first: int = 1) -> Iterator[str]:
        read = functools.partial(self.stream.readline, MAX_RECORD_CHARACTERS + 1)
        for number, line in enumerate(iter(read, ""), first):
            if len(line) > MAX_RECORD_CHARACTERS:
                raise self._too_long(f"line {number}")
            if not line.isascii() or "\0" in line:
                line = self._checked(line, number).removeprefix("\ufeff")  # Joined files keep a mark each.
            yield line

    def whole(self) -> str:
        text = self.stream.read(MAX_RECORD_CHARACTERS + 1)
        if len(text) > MAX_RECORD_CHARACTERS:
            raise self._too_long("record 1")
        return self._checked(text, 1)

    def more(self, held: int, record: int, line: int) -> str:
        """What follows `held` characters of a record, which end in `line`. A long record takes few calls."""
        if held >= MAX_RECORD_CHARACTERS:
            raise self._too_long(f"record {record}")
        return self._checked(self.stream.read(min(max(BLOCK, held), MAX_RECORD_CHARACTERS - held)), line)

    def head(self) -> str:
        head = self.stream.read(BLOCK)
        self.stream.seek(0)
        return head.removeprefix("\ufeff")

    def _checked(self, part: str, first_line: int) -> str:
        if not (part.isascii() and "\0" not in part) and (found := _UNDECODED.search(part)):
            line = first_line + part.count("\n", 0, found.start())
            cause = (
                "holds a NUL character. If the file is UTF-16 with no byte-order mark, set data.encoding: utf-16-le"
                if found[0] == "\0"
                else f"is not {self.stream.encoding} text. "
                "Chinese files are often GB18030: if so, set data.encoding: gb18030"
            )
            raise UserError(f"{self.path}, line {line} {cause}.")
        return part

    def _too_long(self, place: str) -> UserError:
        limit = f"{MAX_RECORD_CHARACTERS:,} characters a record"
        return UserError(
            f"{self.path}, {place} is longer than the limit of {limit}. Split it, or save it as JSON Lines."
        )


def encoding_of(binary: io.BufferedIOBase, other: str) -> str:
    """What a byte-order mark names, else UTF-8. `other` applies only to files that are not UTF-8, so both can mix."""
    detected = json.detect_encoding(binary.read(4))
    encoding: str = detected if detected in _MARKED else "utf-8"
    if detected not in _MARKED and other != "utf-8":
        binary.seek(0)
        blocks = codecs.iterdecode(iter(lambda: binary.read1(BLOCK), b""), "utf-8", "surrogateescape")
        if any(map(_UNDECODED.search, blocks)):
            encoding = other
    binary.seek(0)
    return encoding
