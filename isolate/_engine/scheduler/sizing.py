"""Learning how much memory trials need, and so how many to put on a GPU."""

from __future__ import annotations

from isolate._text import MIB

_MEMORY = 60  # trials remembered, so that the choice follows a sweep whose sizes drift
FIRST_GUESS = 4  # trials per GPU before anything is known
_SMALLEST_GUESS = 256 * MIB
_MUST_FIT = 0.1  # the least part of the known trials that a first cap must suit


def with_margin(need: int) -> int:
    return int(need * 1.1) + 32 * MIB


class Sizing:
    def __init__(self) -> None:
        self.needs: dict[int, int] = {}  # bytes by trial, without the context
        self._time_to_fail = self._time_to_finish = 0.0
        self._chosen: dict[tuple[int, int, int], int] = {}  # costing every count anew is slow

    def observe(self, trial: int, need: int) -> None:
        if need <= self.needs.get(trial, -1):
            return
        self.needs.pop(trial, None)
        self.needs[trial] = need
        if len(self.needs) > _MEMORY:
            del self.needs[next(iter(self.needs))]
        self._chosen.clear()

    def time(self, seconds: float, finished: bool) -> None:
        if finished:
            self._time_to_finish = _blend(self._time_to_finish, seconds)
        else:
            self._time_to_fail = _blend(self._time_to_fail, seconds)

    def per_device(self, free: int, overhead: int, most: int) -> int:
        """Return the count that takes the least memory over time, counting the trials it would make retry."""
        most = min(most, max(1, free // (overhead + _SMALLEST_GUESS)))
        key = (free // (64 * MIB), overhead, most)
        if key not in self._chosen:
            if self.needs:
                # By cost alone, caps that nothing fits can win: quick failures are a cheap way to measure.
                modest = sorted(self.needs.values())[int(len(self.needs) * _MUST_FIT)]
                counts = range(1, max(1, min(most, free // (with_margin(modest) + overhead))) + 1)
                self._chosen[key] = min(counts, key=lambda n: self._cost(free, overhead, n))
            else:
                self._chosen[key] = min(FIRST_GUESS, most)
        return self._chosen[key]

    def _cost(self, free: int, overhead: int, count: int) -> float:
        share = free / count
        timed = self._time_to_fail and self._time_to_finish
        wasted = min(1.0, max(0.1, self._time_to_fail / self._time_to_finish)) if timed else 0.5
        total = 0.0
        for need in self.needs.values():
            required = with_margin(need) + overhead
            if required <= share or count == 1:
                total += share
            else:  # a retry also leaves a gap that other trials cannot always fill
                total += share * wasted + min(free, 1.2 * max(required, 1.5 * share))
        return total


def _blend(mean: float, value: float) -> float:
    return 0.8 * mean + 0.2 * value if mean else value
