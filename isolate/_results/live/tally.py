"""Counting a sweep's trials, and estimating the time left."""

from __future__ import annotations

import math
import time
from collections import deque

from isolate._engine.events import Running, Status
from isolate._goal import Goal
from isolate._results.ranking import shown_score
from isolate._results.table_row import TableRow
from isolate._results.wording import best_of

_ENOUGH = 10  # successes, after which failures are expected to go on at their rate so far


class Tally:
    def __init__(self, goal: Goal | None = None) -> None:
        self.best = ""  # the best trial so far, in words
        self._goal = goal
        self._best_place: tuple[float, int] | None = None
        self.done = self.pruned = self.failed = self.stopped = self.outdated = 0
        self.opened = time.time()
        self._latest: deque[int] = deque(maxlen=1024)
        self._timed = self._timed_failures = 0
        self._seconds = self._failures_seconds = 0.0
        self._first_began = float("inf")

    @property
    def ended(self) -> int:
        return self.done + self.pruned + self.failed + self.stopped

    def add(self, row: TableRow) -> None:
        """Count a trial that has ended."""
        self._latest.append(row.index)
        self.outdated += row.outdated
        if row.pruned:
            self.pruned += 1
        elif row.ok:
            self.done += 1
            self._rank(row)
        elif row.state == "cancelled":
            self.stopped += 1
            return
        else:
            self.failed += 1
        # Results that resume= found took no time in this sweep.
        if row.attempts and row.began >= self.opened:
            if row.ok:
                self._timed += 1
                self._seconds += row.seconds
            else:
                self._timed_failures += 1
                self._failures_seconds += row.seconds
            self._first_began = min(self._first_began, row.began)

    def _rank(self, row: TableRow) -> None:
        if (
            (goal := self._goal)
            and (score := shown_score(row, goal.name)) is not None
            and not math.isnan(score)
        ):
            place = (score if goal.mode == "min" else -score, row.index)
            if self._best_place is None or place < self._best_place:
                self._best_place, self.best = place, best_of(row.index, goal, score)

    def running(self, status: Status) -> list[Running]:
        """Return the running trials. The status is a moment old, and may list some that have ended."""
        ended = set(self._latest)
        return sorted((run for run in status.running if run.trial not in ended), key=lambda run: run.trial)

    def seconds_left(self, total: int | None, running: list[Running], now: float) -> float | None:
        """Estimate it from the trials that succeeded: how long a failure took says little about the others."""
        if total is None or not self._seconds or self.ended >= total:
            return None
        ages = [max(now - run.since, 0) for run in running if not run.starting]
        # The quick trials end first, so those that have outlasted them are evidence too.
        overdue = [age for age in ages if age > self._seconds / self._timed]
        mean = (self._seconds + sum(overdue)) / (self._timed + len(overdue))
        # Running trials count in part, or the estimate would jump each time a wave of them ends.
        parts = [min(age / mean, 0.9) for age in ages]
        work = self._timed + self._failures_seconds / mean  # in trials of the mean length
        pace = (now - self._first_began) / (work + sum(parts))
        each = work / (self._timed + self._timed_failures) if self._timed >= _ENOUGH else 1
        return max((total - self.ended - sum(parts)) * each * pace, (1 - min(parts, default=1)) * mean)
