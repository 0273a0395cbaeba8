"""What a sweep shows: trials' output, notices, failures and progress."""

from __future__ import annotations

import contextlib
import contextvars
import time
from collections.abc import Callable, Mapping
from typing import Any

from isolate._api.options import Options
from isolate._engine.events import Printed, Shown, Status
from isolate._errors import TrialCancelled, TrialError
from isolate._results.results import Trial
from isolate._results.table_row import row_of
from isolate._results.varying import Varying
from isolate._text import count, keywords, one_line, printable, size

from .limits import FailureLimit, OutputLimit
from .screen import Screen, find_screen
from .streams import Streams
from .tally import Tally
from .view import View, summary, view_of

_LEAST_DISPLAY = 1024  # what one counts for: to a browser, each is much more than its text


class Display:
    """Driven by one thread at a time, which need not be the one that made it."""

    def __init__(self, options: Options, total: int | None) -> None:
        self.total = total
        self.lists_all = False
        """Whether all `total` points end up in a table, even those that were never submitted."""
        self.show_failures = True
        self.live_by_default = True
        """Whether progress="auto" shows progress. Set it before the first `refresh`."""
        self.params: Mapping[int, Any] = {}
        """The parameters of the running trials, by trial."""
        self._options = options
        self._screen = find_screen()
        self._streams = Streams()
        self._cells: dict[int, contextvars.Context] = {}  # tell a notebook where held lines belong
        self._varying = Varying()
        self._tally = Tally(options.ranking)
        self._failures, self._retries, self._left_out = FailureLimit(), FailureLimit(), FailureLimit()
        self._output = OutputLimit(self._screen.trial_limit, self._screen.sweep_limit)
        self._unshown = 0
        self._drawn = self._closed = False
        self._draw_at = time.monotonic() + self._screen.delay

    def output(self, event: Printed) -> None:
        if self._output.room(event.trial) <= 0:
            self._streams.end(event.trial)  # or its last bar would stay in the view
            return
        self._cells[event.trial] = contextvars.copy_context()
        for said in self._streams.feed(*event):
            self._print(*said)

    def shown(self, event: Shown) -> None:
        """Show what a trial has passed to `display`, whole or not at all."""
        for said in self._streams.completed(event.trial, event.rank):
            self._print(*said)
        trial, amount = event.trial, max(event.bundle["size"], _LEAST_DISPLAY)
        if amount <= (room := self._output.room(trial)):
            self._open()
            self._show(lambda screen: screen.display(self._prefix(trial, event.rank), event.bundle))
            self._spend(trial, amount)
        elif room > 0 and self._left_out.admits(why := self._output.too_large(trial, amount)):
            rest = " Further ones like it are left out in silence." if self._left_out.is_last(why) else ""
            self.notice(
                f"Trial {trial} displayed {amount / 1024:.0f} KiB, which is not shown: it {why}. "
                f"Save it to a file, or return it.{rest}"
            )

    def varying_first(self, params: Any) -> Any:
        """Return a trial's parameters in the order in which to show them."""
        self._varying.note([*self.params.values(), params])
        return self._varying.first(params)

    def notice(self, text: str) -> None:
        self._write(2, f"isolate: {printable(text)}\n")

    def retrying(self, trial: int, summary: str) -> None:
        self._flush(trial)
        if self._options.progress and self._retries.admits(summary):
            rest = " Further retries like this are not shown." if self._retries.is_last(summary) else ""
            self.notice(f"Trial {trial} {summary.rstrip('.')}. It will run again.{rest}")

    def finished(self, trial: Trial, quietly: bool = False) -> None:
        self._flush(trial.index)
        self._tally.add(row_of(trial))
        error = trial.error
        wanted = self._options.progress and self.show_failures and not quietly
        if wanted and error is not None and not isinstance(error, TrialCancelled):
            self._failed(trial, error)
        self._output.forget(trial.index)

    def _failed(self, trial: Trial[Any], error: TrialError) -> None:
        if not self._failures.admits(error.summary, error.place):
            self._unshown += 1
            return
        params = f" ({shown})" if (shown := keywords(self.varying_first(trial.params), 80)) else ""
        place = f"\n    at {error.place}" if error.place else ""
        self.notice(f"Trial {trial.index}{params} {one_line(error.summary)}{place}")
        if self._failures.is_last(error.summary, error.place):
            self.notice("Further failures like this are only counted.")

    def refresh(self, status: Status) -> None:
        for said in self._streams.at_rest():
            self._cells[said.trial].run(self._print, *said)
        self._draw(status)

    def _draw(self, status: Status) -> None:
        if (now := time.monotonic()) < self._draw_at or self._closed:
            return
        progress = self._options.progress
        if progress is True or (progress and self.live_by_default):
            self._drawn = True
            self._show(lambda screen: screen.draw(self._view(status, screen.rows())))
        self._draw_at = now + self._screen.pause

    def _view(self, status: Status, rows: int) -> View:
        self._varying.note(self.params.values())
        params = {run.trial: self._varying.first(self.params.get(run.trial, {})) for run in status.running}
        return view_of(self._tally, self.total, status, params, rows, self._streams.bars)

    def close(self, status: Status) -> None:
        if self._closed:
            return
        self._closed = True
        if self._unshown:
            self.notice(f"{count(self._unshown, 'more failure')} not shown.")
        wanted = self._drawn or self._options.progress is True
        self._show(
            lambda screen: screen.close(summary(self._tally, self.total, self.lists_all) if wanted else None)
        )

    def _open(self) -> None:
        if not self._drawn and not self._screen.delay:
            self._draw(Status())  # a notebook's view stays where it first appears: above the output

    def _write(self, stream: int, text: str) -> None:
        self._open()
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
        self._cells.pop(trial, None)
        for said in self._streams.end(trial):
            self._print(*said)

    def _prefix(self, trial: int, rank: int) -> str:
        return f"[{trial}:{rank}] " if rank or self._options.ranks > 1 else f"[{trial}] "

    def _print(self, trial: int, rank: int, stream: int, text: str) -> None:
        if (room := self._output.room(trial)) <= 0:
            return
        prefix = self._prefix(trial, rank)
        text = prefix + text.replace("\n", "\n" + prefix)
        self._write(stream, (text[: int(room)] if len(text) > room else text) + "\n")
        self._spend(trial, int(min(room, len(text) + 1)))

    def _spend(self, trial: int, amount: int) -> None:
        if full := self._output.spend(trial, amount):
            self.notice(f"{full} {self._where_kept()}")

    def dropped(self, amount: int) -> None:
        self.notice(f"{size(amount)} of output came faster than it was read. {self._where_kept()}")

    def _where_kept(self) -> str:
        if self._options.log_dir:
            return f"All of it is in {self._options.log_dir}."
        if self._options.directory:
            return f"All of it is in each trial's trial.log, under {self._options.directory}."
        return "directory= or log_dir= keeps all of it."
