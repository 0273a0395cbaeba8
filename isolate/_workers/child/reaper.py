"""Being the parent of workers: collecting their exits, and ending what they leave behind.

A worker adopts its own orphans while it lives. So any child of ours that is not a worker
belongs to a worker that has died, and nobody needs to know which.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
from collections.abc import Iterator

from isolate._system import processes, tree
from isolate._workers.wire.channel import Channel
from isolate._workers.wire.orders import EXIT_CHILDLESS, Reaped

_KILL_LIMIT = 10.0


class Reaper:
    def __init__(self, channel: Channel) -> None:
        tree.adopt_orphans()
        self.workers: set[int] = set()
        self._channel = channel
        self._stuck: set[int] = set()
        self._bell, self._clapper = os.pipe()
        os.set_blocking(self._clapper, False)
        self.listen()

    def listen(self) -> None:
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._clapper, warn_on_full_buffer=False)

    def stand_down(self) -> None:
        """In a new worker: undo what a script would not have."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self._bell)
        os.close(self._clapper)

    def wait(self, timeout: float, fd: int | None = None) -> list[int]:
        """Sleep until a signal comes or `fd` is readable."""
        poller = select.poll()
        for watched in (self._bell,) if fd is None else (self._bell, fd):
            poller.register(watched, select.POLLIN)
        ready = [watched for watched, _ in poller.poll(timeout * 1000)]
        if self._bell in ready:
            os.read(self._bell, 4096)
        return ready

    def reap(self) -> None:
        for pid, code in _exits():
            if pid in self.workers:
                self.workers.remove(pid)
                survivors = []
                if self._may_have_left_children(code):
                    survivors = tree.end(self._strays, grace=0.5, limit=_KILL_LIMIT)
                    self._stuck.update(survivors)
                self._channel.send(Reaped(pid, code, bool(survivors)))

    def _may_have_left_children(self, code: int) -> bool:
        if (children := tree.own_children()) is None:
            return code != EXIT_CHILDLESS
        return bool(children - self.workers - self._stuck)

    def _strays(self) -> list[int]:
        children = processes.children_now()
        roots = set(children(os.getpid())) - self.workers
        return [pid for pid in tree.family(roots, children) if pid not in self._stuck]

    def end_everything(self) -> None:
        self.workers.clear()
        tree.end(self._strays, grace=0.5, limit=3)
        list(_exits())


def _exits() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])
