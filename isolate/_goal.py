"""A sweep's goal, and how far a trial had come when it reported it. The caller and the workers both read this."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Mode = Literal["min", "max"]
VALUE = "value"  # as a goal's name, it stands for a value that is a number
COUNTERS = ("epoch", "step")
_NOT_FINITE = ("nan", "inf", "-inf")  # as strict JSON has them


class Goal(NamedTuple):
    name: str
    mode: Mode

    @property
    def option(self) -> str:
        return "minimize" if self.mode == "min" else "maximize"


class GoalReport(NamedTuple):
    """One report of the goal."""

    value: Any
    number: int  # among the attempt's reports of the goal, from 1
    counters: dict[str, float]  # the `epoch` and the `step` that came with it

    @classmethod
    def of(cls, metrics: Mapping[str, Any], name: str, number: int) -> GoalReport:
        counters = {counter: as_number(metrics.get(counter)) for counter in COUNTERS}
        finite = {counter: at for counter, at in counters.items() if at is not None and 0 <= at < math.inf}
        return cls(metrics[name], number, finite)


def as_number(value: Any) -> float | None:
    """Return None for anything but one number, which may be in a tensor of one element."""
    if isinstance(value, str):
        return float(value) if value in _NOT_FINITE else None
    if type(value) is int:
        return value
    if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
        return None
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError):  # a complex number, or an array of text
        return None


def reported_number(value: Any) -> float | None:
    """Do as `as_number` for a metric. `report` has made a list of a tensor of one element."""
    while type(value) is list and len(value) == 1:
        value = value[0]
    return as_number(value)
