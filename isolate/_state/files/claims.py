"""Two running trials never overwrite one file. The first to open it claims it, until that trial ends.

- If the name may have been picked by the clock or by counting, the later trial starts again, to pick another.
- Otherwise it waits, off the clock of its timeouts. Of trials that would wait for each other, the last fails.
- Renaming into place is how a cache is filled, and claims nothing. It is an error only if the trial then reads
  the file back, and finds that another has put something else there.
- A trial that holds a lock knows what it is doing, and waiting would keep that lock from the other.

Claims are small files in a folder that the node has for the sweep, so any process of a trial can make one,
on any system. A claim holds while its trial's marker is there, which the node removes when the trial is gone.
"""

from __future__ import annotations

import contextlib
import fnmatch
import json
import os
import re
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from isolate._errors import StateError
from isolate._system import files
from isolate._workers.wire import messages
from isolate._workers.wire.sightings import ALIVE, WAITING, Stamp, Watched, stamp_of

_EARLY = 60.0  # seconds into a trial that has reported nothing, up to which it may start again
_MOST_RESTARTS = 4
_MOST_CLAIMS = 2000  # of one process
_BUCKETS = 1024
_PACE = 0.05
_PLACED = "placed "  # before a path, it stands for whoever last renamed a file to that
_LOCK_FILE = re.compile(r"(?i)(?:^|[._-])(?:lock|lck)(?:file)?$")
_FIX = "Fix: save it in isolate.current().directory ({directory} in a command), or name it in may_differ=."


class Claim(NamedTuple):
    holder: str  # tells this start of the trial from any other
    number: int
    marker: str
    made: float
    turns: int = 0  # trials that have started again for it
    is_fixed: bool = False  # one came back with the same name

    def holds(self) -> bool:
        return _text(self.marker + ALIVE) == self.holder


