"""Events on their way from the supervisor's thread to whoever started the sweep."""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import Any

from .events import Printed

_BACKLOG = 8 << 20
_AWAY = 1.0


class Mailbox:
    """Holds every event but output, of which it holds a bounded amount."""

    def __init__(self) -> None:
        self.events: deque[Any] = deque()
        self.dropped = 0
        self._posted = self._taken = 0  # bytes of output; each is written by one thread only
        self._taken_at = time.monotonic()
        self._arrived = threading.Event()

    def post_output(self, event: Printed) -> None:
        # A reader that is only slow slows the trial, as a terminal would. One that is away must not stop it.
        while self._posted - self._taken > _BACKLOG:
            if time.monotonic() - self._taken_at > _AWAY:
                self.dropped += len(event.data)
                return
            self.ring()
            time.sleep(0.002)
        self._posted += len(event.data) + 200
        self.events.append(event)

    def ring(self) -> None:
        if not self._arrived.is_set():
            self._arrived.set()

    def wait(self, timeout: float) -> None:
        if not self.events:
            self._arrived.wait(timeout)
        self._arrived.clear()

    def done_with_first(self) -> None:
        event = self.events.popleft()
        if type(event) is Printed:
            self._taken += len(event.data) + 200
            self._taken_at = time.monotonic()
