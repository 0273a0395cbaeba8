"""Telling whether an import has left something that forks would lose, or would have to share."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import os
import signal
import stat
import time
from collections.abc import Collection

_CUDA_NOT_INITIALIZED = 3
_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)


class Baseline:
    """This process before an import. `own_threads` are native ids that the import is not blamed for."""

    def __init__(self, own_threads: Collection[int]) -> None:
        self._threads = {os.getpid(), *own_threads}
        self._files = _regular_files()
        self._on_child_exit = signal.getsignal(signal.SIGCHLD)

    def spoilt(self) -> bool:
        return _started_cuda() or self._took_signals() or self._kept_a_file() or self._started_threads()

    def _took_signals(self) -> bool:
        # A fork has no timers, and SIGCHLD is how the template hears of its workers.
        timing = any(signal.getitimer(timer)[0] for timer in _TIMERS)
        return timing or signal.getsignal(signal.SIGCHLD) is not self._on_child_exit

    def _kept_a_file(self) -> bool:
        # Workers would share its position and its buffer. Only Python's files count: the C library
        # keeps some open harmlessly, such as a cache of user names.
        if not _python_has_open(new := _regular_files() - self._files):
            return False
        gc.collect()  # it may only have been forgotten in a cycle
        return _python_has_open(new)

    def _started_threads(self) -> bool:
        if not self._other_threads():
            return False
        # Fork-safe pools, such as OpenBLAS's, stand down at a fork. Whatever is left is not one of them.
        if (pid := os.fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)
        for _ in range(20):  # a joined thread stays listed for a moment
            if not self._other_threads():
                return False
            time.sleep(0.005)
        return True

    def _other_threads(self) -> set[int]:
        return set(map(int, os.listdir("/proc/self/task"))) - self._threads


def _regular_files() -> set[int]:
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # closed since
            target = os.readlink(f"/proc/self/fd/{fd}")
            # The thread that gathers huge pages reads from these two.
            if not target.startswith(("/proc/", "/sys/")) and stat.S_ISREG(os.fstat(int(fd)).st_mode):
                found.add(int(fd))
    return found


def _python_has_open(fds: set[int]) -> bool:
    objects = gc.get_objects() if fds else ()
    return any(type(obj) is io.FileIO and not obj.closed and obj.fileno() in fds for obj in objects)


def _started_cuda() -> bool:
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED)
    return False
