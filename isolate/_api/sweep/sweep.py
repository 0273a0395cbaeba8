"""The caller's side of a sweep: it submits calls, and turns the supervisor's events into trials.

Everything here runs on the thread that reads the events. That is where values are unpickled and
output is shown, which also puts it in the right notebook cell.
"""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import errno
import itertools
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from isolate._api.options import Options
from isolate._backend import installed_plugins
from isolate._engine.events import (
    LOOK_AHEAD,
    Aborted,
    Asked,
    Closed,
    Failure,
    Hung,
    Outcome,
    Printed,
    Retrying,
    Shown,
    Task,
    Vacancy,
)
from isolate._engine.loop import Supervisor
from isolate._errors import IsolateError, StateError, TrialCancelled, TrialFailed, warn
from isolate._external import External
from isolate._results.live import Display, error_text
from isolate._results.replay import Replays
from isolate._results.results import Results, Trial
from isolate._state.pickles import pickling
from isolate._state.pickles.parcel import check
from isolate._state.text.code import name_of
from isolate._state.writes.lost_writes import WatchedValues
from isolate._store.inputs.points import Points
from isolate._store.records import NO_EXTRAS, Extras, Origin, Records
from isolate._store.trials import trial_of
from isolate._system import tree
from isolate._workers.local import LocalNode
from isolate._workers.protocol import Node, Notice
from isolate._workers.wire.messages import Job, Pruning

from . import termination, values
from .backends import SweepBackends
from .goals import Goalkeeper, Judge, pruner_for
from .interrupts import interrupt_deferred
from .job import JobBuilder, PackedCall
from .questions import Questions
from .roles import GRID, Role
from .sizes import Sizer, Sizes
from .values import Conclusion

__all__ = ["NO_EXTRAS", "Asked", "Call", "Conclusion", "Extras", "Origin", "Sweep", "Vacancy"]

_REFRESH = 0.25
_open_sweeps: weakref.WeakSet[Sweep] = weakref.WeakSet()


class Call(NamedTuple):
    """A call that is packed, numbered and seeded, and has not been started."""

    task: Task
    params: Any
    cell: contextvars.Context | None = None  # tells a notebook where the output belongs

    @property
    def number(self) -> int:
        return self.task.trial


class Study(Judge, Protocol):
    """What an objective's trials belong to."""

    def conclude(self, index: int, value: Any) -> Conclusion: ...


