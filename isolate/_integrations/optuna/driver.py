"""The loop of `optimize`: ask when a slot is free, serve the workers, tell when a trial ends.

All of it runs on the calling thread, so the sampler, the storage and callbacks see one thread.
Timeouts are enforced on the supervisor's, which none of them can delay.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import gc
import time
from collections.abc import Iterator
from typing import Any

from isolate._api.sweep.interrupts import interrupt_deferred
from isolate._api.sweep.roles import STUDY
from isolate._api.sweep.sweep import Asked, Conclusion, Extras, Origin, Sweep
from isolate._errors import GoalError, StateError, TrialCancelled, TrialCrashed, TrialError, TrialFailed
from isolate._goal import Goal, GoalReport
from isolate._results import latest
from isolate._results.live.sweep_error import debug_advice, other_failures
from isolate._results.results import Results, SweepError, Trial

from . import internals, proxy
from .objective import ObjectiveValue, Runner
from .plan import Plan
from .server import Server
from .steps import Steps
from .study_writer import StudyWriter, log

_IN_A_ROW = 10


@dataclasses.dataclass
class _Running:
    trial: Any  # Optuna's; a retry may replace it
    user_attrs: dict[str, Any]  # those it was enqueued with
    origin: int  # the number of the trial whose folder it has
    returned: ObjectiveValue | None = None
    server: Server | None = None
    attempt: tuple[int, int] | None = None  # which one the server is for: its number and its slot
    used: bool = False  # an objective has had the trial


class Driver:
    def __init__(self, study: Any, plan: Plan) -> None:
        self._study, self._plan = study, plan
        self._writer = StudyWriter(study)
        self._running: dict[int, _Running] = {}  # by the sweep's index, which is the trial's first number
        self._ended: dict[int, Trial] = {}
        self._results = functools.partial(_results, self._ended, plan.options.ranking)  # keeps no study alive
        self._steps = Steps()
        self._streak = 0
        self._began = time.monotonic()

    def run(self) -> None:
        plan = self._plan
        latest.results = self._results
        with internals.optimizing(self._study), contextlib.ExitStack() as owner:
            self._writer.fail_orphans()
            runner = Runner(plan.objective, plan.catch, plan.collect and plan.options.reuse)
            with _sent_as_stand_in(self._study), internals.trackers_sendable(self._study, plan.objective):
                self._sweep = Sweep(
                    owner,
                    plan.options,
                    runner,
                    entry=plan.objective,
                    total=plan.n_trials,
                    role=STUDY,
                    study=self,
                )
            reason = "the study ended"
            owner.callback(lambda: self._wind_up(reason))
            self._bar = internals.progress_bar(plan.bar, plan.n_trials, plan.timeout)
            owner.callback(self._bar.close)
            try:
                self._loop()
            except BaseException as error:
                reason = f"the study ended with {type(error).__name__}"
                if isinstance(error, (StateError, GoalError)):
                    owner.close()
                    error.results = self._results()
                raise

    def _loop(self) -> None:
        sweep, vacant = self._sweep, False
        while sweep.outstanding or self._wants_more():
            for event in sweep.poll():
                if isinstance(event, Asked):
                    self._serve(event)
                elif isinstance(event, Trial):
                    self._finish(event)
                else:
                    vacant = True
            # A vacancy is offered once, so it is kept: a callback may yet enqueue a trial for it.
            if vacant and self._wants_more():
                vacant = False
                self._start()
        if sweep.aborted:
            raise self._given_up(sweep.aborted.reason, sweep.aborted.trial)
        if not sweep.submitted and internals.grid_is_taken(self._study):
            log.info("No trial was started: every point of the grid is finished or running.")
        sweep.finish()

    def _wants_more(self) -> bool:
        plan, sweep = self._plan, self._sweep
        if sweep.aborted or internals.is_stopped(self._study):
            return False
        if plan.n_trials is not None and sweep.submitted >= plan.n_trials:
            return False
        if plan.timeout is not None and time.monotonic() - self._began >= plan.timeout:
            return False
        return not internals.grid_is_taken(self._study)

    def _start(self) -> None:
        internals.fail_stale_trials(self._study)
        with interrupt_deferred():  # Ctrl-C would strand a trial that the storage has and we do not know yet
            trial = self._writer.ask()
        first = internals.first_of_its_retries(self._study, trial)
        if any(running.origin == first.number for running in self._running.values()):
            first = internals.stored(
                self._study, trial
            )  # that one was taken for stale, and still uses its folder
        self._running[trial.number] = _Running(trial, trial.user_attrs, first.number)
        # A study that is made anew has the same numbers, and may have the same name.
        origin = Origin(first.number, f"{self._study.study_name} {first.number} {first.datetime_start}")
        self._sweep.submit(trial.number, {}, name=str(trial.number), extras=Extras(origin))

    def is_behind(self, index: int, report: GoalReport) -> bool:
        trial = self._running[index].trial
        if (step := self._steps.of(trial.number, report)) is None:
            return False
        if (
            step not in internals.stored(self._study, trial).intermediate_values
        ):  # the objective may report too
            trial.report(report.value, step)
        return bool(trial.should_prune())

    def ended(self, trial: Trial) -> None:
        """The study hears of it in `_finish`, where callbacks may raise."""

    def conclude(self, index: int, value: ObjectiveValue | None) -> Conclusion:
        returned = self._running[index].returned = value or ObjectiveValue(pruned="")
        if returned.pruned is not None:
            return Conclusion(pruned=True)
        if problem := self._writer.problem_with(returned):
            return Conclusion(problem=f"returned {returned.shown}. {problem}")
        values = returned.values or []
        return Conclusion(values if values[1:] else values[0])

    def _serve(self, asked: Asked) -> None:
        running = self._running[asked.trial]
        if running.server is None or running.attempt != (asked.attempt, asked.slot):
            running.attempt = asked.attempt, asked.slot
            running.server = Server(
                self._study, running.trial, lambda: self._begin(running), self._sweep.questions.answer
            )
        running.server.serve(asked)
        self._sweep.set_params(asked.trial, running.trial.params)

    def _begin(self, running: _Running) -> Any:
        """Return the trial for a new attempt. Reports cannot be taken back, so after any it is a new one."""
        old = running.trial
        if running.used and internals.has_results(self._study, old):
            with interrupt_deferred():
                running.trial = self._writer.successor(old, running.user_attrs)
            self._writer.fail(
                old, f"its attempt did not finish, and runs again as trial {running.trial.number}"
            )
        running.used = True
        return running.trial

    def _finish(self, ended: Trial) -> None:
        running = self._running[ended.index]
        raised = self._record(running, ended)
        del self._running[ended.index]
        if self._plan.collect:
            gc.collect()
        if raised is not None and not self._is_caught(running, raised):
            raise raised
        if isinstance(ended.error, TrialCancelled):
            return
        if self._plan.callbacks:
            frozen = internals.stored(self._study, running.trial)
            for callback in self._plan.callbacks:
                callback(self._study, copy.deepcopy(frozen))
        self._bar.update(time.monotonic() - self._began, self._study)
        self._streak = self._streak + 1 if ended.error and raised is None and not running.returned else 0
        if self._streak >= _IN_A_ROW:
            why = f"{_IN_A_ROW} trials in a row crashed, timed out or ran out of GPU memory"
            raise self._given_up(why, ended.index)

    def _record(self, running: _Running, ended: Trial) -> BaseException | None:
        """Tell the study. Return the exception, if the trial ended with one of the objective's."""
        error, raised = ended.error, None
        if running.returned:
            self._writer.returned(running.trial, running.returned)
        elif type(error) is TrialFailed and running.server and running.server.begun:
            raised = error.__cause__ or error
            self._writer.fail(running.trial, repr(raised), str(error), error.__cause__)
        elif isinstance(error, TrialCrashed):
            self._writer.crashed(running.trial, repr(error), str(error))
        else:
            self._writer.fail(running.trial, repr(error), str(error))
        self._ended[ended.index] = ended
        return raised

    def _is_caught(self, running: _Running, raised: BaseException) -> bool:
        unrebuilt = isinstance(raised, TrialError) and running.server is not None and running.server.caught
        return unrebuilt or isinstance(raised, self._plan.catch)

    def _given_up(self, why: str, example: int | None) -> SweepError:
        failures = [
            t.error for t in self._ended.values() if t.error and not isinstance(t.error, TrialCancelled)
        ]
        shown = [failure for failure in failures if failure.index == example] or failures[-1:]
        lines = [f"The study was given up, because {why}.", *(f"\n{failure}" for failure in shown)]
        lines += other_failures([failure for failure in failures if failure not in shown])
        results = self._results()
        error = SweepError(
            "\n".join(lines + debug_advice(results, self._plan.objective, "isolate.last_results()"))
        )
        error.results = results
        return error

    def _wind_up(self, reason: str) -> None:
        """Stop what runs. A trial that had ended by itself keeps its result."""
        try:
            for ended in self._sweep.stop(self._serve):
                running = self._running.get(ended.index)
                if (
                    running
                    and self._writer.is_open(running.trial)
                    and type(ended.error) is not TrialCancelled
                ):
                    with contextlib.suppress(Exception):  # it stays open, and is failed below
                        self._record(running, ended)
                self._ended.setdefault(ended.index, ended)
        finally:
            with interrupt_deferred():
                self._writer.fail_all(repr(TrialCancelled(f"was stopped, because {reason}")))


def _results(ended: dict[int, Trial], goal: Goal | None) -> Results:
    return Results((ended[index] for index in sorted(ended)), goal)


@contextlib.contextmanager
def _sent_as_stand_in(study: Any) -> Iterator[None]:
    """Have an objective that captures the study get the live one. A copy would go stale, and lose writes."""
    study.__reduce_ex__ = lambda protocol: (proxy.Study, ())
    try:
        yield
    finally:
        del study.__reduce_ex__
