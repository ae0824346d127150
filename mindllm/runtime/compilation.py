"""What the training step is compiled under: a cache, so that a restart need not compile it again, and fusion on CPU.

MindSpore tells cached graphs apart only by their order in the process, and watches only the entry script. So each
step gets a folder of its own, named after all that decides its graph, and no other graph is cached.
"""

import functools
import hashlib
import importlib.metadata
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mindllm import host, storage
from mindllm.config import Config, dump_config
from mindllm.errors import UserError
from mindllm.runtime import _mindspore
from mindllm.runtime.setup import environment
from mindllm.runtime.world import World
from mindllm.spec.architecture import Architecture

logger = logging.getLogger(__name__)


_PACKAGE = Path(__file__).parents[1]
_COMPLETE = "complete"  # written last: a job that was killed while it compiled leaves none
_used = False  # MindSpore reads the cache's place once in a process
# AKG's own exponentials and logarithms are off by about 1e-5, and its Adam gains nothing.
_FLAGS = "--opt_level=2 --disable_cluster_ops=Exp,Log --disable_expand_ops=Sigmoid,Softmax,Adam"


def cache_key(config: Config, arch: Architecture, world: World) -> str:
    """`arch` counts too, because weights and tokenizers can change under the same config."""
    parts = [dump_config(config), repr(arch), repr(world), importlib.metadata.version("mindspore")]
    digest = hashlib.sha256(repr(parts).encode())
    for source in sorted(_PACKAGE.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


@contextmanager
def compile_cache(config: Config, arch: Architecture, world: World) -> Iterator[None]:
    """The one graph that the block compiles is read from `config.ascend.compile_cache`, or is saved there."""
    global _used
    if config.ascend.compile_cache and _used:
        logger.warning(
            "ascend.compile_cache serves only the first run of a process, so this run compiles its step anew."
        )
    if not config.ascend.compile_cache or _used or config.train.mode != "graph":
        yield
        return
    if storage.is_url(config.ascend.compile_cache):
        raise UserError("ascend.compile_cache: MindSpore cannot keep it in a bucket; name a folder on a disk")
    folder = Path(os.path.expanduser(config.ascend.compile_cache), cache_key(config, arch, world)).absolute()
    # All ranks or none, since compiling and loading each make the communication groups in a way of their own.
    if world.sum((folder / _COMPLETE).exists()) == world.size:
        logger.info("Using the compiled step in %s", folder)
    else:
        _make_empty(folder)
    _used = True
    _mindspore.ignore_entry_script()
    with environment({"MS_COMPILER_CACHE_ENABLE": "1", "MS_COMPILER_CACHE_PATH": str(folder)}):
        yield
    storage.write_text(folder / _COMPLETE, "")


def _make_empty(folder: Path) -> None:
    try:
        storage.remove(folder)
        folder.mkdir(parents=True)
    except OSError as error:
        cause = f"cannot write in {folder.parent} ({error.strerror}); choose another folder"
        raise UserError(f"ascend.compile_cache: {cause}") from error


@contextmanager
def cpu_fusion(config: Config, world: World) -> Iterator[None]:
    """Under `jit_level: O1`, MindSpore's kernel generator, AKG, fuses the operators between the block's matmuls."""
    wanted = config.ascend.jit_level == "O1" and config.train.mode == "graph" and world.chip is None
    possible = config.train.precision == "fp32" and host.is_linux() and shutil.which("g++")
    if wanted and not possible:
        logger.warning("ascend.jit_level: on CPU, O1 needs fp32, Linux and g++, so no operators are fused.")
    if not (wanted and possible):
        yield
        return
    import mindspore

    here = Path.cwd()
    with environment({"MS_DEV_GRAPH_KERNEL_FLAGS": _FLAGS, "AKG_WHITE_LIST_PATH": mindspore.__path__[0]}):
        os.chdir(_scratch().name)
        try:
            yield
        finally:
            os.chdir(here)


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """AKG writes where it was started, and lives as long as the process."""
    return tempfile.TemporaryDirectory(prefix="mindllm-")
