"""One file of output for each trial: in `log_dir`, and in the trial's folder."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Sequence
from typing import BinaryIO

from isolate._engine.events import Outcome, Printed, Recordable, Retrying, Started
from isolate._results.live.error_text import details
from isolate._results.results import AttemptRecord
from isolate._system import files
from isolate._text import duration, printable

LOG = "trial.log"
_MARK = re.compile(rb"^=== \S+ \S+ attempt (\d+) (started|ended) .* ===\n", re.MULTILINE)


def in_log_dir(folder: str) -> Logs:
    os.makedirs(folder, exist_ok=True)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"log_dir {folder!r} is not writable")
    return Logs(lambda trial: os.path.join(folder, f"trial-{trial}.log"), folder, marks=False)


class Logs:
    def __init__(self, path: Callable[[int], str], folder: str, marks: bool) -> None:
        """With `marks`, a line tells where each attempt starts, and one where it ends."""
        self.path = path
        self._folder, self._marks = folder, marks
        self._files: dict[int, BinaryIO] = {}

    def record(self, event: Recordable) -> str | None:
        if isinstance(event, Printed):
            return self._write(event.trial, event.data)
        if isinstance(event, Started) and self._marks:
            where = event.where if event.node in event.where else f"{event.where} of {event.node}"
            return self._write(event.trial, _mark(event.attempt, f"started on {where}"), own_line=True)
        outcome = event.so_far if isinstance(event, Retrying) else event
        if not isinstance(outcome, Outcome) or not outcome.history:  # or it never ran
            return None
        data = b""
        if failure := outcome.failure:
            lines = [f"isolate: trial {outcome.trial} {failure.cause}", *details(failure._replace(output=""))]
            data = printable("\n".join(["", *lines, ""])).encode()
        if self._marks:
            last = outcome.history[-1]
            how = {"ok": "it was pruned" if outcome.pruned else "it returned"}.get(last.outcome, last.outcome)
            data += _mark(
                len(outcome.history), f"ended after {duration(last.seconds)} in the function: {how}"
            )
            if outcome.trial not in self._files and not isinstance(event, Retrying):
                return None  # it was stopped while it waited for a retry, and this attempt has its mark
        return self._write(outcome.trial, data, own_line=self._marks, last=True)

    def _write(self, trial: int, data: bytes, own_line: bool = False, last: bool = False) -> str | None:
        try:
            if trial not in self._files:
                # Appended to, so that a rerun never wipes out the record of a failure.
                self._files[trial] = open(self.path(trial), "a+b" if self._marks else "ab", buffering=0)  # noqa: SIM115
            file = self._files[trial]
            if (
                own_line
                and (size := file.seek(0, os.SEEK_END))
                and files.read_at(file.fileno(), 1, size - 1) != b"\n"
            ):
                data = b"\n" + data.removeprefix(b"\n")
            file.write(data)
            if last:
                self._files.pop(trial).close()
        except OSError as error:
            if broken := self._files.pop(trial, None):
                with contextlib.suppress(OSError):
                    broken.close()
            return f"Some output could not be written to {self._folder}: {error.strerror}."
        return None

    def close(self) -> None:
        while self._files:
            with contextlib.suppress(OSError):
                self._files.popitem()[1].close()


def mark_killed(log: str, history: Sequence[AttemptRecord]) -> None:
    """End the attempt that was running when its caller was killed."""
    with contextlib.suppress(OSError), open(log, "ab") as file:
        at = history[-1].began + history[-1].seconds
        file.write(b"\n" + _mark(len(history), "ended about now: its caller was killed", at))


def attempts_in(log: bytes) -> dict[int, bytes]:
    """Return the output of each attempt, by its number. The last is left out unless it is whole."""
    _, *pieces = _MARK.split(log)
    found: dict[int, bytes] = {}
    for number, what, output in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        if what == b"started":
            found = {earlier: text for earlier, text in found.items() if earlier < int(number)}
            found[int(number)] = output
    if pieces[-2:-1] != [b"ended"] and found:
        del found[max(found)]
    return found


def _mark(attempt: int, what: str, at: float | None = None) -> bytes:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))
    return f"=== {when} attempt {attempt} {what} ===\n".encode(errors="replace")
