"""Waits that Ctrl-C can end. Here Python does not notice it while it waits for a lock."""

from __future__ import annotations

import concurrent.futures
import math
import threading
import time
from typing import Any, TypeVar

_T = TypeVar("_T")
_PACE = 0.1


class Event(threading.Event):
    def wait(self, timeout: float | None = None) -> bool:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0 and not super().wait(min(left, _PACE)):
            pass
        return self.is_set()


class _Waiters(list[Any]):
    """`as_completed` and `wait` put themselves on a future's list, and then wait for an event."""

    def append(self, waiter: Any) -> None:
        waiter.event.__class__ = Event
        super().append(waiter)


class Future(concurrent.futures.Future[_T]):
    def __init__(self) -> None:
        super().__init__()
        self._waiters = _Waiters()
        self._over = over = Event()
        self.add_done_callback(lambda _: over.set())

    def result(self, timeout: float | None = None) -> _T:
        self._over.wait(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._over.wait(timeout)
        return super().exception(0)
