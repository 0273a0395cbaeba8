"""Getting a process to write the stacks of its threads to a file, with no signal to ask by.

A thread answers requests. It cannot while C code holds the GIL, so it also keeps putting off a timer
of faulthandler's, which then fires. A NUL byte in the file voids what came before it.
"""

from __future__ import annotations

import _thread
import _winapi
import atexit
import contextlib
import faulthandler
import os
import re
import sys
from collections.abc import Callable, Iterator

from .files import read_at
from .kernel import call

assert sys.platform == "win32"

_PACE_MS = 250
_HELD = 1.0  # seconds without the GIL, after which the timer fires
DELAY = _HELD + 0.3
_MOST = 1 << 18
_EVENT_MODIFY_STATE = 2
_TIMER = re.compile(rb"Timeout \(.*\)!\r?\n")
_OWN_THREAD = re.compile(rb"(?:Current t|T)hread .*\n(?:  File .*\n)*  File .* in _answer_requests\r?\n\s*")
_stand_ins: list[Callable[[], None]] = []


def serve(fd: int) -> None:
    faulthandler.enable(fd)
    event, may_run = call("CreateEventW", None, 0, 0, _name(os.getpid())), _thread.allocate_lock()
    _thread.start_new_thread(_answer_requests, (fd, event, may_run))  # not one that `threading` would list
    atexit.register(_stop, may_run)


def _stop(may_run: _thread.LockType) -> None:
    """The timer must not read threads that the interpreter's shutdown is freeing."""
    may_run.acquire()
    faulthandler.cancel_dump_traceback_later()


def _answer_requests(fd: int, event: int, may_run: _thread.LockType) -> None:
    asked, size = False, 0
    with contextlib.suppress(OSError):  # the trial has closed the file
        while True:
            with may_run:
                faulthandler.dump_traceback_later(_HELD, file=fd)
                if asked or read_at(fd, 7, size) == b"Timeout":
                    os.write(fd, b"\0")
                if asked:
                    _stand_ins[-1]() if _stand_ins else faulthandler.dump_traceback(fd)
                size = os.fstat(fd).st_size
            asked = _winapi.WaitForSingleObject(event, _PACE_MS) == _winapi.WAIT_OBJECT_0


def request(pid: int) -> bool:
    """Return False if it cannot answer."""
    try:
        event = call("OpenEventW", _EVENT_MODIFY_STATE, 0, _name(pid))
    except OSError:
        return False
    call("SetEvent", event)
    _winapi.CloseHandle(event)
    return True


def read(fd: int, offset: int) -> tuple[bytes, int]:
    """Return the stacks that are new or still hold, and the offset for the next call."""
    start = max(0, os.fstat(fd).st_size - _MOST)
    data = read_at(fd, _MOST, start)
    latest = data.rfind(b"\0") + 1
    timers = [match.end() for match in _TIMER.finditer(data, latest)]
    stacks = data[timers[-1] if timers else max(latest, offset - start) :]
    return _OWN_THREAD.sub(b"", stacks.replace(b"\r\n", b"\n")), start + len(data)


@contextlib.contextmanager
def standing_in(fd: int, answer: Callable[[], None], asked: list[int]) -> Iterator[None]:
    """Answer requests for a child. Nobody asks to end here."""
    _stand_ins.append(answer)
    try:
        yield
    finally:
        _stand_ins.remove(answer)


def _name(pid: int) -> str:
    return f"isolate-stacks-{pid}"
