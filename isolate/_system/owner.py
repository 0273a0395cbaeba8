"""Which process runs a trial or writes a store, so that a later call can tell whether it has died."""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path
from typing import Any

import psutil


def this_process() -> dict[str, Any]:
    return {
        "host": f"{socket.gethostname()} {_read('/etc/machine-id')}".strip(),
        "boot": _read("/proc/sys/kernel/random/boot_id"),
        "namespace": _namespace(),
        "pid": os.getpid(),
        "started": _started(os.getpid()),
    }


def is_here(owner: dict[str, Any]) -> bool:
    """Tell whether its pid means anything to this process."""
    here = this_process()
    return all(owner.get(name) == here[name] for name in ("host", "boot", "namespace"))


def is_dead(owner: dict[str, Any], since: float) -> bool:
    """Tell whether a process that was alive at `since` is known to be gone. In doubt, it is not."""
    here = this_process()
    if owner.get("host") != here["host"]:
        return False
    if owner.get("boot") != here["boot"]:
        # Clones of one image share a name; only an id of the machine's own shows that this one restarted.
        return bool(_read("/etc/machine-id")) and since < psutil.boot_time()
    if owner.get("namespace") != here["namespace"]:
        return False  # another container, whose pids mean nothing here
    try:
        return not psutil.pid_exists(owner["pid"]) or bool(_started(owner["pid"]) != owner["started"])
    except psutil.NoSuchProcess:
        return True
    except psutil.Error:
        return False


def _started(pid: int) -> str | None:
    """Return what tells this process from a later one with its pid; None once it has exited."""
    if fields := _read(f"/proc/{pid}/stat").rpartition(")")[2].split():
        # Ticks since boot: psutil's time of creation moves when the clock is set.
        return None if fields[0] == "Z" else fields[19]
    process = psutil.Process(pid)
    return None if process.status() == psutil.STATUS_ZOMBIE else str(process.create_time())


def _namespace() -> str:
    with contextlib.suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text(errors="replace").strip()
    return ""
