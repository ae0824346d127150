"""Files that appear whole or not at all, on a disk or in an object store."""

from mindllm.storage.cache import (
    children,
    delete_remote,
    discard,
    download,
    fetch,
    fetch_copy,
    files,
    is_file,
    listing,
    move,
    pull,
    pull_ranges,
    push,
    scratch_folder,
    stored_bytes,
    upload,
    upload_and_delete,
)
from mindllm.storage.clients.base import NoAccess
from mindllm.storage.local import (
    SharedLock,
    atomic_write,
    copy_file,
    exclusive_lock,
    free_bytes,
    parse_json,
    read_json,
    remove,
    retried,
    unshared,
    write_files,
    write_json,
    write_text,
)
from mindllm.storage.locations import address, cache_folder, is_url, local_path, may_exist, modelscope_id, url_of
from mindllm.storage.uploads import Uploader, new_folder, publish, replacing, write_new
