"""SIGTERM to the caller: it dies of it as it would have, but only once its trials have saved.

It must outlive them, since it reads their output and answers their questions, and a batch system
kills what is left of a job whose first process has gone.

- A handler of the program's own runs at once. If it raises, as `sys.exit` does, the sweeps stop.
- Only the main thread can set a handler, so a sweep that another thread starts may have none.
"""

from __future__ import annotations

import _thread
import os
import signal
import threading
import time
import weakref
from typing import Any, NoReturn, Protocol

from isolate._system import processes


class Stoppable(Protocol):
    def terminate(self) -> None:
        """Begin to stop, without waiting or taking a lock."""

    def wait_until_saved(self) -> None: ...


is_dying = False
_is_saved = False
_sweeps: weakref.WeakSet[Stoppable] = weakref.WeakSet()


class _Handler:
    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, *received: Any) -> None:
        global is_dying
        sweeps = list(_sweeps)
        if callable(self.previous):
            try:
                self.previous(*received)
            except BaseException:
                for sweep in sweeps:
                    sweep.terminate()
                raise
        elif signal.getsignal(signal.SIGTERM) is not self:
            pass  # a later handler passes the signal on, which it would not have done to the default
        elif _is_saved or not (sweeps or is_dying):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
            os._exit(128 + signal.SIGTERM)  # a container's first process does not die of it
        elif not is_dying:
            is_dying = True
            for sweep in sweeps:
                sweep.terminate()
            # Not `threading`, whose locks the interrupted code may hold.
            _thread.start_new_thread(_die_after, (sweeps,))


def _die_after(sweeps: list[Stoppable]) -> None:
    global _is_saved
    try:
        for sweep in sweeps:
            sweep.wait_until_saved()
    finally:
        _is_saved = True
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)
        os._exit(128 + signal.SIGTERM)  # the main thread is deep in C code, and runs no handler


def wait_for_death() -> NoReturn:
    """Keep the program from going on with the results of a sweep that was cut short."""
    while True:
        time.sleep(0.1)


def guard(sweep: Stoppable) -> None:
    _sweeps.add(sweep)
    previous = signal.getsignal(signal.SIGTERM)
    if _is_main_thread() and previous not in (None, signal.SIG_IGN) and type(previous) is not _Handler:
        signal.signal(signal.SIGTERM, _Handler(previous))


def release(sweep: Stoppable) -> None:
    """The handler goes with the last sweep, if this is the main thread. Otherwise it stays, and changes nothing."""
    _sweeps.discard(sweep)
    if not (_sweeps or is_dying):
        _restore()


def _restore() -> None:
    if _is_main_thread() and type(handler := signal.getsignal(signal.SIGTERM)) is _Handler:
        signal.signal(signal.SIGTERM, handler.previous)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _forget_in_child() -> None:
    global is_dying
    is_dying = False
    _sweeps.clear()
    _restore()


processes.at_fork(after_in_child=_forget_in_child)
