"""The queue of trials: events in, decisions out. There is no I/O here and no clock.

Every trial that is added ends exactly once: `ended` returns False for it, `cancel` returns True,
or it is named by an `Abandon` or by `drain`.
"""

from __future__ import annotations

from collections import OrderedDict

from .._node.protocol import Survey
from .._options import Options
from . import retrying
from .health import Health
from .memory_policy import MemoryPolicy
from .notices import Notices
from .placing import Placer
from .slots import Abandon, AttemptOutcome, Decision, Evict, Kind, QueuedTrial, Retire, Slot, Start

__all__ = ["Abandon", "AttemptOutcome", "Decision", "Evict", "Kind", "Retire", "Scheduler", "Slot", "Start"]

_START_FAILURES = 3  # in a row, if no worker has ever been ready
_LATE_START_FAILURES = 10


class Scheduler:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.policy = MemoryPolicy(options)
        self.health = Health()
        self._placer = Placer(self.policy, self.health)
        self._notices = Notices(self._placer)
        self.slots = self._placer.slots
        self.surveys = self._placer.surveys
        self.blocked = False  # trials are waiting for memory that someone else has
        self._fresh: OrderedDict[int, QueuedTrial] = OrderedDict()
        self._again: OrderedDict[int, QueuedTrial] = OrderedDict()
        self._idle: dict[int, Slot] = {}
        self._decisions: list[Decision] = []
        self._start_failures = 0
        self._ever_ready = False

    # Events

    def add(self, trial: int) -> None:
        self._fresh[trial] = QueuedTrial(trial)

    def cancel(self, trial: int) -> bool:
        """Drop a trial if it is waiting."""
        queued = self._fresh.pop(trial, None) or self._again.pop(trial, None)
        if queued and queued.avoid:
            self._settle(queued, guilty=frozenset())
        return queued is not None

    def surveyed(self, survey: Survey) -> None:
        lost = [card.uuid for card in survey.cards if card.lost and card.uuid not in self.health.set_aside]
        self.health.set_aside.update(lost)
        self._placer.surveyed(survey)
        for uuid in lost:
            self._notices.set_aside(uuid, "the driver reports it lost")
            self._decisions += [Evict(s.number) for s in self.slots.values() if uuid in s.gpus and s.queued]
        self._retire_unwelcome()

    def node_lost(self, node: str) -> None:
        self._placer.forget(node)

    def ready(self, number: int) -> None:
        self.slots[number].ready = self._ever_ready = True
        self._start_failures = 0

    def holding(self, number: int, used: int) -> None:
        """A running trial's memory, context included, has stopped growing."""
        if self.policy.auto and (queued := self.slots[number].queued):
            self.policy.sizing.observe(queued.trial, max(0, used - self.policy.overhead))

    def refused(self, number: int) -> None:
        """The node did not start the slot, since its room had been taken."""
        queued = self.slots[number].queued
        assert queued
        queued.attempts -= 1
        queue = self._again if queued.attempts else self._fresh
        queue[queued.trial] = queued
        queue.move_to_end(queued.trial, last=False)
        self.released(number)

    def ended(self, number: int, outcome: AttemptOutcome, keep_slot: bool = False) -> bool:
        """Take the end of an attempt. Return whether the trial will run again."""
        slot = self.slots[number]
        queued, slot.queued = slot.queued, None
        assert queued
        if keep_slot and self._placer.must_yield(slot):
            self._decisions.append(Retire(number))
        elif keep_slot:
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
        if self._again or self._fresh:
            if self._start_failures < (_LATE_START_FAILURES if self._ever_ready else _START_FAILURES):
                self._fill()
            elif all(slot.ready for slot in self.slots.values()):  # nobody is still trying
                self._decisions.append(Abandon(self.drain(), None))
        if waiting := bool(self._again or self._fresh):  # idle slots suit none of them, and hold their room
            self._decisions += map(Retire, self._idle)
            self._idle.clear()
        self.blocked = waiting and not self.slots and not self.hopeless()
        if self.blocked:
            self._notices.waiting()
        decisions, self._decisions = self._decisions, []
        return [
            *self._notices.take(),
            *(d for d in decisions if type(d) is not Retire or d.slot in self.slots),
        ]

    def drain(self) -> list[int]:
        trials = [*self._again, *self._fresh]
        for trial in trials:
            self.cancel(trial)
        return trials

    def has_vacancy(self) -> bool:
        """Tell whether a trial added now would start, or else be the first to wait for someone else."""
        if self._again or self._fresh:
            return False
        return not self.slots or bool(self._idle) or self._placer.find(QueuedTrial(-1), set()) is not None

    def capacity(self) -> int:
        return self._placer.capacity()

    def hopeless(self) -> bool:
        """Tell whether trials are waiting although nothing is left that could ever run them."""
        return not self.slots and bool(self._again or self._fresh) and self._placer.exhausted()

    # The queue

    def _fill(self) -> None:
        claimed: set[str] = set()
        for queued in list(self._again.values()):
            if self._place(queued, claimed):
                del self._again[queued.trial]
            else:
                claimed |= self._placer.claim(queued, claimed)
        while self._fresh and self._place(next(iter(self._fresh.values())), claimed):
            self._fresh.popitem(last=False)

    def _place(self, queued: QueuedTrial, claimed: set[str]) -> bool:
        placer = self._placer
        # The latest first: its process is the warmest.
        if slot := next((s for s in reversed(self._idle.values()) if placer.suits(s, queued, claimed)), None):
            del self._idle[slot.number]
            new = False
        else:
            # With nothing running and nothing better to wait for, a doubtful card beats none.
            lenient = not self.slots and not placer.has_trusted_cards(queued)
            if not (spot := placer.find(queued, claimed, lenient)):
                return False
            slot, new = placer.take(spot), True
            if self.policy.auto and slot.cards and not queued.floor:
                self._notices.chosen(slot)
        slot.queued = queued
        queued.attempts += 1
        self._decisions.append(Start(slot, queued.trial, queued.attempts, queued.failures, new))
        return True

    def _retire_unwelcome(self) -> None:
        for slot in [slot for slot in self._idle.values() if self._placer.must_yield(slot)]:
            del self._idle[slot.number]
            self._decisions.append(Retire(slot.number))

    def _learn(self, slot: Slot, queued: QueuedTrial, outcome: AttemptOutcome) -> None:
        if self.health.worked(slot.gpus):
            self._placer.review()
        if self.policy.auto and slot.cards:
            self.policy.sizing.observe(queued.trial, outcome.peak or 0)
            self.policy.sizing.time(outcome.seconds, finished=True)

    def _earns_retry(self, slot: Slot, queued: QueuedTrial, outcome: AttemptOutcome) -> bool:
        if retrying.is_excused(self._placer, slot, queued, outcome):
            return True
        self._start_failures += outcome.kind == "start_failed"
        queued.failures += 1
        return queued.failures <= self.options.retries

    def _settle(self, queued: QueuedTrial, guilty: frozenset[str]) -> None:
        for uuid in self.health.settle(queued.avoid, guilty):
            self._notices.set_aside(uuid, "trials fail on it with hardware errors and succeed on other GPUs")
        self._placer.review()
        self._retire_unwelcome()
