"""What a stretch of a rank's trace costs: counts of calls and of their operands' bytes, and no times."""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import itemgetter, or_
from typing import Any

from mindllm.virtual import mc2
from mindllm.virtual.card import DTYPES

Call = dict[str, Any]
Tensor = dict[str, Any]
Clock = Counter[int]  # for each stream, how many pieces of its work must be done by now

_MATMULS = ("aclnnMm", "aclnnMatmul", "aclnnBatchMatMul", "aclnnAddmm", "aclnnGroupedMatmul", *mc2.KERNELS)
_PRODUCTS = (*_MATMULS, "aclnnFlashAttention")
# These read only as much of their first operand as they write.
_LOOK_UPS = ("aclopGatherV2", "aclnnGather", "aclnnGatherV2", "aclnnEmbedding", "aclnnIndexSelect", "aclopStridedSlice")
_SCATTERS = ("aclnnScatter", "aclnnInplaceScatter", "aclnnIndexAdd", "aclopScatter")  # target, indices, values
_OVERWRITES = ("aclnnInplaceCopy", "aclnnInplaceFill", "aclnnInplaceOne", "aclnnInplaceZero")


def launches(calls: Sequence[Call]) -> list[Call]:
    """Those of kernels. Collectives and copies are not among them."""
    return [call for call in calls if call["call"].startswith(("aclnn", "aclop"))]


def host_syncs(calls: Sequence[Call]) -> int:
    return sum(call["call"].startswith("aclrtSynchronize") for call in calls)


def kernel_bytes(calls: Sequence[Call]) -> int:
    """The least that kernels and copies within the card must read and write, but for products and flash attention."""
    copied = sum(call["bytes"] for call in calls if call.get("way") == "D2D")
    return 2 * copied + sum(_moved(call) for call in launches(calls) if not call["call"].startswith(_PRODUCTS))


def matmul_flops(calls: Sequence[Call]) -> int:
    """Flash attention's are not among them."""
    return sum(_flops(call) for call in calls if call["call"].startswith(_MATMULS))


def collectives(calls: Sequence[Call]) -> list[Call]:
    """Those that send something, and the kernels that have one fused into them."""
    return [call for call in calls if call.get("sent") or call["call"] in mc2.KERNELS]


def sent_bytes(calls: Sequence[Call]) -> int:
    return sum(map(_sent, collectives(calls)))


def exposed_share(calls: Sequence[Call]) -> float | None:
    """The share of the bytes sent that `exposed` finds. None if nothing is sent."""
    sent = sent_bytes(calls)
    return sent_bytes(exposed(calls)) / sent if sent else None


def exposed(calls: Sequence[Call]) -> list[Call]:
    """The collectives that streams, events and the host's waits put before or after every product and attention.

    Any other can overlap with one, as a fused one does with its own. How much of it is then hidden, only a card shows.
    """
    ordered = list(_ordered(calls))
    products: dict[int, list[Clock]] = defaultdict(list)
    for call, clock in ordered:
        if call["call"].startswith(_PRODUCTS):
            products[call["stream"]].append(clock)

    def can_overlap(stream: int, clock: Clock) -> bool:
        for other, clocks in products.items():
            # If the first product that it does not wait for waits for it, so do all the later ones.
            first = bisect.bisect_right(clocks, clock[other], key=itemgetter(other))
            if first < len(clocks) and clocks[first][stream] < clock[stream]:
                return True
        return False

    return [call for call, clock in ordered if call.get("sent") and not can_overlap(call["stream"], clock)]


def _ordered(calls: Sequence[Call]) -> Iterator[tuple[Call, Clock]]:
    """Each piece of work on a stream, with its clock."""
    streams: dict[int, Clock] = defaultdict(Counter)
    events: dict[int, Clock] = defaultdict(Counter)
    host: Clock = Counter()  # what it has waited for precedes all that it launches later
    for call in calls:
        name, stream = call["call"], call.get("stream")
        if name == "aclrtSynchronizeDevice":
            host = reduce(or_, streams.values(), host)
        elif name == "aclrtSynchronizeEvent":
            host |= events[call["event"]]
        elif stream is not None:
            clock = streams[stream] = streams[stream] | host
            if name == "aclrtStreamWaitEvent":
                clock |= events[call["event"]]
            elif name == "aclrtRecordEvent":
                events[call["event"]] = clock
            elif name == "aclrtSynchronizeStream" or call.get("waits"):
                host |= clock
            else:
                clock[stream] += 1
                yield call, clock


def operands(call: Call) -> list[Tensor]:
    """Those in the card's memory, in the order of the call."""
    return list(_on_card([call.get(key) for key in ("words", "inputs", "outputs", "sent", "received")]))


def tensor_bytes(tensor: Tensor) -> int:
    """An axis that is broadcast takes no memory."""
    strides = tensor.get("strides") or [1] * len(tensor["shape"])
    lengths = (length for length, stride in zip(tensor["shape"], strides, strict=True) if stride or not length)
    return math.prod(lengths) * DTYPES[tensor["dtype"]].itemsize


def _moved(call: Call) -> int:
    name, given = call["call"], operands(call)
    sizes = list(map(tensor_bytes, given))
    if name in _LOOK_UPS:
        return sum(sizes[1:]) + sizes[-1]
    if name.startswith(_SCATTERS) and len(given) > 2 and ("Inplace" in name or given[0]["at"] == given[-1]["at"]):
        return sizes[1] + (3 if "Add" in name else 2) * sizes[2]  # in place, so only the entries that it touches
    if name == "aclopAssign":  # Its output is its first input again.
        return sum(sizes[:2])
    if name == "aclopAssignAdd":
        return sum(sizes[:2]) + sizes[0]
    if name.startswith(_OVERWRITES):
        return sum(sizes)
    updated = 3 if name == "aclnnApplyAdamWV2" else name.startswith("aclnnInplace")  # read, and also written
    once = {(x["at"], x.get("offset"), size) for x, size in zip(given[:-1], sizes, strict=False)}  # x * x reads x once
    return sum(size for *_, size in once) + sum(sizes[-1:] + sizes[:updated])


def _flops(call: Call) -> int:
    a, b, *_ = operands(call)[call["call"] == "aclnnAddmm" :]
    gathered = call["size"] if call["call"] == "aclnnAllGatherMatmul" else 1
    return 2 * gathered * math.prod(a["shape"]) * b["shape"][-1]


def _sent(call: Call) -> int:
    """A ring sends (n - 1) / n of the whole tensor, and an all-reduce is two rings."""
    name, size, sizes = call["call"], call["size"], list(map(tensor_bytes, operands(call)))
    if name == "HcclSend":
        return sum(sizes)
    if name == "aclnnAllGatherMatmul":
        whole = size * sizes[0]
    else:
        whole = size * sizes[-1] if name.endswith("ReduceScatter") else sum(sizes[-1:])
    return whole * (size - 1) // size * (2 if name.endswith("AllReduce") else 1)


def _on_card(value: Any) -> Iterator[Tensor]:
    if isinstance(value, list):
        for item in value:
            yield from _on_card(item)
    elif isinstance(value, dict) and value.get("at") is not None:
        yield value
