import ctypes
import os
import pty
import subprocess
import sys

import pytest

from mindllm import console


@pytest.fixture
def enabled():
    console.enable()
    yield
    console.enable(False)


def test_a_library_caller_sees_nothing(capfd):
    with console.phase("Compiling"), console.progress("Step", 2) as advance:
        advance(2, "loss 1")
    assert capfd.readouterr() == ("", "")


def test_a_phase_keeps_talking_while_native_code_holds_the_gil(enabled, capfd, monkeypatch):
    monkeypatch.setattr(console, "PHASE_SECONDS", 0.05)
    with console.phase("Compiling"):
        ctypes.PyDLL(None).sleep(1)  # PyDLL keeps the GIL
    assert capfd.readouterr().err.count("s so far") >= 2


def test_a_log_gets_plain_lines_for_the_first_and_last_step(enabled, capfd):
    with console.progress("Step", 100, done=50) as advance:
        for step in range(51, 101):
            advance(1, f"loss {step}")
    lines = capfd.readouterr().err.splitlines()
    assert [line.split("  ")[:2] for line in lines] == [["Step 51/100", "loss 51"], ["Step 100/100", "loss 100"]]


def test_a_terminal_gets_a_bar():
    script = "from mindllm import console as c\nc.enable()\nwith c.progress('Step', 2) as advance: advance(2, 'loss 3')"
    screen, terminal = pty.openpty()
    subprocess.run([sys.executable, "-c", script], stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
    shown = os.read(screen, 65536).decode()
    os.close(screen), os.close(terminal)
    assert "100%" in shown and "loss 3" in shown
