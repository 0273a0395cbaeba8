"""From the pickles that a trial's processes sent back to the value that its entry point gives."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from isolate._engine.events import Failure, Outcome
from isolate._errors import TrialFailed


class Conclusion(NamedTuple):
    """What an objective's return means."""

    value: Any = None
    pruned: bool = False
    problem: str | None = None  # completes "Trial 3 ..."


class Loaded(NamedTuple):
    value: Any
    outcome: Outcome  # another than was given, if the value has turned out to mean something else
    problem: BaseException | None = None  # why it could not be rebuilt


def load(outcome: Outcome, every_rank: bool, conclude: Callable[[int, Any], Conclusion] | None) -> Loaded:
    if outcome.failure:
        return Loaded(None, outcome)
    try:
        value = list(map(pickle.loads, outcome.values)) if every_rank else pickle.loads(outcome.values[0])
    except Exception as error:
        cause = f"returned a value that cannot be rebuilt here: {type(error).__name__}: {error}"
        # Its frames would keep the sweep's data alive.
        return Loaded(None, outcome._replace(failure=Failure(TrialFailed, cause)), error.with_traceback(None))
    if conclude is None:
        return Loaded(value, outcome)
    value, pruned, problem = conclude(outcome.trial, value)
    failure = Failure(TrialFailed, problem) if problem else None
    return Loaded(value, outcome._replace(values=[pickle.dumps(value, 5)], pruned=pruned, failure=failure))
