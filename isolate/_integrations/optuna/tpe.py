"""`--sampler tpe`: Optuna's TPE chooses each point from the results so far.

The sweep's record is the truth, and each call makes the study anew from it. So a kill cannot leave the two at odds,
and a result that a change has replaced does not stay in the study.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages import JournalStorage, journal
from optuna.trial import TrialState

from isolate._api.sampling import Interval
from isolate._goal import Goal
from isolate._results.ranking import shown_score
from isolate._results.results import Trial

from .quiet import new_study

STUDY_FILE = "optuna.log"


class TpeSampler:
    def __init__(self, space: Mapping[str, Any], goal: Goal, seed: int, directory: str | None) -> None:
        self._space, self._goal, self._seed, self._directory = space, goal, seed, directory
        self._distributions = {name: _distribution(dimension) for name, dimension in space.items()}
        self._open: dict[int, Any] = {}  # Optuna's trials, by our index

    def open(self, earlier: list[Any]) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            # The same seed would draw the first points again. Running trials count as bad, so no two are alike.
            sampler = optuna.samplers.TPESampler(seed=(self._seed + len(earlier)) % 2**32, constant_liar=True)
            self._study = new_study(self._goal.mode, sampler=sampler, storage=self._new_storage())
        for index, point in enumerate(earlier):
            if all(_holds(self._space[name], value) for name, value in point.items()):
                self._study.enqueue_trial(point)
                self.ask(index)

    def _new_storage(self) -> Any:
        if self._directory is None:
            return None
        path = Path(self._directory, STUDY_FILE)
        for old in (path, Path(f"{path}.lock")):
            old.unlink(missing_ok=True)
        return JournalStorage(journal.JournalFileBackend(str(path), journal.JournalFileOpenLock(str(path))))

    def ask(self, index: int) -> Any:
        trial = self._open[index] = self._study.ask(self._distributions)
        return trial.params

    def tell(self, trial: Trial) -> None:
        if (theirs := self._open.pop(trial.index, None)) is None:
            return
        score = shown_score(trial, self._goal.name)
        if not trial.ok or score is None:
            self._study.tell(theirs, state=TrialState.FAIL)
        elif trial.pruned or math.isnan(
            score
        ):  # TPE ranks these last, by how far they came; it ignores failures
            theirs.report(score, sum(self._goal.name in report for report in trial.reports) * trial.pruned)
            self._study.tell(theirs, state=TrialState.PRUNED)
        else:
            self._study.tell(theirs, score)


def _distribution(dimension: Any) -> Any:
    if isinstance(dimension, Interval):
        return FloatDistribution(dimension.low, dimension.high, log=dimension.is_log)
    if isinstance(dimension, range):
        return IntDistribution(dimension[0], dimension[-1])
    return CategoricalDistribution(dimension)


def _holds(dimension: Any, value: Any) -> bool:
    if isinstance(dimension, Interval):
        return type(value) is float and dimension.low <= value <= dimension.high
    if isinstance(dimension, range):
        return type(value) is int and value in dimension
    return value in dimension
