"""What a sweep shows: trials' output, notices, failures and progress."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any

from .._errors import TrialCancelled
from .._options import Options
from .._results.results import Trial
from .._supervisor.events import Printed, Status
from .._text import count, keywords, one_line, printable
from .limits import FailureLimit, OutputLimit
from .lines import Lines
from .screen import Screen, find_screen
from .tally import Tally
from .view import summary, view_of


class Display:
    """Driven by one thread at a time, which need not be the one that made it."""

    def __init__(self, options: Options, total: int | None) -> None:
        self.total = total
        self.show_failures = True
        self.live_by_default = True
        """Whether progress="auto" shows progress. Set it before the first `refresh`."""
        self.params: Mapping[int, Any] = {}
        """The parameters of the running trials, by trial."""
        self._options = options
        self._screen = find_screen()
        self._lines = Lines()
        self._tally = Tally()
        self._failures, self._retries = FailureLimit(), FailureLimit()
        self._output = OutputLimit(self._screen.trial_limit, self._screen.sweep_limit)
        self._unshown = 0
        self._drawn = self._closed = False
        self._draw_at = time.monotonic() + self._screen.delay

    def output(self, event: Printed) -> None:
        if self._output.room(event.trial) > 0 and (text := self._lines.feed(*event)) is not None:
            self._print(event.trial, event.rank, event.stream, text)

    def notice(self, text: str) -> None:
        self._write(2, f"isolate: {printable(text)}\n")

    def retrying(self, trial: int, summary: str) -> None:
        self._flush(trial)
        if self._options.progress and self._retries.admits(summary):
            rest = " Further retries like this are not shown." if self._retries.is_last(summary) else ""
            self.notice(f"Trial {trial} {summary.rstrip('.')}. It will run again.{rest}")

    def finished(self, trial: Trial, quietly: bool = False) -> None:
        self._flush(trial.index)
        self._tally.add(trial)
        error = trial.error
        wanted = self._options.progress and self.show_failures and not quietly
        if wanted and error is not None and not isinstance(error, TrialCancelled):
            if self._failures.admits(error.summary):
                params = f" ({shown})" if (shown := keywords(trial.params, 80)) else ""
                self.notice(f"Trial {trial.index}{params} {one_line(error.summary)}")
                if self._failures.is_last(error.summary):
                    self.notice("Further failures like this are only counted.")
            else:
                self._unshown += 1
        self._output.forget(trial.index)

    def refresh(self, status: Status) -> None:
        if (now := time.monotonic()) < self._draw_at or self._closed:
            return
        progress = self._options.progress
        if progress is True or (progress and self.live_by_default):
            self._drawn = True
            self._show(lambda s: s.draw(view_of(self._tally, self.total, status, self.params, s.rows())))
        self._draw_at = now + self._screen.pause

    def close(self, status: Status) -> None:
        if self._closed:
            return
        self._closed = True
        if self._unshown:
            self.notice(f"{count(self._unshown, 'more failure')} not shown.")
        wanted = self._drawn or self._options.progress is True
        self._show(lambda screen: screen.close(summary(self._tally, self.total) if wanted else None))

    def _write(self, stream: int, text: str) -> None:
        if not self._drawn and not self._screen.delay:
            self.refresh(Status())  # a notebook's view stays where it first appears: above the output
        self._show(lambda screen: screen.write(stream, text))

    def _show(self, action: Callable[[Screen], None]) -> None:
        """No screen may end a sweep: one that fails gives way to plain lines."""
        try:
            action(self._screen)
        except Exception as error:
            if type(failed := self._screen) is not Screen:
                self._screen = Screen()
                with contextlib.suppress(Exception):
                    failed.close(None)
                self.notice(f"The live view failed ({error!r}). The sweep goes on without it.")

    def _flush(self, trial: int) -> None:
        for line in self._lines.end(trial):
            self._print(trial, *line)

    def _print(self, trial: int, rank: int, stream: int, text: str) -> None:
        if (room := self._output.room(trial)) <= 0:
            return
        prefix = f"[{trial}:{rank}] " if self._options.ranks > 1 else f"[{trial}] "
        text = prefix + text.replace("\n", "\n" + prefix)
        self._write(stream, (text[: int(room)] if len(text) > room else text) + "\n")
        if full := self._output.spend(trial, int(min(room, len(text) + 1))):
            where = f"All of it is in {self._options.log_dir}." if self._options.log_dir else ""
            self.notice(f"{full} {where or 'log_dir= keeps all of it.'}")
