"""The rows of a sweep's open trials in one store, and their folders, from entering to the end.

- The caller's thread enters a trial before the supervisor hears of it. From then on only the recorder's thread
  touches it: with the supervisor's events, and with what the caller posts about its value and its parameters.
- A row goes from "waiting" to "running" to "ok", "failed" or "cancelled". It is "waiting" again before a retry.
- A waiting row keeps the ending that it had in `was`, and goes back to that if it never starts.
- An attempt that we take back, as for its room, is dropped from the row.
- An open trial and the store have the same row, so the recorder's thread changes it only through `_put`.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from isolate._context import PARAMETERS, write_parameters
from isolate._engine.events import Observed, Outcome, Progress, Recordable, Retrying, Started
from isolate._errors import TrialCancelled
from isolate._results.reports import numbered
from isolate._results.results import AttemptRecord
from isolate._store.inputs.files import Files
from isolate._store.inputs.observations import Observations

from . import known, rows
from .logs import LOG, Logs, mark_killed
from .plain import Parameters
from .rows import Form, Inputs, TrialRow
from .store import Store

_SETTLE_EVERY = 1.0


@dataclass
class OpenTrial:
    row: TrialRow
    form: Form
    given: Inputs
    named: Sequence[str]  # texts among its arguments, which may be paths
    output_folder: str | None
    seen: Inputs = field(default_factory=dict)  # by the attempts that it goes on from
    is_mixed: bool = False  # those had other code or inputs
    observations: Observations | None = None


class Ledger:
    def __init__(self, store: Store, files: Files, concludes: bool, is_remote: bool) -> None:
        """With `concludes`, a value counts only once the caller has said what it means, with `end`."""
        self.store = store
        self.trials: dict[int, OpenTrial] = {}  # by index, until the caller has dealt with each
        self._files, self._concludes, self._is_remote = files, concludes, is_remote
        self._running: set[int] = set()
        self._settled_at = 0.0
        self._logs = None
        if folder := store.where.folder:
            self._logs = Logs(lambda index: self.log(self.trials[index].row), str(folder), marks=True)
            for row in store.killed:
                mark_killed(self.log(row), row.history)
            known.remember(folder)

    def directory(self, row: TrialRow) -> str:
        return os.path.join(self.store.where.path, row.folder or "")

    def log(self, row: TrialRow) -> str:
        return os.path.join(self.directory(row), LOG)

    def has_files(self, row: TrialRow) -> bool:
        """Tell whether earlier attempts have left anything that the next one could go on from."""
        try:
            return bool(row.folder and set(os.listdir(self.directory(row))) - {LOG, PARAMETERS})
        except OSError:
            return False

    def result(self, row: TrialRow, index: int) -> Outcome:
        outcome = self.store.outcome(row, index)
        return outcome._replace(directory=self.directory(row)) if row.folder else outcome

    # On the recorder's thread

    def set_params(self, index: int, params: Parameters) -> None:
        row = self.trials[index].row._replace(params=params.shown, exact=params.exact)
        self._put(index, row, parameters=params.pickles)
        with contextlib.suppress(OSError):  # the log says so, if the folder cannot be written
            if row.folder:
                write_parameters(self.directory(row), params.shown, replace=True)

    def end(self, outcome: Outcome) -> None:
        index = outcome.trial
        row, form = self.trials[index].row, self.trials[index].form
        if not outcome.history and outcome.failure and outcome.failure.kind is TrialCancelled:
            self._put(index, rows.abandoned(row, time.time(), outcome.failure.cause))
        elif not outcome.history:  # it could not start, so what earlier sweeps saw of it stays
            self._put(
                index,
                rows.ended(row, outcome, form, self.store.sweep)._replace(attempts=row.attempts),
                pickles={},
            )
        else:
            row = rows.ended(row, outcome, form, self.store.sweep)
            self._put(index, row, pickles=rows.pickles_of(outcome), reports=numbered(outcome.reports))

    def show_value(self, index: int, shown: str) -> None:
        """Keep a value's text, for readers that cannot rebuild it."""
        self._put(index, self.trials[index].row._replace(value=shown))

    def forget(self, index: int) -> None:
        self.trials.pop(index, None)

    def record(self, event: Recordable) -> str | None:
        if isinstance(event, Started):
            self._started(event)
        elif isinstance(event, Progress):
            self._progress(event)
        elif isinstance(event, Observed):
            if observations := self.trials[event.trial].observations:
                observations.add(event.sightings)
        elif isinstance(event, Retrying):
            self._stopped(event.trial)
            self.end(event.so_far)
            self._put(event.trial, self.trials[event.trial].row._replace(state="waiting", was="failed"))
        elif isinstance(event, Outcome):
            self._stopped(event.trial)
            if event.failure or not self._concludes:
                self.end(event)
        return self._logs.record(event) if self._logs else None

    def _started(self, event: Started) -> None:
        self._running.add(event.trial)
        trial = self.trials[event.trial]
        running = AttemptRecord(event.time, 0.0, event.node, event.gpus, event.indices, "running")
        row = rows.restarted(trial.row)._replace(
            given=self.store.put_inputs(trial.given),
            outdated=trial.is_mixed,
            output_folder=trial.output_folder,
            attempts=rows.attempts_text((*trial.row.history[: event.attempt - 1], running)),
        )
        self._put(event.trial, row, pickles={}, reports={} if event.attempt == 1 else None)
        if trial.observations is None:
            trial.observations = Observations(self.store, self._files, trial.seen, self._is_remote)
            trial.observations.named(trial.named, event.time)
        with contextlib.suppress(OSError):  # the log says so
            if row.folder:
                write_parameters(self.directory(row), row.params, replace=False)

    def _progress(self, event: Progress) -> None:
        for index, (metrics, reports) in event.trials.items():
            self._put(index, self.trials[index].row._replace(metrics=json.dumps(metrics)), reports=reports)
        for index in self._running - event.running:  # its room was taken, or we restart it ourselves
            row = self.trials[index].row
            self._put(index, row._replace(state="waiting", attempts=rows.attempts_text(row.history[:-1])))
        self._running &= event.running

    def _stopped(self, index: int) -> None:
        self._running.discard(index)
        self._put_observations(index, settle=True, is_last=True)

    def _put_observations(self, index: int, settle: bool, is_last: bool = False) -> None:
        trial = self.trials[index]
        if observations := trial.observations:
            if settle:
                observations.settle()
            if observations.has_news or is_last:
                self._put(index, trial.row._replace(seen=observations.put()))

    def save(self) -> str | None:
        if settle := time.monotonic() > self._settled_at + _SETTLE_EVERY:
            self._settled_at = time.monotonic()
        for index in self._running:
            self._put_observations(index, settle)
        return self.store.save()

    def close(self, state: str) -> int:
        """Returns how many trials could not be saved."""
        if self._logs:
            self._logs.close()
        return self.store.close(state)

    def _put(self, index: int, row: TrialRow, **parts: Mapping[Any, Any] | None) -> None:
        self.trials[index].row = row
        self.store.put(row, **parts)
