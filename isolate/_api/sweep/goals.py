"""A sweep's goal while it runs: noticing early that trials do not have it, and having their reports judged."""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from isolate._api.options import as_typed
from isolate._backend import installed_plugins
from isolate._errors import GoalError, warn
from isolate._goal import Goal, GoalReport, reported_number
from isolate._results.ranking import names_in, score_of, what_they_have
from isolate._results.reports import unpack
from isolate._results.results import Trial
from isolate._text import Once, brief, count, one_line

_ENOUGH = 3  # trials that end without the goal, before any has it. One alone may have returned early.
_NEARLY = 0.85  # alike, as val_loss and eval_loss are, and val_loss and train_loss are not


class Judge(Protocol):
    """Decides which trials are behind. A trial is known by its index."""

    def is_behind(self, index: int, report: GoalReport) -> bool: ...

    def ended(self, trial: Trial) -> None: ...


def pruner_for(goal: Goal, pruner: Any) -> Judge:
    judge: Judge = installed_plugins("isolate.pruners")[0].load()(goal, pruner)
    return judge


class Goalkeeper:
    def __init__(self, goal: Goal, judge: Judge | None, notice: Callable[[str], None]) -> None:
        self._goal, self._judge, self._notice = goal, judge, notice
        self._typed = as_typed(goal.option, one_line(goal.name))
        self._is_seen = False
        self._lacking = self._with_others = (
            0  # trials that ended without it; those of them with something else
        )
        self._replayed: set[int] = set()
        self._once = Once()

    def is_behind(self, index: int, report: GoalReport) -> bool:
        if (number := reported_number(report.value)) is None:
            self._not_a_number(f"trial {index} reported {brief(report.value)}.")
            return False
        self._is_seen = True
        return self._judge is not None and self._judge.is_behind(index, report._replace(value=number))

    def replay(self, index: int, reports: bytes) -> None:
        """Show the judge what a trial reported in earlier calls."""
        if self._judge is None or not reports or index in self._replayed:
            return
        self._replayed.add(index)
        name = self._goal.name
        numbers: dict[int, int] = {}  # by attempt
        for report in unpack(reports):
            if (value := reported_number(report.metrics.get(name))) is not None:
                number = numbers[report.attempt] = numbers.get(report.attempt, 0) + 1
                self._judge.is_behind(index, GoalReport.of({**report.metrics, name: value}, name, number))

    def running(self, metrics_of_each: Iterable[Mapping[str, Any]]) -> None:
        for metrics in () if self._is_seen else metrics_of_each:
            self._is_seen |= reported_number(metrics.get(self._goal.name)) is not None
            alike = self._judge and difflib.get_close_matches(self._goal.name, metrics, 1, _NEARLY)
            if (
                alike
                and self._goal.name not in metrics
                and not self._is_seen
                and self._once.is_new("misspelt")
            ):
                warn(f"Nothing is pruned yet: the goal is {self._typed}, and trials report {alike[0]!r}.")

    def ended(self, trial: Trial) -> None:
        if self._judge:
            self._judge.ended(trial)

    def check(self, trial: Trial) -> None:
        """Raises GoalError once it is plain that no trial will be the best."""
        if not trial.ok:
            return
        try:
            score = score_of(trial, self._goal.name)
        except TypeError as error:
            if not self._is_seen:
                raise GoalError(f"{self._typed} needs a number, and {error}") from None
            return self._not_a_number(str(error))
        if score is None:
            return None if self._is_seen else self._lacks(trial)
        self._is_seen = True
        if math.isnan(score) and self._once.is_new("nan"):
            self._notice(
                f"Trial {trial.index} ended with {one_line(self._goal.name)}=nan. Such a trial is never the best."
            )
        if self._judge and self._goal.name not in trial.metrics and self._once.is_new("unreported"):
            warn(
                f"Trial {trial.index} could not be pruned: it returned {self._goal.name!r}, and never reported it. "
                "Fix: pass it to isolate.report() after each epoch."
            )

    def _not_a_number(self, what: str) -> None:
        if self._once.is_new("not a number"):
            warn(f"{self._typed} needs a number, and {what}")

    def _lacks(self, trial: Trial) -> None:
        names = [name for name in names_in([trial]) if name != self._goal.name]
        self._lacking += 1
        has_others = bool(names) or trial.value is not None
        self._with_others += has_others
        advice = what_they_have(self._goal.name, names)
        if self._with_others >= _ENOUGH:
            raise GoalError(
                f"{count(self._lacking, 'trial')} have ended, and none has the goal, {self._typed}. {advice}"
            )
        if (has_others or self._lacking >= _ENOUGH) and self._once.is_new("lacking"):
            warn(f"Trial {trial.index} has ended without the goal, {self._typed}. {advice}")
