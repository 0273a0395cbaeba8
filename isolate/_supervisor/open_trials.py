"""The trials that have not ended yet, and the one way out for each: recorded first, then reported."""

from __future__ import annotations

from collections.abc import Sequence

from .._errors import TrialCancelled, TrialError
from .._node.protocol import Notice, Output
from .._results.results import AttemptRecord
from .attempt import Attempt, Ended
from .events import (
    Aborted,
    Failure,
    Outcome,
    Printed,
    Recorder,
    Reported,
    Retrying,
    Running,
    Shown,
    Started,
    Task,
)
from .mailbox import Mailbox


class OpenTrials:
    def __init__(self, mailbox: Mailbox, recorders: Sequence[Recorder], stream: bool) -> None:
        self.tasks: dict[int, Task] = {}
        self.failed_to_start: int | None = None  # the latest trial that did
        self._mailbox, self._recorders, self._stream = mailbox, recorders, stream
        self._retried: dict[int, tuple[Failure, tuple[AttemptRecord, ...]]] = {}
        self._aborted = ""
        self._warned: set[object] = set()

    def admit(self, task: Task) -> bool:
        self.tasks[task.trial] = task
        if self._aborted:
            self.give_up(task.trial, self._aborted)
        return not self._aborted

    def printed(self, trial: int, output: Output) -> None:
        self._record(printed := Printed(trial, output.rank, output.stream, output.data))
        if self._stream:
            self._mailbox.post_output(printed)

    def shown(self, shown: Shown) -> None:
        if self._stream:
            self._mailbox.post_output(shown)

    def started(self, started: Started) -> None:
        pass

    def reported(self, reported: Reported) -> None:
        pass

    def tick(self, running: Sequence[Running]) -> None:
        pass

    def ended(self, attempt: Attempt, ended: Ended, again: bool) -> None:
        trial, (outcome, record, values, failure) = attempt.trial, ended
        if again and outcome.kind in ("stale", "limit"):  # our own restart, and no attempt of the user's
            return
        history = (*self._retried.pop(trial, (None, ()))[1], record)
        if failure and failure.at_start:
            self.failed_to_start = trial
        if failure and again:
            self._retried[trial] = failure, history
            self._publish(Retrying(trial, failure, Outcome(trial, [], failure, history)))
        else:
            del self.tasks[trial]
            metrics, where = attempt.evidence.metrics, attempt.evidence.where
            self._publish(Outcome(trial, values, failure, history, outcome.peak, metrics, where))

    def give_up(self, trial: int, why: str, kind: type[TrialError] = TrialCancelled) -> None:
        """End a trial that is not running. One that was waiting for its retry keeps its last error."""
        del self.tasks[trial]
        self._publish(Outcome(trial, [], *self._retried.pop(trial, (Failure(kind, why), ()))))

    def abort(self, waiting: list[int], reason: str, example: int | None) -> None:
        self._aborted = f"was never started, because {reason}"
        self._mailbox.events.append(Aborted(reason, example))
        for trial in waiting:
            self.give_up(trial, self._aborted)

    def warn(self, text: str, topic: object = None) -> None:
        if (topic or text) not in self._warned:
            self._warned.add(topic or text)
            self._mailbox.events.append(Notice(text, warning=True))

    def close(self) -> None:
        self._record(None)

    def _publish(self, event: Retrying | Outcome) -> None:
        self._record(event)
        self._mailbox.events.append(event)

    def _record(self, event: Printed | Retrying | Outcome | None) -> None:
        for recorder in self._recorders:
            try:
                if event is None:
                    recorder.close()
                elif warning := recorder.record(event):
                    self.warn(warning)
            except Exception as error:  # no listener may end a sweep
                text = (
                    f"The sweep goes on, but its record may be incomplete: {type(recorder).__name__} raised"
                )
                self.warn(f"{text} {error!r}.", topic=type(recorder))