class Sweep:
    """The one object that entry points talk to. It runs until `stop`, which leaves nothing behind."""

    def __init__(
        self,
        owner: contextlib.ExitStack,
        options: Options,
        fn: Any,
        *,
        entry: Any = None,
        constants: Mapping[str, Any] | None = None,
        total: int | None = None,
        role: Role = GRID,
        study: Study | None = None,
    ) -> None:
        """`owner` stops it. A `with` block of its own would begin too late for Ctrl-C as this returns.

        `entry` is the user's function if `fn` wraps it. A sweep with a `study` yields its trials' calls on that.
        """
        self.options = options
        self.aborted: Aborted | None = None
        self.submitted = 0
        self.closed = False
        backends = SweepBackends.of(options)
        self._builder = JobBuilder(options, backends)
        self._points = Points(options, self._builder.backends)
        self._params: dict[int, Any] = {}
        self._display = Display(options, total)
        self._display.params = self._params
        self._display.show_failures, self._display.live_by_default = role.shows_failures, role.is_live
        self._display.lists_all = role.lists_all
        self._role, self._study = role, study
        self._goal: Goalkeeper | None = None
        if goal := options.goal:
            judge = study or (options.prune and pruner_for(goal, options.prune))
            self._goal = Goalkeeper(goal, judge, self.notice)
        self._to_run = total  # trials that have neither succeeded nor failed
        self._numbers = itertools.count()
        self._contexts: dict[int, contextvars.Context] = {}
        self._offered: Trial | None = None  # shown already, in case it has to be yielded again
        self._left_over: dict[int, Trial] = {}
        self._stopping = False
        self._dropped = 0
        self._pid = os.getpid()
        self._has_function = fn is not None
        self._watched: dict[int, WatchedValues] = {}
        # By trial. A sweep with a function of its own raises the first; a Pool gives each to its future.
        self.differences: dict[int, StateError] = {}
        with contextlib.ExitStack() as undo:
            undo.push(self._builder.open_files)
            job = self._builder.job(fn, entry or fn, dict(constants or {}))
            if goal and (study or options.prune):
                grace = options.exit_timeout + (options.stop_timeout or 0)  # a command saves first
                job = job._replace(pruning=Pruning(goal.name, grace))
            if (
                options.devices == "auto"
                and not options.cluster
                and (chosen := backends.gpus_chosen_by_program())
            ):
                options.devices = chosen
            self._open(owner, job, entry or fn, constants or {}, total)
            undo.pop_all()

    def _open(
        self,
        owner: contextlib.ExitStack,
        job: Job,
        fn: Any,
        constants: Mapping[str, Any],
        total: int | None,
    ) -> None:
        options, role, is_study = self.options, self._role, self._study is not None
        is_typed = role.is_typed or isinstance(fn, External)
        self._replays = Replays(options, job.state.random, is_study, is_typed)
        if job.is_recorded:
            from isolate._store.inputs.sweep_inputs import SweepInputs
            from isolate._store.recorded import Kind, Recorded

            inputs = SweepInputs(options, self._builder, job, fn, constants)
            name = name_of(fn) if fn is not None else ""
            kind = Kind(name, total, role.resumes, role.every_rank, is_study)
            self._records: Records = Recorded(options, self._points, inputs, constants, kind, self.notice)
        else:
            self._records = Records(options, self._builder.backends, constants, self.notice)
        if termination.is_dying:
            termination.wait_for_death()
        _wait_for_stopping()
        # Reaching a cluster can take long, so that stays open to Ctrl-C.
        guard = contextlib.nullcontext() if options.cluster else interrupt_deferred()
        with guard, contextlib.ExitStack() as undo:
            self._records.open(undo)
            node = undo.enter_context(contextlib.closing(_node_for(options, job)))
            self._supervisor = Supervisor(options, node, self._records.recorder, role.on_demand)
            self.questions = Questions(self._supervisor, self._builder.backends, self._goal, self.notice)
            self._sizer = Sizer(options, self._supervisor.expect)
            undo.callback(self.interrupt)
            self._supervisor.open()
            with interrupt_deferred():
                undo.pop_all()
                _open_sweeps.add(self)
                termination.guard(self)
                owner.callback(self.stop)
        self._records.review()

    @property
    def outstanding(self) -> int:
        return len(self._params)

    @property
    def capacity(self) -> int:
        """How many trials can run at once."""
        return self._supervisor.status.capacity

    @property
    def window(self) -> int:
        """How many trials to keep submitted. Small ones can pass large ones only if they are among those."""
        return 2 * self.capacity + (LOOK_AHEAD if self.options.by_point else 0)

    @property
    def waiting(self) -> bool:
        """Whether trials wait for GPU memory that someone else has."""
        return self._supervisor.status.waiting

    @staticmethod
    def check(options: Options, points: Iterable[Any]) -> None:
        """Raise SerializationError for the first point that cannot be sent."""
        backends = SweepBackends.of(options).every
        for index, point in enumerate(points):
            if not pickling.is_plain(point):
                check({f"point {index}": point}, backends)

    def sizes_of(self, index: int, point: Any) -> Sizes:
        """Return what the point asks for. Raises NoSizes, or DeviceError if that can never fit."""
        return self._sizer.sizes_of(f"Point {index}", point, self.options)

    def expect(self, points: Iterable[tuple[int, Any, Extras]] | None, total: int | None = None) -> None:
        """Have the record list a whole grid, though `submit` gets only a few points at a time.

        None stands for a grid that cannot be read ahead. `total` is the new one, if a sweep grows in batches.
        """
        if total is not None:
            self._to_run = (self._to_run or 0) + total - (self._display.total or 0)
            self._display.total = total
        if points is None:
            self._records.expect_unknown()
        else:
            self._records.expect(points, total)
        if self._goal and self.options.prune:  # the first new trial is judged against all of them
            for index, reports in self._records.expected_reports():
                self._goal.replay(index, reports)

    def submit(
        self,
        index: int,
        params: Any,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
        name: str | None = None,
        sizes: Sizes | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> Trial | None:
        """Start a call of the sweep's function, or return its trial if it has a recorded result.

        `params` appear in its Trial and its errors, and decide its seed unless it has a `name`.
        Raises SerializationError.
        """
        seed = self._points.seed(params, name)
        if stored := self._records.enter(index, params, extras):
            if (trial := self._trial(stored, params)[0]).error is None:
                self._records.skipped(trial, stored)
                if self._goal:
                    self._goal.replay(index, stored.reports)
                self._count(trial)
                return trial
            warn(f"A recorded result cannot be loaded, so its trial runs again: {trial.error.__cause__!r}")
        packed = self._builder.point(args, kwargs or {})
        sizes = sizes or self.sizes_of(index, params)
        self.start(Call(self._task(index, params, args, packed, seed, sizes, extras.origin), params))
        return None

    def prepare(
        self, fn: Any, params: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], sized: Options
    ) -> Call:
        """Pack a call of any function as it is now, with the sizes of `sized`. Any thread may call this."""
        sizes = self._sizer.sizes_of("The call", params, sized)
        packed = self._builder.call(fn, args, kwargs)
        seed = self._points.seed(params)
        self._records.enter_call(index := next(self._numbers), fn, params)
        return Call(self._task(index, params, args, packed, seed, sizes), params, contextvars.copy_context())

    def _task(
        self,
        index: int,
        params: Any,
        args: tuple[Any, ...],
        packed: PackedCall,
        seed: int | None,
        sizes: Sizes,
        origin: Origin | None = None,
    ) -> Task:
        directory, past, parameters = self._records.place(index, params, origin)
        replay = self._replays.of(params, args, seed, packed.state.random if packed.state else None)
        if self._goal and self.options.prune:
            self._goal.replay(index, past.reports)
        request, timeout = sizes
        watched, targets = packed.watching
        if watched and targets:
            self._watched[index] = watched
        return Task(
            trial=index,
            call=packed.call,
            seed=seed,
            imports=packed.imports,
            state=packed.state,
            request=request,
            timeout=timeout,
            directory=directory,
            replay=replay,
            past=past,
            parameters=parameters,
            watched=targets,
        )

    def withdraw(self, call: Call) -> None:
        """The prepared call will never be started."""
        self._watched.pop(call.number, None)
        self._records.withdrawn(call.number)

    def start(self, call: Call) -> None:
        if call.cell is not None:
            self._contexts[call.number] = call.cell
        self._params[call.number] = call.params
        self.submitted += 1
        self._supervisor.submit([call.task])

    def refuse(self, trial: Trial) -> None:
        """Show and record a trial that failed before it could be submitted."""
        self._records.refused(trial)
        self._count(trial)

    def _count(self, trial: Trial, quietly: bool = False) -> None:
        if self._to_run and not isinstance(trial.error, TrialCancelled):
            self._to_run -= 1
        if self._goal:
            self._goal.ended(trial)
        self._display.finished(trial, quietly)

    def review(self, trial: Trial) -> None:
        """Call it once the trial is kept, since it may raise. `poll` does so for those that it yields."""
        for text in plan.ended(trial) if (plan := self._builder.plan) and not self._stopping else ():
            warn(text)
        if self._goal and not self._stopping:
            self._goal.check(trial)

    def notice(self, text: str) -> None:
        self._display.notice(text)

    def wake(self) -> None:
        """End the wait in `poll`. Any thread may call this."""
        self._supervisor.mailbox.ring()

    def drop_waiting(self) -> None:
        """Cancel the trials that were started and still wait for room. Any thread may call this."""
        self._supervisor.drop_waiting()

    def interrupt(self) -> None:
        """Begin to end everything, without waiting. Any thread may call this."""
        self._stopping = True
        self._supervisor.close(stop=True)

    def hurry(self) -> None:
        """Like `interrupt`, but no trial gets time to save."""
        self._stopping = True
        self._supervisor.hurry()

    def terminate(self) -> None:
        """The caller has got SIGTERM."""
        self._supervisor.terminate()

    @property
    def stop_limit(self) -> float:
        """Seconds within which trials that are stopped have saved, or have been killed."""
        return 3 * tree.SPREAD + max(self.options.stop_timeout or 0, tree.OUTSIDE_GRACE)

    def wait_until_saved(self) -> None:
        """In a process that is about to die: wait for the trials, and then for the record."""
        self._supervisor.join(self.stop_limit)
        deadline = time.monotonic() + 1  # for whoever reads the events, if anyone does
        while not self.closed and time.monotonic() < deadline:
            time.sleep(0.01)
        self._records.release(finished=self._to_run == 0)
        if recorder := self._records.recorder:
            recorder.join(5)

    def set_params(self, index: int, params: Any) -> None:
        """An objective's parameters only ever grow in number."""
        if len(params) != len(self._params[index]):
            self._params[index] = params
            self._records.chose(index, params)

    def poll(self, timeout: float = _REFRESH) -> Iterator[Trial | Asked | Vacancy]:
        """Wait up to `timeout`, and yield what has happened.

        An event leaves the mailbox only after the consumer has dealt with it, so Ctrl-C at any
        point loses nothing: `stop` returns that event again.
        """
        mailbox = self._supervisor.mailbox
        mailbox.wait(timeout)
        for _ in range(len(mailbox.events)):
            event = mailbox.events[0]
            if termination.is_dying and type(event) is Closed:
                self._display.close(self._supervisor.status)
                self.closed = True
                termination.wait_for_death()
            if type(event) is Outcome:
                # The program is to die of its signal, and not of an error about the trials that it stopped.
                is_hidden = termination.is_dying and event.failure and event.failure.kind is TrialCancelled
                if event.trial in self._params and not is_hidden:
                    yield (trial := self._offer(event))
                    self._forget(event.trial)
                    self.review(trial)
                    del trial  # its value may be large
            elif type(event) is Asked and not (self._study and event.topic == "study"):
                self.questions.serve(event, is_too_late=self._stopping or event.trial not in self._params)
            elif type(event) is Asked or (type(event) is Vacancy and event.submitted == self.submitted):
                yield event
            else:
                self.closed |= type(event) is Closed
                mailbox.done_with_first()  # first, since a warning may be set to raise
                self._show(event)
                continue
            mailbox.done_with_first()
        self._show_the_records_notices()
        if mailbox.dropped > self._dropped:
            self._display.dropped(mailbox.dropped)
            self._dropped = mailbox.dropped
        if self._goal:
            self._goal.running(run.metrics for run in self._supervisor.status.running)
        self._display.refresh(self._supervisor.status)

    def _offer(self, event: Outcome) -> Trial:
        """Record and show the trial, unless Ctrl-C came after that the last time. Raises StateError."""
        if self._offered is None or self._offered.index != event.trial:
            self._offered = self._recorded(event)
            is_raised = bool(event.failure and event.failure.at_start) or event.trial in self.differences
            self._in_context(event.trial, self._count, self._offered, is_raised)
        if self._has_function and not self._stopping and event.trial in self.differences:
            raise self.differences[event.trial]
        return self._offered

    def _forget(self, index: int) -> None:
        self._offered = None
        del self._params[index]
        self._contexts.pop(index, None)
        self._records.forget(index)

    def _recorded(self, event: Outcome) -> Trial:
        """Return the trial once it is on disk. A sweep that is being stopped waits only once, at its end."""
        if event.failure and not self._stopping:
            self._records.flush()  # its error looks for its folder
        event = event._replace(outdated=self._records.is_mixed(event.trial))
        trial, outcome = self._trial(event, self._params[event.trial])
        if error := self._difference(trial, event):
            self.differences[trial.index] = error
            if trial.ok:  # or the next call would skip it, and go on without what it lost
                outcome = outcome._replace(failure=Failure(TrialFailed, f"would differ from a loop: {error}"))
        self._records.ended(trial, None if outcome is event else outcome)
        if not self._stopping:
            self._records.flush()
        return trial

    def _difference(self, trial: Trial, outcome: Outcome) -> StateError | None:
        watched = self._watched.pop(trial.index, None)
        if trial.error:
            return trial.error.__cause__ if isinstance(trial.error.__cause__, StateError) else None
        try:
            self._builder.remarks.make(watched.remarks(outcome.changes) if watched else ())
        except StateError as error:
            return error.with_traceback(None)
        return None

    def _show_the_records_notices(self) -> None:
        while notice := self._records.take_notice():
            self._show(notice)

    def _in_context(self, trial: int, show: Callable[..., None], *args: Any) -> None:
        if trial in self._contexts:
            self._contexts[trial].run(show, *args)
        else:
            show(*args)

    def _show(self, event: object) -> None:
        if type(event) is Printed:
            self._in_context(event.trial, self._display.output, event)
        elif type(event) is Shown:
            self._in_context(event.trial, self._display.shown, event)
        elif type(event) is Notice:
            (warn if event.warning else self._display.notice)(event.text)
        elif type(event) is Retrying:
            self._display.retrying(event.trial, error_text.summary(event.failure))
        elif type(event) is Hung:
            warn(error_text.hang_warning(event, self._params.get(event.trial)))
        elif type(event) is Aborted:
            self.aborted = event
        elif type(event) is Closed and event.bug:
            if isinstance(event.bug, MemoryError) or getattr(event.bug, "errno", None) == errno.ENOMEM:
                raise MemoryError(
                    "The calling process ran out of memory, so the sweep was stopped. It holds every value "
                    "that trials return: have them write large ones to files, or use imap and drop each."
                ) from event.bug
            raise IsolateError("The supervisor failed; this is a bug in isolate.") from event.bug

    def _trial(self, outcome: Outcome, params: Any) -> tuple[Trial, Outcome]:
        """Also returns the outcome, which is another if its value has turned out to mean something else."""
        conclude = self._study.conclude if self._study else None
        value, outcome, problem = values.load(outcome, self._role.every_rank, conclude)
        log = shown = None
        if outcome.failure:
            log, shown = self._records.log(outcome.trial), self._display.varying_first(params)
        trial = trial_of(outcome, params, value, log, shown)
        if trial.error and problem:
            trial.error.__cause__ = problem
        return trial, outcome

    def finish(self) -> None:
        """Once every trial has ended: let reused processes exit in their own time."""
        self._to_run = None if self.aborted else 0
        self._supervisor.close(stop=False)
        while not self.closed:
            for _ in self.poll():
                pass

    def stop(self, serve: Callable[[Asked], None] | None = None) -> list[Trial]:
        """End everything now. Returns the trials that had not been dealt with, finished ones too.

        If Ctrl-C cuts it short, another call returns them all. `serve` answers a study's trials while they save.
        """
        if os.getpid() != self._pid:
            return []
        try:
            self.interrupt()
            deadline = time.monotonic() + self.stop_limit
            while not self.closed and time.monotonic() < deadline:
                for event in self.poll():
                    if type(event) is Trial:
                        self._left_over[event.index] = event
                    elif type(event) is Asked and serve and self._supervisor.is_letting_save:
                        serve(event)
            self._supervisor.join(1)
        finally:
            self.hurry()  # after a second Ctrl-C
            with interrupt_deferred():
                termination.release(self)
                self._records.release(finished=self._to_run == 0)
            try:
                if self.closed:
                    self._records.wait_until_closed()
                self._show_the_records_notices()
            finally:
                self._builder.open_files.close()
                for error in self.differences.values():
                    ran = [trial for trial in self._left_over.values() if trial.history]
                    error.results = Results(ran, self.options.ranking)
                self._display.close(self._supervisor.status)
        return list(self._left_over.values())


def _wait_for_stopping() -> None:
    """A second Ctrl-C leaves a sweep to end by itself, and until then it holds its resume file and folder."""
    for sweep in list(_open_sweeps):
        if sweep._pid == os.getpid() and sweep._stopping:
            sweep._supervisor.join(sweep.stop_limit)
            if (recorder := sweep._records.recorder) and recorder.is_released:
                recorder.join(3)


def _node_for(options: Options, job: Job) -> Node:
    if options.cluster:
        engines = {engine.name: engine for engine in installed_plugins("isolate.clusters")}
        node: Node = engines[options.cluster].load()(job, options)
        return node
    return LocalNode(job, options.devices, watch_host=options.per_device == "auto")


@atexit.register
def _stop_all() -> None:
    """Stop sweeps that were left open, such as an unfinished `imap`, before their templates are closed."""
    for sweep in list(_open_sweeps):
        if sweep._pid == os.getpid() and not sweep.closed:
            sweep.interrupt()
            sweep._records.release(finished=sweep._to_run == 0)
    _wait_for_stopping()
