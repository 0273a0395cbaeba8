"""The arguments of `optimize`, checked before anything starts."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import optuna

from isolate._api.options import Options, parse, whole
from isolate._text import brief

from . import internals

_INSTEAD = {
    "on_error": "catch= names the exceptions that do not end the study",
    "resume": "give the study a storage, and create it with load_if_exists=True",
    "prune": "give the study a pruner, and name the metric that it judges with minimize= or maximize=",
    "unpack": "the objective always gets the trial, and fixed= as keywords",
}


class Plan(NamedTuple):
    objective: Callable[..., Any]
    n_trials: int | None
    timeout: float | None
    catch: tuple[type[BaseException], ...]
    callbacks: tuple[Callable[..., object], ...]
    collect: bool
    bar: bool
    options: Options


def make_plan(
    study: Any,
    objective: Any,
    n_trials: Any,
    timeout: Any,
    catch: Any,
    callbacks: Any,
    collect: bool,
    bar: bool,
    options: Mapping[str, Any],
) -> Plan:
    if not isinstance(study, optuna.Study):
        raise TypeError(f"optimize() takes an optuna.Study, then the objective; got {brief(study)} first")
    internals.check(study)
    if not callable(objective):
        raise TypeError(f"objective must be callable; got {brief(objective)}")
    if n_trials is not None:
        n_trials = whole("n_trials", n_trials, least=0)
    if timeout is not None:
        if not isinstance(timeout, numbers.Real) or isinstance(timeout, bool):
            raise TypeError(f"timeout must be a number of seconds; got {timeout!r}")
        if timeout != timeout:  # a negative one is fine: it is what is left of a spent budget
            raise ValueError("timeout must be a number of seconds; got nan")
    kinds = tuple(catch) if isinstance(catch, Iterable) else (catch,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError(f"catch must be an exception class, or several; got {brief(catch)}")
    hooks = tuple(callbacks) if isinstance(callbacks, Iterable) else () if callbacks is None else (None,)
    if not all(map(callable, hooks)):
        raise TypeError(f"callbacks must be a list of functions of (study, trial); got {brief(callbacks)}")
    for name in sorted(_INSTEAD.keys() & options.keys()):
        raise TypeError(f"optimize() has no option {name!r}: {_INSTEAD[name]}")
    if bar:
        options = {"progress": False, **options}  # two live displays would draw over each other
    settings = parse("optimize", options, without=_INSTEAD)
    for name in settings.by_point:
        raise TypeError(
            f"optimize() cannot take a function for {name}=: parameters are chosen inside the trial"
        )
    if (goal := settings.goal) and (ways := [way.name.lower() for way in study.directions]) != [goal.option]:
        raise ValueError(
            f"{goal.option}={goal.name!r} needs a study with direction={goal.option!r}, or its pruner would stop "
            f"the best trials. This one has {', '.join(map(repr, ways))}."
        )
    settings.is_ranked_by_value = True
    return Plan(objective, n_trials, timeout, kinds, hooks, bool(collect), bool(bar), settings)
