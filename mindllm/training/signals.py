"""SIGTERM and Ctrl-C become a request to save and stop.

But on losing a peer or the scheduler, MindSpore sends its own process SIGTERM, and counts on that to kill it. Only a
native handler learns who sent a signal, and only a native one runs while the rank is blocked in a collective.
"""

import ctypes
import logging
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mindllm.errors import RunError

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
SAVED = "stopped by a signal, and saved"  # By these words in a log, the launcher knows an orderly stop.


@dataclass
class StopRequest:
    received: signal.Signals | None = None


class Stopped(RunError):
    """The run is saved but not finished. Its exit code is the shell's for the signal."""

    def __init__(self, request: StopRequest, checkpoint: str) -> None:
        self.exit_code = 128 + (request.received or signal.SIGTERM)
        super().__init__(f"{SAVED} {checkpoint}. Run the same command to continue.")


def relay_ctrl_c() -> None:
    """In a rank, turn Ctrl-C into SIGTERM before MindSpore does, as MindSpore's SIGTERM can pass for a lost peer's.

    Every thread must block SIGINT, so this does nothing once there is a second one, as after importing NumPy.
    """
    if os.environ.get("MS_ROLE") != "MS_WORKER" or len(os.listdir("/proc/self/task")) > 1:
        return

    def relay(main: int) -> None:
        while signal.sigwait([signal.SIGINT]):
            signal.pthread_kill(main, signal.SIGTERM)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    threading.Thread(target=relay, args=[threading.get_ident()], daemon=True).start()


@contextmanager
def stop_requests(has_peers: bool = False) -> Iterator[StopRequest]:
    """A second Ctrl-C interrupts as usual. A second SIGTERM does not, as schedulers and launchers each send one.

    While a graph runs, MindSpore catches Ctrl-C and sends its own process SIGTERM instead. With peers, any other
    SIGTERM from the process itself is no request, and ends it at once.
    """
    request = StopRequest()
    guard = build_guard() if has_peers else None

    def note(number: int, _frame: object) -> None:
        if request.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        request.received = signal.Signals(number)

    with handling_stops(note) as numbers:
        if guard and numbers:
            guard()
        yield request


@contextmanager
def handling_stops(handle: Callable[[int, object], None]) -> Iterator[tuple[signal.Signals, ...]]:
    """Gives the signals that it has taken: Ctrl-C and SIGTERM, or none off the main thread."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield numbers
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


_SOURCE = r"""
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

static const char message[] =
    "\nerror: this rank lost a peer or msrun's scheduler, so MindSpore ended it. The cause is in the log of the "
    "process that ended first. Run the same command to continue from the newest checkpoint.\n";
static struct sigaction python;
static pthread_t main_thread;
static bool is_relayed;

static bool blocks_ctrl_c() {
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, 0, &blocked);
  return sigismember(&blocked, SIGINT);
}

static void handle(int number, siginfo_t *info, void *) {
  // Without the relay, MindSpore's handler of Ctrl-C sends the same signal. That one interrupts the handler, where
  // SIGINT is blocked, unless another thread takes it first. Nothing tells it from a lost peer's then.
  bool is_ctrl_c = !is_relayed && pthread_equal(pthread_self(), main_thread) && blocks_ctrl_c();
  if (info->si_code == SI_USER && info->si_pid == getpid() && !is_ctrl_c) {  // The relay's is SI_TKILL.
    write(STDERR_FILENO, message, sizeof message - 1);
    _exit(1);
  }
  python.sa_handler(number);
}

extern "C" void install() {
  main_thread = pthread_self();
  is_relayed = blocks_ctrl_c();
  sigaction(SIGTERM, 0, &python);
  struct sigaction ours = python;
  ours.sa_sigaction = handle;
  ours.sa_flags |= SA_SIGINFO;
  sigaction(SIGTERM, &ours, 0);
}
"""


@cache
def build_guard() -> Callable[[], object]:
    """A function that puts the native handler before Python's handler of SIGTERM, until that is next replaced."""
    try:
        with tempfile.TemporaryDirectory(prefix="mindllm-") as folder:
            library = str(Path(folder, "guard.so"))
            command = ["g++", "-shared", "-fPIC", "-w", "-x", "c++", "-", "-o", library]
            subprocess.run(command, input=_SOURCE.encode(), capture_output=True, check=True)
            return ctypes.CDLL(library).install
    except (OSError, subprocess.CalledProcessError) as error:
        logger.warning(
            "If this rank loses a peer, it may wait until its collective times out. To end at once it needs g++, and "
            "a TMPDIR from which programs may run: %s",
            error,
        )
        return lambda: None
