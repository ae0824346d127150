"""Trials of HCCL, on each rank of a job over this machine's cards: its results, its habits and its speed."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, ops

from mindllm.config import Config
from mindllm.doctor.timing import MIB, Call, by_rank, rate, seconds
from mindllm.mesh import Mesh
from mindllm.planning.timing import link_rates
from mindllm.result import Finding
from mindllm.runtime._mindspore import card_memory
from mindllm.runtime.groups import collective
from mindllm.runtime.world import World
from mindllm.spec.cost import ring
from mindllm.training.step import Saturation

_WIDTH = 64
_BYTES = (4 * MIB, 32 * MIB, 256 * MIB)
_LATE_SECONDS = 2.0


def try_collectives(config: Config, world: World) -> Iterator[Finding]:
    """Every rank gets the same findings."""
    yield from _results(world)
    yield from _overflow(world)
    if world.size > 2:  # Two ranks round once in either case.
        yield _rounding(world)
    yield _waiting(world)
    yield _buffers(world)
    yield from _speeds(world)


def _judged(world: World, subject: str, is_right: bool, right: str, wrong: str) -> Finding:
    failed = np.flatnonzero(by_rank(world, not is_right)).tolist()
    return Finding.judged(subject, not failed, f"on ranks {failed}, {wrong}" if failed else right)


def _pass_on(world: World, x: Tensor) -> Tensor:
    """From rank 0 to rank 1. The others keep what they have."""
    if world.rank == 0:
        mint.distributed.send(x, 1)
    elif world.rank == 1:
        mint.distributed.recv(x, 0)
    return x


def _results(world: World) -> Iterator[Finding]:
    """On whole numbers, which no order of adding rounds."""
    size, rank = world.size, world.rank
    sent = np.random.default_rng(0).integers(100, size=(size, size, _WIDTH)).astype(np.float32)  # by sender and part
    own = Tensor(sent[rank])
    lengths = np.add.outer(range(size), 2 * np.arange(size)) % _WIDTH  # The first part is empty.
    ragged = np.concatenate([part[:length] for part, length in zip(sent[rank], lengths[rank], strict=True)])
    results = {
        "AllReduce": (ops.AllReduce()(own), sent.sum(0)),
        "AllGather": (ops.AllGather()(own), sent),
        "ReduceScatter": (ops.ReduceScatter()(own), sent.sum(0)[rank]),
        "AlltoAll": (ops.AlltoAll(size, 0, 0)(own), sent[:, rank]),
        "AlltoAllV": (
            ops.AlltoAllV()(Tensor(ragged), lengths[rank].tolist(), lengths[:, rank].tolist()),
            np.concatenate([part[:length] for part, length in zip(sent[:, rank], lengths[:, rank], strict=True)]),
        ),
        "Send and Receive": (_pass_on(world, mint.clone(own)), sent[0 if rank == 1 else rank]),
    }
    for name, (found, expected) in results.items():
        is_right = np.array_equal(found.asnumpy().ravel(), expected.ravel())
        yield _judged(world, name, is_right, f"exact on {size} cards", "the result is wrong")


def _overflow(world: World) -> Iterator[Finding]:
    register = Saturation() if world.saturates else None

    def overflows(result: Callable[[], Tensor]) -> bool:
        if register is None:
            return not np.isfinite(result().asnumpy()).all()
        register.reset()
        return bool(register.construct(result()))  # Compiled alone, it would be split over the ranks.

    large = Tensor(np.full(_WIDTH * world.size, 6e4, np.float16))
    # The step sums the ranks' flags, so one that sees it is enough.
    is_seen = world.sum(overflows(partial(ops.AllReduce(), large))) > 0
    detail = "is seen" if is_seen else "is MISSED, so do not train in fp16"
    yield Finding.judged("an overflow in a sum over ranks", is_seen, f"it {detail}")
    bits = np.arange(0x7BF0, 0x7C10, dtype=np.uint16)  # the largest numbers, infinity, and some that are not numbers
    gathered = ops.AllGather()(Tensor(bits.view(np.float16))).asnumpy().view(np.uint16)
    is_kept = np.array_equal(gathered, np.tile(bits, world.size))
    yield _judged(world, "a gathered infinity", is_kept, "it keeps its bits", "its bits change")


def _rounding(world: World) -> Finding:
    """A rehearsal takes the worse case, so either answer will do."""
    sent = np.random.default_rng(0).standard_normal((world.size, 4096)).astype(np.float16)
    share = np.mean(ops.AllReduce()(Tensor(sent[world.rank])).asnumpy() != sent.sum(0, np.float32).astype(np.float16))
    detail = "it rounds after each rank, as a virtual card's does" if share > 0.01 else "it rounds once"
    return Finding("a sum over ranks in 16 bits", "note", detail)


def _waiting(world: World) -> Finding:
    """As above: a pipeline that passes with sends that wait passes without."""
    world.barrier()
    time.sleep(_LATE_SECONDS * (world.rank == 1))
    took = seconds(partial(_pass_on, world, mint.ones(_WIDTH)))
    waits = by_rank(world, took)[0] > _LATE_SECONDS / 2
    detail = "it holds its stream, as a virtual card's does" if waits else "it does not wait"
    return Finding("a send before its receive", "note", detail)


def _buffers(world: World) -> Finding:
    before, assumed = card_memory()[0], 2 * int(os.environ.get("HCCL_BUFFSIZE", 200))
    collective(ops.AllReduce, "doctor", tuple(range(world.size)))(mint.ones(_WIDTH)).asnumpy()
    taken = round(world.sum((before - card_memory()[0]) / MIB) / world.size)
    detail = f"it takes {taken:,} MiB outside the pool, and mindllm assumed {assumed:,}"
    if taken > 1.25 * assumed:
        return Finding(
            "a group of ranks", "warning", f"{detail}. A layout of many may need a lower ascend.max_memory_gb"
        )
    return Finding("a group of ranks", "note", detail)


def _speeds(world: World) -> Iterator[Finding]:
    assert world.chip

    def cases(call: partial, share: float) -> Iterator[tuple[float, Call]]:
        return ((share * size / 1e9, partial(call, mint.ones(size // 4, dtype=ms.float32))) for size in _BYTES)

    link = rate(world, cases(partial(_pass_on, world), 1))
    detail = f"{link:.4g} GB/s from card 0 to card 1, of an assumed peak of {world.chip.link_gbps:g}"
    yield Finding("link", "note", detail, {"link_gbps": link})
    summed = rate(world, cases(partial(ops.AllReduce()), 2 * ring(world.size)))
    planned = link_rates(Mesh(dp=world.size), world.chip.model_copy(update={"link_gbps": link}))["dp"]
    detail = f"each sends {summed:.4g} GB/s, where from that link the planner expects {planned:.4g}"
    yield Finding(f"AllReduce over {world.size} cards", "note", detail, {"sent_gbps": summed})
