"""Messages over a private socket.

The caller's end never blocks, so a worker that stops halfway through a message holds up nobody.
"""

from __future__ import annotations

import array
import os
import socket
import struct
from collections import deque
from typing import Any

from .blob import Descriptor, decode, encode
from .messages import Report, Returned, Run

_HEADER = struct.Struct("<QB")  # payload bytes, descriptors
_READ_SIZE = 1 << 16
_FD_SPACE = socket.CMSG_SPACE(64 * 4)
# A script may have set SIGPIPE back to its default, which would kill it on a dead peer.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
# These travel as numbered plain tuples: pickling a class by name costs more than the rest of the message.
_FREQUENT = (Run, Returned, Report)


class Channel:
    """One end of a socket pair. It blocks or not as the socket does."""

    def __init__(self, sock: socket.socket, *, blocking: bool) -> None:
        sock.setblocking(blocking)
        self.socket = sock
        self.ended = False
        self.unsent: deque[tuple[memoryview, list[Descriptor]]] = deque()
        self.inbox: deque[Any] = deque()
        self._buffer = bytearray()
        self._descriptors: deque[Descriptor] = deque()

    def send(self, message: Any) -> None:
        if type(message) in _FREQUENT:
            message = (_FREQUENT.index(type(message)), *message)
        data, descriptors = encode(message)
        self.unsent.append((memoryview(_HEADER.pack(len(data), len(descriptors)) + data), descriptors))
        self.flush()

    def flush(self) -> None:
        """Send what the socket will take. A dead peer is no error: its exit is reported elsewhere."""
        while self.unsent:
            data, descriptors = self.unsent[0]
            try:
                if descriptors:
                    fds = array.array("i", [descriptor.fd for descriptor in descriptors])
                    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)]
                    sent = self.socket.sendmsg([data], rights, _NO_SIGNAL)
                else:
                    sent = self.socket.send(data, _NO_SIGNAL)
            except BlockingIOError:
                return
            except ConnectionError:
                self.unsent.clear()
                return
            if sent < len(data):
                self.unsent[0] = (data[sent:], [])
            else:
                self.unsent.popleft()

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
        if not data:
            self.ended = True
            return False
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEADER.size:
            length, count = _HEADER.unpack_from(buffer)
            end = _HEADER.size + length
            if len(buffer) < end:
                break
            descriptors = [self._descriptors.popleft() for _ in range(count)] if count else ()
            message = decode(memoryview(buffer)[_HEADER.size : end], descriptors)
            self.inbox.append(_FREQUENT[message[0]]._make(message[1:]) if type(message) is tuple else message)
            del buffer[:end]
        return True

    def receive(self) -> Any:
        """Wait for the next message on a blocking end. None means that the peer is gone."""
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
