"""Getting workers spawned, where no template can fork them. Spares do their imports while trials run."""

from __future__ import annotations

import functools
import selectors
from collections.abc import Callable, Sequence

from isolate._system import processes, resources, tree
from isolate._text import GIB, duration
from isolate._workers.wire.messages import Job
from isolate._workers.wire.pipes import ParentEnd

from . import template_pool
from .learned_imports import learned_for
from .protocol import Notice
from .spawner_handle import Spare, SpawnerHandle
from .template_pool import MAX_FAILURES
from .unfit_modules import to_preload, unfit_for
from .wire import orders
from .worker_handle import WorkerHandle

_ROOM = 2 * GIB  # of RAM, below which no spare is started


class SpawnPool:
    def __init__(self, job: Job, selector: selectors.BaseSelector, emit: Callable[[Notice], None]) -> None:
        self._job, self._selector, self._emit = job, selector, emit
        self._spawners: list[SpawnerHandle] = []
        self._spares: list[Spare] = []  # oldest first
        self._failures = 0  # processes that died in a row before they had a trial
        self._clean = not job.preload

    def start(self, worker: WorkerHandle) -> None:
        wanted = set(self._modules(worker))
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
        """Another trial is coming, which will probably need workers like these."""
        for worker in workers:
            if len(self._free()) < resources.usable_cores() and resources.available_memory() > _ROOM:
                try:
                    self._spawn(worker)
                except OSError:  # the trial will meet the same limit, and say so
                    return

    def _free(self) -> list[Spare]:
        return [spare for spare in self._spares if spare.worker is None or spare.worker.finished]

    def _modules(self, worker: WorkerHandle) -> list[str]:
        return [] if self._clean else to_preload(worker.setup, worker.template_key)

    def _spawn(self, like: WorkerHandle) -> Spare:
        key = like.template_key
        spawner = next((each for each in self._spawners if each.template_key == key), None)
        if spawner is None:
            self._spawners.append(spawner := SpawnerHandle(key))
            self._watch(spawner.channel, functools.partial(self._serve_spawner, spawner))
        order = orders.Preload(self._modules(like), frozenset(), self._job.frameworks, like.visibility)
        self._spares.append(spawner.spawn(order, unfit_for(key, self._job.import_variables)))
        return self._spares[-1]

    def _watch(self, channel: ParentEnd, serve: Callable[[], None]) -> None:
        self._selector.register(channel.socket, selectors.EVENT_READ, serve)

    def _serve_spawner(self, spawner: SpawnerHandle) -> None:
        if spawner not in self._spawners:
            return
        spawner.channel.read()
        while spawner.channel.inbox:
            match spawner.channel.inbox.popleft():
                case orders.ForkReply(request, pid, error):
                    self._spawned(spawner.pending.pop(request), pid, error)
                case orders.Reaped(pid, code, stuck) if worker := spawner.workers.pop(pid, None):
                    worker.gone(code, stuck=stuck)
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
                case orders.Unfit(module, loaded):
                    spare.unfit.add(module)
                    if text := spare.unfit.notice(message):
                        self._emit(Notice(text))
                    if spare.worker:  # its framework may still be fit
                        frameworks = [name for name in self._job.frameworks if name in loaded]
                        learned_for(spare.worker.setup.imports).learn((name, True) for name in frameworks)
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
        self._failures, spare.spawner.workers[spare.pid] = 0, worker
        channel.send(orders.Streams(*streams))
        worker.forked(spare.pid)

    def _died(self, spare: Spare) -> None:
        spare.is_ready = False
        if spare.channel:
            spare.channel.expect_end()
            self._serve_spare(spare)  # for what it was importing
        if spare in self._spares:
            if spare.importing:
                spare.unfit.add(spare.importing)
            self._fail(spare.spawner, [spare])

    def _fail(self, spawner: SpawnerHandle, spares: list[Spare]) -> None:
        self._failures += any(spare.worker for spare in spares)
        if self._failures >= MAX_FAILURES and not self._clean:
            self._clean, self._failures = True, 0
            self._emit(
                Notice("Workers keep dying while they preload, so trials start as clean interpreters.")
            )
        note = f"Python could not be started for the trial.\n{spawner.last_words()}"
        for spare in spares:
            self._dismiss(spare)
        for worker in [spare.worker for spare in spares if spare.worker and not spare.worker.finished]:
            worker.gone(None, note=note) if self._failures >= MAX_FAILURES else self.start(worker)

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
        """Go on without a spawner. Nobody is left to watch its workers, so those end too."""
        self._spawners.remove(spawner)
        self._selector.unregister(spawner.channel.socket)
        spares = [spare for spare in self._spares if spare.spawner is spawner]
        pids = [*spawner.workers, *(spare.pid for spare in spares if spare.pid)]
        tree.end(lambda: tree.family([*pids, *processes.left_by_keeper(spawner.mark)]), grace=0, limit=0.5)
        for worker in spawner.workers.values():
            worker.gone(None, blameless=True)
        self._fail(spawner, spares)
        spawner.close()

    def tick(self, now: float) -> None:
        limit = template_pool.SILENCE_LIMIT
        for spare in [spare for spare in self._spares if not spare.is_ready]:
            spare.heard_at = spare.heard_at or now
            if spare in self._spares and now - spare.heard_at > limit:
                module = spare.importing
                doing = f" while importing {module}, which is now left to each trial" if module else ""
                self._emit(Notice(f"A new worker hung for {duration(limit)}{doing}."))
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
