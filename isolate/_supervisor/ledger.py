"""The trials that have not ended yet, and the one way out for each: recorded first, then reported."""

from __future__ import annotations

from collections.abc import Sequence

from .._node.interface import Notice, Output
from .._parts.results import Span
from .._scheduler.scheduler import Ending
from .attempt import Attempt, cancelled
from .events import Failure, Finished, Printed, Recorder, Retrying, Task
from .mailbox import Mailbox


class Ledger:
    def __init__(self, mailbox: Mailbox, recorders: Sequence[Recorder], stream: bool) -> None:
        self.tasks: dict[int, Task] = {}
        self.recorders = recorders
        self._mailbox = mailbox
        self._stream = stream
        self._spans: dict[int, tuple[Span, ...]] = {}
        self._failures: dict[int, Failure] = {}  # of trials that will run again
        self._warned: set[str] = set()

    def printed(self, trial: int, output: Output) -> None:
        printed = Printed(trial, output.rank, output.stream, output.data)
        self._record(printed)
        if self._stream:
            self._mailbox.post_output(printed)

    def retry(self, trial: int, ending: Ending, span: Span, failure: Failure) -> None:
        self._failures[trial] = failure
        if ending.kind != "stale":  # that one was our restart, and no attempt of the user's
            self._spans[trial] = (*self._spans.get(trial, ()), span)
            self._publish(Retrying(trial, failure))

    def finish(
        self, attempt: Attempt, ending: Ending, span: Span, values: list[bytes], failure: Failure | None
    ) -> None:
        trial, where = attempt.task.trial, attempt.where if failure else ""
        del self.tasks[trial]
        self._failures.pop(trial, None)
        spans = self._spans.pop(trial, ()) + (() if ending.kind == "stale" else (span,))
        self._publish(Finished(trial, values, failure, spans, ending.peak, attempt.metrics, where))

    def give_up(self, trial: int, why: str) -> None:
        """End a trial that is not running. One that was waiting for its retry keeps its last error."""
        del self.tasks[trial]
        failure = self._failures.pop(trial, None) or cancelled(why)
        self._publish(Finished(trial, [], failure, self._spans.pop(trial, ())))

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._mailbox.events.append(Notice(text, warning=True))

    def _publish(self, event: Retrying | Finished) -> None:
        if self.recorders:
            self._record(event)
        self._mailbox.events.append(event)

    def _record(self, event: Printed | Retrying | Finished) -> None:
        for recorder in self.recorders:
            if warning := recorder.record(event):
                self.warn(warning)
