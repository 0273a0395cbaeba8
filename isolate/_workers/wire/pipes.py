"""Messages over `multiprocess` pipes, between a process and one that it has had started.

Only our own bytes travel: dill, with which `multiprocess` would pickle, loses Enums and empties open files.
Each direction has a pipe of its own, so that no two threads ever share one.
"""

from __future__ import annotations

import _thread
import contextlib
import errno
import queue
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from isolate._system import pipes, processes

from .blob import Descriptor
from .frames import STRAY, End, WatchedEnd, frame

_had_dill = "dill" in sys.modules
import multiprocess  # noqa: E402

if not _had_dill:  # its import changes how `pickle`, and so joblib, treats the user's objects
    sys.modules["dill"].extend(False)

__all__ = ["ChildEnd", "Pair", "ParentEnd", "connect", "multiprocess", "start"]

_CHUNK = 1 << 18  # any longer length is stray bytes, which would be waited on for ever
_AHEAD = 64  # chunks; then a chatty child waits for its parent
_LAST_WORDS = 1.0  # seconds for the reader to pass on what a dead peer had sent


class Pair(NamedTuple):
    """One process's connections."""

    inbound: Any
    outbound: Any

    def close(self) -> None:
        self.inbound.close()
        self.outbound.close()


def connect() -> tuple[Pair, Pair]:
    down, up = multiprocess.Pipe(), multiprocess.Pipe()
    return Pair(up[0], down[0]), Pair(down[1], up[1])


def start(
    command: Callable[[list[int]], list[str]], env: Mapping[str, str], **options: Any
) -> tuple[subprocess.Popen[bytes], ParentEnd]:
    """Start an interpreter, whose `command` passes the given numbers on to `ChildEnd.inherited`."""
    ours, theirs = connect()
    with contextlib.closing(theirs):
        handles = [connection.fileno() for connection in theirs]
        process = processes.start(command(handles), env, handles, **options)
    return process, ParentEnd(ours, process.pid)


def _send_chunks(connection: Any, data: memoryview) -> None:
    for at in range(0, len(data), _CHUNK):
        connection.send_bytes(data[at : at + _CHUNK])


class ParentEnd(WatchedEnd):
    """It never blocks: a thread for each pipe does that."""

    def __init__(self, pair: Pair, pid: int) -> None:
        super().__init__()
        self.socket, self._clapper = socket.socketpair()
        for end in (self.socket, self._clapper):
            end.setblocking(False)
        self._patience = 0.0
        self._is_closed = False
        self._chunks: queue.Queue[bytes | None] = queue.Queue(_AHEAD)  # None: stray bytes
        self._unsent: queue.SimpleQueue[tuple[memoryview, list[Descriptor]] | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._read_all, args=(pair.inbound,), name="isolate-reader", daemon=True),
            threading.Thread(
                target=self._write_all, args=(pair.outbound, pid), name="isolate-writer", daemon=True
            ),
        ]
        try:
            for thread in self._threads:
                thread.start()
        except RuntimeError as error:
            self.close()
            raise BlockingIOError(errno.EAGAIN, str(error)) from None

    def send(self, message: Any) -> None:
        self._unsent.put(frame(message))

    def read(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            self.socket.recv(4096)
        has_come = False
        for _ in range(_AHEAD):  # what is queued after these has rung again
            try:
                chunk = self._chunks.get(timeout=0 if self.ended else self._patience)
            except queue.Empty:
                break
            self.garbled = STRAY if chunk is None else self.garbled
            if not (has_come := self._take(chunk or b"")):
                break
        return has_come

    def expect_end(self) -> None:
        self._patience = _LAST_WORDS

    def close(self) -> None:
        """The child reads what has been sent, and then finds its parent gone."""
        self._is_closed = True
        self._unsent.put(None)
        with contextlib.suppress(queue.Empty):
            while True:
                self._chunks.get_nowait()
        for thread in self._threads if self.ended else ():
            thread.join(0.05)
        self.socket.close()

    def _next_descriptor(self) -> Descriptor:
        raise ValueError("a child sends no files")

    def _read_all(self, connection: Any) -> None:
        pipes.survive_broken_pipes()
        with connection, self._clapper:
            chunk: bytes | None = b"!"
            while chunk and not self._is_closed:
                try:
                    chunk = connection.recv_bytes(_CHUNK)
                except (EOFError, OSError) as error:
                    chunk = None if str(error) == "bad message length" else b""
                self._chunks.put(chunk)
                with contextlib.suppress(OSError):  # full means that it is ringing already
                    self._clapper.send(b"!")

    def _write_all(self, connection: Any, pid: int) -> None:
        pipes.survive_broken_pipes()
        with connection, contextlib.suppress(OSError):
            while self._write_next(connection, pid):
                pass

    def _write_next(self, connection: Any, pid: int) -> bool:
        """A call of its own, so that its files are let go before the next is waited for."""
        if (message := self._unsent.get()) is None:
            return False
        _send_chunks(connection, message[0])
        for descriptor in message[1]:
            pipes.send_file(connection, descriptor.fd, pid)
        return True


class ChildEnd(End):
    """It blocks."""

    def __init__(self, pair: Pair) -> None:
        super().__init__()
        self.pair = pair
        for connection in pair:
            pipes.keep_from_children(connection)
        self._unsent: deque[memoryview] = deque()
        self._sending = _thread.allocate_lock()
        self._corked_by: int | None = None

    @classmethod
    def inherited(cls, *handles: int) -> ChildEnd:
        return cls(Pair(*map(pipes.connection, handles)))

    def send(self, message: Any) -> None:
        self._unsent.append(frame(message)[0])
        if self._corked_by != _thread.get_ident():
            self._send_all()

    @contextlib.contextmanager
    def corked(self) -> Iterator[None]:
        self._corked_by = _thread.get_ident()
        try:
            yield
        finally:
            self._corked_by = None
            self._send_all()

    def _send_all(self) -> None:
        # Signal handlers run in the main thread, where they may send or raise halfway through a message.
        if not self._unsent and not self._sending.locked():
            return
        (sent := _thread.allocate_lock()).acquire()
        try:
            _thread.start_new_thread(self._flush, (sent,))
        except RuntimeError:  # the interpreter is shutting down
            self._flush(sent)
        sent.acquire()

    def _flush(self, sent: _thread.LockType) -> None:
        try:
            with self._sending, contextlib.suppress(OSError):
                frames = [self._unsent.popleft() for _ in range(len(self._unsent))]
                _send_chunks(
                    self.pair.outbound, frames[0] if len(frames) == 1 else memoryview(b"".join(frames))
                )
        finally:
            sent.release()

    def read(self) -> bool:
        self._send_all()  # the question may be among those that wait
        try:
            return self._take(self.pair.inbound.recv_bytes())
        except (EOFError, OSError):
            return self._take(b"")

    def close(self) -> None:
        self.pair.close()

    def _next_descriptor(self) -> Descriptor:
        return Descriptor(pipes.receive_file(self.pair.inbound))
