"""How many trials keep a GPU busy. Processes take turns on it, so only its idle time can be won."""

from __future__ import annotations

import math

_BUSY = 0.85
_LAG = 0.9  # seconds for new trials to get going, and for the driver's figure to follow
_WINDOW = 0.9
_STRIDE = 4  # a trial that is still loading its data looks idle, so one reading must not fill the GPU
_TRUSTED_FOR = 30.0  # then one trial fewer is tried, since trials change


class Pace:
    """Seeks the fewest trials that keep one GPU busy."""

    def __init__(self) -> None:
        self.limit = 1
        self.busy = 0.0  # over the last window
        self.settled = False  # `limit` trials keep it busy, and fewer do not
        self._count, self._since = 0, 0.0
        self._readings: list[float] = []
        self._too_few, self._too_few_at = 0, -math.inf

    @property
    def saturated(self) -> bool:
        return self.busy >= _BUSY

    def observe(self, trials: int, utilization: float, now: float) -> None:
        if trials != self._count:
            self._count, self._since, self._readings = trials, now, []
        if not trials or now < self._since + _LAG:
            return
        self._readings.append(utilization)
        if now >= self._since + _LAG + _WINDOW:
            self.busy = sum(self._readings) / len(self._readings)
            self._since, self._readings = now - _LAG, []
            self._judge(trials, now)

    def _judge(self, trials: int, now: float) -> None:
        if self.saturated:
            too_few = self._too_few if now - self._too_few_at < _TRUSTED_FOR else 0
            fewer = max(too_few + 1, trials - max(1, trials // 4))
            self.limit = min(self.limit, trials, fewer)
        else:
            self._too_few, self._too_few_at = trials, now
            self.limit = max(trials + 1, int(trials / max(self.busy, 1 / _STRIDE)))
        self.settled = self.saturated and self.limit == trials
