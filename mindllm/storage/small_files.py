"""The small files that lie beside a model, and are copied into its checkpoints and exports."""

import logging
from collections.abc import Iterable
from pathlib import Path

logger = logging.getLogger(__name__)

MAX_BYTES = 256 << 20


def read_small_files(folder: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    """By name. A downloaded folder must not be able to have the user's other files copied into an export."""
    files = {}
    for path in (path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()):
        if _leads_elsewhere(path):
            logger.warning("Leaving out %s, a link to %s. If it belongs here, copy it here.", path, path.resolve())
        elif path.stat().st_size > MAX_BYTES:
            logger.warning("Leaving out %s, which is larger than the limit of %d MiB.", path, MAX_BYTES >> 20)
        else:
            files[path.name] = path.read_bytes()
    return files


def _leads_elsewhere(path: Path) -> bool:
    """`ln -s model/* .` keeps the names, and the Hugging Face cache links each file to one of its blobs."""
    target = path.resolve()
    return not (target.name == path.name or "blobs" in target.parts or target.is_relative_to(path.parent.resolve()))
