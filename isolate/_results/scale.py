"""The range of a plot's y axis, which a trial that diverged must not stretch."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from isolate._goal import Mode

_MARGIN = 0.05


class Limits(NamedTuple):
    low: float
    high: float

    def hold(self, number: float) -> bool:
        return self.low <= number <= self.high


def limits_for(series: Iterable[Sequence[float]], mode: Mode | None, times: float) -> Limits | None:
    """Leave out what is several `times` as far out as a usual trial gets. Return None if nothing is.

    `series` has each trial's numbers, and `mode` says which end is the good one.
    """
    finite = [numbers for each in series if (numbers := list(filter(math.isfinite, each)))]
    if len(finite) < 2:
        return None
    lows, highs = [min(each) for each in finite], [max(each) for each in finite]
    usual_low, usual_high = statistics.median_high(lows), statistics.median_low(highs)
    size = max(usual_high - usual_low, abs(usual_low), abs(usual_high))
    # Without a goal, the one trial that is far from the rest may be the one that learned.
    reach = times * size if mode else 10 * max(size, 1)
    floor = -math.inf if mode == "min" else usual_low - reach
    ceiling = math.inf if mode == "max" else usual_high + reach
    numbers = [number for each in finite for number in each]
    kept = [number for number in numbers if floor <= number <= ceiling]
    if len(kept) == len(numbers) or min(kept) == max(kept) == 0:
        return None
    margin = _MARGIN * (max(kept) - min(kept) or abs(kept[0]))
    return Limits(min(kept) - margin, max(kept) + margin)
