"""The fuzzing kit must itself be able to fail."""

import itertools
import socket

import pytest

from mindllm.errors import UserError
from tests.fuzzing import fuzz


def refuse(message):
    raise UserError(message)


FAULTS = {
    "KeyError": lambda: {}["x"],
    "MemoryError": lambda: bytearray(2 << 30),
    "Overtime": lambda: [None for number in itertools.count() if number < 0],
    "UserError": lambda: refuse("this names no file"),
    "WentOnline": lambda: socket.getaddrinfo("127.0.0.1", 0),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_kind_of_fault_is_reported_with_its_input(tmp_path, fault):
    with pytest.raises(AssertionError, match=fault):
        fuzz(FAULTS[fault], tmp_path / "input", [b"damaged"], seconds=0.1)
    assert (tmp_path / "case-0-input").read_bytes() == b"damaged"
