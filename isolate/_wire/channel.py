"""Messages over a private socket.

The caller's end never blocks, so a worker that stops halfway through a message holds up nobody.
A signal handler may send, or raise, in the middle of a send: messages still arrive whole and in order.
"""

from __future__ import annotations

import array
import errno
import os
import pickle
import socket
import struct
import threading
from collections import deque
from typing import Any

from .blob import Descriptor, decode, encode
from .messages import Report, Returned

_HEADER = struct.Struct("<4sQB")  # the mark, payload bytes, descriptors
_MARK = b"\xffiso"  # stray bytes would otherwise pass for a length, and be waited on for ever
_READ_SIZE = 1 << 16
_FD_SPACE = socket.CMSG_SPACE(64 * 4)
# A script may have set SIGPIPE back to its default, which would kill it on a dead peer.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
# These travel as numbered tuples: pickling a class by name fails once a trial has emptied sys.modules.
_BY_NUMBER = (Returned, Report)


class Channel:
    """One end of a socket pair. It blocks or not as the socket does."""

    def __init__(self, sock: socket.socket, *, blocking: bool) -> None:
        sock.setblocking(blocking)
        self.socket = sock
        self.ended = False
        self.garbled = ""  # why it ended, if it was for a message that could not be read
        self.unsent: deque[tuple[memoryview, list[Descriptor], list[int]]] = deque()  # with the bytes sent
        self.inbox: deque[Any] = deque()
        self._buffer = bytearray()
        self._flusher: int | None = None  # the thread that is inside `flush`
        self._descriptors: deque[Descriptor] = deque()

    def send(self, message: Any) -> None:
        if type(message) in _BY_NUMBER:
            message = (_BY_NUMBER.index(type(message)), *message)
        data, descriptors = encode(message)
        self.unsent.append(
            (memoryview(_HEADER.pack(_MARK, len(data), len(descriptors)) + data), descriptors, [])
        )
        self.flush()

    def flush(self) -> None:
        """Send what the socket will take. A dead peer is no error: its exit is reported elsewhere."""
        if self._flusher:  # a signal handler has cut in; the call that it interrupted sends the rest
            return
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
        """Read once, adding whole messages to `inbox`. Return whether any bytes came."""
        try:
            data, extras, _, _ = self.socket.recvmsg(_READ_SIZE, _FD_SPACE)
        except BlockingIOError:
            return False
        except ConnectionError:
            data, extras = b"", []
        for _, _, fds in extras:
            for fd in array.array("i", fds):
                os.set_inheritable(fd, False)
                self._descriptors.append(Descriptor(fd))
        try:
            self._take(data)
        except (pickle.PickleError, MemoryError) as error:
            self.garbled = str(error) or "this process has no memory left for it"
            self._buffer = bytearray()
        self.ended = not data or bool(self.garbled)
        return not self.ended

    def _take(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEADER.size:
            mark, length, count = _HEADER.unpack_from(buffer)
            if mark != _MARK:
                raise pickle.UnpicklingError("something else wrote to its socket")
            if len(buffer) < (end := _HEADER.size + length):
                break
            try:
                descriptors = [self._descriptors.popleft() for _ in range(count)]
                got = decode(memoryview(buffer)[_HEADER.size : end], descriptors)
                self.inbox.append(_BY_NUMBER[got[0]](*got[1:]) if type(got) is tuple else got)
            except Exception as error:
                raise pickle.UnpicklingError(repr(error)) from None
            del buffer[:end]

    def receive(self) -> Any:
        """Wait for the next message on a blocking end. None means that the peer is gone."""
        if self._flusher == threading.get_ident():
            self.unsent.pop()  # the question, which cannot leave before the handler has returned
            raise RuntimeError("a signal handler cannot wait for an answer while a message is being sent")
        while not self.inbox and not self.ended:
            self.read()
        return self.inbox.popleft() if self.inbox else None

    def close(self) -> None:
        self.socket.close()
        self.unsent.clear()

    def discard(self) -> None:
        """Close the socket and drop what has been received, descriptors included."""
        self.close()
        self.inbox.clear()
        self._descriptors.clear()
