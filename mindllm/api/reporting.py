"""Seeing runs and costs on one page."""

import os
from collections.abc import Sequence
from pathlib import Path

from mindllm import storage
from mindllm.checkpoint.history import METRICS
from mindllm.errors import UserError
from mindllm.result import Result


def write_report(paths: Sequence[str | os.PathLike[str]], *, out: str | os.PathLike[str] = "report.html") -> Result:
    """Draw runs' folders, and files with the JSON of `compile` or `plan`, on one self-contained HTML page."""
    from mindllm.report import page
    from mindllm.report.costs import read_costs
    from mindllm.report.runs import read_run

    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    names = list(dict.fromkeys(os.fspath(path) for path in given))
    if not 0 < len(names) <= page.MAX_RUNS:
        raise UserError(f"A page shows 1 to {page.MAX_RUNS} runs or files, not {len(names)}.")
    files, labels = list(map(_locate, names)), _labels(names)
    runs = [read_run(label, file) for label, file in zip(labels, files, strict=True) if file.suffix == ".jsonl"]
    costs = [
        read_costs(label, storage.fetch(file))
        for label, file in zip(labels, files, strict=True)
        if file.suffix != ".jsonl"
    ]
    content = page.render(", ".join(labels), runs, costs)
    target = storage.fetch(out)
    try:
        if target.exists() and page.SIGNATURE not in _head(target):
            raise UserError(f"{out} exists, and is no earlier report. Choose another --out.")
        with storage.replacing(target) as file:
            file.write(content)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    return Result(f"Wrote {out}. Open it in a browser.", out=os.fspath(out))


def _locate(name: str) -> Path:
    for path in (storage.local_path(name), storage.local_path(name) / METRICS):
        if storage.is_file(path):
            return path
    raise UserError(
        f"{name} is neither a file nor a folder with a {METRICS}. Give a run's output_dir, or a file with what "
        "`mindllm compile --json` or `mindllm plan --json` printed."
    )


def _labels(names: Sequence[str]) -> list[str]:
    """The shortest endings that tell the paths apart."""
    paths = [Path(os.path.abspath(name)) for name in names]
    parts = [(path.parent if path.name == METRICS else path).parts for path in paths]
    for size in range(1, max(map(len, parts)) + 1):
        if len(set(labels := [os.path.join(*own[-size:]) for own in parts])) == len(parts):
            return labels
    return list(names)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024)
