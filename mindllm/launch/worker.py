"""What msrun starts: it ties itself to the launcher, then becomes the real command.

msrun runs this with whichever `python3` is on the path, so it uses the standard library alone.
"""

import ctypes
import os
import signal
import sys
import time

PR_SET_PDEATHSIG = 1


def main(launcher: int, node: int, pid_dir: str, command: "list[str]") -> None:
    name = "scheduler" if os.environ["MS_ROLE"] == "MS_SCHED" else os.environ["RANK_ID"]
    if name == "scheduler" and node:  # msrun gives one to every node on the master's machine.
        return
    while os.getppid() != launcher:  # The launcher adopts this process when msrun exits.
        os.kill(launcher, 0)  # raises if the launcher has gone
        time.sleep(0.02)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    # A batch system may signal every process, and the ranks need the scheduler until they have saved.
    if name == "scheduler":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.mkdir(os.path.join(pid_dir, f"{name}.{os.getpid()}"))
    os.execv(command[0], command)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4:])
