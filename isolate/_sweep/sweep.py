"""The caller's side of a sweep: it submits calls, and turns the supervisor's events into trials.

Everything here runs on the thread that reads the events. That is where values are unpickled and
output is shown, which also puts it in the right notebook cell.
"""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import os
import pickle
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .. import _context
from .._display import Display, error_text
from .._errors import IsolateError, TrialFailed, warn
from .._node.local import LocalNode
from .._node.protocol import Node, Notice
from .._options import Options
from .._record.logs import Logs
from .._results.results import Trial
from .._shipping.parcel import pack
from .._supervisor.events import (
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
from .job import JobBuilder
from .keys import digest, function_digest

_REFRESH = 0.25
_open_sweeps: weakref.WeakSet[Sweep] = weakref.WeakSet()


class Sweep:
    """Use it in a `with` block, or call `stop`: either leaves nothing running."""

    def __init__(
        self,
        options: Options,
        fn: Any,
        *,
        entry: Any = None,
        constants: Mapping[str, Any] | None = None,
        total: int | None = None,
        on_demand: bool = False,
        every_rank: bool = False,
        answers: bool = False,
    ) -> None:
        """`entry` is the user's function if `fn` wraps it.

        `on_demand` asks for `Vacancy` events, and `answers` for `Asked` events.
        """
        if sys.platform == "win32":
            raise IsolateError("isolate needs Linux or macOS. On Windows, use WSL 2.")
        self.options = options
        self.builder = JobBuilder(options)
        self.aborted: Aborted | None = None
        self.submitted = 0
        self.closed = False
        self.display = Display(options, total)
        self.resume_file = None
        self._every_rank = every_rank
        self._answers = answers
        self._params: dict[int, Any] = {}
        self.display.params = self._params
        self._contexts: dict[int, contextvars.Context] = {}
        self._outbox: list[Task] = []
        self._offered: Trial | None = None  # shown already, in case it has to be yielded again
        self._dropped = 0
        self._pid = os.getpid()
        job = self.builder.job(fn, entry or fn, dict(constants or {}))
        self._logs = Logs(options.log_dir) if options.log_dir else None
        recorders: list[Recorder] = [self._logs] if self._logs else []
        with contextlib.ExitStack() as undo:
            if options.resume:
                from .._record.resume_file import ResumeFile

                version = digest(
                    (sorted(map(function_digest, [fn, *self.builder.reached])), options.fixed, options.seed)
                )
                self.resume_file = undo.enter_context(contextlib.closing(ResumeFile(options.resume, version)))
                recorders.append(self.resume_file)
            node = undo.enter_context(contextlib.closing(_node_for(options, job)))
            self.supervisor = Supervisor(options, node, recorders, on_demand)
            self.supervisor.open()
            undo.pop_all()
        _open_sweeps.add(self)

    @property
    def outstanding(self) -> int:
        return len(self._params)

    def task(
        self,
        index: int,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        seed: int | None = None,
        fn: Any = None,
    ) -> Task:
        """Pack one call as it is now. Raises SerializationError. Any thread may call this."""
        packed = self.builder.call(args, kwargs, fn)
        return Task(index, packed.call, seed, packed.imports, packed.function)

    def submit(self, task: Task, params: Any, cell: contextvars.Context | None = None) -> None:
        """Queue a task; the next `poll` hands it over.

        `params` appear in its Trial and its errors. Its output is shown within `cell`, if given.
        """
        if cell is not None:
            self._contexts[task.trial] = cell
        self._params[task.trial] = params
        self._outbox.append(task)
        self.submitted += 1

    def set_params(self, index: int, params: Any) -> None:
        self._params[index] = params

    def answer(self, asked: Asked, value: Any) -> None:
        self.supervisor.answer(asked, pack({"answer": value}, self.builder.backends))

    def flush(self) -> None:
        if self._outbox:
            tasks, self._outbox = self._outbox, []
            self.supervisor.submit(tasks)

    def poll(self, timeout: float = _REFRESH) -> Iterator[Trial | Asked | Vacancy]:
        """Wait up to `timeout`, and yield what has happened.

        An event leaves the mailbox only after the consumer has dealt with it, so Ctrl-C at any
        point loses nothing: `stop` yields that event again.
        """
        self.flush()
        mailbox = self.supervisor.mailbox
        mailbox.wait(timeout)
        for _ in range(len(mailbox.events)):
            event = mailbox.events[0]
            if type(event) is Outcome:
                if event.trial in self._params:
                    if self._offered is None:
                        self._offered = self.trial(event, self._params[event.trial])
                        quietly = bool(event.failure and event.failure.at_start)
                        self._in_context(event.trial, self.display.finished, self._offered, quietly)
                    yield self._offered
                    self._offered = None
                    del self._params[event.trial]
                    self._contexts.pop(event.trial, None)
            elif type(event) is Asked and not self._answers:
                self._pass_on(event)
            elif type(event) is Asked or (type(event) is Vacancy and event.submitted == self.submitted):
                yield event
            else:
                mailbox.done_with_first()  # first, since a warning may be set to raise
                self._show(event)
                continue
            mailbox.done_with_first()
        self.flush()
        if mailbox.dropped > self._dropped:
            self.display.notice(
                f"{size(mailbox.dropped)} of output came faster than it was read; log_dir= keeps all."
            )
            self._dropped = mailbox.dropped
        self.display.refresh(self.supervisor.status)

    def _pass_on(self, asked: Asked) -> None:
        """Serve a trial that uses the Optuna trial within which this sweep runs."""
        if _context.worker:
            self.answer(asked, _context.worker.ask(pickle.loads(asked.data)))
        else:
            self.display.notice(f"Trial {asked.trial} used an Optuna trial that has ended, and is cancelled.")
            self.supervisor.cancel(asked.trial)

    def _in_context(self, trial: int, show: Callable[..., None], *args: Any) -> None:
        if trial in self._contexts:
            self._contexts[trial].run(show, *args)
        else:
            show(*args)

    def _show(self, event: object) -> None:
        if type(event) is Printed:
            self._in_context(event.trial, self.display.output, event)
        elif type(event) is Notice:
            (warn if event.warning else self.display.notice)(event.text)
        elif type(event) is Retrying:
            self.display.retrying(event.trial, error_text.summary(event.failure))
        elif type(event) is Hung:
            warn(error_text.hang_warning(event, self._params.get(event.trial)))
        elif type(event) is Aborted:
            self.aborted = event
        elif type(event) is Closed:
            self.closed = True
            if event.bug:
                raise IsolateError("The supervisor failed; this is a bug in isolate.") from event.bug

    def trial(self, outcome: Outcome, params: Any) -> Trial:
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
        self.supervisor.close(stop=False)
        while not self.closed:
            for _ in self.poll():
                pass

    def stop(self) -> Iterator[Trial]:
        """End everything now. Yields the trials that had not been dealt with, finished ones too."""
        if os.getpid() != self._pid:
            return
        self.supervisor.close(stop=True)
        deadline = time.monotonic() + 30
        try:
            self._outbox.clear()
            while not self.closed and time.monotonic() < deadline:
                yield from (event for event in self.poll() if type(event) is Trial)
            self.supervisor.join(1)
        finally:
            self.display.close(self.supervisor.status)

    def __enter__(self) -> Sweep:
        return self

    def __exit__(self, *exception: object) -> None:
        for _ in self.stop():
            pass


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
            sweep.supervisor.close(stop=True)
            sweep.supervisor.join(3)
