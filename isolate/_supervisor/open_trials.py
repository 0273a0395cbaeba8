"""The trials that have not ended yet, and the one way out for each: recorded first, then reported."""

from __future__ import annotations

from collections.abc import Sequence

from .._node.protocol import Notice, Output
from .._results.results import AttemptRecord
from .._scheduler.scheduler import AttemptOutcome
from .attempt import Attempt, cancelled
from .events import Failure, Outcome, Printed, Recorder, Retrying, Task
from .mailbox import Mailbox


class OpenTrials:
    def __init__(self, mailbox: Mailbox, recorders: Sequence[Recorder], stream: bool) -> None:
        self.tasks: dict[int, Task] = {}
        self.recorders = recorders
        self._mailbox = mailbox
        self._stream = stream
        self._history: dict[int, tuple[AttemptRecord, ...]] = {}
        self._failures: dict[int, Failure] = {}  # of trials that will run again
        self._warned: set[str] = set()

    def printed(self, trial: int, output: Output) -> None:
        printed = Printed(trial, output.rank, output.stream, output.data)
        self._record(printed)
        if self._stream:
            self._mailbox.post_output(printed)

    def retry(self, trial: int, ending: AttemptOutcome, span: AttemptRecord, failure: Failure) -> None:
        self._failures[trial] = failure
        if ending.kind != "stale":  # that one was our restart, and no attempt of the user's
            self._history[trial] = (*self._history.get(trial, ()), span)
            self._publish(Retrying(trial, failure))

    def finish(
        self,
        attempt: Attempt,
        ending: AttemptOutcome,
        span: AttemptRecord,
        values: list[bytes],
        failure: Failure | None,
    ) -> None:
        trial, where = attempt.task.trial, attempt.where if failure else ""
        del self.tasks[trial]
        self._failures.pop(trial, None)
        history = self._history.pop(trial, ()) + (() if ending.kind == "stale" else (span,))
        self._publish(Outcome(trial, values, failure, history, ending.peak, attempt.metrics, where))

    def give_up(self, trial: int, why: str) -> None:
        """End a trial that is not running. One that was waiting for its retry keeps its last error."""
        del self.tasks[trial]
        failure = self._failures.pop(trial, None) or cancelled(why)
        self._publish(Outcome(trial, [], failure, self._history.pop(trial, ())))

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._mailbox.events.append(Notice(text, warning=True))

    def _publish(self, event: Retrying | Outcome) -> None:
        if self.recorders:
            self._record(event)
        self._mailbox.events.append(event)

    def _record(self, event: Printed | Retrying | Outcome) -> None:
        for recorder in self.recorders:
            if warning := recorder.record(event):
                self.warn(warning)
