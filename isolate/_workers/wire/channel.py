"""Messages over a private socket.

The caller's end never blocks, so a worker that stops halfway through a message holds up nobody.
A signal handler may send, or raise, in the middle of a send: messages still arrive whole and in order.
"""

from __future__ import annotations

import array
import errno
import os
import socket
import threading
from collections import deque
from typing import Any

from isolate._system import pipes

from .blob import Descriptor
from .frames import WatchedEnd, frame

_READ_SIZE = 1 << 16
_MOST_FILES = 64
# A script may have set SIGPIPE back to its default, which would kill it on a dead peer.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel(WatchedEnd):
    """One end of a socket pair. It blocks or not as the socket does."""

    def __init__(self, sock: socket.socket, *, blocking: bool) -> None:
        super().__init__()
        sock.setblocking(blocking)
        self.socket = sock
        self.unsent: deque[tuple[memoryview, list[Descriptor], list[int]]] = deque()  # with the bytes sent
        self._flusher: int | None = None  # the thread that is inside `flush`
        self._descriptors: deque[Descriptor] = deque()

    def send(self, message: Any) -> None:
        self.unsent.append((*frame(message), []))
        self.flush()

    def flush(self) -> bool:
        if self._flusher:  # a signal handler has cut in; the call that it interrupted sends the rest
            return True
        try:
            self._flusher = threading.get_ident()
            while self.unsent:
                self._send_some(*self.unsent[0])
        except ConnectionError:
            self.unsent.clear()
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ETOOMANYREFS):  # both pass once the peer reads
                raise
        finally:
            self._flusher = None
        return bool(self.unsent)

    def _send_some(self, data: memoryview, descriptors: list[Descriptor], sent: list[int]) -> None:
        sent[:] = [done := sum(sent)]
        # `extend(map(...))` sends and counts in one step, so a handler that raises cannot lose the count.
        if done == len(data):
            self.unsent.popleft()
        elif descriptors and not done:
            fds = array.array("i", [descriptor.fd for descriptor in descriptors])
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)]
            sent.extend(map(self.socket.sendmsg, [[data]], [rights], [_NO_SIGNAL]))
        else:
            sent.extend(map(self.socket.send, [data[done:]], [_NO_SIGNAL]))

    def read(self) -> bool:
        try:
            data, extras, _, _ = self.socket.recvmsg(_READ_SIZE, socket.CMSG_SPACE(_MOST_FILES * 4))
        except BlockingIOError:
            return False
        except ConnectionError:
            data, extras = b"", []
        for _, _, fds in extras:
            for fd in array.array("i", fds):
                os.set_inheritable(fd, False)
                self._descriptors.append(Descriptor(fd))
        return self._take(data)

    def _next_descriptor(self) -> Descriptor:
        return self._descriptors.popleft()

    def wait_until_read(self) -> None:
        pipes.wait_until_read(self.socket.fileno(), is_socket=True)

    def receive(self) -> Any:
        if self._flusher == threading.get_ident():
            self.unsent.pop()  # the question, which cannot leave before the handler has returned
            raise RuntimeError("a signal handler cannot wait for an answer while a message is being sent")
        return super().receive()

    def close(self) -> None:
        self.socket.close()
        self.unsent.clear()

    def discard(self) -> None:
        super().discard()
        self._descriptors.clear()
