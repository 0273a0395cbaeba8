"""The trials that have not ended yet, and the one way out for each: recorded first, then reported."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from isolate._errors import TrialCancelled, TrialError
from isolate._results.replay import completed
from isolate._results.reports import ReportLog, pack, unpack
from isolate._results.results import AttemptRecord
from isolate._text import Once
from isolate._workers.protocol import Notice, Output

from .attempt import Attempt, Ended
from .events import (
    Aborted,
    Failure,
    Outcome,
    Printed,
    Progress,
    Recordable,
    Recorder,
    Reported,
    Retrying,
    Running,
    Shown,
    Started,
    Task,
)
from .mailbox import Mailbox

_PROGRESS_EVERY = 0.2


@dataclass
class _Begun:
    """A trial that has had a slot."""

    history: tuple[AttemptRecord, ...]
    reports: ReportLog
    first_report: int = 0  # the number that the latest attempt began with
    metrics: dict[str, Any] = field(default_factory=dict)
    setback: Outcome | None = None  # its last failure, if it is to run again


class OpenTrials:
    def __init__(self, mailbox: Mailbox, recorder: Recorder | None, stream: bool) -> None:
        self.tasks: dict[int, Task] = {}
        self.failed_to_start: int | None = None  # the latest trial that did
        self._mailbox, self._recorder, self._stream = mailbox, recorder, stream
        self._begun: dict[int, _Begun] = {}
        self._reported: set[int] = set()  # since the recorder last heard
        self._heard_at = -math.inf
        self._aborted = ""
        self._once = Once()

    def admit(self, task: Task) -> bool:
        self.tasks[task.trial] = task
        if self._aborted:
            self.give_up(task.trial, self._aborted)
        return not self._aborted

    def printed(self, trial: int, output: Output) -> None:
        self.record(printed := Printed(trial, output.rank, output.stream, output.data))
        if self._stream:
            self._mailbox.post_output(printed)

    def shown(self, shown: Shown) -> None:
        if text := shown.bundle.get("data", {}).get("text/plain"):
            self.record(Printed(shown.trial, shown.rank, 1, f"{text}\n".encode(errors="replace")))
        if self._stream:
            self._mailbox.post_output(shown)

    def started(self, started: Started) -> None:
        if not (begun := self._begun.get(started.trial)):
            past = self.tasks[started.trial].past
            begun = self._begun[started.trial] = _Begun(past.history, ReportLog(past.reports))
        begun.first_report, begun.metrics = begun.reports.count, {}
        self.record(started._replace(attempt=len(begun.history) + 1))  # earlier calls count too

    def reported(self, reported: Reported) -> None:
        begun = self._begun[reported.trial]
        begun.reports.add(len(begun.history) + 1, reported.time, reported.metrics)
        begun.metrics.update(reported.metrics)
        self._reported.add(reported.trial)

    def tick(self, running: Sequence[Running]) -> None:
        if self._recorder and (now := time.monotonic()) >= self._heard_at + _PROGRESS_EVERY:
            begun = {trial: self._begun[trial] for trial in self._reported}
            news = {trial: (each.metrics, dict(each.reports.lines)) for trial, each in begun.items()}
            self._heard_at, self._reported = now, set()
            self.record(Progress(news, frozenset(run.trial for run in running)))

    def ended(self, attempt: Attempt, ended: Ended, again: bool) -> None:
        trial, (outcome, record, values, failure) = attempt.trial, ended
        task, begun, evidence = self.tasks[trial], self._begun[trial], attempt.evidence
        if again and outcome.kind in ("stale", "limit"):  # our own restart, and no attempt of the user's
            begun.reports = begun.reports.before(begun.first_report)
            return
        self._reported.discard(trial)
        begun.history = (*begun.history, record)
        if failure and failure.at_start:
            self.failed_to_start = trial
        _, cap = attempt.slot.share
        rank = failure.rank if failure else 0
        reports, metrics = pack(begun.reports.lines.values()), evidence.metrics
        if (
            begun.first_report and not failure
        ):  # it may have gone on from its last checkpoint, with nothing to report
            metrics = {
                name: value for each in unpack(reports) for name, value in each.metrics.items()
            } | metrics
        so_far = Outcome(
            trial=trial,
            values=values,
            failure=failure,
            history=begun.history,
            peak=outcome.peak,
            metrics=metrics,
            where=evidence.where,
            replay=completed(task.replay, attempt.number, attempt.failures, cap, rank, evidence.ranks, trial),
            reports=reports,
            directory=task.directory,
            pruned=evidence.is_pruned and not failure,
            changes=evidence.returned[0].changes if 0 in evidence.returned else (),
        )
        if failure and again:
            begun.setback = so_far
            self._publish(Retrying(trial, failure, so_far))
        else:
            self._end(so_far)

    def give_up(self, trial: int, why: str, kind: type[TrialError] = TrialCancelled) -> None:
        """End a trial that is not running. One that was waiting for its retry keeps its last error."""
        begun = self._begun.get(trial)
        unstarted = Outcome(trial, [], Failure(kind, why), directory=self.tasks[trial].directory)
        self._end((begun and begun.setback) or unstarted)

    def _end(self, outcome: Outcome) -> None:
        del self.tasks[outcome.trial]
        self._begun.pop(outcome.trial, None)
        self._reported.discard(outcome.trial)
        self._publish(outcome)

    def abort(self, waiting: list[int], reason: str, example: int | None) -> None:
        self._aborted = f"was never started, because {reason}"
        self._mailbox.events.append(Aborted(reason, example))
        for trial in waiting:
            self.give_up(trial, self._aborted)

    def warn(self, text: str, topic: object = None, is_warning: bool = True) -> None:
        if self._once.is_new(topic or text):
            self._mailbox.events.append(Notice(text, is_warning))

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()

    def _publish(self, event: Retrying | Outcome) -> None:
        self.record(event)
        self._mailbox.events.append(event)

    def record(self, event: Recordable) -> None:
        if self._recorder:
            self._recorder.record(event)
