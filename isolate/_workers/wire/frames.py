"""Messages as bytes, and what the ends of every kind of connection have in common."""

from __future__ import annotations

import contextlib
import pickle
import socket
import struct
from abc import ABC, abstractmethod
from collections import deque
from typing import Any

from .blob import Descriptor, decode, encode
from .messages import Report, Returned

_HEADER = struct.Struct("<4sQB")  # the mark, payload bytes, descriptors
_MARK = b"\xffiso"  # stray bytes would otherwise pass for a length, and be waited on for ever
# These travel as numbered tuples: pickling a class by name fails once a trial has emptied sys.modules.
_BY_NUMBER = (Returned, Report)
STRAY = "something else wrote to its connection"


def frame(message: Any) -> tuple[memoryview, list[Descriptor]]:
    if type(message) in _BY_NUMBER:
        message = (_BY_NUMBER.index(type(message)), *message)
    data, descriptors = encode(message)
    return memoryview(_HEADER.pack(_MARK, len(data), len(descriptors)) + data), descriptors


class End(ABC):
    """One end of a connection. A dead peer is no error: its exit is reported elsewhere."""

    def __init__(self) -> None:
        self.ended = False
        self.garbled = ""  # why it ended, if it was for a message that could not be read
        self.inbox: deque[Any] = deque()
        self._buffer = bytearray()

    @abstractmethod
    def send(self, message: Any) -> None: ...

    @abstractmethod
    def read(self) -> bool:
        """Read once, adding whole messages to `inbox`. Return whether any bytes came."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _next_descriptor(self) -> Descriptor: ...

    def wait_until_read(self) -> None:  # noqa: B027
        """Where that can be told."""

    def corked(self) -> contextlib.AbstractContextManager[None]:
        """Let what this thread sends wait until the block ends, where each message costs much by itself."""
        return contextlib.nullcontext()

    def receive(self) -> Any:
        """Wait for the next message on a blocking end. None means that the peer is gone."""
        while not self.inbox and not self.ended:
            self.read()
        return self.inbox.popleft() if self.inbox else None

    def discard(self) -> None:
        """Close it and drop what has been received, descriptors included."""
        self.close()
        self.inbox.clear()

    def _take(self, data: bytes) -> bool:
        """No bytes mean that the peer is gone. Return whether more may come."""
        try:
            self._buffer += data
            self._split(self._buffer)
        except (pickle.PickleError, MemoryError) as error:
            self.garbled = str(error) or "this process has no memory left for it"
            self._buffer = bytearray()
        self.ended = not data or bool(self.garbled)
        return not self.ended

    def _split(self, buffer: bytearray) -> None:
        while len(buffer) >= _HEADER.size:
            mark, length, count = _HEADER.unpack_from(buffer)
            if mark != _MARK:
                raise pickle.UnpicklingError(STRAY)
            if len(buffer) < (end := _HEADER.size + length):
                break
            try:
                descriptors = [self._next_descriptor() for _ in range(count)]
                got = decode(memoryview(buffer)[_HEADER.size : end], descriptors)
                self.inbox.append(_BY_NUMBER[got[0]](*got[1:]) if type(got) is tuple else got)
            except Exception as error:
                raise pickle.UnpicklingError(repr(error)) from None
            del buffer[:end]


class WatchedEnd(End):
    """An end that need not block. Its `socket` is readable when there is something to `read`."""

    socket: socket.socket

    def flush(self) -> bool:
        """Send what will go. Return whether some is left for when the socket is writable."""
        return False

    def expect_end(self) -> None:
        """The peer is dead. From here on `read` gives all that it had sent."""
