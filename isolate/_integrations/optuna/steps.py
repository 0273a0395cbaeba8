"""Which step a report of the goal is for, as Optuna counts."""

from __future__ import annotations

from isolate._goal import COUNTERS, GoalReport


class Steps:
    """Serves all trials of a sweep, since a pruner compares their steps."""

    def __init__(self) -> None:
        self._latest: dict[int, int] = {}  # by trial
        self._has_split_epochs = False
        self._has_left_an_epoch = False  # from then on, other units would confuse the pruner

    def of(self, trial: int, report: GoalReport) -> int | None:
        """Return None for a step that the trial has had. A retry or the next fold must not be judged for it again."""
        # Several reports in an epoch: Hugging Face's is then 0.25, and Lightning's stays the same.
        epoch = report.counters.get("epoch", 0)
        is_same_epoch = report.number == 2 and len(report.counters) == 2 and epoch == self._latest.get(trial)
        self._has_split_epochs |= epoch % 1 != 0 or (is_same_epoch and not self._has_left_an_epoch)
        counters = ["step"] if self._has_split_epochs else COUNTERS
        step = int(
            next((report.counters[name] for name in counters if name in report.counters), report.number)
        )
        if step <= self._latest.get(trial, -1):
            return None
        self._has_left_an_epoch |= trial in self._latest
        self._latest[trial] = step
        return step
