"""Starting CUDA in the next worker while the last trial still runs.

- Such a worker has a booking for its context and no trial, until `offer` and `started` hand it to one.
- There is at most one on a GPU, so whichever trial starts there next either takes it over or has it ended.
- One is started only for a function whose trials have shown that they bear it (`child/early_context.py`).
- The engine does not know of them. It says that a trial will follow, and hears `Squeezed` if a context
  is booked within a running trial's memory.
"""

from __future__ import annotations

import itertools
import selectors
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from isolate._gpu.gpus import Gpus

from .pool_policy import Launcher
from .protocol import Event, Exited, Forked, GpuReading, Placement, Said, Squeezed, Survey
from .template_handle import TemplateKey
from .wire import messages
from .worker_handle import WorkerHandle

_LONGEST = 30.0  # seconds; CUDA's start is lost in a trial that takes longer
_UNCLAIMED = 2.0  # then no trial is coming, and others may want the memory
_SQUEEZE = "the next trial's CUDA context, opened ahead to save time, held some"


@dataclass
class _Known:
    """What the trials of one function have shown."""

    suits: bool | None = None  # False is for good
    seconds: float = 0.0
    held: int = 0  # the most on one GPU, without the context


@dataclass
class _Running:
    placement: Placement
    template_key: TemplateKey
    since: float | None = None  # it is ready
    may_be_followed: bool = False  # a trial is coming, and no next worker has been tried for it


@dataclass
class _Next:
    worker: WorkerHandle
    placement: Placement  # that of the trial before it
    needed_at: float


class NextWorkers:
    def __init__(
        self,
        gpus: Gpus,
        launcher: Launcher,
        selector: selectors.BaseSelector,
        new_setups: Callable[[Placement], list[messages.Setup]],
        emit: Callable[[Event], None],
    ) -> None:
        self._gpus, self._launcher, self._selector = gpus, launcher, selector
        self._new_setups, self._emit = new_setups, emit
        self._known: defaultdict[str, _Known] = defaultdict(_Known)
        self._running: dict[int, _Running] = {}
        self._next: dict[int, _Next] = {}  # by booking; their numbers are negative, and so no slot's
        self._numbers = itertools.count(-1, -1)
        self._readings: dict[str, GpuReading] = {}

    def workers(self) -> list[WorkerHandle]:
        return [each.worker for each in self._next.values()]

    def offer(self, placement: Placement, key: TemplateKey, now: float) -> WorkerHandle | None:
        """Return the worker that this trial can have, and end any other that is in its way."""
        for each in self._on(placement.gpus):
            before, worker = each.placement, each.worker
            alike = (
                before.gpus == placement.gpus
                and before.imports == placement.imports
                and worker.template_key == key
            )
            wanted = not placement.ranks and self._known[before.imports.key].suits
            if alike and wanted and worker.asked_at is None:
                return worker
            worker.ask_to_end(_childless, now)
        return None

    def started(self, placement: Placement, key: TemplateKey, taken: WorkerHandle | None) -> None:
        if taken:
            del self._next[taken.slot]
        # A command's GPU is used by a child of its worker.
        if placement.gpus and not placement.ranks and placement.imports.commands is None:
            self._running[placement.slot] = _Running(placement, key)
        if self._on(placement.gpus):  # one that is still on its way out
            self._emit(Squeezed(placement.slot, _SQUEEZE))

    def allow(self, slot: int) -> None:
        if running := self._running.get(slot):
            running.may_be_followed = True

    def saw(self, event: Event, now: float) -> None:
        match event:
            case Survey(gpus=gpus):
                self._readings = {gpu.uuid: gpu for gpu in gpus}
                for each in self._running.values():
                    self._measure(each.placement)
            case Exited(slot):
                self._running.pop(slot, None)
            case Said(slot, _, message) if running := self._running.get(slot):
                self._hear(running, message, now)

    def tick(self, now: float) -> None:
        for each in list(self._next.values()):
            gpus = each.placement.gpus
            if any(running.placement.gpus == gpus for running in self._running.values()):
                each.needed_at = now
            in_the_way = any(self._readings[uuid].wanted or self._readings[uuid].lost for uuid in gpus)
            if (
                in_the_way
                or now - each.needed_at > _UNCLAIMED
                or not self._known[each.placement.imports.key].suits
            ):
                each.worker.ask_to_end(_childless, now)
        for running in self._running.values():
            if running.since is not None and running.may_be_followed and self._is_worth_it(running.placement):
                running.may_be_followed = False
                self._start(running.placement, running.template_key, now)

    def close(self, now: float) -> None:
        self._running.clear()
        for worker in self.workers():
            worker.ask_to_end(_childless, now)

    def _hear(self, running: _Running, message: object, now: float) -> None:
        known = self._known[running.placement.imports.key]
        match message:
            case messages.Ready():
                running.since = now
            case messages.Stale():
                known.suits = False
            case messages.Returned(error=None, peak=peak, suits_early_context=suits) if (
                running.since is not None
            ):
                known.suits = suits and known.suits is not False
                known.seconds, known.held = now - running.since, max(known.held, peak or 0)
                running.since = None

    def _measure(self, placement: Placement) -> None:
        """A framework may take far more of a whole GPU than it uses, so go by the driver's figure too."""
        known, contexts = self._known[placement.imports.key], 1 + len(self._on(placement.gpus))
        for gpu in (self._readings[uuid] for uuid in placement.gpus if placement.is_whole):
            known.held = max(known.held, gpu.used - gpu.foreign - contexts * gpu.context)

    def _is_worth_it(self, placement: Placement) -> bool:
        known = self._known[placement.imports.key]
        if not (known.suits and known.seconds <= _LONGEST) or self._on(placement.gpus):
            return False
        return not any(
            self._readings[uuid].exclusive or self._readings[uuid].wanted for uuid in placement.gpus
        )

    def _start(self, placement: Placement, key: TemplateKey, now: float) -> None:
        number, first = next(self._numbers), placement.gpus[:1]
        context = placement.booking - placement.cap if placement.cap else self._readings[first[0]].context
        if placement.is_whole:
            if 1.1 * self._known[placement.imports.key].held + 2 * context > placement.booking:
                return
            self._gpus.book_within(number, first, context)
            self._emit(Squeezed(placement.slot, _SQUEEZE))
        elif not self._gpus.book(number, first, context, solo=False, capped=True):
            return
        setup = self._new_setups(placement)[0]  # not the running trial's, whose files its end would remove
        opening = messages.OpenContext(setup.pinned)
        worker = WorkerHandle(number, setup, [opening], key, self._selector, self._on_own_event)
        self._launcher.start(worker)
        if not worker.finished:
            self._next[number] = _Next(worker, placement, now)

    def _on_own_event(self, event: Event) -> None:
        if type(event) is Forked:
            self._gpus.attach(event.slot, event.pid)
        elif type(event) is Exited:
            self._next.pop(event.slot, None)
            if not event.stuck:
                self._gpus.release(event.slot)

    def _on(self, gpus: tuple[str, ...]) -> list[_Next]:
        return [each for each in self._next.values() if not set(gpus).isdisjoint(each.placement.gpus)]


def _childless(pid: int) -> list[int]:
    return []
