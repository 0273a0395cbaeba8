"""One writer for each store, on any file system. A cluster's locks may be missing, or stop at each machine.

- The writer makes a file beside the store that names its process, touches it every second, and removes it.
- On the writer's machine, the process tells whether it is alive. Elsewhere, only the touches do.
- A writer that was only suspended may so lose its lease. It asks `is_held` before each write.
- To take over from a dead writer, a process writes its name, waits a moment, and has it if its name is still there.
- A reader takes no lease and never waits for one.
"""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from isolate._system import files, owner

_BEAT = 1.0
SILENCE = 20.0  # without a touch, after which a writer on another machine counts as dead
_SETTLING = 0.25  # for another process that takes over at the same moment to have written its name


class InUse(Exception):
    """The text says by whom."""


class _Holder(NamedTuple):
    process: dict[str, Any]  # empty while the file is being written
    touched: float

    def is_local(self, path: Path) -> bool:
        """A copy of a store has a copy of its lease, which nobody holds."""
        return owner.is_here(self.process) and self.process.get("path") == os.path.realpath(path)

    def __str__(self) -> str:
        host = str(self.process.get("host", "")).partition(" ")[0]
        return f"pid {self.process['pid']} on {host}" if host else "another process"


class Lease:
    def __init__(self, store: Path, notice: Callable[[str], None]) -> None:
        """Raises InUse or OSError."""
        self._path = _path_of(store)
        self._process = owner.this_process() | {
            "path": os.path.realpath(self._path),
            "token": os.urandom(8).hex(),
        }
        self._released = threading.Event()
        self._confirmed = time.monotonic()  # when it was last seen to be ours
        try:
            self._write("x")
        except FileExistsError:
            self._take_over(notice)
        threading.Thread(target=self._touch, name="isolate-lease", daemon=True).start()

    def _write(self, mode: str) -> None:
        file = open(self._path, mode)  # noqa: SIM115
        try:
            with file:
                json.dump(self._process, file)
        except OSError:
            self._path.unlink(missing_ok=True)
            raise

    def _take_over(self, notice: Callable[[str], None]) -> None:
        holder = _holder(self._path)
        if holder and holder.is_local(self._path):
            if not owner.is_dead(holder.process, holder.touched):
                raise InUse(str(holder))
        elif holder:
            self._wait_out(holder, notice)
        if _holder(self._path) not in (holder, None):
            raise InUse("another process")
        self._write("w")
        time.sleep(_SETTLING)
        if not self.is_held():
            raise InUse("another process")

    def _wait_out(self, holder: _Holder, notice: Callable[[str], None]) -> None:
        probe = self._path.with_name(f".{self._process['token']}")
        probe.touch()  # for the file server's clock, which need not agree with ours
        silent_for = probe.stat().st_mtime - holder.touched
        probe.unlink()
        began, is_said = time.monotonic(), False
        while (waited := time.monotonic() - began) < SILENCE - max(silent_for, 0):
            if (now := _holder(self._path)) is None:
                return
            if now != holder:
                raise InUse(str(now))
            if waited > 3 * _BEAT and not is_said:
                is_said = True
                notice(
                    f"Waiting up to {SILENCE:.0f} s, to be sure that the last sweep here ({holder}) has ended."
                )
            time.sleep(0.1)

    def _touch(self) -> None:
        while not self._released.wait(_BEAT):
            with contextlib.suppress(OSError):
                if self.is_held():
                    os.utime(self._path)

    def is_held(self) -> bool:
        try:
            holder = _holder(self._path)
        except OSError as error:
            # Workers may have every descriptor for a moment, and nobody takes a lease over that soon.
            if error.errno == errno.EMFILE and time.monotonic() < self._confirmed + SILENCE / 2:
                return True
            raise
        is_held = holder is not None and holder.process == self._process
        self._confirmed = time.monotonic() if is_held else -math.inf
        return is_held

    def release(self) -> None:
        self._released.set()
        with contextlib.suppress(OSError):
            if self.is_held():
                files.when_free(self._path.unlink)


def is_in_use(store: Path) -> bool:
    """For readers, which do not wait."""
    with contextlib.suppress(OSError):
        if holder := _holder(path := _path_of(store)):
            if holder.is_local(path):
                return not owner.is_dead(holder.process, holder.touched)
            return time.time() - holder.touched < SILENCE
    return False


def was_taken_here(store: Path) -> bool:
    """Tell whether the store's writer, alive or killed, is on this machine."""
    holder = _holder(path := _path_of(store))
    return holder is not None and holder.is_local(path)


def _path_of(store: Path) -> Path:
    return store.with_name(f"{store.name}.lock")


def _holder(path: Path) -> _Holder | None:
    try:
        # Opened, since a network file system may answer a bare `stat` from its cache.
        with files.when_free(lambda: open(path, "rb")) as file:
            text, touched = file.read(), os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return None
    try:
        return _Holder(dict(json.loads(text)), touched)
    except (ValueError, TypeError):
        return _Holder({}, touched)
