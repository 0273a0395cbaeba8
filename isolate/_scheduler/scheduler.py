"""The queue of trials: events in, decisions out. There is no I/O here and no clock.

Every trial that is added ends exactly once: `ended` returns False for it, `cancel` returns True,
or it is named by an `Abandon` or by `drain`.
"""

from __future__ import annotations

from collections import OrderedDict

from .._errors import DeviceError
from .._node.protocol import GpuReading, Survey
from .._options import Options
from . import retrying
from .health import Health
from .memory_policy import MemoryPolicy
from .notices import Notices
from .placing import Placer
from .slots import Abandon, AttemptOutcome, Decision, Evict, QueuedTrial, Retire, Slot, Start

_START_FAILURES = 3  # in a row, if no worker has ever been ready
_LATE_START_FAILURES = 10
_MEASUREMENTS = 3
_RECOVERY = 0.1  # of a slot for each success: what kept a node from starting processes may have passed


class Scheduler:
    def __init__(self, options: Options, confined: bool = False) -> None:
        """`confined` says that the sweep runs inside a capped trial."""
        self._policy, self._health = MemoryPolicy(options, confined), Health()
        self._placer = Placer(self._policy, self._health)
        self._notices = Notices(self._placer)
        self._slots = self._placer.slots
        self.blocked = False  # trials are waiting for memory that someone else has
        self._fresh: OrderedDict[int, QueuedTrial] = OrderedDict()
        self._again: OrderedDict[int, QueuedTrial] = OrderedDict()
        self._idle: dict[int, Slot] = {}
        self._decisions: list[Decision] = []
        self._start_failures = 0
        self._ever_ready = False

    # Events

    def open(self, surveys: list[Survey]) -> None:
        """Raise DeviceError for a request that no amount of waiting would satisfy."""
        if (problems := [self._policy.problem(survey) for survey in surveys]) and all(problems):
            raise DeviceError(problems[0])
        self._notices.opening(surveys)

    def add(self, trial: int) -> None:
        self._fresh[trial] = QueuedTrial(trial)

    def cancel(self, trial: int) -> bool:
        """Drop a trial if it is waiting."""
        queued = self._fresh.pop(trial, None) or self._again.pop(trial, None)
        if queued and queued.avoid:
            self._settle(queued, guilty=frozenset())
        return queued is not None

    def surveyed(self, survey: Survey) -> None:
        self._health.set_aside.update(lost := [gpu.uuid for gpu in survey.gpus if gpu.lost])
        self._placer.surveyed(survey)
        for uuid in lost:
            self._notices.set_aside(uuid, "the driver reports it lost")

    def node_lost(self, node: str) -> None:
        self._placer.surveys.pop(node, None)

    def ready(self, number: int) -> None:
        self._slots[number].ready = self._ever_ready = True
        self._start_failures = 0

    def holding(self, number: int, used: int) -> None:
        """A running trial's memory, context included, has stopped growing."""
        if self._policy.auto and used > self._policy.overhead and (queued := self._slots[number].queued):
            self._policy.sizing.observe(queued.trial, used - self._policy.overhead)

    def refused(self, number: int) -> None:
        """The node did not start the slot, since its room had been taken."""
        queued = self._slots[number].queued
        assert queued
        queued.attempts -= 1
        queue = self._again if queued.attempts else self._fresh
        queue[queued.trial] = queued
        queue.move_to_end(queued.trial, last=False)
        self.released(number)

    def ended(self, number: int, outcome: AttemptOutcome, keep_slot: bool = False) -> bool:
        """Take the end of an attempt. Return whether the trial will run again."""
        slot = self._slots[number]
        queued, slot.queued = slot.queued, None
        assert queued
        if outcome.overhead:
            self._policy.measured(outcome.overhead)
        if keep_slot:
            self._idle[number] = slot
        if outcome.kind == "ok":
            self._learn(slot, queued, outcome)
        elif outcome.kind != "cancelled" and self._earns_retry(slot, queued, outcome):
            self._again[queued.trial] = queued
            return True
        if queued.avoid:
            self._settle(queued, queued.avoid.difference(slot.gpus) if outcome.kind == "ok" else frozenset())
        return False

    def released(self, number: int, stuck: bool = False) -> None:
        """The slot's processes are gone; or they never will be, and its room is lost."""
        self._idle.pop(number, None)
        self._placer.release(number, stuck)

    # Questions

    def decide(self) -> list[Decision]:
        lost = {gpu.uuid for _, gpu in self.readings() if gpu.lost}
        self._decisions = [Evict(n) for n, s in self._slots.items() if s.queued and lost.intersection(s.gpus)]
        if self._again or self._fresh:
            if self._start_failures < (_LATE_START_FAILURES if self._ever_ready else _START_FAILURES):
                self._fill()
            elif all(slot.ready for slot in self._slots.values()):  # nobody is still trying
                self._decisions.append(Abandon(self.drain()))
        waiting = bool(self._again or self._fresh)  # then idle slots suit none of them, and hold their room
        for slot in [slot for slot in self._idle.values() if waiting or self._placer.must_yield(slot)]:
            self._decisions.append(Retire(self._idle.pop(slot.number).number))
        self.blocked = waiting and not self._slots and not self.hopeless()
        if self.blocked:
            self._notices.waiting()
        return [*self._notices.take(), *self._decisions]

    def drain(self) -> list[int]:
        trials = [*self._again, *self._fresh]
        for trial in trials:
            self.cancel(trial)
        return trials

    def has_vacancy(self) -> bool:
        """Tell whether a trial added now would start, or else be the first to wait for someone else."""
        if self._again or self._fresh:
            return False
        return not self._slots or bool(self._idle) or self._placer.find(QueuedTrial(-1), set()) is not None

    def capacity(self) -> int:
        return self._placer.capacity()

    def readings(self) -> tuple[tuple[str, GpuReading], ...]:
        return tuple((node, gpu) for node, survey in self._placer.surveys.items() for gpu in survey.gpus)

    def hopeless(self) -> bool:
        """Tell whether trials are waiting although nothing is left that could ever run them."""
        return not self._slots and bool(self._again or self._fresh) and self._placer.exhausted()

    # The queue

    def _fill(self) -> None:
        reserved: set[str] = set()
        for queued in list(self._again.values()):
            if self._place(queued, reserved):
                del self._again[queued.trial]
            else:
                reserved |= self._placer.reserve(queued, reserved)
        while self._fresh and self._place(next(iter(self._fresh.values())), reserved):
            self._fresh.popitem(last=False)

    def _place(self, queued: QueuedTrial, reserved: set[str]) -> bool:
        placer = self._placer
        if slot := next((s for s in self._idle.values() if placer.suits(s, queued, reserved)), None):
            del self._idle[slot.number]
            new = False
        else:
            # With nothing running and nothing better to wait for, a doubtful GPU beats none.
            lenient = not self._slots and not placer.has_trusted_gpus(queued)
            if not (slot := placer.find(queued, reserved, lenient)):
                return False
            placer.take(slot)
            new = True
            if self._policy.auto and slot.gpus and not queued.floor:
                self._notices.chosen(slot)
        slot.queued = queued
        queued.attempts += 1
        measure = slot.share.cap is not None and self._policy.measurements < _MEASUREMENTS
        self._decisions.append(Start(slot, queued.trial, queued.attempts, queued.failures, new, measure))
        return True

    def _learn(self, slot: Slot, queued: QueuedTrial, outcome: AttemptOutcome) -> None:
        self._health.worked(slot.gpus)
        if slot.node in self._placer.ceilings:
            self._placer.ceilings[slot.node] += _RECOVERY
        if self._policy.auto and slot.gpus:
            self._policy.sizing.observe(queued.trial, outcome.peak or 0)
            self._policy.sizing.time(outcome.seconds, finished=True)

    def _earns_retry(self, slot: Slot, queued: QueuedTrial, outcome: AttemptOutcome) -> bool:
        if outcome.kind == "limit":
            self._notices.at_limit()
        if retrying.is_excused(self._placer, slot, queued, outcome):
            return True
        self._start_failures += outcome.kind in ("start_failed", "limit")
        queued.failures += 1
        return queued.failures <= self._policy.options.retries and outcome.kind != "limit"

    def _settle(self, queued: QueuedTrial, guilty: frozenset[str]) -> None:
        for uuid in self._health.settle(queued.avoid, guilty):
            self._notices.set_aside(uuid, "trials fail on it with hardware errors and succeed on other GPUs")
