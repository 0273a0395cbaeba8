"""Pipes for a process's output, and passing open files along a `multiprocess` connection."""

from __future__ import annotations

import _winapi
import contextlib
import msvcrt
import os
import select
import selectors
import sys
import time
from typing import Any

assert sys.platform == "win32"

_BUFFER = 1 << 20
_PACE = 0.02


class Selector(selectors.SelectSelector):
    """Windows can wait on sockets alone, so pipes, which are registered by number, are looked at in between."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        keys = list(self.get_map().values())
        sockets = {key.fd: key for key in keys if not isinstance(key.fileobj, int)}
        pipes = [key for key in keys if key.fd not in sockets]
        ready = [key for key in pipes if _unread(key.fd) != 0]
        wait = 0 if ready else _PACE if timeout is None else max(0, min(timeout, _PACE))
        if sockets:
            ready += [sockets[fd] for fd in select.select(sockets, [], [], wait)[0]]
        else:
            time.sleep(wait)
        return [(key, selectors.EVENT_READ) for key in ready]


def _unread(fd: int) -> int | None:
    try:
        return int(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(fd))[0])
    except BrokenPipeError:
        return None


def output_pipe() -> tuple[int, int]:
    """A `Selector` can watch its first end."""
    read_end, write_end = (
        msvcrt.open_osfhandle(h, os.O_NOINHERIT) for h in _winapi.CreatePipe(None, _BUFFER)
    )
    return read_end, write_end


def narrow_pipe() -> tuple[int, int] | None:
    """Windows cannot tell which of two pipes was written first."""
    return None


def read_output(fd: int, size: int) -> bytes | None:
    """Return None if nothing has come, and no bytes at the end."""
    if (unread := _unread(fd)) is None:
        return b""
    return os.read(fd, min(size, unread)) if unread else None


def wait_until_read(fd: int, *, is_socket: bool = False) -> None:
    with contextlib.suppress(OSError):
        os.fsync(fd)  # which is what it means for a pipe


def survive_broken_pipes() -> None:
    """They are plain errors here."""


def connection(handle: int) -> Any:
    """Take over what `fileno()` of a connection was in another process."""
    from multiprocess.connection import PipeConnection

    os.set_handle_inheritable(handle, False)
    return PipeConnection(handle)


def file_of(connection: Any) -> int:
    """Return a descriptor under which the connection can be sent."""
    from multiprocess.reduction import duplicate

    return msvcrt.open_osfhandle(duplicate(connection.fileno()), os.O_NOINHERIT)


def connection_of(fd: int) -> Any:
    """Undo `file_of`."""
    from multiprocess.reduction import duplicate

    handle = duplicate(msvcrt.get_osfhandle(fd))
    os.close(fd)
    return connection(handle)


def keep_from_children(connection: Any) -> None:
    os.set_handle_inheritable(connection.fileno(), False)


def send_file(connection: Any, fd: int, pid: int) -> None:
    # The library's own `send_handle` gives a handle that can only be written to.
    from multiprocess.reduction import duplicate

    process = _winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, pid)
    try:
        connection.send_bytes(b"%d" % duplicate(msvcrt.get_osfhandle(fd), process))
    finally:
        _winapi.CloseHandle(process)


def receive_file(connection: Any) -> int:
    return msvcrt.open_osfhandle(int(connection.recv_bytes()), os.O_NOINHERIT)
