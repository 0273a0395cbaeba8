"""Which step a report of the goal is for, as Optuna counts."""

from __future__ import annotations

from isolate._goal import COUNTERS, GoalReport


class Steps:
    """Serves all trials of a sweep, since a pruner compares their steps."""

    def __init__(self) -> None:
        self._latest: dict[int, int] = {}  # by trial
        self._has_split_epochs = False

    def of(self, trial: int, report: GoalReport) -> int | None:
        """Return None for a step that the trial has had. A retry or the next fold must not be judged for it again."""
        # Optuna's steps are whole. Hugging Face reports an epoch of 0.25, and a step with it.
        self._has_split_epochs |= report.counters.get("epoch", 0) % 1 != 0
        counters = ["step"] if self._has_split_epochs else COUNTERS
        step = int(
            next((report.counters[name] for name in counters if name in report.counters), report.number)
        )
        if step <= self._latest.get(trial, -1):
            return None
        self._latest[trial] = step
        return step
