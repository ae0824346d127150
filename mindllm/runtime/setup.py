"""Choosing the device and setting it up, in the order that MindSpore and CANN require."""

import ctypes
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mindllm import host, storage
from mindllm.config.cluster import AscendConfig
from mindllm.config.schema import Config
from mindllm.errors import RunError, UserError
from mindllm.mesh import Mesh
from mindllm.planning.checks import card_count_issue, check_chip, is_partitionable
from mindllm.planning.chips import Chip, chip_of_soc, find_chip
from mindllm.runtime.overlap import configure_overlap
from mindllm.runtime.world import World

_log = logging.getLogger(__name__)

_RECURSION_LIMIT = 10_000  # the compiler recurses through every layer
QUEUED_BATCHES = 4  # They take card memory outside the pool, and by default up to 2 GiB of it.
_ONCE_A_PROCESS = ("device_id", "max_memory_gb", "operator_timeout", "deterministic")


@dataclass(frozen=True)
class _Card:
    settings: AscendConfig
    chip: Chip


_card: _Card | None = None  # MindSpore refuses to set a process's card up twice.


def count_cards() -> int:
    """By the driver's device files, or where there are none, by the driver's own word."""
    count = ctypes.c_uint32(len(list(Path("/dev").glob("davinci[0-9]*"))))
    if not count.value:
        with suppress(OSError, AttributeError):
            ctypes.CDLL("libascend_hal.so").drvGetDevNum(ctypes.byref(count))
    return count.value


def uses_ascend(config: Config) -> bool:
    """The driver decides `auto`, so a broken CANN is an error and never a silent run on CPU."""
    return config.device == "ascend" or (config.device == "auto" and count_cards() > 0)


def prepare_environment(config: Config, workers: int | None = None) -> None:
    """Sets what must be set before MindSpore is imported. The `ascend` block wins, then the user's environment."""
    _check_request(config, workers or _workers())
    if not uses_ascend(config):
        if config.ascend.jit_level == "O1":  # the fused kernels' threads would spin, and starve MindSpore's own
            os.environ.setdefault("OMP_WAIT_POLICY", "passive")
        return
    timeouts = {
        # Ranks reach a group at different times in a long compile. They wait for its id, and then for HCCL. The first
        # limit is also the scheduler's patience with a silent rank, so its default is the shorter.
        "MS_NODE_TIMEOUT": (config.ascend.connect_timeout, 1800),
        "HCCL_CONNECT_TIMEOUT": (config.ascend.connect_timeout, 7200),
        # Peers wait in a collective while a rank downloads, prepares data, or spends an hour on a checkpoint's parts.
        "HCCL_EXEC_TIMEOUT": (config.ascend.collective_timeout, 7200),
    }
    for name, (chosen, default) in timeouts.items():
        os.environ[name] = str(chosen or os.environ.get(name, default))
    os.environ.setdefault("MS_DATASET_SINK_QUEUE", str(QUEUED_BATCHES))


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Settings that MindSpore is to see only while it compiles one graph."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def start(config: Config) -> World:
    """Sets up mode, device, communication and partitioner for this process."""
    size = _workers()
    prepare_environment(config)
    import mindspore as ms

    set_mode(config)
    is_first = _card is None
    chip = _start_card(config, size) if uses_ascend(config) else None
    if chip is None:
        start_cpu()
    rank = 0
    if size > 1:
        ms.communication.init()
        rank = ms.communication.get_rank()
    if chip and is_first:
        ms.runtime.set_cpu_affinity(True)  # Before `init`, MindSpore would take the node for one card.
    return join(config, rank, size, chip)


def start_simulated(config: Config, rank: int) -> World:
    """As `start`, for one rank with no peers, on a virtual card that is alone."""
    size = config.parallel.cards
    prepare_environment(config, size)
    set_mode(config)
    chip = _start_card(config, size)
    if size > 1:
        communicate_alone(rank, size)
    return join(config, rank, size, chip)


def communicate_alone(rank: int, size: int) -> None:
    """For graph mode, with the card standing in for the peers. MindSpore's own dry run hides the collectives."""
    from mindspore.mint import distributed

    os.environ.update(RANK_SIZE=str(size), RANK_ID=str(rank))
    store = distributed.TCPStore("127.0.0.1", host.free_port(), world_size=size, is_master=True, wait_for_workers=False)
    distributed.init_process_group(store=store, world_size=size, rank=rank)


def set_mode(config: Config) -> None:
    import mindspore as ms

    # Else weights are copied before use, lest they change: in each micro-batch, and for each generated token. No
    # graph of ours needs that: in a rehearsal, a read that is left unordered would see the write.
    os.environ.setdefault("MS_DEV_SIDE_EFFECT_LOAD_ELIM", "3")
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))
    ms.set_recursion_limit(_RECURSION_LIMIT)
    ms.set_context(mode=ms.GRAPH_MODE if config.train.mode == "graph" else ms.PYNATIVE_MODE)
    ms.set_context(jit_config={"jit_level": config.ascend.jit_level})


