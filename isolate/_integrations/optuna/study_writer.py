"""Opening and closing trials in the study, with the log lines that Optuna writes for them."""

from __future__ import annotations

import contextlib
import copy
import logging
from typing import Any

import optuna
from optuna.trial import TrialState

from isolate._system import owner

from . import internals
from .objective import ObjectiveValue

REASON = "fail_reason"  # a user attribute, so that dashboards and data frames show it
DETAILS = "isolate:error"
OWNER = "isolate:owner"

log = optuna.logging.get_logger("optuna.study")


class StudyWriter:
    def __init__(self, study: Any) -> None:
        self._study = study
        self._owner = owner.this_process()
        self._open: dict[int, tuple[Any, contextlib.ExitStack]] = {}  # by number, each with its heartbeat

    def fail_orphans(self) -> None:
        """Fail the trials that a killed `optimize` left RUNNING."""
        for trial in self._study.get_trials(deepcopy=False, states=(TrialState.RUNNING,)):
            who = trial.system_attrs.get(OWNER)
            # Optuna's retry callback copies attributes, so the mark may be another trial's.
            own = who and who.get("trial", trial.number) == trial.number
            if own and owner.is_dead(who, trial.datetime_start.timestamp()):
                reason = f"was left running by process {who['pid']}, which has ended"
                before = copy.deepcopy(trial)
                try:
                    internals.set_user_attr(self._study, trial, REASON, reason)
                    internals.give_back_grid_point(self._study, trial)
                    failed = internals.fail_as_stale(self._study, trial)
                except RuntimeError:
                    if not self._is_finished(trial):
                        raise
                    continue  # another process got there first
                log.warning(f"Trial {trial.number} {reason}. It is marked as failed.")
                if failed:
                    internals.offer_for_retry(self._study, trial, before)

    def ask(self) -> Any:
        return self._adopt(internals.ask(self._study, OWNER, self._owner))

    def successor(self, trial: Any, user_attrs: dict[str, Any]) -> Any:
        return self._adopt(internals.successor(self._study, trial, user_attrs, **{OWNER: self._owner}))

    def _adopt(self, trial: Any) -> Any:
        """Take charge of a new trial: from here on it is never left RUNNING."""
        beating = contextlib.ExitStack()
        self._open[trial.number] = trial, beating
        internals.set_system_attr(self._study, trial, OWNER, {**self._owner, "trial": trial.number})
        beating.enter_context(internals.heartbeat(self._study, trial))
        return trial

    def is_open(self, trial: Any) -> bool:
        return trial.number in self._open

    def problem_with(self, outcome: ObjectiveValue) -> str | None:
        given, expected = len(outcome.values or ()), len(self._study.directions)
        if outcome.problem or given == expected:
            return outcome.problem
        return f"The number of the values {given} did not match the number of the objectives {expected}"

    def returned(self, trial: Any, outcome: ObjectiveValue) -> None:
        values = outcome.values or []
        if outcome.pruned is not None:
            if self._tell(trial, TrialState.PRUNED):
                log.info(f"Trial {trial.number} pruned. {outcome.pruned}")
        elif problem := self.problem_with(outcome):
            self.fail(trial, problem, shown=outcome.shown)
        elif self._tell(trial, TrialState.COMPLETE, values) and log.isEnabledFor(logging.INFO):
            log.info(self._completed(trial, values))

    def fail(
        self,
        trial: Any,
        reason: str,
        details: str = "",
        cause: BaseException | None = None,
        shown: str = "None",
    ) -> None:
        """`cause` is the objective's own exception; without one, the log shows `details`."""
        if not self._is_finished(trial):
            internals.set_user_attr(self._study, trial, REASON, reason)
            if details:
                internals.set_system_attr(self._study, trial, DETAILS, details[:10_000])
        if self._tell(trial, TrialState.FAIL):
            log.warning(
                f"Trial {trial.number} failed with parameters: {trial.params} because of the following "
                f"error: {reason}." + (f"\n{details}" if details and cause is None else ""),
                exc_info=cause,
            )
            log.warning(f"Trial {trial.number} failed with value {shown}.")

    def crashed(self, trial: Any, reason: str, details: str) -> None:
        """In `study.optimize` a crash leaves a stale trial, which the storage's retry callback then gets."""
        before = copy.deepcopy(internals.stored(self._study, trial))
        stopped = internals.is_stopped(self._study)
        self.fail(trial, reason, details)
        if not before.state.is_finished():  # else whoever found it stale has called it
            internals.offer_for_retry(self._study, trial, before)
            self._keep_going_for_retries(stopped)

    def _keep_going_for_retries(self, was_stopped: bool) -> None:
        """A sampler stops the study when it has seen every point, although a crashed one may wait to run again."""
        if not was_stopped and internals.is_stopped(self._study) and internals.retry_is_waiting(self._study):
            internals.carry_on(self._study)

    def fail_all(self, reason: str) -> None:
        for trial, beating in list(self._open.values()):
            with beating:
                try:
                    if not self._is_finished(trial):
                        internals.give_back_grid_point(self._study, trial)
                    self.fail(trial, reason)
                except Exception as error:  # must not hide why the study ends, nor spare the other trials
                    log.warning(f"Marking trial {trial.number} as failed raised {error!r}.")

    def _is_finished(self, trial: Any) -> bool:
        return bool(internals.stored(self._study, trial).state.is_finished())

    def _tell(self, trial: Any, state: Any, values: list[float] | None = None) -> bool:
        """Return False if someone else has ended the trial, as a process that finds it stale does."""
        self._open[trial.number][1].close()
        stopped = internals.is_stopped(self._study)
        told = self._study.tell(trial, values, state, skip_if_finished=True)
        self._keep_going_for_retries(stopped)
        del self._open[trial.number]
        return bool(told.state == state)

    def _completed(self, trial: Any, values: list[float]) -> str:
        names = self._study.metric_names
        shown: Any = dict(zip(names, values, strict=True)) if names else values if values[1:] else values[0]
        word = "values" if values[1:] else "value"
        line = f"Trial {trial.number} finished with {word}: {shown} and parameters: {trial.params}."
        if not values[1:]:
            with contextlib.suppress(ValueError):  # no trial meets the constraints yet
                best = self._study.best_trial
                line += f" Best is trial {best.number} with value: {best.value}."
        return line
