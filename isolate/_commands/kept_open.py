"""Keeping isolate's own descriptors open in a script that closes all that it has not opened, as daemons do."""

from __future__ import annotations

import errno
import os
from collections.abc import Collection


def keep_open(descriptors: Collection[int]) -> None:
    """If one were closed, its number would go to the script's next file, and our messages with it."""
    close, closerange, pid = os.close, os.closerange, os.getpid()

    def ours() -> list[int]:
        return sorted(descriptors) if os.getpid() == pid else []

    def close_other(fd: int) -> None:
        if fd in ours():
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))  # as from a shell, where it is not open
        close(fd)

    def close_others(low: int, high: int, /) -> None:
        for fd in ours():
            if low <= fd < high:
                closerange(low, fd)
                low = fd + 1
        closerange(low, high)

    os.close, os.closerange = close_other, close_others
