"""`prune=` in a sweep that has no study: one in memory, whose pruner is shown each report of the goal."""

from __future__ import annotations

import copy
import math
from typing import Any

import optuna
from optuna.trial import TrialState

from isolate._goal import Goal, GoalReport
from isolate._results.results import Trial

from .quiet import new_study
from .steps import Steps


class Pruner:
    def __init__(self, goal: Goal, pruner: Any) -> None:
        """`pruner` is Optuna's, or True."""
        self._study = new_study(goal.mode, pruner=Halving() if pruner is True else pruner)
        self._steps = Steps()
        self._open: dict[
            int, tuple[Any, float]
        ] = {}  # Optuna's trials by our index, each with its last value

    def is_behind(self, index: int, report: GoalReport) -> bool:
        if (step := self._steps.of(index, report)) is None:
            return False
        trial = self._open[index][0] if index in self._open else self._study.ask()
        self._open[index] = trial, report.value
        trial.report(report.value, step)
        return bool(trial.should_prune())

    def ended(self, trial: Trial) -> None:
        if trial.index not in self._open:
            return
        theirs, last = self._open.pop(trial.index)
        if trial.ok and not trial.pruned and not math.isnan(last):
            self._study.tell(theirs, last)
        else:
            self._study.tell(theirs, state=TrialState.PRUNED if trial.ok else TrialState.FAIL)


class Halving(optuna.pruners.BasePruner):  # type: ignore[misc]
    """Optuna's successive halving, set up by the first trial to get far enough, since a step may be any size.

    `benchmarks/pruning.py` replays real curves to choose the two numbers.
    """

    def __init__(self, first: int = 3, factor: int = 3) -> None:
        """The `first` report that is judged; only one trial in `factor` goes on, for `factor` times as long."""
        self._first, self._factor = first, factor
        self._halving: Any = None
        self._shift = 0

    def prune(self, study: Any, trial: Any) -> bool:
        if self._halving is None:
            if len(steps := sorted(trial.intermediate_values)) < self._first:
                return False
            self._shift = int(steps[0] == 0)  # the same epochs are judged, however they are numbered
            self._halving = optuna.pruners.SuccessiveHalvingPruner(steps[-1] + self._shift, self._factor)
        shifted = copy.copy(trial)
        shifted.intermediate_values = {
            trial.last_step + self._shift: trial.intermediate_values[trial.last_step]
        }
        if not self._halving.prune(study, shifted):
            return False
        # Where others have ended, so will this one: nothing is saved, and a trained model would be lost.
        complete = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,))
        return all(other.last_step != trial.last_step for other in complete)
