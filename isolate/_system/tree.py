"""Process trees: finding them and ending them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

import psutil

from . import processes
from .stopwatch import Stopwatch

Children = Callable[[int], Iterable[int]]
GRACE = 1.0  # between asking a tree to end and killing it, unless `stop_timeout` is given
OUTSIDE_GRACE = 30.0  # the same if someone else has asked; it is what Slurm and Kubernetes allow
SPREAD = 1.0  # for a batch system's SIGTERM to get from one process of a job to the next
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """On Linux, keep descendants below this process when their parents die, even those that called setsid."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def own_children() -> set[int] | None:
    """Return this single-threaded process's children, or None if only a scan of all processes can tell."""
    try:
        with open(f"/proc/self/task/{os.getpid()}/children", "rb", buffering=0) as file:
            return set(map(int, file.read().split()))
    except OSError:
        return None


def family(roots: Iterable[int], children: Children | None = None) -> list[int]:
    """Return the roots and all their descendants."""
    children = children or processes.children_now()
    members = list(roots)
    for pid in members:
        members += children(pid)
    return members


class Census:
    """Follows every process's parent, reading only what has changed: a busy server has thousands.

    It misses a pid that is used again between two looks, so it serves to measure, and never to signal.
    """

    def __init__(self) -> None:
        self._parents: dict[int, int | None] = {}

    def children_now(self) -> Children:
        pids = set(psutil.pids())
        gone = self._parents.keys() - pids
        known = {pid: parent for pid, parent in self._parents.items() if parent not in gone}
        self._parents = {pid: known[pid] if pid in known else _parent(pid) for pid in pids}
        children = defaultdict(list)
        for pid, parent in self._parents.items():
            children[parent].append(pid)
        # Once each: on Windows an orphan's old parent can make a loop.
        return lambda pid: children.pop(pid, ())


def _parent(pid: int) -> int | None:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).ppid()
    return None


def wait(pids: Collection[int], limit: float) -> None:
    deadline = time.monotonic() + limit
    while any(map(processes.is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.005)


def end(find: Callable[[], Collection[int]], grace: float, limit: float, asked: bool = False) -> list[int]:
    """Ask, wait, kill, wait. Look again each time, since the dying may fork. Return the survivors."""
    stopwatch = Stopwatch()
    began = stopwatch.read()
    while alive := [pid for pid in find() if processes.is_alive(pid)]:
        waited = stopwatch.read() - began
        if waited > limit:
            break
        if waited >= grace:
            processes.kill(alive)
        elif not asked:
            processes.ask_to_end(alive)
            asked = True
        time.sleep(min(0.05, 0.002 + waited / 4))
    return alive


def abandon(find: Callable[[], Collection[int]], is_job_stopped: bool) -> None:
    """End the trials of a caller that is gone. If a batch system has signalled them, they are saving."""
    grace = OUTSIDE_GRACE if is_job_stopped else 0.5
    end(find, grace, limit=grace + 2.5, asked=is_job_stopped)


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
