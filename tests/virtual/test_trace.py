"""The counts of a trace, on traces that are small enough to count by hand."""

import pytest

from mindllm.virtual import trace
from tests.virtual.races import races

COMPUTE, LINK, OTHER = 0, 3, 4  # streams


def tensor(at, *shape, dtype=0, **more):
    return {"at": at, "dtype": dtype, "shape": list(shape), **more}


def kernel(name, *operands, stream=COMPUTE, **more):
    return {"call": name, "stream": stream, "words": list(operands), **more}


def collective(name, sent, received, stream=LINK):
    buffers = {key: count and tensor(0, count) for key, count in (("sent", sent), ("received", received))}
    return {"call": name, "stream": stream, "size": 4, **buffers}


def after(later, earlier, event=0):
    return [record(earlier, event), wait(later, event)]


def record(stream, event):
    return {"call": "aclrtRecordEvent", "stream": stream, "event": event}


def wait(stream, event):
    return {"call": "aclrtStreamWaitEvent", "stream": stream, "event": event}


X, HALF, IDS, FEW = tensor(0, 100), tensor(1, 100, dtype=27), tensor(2, 5, dtype=3), tensor(3, 5)
OUT = tensor(4, 100)
PRODUCT = kernel("aclnnMm", tensor(0, 2, 3), tensor(1, 3, 5), tensor(2, 2, 5))
GATHER = collective("HcclAllGather", 10, 40)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (kernel("aclnnMul", X, X, OUT), 800),
        (kernel("aclnnMul", X, tensor(5, 100, strides=[0]), OUT), 804),
        ({"call": "aclopAssignAdd", "inputs": [X, HALF], "outputs": [X]}, 1000),
        (kernel("aclnnInplaceAdd", X, HALF), 1000),
        (kernel("aclnnAdd", X, HALF, X), 1000),
        ({"call": "aclopAssign", "inputs": [X, OUT], "outputs": [X]}, 800),
        (kernel("aclnnInplaceCopy", HALF, X), 600),
        (kernel("aclnnInplaceZero", X), 400),
        ({"call": "aclopGatherV2", "inputs": [X, IDS, {"at": None}], "outputs": [FEW]}, 60),
        (kernel("aclnnEmbedding", X, IDS, FEW), 60),
        (kernel("aclnnScatterAdd", X, IDS, FEW, X), 80),
        (kernel("aclnnScatterAdd", X, IDS, FEW, OUT), 840),
        (kernel("aclnnInplaceScatter", X, IDS, FEW), 60),
        ({"call": "aclrtMemcpyAsync", "way": "D2D", "bytes": 7}, 14),
        ({"call": "aclrtMemcpyAsync", "way": "H2D", "bytes": 7}, 0),
        (kernel("aclnnGroupedMatmulV3", [X], [X], [OUT]), 0),
        (kernel("aclnnFlashAttentionVarLenScore", X, OUT), 0),
        (kernel("aclnnFlashAttentionUnpaddingScoreGrad", X, OUT), 0),
    ],
)
def test_bytes_through_a_kernel(call, expected):
    assert trace.kernel_bytes([call]) == expected


def test_only_kernels_are_launches():
    assert trace.launches([PRODUCT, GATHER, {"call": "aclrtMemcpy"}]) == [PRODUCT]


def test_flops_and_bytes_sent():
    a, b = tensor(0, 8, 3), tensor(1, 3, 5)
    calls = [
        (kernel("aclnnAddmm", tensor(2, 5), a, b, tensor(3, 8, 5)), 240, 0),
        (kernel("aclnnGroupedMatmulV3", [a], [tensor(1, 2, 3, 5)], [tensor(2, 8, 5)]), 240, 0),
        (kernel("aclnnAllGatherMatmul", a, b, tensor(2, 32, 5), tensor(3, 32, 3), size=4), 960, 288),
        (kernel("aclnnMatmulReduceScatter", a, b, tensor(2, 2, 5), size=4), 240, 120),
        (GATHER, 0, 120),
        (collective("HcclReduceScatter", 40, 10), 0, 120),
        (collective("HcclAllReduce", 40, 40), 0, 240),
        (collective("HcclAlltoAllV", 40, 40), 0, 120),
        (collective("HcclSend", 40, None), 0, 160),
        (collective("HcclRecv", None, 40), 0, 0),
    ]
    assert [(call, trace.matmul_flops([call]), trace.sent_bytes([call])) for call, *_ in calls] == calls


BEFORE, AFTER = [PRODUCT, *after(LINK, COMPUTE)], [*after(COMPUTE, LINK, 1), PRODUCT]
EXPOSED = {
    "between two products": [*BEFORE, GATHER, *AFTER],
    "beside a kernel that is no product": [*BEFORE, GATHER, kernel("aclnnMul", X, X, OUT), *AFTER],
    "on the products' own stream": [PRODUCT, GATHER | {"stream": COMPUTE}, PRODUCT],
    "through a third stream": [*BEFORE, GATHER, *after(OTHER, LINK, 2), *after(COMPUTE, OTHER, 3), PRODUCT],
    "by a wait for the stream": [*BEFORE, GATHER, {"call": "aclrtSynchronizeStream", "stream": LINK}, PRODUCT],
    "by a wait for the card": [PRODUCT, {"call": "aclrtSynchronizeDevice"}, GATHER, *AFTER],
    "by a wait for an event": [GATHER, record(LINK, 5), {"call": "aclrtSynchronizeEvent", "event": 5}, PRODUCT],
    "by a blocking copy": [PRODUCT, {"call": "aclrtMemcpyAsync", "stream": COMPUTE, "waits": 1}, GATHER],
}
OVERLAPPING = {
    "with a later product": [*BEFORE, GATHER, PRODUCT, *AFTER],
    "with an earlier product": [PRODUCT, record(COMPUTE, 0), PRODUCT, wait(LINK, 0), GATHER, *AFTER],
    "with attention": [*BEFORE, GATHER, kernel("aclnnFlashAttentionScoreGrad", X), *AFTER],
    "as the event was recorded before it": [*BEFORE, record(LINK, 1), GATHER, wait(COMPUTE, 1), PRODUCT],
    "as the event is recorded too late": [*BEFORE, GATHER, wait(COMPUTE, 1), record(LINK, 1), PRODUCT],
    "as the host waits for another": [*BEFORE, GATHER, {"call": "aclrtSynchronizeStream", "stream": OTHER}, PRODUCT],
    "in one kernel": [kernel("aclnnMatmulReduceScatter", X, X, OUT, size=4)],
}


@pytest.mark.parametrize("name", EXPOSED | OVERLAPPING)
def test_what_can_overlap(name):
    assert trace.exposed_share((EXPOSED | OVERLAPPING)[name]) == (name in EXPOSED)


def test_the_share_is_one_of_bytes():
    assert trace.exposed_share([*BEFORE, GATHER, *AFTER, collective("HcclAllGather", 30, 120)]) == 1 / 4
    assert trace.exposed_share([PRODUCT]) is None


@pytest.mark.parametrize(
    ("at", "between", "count"),
    [(156, [], 1), (160, [], 0), (156, after(LINK, COMPUTE), 0), (156, [{"call": "aclrtSynchronizeDevice"}], 0)],
)
def test_a_receive_races_with_a_kernel_that_reads_its_buffer(at, between, count):
    reader = kernel("aclnnAbs", tensor(at, 4), tensor(1000, 4))
    assert len(list(races([reader, *between, collective("HcclRecv", None, 40)]))) == count
