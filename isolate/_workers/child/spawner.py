"""The keeper where nothing is forked: it spawns workers, reports their exits, and ends what they leave.

`multiprocess` gives a child its parent's variables and runs its parent's script, so the caller cannot be
that parent. This process has the trials' variables and no script. If the caller dies, it ends every tree.
"""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterable
from typing import Any, NoReturn

from isolate._system import pipes, processes, tree
from isolate._workers.wire import orders
from isolate._workers.wire.pipes import ChildEnd, Pair, multiprocess

_PACE = 0.1  # a worker's child may hold its sentinel open
_KILL_LIMIT = 10.0


def main(caller: int, *handles: int) -> NoReturn:
    channel = ChildEnd.inherited(*handles)
    processes.become_keeper()
    spawner = Spawner(channel)
    signal.signal(signal.SIGTERM, lambda *_: setattr(spawner, "is_job_stopped", True))
    try:
        # The pipe is no sure sign of life: a process that the caller forked may hold it open.
        while not channel.ended and processes.is_alive(caller):
            spawner.turn()
    finally:
        spawner.end_everything()
    os._exit(0)


class Spawner:
    def __init__(self, channel: ChildEnd) -> None:
        self.is_job_stopped = False  # it must then outlast the trials that save
        self._channel = channel
        self._outlived: dict[Any, frozenset[int]] = {}
        self._workers: dict[Any, processes.Tree] = {}
        self._leaving: set[int] = set()  # sentinels that have fired
        self._folder = os.curdir
        with contextlib.suppress(FileNotFoundError):
            self._folder = os.getcwd()
        # A new interpreter imports from its working folder first, where the user may have a `queue.py`.
        os.chdir(os.path.dirname(os.__file__))

    def turn(self) -> None:
        from multiprocess.connection import wait

        channel = self._channel
        sentinels = {worker.sentinel for worker in self._workers}
        self._leaving &= sentinels
        ready = wait(
            [channel.pair.inbound, *sentinels - self._leaving],
            _PACE / 20 if len(self._leaving) > len(self._outlived) else _PACE,
        )
        self._leaving |= sentinels.intersection(ready)
        for worker in [worker for worker in self._workers if worker.exitcode is not None]:
            self._reap(worker)
        if channel.pair.inbound in ready:
            channel.read()
        while channel.inbox:
            if type(order := channel.inbox.popleft()) is orders.Spawn:
                channel.send(self._spawn(order))
            else:
                channel.ended = True

    def _spawn(self, order: orders.Spawn) -> orders.ForkReply:
        pair = Pair(*(pipes.connection_of(descriptor.detach()) for descriptor in order.connections))
        worker = multiprocess.get_context("spawn").Process(target=_work, args=(self._folder, *pair))
        try:
            with contextlib.closing(pair), contextlib.ExitStack() as undo:
                family = undo.enter_context(contextlib.closing(processes.Tree()))
                worker.start()
                undo.callback(worker.kill)
                family.adopt(worker.pid)  # in time: it starts nothing before the caller has our reply
                undo.pop_all()
        except OSError as error:
            return orders.ForkReply(order.ticket, 0, error)
        self._workers[worker] = family
        return orders.ForkReply(order.ticket, worker.pid)

    def _reap(self, worker: Any) -> None:
        code, known = processes.exit_code(worker.exitcode), self._outlived.pop(worker, None)
        members = _members([self._workers[worker]]) if code == -signal.SIGTERM else ()
        if alive := frozenset(filter(processes.is_alive, members)):
            self._outlived[worker] = alive
            if alive != known:
                self._channel.send(orders.Outlived(worker.pid, alive))
            return
        with contextlib.closing(self._workers.pop(worker)) as family:
            survivors = tree.end(lambda: _members([family]), grace=0.5, limit=_KILL_LIMIT)
        self._channel.send(orders.Reaped(worker.pid, code, bool(survivors)))
        worker.close()

    def end_everything(self) -> None:
        tree.abandon(lambda: _members(self._workers.values()), self.is_job_stopped)


def _members(families: Iterable[processes.Tree]) -> set[int]:
    members = [pid for family in families for pid in family.members()]
    return set(tree.family(members) if members else ())


def _work(folder: str, *connections: Any) -> None:
    from . import spawned  # the keeper itself needs none of it

    spawned.main(folder, ChildEnd(Pair(*connections)))
