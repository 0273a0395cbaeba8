"""GPU memory that one user's sweeps on this machine have promised to their trials.

Each sweep keeps one JSON file and holds a lock beside it. The kernel drops the lock when the
sweep dies, so a file without a held lock is void.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import stat
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .._parts.blob import Descriptor

ANCESTORS_VARIABLE = "ISOLATE_SWEEPS"  # a sweep inside a trial lives within that trial's booking
_locks: weakref.WeakSet[Descriptor] = weakref.WeakSet()


class Booking(NamedTuple):
    gpus: list[str]
    size: int
    pids: list[int]


class Entry(NamedTuple):
    bookings: list[Booking]
    foreign: dict[str, int]  # each card's last reading, for drivers that do not say who uses what
    waiting: list[str]


class Reservations:
    """Raises OSError if the shared folder cannot be used."""

    def __init__(self) -> None:
        # Not TMPDIR: two jobs of one user must meet in one place, and schedulers set it per job.
        self._folder = Path(os.environ.get("ISOLATE_STATE_DIR") or f"/tmp/isolate-{os.getuid()}")
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        info = self._folder.lstat()
        if info.st_uid != os.getuid() or not stat.S_ISDIR(info.st_mode):
            raise PermissionError(f"{self._folder} is not a folder of yours")
        self.name = f"{os.getpid()}-{os.urandom(4).hex()}"
        self._ignored = [self.name, *os.environ.get(ANCESTORS_VARIABLE, "").split()]
        self._held = self._open(f"{self.name}.lock")
        fcntl.flock(self._held.fd, fcntl.LOCK_EX)

    def publish(self, entry: Entry) -> None:
        draft = self._folder / f"{self.name}.new"
        with contextlib.suppress(OSError):  # on a full disk the sweep goes on, unseen by others
            draft.write_text(json.dumps(entry))
            draft.replace(self._folder / f"{self.name}.json")

    def others(self) -> list[Entry]:
        entries = []
        for file in self._folder.glob("*.json"):
            if file.stem in self._ignored:
                continue
            with contextlib.suppress(OSError, ValueError, TypeError):
                with contextlib.closing(self._open(f"{file.stem}.lock")) as lock:
                    if _take(lock, fcntl.LOCK_SH):
                        self._remove(file.stem)
                        continue
                bookings, foreign, waiting = json.loads(file.read_text())
                entries.append(Entry([Booking(*booking) for booking in bookings], foreign, waiting))
        return entries

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Make looking and booking one step. Yields False if another sweep keeps its turn too long."""
        try:
            lock = self._open("turn")
        except OSError:
            yield True
            return
        with contextlib.closing(lock):
            deadline = time.monotonic() + 0.2
            while not (taken := _take(lock, fcntl.LOCK_EX)) and time.monotonic() < deadline:
                time.sleep(0.002)
            yield taken

    def close(self) -> None:
        self._remove(self.name)
        self._held.close()

    def _remove(self, name: str) -> None:
        for suffix in ("json", "new", "lock"):
            with contextlib.suppress(OSError):
                (self._folder / f"{name}.{suffix}").unlink()

    def _open(self, name: str) -> Descriptor:
        lock = Descriptor(os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o600))
        _locks.add(lock)
        return lock


def _take(lock: Descriptor, mode: int) -> bool:
    try:
        fcntl.flock(lock.fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _drop_in_child() -> None:
    # A forked child of the caller would otherwise keep a dead sweep's bookings alive.
    for lock in list(_locks):
        lock.close()


os.register_at_fork(after_in_child=_drop_in_child)
