"""Being the parent of workers: collecting their exits, and ending what they leave behind.

A worker adopts its own orphans while it lives. So any child of ours that is not a worker
belongs to a worker that has died, and is ended. Only if that worker died of SIGTERM is its process
group left to the caller: it has had the signal too, and may be saving.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
from collections.abc import Iterator

from isolate._system import processes, tree
from isolate._workers.wire.channel import Channel
from isolate._workers.wire.orders import EXIT_CHILDLESS, Outlived, Reaped

_KILL_LIMIT = 10.0
_PACE = 0.1


class Reaper:
    def __init__(self, channel: Channel) -> None:
        tree.adopt_orphans()
        self.workers: set[int] = set()
        self._channel = channel
        self._stuck: set[int] = set()
        self._outlived: dict[int, frozenset[int]] = {}  # by the dead worker's pid
        self._bell, self._clapper = os.pipe()
        os.set_blocking(self._clapper, False)
        self.listen()

    @property
    def is_idle(self) -> bool:
        return not self.workers and not self._outlived

    def listen(self) -> None:
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._clapper, warn_on_full_buffer=False)

    def stand_down(self) -> None:
        """In a new worker: undo what a script would not have."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self._bell)
        os.close(self._clapper)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def wait(self, timeout: float, fd: int | None = None) -> list[int]:
        """Sleep until a signal comes or `fd` is readable."""
        timeout = min(timeout, _PACE) if self._outlived else timeout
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
                if code == -signal.SIGTERM:
                    self._outlived[pid] = frozenset()
                else:
                    self._clear_after(pid, code)
        for pid, known in list(self._outlived.items()):
            children = processes.children_now()
            group = [child for child in children(os.getpid()) if _group_of(child) == pid]
            if not (alive := frozenset(filter(processes.is_alive, group))):
                del self._outlived[pid]
                self._clear_after(pid, -signal.SIGTERM)
            elif alive != known:
                self._outlived[pid] = alive
                self._channel.send(Outlived(pid, alive))

    def _clear_after(self, pid: int, code: int) -> None:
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
        # A worker that has died and is yet to be reaped may be outlived too.
        spared = self.workers | self._outlived.keys()
        roots = [pid for pid in set(children(os.getpid())) - self.workers if _group_of(pid) not in spared]
        return [pid for pid in tree.family(roots, children) if pid not in self._stuck]

    def end_everything(self) -> None:
        self.workers.clear()
        self._outlived.clear()
        tree.abandon(self._strays, is_job_stopped=signal.SIGTERM in signal.sigpending())
        list(_exits())


def _group_of(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.getpgid(pid)
    return None


def _exits() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])
