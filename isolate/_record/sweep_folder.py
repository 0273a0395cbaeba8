"""`directory=`: each trial's row in the record and its folder, from waiting to its end.

The caller's thread enters trials and adds what only it knows: a value's text, and what an objective
chose and concluded. The supervisor's thread tells the rest. One trial is never with both at once,
but for Optuna's parameters, which the lock covers.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import TrialCancelled
from .._results.reports import numbered
from .._results.results import AttemptRecord
from .._supervisor.events import Outcome, Past, Printed, Progress, Recorded, Retrying, Started
from . import known, rows
from .logs import LOG, Logs, mark_killed
from .names import PARAMETERS, write_parameters
from .plain import Parameters, plain
from .resume_file import Entry
from .rows import Form, TrialRow
from .writer import Writer


class Point(NamedTuple):
    entry: Entry
    function: str  # the version of the code that is to run it
    form: Form
    describe: Callable[[], tuple[str, Parameters]]  # its folder's name and its parameters, if it is new


class SweepFolder:
    def __init__(self, path: str, name: str, function: str, total: int | None, concludes: bool) -> None:
        """With `concludes`, a value counts only once the caller has said what it means, with `end`."""
        self.path = Path(path)
        self._concludes = concludes
        self._writer = Writer(self.path, name, function, total)
        self._rows: dict[int, TrialRow] = {}  # by index, until the caller has dealt with the trial
        self._points: dict[int, Point] = {}
        self._running: set[int] = set()
        self._lock = threading.RLock()
        self._logs = Logs(self.log, path, marks=True)
        self._users = {"supervisor", "caller"}
        self._finished = False
        self.passed_over: str | None = None  # a folder that had a new trial's name, and is not in the record
        for row in self._writer.killed:
            mark_killed(self.path / row.folder / LOG, row.history)
        known.remember(self.path)

    @property
    def sweep(self) -> int:
        return self._writer.sweep.number

    @property
    def earlier_name(self) -> str:
        """That of the function of the call before this one."""
        return self._writer.earlier_name

    def directory(self, index: int) -> str:
        return os.path.join(self.path, self._rows[index].folder)

    def log(self, index: int) -> str:
        return os.path.join(self.directory(index), LOG)

    # For the caller

    def expect(self, index: int, point: Point, resumes: bool) -> TrialRow:
        """Give the point its place in this sweep. Unless it `resumes` and has a result, it is waiting."""
        if (found := self._writer.find(point.entry)) is None:
            name, params = point.describe()
            number, folder = self._writer.claim(name)
            if folder != name and not self._writer.has_folder(name):
                self.passed_over = name
            row = TrialRow(number, *point.entry, folder, *params[:2], self.sweep, index, point.function)
            self._writer.put(row, params.pickles)
            return row
        row = found._replace(sweep=self.sweep, position=index)
        if row.state != "waiting" and not (resumes and row.state == "ok"):
            row = row._replace(state="waiting", was=row.state)
        if row != found:
            self._writer.put(row)
        return row

    def enter(self, index: int, point: Point, resumes: bool) -> TrialRow:
        row = self._rows[index] = self.expect(index, point, resumes)
        self._points[index] = point
        return row

    def has(self, index: int) -> bool:
        return index in self._rows

    def has_result(self, index: int) -> bool:
        return self._rows[index].state == "ok"

    def result(self, index: int) -> Outcome:
        return self._writer.outcome(self._rows[index], index)._replace(directory=self.directory(index))

    def past(self, index: int) -> Past:
        """Return what a trial that is about to run goes on from. Deleting its folder starts it afresh."""
        with self._lock:
            row, point = self._rows[index], self._points[index]
            if row.state == "ok":  # its value no longer loads
                self._put(index, row := row._replace(state="waiting", was="ok"))
        changed = row.function != point.function
        if not self.has_files(row):
            # With no checkpoint, it goes on only as a retry does: unfinished, and with the same code.
            same_try = row.was != "ok" and not changed and os.path.isdir(self.directory(index))
            return self._writer.past(row) if same_try else Past()
        if changed:
            self._points[index] = point._replace(function=rows.MIXED)
        return self._writer.past(row)

    def has_files(self, row: TrialRow) -> bool:
        """Tell whether earlier attempts have left anything that the next one could go on from."""
        try:
            return bool(set(os.listdir(self.path / row.folder)) - {LOG, PARAMETERS})
        except OSError:
            return False

    def set_params(self, index: int, params: Parameters) -> None:
        with self._lock:
            row = self._rows[index] = self._rows[index]._replace(params=params.shown, exact=params.exact)
            self._writer.put(row, params.pickles)
        with contextlib.suppress(OSError):  # the log says so, if the folder cannot be written
            write_parameters(self.directory(index), params.shown, replace=True)

    def adopt(self, outcome: Outcome, function: str) -> None:
        """Take over a result from the resume file."""
        with self._lock:
            self._rows[outcome.trial] = self._rows[outcome.trial]._replace(function=function)
            self.end(outcome)

    def end(self, outcome: Outcome) -> None:
        with self._lock:
            row, form = self._rows[outcome.trial], self._points[outcome.trial].form
            if not outcome.history and outcome.failure and outcome.failure.kind is TrialCancelled:
                self._put(outcome.trial, rows.abandoned(row, time.time(), outcome.failure.cause))
            elif not outcome.history:  # it could not start, so what earlier sweeps saw of it stays
                failed = rows.ended(row, outcome, form)
                self._put(outcome.trial, failed._replace(attempts=row.attempts), pickles={})
            else:
                row = rows.ended(row, outcome, form)
                self._put(
                    outcome.trial, row, pickles=rows.pickles_of(outcome), reports=numbered(outcome.reports)
                )

    def show_value(self, index: int, value: Any) -> None:
        """Keep a value's text, for readers that cannot rebuild it."""
        shown = json.dumps(plain(value[0] if self._points[index].form == "batch" else value))
        with self._lock:
            self._put(index, self._rows[index]._replace(value=shown))

    def forget(self, index: int) -> None:
        self._rows.pop(index, None)
        self._points.pop(index, None)

    def save(self) -> str | None:
        return self._writer.save()

    def release(self, finished: bool) -> int:
        """The caller has no more to add. Returns how many trials could not be saved."""
        self._finished = finished
        return self._leave("caller")

    # For the supervisor

    def record(self, event: Recorded) -> str | None:
        warning = None
        if isinstance(event, Started):
            self._started(event)
        elif isinstance(event, Progress):
            self._progress(event)
        elif isinstance(event, Retrying):
            self._running.discard(event.trial)
            with self._lock:
                self.end(event.so_far)
                self._put(event.trial, self._rows[event.trial]._replace(state="waiting", was="failed"))
        elif isinstance(event, Outcome):
            self._running.discard(event.trial)
            if event.failure or not self._concludes:
                self.end(event)
        if not isinstance(event, Printed):
            warning = self.save()  # before the folder is made, or a kill would leave one that no row owns
        if isinstance(event, Started):
            with contextlib.suppress(OSError):  # the log says so
                os.makedirs(folder := self.directory(event.trial), exist_ok=True)
                write_parameters(folder, self._rows[event.trial].params, replace=False)
        trouble = self._logs.record(event)
        return warning or trouble

    def _progress(self, event: Progress) -> None:
        with self._lock:
            for index, (metrics, reports) in event.trials.items():
                self._put(index, self._rows[index]._replace(metrics=json.dumps(metrics)), reports=reports)
            for index in self._running - event.running:  # its room was taken, or we restart it ourselves
                row = self._rows[index]
                self._put(index, row._replace(state="waiting", attempts=rows.attempts_text(row.history[:-1])))
        self._running &= event.running

    def _started(self, event: Started) -> None:
        self._running.add(event.trial)
        with self._lock:
            row = self._rows[event.trial]
            running = AttemptRecord(event.time, 0.0, event.node, event.gpus, event.indices, "running")
            attempts = rows.attempts_text((*row.history[: event.attempt - 1], running))
            fresh = TrialRow(*row[:8], self._points[event.trial].function, "running", attempts=attempts)
            self._put(event.trial, fresh, pickles={}, reports={} if event.attempt == 1 else None)

    def close(self) -> None:
        self._logs.close()
        self._leave("supervisor")

    def _leave(self, user: str) -> int:
        """A second Ctrl-C makes the caller leave first, while trials are still being stopped."""
        with self._lock:
            last = self._users == {user}
            self._users.discard(user)
        return self._writer.close("finished" if self._finished else "interrupted") if last else 0

    def _put(self, index: int, row: TrialRow, **parts: Any) -> None:
        self._rows[index] = row
        self._writer.put(row, **parts)
