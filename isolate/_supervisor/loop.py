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

from .._node import interface as node
from .._parts import messages
from .._parts.errors import TrialCrashed
from .._parts.options import Options
from .._parts.parcel import Parcel
from .._parts.results import Span
from .._scheduler.clocks import Limits
from .._scheduler.scheduler import Abandon, Ending, Evict, Kind, Retire, Scheduler, Seat, Start
from . import events
from .attempt import Attempt, cancelled, timed_out
from .events import Failure, Finished, Task
from .mailbox import Mailbox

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
        self._recorders = recorders
        self._on_demand = on_demand
        self._scheduler = Scheduler(options)
        self._limits = Limits(options)
        self._inbox: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._tasks: dict[int, Task] = {}
        self._spans: dict[int, tuple[Span, ...]] = {}
        self._last_failures: dict[int, Failure] = {}
        self._attempts: dict[int, Attempt] = {}  # by seat
        self._leaving: dict[int, float] = {}  # seats that were told to exit, and when
        self._submitted = 0
        self._offered = -1
        self._last_start_failure: int | None = None
        self._aborted: str | None = None
        self._hopeless_since: float | None = None
        self._waiting = self._closing = self._stopping = False
        self._warned: set[str] = set()
        self._now = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="isolate-supervisor", daemon=True)

    def open(self) -> list[node.Survey]:
        """Look at the machine and start the thread. Raises DeviceError if the request cannot fit."""
        first = self._node.open()
        surveys = [event for event in first if isinstance(event, node.Survey)]
        self._scheduler.packing.check(surveys)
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
                while self._inbox:
                    function, args = self._inbox.popleft()
                    function(*args)
                self._decide()
                if self._now >= next_tick:
                    next_tick = self._now + _TICK
                    self._tick()
                if self._closing and not self._tasks:
                    if not self._scheduler.seats:
                        break
                    for seat in self._scheduler.seats.keys() - self._leaving.keys():
                        self._retire(seat)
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

    def _wind_up(self) -> None:
        with contextlib.ExitStack() as stack:
            for recorder in self._recorders:
                stack.callback(recorder.close)
            stack.callback(self._node.close)
            self._now = time.monotonic()
            for event in self._node.poll(0):  # results that have arrived are kept
                self._handle(event)
            for attempt in list(self._attempts.values()):
                if not any(done.error for done in attempt.done.values()):
                    attempt.verdict = attempt.verdict or ("cancelled", cancelled("was stopped"))
                self._conclude(attempt, final=True)
            for trial in list(self._tasks):
                self._give_up(trial, "was never started")

    def _decide(self) -> None:
        scheduler = self._scheduler
        for decision in scheduler.decide():
            if type(decision) is Start:
                self._start(decision)
            elif type(decision) is Retire:
                self._retire(decision.seat)
            elif type(decision) is Evict:
                if attempt := self._attempts.get(decision.seat):
                    self._end(attempt, "blameless", Failure(TrialCrashed, "lost its GPU"))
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
        for seat, attempt in self._attempts.items():
            if attempt.verdict or attempt.killing or seat in self._leaving:
                continue
            if why := self._limits.overdue(attempt.clock, now):
                attempt.verdict = timed_out(why)
                self._node.inspect(seat)  # it is killed once its stacks are in
            elif not attempt.warned and (why := self._limits.suspicion(attempt.clock, now)):
                attempt.warned, attempt.suspected = True, why
                self._node.inspect(seat)
        for seat, since in self._leaving.items():
            if now - since > self._options.exit_timeout:
                self._leaving[seat] = float("inf")
                self._warn(
                    f"A trial's process was still running {self._options.exit_timeout:g} s after the trial had "
                    "ended, held by a thread, a child or an exit hook, and was killed. exit_timeout= allows longer."
                )
                self._node.kill(seat)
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
            events.Running(a.task.trial, a.seat.node, a.seat.gpus, a.began, a.metrics)
            for a in self._attempts.values()
        )
        cards = tuple((survey.node, card) for survey in scheduler.surveys.values() for card in survey.cards)
        self.status = events.Status(running, cards, scheduler.capacity(), scheduler.blocked)

    # Orders

    def _add(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            self._submitted += 1
            self._tasks[task.trial] = task
            if self._aborted:
                self._give_up(task.trial, self._aborted)
            else:
                self._scheduler.add(task.trial)

    def _answer(self, asked: events.Asked, data: Parcel) -> None:
        attempt = self._attempts.get(asked.seat)
        if attempt and attempt.task.trial == asked.trial:
            attempt.clock.answered(time.monotonic())
            self._node.send(asked.seat, asked.rank, messages.Answer(data))

    def _cancel(self, trial: int) -> None:
        if self._scheduler.cancel(trial):
            self._give_up(trial, "was cancelled")
        for attempt in [attempt for attempt in self._attempts.values() if attempt.task.trial == trial]:
            self._end(attempt, "cancelled", cancelled("was cancelled"))

    def _start(self, start: Start) -> None:
        seat, task, o = start.seat, self._tasks[start.trial], self._options
        attempt = self._attempts[seat.number] = Attempt(task, start.attempt, seat, o.ranks or 1)
        run = messages.Run(task.trial, start.attempt, task.seed, task.call, task.function)
        if start.new:
            self._node.start(self._placement(seat, task, run))
        else:
            attempt.clock.forked = attempt.clock.ready = attempt.clock.heard = self._now
            self._node.send(seat.number, 0, run)

    def _placement(self, seat: Seat, task: Task, run: messages.Run) -> node.Placement:
        booking, cap = seat.share
        return node.Placement(
            seat.number,
            seat.node,
            seat.gpus,
            booking,
            cap=None if self._options.backend is None else cap,
            solo=cap is None or self._options.devices == "free",
            ranks=self._options.ranks,
            threads=seat.threads,
            measure=cap is not None and self._scheduler.packing.measurements < 3,
            needs=task.needs,
            run=run,
        )

    def _retire(self, seat: int) -> None:
        self._leaving[seat] = self._now
        if self._options.reuse or self._options.ranks:
            for rank in range(self._options.ranks or 1):
                self._node.send(seat, rank, messages.Leave())

    def _end(self, attempt: Attempt, kind: Kind, failure: Failure) -> None:
        attempt.verdict = attempt.verdict or (kind, failure)
        self._kill(attempt)

    def _kill(self, attempt: Attempt) -> None:
        if not attempt.killing:
            attempt.killing = True
            self._node.kill(attempt.seat.number)

    # Events

    def _handle(self, event: node.Event) -> None:
        if type(event) is node.Survey:
            self._scheduler.surveyed(event)
        elif type(event) is node.Notice:
            self.mailbox.events.append(event)
        elif type(event) is node.NodeLost:
            self._lose_node(event)
        elif attempt := self._attempts.get(event.seat):  # type: ignore[union-attr]
            self._handle_attempt(attempt, event)
        elif type(event) is node.Exited and event.seat in self._scheduler.seats:  # an idle process
            self._release(event.seat, event.stuck)

    def _handle_attempt(self, attempt: Attempt, event: node.Event) -> None:
        seat, clock = attempt.seat.number, attempt.clock
        if type(event) is node.Said:
            clock.heard = self._now
            self._hear(attempt, event.rank, event.message)
        elif type(event) is node.Output:
            clock.heard = self._now
            attempt.printed(event.data)
            printed = events.Printed(attempt.task.trial, event.rank, event.stream, event.data)
            self._record(printed)
            if self._options.output == "stream":
                self.mailbox.post_output(printed)
        elif type(event) is node.Forked:
            clock.forked = clock.heard = self._now
        elif type(event) is node.Exited:
            attempt.exits[event.rank] = event
            if len(attempt.exits) == attempt.ranks:
                self._conclude(attempt)
                self._release(seat, any(end.stuck for end in attempt.exits.values()))
            elif event.rank not in attempt.done:
                self._kill(attempt)
        elif type(event) is node.Sample:
            self._sampled(attempt, event)
        elif type(event) is node.Stacks:
            self._inspected(attempt, event.by_rank)
        elif type(event) is node.Refused:
            del self._attempts[seat]
            self._scheduler.refused(seat)

    def _hear(self, attempt: Attempt, rank: int, message: Any) -> None:
        seat, clock = attempt.seat.number, attempt.clock
        if type(message) is messages.Done:
            self._returned(attempt, rank, message)
        elif type(message) is messages.Report:
            if rank == 0:
                attempt.metrics = {
                    **attempt.metrics,
                    **message.metrics,
                }  # a copy: the display reads the old one
        elif type(message) is messages.Ready:
            attempt.ready += 1
            if attempt.ready == attempt.ranks:
                clock.ready, attempt.began = self._now, time.time()
                self._limits.slowest_start = max(
                    self._limits.slowest_start or 0, self._now - (clock.forked or 0)
                )
                self._scheduler.ready(seat)
        elif type(message) is messages.Question:
            if rank == 0:
                clock.asked = self._now
            self.mailbox.events.append(
                events.Asked(attempt.task.trial, attempt.number, seat, rank, message.data)
            )
        elif type(message) is messages.Warn:
            self._warn(message.text)
        elif type(message) is messages.Stale:
            self._end(
                attempt, "stale", Failure(TrialCrashed, f"could not get a fresh import of {message.package}")
            )

    def _returned(self, attempt: Attempt, rank: int, done: messages.Done) -> None:
        attempt.done[rank] = done
        if done.overhead:
            self._scheduler.packing.measured(done.overhead)
        if len(attempt.done) < attempt.ranks:
            if done.error or done.concluded:
                self._kill(attempt)
            return
        attempt.clock.returned = self._now
        if attempt.verdict or attempt.killing:
            return
        if self._options.reuse and not done.error:
            self._conclude(attempt, keep_seat=True)
        else:
            # Reported on exit, not now: until then its files may be unflushed and its GPU memory held.
            self._retire(attempt.seat.number)

    def _sampled(self, attempt: Attempt, sample: node.Sample) -> None:
        if sample.cpu is not None:
            attempt.clock.sampled(sample.cpu, self._now)
        if sample.gpu:
            last, repeats, largest = attempt.gpu_samples
            repeats = repeats + 1 if sample.gpu <= last * 1.02 else 1
            attempt.gpu_samples = sample.gpu, repeats, max(largest, sample.gpu)
            if repeats == _STEADY and sample.gpu > self._scheduler.packing.overhead:
                self._scheduler.holding(sample.seat, sample.gpu)

    def _inspected(self, attempt: Attempt, by_rank: Sequence[str]) -> None:
        titled = (
            [f"Rank {rank}:\n{text}" for rank, text in enumerate(by_rank)] if attempt.ranks > 1 else by_rank
        )
        attempt.stacks = "\n".join(titled) if any(by_rank) else attempt.stacks
        if attempt.verdict:
            self._kill(attempt)
        elif attempt.suspected:
            hung = events.Hung(attempt.task.trial, self._where(attempt), attempt.suspected, attempt.stacks)
            self.mailbox.events.append(hung)
            attempt.stacks = ""

    def _lose_node(self, lost: node.NodeLost) -> None:
        self.mailbox.events.append(
            node.Notice(f"Node {lost.node} is lost ({lost.reason}). Its trials run elsewhere.")
        )
        self._scheduler.node_lost(lost.node)
        for seat in [seat.number for seat in self._scheduler.seats.values() if seat.node == lost.node]:
            if attempt := self._attempts.get(seat):
                attempt.verdict = attempt.verdict or ("blameless", Failure(TrialCrashed, "lost its node"))
                self._conclude(attempt)
            self._release(seat, stuck=False)

    # Endings

    def _conclude(self, attempt: Attempt, keep_seat: bool = False, final: bool = False) -> None:
        trial, seat = attempt.task.trial, attempt.seat.number
        del self._attempts[seat]
        failure, where = None, ""
        if (values := attempt.values()) is not None:
            span = attempt.span(self._now, "ok")
            ending = Ending("ok", span.seconds, attempt.peak())
            self._limits.longest_trial = max(self._limits.longest_trial, span.seconds)
        else:
            ending, failure = attempt.judge(self._options)
            span, where = attempt.span(self._now, failure.kind.__name__), self._where(attempt)
            ending = ending._replace(seconds=span.seconds)
        spans = self._spans.pop(trial, ()) + (() if ending.kind == "stale" else (span,))
        if ending.kind == "start_failed":
            self._last_start_failure = trial
        if self._scheduler.ended(seat, ending, keep_seat) and not final:
            assert failure
            self._spans[trial], self._last_failures[trial] = spans, failure
            if ending.kind != "stale":
                self._publish(events.Retrying(trial, failure))
        else:
            del self._tasks[trial]
            self._last_failures.pop(trial, None)
            self._publish(Finished(trial, values or [], failure, spans, ending.peak, attempt.metrics, where))

    def _release(self, seat: int, stuck: bool) -> None:
        self._leaving.pop(seat, None)
        self._scheduler.released(seat, stuck)
        if stuck:
            self._warn(
                "A trial's process cannot be killed; it is stuck in the kernel. The sweep goes on without its slot."
            )

    def _abort(self, trials: list[int], reason: str, example: int | None) -> None:
        self._aborted = f"was never started, because {reason}"
        self.mailbox.events.append(events.Aborted(reason, example))
        for trial in trials:
            self._give_up(trial, self._aborted)

    def _give_up(self, trial: int, why: str) -> None:
        del self._tasks[trial]
        failure = self._last_failures.pop(trial, None) or cancelled(why)  # one that was waiting for its retry
        self._publish(Finished(trial, [], failure, self._spans.pop(trial, ())))

    def _where(self, attempt: Attempt) -> str:
        return f"{attempt.where} of {attempt.seat.node}" if self._options.cluster else attempt.where

    def _publish(self, event: events.Retrying | Finished) -> None:
        if self._recorders:
            self._record(event)
        self.mailbox.events.append(event)

    def _record(self, event: events.Printed | events.Retrying | Finished) -> None:
        for recorder in self._recorders:
            if warning := recorder.record(event):
                self._warn(warning)

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.mailbox.events.append(node.Notice(text, warning=True))
