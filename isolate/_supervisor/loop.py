"""The supervisor: one thread that owns the sweep's state and waits in one place.

It never runs users' code and never unpickles their values, so neither a slow callback nor Ctrl-C
can interrupt it. Other threads only post to it.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from .._errors import TrialCrashed
from .._node import protocol as node
from .._options import Options
from .._scheduler.scheduler import Abandon, AttemptOutcome, Evict, Retire, Scheduler, Slot, Start
from .._wire import messages
from .._wire.pieces import Parcel
from . import events
from .attempt import Attempt, cancelled
from .events import Failure, Task
from .mailbox import Mailbox
from .open_trials import OpenTrials
from .watchdog import Watchdog

_TICK = 0.25
_STEADY = 2  # equal samples in a row, after which a trial's memory counts as known


class Supervisor:
    def __init__(
        self, options: Options, machine: node.Node, recorders: Sequence[events.Recorder], on_demand: bool
    ) -> None:
        self.mailbox = Mailbox()
        self.status = events.Status()
        self._options = options
        self._node = machine
        self._on_demand = on_demand
        self._scheduler = Scheduler(options)
        self._trials = OpenTrials(self.mailbox, recorders, stream=options.output == "stream")
        self._watchdog = Watchdog(options, machine, self._trials.warn)
        self._inbox: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._attempts: dict[int, Attempt] = {}  # by slot
        self._last_trials: dict[int, int] = {}  # by slot, for what a reused process prints as it exits
        self._submitted = 0
        self._offered = -1
        self._last_start_failure: int | None = None
        self._aborted: str | None = None
        self._hopeless_since: float | None = None
        self._waiting = self._closing = self._stopping = False
        self._now = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="isolate-supervisor", daemon=True)

    def open(self) -> list[node.Survey]:
        """Look at the machine and start the thread. Raises DeviceError if the request cannot fit."""
        first = self._node.open()
        surveys = [event for event in first if isinstance(event, node.Survey)]
        self._scheduler.policy.check(surveys)
        for event in first:
            self._handle(event)
        self._publish_status()
        self._thread.start()
        return surveys

    # For other threads

    def submit(self, tasks: Sequence[Task]) -> None:
        self._post(self._add, tasks)

    def answer(self, asked: events.Asked, data: Parcel) -> None:
        self._post(self._answer, asked, data)

    def cancel(self, trial: int) -> None:
        self._post(self._cancel, trial)

    def close(self, *, stop: bool) -> None:
        """Finish once every trial has ended; with `stop`, end them now."""
        self._stopping |= stop
        self._post(setattr, self, "_closing", True)

    def join(self, timeout: float | None = None) -> None:
        self._thread.join(timeout)

    def _post(self, function: Callable[..., None], *args: Any) -> None:
        self._inbox.append((function, args))
        self._node.wake()

    # The loop

    def _run(self) -> None:
        bug = None
        try:
            next_tick = 0.0
            while not self._stopping:
                if self._inbox:
                    self._read_inbox()
                self._decide()
                if self._now >= next_tick:
                    next_tick = self._now + _TICK
                    self._tick()
                if self._closing and not self._trials.tasks:
                    if not self._scheduler.slots:
                        break
                    for slot in self._scheduler.slots.keys() - self._watchdog.leaving.keys():
                        self._watchdog.retire(slot, self._now)
                if self.mailbox.events:
                    self.mailbox.ring()
                arrived = self._node.poll(max(0.0, next_tick - self._now))
                self._now = time.monotonic()
                for event in arrived:
                    self._handle(event)
        except BaseException as error:
            bug = error
        try:
            self._wind_up()
        except BaseException as error:
            bug = bug or error
        self.status = self.status._replace(running=(), waiting=False)
        self.mailbox.events.append(events.Closed(bug))
        self.mailbox.ring()

    def _read_inbox(self) -> None:
        while self._inbox:
            function, args = self._inbox.popleft()
            function(*args)

    def _wind_up(self) -> None:
        with contextlib.ExitStack() as stack:
            for recorder in self._trials.recorders:
                stack.callback(recorder.close)
            stack.callback(self._node.close)
            self._now = time.monotonic()
            self._read_inbox()  # a task that was only just submitted must end too
            for event in self._node.poll(0):  # results that have arrived are kept
                self._handle(event)
            for attempt in list(self._attempts.values()):
                if not any(done.error for done in attempt.done.values()):
                    attempt.verdict = attempt.verdict or ("cancelled", cancelled("was stopped"))
                self._conclude(attempt, final=True)
            for trial in list(self._trials.tasks):
                self._trials.give_up(trial, "was never started")

    def _decide(self) -> None:
        scheduler = self._scheduler
        for decision in scheduler.decide():
            if type(decision) is Start:
                self._start(decision)
            elif type(decision) is Retire:
                self._watchdog.retire(decision.slot, self._now)
            elif type(decision) is Evict:
                if attempt := self._attempts.get(decision.slot):
                    self._watchdog.end(attempt, "blameless", Failure(TrialCrashed, "lost its GPU"))
            elif type(decision) is Abandon:
                self._abort(decision.trials, "its workers fail to start", self._last_start_failure)
            else:
                self.mailbox.events.append(decision)
        if scheduler.blocked != self._waiting:
            self._waiting = scheduler.blocked
            self._node.set_waiting(self._waiting)
        if self._on_demand and self._offered != self._submitted and scheduler.has_vacancy():
            self._offered = self._submitted
            self.mailbox.events.append(events.Vacancy(self._submitted))

    def _tick(self) -> None:
        now = self._now
        self._watchdog.tick(self._attempts.values(), now)
        if not self._scheduler.hopeless():
            self._hopeless_since = None
        elif now - (since := self._hopeless_since or now) >= self._node.patience:
            self._abort(self._scheduler.drain(), "no usable device is left", None)
        else:
            self._hopeless_since = since
        self._publish_status()

    def _publish_status(self) -> None:
        scheduler = self._scheduler
        running = tuple(
            events.Running(a.task.trial, a.slot.node, a.slot.gpus, a.began, a.metrics)
            for a in self._attempts.values()
        )
        cards = tuple((survey.node, card) for survey in scheduler.surveys.values() for card in survey.cards)
        self.status = events.Status(running, cards, scheduler.capacity(), scheduler.blocked)

    # Orders

    def _add(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            self._submitted += 1
            self._trials.tasks[task.trial] = task
            if self._aborted:
                self._trials.give_up(task.trial, self._aborted)
            else:
                self._scheduler.add(task.trial)

    def _answer(self, asked: events.Asked, data: Parcel) -> None:
        attempt = self._attempts.get(asked.slot)
        if attempt and attempt.task.trial == asked.trial:
            attempt.clock.answered(time.monotonic())
            self._node.send(asked.slot, asked.rank, messages.Answer(data))

    def _cancel(self, trial: int) -> None:
        if self._scheduler.cancel(trial):
            self._trials.give_up(trial, "was cancelled")
        for attempt in [attempt for attempt in self._attempts.values() if attempt.task.trial == trial]:
            self._watchdog.end(attempt, "cancelled", cancelled("was cancelled"))

    def _start(self, start: Start) -> None:
        slot, task, o = start.slot, self._trials.tasks[start.trial], self._options
        attempt = self._attempts[slot.number] = Attempt(
            task, start.attempt, slot, o.ranks or 1, bool(o.cluster)
        )
        run = messages.Run(task.trial, start.attempt, task.seed, task.call, task.function, start.failures)
        if start.new:
            self._node.start(self._placement(slot, task, run))
        else:
            if self._trials.recorders:  # writing the last result may have taken long
                self._now = time.monotonic()
            attempt.clock.forked = attempt.clock.ready = attempt.clock.heard = self._now
            self._node.send(slot.number, 0, run)

    def _placement(self, slot: Slot, task: Task, run: messages.Run) -> node.Placement:
        booking, cap = slot.share
        return node.Placement(
            slot.number,
            slot.node,
            slot.gpus,
            booking,
            cap=None if self._options.backend is None else cap,
            solo=cap is None or self._options.devices == "free",
            ranks=self._options.ranks,
            threads=slot.threads,
            measure=cap is not None and self._scheduler.policy.measurements < 3,
            imports=task.imports,
            run=run,
        )

    # Events

    def _handle(self, event: node.Event) -> None:
        if type(event) is node.Survey:
            self._scheduler.surveyed(event)
        elif type(event) is node.Notice:
            self.mailbox.events.append(event)
        elif type(event) is node.NodeLost:
            self._lose_node(event)
        elif attempt := self._attempts.get(event.slot):  # type: ignore[union-attr]
            self._handle_attempt(attempt, event)
        elif type(event) is node.Exited and event.slot in self._scheduler.slots:  # an idle process
            self._watchdog.exited(event)
            self._release(event.slot, event.stuck)
        elif type(event) is node.Output and event.slot in self._last_trials:
            self._trials.printed(self._last_trials[event.slot], event)

    def _handle_attempt(self, attempt: Attempt, event: node.Event) -> None:
        slot, clock = attempt.slot.number, attempt.clock
        if type(event) is node.Said:
            clock.heard = self._now
            self._hear(attempt, event.rank, event.message)
        elif type(event) is node.Output:
            clock.heard = self._now
            attempt.printed(event.data)
            self._trials.printed(attempt.task.trial, event)
        elif type(event) is node.Forked:
            clock.forked = clock.heard = self._now
        elif type(event) is node.Exited:
            attempt.exits[event.rank] = event
            self._watchdog.exited(event)
            if len(attempt.exits) == attempt.ranks:
                self._conclude(attempt)
                self._release(slot, any(end.stuck for end in attempt.exits.values()))
            elif event.rank not in attempt.done:
                self._watchdog.kill(attempt)
        elif type(event) is node.Sample:
            self._sampled(attempt, event)
        elif type(event) is node.Stacks:
            if hung := self._watchdog.inspected(attempt, event.by_rank):
                self.mailbox.events.append(hung)
        elif type(event) is node.Refused:
            del self._attempts[slot]
            self._scheduler.refused(slot)

    def _hear(self, attempt: Attempt, rank: int, message: Any) -> None:
        slot, clock = attempt.slot.number, attempt.clock
        if type(message) is messages.Returned:
            self._returned(attempt, rank, message)
        elif type(message) is messages.Report:
            if rank == 0:
                attempt.metrics = attempt.metrics | message.metrics  # a copy: the display reads the old one
        elif type(message) is messages.Ready:
            attempt.ready += 1
            if attempt.ready == attempt.ranks:
                clock.ready, attempt.began = self._now, time.time()
                self._watchdog.limits.started(clock)
                self._scheduler.ready(slot)
        elif type(message) is messages.Question:
            if rank == 0:
                clock.asked = self._now
            self.mailbox.events.append(
                events.Asked(attempt.task.trial, attempt.number, slot, rank, message.data)
            )
        elif type(message) is messages.Warn:
            self._trials.warn(message.text)
        elif type(message) is messages.Stale:
            self._watchdog.end(
                attempt, "stale", Failure(TrialCrashed, f"could not get a fresh import of {message.package}")
            )

    def _returned(self, attempt: Attempt, rank: int, done: messages.Returned) -> None:
        if attempt.verdict:  # our own signals may have cut it short, so this is no result
            return
        attempt.done[rank] = done
        if done.overhead:
            self._scheduler.policy.measured(done.overhead)
        if len(attempt.done) < attempt.ranks:
            if done.error or done.concluded:
                self._watchdog.kill(attempt)
            return
        attempt.clock.returned = self._now
        if attempt.killing:
            return
        if self._options.reuse and not done.error:
            self._conclude(attempt, keep_slot=True)
        else:
            # Reported on exit, not now: until then its files may be unflushed and its GPU memory held.
            self._watchdog.retire(attempt.slot.number, self._now)

    def _sampled(self, attempt: Attempt, sample: node.Sample) -> None:
        if sample.cpu is not None:
            attempt.clock.sampled(sample.cpu, self._now)
        if sample.gpu:
            last, repeats, largest = attempt.gpu_samples
            repeats = repeats + 1 if sample.gpu <= last * 1.02 else 1
            attempt.gpu_samples = sample.gpu, repeats, max(largest, sample.gpu)
            if repeats == _STEADY and sample.gpu > self._scheduler.policy.overhead:
                self._scheduler.holding(sample.slot, sample.gpu)

    def _lose_node(self, lost: node.NodeLost) -> None:
        self.mailbox.events.append(node.Notice(f"Node {lost.node} is lost ({lost.reason})."))
        failure = Failure(TrialCrashed, f"lost its node ({lost.reason})")
        self._scheduler.node_lost(lost.node)
        for slot in [slot.number for slot in self._scheduler.slots.values() if slot.node == lost.node]:
            if attempt := self._attempts.get(slot):
                attempt.verdict = attempt.verdict or ("blameless", failure)
                self._conclude(attempt)
            self._release(slot, stuck=False)

    # Endings

    def _conclude(self, attempt: Attempt, keep_slot: bool = False, final: bool = False) -> None:
        trial, slot, failure = attempt.task.trial, attempt.slot.number, None
        del self._attempts[slot]
        if (values := attempt.values()) is not None:
            span = attempt.span(self._now, "ok")
            ending = AttemptOutcome("ok", span.seconds, attempt.peak())
            self._watchdog.limits.finished(span.seconds)
        else:
            ending, failure = attempt.judge(self._options)
            span = attempt.span(self._now, failure.kind.__name__)
            ending = ending._replace(seconds=span.seconds)
            if ending.kind == "start_failed":
                self._last_start_failure = trial
        if keep_slot:
            self._last_trials[slot] = trial
        if self._scheduler.ended(slot, ending, keep_slot) and not final:
            assert failure
            self._trials.retry(trial, ending, span, failure)
        else:
            self._trials.finish(attempt, ending, span, values or [], failure)

    def _release(self, slot: int, stuck: bool) -> None:
        self._last_trials.pop(slot, None)
        self._watchdog.forget(slot)
        self._scheduler.released(slot, stuck)

    def _abort(self, trials: list[int], reason: str, example: int | None) -> None:
        self._aborted = f"was never started, because {reason}"
        self.mailbox.events.append(events.Aborted(reason, example))
        for trial in trials:
            self._trials.give_up(trial, self._aborted)
