"""The files that travel with weights from their source, through checkpoints, to an export. None is ever run."""

from pathlib import Path

from mindllm import storage

SOURCE = "source"  # their folder within a checkpoint

_PATTERNS = ("*.py", "config.json", "generation_config.json")


def copy_modelling_files(source: Path, checkpoint: Path) -> None:
    for path in modelling_files(source):
        storage.copy_file(path, checkpoint / SOURCE / path.name)


def modelling_files(folder: Path) -> list[Path]:
    """Those of a Hugging Face folder, or those that a checkpoint carries."""
    home = folder / SOURCE if (folder / SOURCE).is_dir() else folder
    if not (home / "config.json").is_file():
        return []
    return sorted(path for pattern in _PATTERNS for path in home.glob(pattern) if path.is_file())
