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
import pickle
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .. import _context
from .._display import Display, error_text
from .._errors import IsolateError, TrialFailed, warn
from .._node.local import LocalNode
from .._node.protocol import Node, Notice
from .._options import Options
from .._record.logs import Logs
from .._results.results import Trial
from .._shipping import pickling
from .._shipping.parcel import check, pack
from .._supervisor.events import (
    LOOK_AHEAD,
    Aborted,
    Asked,
    Closed,
    Failure,
    Hung,
    Outcome,
    Printed,
    Recorder,
    Retrying,
    Task,
    Vacancy,
)
from .._supervisor.loop import Supervisor
from .._text import size
from .._wire.messages import Job
from .interrupts import interrupt_deferred
from .job import JobBuilder
from .points import Points
from .sizes import Sizer, Sizes

__all__ = ["Asked", "Call", "Sweep", "Vacancy"]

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
        on_demand: bool = False,
        every_rank: bool = False,
        answers: bool = False,
        show_failures: bool = True,
        live: bool = True,
    ) -> None:
        """`owner` stops it. A `with` block of its own would begin too late for Ctrl-C as this returns.

        `entry` is the user's function if `fn` wraps it. `on_demand` asks for `Vacancy` events, and
        `answers` for `Asked` events. `live` is whether progress="auto" shows progress.
        """
        if sys.platform == "win32":
            raise IsolateError("isolate needs Linux or macOS. On Windows, use WSL 2.")
        self.options = options
        self.aborted: Aborted | None = None
        self.submitted = 0
        self.closed = False
        self._builder = JobBuilder(options)
        self._points = Points(options, self._builder.backends)
        self._params: dict[int, Any] = {}
        self._display = Display(options, total)
        self._display.params = self._params
        self._display.show_failures, self._display.live_by_default = show_failures, live
        self._every_rank = every_rank
        self._answers = answers
        self._numbers = itertools.count()
        self._contexts: dict[int, contextvars.Context] = {}
        self._offered: Trial | None = None  # shown already, in case it has to be yielded again
        self._left_over: dict[int, Trial] = {}
        self._stopping = False
        self._dropped = 0
        self._pid = os.getpid()
        job = self._builder.job(fn, entry or fn, dict(constants or {}))
        functions = [fn, *self._builder.reached]
        version = self._points.version(functions) if options.resume else ""
        self._logs = Logs(options.log_dir) if options.log_dir else None
        recorders: list[Recorder] = [self._logs] if self._logs else []
        _wait_for_stopping()
        # Reaching a cluster can take long, so that stays open to Ctrl-C.
        guard = contextlib.nullcontext() if options.cluster else interrupt_deferred()
        with guard, contextlib.ExitStack() as undo:
            if options.resume:
                recorders.append(self._points.open_file(options.resume, functions, version))
                undo.callback(recorders[-1].close)
            node = undo.enter_context(contextlib.closing(_node_for(options, job)))
            self._supervisor = Supervisor(options, node, recorders, on_demand)
            self._sizer = Sizer(options, self._supervisor.expect)
            undo.callback(self.interrupt)
            self._supervisor.open()
            with interrupt_deferred():
                undo.pop_all()
                _open_sweeps.add(self)
                owner.callback(self.stop)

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
        backends = JobBuilder(options).backends
        for index, point in enumerate(points):
            if not pickling.is_plain(point):
                check({f"point {index}": point}, backends)

    def sizes_of(self, index: int, point: Any) -> Sizes:
        """Return what the point asks for. Raises NoSizes, or DeviceError if that can never fit."""
        return self._sizer.sizes_of(f"Point {index}", point, self.options)

    def submit(
        self,
        index: int,
        params: Any,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
        name: str | None = None,
        sizes: Sizes | None = None,
    ) -> Trial | None:
        """Start a call of the sweep's function, or return its trial if the resume file has it.

        `params` appear in its Trial and its errors, and decide its seed unless it has a `name`.
        Raises SerializationError.
        """
        seed = self._points.seed(params, name)
        if stored := self._points.recorded(index, params):
            if (trial := self._trial(stored, params)).error is None:
                self.count(trial)
                return trial
            warn(f"A recorded result cannot be loaded, so its trial runs again: {trial.error.__cause__!r}")
        packed = self._builder.call(args, kwargs or {}, None)
        request, timeout = sizes or self.sizes_of(index, params)
        self.start(
            Call(Task(index, packed.call, seed, packed.imports, packed.state, request, timeout), params)
        )
        return None

    def prepare(
        self, fn: Any, params: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], sized: Options
    ) -> Call:
        """Pack a call of any function as it is now, with the sizes of `sized`. Any thread may call this."""
        request, timeout = self._sizer.sizes_of("The call", params, sized)
        packed = self._builder.call(args, kwargs, fn)
        seed = self._points.seed(params)
        task = Task(next(self._numbers), packed.call, seed, packed.imports, packed.state, request, timeout)
        return Call(task, params, contextvars.copy_context())

    def start(self, call: Call) -> None:
        if call.cell is not None:
            self._contexts[call.number] = call.cell
        self._params[call.number] = call.params
        self.submitted += 1
        self._supervisor.submit([call.task])

    def count(self, trial: Trial) -> None:
        """Show a trial that ended without running."""
        self._points.forget(trial.index)
        self._display.finished(trial)

    def notice(self, text: str) -> None:
        self._display.notice(text)

    def wake(self) -> None:
        """End the wait in `poll`. Any thread may call this."""
        self._supervisor.mailbox.ring()

    def interrupt(self) -> None:
        """Begin to end everything, without waiting. Any thread may call this."""
        self._stopping = True
        self._supervisor.close(stop=True)

    def set_params(self, index: int, params: Any) -> None:
        self._params[index] = params

    def answer(self, asked: Asked, value: Any) -> None:
        self._supervisor.answer(asked, pack({"answer": value}, self._builder.backends))

    def poll(self, timeout: float = _REFRESH) -> Iterator[Trial | Asked | Vacancy]:
        """Wait up to `timeout`, and yield what has happened.

        An event leaves the mailbox only after the consumer has dealt with it, so Ctrl-C at any
        point loses nothing: `stop` returns that event again.
        """
        mailbox = self._supervisor.mailbox
        mailbox.wait(timeout)
        for _ in range(len(mailbox.events)):
            event = mailbox.events[0]
            if type(event) is Outcome:
                if event.trial in self._params:
                    if self._offered is None or self._offered.index != event.trial:
                        self._offered = self._trial(event, self._params[event.trial])
                        quietly = bool(event.failure and event.failure.at_start)
                        self._in_context(event.trial, self._display.finished, self._offered, quietly)
                    yield self._offered
                    self._offered = None
                    del self._params[event.trial]
                    self._contexts.pop(event.trial, None)
            elif type(event) is Asked and not self._answers:
                self._pass_on(event)
            elif type(event) is Asked or (type(event) is Vacancy and event.submitted == self.submitted):
                yield event
            else:
                self.closed |= type(event) is Closed
                mailbox.done_with_first()  # first, since a warning may be set to raise
                self._show(event)
                continue
            mailbox.done_with_first()
        if mailbox.dropped > self._dropped:
            self._display.notice(
                f"{size(mailbox.dropped)} of output came faster than it was read; log_dir= keeps all."
            )
            self._dropped = mailbox.dropped
        self._display.refresh(self._supervisor.status)

    def _pass_on(self, asked: Asked) -> None:
        """Serve a trial that uses the Optuna trial within which this sweep runs."""
        if _context.worker:
            self.answer(asked, _context.worker.ask(pickle.loads(asked.data)))
        else:
            self._display.notice(
                f"Trial {asked.trial} used an Optuna trial that has ended, and is cancelled."
            )
            self._supervisor.cancel(asked.trial)

    def _in_context(self, trial: int, show: Callable[..., None], *args: Any) -> None:
        if trial in self._contexts:
            self._contexts[trial].run(show, *args)
        else:
            show(*args)

    def _show(self, event: object) -> None:
        if type(event) is Printed:
            self._in_context(event.trial, self._display.output, event)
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

    def _trial(self, outcome: Outcome, params: Any) -> Trial:
        value = error = problem = None
        if not outcome.failure:
            try:
                value = (
                    [pickle.loads(v) for v in outcome.values]
                    if self._every_rank
                    else pickle.loads(outcome.values[0])
                )
            except Exception as caught:
                problem = caught.with_traceback(None)  # its frames would keep the sweep's data alive
                cause = f"returned a value that cannot be rebuilt here: {type(caught).__name__}: {caught}"
                outcome = outcome._replace(failure=Failure(TrialFailed, cause))
        if outcome.failure:
            error = error_text.error_for(
                outcome, params, self._logs.path(outcome.trial) if self._logs else None
            )
            error.__cause__ = error.__cause__ or problem
        return Trial(
            outcome.trial, params, value, error, outcome.peak, outcome.metrics or {}, outcome.history
        )

    def finish(self) -> None:
        """Once every trial has ended: let reused processes exit in their own time."""
        self._supervisor.close(stop=False)
        while not self.closed:
            for _ in self.poll():
                pass

    def stop(self) -> list[Trial]:
        """End everything now. Returns the trials that had not been dealt with, finished ones too.

        If Ctrl-C cuts it short, another call returns them all.
        """
        if os.getpid() != self._pid:
            return []
        try:
            self.interrupt()
            deadline = time.monotonic() + 30
            while not self.closed and time.monotonic() < deadline:
                for event in self.poll():
                    if type(event) is Trial:
                        self._left_over[event.index] = event
            self._supervisor.join(1)
        finally:
            self.interrupt()  # in case a second Ctrl-C came before the first line
            self._display.close(self._supervisor.status)
        return list(self._left_over.values())


def _wait_for_stopping() -> None:
    """A second Ctrl-C leaves a sweep to end by itself, and until then it holds its resume file."""
    for sweep in list(_open_sweeps):
        if sweep._pid == os.getpid() and sweep._stopping and not sweep.closed:
            sweep._supervisor.join(3)


def _node_for(options: Options, job: Job) -> Node:
    if options.cluster:
        from .._ray.cluster import RayCluster

        return RayCluster(job, options)
    return LocalNode(job, options.devices, watch_host=options.per_device == "auto")


@atexit.register
def _stop_all() -> None:
    """Stop sweeps that were left open, such as an unfinished `imap`, before their templates are closed."""
    for sweep in list(_open_sweeps):
        if sweep._pid == os.getpid() and not sweep.closed:
            sweep.interrupt()
    _wait_for_stopping()
