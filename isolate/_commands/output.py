"""The pipes for a command's standard output and standard error.

A metric is the last one printed, so with metrics the order across the two streams matters, and plain pipes lose it.

- On Linux each pipe then holds one write at a time, and epoll lists the two in the order in which they were written.
- Elsewhere both streams go into one pipe, as they would go to one terminal.
"""

from __future__ import annotations

import contextlib
import os
import select
import selectors
import time
from typing import NamedTuple

from isolate._system import pipes
from isolate._workers.wire.blob import Descriptor

_READ = 1 << 16  # a larger buffer would be mapped anew for each read
_GATHER = (
    0.02  # seconds for which writes are collected, since passing each one on would slow a chatty program
)
_NEXT_WRITE = 0.0002  # waited for without sleeping, since waking up takes four times as long as a write


class Piece(NamedTuple):
    stream: int
    data: bytes


class Output:
    def __init__(self, owner: contextlib.ExitStack, is_ordered: bool) -> None:
        narrow = [pipes.narrow_pipe(), pipes.narrow_pipe()] if is_ordered else []
        made = list(filter(None, narrow)) or [pipes.output_pipe() for _ in range(1 if is_ordered else 2)]
        ends = [[owner.enter_context(contextlib.closing(Descriptor(end))) for end in pipe] for pipe in made]
        self.stdout, self.stderr = ends[0][1], ends[-1][1]
        self.is_merged = len(made) == 1
        self._open = {ours.fd: stream for stream, (ours, _) in enumerate(ends, 1)}
        self._order = owner.enter_context(select.epoll()) if any(narrow) else None
        if self._order:
            for fd in self._open:
                self._order.register(fd, select.EPOLLIN | select.EPOLLET)

    @property
    def is_open(self) -> bool:
        """Whether any process can still write to it."""
        return bool(self._open)

    def watch(self, selector: selectors.BaseSelector) -> None:
        for fd in [self._order.fileno()] if self._order else self._open:
            selector.register(fd, selectors.EVENT_READ, self)

    def read(self, selector: selectors.BaseSelector, fd: int) -> list[Piece]:
        """Call it when the selector finds that descriptor of ours ready."""
        pieces = self._in_order(self._order) if self._order else self._from(fd)
        if not self._order and fd not in self._open:
            selector.unregister(fd)
        return pieces

    def _from(self, fd: int) -> list[Piece]:
        if data := pipes.read_output(fd, _READ):
            return [Piece(self._open[fd], data)]
        if data is not None:
            del self._open[fd]
        return []

    def _in_order(self, order: select.epoll) -> list[Piece]:
        runs: list[tuple[int, list[bytes]]] = []
        until = time.monotonic() + _GATHER
        while self._open and time.monotonic() < until and (ready := _next_writes(order)):
            for fd, events in ready:
                # One read for each event: a second might take a write that came after the other stream's.
                pieces = self._from(fd) if fd in self._open else []
                while events & select.EPOLLHUP and fd in self._open and (more := self._from(fd)):
                    pieces += more
                for stream, data in pieces:
                    if not runs or runs[-1][0] != stream:
                        runs.append((stream, []))
                    runs[-1][1].append(data)
        return [Piece(stream, b"".join(writes)) for stream, writes in runs]


def _next_writes(order: select.epoll) -> list[tuple[int, int]]:
    until = time.monotonic() + _NEXT_WRITE
    while not (ready := order.poll(0)) and time.monotonic() < until:
        os.sched_yield()
    return ready
