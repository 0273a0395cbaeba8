"""Keeping Ctrl-C out of the few steps that it would leave half done."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Hold back one Ctrl-C until the end of the block."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    held: list[Any] = []

    def hold(*received: Any) -> None:
        held.append(received)
        signal.signal(signal.SIGINT, previous)  # a second one goes through

    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if held:
            previous(*held[0])