def world_of(config: Config, rank: int, size: int, chip: Chip | None) -> World:
    saturation_mode = os.environ.get("MS_ASCEND_CHECK_OVERFLOW_MODE") == "SATURATION_MODE"
    saturates = chip is not None and (chip.first_generation or saturation_mode)
    return World(rank, size, Mesh.of(config.parallel).coordinates(rank)["dp"], chip, saturates)


def join(config: Config, rank: int, size: int, chip: Chip | None) -> World:
    """The last part of the set-up, once communication has started. A rehearsed rank goes through it too."""
    world = world_of(config, rank, size, chip)
    if world.holds_shards:
        from mindllm.runtime.partitioner import configure_partitioner

        if not is_partitionable(size):
            raise UserError(f"parallel: {card_count_issue(config.parallel)}")
        configure_partitioner(world.mesh(config), rank, config.shards_accumulators)
        configure_overlap(config)
    return world


def _workers() -> int:
    return int(os.environ.get("MS_WORKER_NUM", 1))


def _check_request(config: Config, size: int) -> None:
    """Refuses what this machine and `size` workers cannot run."""
    parallel, on_ascend = config.parallel, uses_ascend(config)
    if not on_ascend and parallel.cards > parallel.dp:
        raise UserError(
            "parallel: this run has no NPU, and a CPU trains data-parallel only. Prove this layout with "
            f"`mindllm rehearse`, or set parallel.mp=1 parallel.pp=1{parallel.unset('cp', 'interleave')} "
            "for a model that fits here"
        )
    if not on_ascend and config.train.precision == "bf16":
        raise UserError("train.precision: MindSpore has no bf16 kernels for CPU; choose fp16 or fp32")
    if on_ascend and size > 1:
        host.require_partitioner()
    if parallel.cards != size:
        replicas, remainder = divmod(size, parallel.cards // parallel.dp)
        other = "" if remainder else f", or set parallel.dp={replicas}"
        raise UserError(
            f"parallel: {parallel.degrees} needs {parallel.cards} workers, but "
            f"this job has {size}. Start it with `mindllm launch --workers {parallel.cards}`{other}"
        )


def start_cpu() -> None:
    import mindspore as ms

    if _card:
        raise UserError("device: this process has run on a card, and MindSpore cannot leave it. Use a new process")
    if ms.get_context("device_target") != "CPU":  # once an operator has run, even a repeat is refused
        ms.set_device("CPU")


def _start_card(config: Config, size: int) -> Chip:
    global _card
    _card = _card or _Card(config.ascend, _set_card_up(config, size))
    for key in _ONCE_A_PROCESS:
        if (first := getattr(_card.settings, key)) != getattr(config.ascend, key):
            raise UserError(
                f"ascend.{key}: this process set its card up with {'the default' if first is None else first}, and "
                "MindSpore cannot change that. Give every call the same value, or use a new process"
            )
    for key, message in check_chip(config, _card.chip, trains=False):
        raise UserError(f"{key}: {message}")
    if config.ascend.save_graphs:
        os.environ.setdefault("MS_DEV_SAVE_GRAPHS", "1")
        os.environ.setdefault("MS_DEV_SAVE_GRAPHS_PATH", str(storage.local_path(config.output_dir) / "graphs"))
    return _card.chip


def _set_card_up(config: Config, size: int) -> Chip:
    import mindspore as ms

    from mindllm.runtime._mindspore import soc_name

    settings = config.ascend
    if settings.device_id is not None and size > 1:
        _log.warning("ascend.device_id has no effect under msrun, which assigns the cards")
    try:
        ms.set_device("Ascend", settings.device_id if size == 1 else None)
    except (RuntimeError, ValueError) as error:
        raise RunError(
            f"MindSpore cannot use the NPU: {str(error).strip().splitlines()[0]}\n"
            "If this process has already run on the CPU, use a new one. Otherwise source CANN's set_env.sh and run "
            "`mindllm doctor`; to train on the CPU instead, set device=cpu"
        ) from error
    chip = chip_of_soc(soc_name())
    if chip is None:
        chip = find_chip(config.chip)
        _log.warning("this card, %s, is new to mindllm; taking it for a %s, as `chip` says", soc_name(), chip.name)

    pool = f"{settings.max_memory_gb or chip.pool_gb:g}GB"
    ms.runtime.set_memory(max_size=pool)
    ms.device_context.ascend.op_precision.precision_mode("must_keep_origin_dtype")
    if settings.operator_timeout:
        ms.device_context.ascend.op_debug.execute_timeout(settings.operator_timeout)
    if settings.deterministic:
        ms.set_deterministic(True)  # it has no effect on collectives once communication has started

    environment = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("HCCL_")]
    applied = [
        f"memory pool {pool}",
        f"jit level {settings.jit_level}",
        "precision mode must_keep_origin_dtype",
        f"operator timeout {settings.operator_timeout or 'default'}",
        f"deterministic {settings.deterministic}",
    ]
    _log.info("Ascend %s: %s", chip.name, ", ".join(applied + environment))
    return chip
