"""MindSpore scripts of a user's own, on one virtual card, against NumPy and against CANN's manual."""

import pkgutil
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.virtual.kit import SMALL_HOST, environment

START = """
import mindspore as ms, numpy as np
from mindspore import Tensor, mint, nn, ops
"""


@pytest.mark.ci
def test_an_everyday_script_computes_what_it_does_on_the_cpu(cli, virtual, tmp_path):
    program = Path(__file__).with_name("everyday.py")
    cli("CPU", program=[program], cwd=tmp_path)
    virtual(sys.executable, program, "Ascend")
    np.testing.assert_allclose(np.load(tmp_path / "Ascend.npy"), np.load(tmp_path / "CPU.npy"), rtol=0, atol=1e-5)


def test_a_910a_saturates_and_refuses_a_product_in_fp32(script):
    source = """
from mindllm.training.step import Saturation
ms.device_context.ascend.op_precision.precision_mode("must_keep_origin_dtype")
register, large = Saturation(), Tensor([6e4], ms.float16)
assert not register(large * 1)
assert float(large * 2) == 65504 and register(large)
register.reset()
assert not register(large)
square = np.ones((2, 2))
print(mint.matmul(Tensor(square, ms.float16), Tensor(square, ms.float16)).asnumpy().sum(), flush=True)
mint.matmul(Tensor(square, ms.float32), Tensor(square, ms.float32)).asnumpy()
"""
    done = script(START + source, flags=["--chip=910A"], code=1)
    assert done.stdout == "8.0\n"
    assert "aclnnMatmul needs fp16 operands on the first-generation 910" in done.stderr


def test_an_operator_that_the_card_lacks_is_named(script):
    assert (
        "aclnnErfinv is an operator that the card lacks"
        in script(f"{START}print(mint.erfinv(Tensor([0.5])))", code=1).stderr
    )


@pytest.mark.ci
@pytest.mark.parametrize(
    ("flags", "source", "message"),
    [
        ("--chip=910B4", "ms.runtime.set_memory(max_size='30GB'); print(mint.ones(2))", "(?i)free"),
        ("--chip=910B4", "print(mint.empty(30 << 30, dtype=ms.uint8).add_(1)[0])", "(?i)memory"),
        ("--chip=910A", "print(mint.exp(Tensor([1], ms.bfloat16)))", "needs a 910B for bf16"),
        ("--cards=2", "ms.set_device('Ascend', 2); print(mint.ones(2))", "there is no card 2"),
    ],
)
def test_what_a_card_has_no_room_or_kernel_for(script, flags, source, message):
    assert re.search(message, script(START + source, flags=[flags], code=1).stderr)


def test_a_thread_that_waits_for_callbacks_wakes_for_nothing_else(script):
    """MindSpore leaves such threads running, and one that timed out while the process exits could crash it."""
    source = """
import ctypes, threading
card, events = ctypes.CDLL("libascendcl.so"), []
thread = threading.Thread(target=lambda: events.append(card.aclrtProcessReport(1)))  # a timeout of 1 ms
thread.start()
thread.join(0.2)
callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: events.append("called"))
card.aclrtLaunchCallback(callback, None, 0, None)
thread.join()
print(events)
"""
    assert script(source).stdout == "['called', 0]\n"


@pytest.mark.ci
@pytest.mark.parametrize(("variables", "is_on"), [({}, True), (SMALL_HOST, False)])
def test_the_runtime_optimizes_inputs_as_on_a_server_unless_told_not_to(script, variables, is_on):
    """This fails if a release of MindSpore moves the function that preload.cpp replaces."""
    logging = environment(MS_SUBMODULE_LOG_v="{RUNTIME_FRAMEWORK:1}", **variables)
    done = script(f"{START}@ms.jit\ndef double(x):\n    return x + x\nprint(double(Tensor([1.0])))", env=logging)
    assert ("Enable input optimize" in done.stderr) == is_on


def test_the_operators_that_te_is_kept_from_are_still_where_they_were():
    package = pkgutil.resolve_name("mindspore.ops._op_impl")
    assert "_custom_op" in [module.name for module in pkgutil.iter_modules(package.__path__)]
