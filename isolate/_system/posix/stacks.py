"""Getting a process to write the stacks of its threads to a file, by a signal."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import threading
from collections.abc import Callable, Iterator

from . import processes

DELAY = 0.25  # for the signal to arrive and the handler to write
# Not SIGUSR1, which Slurm and Lightning use for checkpoints.
_SIGNAL: int = getattr(signal, "SIGRTMIN", signal.SIGUSR2 - 7) + 7


def serve(fd: int) -> None:
    faulthandler.enable(fd)
    faulthandler.register(_SIGNAL, fd)  # runs in C, so it works while the GIL is held


def request(pid: int) -> bool:
    """Return False if it cannot answer: it is still starting, or has called exec. The signal would kill it."""
    if answers := _catches(pid):
        processes.send([pid], _SIGNAL)
    return answers


def read(fd: int, offset: int) -> tuple[bytes, int]:
    """Return the stacks that are new, and the offset for the next call."""
    data = os.pread(fd, 1 << 18, offset)
    return data, offset + len(data)


@contextlib.contextmanager
def standing_in(fd: int, answer: Callable[[], None], asked: list[int]) -> Iterator[None]:
    """Answer requests for a child, and outlive it when both are asked to end. `asked` gains that signal."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    faulthandler.unregister(_SIGNAL)
    signal.signal(_SIGNAL, lambda *_: answer())
    on_terminate = signal.signal(signal.SIGTERM, lambda number, _: asked.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
        faulthandler.register(_SIGNAL, fd)
        if asked:
            signal.raise_signal(signal.SIGTERM)


def _catches(pid: int) -> bool:
    """Assume so where that cannot be seen."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as file:
        for line in file:
            if line.startswith(b"SigCgt:"):
                return bool(int(line.split()[1], 16) >> (_SIGNAL - 1) & 1)
    return True
