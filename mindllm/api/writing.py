"""Writing a config for the user to keep."""

import os

from mindllm import storage
from mindllm.errors import UserError


def write_new(name: str | os.PathLike[str], text: str) -> None:
    path = storage.fetch(name)
    if os.path.lexists(path):
        raise UserError(f"{name} already exists. Choose another --out, or remove it.")
    try:
        storage.write_text(path, text)
    except OSError as error:
        raise UserError(f"Cannot write {name}: {error.strerror}. Choose another --out.") from None
    storage.push(path)
