"""What a sweep shows: trials' output, notices, failures and progress."""

from __future__ import annotations

import contextlib
import sys
import time

from ..._parts.errors import TrialCancelled
from ..._parts.options import Options
from ..._parts.results import Trial
from ..events import Printed, Status
from .lines import Lines


class Display:
    def __init__(self, options: Options, total: int | None) -> None:
        self.total = total
        self.show_failures = True
        self._options = options
        self._lines = Lines()
        self._done = self._failed = 0
        self._shown_at = time.monotonic()

    def output(self, event: Printed) -> None:
        if (text := self._lines.feed(*event)) is not None:
            self._print(event.trial, event.rank, event.stream, text)

    def notice(self, text: str) -> None:
        self._write(2, f"isolate: {text}\n")

    def retrying(self, trial: int, summary: str) -> None:
        self._flush(trial)
        if self._options.progress:
            self.notice(f"Trial {trial} {summary}. It will run again.")

    def finished(self, trial: Trial, quietly: bool = False) -> None:
        self._flush(trial.index)
        if trial.error is None:
            self._done += 1
        elif not isinstance(trial.error, TrialCancelled):
            self._failed += 1
            if self._options.progress and self.show_failures and not quietly:
                self.notice(f"Trial {trial.index} {trial.error.summary}")

    def refresh(self, status: Status) -> None:
        if self._options.progress and time.monotonic() - self._shown_at > 30:
            self._shown_at = time.monotonic()
            self.notice(f"{self._done} done, {self._failed} failed, {len(status.running)} running")

    def close(self, status: Status) -> None:
        pass

    def _flush(self, trial: int) -> None:
        for line in self._lines.end(trial):
            self._print(trial, *line)

    def _print(self, trial: int, rank: int, stream: int, text: str) -> None:
        prefix = f"[{trial}:{rank}] " if self._options.ranks > 1 else f"[{trial}] "
        self._write(stream, prefix + text.replace("\n", "\n" + prefix) + "\n")

    def _write(self, stream: int, text: str) -> None:
        file = sys.stdout if stream == 1 else sys.stderr
        # A closed pipe or a narrow encoding must not end the sweep.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            encoding = getattr(file, "encoding", None) or "utf-8"
            file.write(text if text.isascii() else text.encode(encoding, "replace").decode(encoding))
            file.flush()
