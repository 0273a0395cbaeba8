"""Pipes for a process's output, and passing open files along a `multiprocess` connection."""

from __future__ import annotations

import array
import contextlib
import fcntl
import os
import selectors
import signal
import socket
import sys
import termios
import time
from typing import Any

Selector = selectors.DefaultSelector


def output_pipe() -> tuple[int, int]:
    """A `Selector` can watch its first end."""
    read_end, write_end = os.pipe()
    os.set_blocking(read_end, False)
    return read_end, write_end


def narrow_pipe() -> tuple[int, int] | None:
    """Return a pipe that holds one write at a time, so that the next waits until it is read. Only Linux has one."""
    if sys.platform != "linux":
        return None
    try:
        read_end, write_end = os.pipe2(os.O_DIRECT | os.O_CLOEXEC)
    except OSError:  # a sandbox's kernel may lack it
        return None
    fcntl.fcntl(read_end, fcntl.F_SETPIPE_SZ, 1)
    os.set_blocking(read_end, False)
    return read_end, write_end


def read_output(fd: int, size: int) -> bytes | None:
    """Return None if nothing has come, and no bytes at the end."""
    try:
        return os.read(fd, size)
    except BlockingIOError:
        return None


def wait_until_read(fd: int, *, is_socket: bool = False) -> None:
    unread, deadline = array.array("i", [0]), time.monotonic() + 5
    request = termios.TIOCOUTQ if is_socket else termios.FIONREAD
    with contextlib.suppress(OSError):  # not every system can tell
        while not fcntl.ioctl(fd, request, unread) and unread[0] and time.monotonic() < deadline:
            time.sleep(0.001)


def survive_broken_pipes() -> None:
    """In this thread, even if the script has set SIGPIPE back to its default."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])


def connection(handle: int) -> Any:
    """Take over what `fileno()` of a connection was in another process."""
    from multiprocess.connection import Connection

    os.set_inheritable(handle, False)
    return Connection(handle)


def file_of(connection: Any) -> int:
    """Return a descriptor under which the connection can be sent."""
    return os.dup(connection.fileno())


def connection_of(fd: int) -> Any:
    """Undo `file_of`."""
    return connection(fd)


def keep_from_children(connection: Any) -> None:
    os.set_inheritable(connection.fileno(), False)


def send_file(connection: Any, fd: int, pid: int) -> None:
    with _socket_of(connection) as carrier:
        socket.send_fds(carrier, [b"!"], [fd])
        carrier.recv(1)  # macOS may lose a descriptor that is closed while on its way


def receive_file(connection: Any) -> int:
    with _socket_of(connection) as carrier:
        [fd] = socket.recv_fds(carrier, 1, 1)[1]
        carrier.send(b"!")
    os.set_inheritable(fd, False)
    return fd


def _socket_of(connection: Any) -> socket.socket:
    # The library's own `send_handle` leaves the connection non-blocking under `socket.setdefaulttimeout`.
    carrier = socket.socket(fileno=os.dup(connection.fileno()))
    carrier.setblocking(True)
    return carrier
