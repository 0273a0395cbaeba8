"""Process trees: finding them and ending them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

import psutil

from .stopwatch import Stopwatch

libc = ctypes.CDLL(None)
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Keep descendants below this process when their parents die, even those that called setsid."""
    if sys.platform == "linux":
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children_by_parent() -> dict[int, list[int]]:
    children = defaultdict(list)
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            children[psutil.Process(pid).ppid()].append(pid)
    return children


def own_children() -> set[int] | None:
    """Return this single-threaded process's children, or None if only a scan of all processes can tell."""
    try:
        with open(f"/proc/self/task/{os.getpid()}/children", "rb", buffering=0) as file:
            return set(map(int, file.read().split()))
    except OSError:
        return None


def family(roots: Iterable[int], children: dict[int, list[int]] | None = None) -> list[int]:
    """Return the roots and all their descendants."""
    children = children_by_parent() if children is None else children
    members = list(roots)
    for pid in members:
        members += children.get(pid, ())
    return members


def is_alive(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        # A process shows as a zombie once its first thread is gone; the others may still hold the GPU.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def is_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


def catches(pid: int, number: int) -> bool:
    """Tell whether the process has a handler for the signal. Assume so where that cannot be seen."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as file:
        for line in file:
            if line.startswith(b"SigCgt:"):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return True


def send(pids: Iterable[int], *signals: int) -> None:
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            for number in signals:
                psutil.Process(pid).send_signal(number)


def end(find: Callable[[], Collection[int]], grace: float, limit: float) -> list[int]:
    """Ask, wait, kill, wait. Look again each time, since the dying may fork. Return the survivors."""
    stopwatch = Stopwatch()
    began, asked = stopwatch.read(), False
    while alive := [pid for pid in find() if is_alive(pid)]:
        waited = stopwatch.read() - began
        if waited > limit:
            break
        if waited >= grace:
            send(alive, signal.SIGKILL)
        elif not asked:
            send(alive, signal.SIGTERM, signal.SIGCONT)
            asked = True
        time.sleep(min(0.05, 0.002 + waited / 4))
    return alive


def cpu_seconds(pids: Iterable[int]) -> float:
    total = 0.0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            total += sum(psutil.Process(pid).cpu_times()[:4])
    return total


def private_memory(pids: Iterable[int]) -> int:
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            total += _anonymous_share(pid) or psutil.Process(pid).memory_full_info().uss
    return total


def _anonymous_share(pid: int) -> int | None:
    # USS would count a shared file, such as the sweep's data, while only one worker has mapped it.
    with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps_rollup", "rb") as file:
        for line in file:
            if line.startswith(b"Pss_Anon:"):
                return int(line.split()[1]) << 10
    return None
