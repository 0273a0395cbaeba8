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

from .._wire.blob import Descriptor

ANCESTORS_VARIABLE = "ISOLATE_SWEEPS"  # a sweep inside a trial lives within that trial's booking
_TURN_WAIT = 0.2
_TURN_PATIENCE = 5.0  # a sweep that keeps its turn this long is suspended
_locks: weakref.WeakSet[Descriptor] = weakref.WeakSet()


class Booking(NamedTuple):
    gpus: list[str]
    size: int
    pids: list[int]
    whole: bool  # uncapped: it may take whatever becomes free


class Entry(NamedTuple):
    scope: str  # the trial that the sweep runs in, if any
    bookings: list[Booking]
    foreign: dict[str, int]  # each card's last reading, for drivers that do not say who uses what
    waiting: list[str]
    since: float  # when it began to wait, on the machine's monotonic clock
    written: float


class BookingFiles:
    """Raises OSError if the shared folder cannot be used."""

    def __init__(self) -> None:
        # Not TMPDIR: two jobs of one user must meet in one place, and schedulers set it per job.
        chosen = os.environ.get("ISOLATE_STATE_DIR")
        self._folder = Path(chosen).resolve() if chosen else Path(f"/tmp/isolate-{os.getuid()}")
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        info = self._folder.lstat()
        if info.st_uid != os.getuid() or not stat.S_ISDIR(info.st_mode):
            raise PermissionError(f"{self._folder} is not a folder of yours")
        self.name = f"{os.getpid()}-{os.urandom(4).hex()}"
        self._denied_since: float | None = None
        self._held = self._open(f"{self.name}.lock")
        fcntl.flock(self._held.fd, fcntl.LOCK_EX)
        self.publish(Entry("", [], {}, [], 0, 0))  # only a sweep with an entry is cleared away once dead

    def publish(self, entry: Entry) -> None:
        draft = self._folder / f"{self.name}.new"
        with contextlib.suppress(OSError):  # on a full disk the sweep goes on, unseen by others
            draft.write_text(json.dumps(entry))
            draft.replace(self._folder / f"{self.name}.json")

    def others(self) -> dict[str, Entry]:
        """Return the entries of the other live sweeps, by name."""
        entries = {}
        for file in self._folder.glob("*-????????.json"):
            if file.stem == self.name or not file.stem.partition("-")[0].isdigit():
                continue
            with contextlib.suppress(OSError, ValueError, TypeError):
                with contextlib.closing(self._open(f"{file.stem}.lock")) as lock:
                    if _take(lock, fcntl.LOCK_SH):
                        self._remove(file.stem)
                        continue
                entry = Entry(*json.loads(file.read_text()))
                entries[file.stem] = entry._replace(bookings=[Booking(*each) for each in entry.bookings])
        return entries

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Make looking and booking one step. Yields False if it is still another sweep's turn."""
        try:
            lock = self._open("turn")
        except OSError:
            yield True
            return
        with contextlib.closing(lock):
            began = time.monotonic()
            suspended = began - (self._denied_since or began) > _TURN_PATIENCE
            while not (taken := _take(lock, fcntl.LOCK_EX)):
                if suspended or time.monotonic() > began + _TURN_WAIT:
                    break
                time.sleep(0.002)
            self._denied_since = None if taken else self._denied_since or began
            yield taken or suspended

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
