"""Two running trials never overwrite one file. The first to open it claims it, until that trial ends.

- If the name may have been picked by the clock or by counting, the later trial starts again, to pick another.
- Otherwise it waits, off the clock of its timeouts. Of trials that would wait for each other, the last fails.
- Renaming into place is how a cache is filled, and claims nothing. It is an error only if the trial then reads
  the file back, and finds that another has put something else there.
- A trial that holds a lock knows what it is doing, and waiting would keep that lock from the other.

Claims are small files in a folder that the node has for the sweep, so any process of a trial can make one,
on any system. A claim holds while its trial's marker is there, which the node removes when the trial is gone.
A holder is one start of a trial, in all of its ranks. Paths share a fixed number of those files, the buckets,
each of which is locked while it is read or changed. To place a file is to rename another to its name.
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
from isolate._workers.wire.sightings import ALIVE, WAITING, ObservedTrial, Stamp, stamp_of

_EARLY = 60.0  # seconds into a trial that has reported nothing, up to which it may start again
_MOST_RESTARTS = 4
_MOST_CLAIMS = 2000  # of one process
_BUCKETS = 1024
_PACE = 0.05  # seconds between looks at a claim that is waited for
_PLACED = "placed "  # before a path, it stands for whoever last renamed a file to that
_LOCK_FILE = re.compile(r"(?i)(?:^|[._-])(?:lock|lck)(?:file)?$")
_FIX = "Fix: save it in isolate.current().directory ({directory} in a command), or name it in may_differ=."


class Claim(NamedTuple):
    holder: str  # tells this start of the trial from any other
    number: int  # the trial's
    marker: str  # how the paths of the holder's ALIVE and WAITING files begin
    made: float
    restarts: int = 0  # trials that have started again for it
    is_fixed: bool = False  # one came back with the same name

    def holds(self) -> bool:
        return _text(self.marker + ALIVE) == self.holder


class Claims:
    """Of one trial, in one of its processes. `send` returns False in a child, which has no channel."""

    def __init__(self, observed: ObservedTrial, send: Callable[[object], bool]) -> None:
        self._observed, self._send = observed, send
        self._folder = os.path.dirname(observed.scratch)
        self._held: set[str] = set()
        self._placed: dict[str, int] = {}  # the samples of files that were renamed into place
        self._locks: dict[int, os.stat_result] = {}  # by descriptor
        self._lock_files: set[str] = set()  # that lock by being there
        self.other_locks = 0  # of a Manager, held now
        self.has_reported = False

    def is_settled(self, path: str) -> bool:
        """Tell whether overwriting the file needs no further claim."""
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
        name = _shown(path, self._observed.start)
        self._placed.pop(path, None)
        if self._is_allowed(path, name) or self._holds_a_lock():
            return
        self._mark_alive()
        other = self._try_to_claim(path, name, may_restart=True)
        if other and other.holds():
            self._wait_for(other, path, name)
        self._held.add(path)
        if other and as_read and as_read != stamp_of(path):
            raise StateError(
                f"Trial {self._observed.number} read {name}, and would now write it back without what trial "
                f"{other.number} has written there since. Fix: return the values and write the file in the "
                "caller, append to it, or hold a file lock from reading to writing.",
                name,
            )

    def placing(self, source: str, path: str) -> None:
        """The trial is about to rename `source` to `path`."""
        if len(self._placed) < _MOST_CLAIMS and os.path.isfile(source) and not self._holds_a_lock():
            self._mark_alive()
            self._placed[path] = _sample(source)
            with self._bucket(path) as claims:
                claims[_PLACED + path] = self._new_claim()

    def reading(self, path: str) -> None:
        """Raises StateError if the trial placed the file, and another has since placed a different one."""
        if path not in self._placed or not os.path.isfile(path) or self._placed[path] == _sample(path):
            return
        with self._bucket(path) as claims:
            last = claims.get(_PLACED + path)
        name = _shown(path, self._observed.start)
        if not (last and last.holder == self._observed.holder) and not self._is_allowed(path, name):
            raise StateError(
                f"Trial {self._observed.number} saved {name}, and would now read back what another trial has put "
                f"in its place. {_FIX}",
                name,
            )

    def _is_allowed(self, path: str, name: str) -> bool:
        spellings = (name, path, os.path.basename(path))
        if any(fnmatch.fnmatch(each, allowed) for allowed in self._observed.may_differ for each in spellings):
            return True
        is_device = os.path.exists(path) and not os.path.isfile(path)
        return is_device or bool(_LOCK_FILE.search(os.path.basename(path)))

    def _mark_alive(self) -> None:
        if _text(marker := self._observed.scratch + ALIVE) != self._observed.holder:
            os.makedirs(self._folder, 0o700, exist_ok=True)
            Path(marker).write_text(self._observed.holder)

    def _new_claim(self, is_fixed: bool = False) -> Claim:
        observed = self._observed
        return Claim(observed.holder, observed.number, observed.scratch, time.time(), is_fixed=is_fixed)

    def _try_to_claim(self, path: str, name: str, may_restart: bool) -> Claim | None:
        """Claim the file if it is free. Returns another trial's claim, if that holds or did while this one ran."""
        delay = None
        with self._bucket(path) as claims:
            other = claims.get(path)
            if other and other.holder == self._observed.holder:
                return None
            is_held = bool(other and other.holds())
            if other and not is_held and self._is_from_before(other):
                other = None
            if other and may_restart:
                claims[path], delay = self._plan_restart(other, path, name)
            if delay is None and not is_held:
                claims[path] = self._new_claim(is_fixed=path in claims and claims[path].is_fixed)
        if delay is not None:  # only now, or the bucket would stay locked
            self._start_again(delay)
        return other

    def _is_from_before(self, claim: Claim) -> bool:
        """Tell a claim that was made before this trial began, or by an earlier start of it."""
        return claim.made < self._observed.began / 1e9 or claim.number == self._observed.number

    def _plan_restart(self, other: Claim, path: str, name: str) -> tuple[Claim, float | None]:
        """Return the claim as it now stands, and after how long to start again; None if not at all."""
        is_early = not self.has_reported and time.time() - self._observed.began / 1e9 < _EARLY
        if other.is_fixed or not is_early or not re.search(r"\d", name):
            return other, None
        if not self._send(None):  # a child cannot ask to start again
            return other, None
        log = os.path.join(self._folder, f"tried-{self._observed.number}")
        tried = _text(log).splitlines()  # the paths for which this trial has started again
        if ascii(path) in tried:
            return other._replace(is_fixed=True), None
        if len(tried) >= _MOST_RESTARTS:
            return other, None
        Path(log).write_text("\n".join([*tried, ascii(path)]))
        restarts = other.restarts + 1
        return other._replace(restarts=restarts), _until_another_name(name, restarts)

    def _start_again(self, delay: float) -> None:
        self.end()
        self._send(messages.Paused(True))
        time.sleep(delay)
        self._send(messages.StartAgain())
        while True:  # until it is ended, so that no parent takes its exit for a failure
            time.sleep(60)

    def _wait_for(self, other: Claim, path: str, name: str) -> None:
        """Return once the file is claimed. Meanwhile the trial's WAITING file tells others what it waits for."""
        notice = (
            f"Trials {other.number} and {self._observed.number} both write {name}, so they take turns, and the "
            f"sweep is slower. {_FIX}"
        )
        self._send(messages.Paused(True, notice))
        waiting = Path(self._observed.scratch + WAITING)
        waiting.write_text(json.dumps(path))
        try:
            while (claim := self._try_to_claim(path, name, may_restart=False)) and claim.holds():
                self._refuse_deadlock(claim, name)
                time.sleep(_PACE)
        finally:
            waiting.unlink(missing_ok=True)
            self._send(messages.Paused(False))

    def _refuse_deadlock(self, claim: Claim | None, name: str) -> None:
        """Follow who waits for whom. If that leads back here, only the trial with the highest number fails."""
        numbers: list[int] = []
        while claim and claim.number not in numbers and claim.holds():
            if claim.holder == self._observed.holder and claim.number > max(numbers, default=0):
                raise StateError(
                    f"Trials {numbers[0]} and {claim.number} would wait for each other: each has written a file "
                    f"that another wants to overwrite, such as {name}. {_FIX}",
                    name,
                )
            numbers.append(claim.number)
            claim = self._awaited_by(claim)

    def _awaited_by(self, claim: Claim) -> Claim | None:
        """Return the claim that this one's holder waits for."""
        if not (wanted := _text(claim.marker + WAITING)):
            return None
        path = json.loads(wanted)
        with self._bucket(path) as claims:
            return claims.get(path)

    def release(self, path: str) -> None:
        """The file has been renamed, removed or locked."""
        if path in self._held:
            self._held.discard(path)
            with self._bucket(path) as claims:
                claims.pop(path, None)

    def end(self) -> None:
        Path(self._observed.scratch + ALIVE).unlink(missing_ok=True)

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


def _until_another_name(name: str, turn: int) -> float:
    """Return the delay that puts each `turn` in a second of its own; or a minute, if that is all the name has."""
    clock = re.search(time.strftime(r"%H%M(\d\d)?"), re.sub(r"\D", "", name))
    unit = 60 if clock and not clock[1] else 1
    return unit * turn - time.time() % unit + 0.05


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
