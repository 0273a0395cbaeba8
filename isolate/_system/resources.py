"""How many cores and descriptors, and how much memory, this process may really use."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Return the cores allowed by both the CPU affinity and the cgroup quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _folders("cpu"):
        words = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and words[0].isdigit():
            cores = min(cores, max(1, int(words[0]) // int(words[1])))
    return cores


def available_memory() -> int:
    """Return the bytes of RAM that can still be taken, within any cgroup limit."""
    import psutil

    available = psutil.virtual_memory().available
    for folder in _folders("memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(folder / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            # Page cache is left out: the kernel gives it back before it kills anyone.
            used = int(stat.get("anon", stat.get("total_rss", 0))) + int(stat.get("shmem", 0))
            available = min(available, int(limit[0]) - used)
    return max(0, available)


def require_descriptors(count: int) -> None:
    """Raise OSError unless this process can open that many more files."""
    with contextlib.ExitStack() as opened:
        for _ in range(count):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))


def _folders(controller: str) -> Iterator[Path]:
    """Yield our cgroup and its parents, since any of them may hold the limit."""
    for line in _words(_MEMBERSHIP):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS
            inside = Path(path.lstrip("/"))
            yield from (root / part for part in (inside, *inside.parents))


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
