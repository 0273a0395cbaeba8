"""The supervisor: one thread that carries events to the scheduler and the attempts, and does as they say.

It never runs users' code and never unpickles their values, so neither a slow callback nor Ctrl-C
can interrupt it. Other threads only post to it.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from isolate import _context
from isolate._api.options import Options, Request
from isolate._engine.scheduler.scheduler import Scheduler
from isolate._engine.scheduler.slots import Abandon, Evict, ExpectSuccessor, GiveUp, Retire, Start
from isolate._errors import TrialCancelled, TrialCrashed, TrialFailed
from isolate._system.stopwatch import Stopwatch
from isolate._workers import protocol as node
from isolate._workers.wire import messages
from isolate._workers.wire.pieces import Parcel

from . import events
from .attempt import (
    ENDED,
    STARTING,
    Attempt,
    Cue,
    Do,
    Ended,
    Holding,
    Interrupt,
    Released,
    State,
    TakingTurns,
)
from .deadlines import Deadlines, Moment
from .events import Failure, Task
from .mailbox import Mailbox
from .open_trials import OpenTrials

_TICK = 0.25
_STOPPED = Failure(TrialCancelled, "was stopped")


class Supervisor:
    def __init__(
        self, options: Options, machine: node.Node, recorder: events.Recorder | None, on_demand: bool
    ) -> None:
        self.mailbox = Mailbox()
        self.status = events.Status()
        self.is_letting_save = False  # trials have been stopped, and their questions still need answers
        self._options, self._node, self._on_demand = options, machine, on_demand
        self._scheduler = Scheduler(options, confined=_context.current().memory_limit is not None)
        self._trials = OpenTrials(self.mailbox, recorder, stream=options.output == "stream")
        self._deadlines = Deadlines(options)
        self._stopwatch = Stopwatch()
        self._inbox: deque[Callable[[], None]] = deque()
        self._attempts: dict[int, Attempt] = {}  # the latest on each slot that has processes
        self._submitted = 0
        self._offered: events.Vacancy | None = None
        self._surveys: list[node.Survey] = []  # replaced whole, so that other threads can read it
        self._closing = self._stopping = self._is_terminated = self._is_hurried = False
        self._review_at = 0.0  # any news brings it forward; output and reports are no news
        self._hopeful_at = self._stopwatch.read()
        self._thread = threading.Thread(target=self._run, name="isolate-supervisor", daemon=True)

    def open(self) -> list[node.Survey]:
        """Look at the machine and start the thread. Raises DeviceError if the request cannot fit."""
        first = self._node.open()
        surveys = [event for event in first if isinstance(event, node.Survey)]
        self._scheduler.open(surveys)
        self._route(first)
        self._review(self._now())
        self._thread.start()
        return surveys

    # For other threads

    def submit(self, tasks: Sequence[Task]) -> None:
        self._post(lambda: self._add(tasks))

    def expect(self, request: Request) -> None:
        """Announce a request other than the sweep's own. Raises DeviceError if it can never fit."""
        self._node.expect(request.width)
        self._scheduler.check(self._surveys, request)
        self._post(lambda: self._scheduler.expect(request))

    def answer(self, asked: events.Asked, data: Parcel) -> None:
        self._post(lambda: self._answer(asked, data))

    def cancel(self, trial: int) -> None:
        self._post(lambda: self._cancel(trial))

    def drop_waiting(self) -> None:
        self._post(self._drop_waiting)

    def close(self, *, stop: bool) -> None:
        """Finish once every trial has ended; with `stop`, end them now."""
        self._stopping |= stop
        self._post(lambda: setattr(self, "_closing", True))

    def terminate(self) -> None:
        """Stop, because the caller has got SIGTERM."""
        self._is_terminated = True
        self.close(stop=True)

    def hurry(self) -> None:
        """Stop, and wait for no trial to save."""
        self._is_hurried = True
        self.close(stop=True)

    def join(self, timeout: float | None = None) -> None:
        self._thread.join(timeout)

    def _post(self, order: Callable[[], None]) -> None:
        self._inbox.append(order)
        self._node.wake()

    # The loop

    def _run(self) -> None:
        bug = None
        try:
            with contextlib.closing(self._trials), contextlib.closing(self._node):
                try:
                    while not self._stopping and (not self._closing or self._trials.tasks or self._attempts):
                        self._turn()
                    self.mailbox.events.extend(() if self._stopping else self._scheduler.parting())
                    self._let_trials_save()
                finally:
                    self._wind_up()
        except BaseException as error:
            bug = error
        self.status = self.status._replace(running=(), waiting=False)
        self.mailbox.events.append(events.Closed(bug))
        self.mailbox.ring()

    def _turn(self) -> None:
        if self.mailbox.events:
            self.mailbox.ring()
        arrived = self._node.poll(max(0.0, self._review_at - self._stopwatch.read()))
        now = self._now()  # deadlines are judged at a time up to which everything has been heard
        self._route(arrived)
        self._read_inbox()
        if now.watched >= self._review_at and not self._stopping:
            self._review(now)

    def _now(self) -> Moment:
        return Moment(self._stopwatch.read(), time.time())

    def _read_inbox(self) -> None:
        while self._inbox:
            self._review_at = 0.0
            self._inbox.popleft()()

    def _is_job_stopping(self) -> bool:
        """A SIGTERM to one trial may be the first of a batch system's."""
        return self._is_terminated or any(attempt.was_told_to_stop for attempt in self._attempts.values())

    def _let_trials_save(self) -> None:
        """Stop those that are running, and go on hearing them. Closing the node would give them only a moment."""
        if self._options.stop_timeout is None and not self._is_job_stopping():
            return
        self._route(self._node.poll(0))  # results that have arrived are kept
        self.is_letting_save, is_from_outside = True, self._is_job_stopping()
        for slot, attempt in list(self._attempts.items()):
            if is_from_outside:
                self._node.send(slot, 0, messages.Stopping())
            self._tell(
                attempt, Cue.RETIRE if attempt.state is State.IDLE else Interrupt("cancelled", _STOPPED)
            )
        while self._attempts and not self._is_hurried:
            self._review_at = self._stopwatch.read() + _TICK
            self._turn()
            for attempt in list(self._attempts.values()):
                self._tell(attempt, Cue.TICK)

    def _wind_up(self) -> None:
        self._route(self._node.poll(0))  # results that have arrived are kept
        self._read_inbox()  # a task that was only just submitted must end too
        for attempt in list(self._attempts.values()):
            self._tell(attempt, Interrupt("cancelled", _STOPPED, last=True))
        for trial in list(self._trials.tasks):
            self._trials.give_up(trial, "was never started")

    def _review(self, now: Moment) -> None:
        scheduler, self._review_at = self._scheduler, now.watched + _TICK
        more = self._on_demand and not self._closing
        for decision in () if self._is_job_stopping() else scheduler.decide(now.watched, more=more):
            match decision:
                case Start():
                    self._start(decision)
                case ExpectSuccessor(slot):
                    self._node.expect_successor(slot)
                case Retire(slot):
                    self._tell(self._attempts[slot], Cue.RETIRE)
                case Evict(slot):
                    self._tell(
                        self._attempts[slot], Interrupt("blameless", Failure(TrialCrashed, "lost its GPU"))
                    )
                case GiveUp(trial):
                    self._trials.give_up(trial, "found no room")
                case Abandon(trials):
                    self._trials.abort(trials, "its workers fail to start", self._trials.failed_to_start)
                case _:
                    self.mailbox.events.append(decision)
        for attempt in list(self._attempts.values()):
            unneeded = attempt.state is State.IDLE and self._closing and not self._trials.tasks
            self._tell(attempt, Cue.RETIRE if unneeded else Cue.TICK, now)
        if not scheduler.hopeless():
            self._hopeful_at = now.watched
        elif now.watched - self._hopeful_at >= self._node.patience:
            self._drain()
        if scheduler.blocked != self.status.waiting:
            self._node.set_waiting(scheduler.blocked)
        is_offering = self._on_demand and not self._is_job_stopping()
        if is_offering and (taken := scheduler.vacancy()) is not None and len(taken) < events.LOOK_AHEAD:
            if (vacancy := events.Vacancy(self._submitted, taken)) != self._offered:
                self._offered = vacancy
                self.mailbox.events.append(vacancy)
        self._surveys = scheduler.surveys()
        running = tuple(
            events.Running(
                a.trial, a.slot.node, a.slot.gpus, a.began, a.evidence.metrics, a.state in STARTING
            )
            for a in self._attempts.values()
            if a.state not in ENDED
        )
        self._trials.tick(running)
        self.status = events.Status(running, scheduler.readings(), scheduler.capacity(), scheduler.blocked)

    def _drain(self) -> None:
        if self._scheduler.is_spent():
            return self._trials.abort(self._scheduler.drain(), "no usable device is left", None)
        for trial in self._scheduler.drain():
            self._trials.give_up(trial, "could not start: no device that it fits on is left", TrialFailed)

    # Orders

    def _add(self, tasks: Sequence[Task]) -> None:
        self._submitted += len(tasks)
        for task in tasks:
            if self._trials.admit(task):
                self._scheduler.add(task.trial, task.request)

    def _answer(self, asked: events.Asked, data: Parcel) -> None:
        if (attempt := self._attempts.get(asked.slot)) and attempt.trial == asked.trial:
            self._tell(attempt, Cue.ANSWERED)
            self._node.send(asked.slot, asked.rank, messages.Answer(data))

    def _cancel(self, trial: int) -> None:
        if self._scheduler.cancel(trial):
            self._trials.give_up(trial, "was cancelled")
        for attempt in [attempt for attempt in self._attempts.values() if attempt.trial == trial]:
            self._tell(attempt, Interrupt("cancelled", Failure(TrialCancelled, "was cancelled")))

    def _drop_waiting(self) -> None:
        for trial in self._scheduler.never_started():
            self._cancel(trial)

    def _start(self, start: Start) -> None:
        slot, task, o = start.slot, self._trials.tasks[start.trial], self._options
        attempt = self._attempts[slot.number] = Attempt(start, o, self._deadlines, self._now(), task.timeout)
        place = (slot.node, slot.gpus, attempt.evidence.where, tuple(gpu.index for gpu in slot.readings))
        self._trials.started(events.Started(task.trial, start.attempt, attempt.began, *place))
        run = messages.Run(
            number=task.trial,
            attempt=start.attempt,
            seed=task.seed,
            call=task.call,
            state=task.state,
            failures=start.failures,
            directory=task.directory,
            parameters=task.parameters,
            watched=task.watched,
        )
        if not start.new:
            return self._node.send(slot.number, 0, run)
        booking, cap = slot.share
        placement = node.Placement(
            slot=slot.number,
            node=slot.node,
            gpus=slot.gpus,
            booking=booking,
            cap=None if o.backend is None else cap,
            solo=cap is None or o.shuns_others,
            is_whole=cap is None,
            ranks=slot.request.ranks,
            threads=slot.threads,
            measure=start.measure,
            measuring=slot.measuring,
            imports=task.imports,
            run=run,
        )
        self._node.start(placement)

    # Events

    def _route(self, arrived: list[node.Event]) -> None:
        for event in arrived:
            if isinstance(event, node.Survey):
                self._review_at = 0.0
                self._scheduler.surveyed(event, self._stopwatch.read())
            elif isinstance(event, node.Notice):
                self.mailbox.events.append(event)
            elif isinstance(event, node.NodeLost):
                if event.reason:
                    self.mailbox.events.append(node.Notice(f"Node {event.node} is lost ({event.reason})."))
                self._scheduler.node_lost(event.node)
                failure = Failure(TrialCrashed, f"lost its node ({event.reason})")
                for lost in [each for each in self._attempts.values() if each.slot.node == event.node]:
                    self._tell(lost, Interrupt("blameless", failure, last=True))
            elif attempt := self._attempts.get(event.slot):
                if isinstance(event, node.Output):
                    self._trials.printed(attempt.trial, event)
                elif isinstance(event, node.Overdraft):
                    self._scheduler.overdrew(event)
                self._tell(attempt, event)

    def _tell(self, attempt: Attempt, event: node.Event | Cue | Interrupt, now: Moment | None = None) -> None:
        slot = attempt.slot.number
        for instruction in attempt.handle(event, now or self._now()):
            if not isinstance(instruction, (events.Observed, events.Reported, events.Shown)):
                self._review_at = 0.0
            match instruction:
                case events.Reported():
                    self._trials.reported(instruction)
                    self._scheduler.reported(slot)
                case events.Observed():
                    self._trials.record(instruction)
                case events.Shown():
                    self._trials.shown(instruction)
                case Do.INSPECT:
                    self._node.inspect(slot)
                case Do.KILL:
                    self._node.kill(slot)
                case Do.DISMISS:
                    for rank in range(attempt.slot.request.ranks or self._options.reuse):  # no others wait
                        self._node.send(slot, rank, messages.Leave())
                case Do.COUNT_READY:
                    self._scheduler.ready(slot)
                case Do.REQUEUE:
                    self._scheduler.refused(slot)
                case TakingTurns(text):
                    self._trials.warn(text, topic=TakingTurns, is_warning=False)
                case Holding(used):
                    self._scheduler.holding(slot, used)
                case Ended(outcome):
                    again = self._scheduler.ended(slot, outcome, keep_slot=attempt.state is State.IDLE)
                    self._trials.ended(attempt, instruction, again)
                case Released(stuck):
                    self._scheduler.released(slot, stuck)
                case node.Notice(text):
                    self._trials.warn(text)
                case _:
                    self.mailbox.events.append(instruction)
        if attempt.state is State.GONE:
            del self._attempts[slot]
