"""Getting workers spawned, where no template can fork them.

`pool_policy` has the rules that hold for any launcher. Here every process begins as a spare:

- A spare does its imports while trials run, and is handed to a worker once both are there.
- It suits a worker that wants all that it has imported. One that an import has spoilt is replaced.
- Spares are started ahead only while there are cores and memory for them.
"""

from __future__ import annotations

import functools
import selectors
from collections.abc import Callable, Sequence

from isolate._system import processes, resources, tree
from isolate._text import GIB
from isolate._workers.wire.pipes import ParentEnd

from .pool_policy import PoolPolicy, end_orphans
from .spawner_handle import Spare, SpawnerHandle
from .wire import orders
from .worker_handle import WorkerHandle

_ROOM = 2 * GIB  # of RAM, below which no spare is started


class SpawnLauncher:
    """See `Launcher`."""

    def __init__(self, policy: PoolPolicy, selector: selectors.BaseSelector) -> None:
        self._policy = policy
        self._selector = selector
        self._spawners: list[SpawnerHandle] = []
        self._spares: list[Spare] = []  # oldest first

    def start(self, worker: WorkerHandle) -> None:
        wanted = set(self._policy.order_for(worker).modules)
        free = self._free()
        suitable = [
            spare
            for spare in free
            if spare.spawner.template_key == worker.template_key and wanted.issuperset(spare.order.modules)
        ]
        if free and not suitable:  # the trials have changed, and spares must not pile up
            self._dismiss(free[0])
        try:
            spare = suitable[0] if suitable else self._spawn(worker)
        except OSError as error:
            return worker.not_started(error)
        spare.worker = worker
        self._hand_over(spare)

    def prepare(self, workers: Sequence[WorkerHandle]) -> None:
        for worker in workers:
            if len(self._free()) < resources.usable_cores() and resources.available_memory() > _ROOM:
                try:
                    self._spawn(worker)
                except OSError:  # the trial will meet the same limit, and say so
                    return

    def _free(self) -> list[Spare]:
        return [spare for spare in self._spares if spare.worker is None or spare.worker.finished]

    def _spawn(self, like: WorkerHandle) -> Spare:
        key = like.template_key
        spawner = next((each for each in self._spawners if each.template_key == key), None)
        if spawner is None:
            self._spawners.append(spawner := SpawnerHandle(key))
            self._watch(spawner.channel, functools.partial(self._serve_spawner, spawner))
        self._spares.append(spawner.spawn(self._policy.order_for(like)))
        return self._spares[-1]

    def _watch(self, channel: ParentEnd, serve: Callable[[], None]) -> None:
        self._selector.register(channel.socket, selectors.EVENT_READ, serve)

    def _serve_spawner(self, spawner: SpawnerHandle) -> None:
        if spawner not in self._spawners:
            return
        spawner.channel.read()
        while spawner.channel.inbox:
            match spawner.channel.inbox.popleft():
                case orders.ForkReply(ticket, pid, error):
                    self._spawned(spawner.pending.pop(ticket), pid, error)
                case orders.Reaped(pid, code, stuck) if worker := spawner.workers.pop(pid, None):
                    worker.gone(code, stuck=stuck)
                case orders.Outlived(pid, by) if worker := spawner.workers.get(pid):
                    worker.outlived(by)
                case orders.Reaped(pid):
                    for spare in [spare for spare in self._spares if spare.pid == pid]:
                        self._died(spare)
        if spawner.channel.ended:
            self._bury(spawner)

    def _spawned(self, spare: Spare, pid: int, error: OSError | None) -> None:
        if spare not in self._spares:
            return
        try:
            if error:
                raise error
            spare.pid, spare.channel = pid, ParentEnd(spare.pair, pid)
        except OSError as problem:
            self._dismiss(spare)
            return spare.worker.not_started(problem) if spare.worker else None
        self._watch(spare.channel, functools.partial(self._serve_spare, spare))
        spare.channel.send(spare.order)

    def _serve_spare(self, spare: Spare) -> None:
        if spare not in self._spares or not spare.channel or spare.channel.ended:
            return
        spare.channel.read()
        while spare.channel.inbox:
            spare.heard_at = None
            match message := spare.channel.inbox.popleft():
                case orders.Importing(module):
                    spare.importing, spare.is_ready = module, module is None
                case orders.Unfit(module):
                    key = spare.spawner.template_key
                    self._policy.unfit(key).add(module)
                    self._policy.found_unfit(key, message, [spare.worker] if spare.worker else [])
                    return self._replace(spare)
        if spare.channel.ended:  # its spawner will report the exit
            self._selector.unregister(spare.channel.socket)
        else:
            self._hand_over(spare)

    def _hand_over(self, spare: Spare) -> None:
        worker, channel = spare.worker, spare.channel
        if not (
            spare.is_ready and spare.pid and channel and not channel.ended and worker and not worker.finished
        ):
            return
        self._spares.remove(spare)
        self._selector.unregister(channel.socket)
        try:
            streams = worker.open(channel)
        except OSError as error:
            worker.not_started(error)
            return channel.close()
        self._policy.succeeded()
        spare.spawner.workers[spare.pid] = worker
        channel.send(orders.Streams(*streams))
        worker.forked(spare.pid)

    def _died(self, spare: Spare) -> None:
        spare.is_ready = False
        if spare.channel:
            spare.channel.expect_end()
            self._serve_spare(spare)  # for what it was importing
        if spare in self._spares:
            if spare.importing:
                self._policy.unfit(spare.spawner.template_key).add(spare.importing)
            self._fail(spare.spawner, [spare])

    def _fail(self, spawner: SpawnerHandle, spares: list[Spare]) -> None:
        waiting = [spare.worker for spare in spares if spare.worker]
        if waiting:
            self._policy.failed("Workers keep dying while they preload")
        last_words = spawner.last_words()
        for spare in spares:
            self._dismiss(spare)
        self._policy.start_again(self, waiting, last_words)

    def _replace(self, spare: Spare) -> None:
        self._dismiss(spare)
        if spare.worker and not spare.worker.finished:
            self.start(spare.worker)

    def _dismiss(self, spare: Spare) -> None:
        """It exits once it finds its connection closed."""
        self._spares.remove(spare)
        if spare.channel is None:
            return spare.pair.close()
        if spare.channel.socket in self._selector.get_map():
            self._selector.unregister(spare.channel.socket)
        spare.channel.close()

    def _bury(self, spawner: SpawnerHandle) -> None:
        """Go on without a spawner."""
        self._spawners.remove(spawner)
        self._selector.unregister(spawner.channel.socket)
        spares = [spare for spare in self._spares if spare.spawner is spawner]
        pids = [*spawner.workers, *(spare.pid for spare in spares if spare.pid)]
        end_orphans(lambda: [*pids, *processes.left_by_keeper(spawner.mark)], spawner.workers.values())
        self._fail(spawner, spares)
        spawner.close()

    def tick(self, now: float) -> None:
        for spare in self._spares:
            if not spare.is_ready and self._policy.has_hung(spare, now):
                self._policy.report_hang("A new worker", spare)
                processes.kill([spare.pid or spare.spawner.process.pid])
                spare.heard_at = now

    def close(self) -> None:
        ready = [spare.pid for spare in self._spares if spare.pid and spare.is_ready]
        for spare in list(self._spares):
            self._dismiss(spare)
        tree.wait(ready, limit=0.3)  # their exit hooks remove what the imports made
        while self._spawners:
            self._selector.unregister(self._spawners[-1].channel.socket)
            self._spawners.pop().close()
