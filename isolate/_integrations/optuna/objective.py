"""In a worker: running the objective, and reducing what comes of it to plain data."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import optuna

from isolate import _context
from isolate._text import brief
from isolate._workers.wire.messages import Pruned

from .proxy import Action, Trial, detached, send


class ObjectiveValue(NamedTuple):
    values: list[float] | None = None
    shown: str = "None"  # what the objective returned, for the log
    problem: str | None = None  # why that will not do
    pruned: str | None = None  # the text of TrialPruned


@dataclass
class Runner:
    objective: Callable[..., Any]
    catch: tuple[type[BaseException], ...]
    collect: bool
    preload: type = optuna.Trial  # whatever is pickled by name is imported once, by the template

    def __call__(self, /, **fixed: Any) -> ObjectiveValue:
        here = _context.current()
        if self.collect:
            gc.collect()  # what the previous trial of a reused process left
        trial = Trial(send(Action("begin")))
        try:
            value = self.objective(trial, **fixed)
        except optuna.TrialPruned as pruned:
            raise Pruned(ObjectiveValue(pruned=str(pruned))) from None
        except self.catch:
            send(Action("caught"))  # the caller may be unable to rebuild the exception and see its class
            raise
        if here.rank:
            return ObjectiveValue()
        if here.world_size > 1:
            send(Action("end"))
        return _as_value(value)


def _as_value(value: Any) -> ObjectiveValue:
    several = isinstance(value, Sequence) and not isinstance(value, (str, bytes))
    values, problems = [], []
    for item in value if several else [value]:
        if (number := _as_float(item)) is None:
            problems.append(f"The value {brief(item)} could not be cast to float")
        elif math.isnan(number):
            problems.append("The value nan is not acceptable")
        else:
            values.append(number)
    return ObjectiveValue(None if problems else values, brief(value), "; ".join(problems) or None)


def _as_float(item: Any) -> float | None:
    if isinstance(item, (str, bytes)):  # Optuna takes no numeric strings either
        return None
    try:
        return float(detached(item))
    except (TypeError, ValueError, OverflowError):
        return None
    except RuntimeError:
        if math.prod(getattr(item, "shape", ())) != 1:  # PyTorch's way to refuse several elements
            return None
        raise  # an error of the GPU's, which shows only when a value is read
