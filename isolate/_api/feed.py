"""Feeding points to a sweep, and gathering its trials as `Results`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from isolate._api.sweep.sizes import NoSizes, Sizes
from isolate._api.sweep.sweep import NO_EXTRAS, Extras, Sweep
from isolate._errors import (
    DeviceError,
    GoalError,
    SerializationError,
    StateError,
    TrialCancelled,
    TrialFailed,
)
from isolate._goal import Goal
from isolate._notes import without_notes
from isolate._results import latest
from isolate._results.live.sweep_error import sweep_error
from isolate._results.results import Results, Trial
from isolate._system.collector import collector_paused

from .grid import CallBinder


class Gathered:
    """The trials of one `map`."""

    def __init__(self, points: list[Any], goal: Goal | None) -> None:
        self.trials: dict[int, Trial] = {}
        self._points, self._goal = points, goal
        self.sweep: Sweep | None = None
        self._why = "was never started"
        self._results: Results | None = None

    def publish(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self.sweep:
            latest.results = self.results
            if self.sweep.closed:
                self._collect()  # and so let go of the sweep's data
            if isinstance(error, (StateError, GoalError)):
                error.results = self.results()

    def _collect(self) -> None:
        if sweep := self.sweep:
            self.trials.update((trial.index, trial) for trial in sweep.stop())
            if sweep.aborted:
                self._why = f"was never started, because {sweep.aborted.reason}"
            self.sweep = None

    def results(self) -> Results:
        if self._results is None:
            self._collect()  # a second Ctrl-C may have left trials with the sweep
            with collector_paused():
                indices = range(len(self._points))
                self._results = Results(
                    (self.trials.get(i) or self._unstarted(i) for i in indices), self._goal
                )
        return self._results

    def gather(self, sweep: Sweep, trials: Iterable[Trial]) -> None:
        for trial in trials:
            self.trials[trial.index] = trial
            if not trial.ok and sweep.options.on_error == "stop":
                return
        sweep.finish()

    def conclude(self, sweep: Sweep, fn: Any, hint: str | None = None) -> Results:
        """Return the results of a sweep that has been stopped, or raise SweepError."""
        __tracebackhide__ = True
        results = self.results()
        if not all(trial.ok for trial in results.trials):
            error = sweep_error(results, fn, sweep.aborted, hint)
            if sweep.options.on_error != "keep":
                raise error
            if sweep.aborted:
                sweep.notice(str(error))
        return results

    def _unstarted(self, index: int) -> Trial:
        point = self._points[index]
        return Trial(
            index, point, error=TrialCancelled(f"Trial {index} {self._why}", index, point, self._why)
        )


class Feed:
    """Feeds a grid to a sweep, a little ahead of its slots."""

    def __init__(
        self,
        sweep: Sweep,
        points: Iterable[Any],
        constants: Iterable[str],
        binder: CallBinder,
        sizes: Sequence[Sizes] = (),
    ) -> None:
        """`sizes` are the points', if they have been asked for already."""
        self._sizes = sizes
        self._sweep = sweep
        self._points = enumerate(points)
        self._constants = constants
        self._binder = binder
        self._grid_error: Exception | None = None

    def trials(self, is_adaptive: bool = False) -> Iterator[Trial]:
        """Points that follow from earlier results are read as late as can be without leaving a slot idle."""
        sweep, unread = self._sweep, True
        while True:
            window = sweep.capacity + 1 if is_adaptive else sweep.window
            while unread and sweep.outstanding < window and not sweep.aborted:
                if (item := self._next_point()) is None:
                    unread = False
                elif known := self._submit(*item):
                    yield known
                    sweep.review(known)
            if not sweep.outstanding:
                if self._grid_error:
                    raise self._grid_error
                return
            for event in sweep.poll():
                if type(event) is Trial:
                    yield event

    def _next_point(self) -> tuple[int, Any] | None:
        try:
            if item := next(self._points, None):
                self._binder.takes_keywords(item[1])
        except Exception as error:  # raised once the points before it have run
            self._grid_error = error
            return None
        return item

    def _submit(self, index: int, point: Any) -> Trial | None:
        """Submit the point, or return its trial if there is nothing to run."""
        try:
            sizes = self._sizes[index] if self._sizes else self._sweep.sizes_of(index, point)
            if self._binder.takes_keywords(point):
                return self._sweep.submit(index, point, kwargs=own_part(point, self._constants), sizes=sizes)
            return self._sweep.submit(index, point, (point,), sizes=sizes)
        # Only in imap, which cannot look at its points beforehand.
        except (SerializationError, DeviceError, NoSizes) as problem:
            what = "be sent" if isinstance(problem, SerializationError) else "start"
            error = TrialFailed(f"Trial {index} could not {what}: {problem}", index, point)
            error.__cause__ = problem
            trial = Trial(index, point, error=error)
            self._sweep.refuse(trial)
            return trial


def numbered(points: Iterable[Any]) -> Iterator[tuple[int, Any, Extras]]:
    return ((index, point, NO_EXTRAS) for index, point in enumerate(points))


def own_part(point: Any, constants: Iterable[str]) -> dict[str, Any]:
    return {name: value for name, value in without_notes(point).items() if name not in constants}