class Claims:
    """Of one trial, in one of its processes. `send` returns False in a child, which has no channel."""

    def __init__(self, watched: Watched, send: Callable[[object], bool]) -> None:
        self._watched, self._send = watched, send
        self._folder = os.path.dirname(watched.scratch)
        self._held: set[str] = set()
        self._placed: dict[str, int] = {}  # the samples of files that were renamed into place
        self._locks: dict[int, os.stat_result] = {}  # by descriptor
        self._lock_files: set[str] = set()  # that lock by being there
        self.other_locks = 0
        self.has_reported = False

    def is_settled(self, path: str) -> bool:
        return path in self._held or len(self._held) >= _MOST_CLAIMS

    def creating(self, path: str) -> None:
        """The trial makes a file that must not exist yet."""
        if _LOCK_FILE.search(os.path.basename(path)):
            self._lock_files.add(path)

    def locking(self, fd: int, is_unlocking: bool) -> None:
        if is_unlocking:
            self._locks.pop(fd, None)
            return
        info = self._locks[fd] = os.fstat(fd)
        for path in [path for path in self._held if _is_file(path, info)]:
            self.release(path)

    def _holds_a_lock(self) -> bool:
        is_open = any(_is_file(fd, info) for fd, info in list(self._locks.items()))
        return is_open or self.other_locks > 0 or any(map(os.path.exists, self._lock_files))

    def overwriting(self, path: str, as_read: Stamp | None) -> None:
        """Return once the file is this trial's. `as_read` is how it was when the trial last read it."""
        name = _shown(path, self._watched.start)
        self._placed.pop(path, None)
        if self._is_allowed(path, name) or self._holds_a_lock():
            return
        self._mark()
        other = self._try(path, name)
        if other and other.holds():
            with self._waiting(path, f"Trials {other.number} and {self._watched.number} both write {name}"):
                while (holder := self._try(path, name, may_restart=False)) and holder.holds():
                    self._refuse_deadlock(holder, name)
                    time.sleep(_PACE)
        self._held.add(path)
        if other and as_read and as_read != stamp_of(path):
            raise StateError(
                f"Trial {self._watched.number} read {name}, and would now write it back without what trial "
                f"{other.number} has written there since. Fix: return the values and write the file in the "
                "caller, append to it, or hold a file lock from reading to writing.",
                name,
            )

    def placing(self, source: str, path: str) -> None:
        w = self._watched
        if len(self._placed) < _MOST_CLAIMS and os.path.isfile(source) and not self._holds_a_lock():
            self._mark()
            self._placed[path] = _sample(source)
            with self._bucket(path) as claims:
                claims[_PLACED + path] = Claim(w.holder, w.number, w.scratch, time.time())

    def reading(self, path: str) -> None:
        if path not in self._placed or not os.path.isfile(path) or self._placed[path] == _sample(path):
            return
        with self._bucket(path) as claims:
            last = claims.get(_PLACED + path)
        name = _shown(path, self._watched.start)
        if not (last and last.holder == self._watched.holder) and not self._is_allowed(path, name):
            raise StateError(
                f"Trial {self._watched.number} saved {name}, and would now read back what another trial has put "
                f"in its place. {_FIX}",
                name,
            )

    def _is_allowed(self, path: str, name: str) -> bool:
        spellings = (name, path, os.path.basename(path))
        if any(fnmatch.fnmatch(each, allowed) for allowed in self._watched.may_differ for each in spellings):
            return True
        is_device = os.path.exists(path) and not os.path.isfile(path)
        return is_device or bool(_LOCK_FILE.search(os.path.basename(path)))

    def _mark(self) -> None:
        if _text(marker := self._watched.scratch + ALIVE) != self._watched.holder:
            os.makedirs(self._folder, 0o700, exist_ok=True)
            Path(marker).write_text(self._watched.holder)

    def _try(self, path: str, name: str, may_restart: bool = True) -> Claim | None:
        """Claim the file if it is free. Returns another trial's claim, if that holds or did while this one ran."""
        w, delay = self._watched, None
        with self._bucket(path) as claims:
            other = claims.get(path)
            if other and other.holder == w.holder:
                return None
            is_held = bool(other and other.holds())
            if other and not is_held and (other.made < w.began / 1e9 or other.number == w.number):
                other = None
            if other and may_restart:
                claims[path], delay = self._turn(other, path, name)
            if delay is None and not is_held:
                is_fixed = path in claims and claims[path].is_fixed
                claims[path] = Claim(w.holder, w.number, w.scratch, time.time(), is_fixed=is_fixed)
        if delay is not None:
            self._start_again(delay)
        return other

    def _turn(self, other: Claim, path: str, name: str) -> tuple[Claim, float | None]:
        """Return the claim as it now stands, and after how long to start again; None if not at all."""
        is_early = not self.has_reported and time.time() - self._watched.began / 1e9 < _EARLY
        if other.is_fixed or not is_early or not re.search(r"\d", name) or not self._send(None):
            return other, None
        log = os.path.join(self._folder, f"tried-{self._watched.number}")
        if len(tried := _text(log).splitlines()) >= _MOST_RESTARTS or ascii(path) in tried:
            return other._replace(is_fixed=ascii(path) in tried), None
        Path(log).write_text("\n".join([*tried, ascii(path)]))
        # A second apart from the others that start again; or in the next minute, if that is all the name has.
        now, digits = time.localtime(), re.sub(r"\D", "", name) + "x"
        has_minutes = re.search(time.strftime(r"%H%M(\d\d)?", now), digits)
        unit = 60 if has_minutes and not has_minutes[1] else 1
        return other._replace(turns=other.turns + 1), unit * (other.turns + 1) - time.time() % unit + 0.05

    def _start_again(self, delay: float) -> None:
        self.end()
        self._send(messages.Paused(True))
        time.sleep(delay)
        self._send(messages.StartAgain())
        while True:  # until it is ended, so that no parent takes its exit for a failure
            time.sleep(60)

    @contextlib.contextmanager
    def _waiting(self, path: str, why: str) -> Iterator[None]:
        notice = f"{why}, so they take turns, and the sweep is slower. {_FIX}"
        self._send(messages.Paused(True, notice))
        waiting = Path(self._watched.scratch + WAITING)
        waiting.write_text(json.dumps(path))
        try:
            yield
        finally:
            waiting.unlink(missing_ok=True)
            self._send(messages.Paused(False))

    def _refuse_deadlock(self, holder: Claim | None, name: str) -> None:
        numbers: list[int] = []
        while holder and holder.number not in numbers and holder.holds():
            if holder.holder == self._watched.holder and holder.number > max(numbers, default=0):
                raise StateError(
                    f"Trials {numbers[0]} and {holder.number} would wait for each other: each has written a file "
                    f"that another wants to overwrite, such as {name}. {_FIX}",
                    name,
                )
            numbers.append(holder.number)
            if not (wanted := _text(holder.marker + WAITING)):
                return
            with self._bucket(path := json.loads(wanted)) as claims:
                holder = claims.get(path)

    def release(self, path: str) -> None:
        """The file has been renamed, removed or locked."""
        if path in self._held:
            self._held.discard(path)
            with self._bucket(path) as claims:
                claims.pop(path, None)

    def end(self) -> None:
        Path(self._watched.scratch + ALIVE).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _bucket(self, path: str) -> Iterator[dict[str, Claim]]:
        """Yield the claims that share a file with this path's, to read or change while nobody else does."""
        name = os.path.join(self._folder, f"claims-{zlib.crc32(os.fsencode(path)) % _BUCKETS}")
        with open(os.open(name, os.O_RDWR | os.O_CREAT), "r+b", buffering=0) as file:
            while not files.try_lock(file.fileno(), exclusive=True):
                time.sleep(0.001)
            before: dict[str, Claim] = {}
            with contextlib.suppress(ValueError):  # it is new, or its last writer was killed
                before = {key: Claim(*fields) for key, fields in json.loads(file.read()).items()}
            yield (claims := dict(before))
            if claims != before:
                recent = time.time() - _EARLY
                kept = {key: claim for key, claim in claims.items() if claim.made > recent or claim.holds()}
                file.seek(0)
                file.truncate(file.write(json.dumps(kept).encode()))


def _sample(path: str) -> int:
    """Tell files apart by their size and a few pieces, since a checkpoint may be huge."""
    checksum = size = os.path.getsize(path)
    with open(path, "rb") as file:
        for start in range(0, size, max(1 << 16, size // 16)):
            file.seek(start)
            checksum = zlib.crc32(file.read(1 << 16), checksum & 0xFFFFFFFF)
    return checksum


def _text(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _is_file(file: Any, info: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(file), info)
    except OSError:
        return False


def _shown(path: str, start: str) -> str:
    return path.removeprefix(os.path.join(start, ""))
