"""Keeping failures and output from flooding the screen."""

from __future__ import annotations

import time
from collections import Counter

from isolate._text import size

_REPEATS = 3
_BURST = 20
_SECONDS_EACH = 10.0


class FailureLimit:
    """Admits each cause a few times; and of distinct causes a burst, then one now and then.

    The first failure at each place is always admitted, since a program has only so many.
    """

    def __init__(self) -> None:
        self._seen: Counter[tuple[str, str]] = Counter()
        self._places = {""}
        self._allowance = float(_BURST)
        self._at = time.monotonic()

    def admits(self, cause: str, place: str = "") -> bool:
        now = time.monotonic()
        self._allowance, self._at = min(self._allowance + (now - self._at) / _SECONDS_EACH, _BURST), now
        if place in self._places and (self._allowance < 1 or self._seen[cause, place] >= _REPEATS):
            return False
        self._allowance = max(self._allowance - 1, 0)
        self._seen[cause, place] += 1
        self._places.add(place)
        return True

    def is_last(self, cause: str, place: str = "") -> bool:
        return self._seen[cause, place] == _REPEATS


class OutputLimit:
    """Counts the characters shown, for each trial and in all."""

    def __init__(self, each: float, overall: float) -> None:
        self._each, self._overall = each, overall
        self._used: dict[int, int] = {}
        self._total = 0

    def room(self, trial: int) -> float:
        return min(self._each - self._used.get(trial, 0), self._overall - self._total)

    def spend(self, trial: int, amount: int) -> str | None:
        """Return what to tell the user, if this has used up the room."""
        self._used[trial] = self._used.get(trial, 0) + amount
        self._total += amount
        if self._total >= self._overall:
            return f"Trials have printed {size(self._overall)}; further output is not shown here."
        if self._used[trial] >= self._each:
            return f"Trial {trial} has printed {self._each / 1024:.0f} KiB; the rest is not shown here."
        return None

    def too_large(self, trial: int, amount: int) -> str:
        each = self._each - self._used.get(trial, 0) < amount
        limit = f"{self._each / 1024:.0f} KiB for each trial" if each else f"{size(self._overall)} in all"
        return f"would pass the limit on output, {limit}"

    def forget(self, trial: int) -> None:
        self._used.pop(trial, None)
