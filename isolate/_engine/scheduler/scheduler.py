"""The scheduler: events in, decisions out. There is no I/O here and no clock.

Every trial that is added ends exactly once: `ended` returns False for it, `cancel` returns True,
or it is named by an `Abandon`, a `GiveUp` or by `drain`.
"""

from __future__ import annotations

from isolate._api.options import Options, Request
from isolate._errors import DeviceError
from isolate._workers.protocol import GpuReading, Notice, Overdraft, Survey

from . import retrying
from .health import Health
from .idleness import Idleness
from .line import Line
from .memory_policy import MemoryPolicy
from .notices import Notices
from .placing import Placer
from .slots import (
    Abandon,
    AttemptOutcome,
    Decision,
    Evict,
    ExpectSuccessor,
    GiveUp,
    QueuedTrial,
    Retire,
    Slot,
    Start,
)

_START_FAILURES = 3  # in a row, if no worker has ever been ready
_LATE_START_FAILURES = 10
_STRANGER_PATIENCE = 30.0
_RECOVERY = 0.1  # of a slot for each success: what kept a node from starting processes may have passed


class Scheduler:
    def __init__(self, options: Options, confined: bool = False) -> None:
        """`confined` says that the sweep runs inside a capped trial."""
        self._policy, self._health = MemoryPolicy(options, confined), Health()
        self._placer = Placer(self._policy, self._health)
        self._notices = Notices(self._placer)
        self._slots = self._placer.slots
        self.blocked = False  # trials are waiting for memory that someone else has
        self._line = Line()
        self._idle: dict[int, Slot] = {}
        self._decisions: list[Decision] = []
        self._start_failures = 0
        self._ever_ready = False
        self._usual = self._smallest = options.request
        self._mixed = False
        self._ran_out = False  # some trial has, of GPU memory
        self._idleness = Idleness(options)

    # Events

    def open(self, surveys: list[Survey]) -> None:
        """Raise DeviceError for a request that no amount of waiting would satisfy."""
        _refuse([self._policy.problem(s, self._usual) or self._policy.count_problem(s) for s in surveys])
        self._notices.opening(surveys)

    def expect(self, request: Request) -> None:
        """Trials may come with this request too."""
        self._mixed = True
        self._smallest = max(self._smallest, request, key=self._placer.capacity)

    def add(self, trial: int, request: Request) -> None:
        self._line.add(QueuedTrial(trial, request), is_retry=False)

    def cancel(self, trial: int) -> bool:
        """Drop a trial if it is waiting."""
        if queued := self._line.remove(trial):
            self._settle(queued, succeeded_on=None)
        return queued is not None

    def surveyed(self, survey: Survey, now: float = 0.0) -> None:
        self._health.set_aside.update(lost := [gpu.uuid for gpu in survey.gpus if gpu.lost])
        self._placer.surveyed(survey, now)
        for uuid in lost:
            self._notices.set_aside(uuid, "the driver reports it lost")
        for gpu in survey.gpus:
            running = [slot for slot in self._placer.slots_on_gpu(gpu.uuid) if slot.ready and slot.queued]
            if running:
                self._idleness.observe(gpu, is_capped=running[0].share.cap is not None)
            if running and self._placer.paces[gpu.uuid].settled:
                self._explain(running[-1])

    def node_lost(self, node: str) -> None:
        self._placer.forget(node)

    def ready(self, number: int) -> None:
        self._slots[number].ready = self._ever_ready = True
        self._start_failures = 0

    def holding(self, number: int, used: int) -> None:
        """A running trial's memory, context included, has stopped growing."""
        slot = self._slots[number]
        # Before its first step a trial holds its weights at most.
        if slot.queued and slot.gpus and slot.has_trained and self._policy.chooses(slot.request):
            need = used - self._policy.overhead(slot.readings[0])
            # Unless it was asked to grow, a framework may take its whole share at once.
            cap = slot.share.cap
            if need > 0 and (slot.measuring or (cap and not 0.8 * cap <= need <= 1.2 * cap)):
                self._policy.sizing.observe(slot.queued.trial, need)

    def reported(self, number: int) -> None:
        slot = self._slots[number]
        slot.has_reported = slot.has_trained = True

    def overdrew(self, overdraft: Overdraft) -> None:
        slot = self._slots[overdraft.slot]
        if not overdraft.is_booked:
            slot.overdraft = max(slot.overdraft, overdraft.held)
            return
        if slot.queued and slot.request.memory is not None:
            self._notices.outgrown(slot.queued.trial, overdraft.held, slot.share.booking)
        self._placer.rebook(slot, overdraft.held)
        slot.has_grown = True

    def refused(self, number: int) -> None:
        """The node did not start the slot, since its room had been taken."""
        queued = self._slots[number].queued
        assert queued
        queued.attempts -= 1
        self._line.add(queued, is_retry=queued.attempts > 0, first=True)
        self.released(number)

    def ended(self, number: int, outcome: AttemptOutcome, keep_slot: bool = False) -> bool:
        """Take the end of an attempt. Return whether the trial will run again."""
        slot = self._slots[number]
        queued, slot.queued = slot.queued, None
        assert queued
        if outcome.overhead and slot.gpus:
            self._policy.measured(slot.readings[0], outcome.overhead)
        if outcome.kind == "gpu_memory":
            self._ran_out = True
        if keep_slot:
            self._idle[number] = slot
        if outcome.kind == "ok":
            self._learn(slot, queued, outcome)
        elif outcome.kind != "cancelled" and self._earns_retry(slot, queued, outcome):
            self._line.add(queued, is_retry=True)
            return True
        self._settle(queued, slot.gpus if outcome.kind == "ok" else None)
        return False

    def released(self, number: int, stuck: bool = False) -> None:
        """The slot's processes are gone; or they never will be, and its room is lost."""
        self._idle.pop(number, None)
        self._placer.release(number, stuck)

    # Questions

    def check(self, surveys: list[Survey], request: Request) -> None:
        """Raise DeviceError if the request could never be met. It changes nothing."""
        on_one_gpu = Request(request.memory)  # a node that may widen does not show all its GPUs yet
        _refuse([self._policy.problem(s, on_one_gpu if s.may_widen else request) for s in surveys])

    def decide(self, now: float = 0.0, more: bool = False) -> list[Decision]:
        """`more` says that trials are added only as room is made for them."""
        lost = {gpu.uuid for _, gpu in self.readings() if gpu.lost}
        self._decisions = [Evict(n) for n, s in self._slots.items() if s.queued and lost.intersection(s.gpus)]
        self._end_waits(now)
        if self._line:
            if self._start_failures < (_LATE_START_FAILURES if self._ever_ready else _START_FAILURES):
                self._decisions += self._line.advance(self._place, self._placer.reserve)
            elif all(slot.ready for slot in self._slots.values()):  # nobody is still trying
                self._decisions.append(Abandon(self.drain()))
        self._announce_successors(more)
        waiting = bool(self._line)  # then idle slots suit none of them, and hold their room
        self._idleness.had_to_wait |= waiting or (more and self.vacancy() is None)
        for slot in [slot for slot in self._idle.values() if waiting or self._placer.must_yield(slot)]:
            self._decisions.append(Retire(self._idle.pop(slot.number).number))
        self.blocked = waiting and not self._slots and not self.hopeless()
        if self.blocked:
            self._notices.waiting(self._line.first() if self._mixed else None)
        return [*self._notices.take(), *self._decisions]

    def drain(self) -> list[int]:
        trials = [*self._line.again, *self._line.fresh]
        for trial in trials:
            self.cancel(trial)
        return trials

    def never_started(self) -> list[int]:
        return list(self._line.fresh)

    def vacancy(self) -> frozenset[Request] | None:
        """Return None if a trial added now would only queue up; else the requests for which it would.

        Among trials of different sizes one of each waits here, since only then is room kept for it.
        """
        if self._mixed:
            return self._line.requests()
        if self._line:
            return None
        vacant = not self._slots or self._idle or self._placer.find(QueuedTrial(-1, self._usual), set())
        return frozenset() if vacant else None

    def capacity(self) -> int:
        return max(map(self._placer.capacity, {self._usual, self._smallest}))

    def surveys(self) -> list[Survey]:
        return list(self._placer.surveys.values())

    def readings(self) -> tuple[tuple[str, GpuReading], ...]:
        return tuple((node, gpu) for node, survey in self._placer.surveys.items() for gpu in survey.gpus)

    def hopeless(self) -> bool:
        """Tell whether trials are waiting although nothing is left that could ever run one of them."""
        return (
            not self._slots and bool(self._line) and all(map(self._placer.exhausted, self._line.requests()))
        )

    def is_spent(self) -> bool:
        """Tell whether no later trial could run either."""
        return all(map(self._placer.exhausted, {self._usual, self._smallest}))

    def parting(self) -> list[Notice]:
        """Return what is left to say once every trial has ended."""
        if self._idleness.is_wasteful and not self._ran_out:
            self._notices.left_idle(self._idleness)
        return self._notices.take()

    # Decisions

    def _end_waits(self, now: float) -> None:
        """Time the retries that wait for a stranger's memory."""
        for queued in list(self._line.again.values()):
            if not queued.wants or self._placer.largest(queued.request) >= queued.wants:
                queued.wanting_since = None
                continue
            if queued.wanting_since is None:
                queued.wanting_since = now
                self._notices.waiting_for_strangers(_STRANGER_PATIENCE)
            if now - queued.wanting_since > _STRANGER_PATIENCE:
                self._placer.give_up_on_strangers()
            if self._placer.largest_without_strangers(queued.request) < queued.wants:
                queued.wants, queued.failures = 0, queued.failures + 1
                if queued.failures > self._policy.options.retries:
                    self.cancel(queued.trial)
                    self._decisions.append(GiveUp(queued.trial))

    def _announce_successors(self, more: bool) -> None:
        """Announce a successor to as many running trials as there are trials to come."""
        if self._ran_out or self._policy.options.reuse:  # preparing takes memory, and is for new processes
            return
        running = [slot for slot in self._slots.values() if slot.queued]
        unclaimed = len(running) if more else len(self._line.fresh) - sum(slot.followed for slot in running)
        for slot in [slot for slot in running if not slot.followed][: max(0, unclaimed)]:
            slot.followed = True
            self._decisions.append(ExpectSuccessor(slot.number))

    def _place(self, queued: QueuedTrial, reserved: set[str]) -> Start | None:
        placer = self._placer
        if slot := next((s for s in self._idle.values() if placer.suits(s, queued, reserved)), None):
            del self._idle[slot.number]
            new = False
        else:
            # With nothing running and nothing better to wait for, a doubtful GPU beats none.
            lenient = not self._slots and not placer.has_trusted_gpus(queued)
            if not (slot := placer.find(queued, reserved, lenient)):
                return None
            placer.take(slot)
            new = True
            slot.measuring = self._policy.guessing and self._policy.chooses(slot.request) and not queued.floor
        placer.begin(slot, queued)
        if new:
            self._explain(slot)
        queued.attempts += 1
        measure = slot.share.cap is not None and not self._policy.is_measured(slot.readings[0])
        return Start(slot, queued.trial, queued.attempts, queued.failures, new, measure)

    def _explain(self, slot: Slot) -> None:
        if self._policy.chooses(slot.request) and slot.gpus and slot.queued and not slot.queued.floor:
            self._notices.chosen(slot)

    def _learn(self, slot: Slot, queued: QueuedTrial, outcome: AttemptOutcome) -> None:
        self._health.worked(slot.gpus)
        if slot.node in self._placer.ceilings:
            self._placer.ceilings[slot.node] += _RECOVERY
        if self._policy.chooses(slot.request) and slot.gpus:
            grown_to = slot.share.booking - self._policy.overhead(slot.readings[0]) if slot.has_grown else 0
            self._policy.sizing.observe(queued.trial, max(outcome.peak or 0, grown_to))
            self._policy.sizing.time(outcome.seconds, finished=True)
            for uuid in slot.gpus:
                self._placer.paces[uuid].finished()
        if outcome.peak and slot.gpus:
            self._idleness.took(
                (outcome.peak + self._policy.overhead(slot.readings[0])) / slot.readings[0].total
            )

    def _earns_retry(self, slot: Slot, queued: QueuedTrial, outcome: AttemptOutcome) -> bool:
        if outcome.kind == "limit":
            self._notices.at_limit()
        if retrying.is_excused(self._placer, slot, queued, outcome):
            return True
        self._start_failures += outcome.kind in ("start_failed", "limit")
        queued.failures += 1
        self._health.failed(slot.gpus)
        if again := queued.failures <= self._policy.options.retries and outcome.kind != "limit":
            retrying.steer_away(self._placer, slot, queued)
        return bool(again)

    def _settle(self, queued: QueuedTrial, succeeded_on: tuple[str, ...] | None) -> None:
        """Close an ended trial's cases: they count against a GPU only if it succeeded on another."""
        guilty = set() if succeeded_on is None else {*queued.avoid, *queued.doubts}.difference(succeeded_on)
        for uuid in self._health.settle(queued.avoid, guilty):
            self._notices.set_aside(uuid, "trials fail on it with hardware errors and succeed on other GPUs")
        for uuid in self._health.settle_doubts(queued.doubts, guilty):
            self._notices.resting(uuid)


def _refuse(problems: list[str]) -> None:
    """`problems` has each node's, if it has one."""
    if problems and all(problems):
        raise DeviceError(problems[0])
