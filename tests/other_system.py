"""As `sitecustomize`, this gives mindllm's modules, and no others, the standard library as Windows has it."""

import builtins
import errno
import fcntl
import multiprocessing
import os
import sys
from types import SimpleNamespace

ABSENT_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "select", "termios"}  # `select` takes only sockets there
ABSENT_NAMES = {
    "os": {
        *("chown", "fchmod", "fdatasync", "fork", "getpgid", "getuid", "geteuid", "killpg", "nice", "sendfile"),
        *("posix_fadvise", "posix_fallocate", "pread", "preadv", "pwrite", "sched_getaffinity", "sched_setaffinity"),
        *(
            "setsid",
            "statvfs",
            "symlink",
            "sync",
            "sysconf",
            "uname",
            "waitid",
            "O_DIRECTORY",
            "O_NOFOLLOW",
            "O_NONBLOCK",
        ),
    },
    "signal": {
        "SIGALRM",
        "SIGCHLD",
        "SIGHUP",
        "SIGKILL",
        "SIGPIPE",
        "SIGPROF",
        "SIGUSR1",
        "SIGUSR2",
        "alarm",
        "setitimer",
    },
    "ctypes": {"CDLL"},
}


class Disguised:
    def __init__(self, module, **replaced):
        self.__dict__.update(replaced, _module=module)

    def __getattr__(self, name):
        if name in ABSENT_NAMES.get(self._module.__name__, ()):
            raise AttributeError(f"Windows has no {self._module.__name__}.{name}")
        return getattr(self._module, name)


def fsync(descriptor):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Windows syncs only a file that is open for writing")
    os.fsync(descriptor)


def get_context(method):
    if method != "spawn":
        raise ValueError(f"Windows has no {method}")
    return multiprocessing.get_context(method)


def windows_import(name, globals=None, *arguments, real=builtins.__import__, **options):
    if not getattr((globals or {}).get("__spec__"), "name", "").startswith("mindllm."):
        return real(name, globals, *arguments, **options)
    if name in ABSENT_MODULES:
        raise ModuleNotFoundError(f"Windows has no {name}")
    if name == "msvcrt":
        return SimpleNamespace(LK_NBLCK=fcntl.LOCK_EX | fcntl.LOCK_NB, locking=fcntl.lockf)
    module = real(name, globals, *arguments, **options)
    if name == "psutil":
        process = SimpleNamespace(memory_info=lambda: SimpleNamespace(peak_wset=1 << 30))
        return Disguised(module, Process=lambda: process)
    changes = {
        os: {"fsync": fsync},
        sys: {"platform": "win32"},
        multiprocessing: {"get_context": get_context},
    }
    return Disguised(module, **changes.get(module, {})) if module in changes or name in ABSENT_NAMES else module


if __name__ == "sitecustomize":
    builtins.__import__ = windows_import
