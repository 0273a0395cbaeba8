"""GPU memory that one user's sweeps on this machine have promised to their trials.

Each sweep keeps its entry in NAME.bookings and holds NAME.lock. The kernel drops the lock when the
sweep dies, so an entry without a held lock is void. docs/formats.md gives the format.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from isolate._system import files, processes
from isolate._text import Once
from isolate._workers.wire.blob import Descriptor

ANCESTORS_VARIABLE = "ISOLATE_SWEEPS"  # a sweep inside a trial lives within that trial's booking
UNSEEN = "Other sweeps cannot see this one's bookings ({}). Set ISOLATE_STATE_DIR."
FORMAT = 1  # adding a field needs no new number: readers pass over those they do not know
_FILE = re.compile(r"(\d+-\w{8})\.bookings")
_TURN_WAIT = 0.2
_TURN_PATIENCE = 5.0  # a sweep that keeps its turn this long is suspended
_locks: weakref.WeakSet[Descriptor] = weakref.WeakSet()


class Booking(NamedTuple):
    gpus: list[str]
    size: int
    pids: list[int]
    whole: bool  # uncapped: it may take whatever becomes free


class SweepBookings(NamedTuple):
    """One sweep's entry in the shared folder."""

    scope: str  # the trial that the sweep runs in, if any
    bookings: list[Booking]
    foreign: dict[str, int]  # each GPU's last reading, for drivers that do not say who uses what
    waiting: list[str]
    since: float  # when it began to wait, on the machine's monotonic clock
    written: float


def _raise(text: str) -> None:
    raise OSError(text)


def state_folder() -> Path:
    """Return the folder in which one user's sweeps meet. Raises OSError if it cannot be used."""
    chosen = os.environ.get("ISOLATE_STATE_DIR")
    folder = Path(chosen).resolve() if chosen else files.state_folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not files.is_own_folder(folder):
        raise PermissionError(f"{folder} is not a folder of yours")
    return folder


class BookingFiles:
    """Raises OSError if the shared folder cannot be used. Later trouble goes to `warn`, once for each file."""

    def __init__(self, warn: Callable[[str], None] = _raise) -> None:
        self._folder = state_folder()
        self.name = f"{os.getpid()}-{os.urandom(4).hex()}"
        self._denied_since: float | None = None
        self._warn = warn
        self._troubles = Once()
        self._held = self._open(f"{self.name}.lock")
        files.try_lock(self._held.fd, exclusive=True)  # nobody looks at it before there is an entry
        self.publish(
            SweepBookings("", [], {}, [], 0, 0)
        )  # only a sweep with an entry is cleared away once dead

    def publish(self, entry: SweepBookings) -> None:
        bookings = [booking._asdict() for booking in entry.bookings]
        named = {"version": FORMAT, **entry._asdict(), "bookings": bookings}
        draft = self._folder / f"{self.name}.new"
        try:
            draft.write_text(json.dumps(named))
            files.when_free(lambda: draft.replace(self._folder / f"{self.name}.bookings"))
        except OSError as error:  # the sweep goes on, and tries again at the next change
            self._trouble(self.name, UNSEEN.format(f"{self._folder}: {error.strerror}"))

    def others(self) -> dict[str, SweepBookings]:
        """Return the entries of the other live sweeps, by name."""
        try:
            names = {match[1] for file in os.listdir(self._folder) if (match := _FILE.fullmatch(file))}
        except OSError as error:
            self._trouble("", f"Other sweeps' bookings cannot be read ({error}). Set ISOLATE_STATE_DIR.")
            return {}
        entries = {}
        for name in names - {self.name}:
            try:
                if entry := self._read(name):
                    entries[name] = entry
            except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
                self._trouble(
                    name,
                    f"The bookings of another sweep, {self._folder / name}.*, cannot be read ({error!r}). "
                    "Only the GPU memory that it already holds is seen, so trials may run out.",
                )
        return entries

    def _read(self, name: str) -> SweepBookings | None:
        with contextlib.closing(self._open(f"{name}.lock")) as lock:
            is_dead = files.try_lock(lock.fd, exclusive=False)
        if is_dead:
            self._remove(name)
            return None
        try:
            text = files.when_free((self._folder / f"{name}.bookings").read_text)
        except FileNotFoundError:  # it has just ended
            return None
        return _parse(json.loads(text))

    def _trouble(self, name: str, text: str) -> None:
        if self._troubles.is_new(name):
            self._warn(text)

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Make looking and booking one step. Yields False if it is still another sweep's turn."""
        try:
            lock = self._open("turn")
        except OSError as error:
            self._trouble(self.name, UNSEEN.format(error))
            yield True
            return
        with contextlib.closing(lock):
            began = time.monotonic()
            suspended = began - (self._denied_since or began) > _TURN_PATIENCE
            while not (taken := files.try_lock(lock.fd, exclusive=True)):
                if suspended or time.monotonic() > began + _TURN_WAIT:
                    break
                time.sleep(0.002)
            self._denied_since = None if taken else self._denied_since or began
            yield taken or suspended

    def close(self) -> None:
        self._held.close()
        self._remove(self.name)

    def _remove(self, name: str) -> None:
        for suffix in ("bookings", "new", "lock"):
            with contextlib.suppress(OSError):
                (self._folder / f"{name}.{suffix}").unlink()

    def _open(self, name: str) -> Descriptor:
        lock = Descriptor(os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o600))
        _locks.add(lock)
        return lock


def _parse(fields: dict[str, Any]) -> SweepBookings:
    if fields["version"] != FORMAT:
        raise ValueError(f"it has format {fields['version']}, and this isolate reads {FORMAT}; upgrade")
    bookings = [
        Booking(list(map(str, each["gpus"])), int(each["size"]), list(map(int, each["pids"])), each["whole"])
        for each in fields["bookings"]
    ]
    foreign = {uuid: int(size) for uuid, size in fields["foreign"].items()}
    times = float(fields["since"]), float(fields["written"])
    return SweepBookings(fields["scope"], bookings, foreign, list(fields["waiting"]), *times)


def _drop_in_child() -> None:
    # A forked child of the caller would otherwise keep a dead sweep's bookings alive.
    for lock in list(_locks):
        lock.close()


processes.at_fork(after_in_child=_drop_in_child)
