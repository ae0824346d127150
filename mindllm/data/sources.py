"""From the path of a source to its files."""

import glob
import hashlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from mindllm import storage
from mindllm.config.data import DataConfig, Format, Source
from mindllm.errors import UserError, listed

logger = logging.getLogger(__name__)

Kind = Literal["raw", "prepared", "mindrecord", "megatron"]

MANIFEST = "prepared.json"
RECORD_SUFFIXES = (".txt", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".parquet", ".arrow", ".feather")
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst|zstd|zip)$", re.IGNORECASE)
# What `datasets` and LLaMA-Factory keep beside the data, Excel's lock, and the notices of a repository.
_METADATA = re.compile(r"(dataset_(infos?|dict)|state)\.json|cache-\w+\.arrow|~\$.*")
_NOTICES = re.compile(r"(licen[cs]e|copying|notice|readme|requirements)\b.*\.txt", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(test|dev|val|valid|validation|eval)(?![a-z])", re.IGNORECASE)
_DOCUMENT_SUFFIXES = (".txt", ".md", ".rst")
_KIND_OF_FORMAT: dict[Format, Kind] = {"mindrecord": "mindrecord", "megatron": "megatron", "megatron_sft": "megatron"}


class MissingSource(UserError):
    def __init__(self, path: str) -> None:
        remedy = "Check the URL" if storage.is_url(path) else f"Check the path; a relative one starts at {Path.cwd()}"
        super().__init__(f"No data is at {path}. {remedy}.")
        self.path = path


class Located(NamedTuple):
    """A source, with its files. A Megatron pair is listed as its `.idx`, and a prepared folder as itself."""

    path: str
    format: Format
    kind: Kind
    files: Sequence[Path]
    passed_over: Sequence[Path] = ()  # in its folders, or matched by its pattern
    limit: int | None = None

    def warnings(self, is_trained: bool) -> list[str]:
        found = []
        if self.passed_over:
            found.append(
                f"{self.path}: these files are not read, as they hold no known data: {listed(self.passed_over)}"
            )
        root = os.path.commonpath([file.absolute().parent for file in self.files])
        held_out = [file for file in self.files if _HELD_OUT.search(os.path.relpath(file, root))]
        if is_trained and 0 < len(held_out) < len(self.files):
            found.append(
                f"{self.path}: these files are trained on, though they are named as held-out data: {listed(held_out)}. "
                "To leave them out, name the others with a glob"
            )
        return found


def locate(source: Source, data: DataConfig) -> Located:
    format_ = source.format or data.format
    path = storage.local_path(source.path)
    storage.pull(*patterns(source.path))
    if (path / MANIFEST).is_file():
        return Located(source.path, format_, "prepared", [path], limit=source.limit)
    passed_over: list[Path] = []
    if path.is_file():
        named = [path]
    elif path.is_dir():
        named = _walk(path, format_, passed_over)
    else:
        named = [Path(f"{path}{ending}") for ending in (".idx", ".bin") if Path(f"{path}{ending}").is_file()]
        named = named or _expand(str(path), format_, passed_over)
    if not named:
        raise MissingSource(source.path)
    if odd := [file for file in named if not os.path.isfile(file)]:
        raise UserError(f"{odd[0]} is a broken link, or no regular file. Restore it, or move it away.")

    kinds = {_kind(file, format_): file for file in named}
    if len(kinds) > 1:
        raise UserError(
            f"{source.path} mixes kinds of data, such as {' and '.join(map(str, kinds.values()))}. "
            "Name each kind as a source of its own, with a glob."
        )
    (kind,) = kinds
    if kind == "megatron":
        named = [file.with_suffix(".idx") for file in named]
    # Of the ways that links give to one folder, the shortest stays.
    ways = sorted(named, key=lambda file: (len(file.parts), file), reverse=True)
    once = {(os.path.realpath(file.parent), file.name): file for file in ways}
    files = sorted(once.values(), key=_natural_order)
    return Located(source.path, format_, kind, files, sorted(set(passed_over)), source.limit)


def patterns(location: str) -> list[Path]:
    """What a source needs from a bucket: itself, an index, the other half of a Megatron pair, and ChID's answers."""
    path = storage.local_path(location)
    names = [f"{path.name}{ending}" for ending in (".db", ".idx", ".bin")]
    own = stem(path)
    names += [f"{own}.idx", f"{own}.bin"] if path.suffix in (".idx", ".bin") else [f"{own}_answer.*"]
    siblings = [path.parent / name for name in names] if storage.url_of(path.parent) else []
    return [path, *siblings]


def is_present(location: str) -> bool:
    if storage.is_url(location):
        return bool(storage.listing(*patterns(location)))
    path = storage.local_path(location)
    return path.exists() or any(any(_matches(f"{path}{ending}")) for ending in ("", ".idx"))


def suffix(path: Path) -> str:
    """The ending that says what a file holds, whether or not it is compressed."""
    return Path(_COMPRESSED.sub("", path.name)).suffix.lower()


def stem(path: Path) -> str:
    return Path(_COMPRESSED.sub("", path.name)).stem


def stamp(files: Sequence[Path]) -> str:
    """Changes when any of the files does, without reading them."""
    states = [(file.name, (status := file.stat()).st_size, status.st_mtime_ns) for file in files]
    return hashlib.sha256(repr(states).encode()).hexdigest()[:16]


def _walk(folder: Path, format_: Format, passed_over: list[Path]) -> list[Path]:
    files = list(_matches(f"{glob.escape(str(folder))}/**/*"))
    if any(file.name == MANIFEST for file in files):
        inner = next(file.parent for file in files if file.name == MANIFEST)
        raise UserError(f"{folder} contains prepared data. Name the prepared folder itself, such as {inner}.")
    suffixes = _DOCUMENT_SUFFIXES if format_ == "document" else RECORD_SUFFIXES
    files = [file for file in files if not os.path.isdir(file) and not _is_companion(file)]
    found = [file for file in files if _kind(file, "auto") != "raw" or suffix(file) in suffixes]
    found = [file for file in found if _kind(file, "auto") == _KIND_OF_FORMAT.get(format_, "raw") or format_ == "auto"]
    found = [file for file in found if not _is_about_data(file)]
    passed_over += set(files) - set(found)
    if files and not found:
        raise UserError(f"{folder} holds no {', '.join(suffixes)}, MindRecord or Megatron file. Use a glob for others.")
    return found


def _expand(pattern: str, format_: Format, passed_over: list[Path]) -> list[Path]:
    files = []
    for match in _matches(pattern):
        if os.path.isdir(match):
            files += _walk(match, format_, passed_over)
        elif not _is_companion(match):
            (passed_over if _is_about_data(match) else files).append(match)
    return files


def _is_about_data(file: Path) -> bool:
    return bool(_METADATA.fullmatch(file.name) or _NOTICES.fullmatch(file.name))


def _matches(pattern: str) -> Iterator[Path]:
    """As a recursive glob, which would follow a link to a parent folder round and round."""
    parts = Path(pattern).parts
    if "**" not in parts:
        yield from map(Path, glob.glob(pattern))
        return
    at = parts.index("**")
    for top in filter(os.path.isdir, glob.glob(str(Path(*parts[:at])))):
        for folder in _folders(top):
            yield from _matches(os.path.join(glob.escape(folder), *(parts[at + 1 :] or ["*"])))


def _folders(top: str) -> Iterator[str]:
    """`top` and all below it that are not hidden, each once."""

    def warn(error: OSError) -> None:
        logger.warning("Leaving out %s: %s.", error.filename, error.strerror)

    seen = {os.path.realpath(top)}
    for folder, children, _ in os.walk(top, onerror=warn, followlinks=True):
        yield folder
        visible = sorted((name for name in children if not name.startswith(".")), reverse=True)
        places = {os.path.realpath(os.path.join(folder, name)): name for name in visible}
        children[:] = sorted(name for place, name in places.items() if place not in seen)
        seen.update(places)


def _is_companion(file: Path) -> bool:
    """A MindRecord index, or the answers of a ChID file. Each is read with the file that it belongs to."""
    if file.suffix == ".db":
        return os.path.lexists(file.with_suffix(""))
    questions = glob.escape(str(file.parent / file.stem).removesuffix("_answer"))
    if not (file.stem.endswith("_answer") and glob.glob(f"{questions}.*") and os.path.isfile(file)):
        return False
    with file.open("rb") as answers:
        return b"#idiom" in answers.read(4096).replace(b"\0", b"")


def _kind(file: Path, format_: Format) -> Kind:
    if format_ in _KIND_OF_FORMAT:
        return _KIND_OF_FORMAT[format_]
    if suffix(file) in RECORD_SUFFIXES:
        return "raw"
    if file.suffix in (".idx", ".bin"):
        return "megatron"
    return "mindrecord" if ".mindrecord" in file.name or Path(f"{file}.db").exists() else "raw"


def _natural_order(file: Path) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", str(file)))]
