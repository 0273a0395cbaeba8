"""Events on their way from the supervisor's thread to whoever started the sweep."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from typing import Any

from .events import Printed, Shown

_AHEAD = 256 << 10  # of a reader that is reading; small, since Ctrl-C waits for it to be shown
_BACKLOG = 8 << 20  # kept for a reader that is away
_AWAY = 1.0


class Mailbox:
    """Holds every event but output, of which it holds a bounded amount."""

    def __init__(self) -> None:
        self.events: deque[Any] = deque()
        self.dropped = 0
        self._posted = self._taken = 0  # bytes of output; each is written by one thread only
        self._taken_at = time.monotonic()
        # A bare lock, open while ringing: Ctrl-C inside an Event's methods can leave it locked for good.
        self._bell = threading.Lock()
        self._bell.acquire()

    def post_output(self, event: Printed | Shown) -> None:
        # A reader that is only slow slows the trial, as a terminal would. One that is away must not stop it.
        while (backlog := self._posted - self._taken) > _AHEAD:
            if time.monotonic() - self._taken_at > _AWAY:
                if backlog <= _BACKLOG:
                    break
                self.dropped += _weight(event)
                return
            self.ring()
            time.sleep(0.002)
        self._posted += _weight(event) + 200
        self.events.append(event)

    def ring(self) -> None:
        if self._bell.locked():
            with contextlib.suppress(RuntimeError):  # another thread rang first
                self._bell.release()

    def wait(self, timeout: float) -> None:
        self._bell.acquire(timeout=0 if self.events else max(timeout, 0))

    def done_with_first(self) -> None:
        event = self.events.popleft()
        if type(event) is Printed or type(event) is Shown:
            self._taken += _weight(event) + 200
            self._taken_at = time.monotonic()


def _weight(event: Printed | Shown) -> int:
    return len(event.data) if isinstance(event, Printed) else int(event.bundle["size"])
