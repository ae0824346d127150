"""Files that appear whole or not at all."""

from mindllm.storage.local import (
    atomic_write,
    copy_file,
    free_bytes,
    read_json,
    remove,
    write_files,
    write_json,
    write_text,
)

__all__ = ["atomic_write", "copy_file", "free_bytes", "read_json", "remove", "write_files", "write_json", "write_text"]
