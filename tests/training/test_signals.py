"""Who sent SIGTERM decides whether a rank saves or fails. Each case is a real process."""

import os
import signal
import subprocess
import sys

import pytest

RANK = """
import ctypes, os, signal, sys, time
{imports}
from mindllm.training.signals import stop_requests
with stop_requests(has_peers={has_peers}) as request:
    print("ready", flush=True)
    {body}
    while not request.received:
        time.sleep(0.01)
print(request.received.name)
"""

# What MindSpore does from threads and handlers of its own. `block` holds the GIL, and no signal interrupts it.
MINDSPORE = r"""
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

static void terminate(int) { kill(getpid(), SIGTERM); }
static void *give_up(void *) { usleep(100000); terminate(0); return 0; }

static void *idle(void *) { for (;;) pause(); }

extern "C" void catch_ctrl_c() { signal(SIGINT, terminate); }
extern "C" void start_a_thread() {
  pthread_t thread;
  pthread_create(&thread, 0, idle, 0);
}
extern "C" void block() {
  pthread_t thread;
  pthread_create(&thread, 0, give_up, 0);
  for (;;) pause();
}
"""


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "mindspore.so"
    command = ["g++", "-shared", "-fPIC", "-pthread", "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=MINDSPORE, text=True, check=True)
    return f"ctypes.PyDLL({str(path)!r})"


def run_rank(body="pass", send=None, has_peers=True, imports="", **options):
    command = [sys.executable, "-c", RANK.format(body=body, has_peers=has_peers, imports=imports)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as rank:
        try:
            assert rank.stdout.readline() == "ready\n"
            if send:
                rank.send_signal(send)
            rank.wait(30)
        finally:
            rank.kill()
        return rank.returncode, rank.stdout.read().strip(), rank.stderr.read()


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.setenv("MS_ROLE", "MS_WORKER")


@pytest.mark.parametrize("imports", ["", "import mindllm.cli"])
def test_a_rank_that_mindspore_gives_up_on_fails_even_in_native_code(native, worker, imports):
    code, output, errors = run_rank(f"{native}.block()", imports=imports)
    assert (code, output) == (1, "")
    assert "error: this rank lost a peer" in errors


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_from_outside_is_a_request(number):
    assert run_rank(send=number) == (0, number.name, "")


def test_so_is_ctrl_c_that_mindspore_turns_into_sigterm(native):
    assert run_rank(f"{native}.catch_ctrl_c(); os.kill(os.getpid(), signal.SIGINT)") == (0, "SIGTERM", "")


@pytest.mark.parametrize("imports", ["import mindllm.cli.scripts", "import mindllm.cli.modelarts"])
def test_ctrl_c_to_a_command_is_a_request_whichever_thread_is_free_to_take_it(native, worker, imports):
    """The main thread blocks signals while it starts another, so MindSpore's handler would run on a third."""
    steps = [
        f"{native}.catch_ctrl_c()",
        f"{native}.start_a_thread()",
        "mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
        "os.kill(os.getpid(), signal.SIGINT)",
        "time.sleep(0.2)",
        "signal.pthread_sigmask(signal.SIG_SETMASK, mask)",
    ]
    assert run_rank("; ".join(steps), imports=imports) == (0, "SIGTERM", "")


def test_a_rank_that_has_prepared_data_still_blocks_ctrl_c(worker):
    imports = "import mindllm.cli; from mindllm.data.preparation.workers import map_on_cores"
    body = "list(map_on_cores(abs, [1, 2], 2)); assert signal.SIGINT in signal.pthread_sigmask(signal.SIG_BLOCK, [])"
    assert run_rank(body, send=signal.SIGTERM, imports=imports) == (0, "SIGTERM", "")


def test_a_lone_process_has_no_peer_to_lose():
    assert run_rank("os.kill(os.getpid(), signal.SIGTERM)", has_peers=False) == (0, "SIGTERM", "")


def test_without_a_compiler_a_rank_warns_and_still_stops_on_request(tmp_path):
    code, output, errors = run_rank(send=signal.SIGTERM, env=os.environ | {"PATH": str(tmp_path)})
    assert (code, output) == (0, "SIGTERM")
    assert "it needs g++" in errors
