"""How many trials keep a GPU busy. Processes take turns on it, so only its idle time can be won.

A trial that is starting or compiling leaves the GPU idle too, and the driver gives one figure for all. So idle time
is believed only if the GPU is about as busy as its trials would make it if all were at work, if all have reported,
or once it is the mean over whole trials. Until then the count creeps.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

WINDOW = 0.9
_BUSY = 0.85
_LAG = 0.9  # seconds for new trials to get going, and for the driver's figure to follow
_STRIDE = 4  # a trial may have a light phase, so one window must not fill the GPU
_TRUSTED_FOR = 30.0  # then one trial fewer is tried, since trials change
_AT_WORK = 0.03
_MOST = 0.7  # of the work expected, since trials that take turns slow each other down
_CREEP = 10.0  # seconds for each further trial


@dataclass
class _Span:
    """The readings since idle time was last believed."""

    began: float
    last: float
    readings: int = 0
    busy: float = 0.0  # summed, like `trials`
    trials: int = 0
    finished: int = 0


class Pace:
    """Seeks the fewest trials that keep one GPU busy."""

    def __init__(self) -> None:
        self.limit = 1
        self.busy = 0.0  # over the last window
        self.settled = False  # `limit` trials keep it busy, and fewer do not
        self._count, self._since = 0, 0.0
        self._readings: list[float] = []
        self._too_few, self._too_few_at = 0, -math.inf
        self._background = 1.0  # the lowest reading, which is a desktop's or a stranger's
        self._duty: float | None = None  # what one trial at work adds to that
        self._span: _Span | None = None
        self._doubted_since: float | None = None

    @property
    def saturated(self) -> bool:
        return self.busy >= _BUSY

    def observe(self, trials: int, utilization: float, now: float, have_reported: bool) -> int:
        """Take a reading. Return how many trials it shows to be at work, if it ends a window."""
        self._background = min(self._background, utilization)
        if trials != self._count:
            self._count, self._since, self._readings = trials, now, []
        if not trials or now < self._since + _LAG:
            return 0
        span = self._span = self._span or _Span(now, now)
        span.last, span.readings = now, span.readings + 1
        span.busy, span.trials = span.busy + utilization, span.trials + trials
        self._readings.append(utilization)
        if now < self._since + _LAG + WINDOW:
            return 0
        readings, self._readings, self._since = self._readings, [], now - _LAG
        return self._end_window(readings, now, have_reported)

    def finished(self) -> None:
        """A trial has run to its end. Over whole trials, the time that they take to start is idle time like any."""
        if not (span := self._span):
            return
        span.finished += 1
        if span.finished >= self._count > 0 and span.last - span.began >= WINDOW:
            self._span = None
            busy = span.busy / span.trials * self._count
            if max(busy, span.busy / span.readings) < _BUSY:
                self.busy = busy
                self._judge(span.last)

    def _end_window(self, readings: list[float], now: float, have_reported: bool) -> int:
        trials, self.busy = self._count, sum(readings) / len(readings)
        work = min(readings) - self._background  # making a model's weights shows in one reading only
        is_steady = work >= _AT_WORK
        if self._duty is None and is_steady:
            self._duty = work  # for all we know, of a single trial
        all_work = have_reported or (self._duty is not None and work >= _MOST * self._duty * trials)
        if all_work or self.saturated:
            self._judge(now)
        else:
            self._creep(now)
        return trials if all_work else int(is_steady)

    def _creep(self, now: float) -> None:
        self.settled = False
        if self._doubted_since is None:
            self._doubted_since = now
        elif now - self._doubted_since >= _CREEP:
            self.limit, self._doubted_since = max(self.limit, self._count + 1), now

    def _judge(self, now: float) -> None:
        trials, self._doubted_since = self._count, None
        if self.saturated:
            too_few = self._too_few if now - self._too_few_at < _TRUSTED_FOR else 0
            fewer = max(too_few + 1, trials - max(1, trials // 4))
            self.limit = min(self.limit, trials, fewer)
        else:
            self._too_few, self._too_few_at = trials, now
            self.limit = max(trials + 1, int(trials / max(self.busy, 1 / _STRIDE)))
            self._duty, self._span = max(0.0, self.busy - self._background) / trials, None
        self.settled = self.saturated and self.limit == trials
